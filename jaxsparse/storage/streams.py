"""Arrays on their way out of a file or into one, of which only a part is ever in memory."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.host import aligned_empty
from jaxsparse.core.sharding import Region

SLAB = 2**21
"""About how many elements are converted at a time."""

BYTE = np.dtype(np.uint8)
BOOL = np.dtype(np.bool_)


@dataclasses.dataclass(frozen=True)
class Shaped:
    """An array's shape and dtype."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class ChunkedArray(Shaped):
    """An array to be written."""

    chunks: Iterable[np.ndarray]
    """Its elements in row-major order. A generator does its work only when their turn comes."""

    def as_bytes(self) -> Iterator[np.ndarray]:
        """The chunks as flat bytes, which must come to just the size that the header promises."""
        written = 0
        for chunk in self.chunks:
            written += chunk.nbytes
            yield raw_bytes(chunk)
        if written != self.nbytes:
            raise RuntimeError(
                f"An array changed while it was saved: {written} bytes came for {self.nbytes}."
            )


@dataclasses.dataclass(frozen=True)
class LazyArray(Shaped):
    """An array that is read in parts, as a rule from an open file."""

    read: Callable[[int, int], np.ndarray]
    """From `start` and `stop`, the elements `array.ravel()[start:stop]`."""

    def load(self) -> np.ndarray:
        """The whole array."""
        return self.read(0, self.size).reshape(self.shape)

    def slabs(self) -> Iterator[np.ndarray]:
        """The flat array, in pieces."""
        return (self.read(start, stop) for start, stop in spans(0, self.size))

    def read_regions(self, regions: Sequence[Region]) -> list[np.ndarray]:
        """Rectangular parts of the array, in one pass that skips what none of them needs."""
        parts = [aligned_empty(region_shape(region), self.dtype) for region in regions]
        for number, overlap, data in self.pieces(regions):
            parts[number][within(overlap, regions[number])] = data
        return parts

    def pieces(self, regions: Sequence[Region]) -> Iterator[tuple[int, Region, np.ndarray]]:
        """The regions in pieces: the number of one, a part of it, and the elements there."""
        for box, data in self.covering(regions):
            for number, region in enumerate(regions):
                overlap = _overlap(box, region)
                if all(overlap):
                    yield number, overlap, data[within(overlap, box)]

    def covering(self, regions: Sequence[Region]) -> Iterator[tuple[Region, np.ndarray]]:
        """Boxes that cover the regions and are each read in one go, with their elements."""
        for slab in _slabs(self.shape, regions) if self.size else ():
            if any(all(_overlap(slab, region)) for region in regions):
                start = _flat_index([span.start for span in slab], self.shape)
                yield (
                    slab,
                    self.read(start, start + math.prod(region_shape(slab))).reshape(
                        region_shape(slab)
                    ),
                )


def from_bytes(
    shape: tuple[int, ...], dtype: np.dtype, read_bytes: Callable[[int, int], np.ndarray]
) -> LazyArray:
    """The array whose bytes `read_bytes(start, stop)` gives."""
    width = dtype.itemsize
    return LazyArray(shape, dtype, lambda i, j: read_bytes(i * width, j * width).view(dtype))


def in_memory(name: str, array: Any) -> LazyArray:
    """A NumPy or JAX array, which is fetched from its devices only when it is read."""
    check_on_this_process(name, array)
    dtype = np.dtype(array.dtype).newbyteorder("=")

    def read(start: int, stop: int) -> np.ndarray:
        host = np.asarray(array)
        flat = host.reshape(-1) if host.flags.c_contiguous else host.flat
        return flat[start:stop].astype(dtype, copy=False)

    return LazyArray(tuple(array.shape), dtype, read)


def check_on_this_process(name: str, array: Any) -> None:
    """Refuses what has no values here to be saved."""
    if isinstance(array, jax.core.Tracer) or not isinstance(
        array, jax.Array | np.ndarray | np.generic
    ):
        raise TypeError(
            f"{name!r} is a {type(array).__name__}, which has no values to save. "
            "Pass NumPy or JAX arrays, outside `jax.jit`."
        )
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        raise InputError(
            f"{name!r} is spread over several processes. Gather it with "
            "`jax.experimental.multihost_utils.process_allgather`, and save from one of them."
        )


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """An array's elements in row-major order, as flat bytes."""
    flat = np.ascontiguousarray(array).reshape(-1)
    return flat.view(BYTE) if flat.nbytes else np.empty(0, BYTE)


def spans(start: int, stop: int, step: int | None = None) -> Iterator[tuple[int, int]]:
    """Cuts a range into pieces of `step`, by default of a slab."""
    step = step or SLAB
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def in_multiples(pieces: Iterable[np.ndarray], block: int) -> Iterator[np.ndarray]:
    """Cuts flat pieces anew, so that each but the last is a whole number of blocks."""
    spare = np.empty(0)
    for piece in pieces:
        if spare.size:  # Only the block that two pieces share is copied.
            missing = block - spare.size
            spare = np.concatenate([spare, piece[:missing]])
            piece = piece[missing:]
            if spare.size < block:
                continue
            yield spare
        whole = piece.size - piece.size % block
        if whole:
            yield piece[:whole]
        spare = piece[whole:]
    if spare.size:
        yield spare


def region_shape(region: Region) -> tuple[int, ...]:
    """The shape of a region."""
    return tuple(map(len, region))


def within(inner: Region, outer: Region) -> tuple[Any, ...]:
    """The index of `inner` in an array that holds just `outer`."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(i.start - o.start, i.stop - o.start) for i, o in pairs)


def _overlap(first: Region, second: Region) -> Region:
    pairs = zip(first, second, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def _flat_index(index: Sequence[int], shape: Sequence[int]) -> int:
    return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))


def _slabs(shape: tuple[int, ...], regions: Sequence[Region]) -> Iterator[Region]:
    """Regions of at most a slab, each contiguous in the file, that cover the given ones."""
    if not shape:
        yield ()
        return
    bounds = [
        range(min(span.start for span in along), max(span.stop for span in along))
        for along in zip(*regions, strict=True)
    ]
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= SLAB)
    step = SLAB // math.prod(shape[axis + 1 :])
    trailing = tuple(range(length) for length in shape[axis + 1 :])
    for leading in itertools.product(*bounds[:axis]):
        for start, stop in spans(bounds[axis].start, bounds[axis].stop, step):
            yield (*(range(i, i + 1) for i in leading), range(start, stop), *trailing)
