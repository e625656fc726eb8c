"""One call of a fused batch-norm layer with running statistics, whichever framework holds them."""

from typing import Protocol

import jax
from jax import lax
from jax.typing import DTypeLike

from jaxsparse.nn.batch_norm import Activation, AxisName, bn_add_act, bn_add_act_inference


class Options(Protocol):
    """The settings that the linen and NNX layers share."""

    act: Activation
    momentum: float
    epsilon: float
    dtype: DTypeLike | None


def train(
    layer: Options,
    x: jax.Array,
    z: jax.Array | None,
    affine: tuple[jax.Array, jax.Array],
    running: tuple[jax.Array, jax.Array],
    axis_name: AxisName | None,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Normalises by the batch. Returns the output, and the new running mean and variance."""
    y, *batch = bn_add_act(x, z, *affine, epsilon=layer.epsilon, act=layer.act, axis_name=axis_name)
    mean, var = (
        layer.momentum * old + (1 - layer.momentum) * lax.stop_gradient(new).astype(old.dtype)
        for old, new in zip(running, batch, strict=True)
    )
    return _cast(y, layer.dtype), (mean, var)


def infer(
    layer: Options,
    x: jax.Array,
    z: jax.Array | None,
    affine: tuple[jax.Array, jax.Array],
    running: tuple[jax.Array, jax.Array],
) -> jax.Array:
    """Normalises by the running statistics."""
    y = bn_add_act_inference(x, z, *affine, *running, epsilon=layer.epsilon, act=layer.act)
    return _cast(y, layer.dtype)


def _cast(y: jax.Array, dtype: DTypeLike | None) -> jax.Array:
    return y if dtype is None else y.astype(dtype)
