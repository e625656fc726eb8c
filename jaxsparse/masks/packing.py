"""Masks at one bit per weight."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxsparse.core.layout import Shape
from jaxsparse.core.sharding import freely_sharded


@struct.dataclass
class PackedMask:
    """A mask with eight entries in each byte. `apply_masks` takes it in place of a mask.

    Attributes:
        bits: uint8, as `np.packbits(mask, axis, bitorder="little")` gives.
        shape: The shape of the mask.
        axis: The packed axis, counted from 0.
    """

    bits: Any
    shape: Shape = struct.field(pytree_node=False)
    axis: int = struct.field(pytree_node=False)


def pack(mask: Any, axis: int = -1) -> PackedMask:
    """Packs a bool array along `axis`. A NumPy array stays on the host."""
    if isinstance(mask, PackedMask):
        return mask if mask.axis == axis % len(mask.shape) else pack(unpack(mask), axis)
    axis %= mask.ndim
    if isinstance(mask, np.ndarray):
        return PackedMask(np.packbits(mask, axis, bitorder="little"), mask.shape, axis)
    return PackedMask(_pack_bits(mask, axis), mask.shape, axis)


def unpack(mask: Any) -> Any:
    """The bool array of a mask, packed or not."""
    if not isinstance(mask, PackedMask):
        return mask
    length = mask.shape[mask.axis]
    if isinstance(mask.bits, np.ndarray):
        return np.unpackbits(mask.bits, mask.axis, length, bitorder="little").view(bool)
    return _unpack_bits(mask.bits, mask.axis, length)


def _bit_values(ndim: int, axis: int) -> jax.Array:
    """1, 2, 4, … 128 along the axis after `axis`."""
    shape = [8 if each == axis + 1 else 1 for each in range(ndim + 1)]
    return jnp.uint8(1) << jax.lax.broadcasted_iota(jnp.uint8, shape, axis + 1)


@jax.jit(static_argnames="axis")
def _pack_bits(mask: jax.Array, axis: int) -> jax.Array:
    def packed(mask: jax.Array) -> jax.Array:
        widths = [(0, -size % 8 if each == axis else 0) for each, size in enumerate(mask.shape)]
        padded = jnp.pad(mask, widths)
        shape = (*mask.shape[:axis], padded.shape[axis] // 8, 8, *mask.shape[axis + 1 :])
        values = jnp.where(padded.reshape(shape), _bit_values(mask.ndim, axis), jnp.uint8(0))
        return values.sum(axis + 1, dtype=jnp.uint8)

    return freely_sharded(packed, mask, like=mask)


@jax.jit(static_argnames=("axis", "length"))
def _unpack_bits(bits: jax.Array, axis: int, length: int) -> jax.Array:
    def unpacked(bits: jax.Array) -> jax.Array:
        entries = (jnp.expand_dims(bits, axis + 1) & _bit_values(bits.ndim, axis)) != 0
        shape = (*bits.shape[:axis], bits.shape[axis] * 8, *bits.shape[axis + 1 :])
        return jax.lax.slice_in_dim(entries.reshape(shape), 0, length, axis=axis)

    return freely_sharded(unpacked, bits, like=bits)
