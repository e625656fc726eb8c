"""The fused batch-norm layer for Flax linen."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Initializer
from jax.typing import DTypeLike

from jaxsparse.core.checks import check_number
from jaxsparse.nn.batch_norm import Activation, AxisName, apply_layer

__all__ = ["BatchNormAddAct"]


class BatchNormAddAct(nn.Module):
    """`act(BatchNorm(x) + z)` on channels-last input, with the variables of `nn.BatchNorm`.

    Those are `scale` and `bias` in `params`, and `mean` and `var` in `batch_stats`. Give the layer
    the `name` of the `nn.BatchNorm` that it replaces, and one checkpoint serves both.

    Attributes:
        use_running_average: True for inference. Give it here or in the call, not both.
        act: The activation, as in `js.nn.bn_add_act`.
        momentum: The share of the running statistics that each step keeps.
        epsilon: Added to the variance.
        dtype: The dtype of the result; by default that of `x` and `z`. Statistics are computed
            and kept in at least float32.
        param_dtype: The dtype of `scale` and `bias`.
        use_bias: Whether there is a `bias`.
        use_scale: Whether there is a `scale`.
        bias_init: Initialises `bias`.
        scale_init: Initialises `scale`.
        axis_name: The axis of `shard_map`, `pmap` or `vmap` over which the batch is split.

    Example:
        >>> layer, x = js.nn.linen.BatchNormAddAct(use_running_average=False), jnp.ones((8, 4))
        >>> variables = layer.init(jax.random.key(0), x, x)
        >>> y, changed = layer.apply(variables, x, x, mutable="batch_stats")
        >>> sorted(changed["batch_stats"])
        ['mean', 'var']
    """

    use_running_average: bool | None = None
    act: Activation = "relu"
    momentum: float = 0.99
    epsilon: float = 1e-5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    use_bias: bool = True
    use_scale: bool = True
    bias_init: Initializer = nn.initializers.zeros
    scale_init: Initializer = nn.initializers.ones
    axis_name: AxisName | None = None

    @nn.compact
    def __call__(
        self, x: jax.Array, z: jax.Array | None = None, *, use_running_average: bool | None = None
    ) -> jax.Array:
        """Applies the layer to `x` and the shortcut `z`, if there is one."""
        inference = nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        check_number("momentum", self.momentum, most=1)
        shape = x.shape[-1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        scale, bias = jnp.ones(shape), jnp.zeros(shape)
        if self.use_scale:
            scale = self.param("scale", self.scale_init, shape, self.param_dtype)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape, self.param_dtype)

        affine, old = (scale, bias), (mean.value, var.value)
        # In `init` the mapped axis need not exist yet, and nothing is learnt.
        axis_name = None if self.is_initializing() else self.axis_name
        y, running = apply_layer(self, x, z, affine, old, inference, axis_name)
        if not (inference or self.is_initializing()):
            mean.value, var.value = running
        return y
