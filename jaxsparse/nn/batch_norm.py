"""`act(batch_norm(x) + z)`, with a derivative that saves little for the backward pass."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsparse.core.checks import check_number
from jaxsparse.core.dtypes import wide_dtype
from jaxsparse.nn.relu_mask import pack_positive, unpack_positive

Activation = str | Callable[[jax.Array], jax.Array] | None
AxisName = Hashable | tuple[Hashable, ...]
Outputs = tuple[jax.Array, jax.Array, jax.Array]


def _identity(x: jax.Array) -> jax.Array:
    return x


_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "identity": _identity,
    "gelu": jax.nn.gelu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def bn_add_act(
    x: jax.Array,
    z: jax.Array | None,
    scale: jax.Array,
    bias: jax.Array,
    *,
    epsilon: float = 1e-5,
    act: Activation = "relu",
    axis_name: AxisName | None = None,
) -> Outputs:
    """Normalises `x` by its batch statistics, adds `z`, and applies an activation.

        y = act(scale · (x − mean) / √(var + epsilon) + bias + z)

    Batch norm is that of Ioffe and Szegedy (2015), arXiv:1502.03167. The backward pass keeps only
    `x`, per-channel vectors and, for ReLU, one bit per element. Any other activation also keeps
    what its own derivative needs. Forward mode and higher derivatives work.

    Args:
        x: The input, channels last, with two or more axes.
        z: The shortcut, with the shape of `x`, or None for no shortcut.
        scale: One factor for each channel.
        bias: One offset for each channel.
        epsilon: Added to the variance.
        act: `"relu"`, `"identity"` (or None), `"gelu"`, `"sigmoid"`, `"silu"`, `"tanh"`, or a
            function.
        axis_name: The axis of `shard_map`, `pmap` or `vmap` over which the batch is split.

    Returns:
        `y` in the common dtype of `x` and `z`, and the batch's mean and biased variance in at
        least float32. All three are differentiable.

    Example:
        >>> x, z = jnp.array([[1.0], [3.0]]), jnp.array([[0.5], [0.5]])
        >>> y, mean, var = js.nn.bn_add_act(x, z, jnp.ones(1), jnp.zeros(1), epsilon=0.0)
        >>> y.tolist(), mean.tolist(), var.tolist()
        ([[0.0], [1.5]], [2.0], [1.0])
    """
    activation = _resolve(act)
    _check(x, z, epsilon, scale=scale, bias=bias)
    if x.size == 0:
        raise ValueError(f"x has the shape {x.shape}, and an empty batch has no statistics.")
    scale, bias = scale.astype(wide_dtype(x)), bias.astype(wide_dtype(x))
    relu = activation is jax.nn.relu
    y, mean, var = _fused(relu, axis_name, x, z, scale, bias, jnp.asarray(epsilon, scale.dtype))
    return (y if relu else activation(y)), mean, var


def bn_add_act_inference(
    x: jax.Array,
    z: jax.Array | None,
    scale: jax.Array,
    bias: jax.Array,
    mean: jax.Array,
    var: jax.Array,
    *,
    epsilon: float = 1e-5,
    act: Activation = "relu",
) -> jax.Array:
    """`bn_add_act` with given statistics. Returns `y` alone.

    It is made of ordinary operations, so `js.fold_batch_norm` and `js.shrink` see through it.

    Example:
        >>> x, one = jnp.array([[1.0], [5.0]]), jnp.ones(1)
        >>> js.nn.bn_add_act_inference(x, None, one, 0 * one, one, 4 * one, epsilon=0.0).tolist()
        [[0.0], [2.0]]
    """
    activation = _resolve(act)
    _check(x, z, epsilon, scale=scale, bias=bias, mean=mean, var=var)
    scale, bias, mean, var = (v.astype(wide_dtype(x)) for v in (scale, bias, mean, var))
    normalized = _normalize(x, scale, bias, mean, lax.rsqrt(var + epsilon))
    return activation(_add_shortcut(normalized, z, x.dtype))


def apply_layer(
    layer: Any,
    x: jax.Array,
    z: jax.Array | None,
    affine: tuple[jax.Array, jax.Array],
    running: tuple[jax.Array, ...],
    inference: bool,
    axis_name: AxisName | None,
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """One call of a linen or NNX layer: its output, and its next running mean and variance."""
    options = {"epsilon": layer.epsilon, "act": layer.act}
    if inference:
        y = bn_add_act_inference(x, z, *affine, *running, **options)
    else:
        y, *batch = bn_add_act(x, z, *affine, axis_name=axis_name, **options)
        running = tuple(
            layer.momentum * old + (1 - layer.momentum) * lax.stop_gradient(new).astype(old.dtype)
            for old, new in zip(running, batch, strict=True)
        )
    return (y if layer.dtype is None else y.astype(layer.dtype)), running


def _resolve(act: Activation) -> Callable[[jax.Array], jax.Array]:
    if callable(act):
        return act
    if act is None:
        return _identity
    if act not in _ACTIVATIONS:
        raise ValueError(f"act is {act!r}. Pass a function, None or one of {list(_ACTIVATIONS)}.")
    return _ACTIVATIONS[act]


def _check(x: jax.Array, z: jax.Array | None, epsilon: float, **per_channel: jax.Array) -> None:
    check_number("epsilon", epsilon)
    if z is not None and not hasattr(z, "dtype"):
        raise TypeError(
            f"z is {z!r}, but it is the shortcut: an array with the shape of x, or None. Give a "
            "layer's use_running_average by keyword."
        )
    if x.ndim < 2:
        raise ValueError(f"x has the shape {x.shape}, but needs a batch axis and a channel axis.")
    for name, array in (("x", x), ("z", z)):
        if array is not None and not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{name} has the dtype {array.dtype}. Cast it to a floating type.")
    if z is not None and z.shape != x.shape:
        raise ValueError(
            f"z has the shape {z.shape} and x has {x.shape}. They must be equal: project the "
            "shortcut first, or pass z=None for no shortcut."
        )
    for name, vector in per_channel.items():
        if jnp.shape(vector) != x.shape[-1:]:
            raise ValueError(
                f"{name} has the shape {jnp.shape(vector)}, but x, of shape {x.shape}, needs "
                f"{x.shape[-1:]}. Channels go last: transpose an NCHW input to NHWC."
            )


def _batch_axes(x: jax.Array) -> tuple[int, ...]:
    return tuple(range(x.ndim - 1))


def _spread(vector: jax.Array, x: jax.Array) -> jax.Array:
    """Gives a per-channel vector the rank of `x`."""
    return jnp.expand_dims(vector, _batch_axes(x))


def _batch_mean(x: jax.Array, axis_name: AxisName | None) -> jax.Array:
    mean = x.mean(_batch_axes(x))
    return mean if axis_name is None else lax.pmean(mean, axis_name)


def _normalize(
    x: jax.Array, scale: jax.Array, bias: jax.Array, mean: jax.Array, inv_std: jax.Array
) -> jax.Array:
    centred = x.astype(mean.dtype) - _spread(mean, x)
    return centred * _spread(inv_std * scale, x) + _spread(bias, x)


def _add_shortcut(wide: jax.Array, z: jax.Array | None, x_dtype: jnp.dtype) -> jax.Array:
    """Adds at the statistics' precision, and rounds once."""
    if z is None:
        return wide.astype(x_dtype)
    return (wide + z.astype(wide.dtype)).astype(jnp.promote_types(x_dtype, z.dtype))


