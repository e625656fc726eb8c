"""The fused batch-norm layer for Flax NNX."""

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax.typing import DTypeLike

from jaxsparse.core.checks import check_number
from jaxsparse.nn.batch_norm import Activation, AxisName, apply_layer

__all__ = ["BatchNormAddAct"]


class BatchNormAddAct(nnx.Module):
    """`act(BatchNorm(x) + z)` on channels-last input, with the variables of `nnx.BatchNorm`.

    Those are the parameters `scale` and `bias`, and the batch statistics `mean` and `var`.
    `model.train()`, `model.eval()` and `nnx.view` switch its mode.

    Args:
        num_features: The number of channels.
        use_running_average: True for inference, or None to leave it to each call or view. The
            call's argument overrides it.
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
        rngs: Keys for the initialisers.

    Example:
        >>> from flax import nnx
        >>> layer = js.nn.nnx.BatchNormAddAct(2, momentum=0.5, rngs=nnx.Rngs(0))
        >>> y = layer(jnp.ones((8, 2)), jnp.ones((8, 2)))
        >>> layer.mean[...].tolist()
        [0.5, 0.5]
    """

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool | None = False,
        act: Activation = "relu",
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = nnx.initializers.ones,
        axis_name: AxisName | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_number("momentum", momentum, most=1)
        shape = (num_features,)
        self.mean = nnx.BatchStat(jnp.zeros(shape, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(shape, jnp.float32))
        self.scale: nnx.Param | None = nnx.data(
            nnx.Param(scale_init(rngs.params(), shape, param_dtype)) if use_scale else None
        )
        self.bias: nnx.Param | None = nnx.data(
            nnx.Param(bias_init(rngs.params(), shape, param_dtype)) if use_bias else None
        )
        self.num_features = num_features
        self.use_running_average = use_running_average
        self.act = act
        self.momentum = momentum
        self.epsilon = epsilon
        self.dtype = dtype
        self.axis_name = axis_name

    def __call__(
        self, x: jax.Array, z: jax.Array | None = None, *, use_running_average: bool | None = None
    ) -> jax.Array:
        """Applies the layer to `x` and the shortcut `z`, if there is one."""
        inference = self.use_running_average if use_running_average is None else use_running_average
        if inference is None:
            raise ValueError(
                "use_running_average is None, so the layer has no mode. Pass it in the call, or "
                "set it with train(), eval() or nnx.view."
            )
        running = self.mean[...], self.var[...]
        scale = jnp.ones_like(running[0]) if self.scale is None else self.scale[...]
        bias = jnp.zeros_like(running[0]) if self.bias is None else self.bias[...]
        y, new = apply_layer(self, x, z, (scale, bias), running, inference, self.axis_name)
        if not inference:
            self.mean[...], self.var[...] = new
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` switch between training and inference.

        Args:
            use_running_average: True for inference.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average
