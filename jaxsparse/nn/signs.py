"""Which elements passed a ReLU, held at one bit each between the forward and backward passes.

Unlike a stored mask, these bits may run along any axis, so the quickest one is chosen.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def pack_positive(y: jax.Array) -> jax.Array:
    """`y > 0` at eight elements a byte."""
    axis = _packing_axis(y)
    positive = y > 0
    if axis is None:
        return positive
    before, size, after = y.shape[:axis], y.shape[axis], y.shape[axis + 1 :]
    if size % 8:
        widths = [(0, -size % 8 if i == axis else 0) for i in range(y.ndim)]
        positive = jnp.pad(positive, widths)
    groups = positive.reshape(*before, -1, 8, *after).astype(jnp.uint8)
    # Eight slices make one elementwise loop, where `jnp.packbits` makes a reduction.
    planes = [lax.index_in_dim(groups, bit, axis + 1, keepdims=False) << bit for bit in range(8)]
    return functools.reduce(jnp.bitwise_or, planes)


def unpack_positive(bits: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `pack_positive`, for a `y` with the shape and sharding of `like`."""
    axis = _packing_axis(like)
    if axis is None:
        return bits
    weights = np.array([1 << bit for bit in range(8)], np.uint8)
    weights = np.expand_dims(weights, [i for i in range(like.ndim + 1) if i != axis + 1])
    groups = (jnp.expand_dims(bits, axis + 1) & weights) != 0
    positive = lax.collapse(groups, axis, axis + 2)
    return lax.slice_in_dim(positive, 0, like.shape[axis], axis=axis)


def _packing_axis(like: jax.Array) -> int | None:
    """The axis that needs the least padding, or None if every axis is split over devices.

    Among equals a spatial axis wins: the channels stay contiguous for vector units. The batch is
    a last resort, since it is usually split over devices even when its type does not say so.
    """
    spec = jax.typeof(like).sharding.spec
    whole = [axis for axis in range(like.ndim) if spec[axis] is None]
    candidates = [axis for axis in whole if axis > 0] or whole
    return min(candidates, key=lambda axis: -like.shape[axis] % 8 / like.shape[axis], default=None)