def _forward(
    relu: bool,
    axis_name: AxisName | None,
    x: jax.Array,
    z: jax.Array | None,
    scale: jax.Array,
    bias: jax.Array,
    epsilon: jax.Array,
) -> Outputs:
    wide = x.astype(scale.dtype)
    mean = _batch_mean(wide, axis_name)
    # A second pass, because E[x²] − E[x]² cancels when the mean is large.
    centred = wide - _spread(mean, x)
    var = _batch_mean(centred * centred, axis_name)
    y = _add_shortcut(_normalize(x, scale, bias, mean, lax.rsqrt(var + epsilon)), z, x.dtype)
    return (jax.nn.relu(y) if relu else y), mean, var


_fused = jax.custom_jvp(_forward, nondiff_argnums=(0, 1))


@_fused.defjvp
def _fused_jvp(
    relu: bool, axis_name: AxisName | None, primals: tuple, tangents: tuple
) -> tuple[Outputs, Outputs]:
    x, _, scale, _, epsilon = primals
    y, mean, var = _forward(relu, axis_name, *primals)
    saved = x, scale, mean, lax.rsqrt(var + epsilon), pack_positive(y) if relu else None
    return (y, mean, var), _linearized(axis_name, saved, tangents)


# The backward pass is this function transposed. Under `checkpoint` it keeps `saved` and no more.
@functools.partial(jax.checkpoint, static_argnums=0)
def _linearized(axis_name: AxisName | None, saved: tuple, tangents: tuple) -> Outputs:
    """The tangents of y, mean and variance, arranged to transpose into two sums and one pass."""
    x, scale, mean, inv_std, positive = saved
    dx, dz, dscale, dbias, depsilon = tangents
    centred, dx = x.astype(mean.dtype) - _spread(mean, x), dx.astype(mean.dtype)
    dmean = _batch_mean(dx, axis_name)
    dvar = 2 * _batch_mean(centred * dx, axis_name)
    # As y = gain · centred + bias. Summing x and taking the mean off afterwards would cancel.
    gain = inv_std * scale
    dgain = inv_std * dscale - 0.5 * gain * inv_std**2 * (dvar + depsilon)
    doffset = dbias - gain * dmean
    dy = _spread(gain, x) * dx + _spread(dgain, x) * centred + _spread(doffset, x)
    dy = _add_shortcut(dy, dz, x.dtype)
    if positive is not None:
        dy = jnp.where(unpack_positive(positive, dy), dy, 0)
    return dy, dmean, dvar
