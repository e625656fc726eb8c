"""Masks to and from the bits of a file: lowest bit first, padded only at the end."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.host import aligned_empty
from jaxsparse.core.sharding import Region
from jaxsparse.masks.packing import PackedMask
from jaxsparse.storage import streams
from jaxsparse.storage.errors import corrupted, parse_shape
from jaxsparse.storage.manifest import Manifest
from jaxsparse.storage.streams import (
    BOOL,
    BYTE,
    ChunkedArray,
    LazyArray,
    in_memory,
    region_shape,
    within,
)


def byte_count(bits: int) -> int:
    """The bytes that hold so many bits."""
    return -(-bits // 8)


def to_bits(mask: LazyArray) -> ChunkedArray:
    """A mask as it is written in row-major order."""
    return ChunkedArray((byte_count(mask.size),), BYTE, pack_pieces(mask.slabs()))


def pack_pieces(pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The bits of entries that come in flat pieces of any length."""
    return (np.packbits(piece, bitorder="little") for piece in streams.in_multiples(pieces, 8))


def stored_bits(
    manifest: Manifest, name: str, block: int | None = None
) -> tuple[tuple[int, ...], LazyArray]:
    """The shape and the packed bits of a tensor's mask."""
    shape = parse_shape(manifest.path, name, manifest.tensors[name].get("shape"))
    bits = manifest.payload(name, "mask", block)
    if (bits.shape, bits.dtype) != ((byte_count(math.prod(shape)),), BYTE):
        raise corrupted(manifest.path, f"the mask of {name!r} does not have the bits for {shape}")
    return shape, bits


def from_bits(shape: tuple[int, ...], bits: LazyArray) -> LazyArray:
    """The mask that packed bits stand for."""

    def read(start: int, stop: int) -> np.ndarray:
        entries = np.unpackbits(bits.read(start // 8, byte_count(stop)), bitorder="little")
        return entries[start % 8 :][: stop - start].view(BOOL)

    return LazyArray(shape, BOOL, read)


def from_numbers(array: LazyArray, refuse: Callable[[str], Exception]) -> LazyArray:
    """The mask in an array of 0 and 1. For anything else, `refuse(what)` is raised."""
    if array.dtype != BOOL and not (
        jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)
    ):
        raise refuse(
            "pickled objects" if array.dtype.hasobject else f"values of type {array.dtype}"
        )

    def read(start: int, stop: int) -> np.ndarray:
        values = array.read(start, stop)
        if values.dtype == BOOL:
            values = values.view(BYTE)  # A file's bool can be any byte.
        if values.dtype == BYTE and values.max(initial=0) <= 1:
            return values.view(BOOL)
        with np.errstate(invalid="ignore"):
            ones = values == 1
            others = ~ones & (values != 0)
        if others.any():
            raise refuse(f"the value {values[others][0]}")
        return ones

    return LazyArray(array.shape, BOOL, read)


def from_memory(name: str, mask: Any) -> LazyArray:
    """A caller's mask, packed or not."""
    if isinstance(mask, PackedMask):
        return _from_packed(name, mask)
    return from_numbers(
        in_memory(name, mask),
        lambda what: ValueError(f"The mask {name!r} holds {what}. A mask holds only 0 and 1."),
    )


def _from_packed(name: str, mask: PackedMask) -> LazyArray:
    """Unpacks only what is read, seeing the mask as planes of `length` lines of `line` entries."""
    streams.check_on_this_process(name, mask.bits)
    shape = tuple(mask.shape)
    axis = mask.axis
    if (mask.bits.shape, mask.bits.dtype) != (packed_shape(shape, axis), BYTE):
        raise InputError(
            f"The packed mask {name!r} of shape {shape} needs uint8 bits of shape "
            f"{packed_shape(shape, axis)}, but has {mask.bits.dtype} of {mask.bits.shape}."
        )
    length = shape[axis]
    line = math.prod(shape[axis + 1 :])
    plane = length * line

    def read(start: int, stop: int) -> np.ndarray:
        if start == stop:
            return np.empty(0, BOOL)
        bits = np.asarray(mask.bits).reshape(-1, byte_count(length), line)
        first = start // plane
        last = -(-stop // plane)
        if plane <= streams.SLAB:
            entries = np.unpackbits(bits[first:last], 1, length, bitorder="little")
            return entries.reshape(-1)[start % plane :][: stop - start].view(BOOL)
        pieces = []
        for index in range(first, last):
            low = max(start - index * plane, 0)
            high = min(stop - index * plane, plane)
            lines = bits[index, low // (8 * line) : -(-high // (8 * line))]
            entries = np.unpackbits(lines, 0, bitorder="little")
            pieces.append(entries.reshape(-1)[low % (8 * line) :][: high - low])
        return np.concatenate(pieces).view(BOOL)

    return LazyArray(shape, BOOL, read)


def packed_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """The shape of a mask's bits, packed along `axis`."""
    return (*shape[:axis], byte_count(shape[axis]), *shape[axis + 1 :])


def read_packed(mask: LazyArray, axis: int, regions: Sequence[Region]) -> list[np.ndarray]:
    """Regions of the mask's bits as packed along `axis`, with only a slab unpacked at a time."""
    parts = [aligned_empty(region_shape(region), BYTE) for region in regions]
    for part in parts:
        part.fill(0)

    def with_span(region: Region, start: int, stop: int) -> Region:
        return (*region[:axis], range(start, stop), *region[axis + 1 :])

    length = mask.shape[axis]
    wanted = [with_span(r, 8 * r[axis].start, min(8 * r[axis].stop, length)) for r in regions]
    for number, overlap, entries in mask.pieces(wanted):
        # A piece may start inside a byte, which it then shares with the piece before it.
        start = overlap[axis].start
        for run in np.split(entries, [-start % 8], axis):
            if run.size:
                packed = np.packbits(run, axis, bitorder="little")
                place = with_span(overlap, start // 8, start // 8 + packed.shape[axis])
                parts[number][within(place, regions[number])] |= packed << start % 8
                start += run.shape[axis]
    return parts
