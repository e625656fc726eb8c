"""Which elements passed a ReLU, held at one bit each between the forward and backward passes.

Unlike a stored mask, these bits may run along any axis, so the quickest one is chosen.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsparse.core.sharding import sharding_is_hidden
from jaxsparse.structured.shrink.custom_derivatives import PACKING_SCOPE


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
    groups = positive.reshape(*before, -(-size // 8), 8, *after).astype(jnp.uint8)
    # XLA stores the result of a reduction. Eight slices joined by `|` would be recomputed in the
    # backward pass, from a `z` kept alive for the purpose.
    with jax.named_scope(PACKING_SCOPE):
        return lax.reduce_sum(groups << _positions(y, axis), (axis + 1,))


def unpack_positive(bits: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `pack_positive`, for a `y` with the shape and sharding of `like`."""
    axis = _packing_axis(like)
    if axis is None:
        return bits
    groups = (jnp.expand_dims(bits, axis + 1) >> _positions(like, axis)) & 1
    positive = lax.collapse(groups != 0, axis, axis + 2)
    return lax.slice_in_dim(positive, 0, like.shape[axis], axis=axis)


def _positions(like: jax.Array, axis: int) -> jax.Array:
    """0 to 7, along a new axis after `axis`."""
    shape = [8 if i == axis + 1 else 1 for i in range(like.ndim + 1)]
    return lax.broadcasted_iota(jnp.uint8, shape, axis + 1)


def _packing_axis(like: jax.Array) -> int | None:
    """The axis that needs the least padding, or None if each is split over devices or symbolic.

    Among equals the spatial axes come first, as they are rarely split, and the channels last, so
    that they stay contiguous for vector units.
    """
    spec = jax.typeof(like).sharding.spec
    # On Auto axes the batch is likely to be split, and a byte along it would span devices.
    batch = () if sharding_is_hidden(like) else (0,)
    whole = [
        axis
        for axis in (*range(1, like.ndim - 1), *batch, like.ndim - 1)
        if spec[axis] is None and not jax.export.is_symbolic_dim(like.shape[axis])
    ]
    return min(whole, key=lambda axis: -like.shape[axis] % 8 / like.shape[axis], default=None)
