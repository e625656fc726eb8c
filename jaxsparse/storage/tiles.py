"""Large masks in tiles, so that a shard along any axis lies in few of a file's bytes.

Tiles only reorder a mask's entries: tile follows tile, and both they and their entries are in
row-major order. Those at the far edges are cut short, so nothing is padded.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxsparse.core.layout import Shape
from jaxsparse.core.sharding import Region
from jaxsparse.storage import bits, streams
from jaxsparse.storage.errors import corrupted, is_count, parse_shape
from jaxsparse.storage.manifest import Manifest
from jaxsparse.storage.streams import BOOL, BYTE, ChunkedArray, LazyArray, region_shape, spans

TILE = 2**16
"""The most entries in a tile that is written. Its checksum then adds at most 0.2%."""

BAND = 2**22
"""The most entries that are reordered at a time, and so the format's limit on a tile."""

_SHORTEST_RUN = 8
"""Neighbours that a tile keeps together. Moving fewer at a time is several times slower."""


def choose_tile(shape: Shape) -> Shape | None:
    """The tile for a mask, or None if it is small enough to be one.

    Any axis may be the sharded one, so all are cut about equally often. They are cut in halves,
    since devices mostly come in powers of two.
    """
    if math.prod(shape) <= TILE:
        return None
    tile = list(shape)

    def half(axis: int) -> int:
        return -(-tile[axis] // 2)

    while math.prod(tile) > TILE:
        axes = [axis for axis, length in enumerate(tile) if length > 1]
        axis = axes[0]
        # A writer gets the mask row by row, so it must hold all the tiles that share these rows.
        if tile[axis] * math.prod(shape[axis + 1 :]) <= BAND:
            axes = [a for a in axes if half(a) * math.prod(shape[a + 1 :]) >= _SHORTEST_RUN]
            axis = min(axes, key=lambda a: round(math.log2(shape[a] / tile[a])))
        tile[axis] = half(axis)
    return tuple(tile)


def block_of(tile: Sequence[int]) -> int:
    """The bytes per checksum of a tiled mask: those of one tile, so that it can be read alone."""
    return bits.byte_count(math.prod(tile))


def to_bits(mask: LazyArray, tile: Shape) -> ChunkedArray:
    """A mask as it is written in the tiles of `choose_tile`, reading it once and in order."""

    def tiled(box: Region) -> np.ndarray:
        # With those tiles, a box has the same place in row-major order as in the file.
        plain = mask.read(*_place(box, mask.shape))
        plain = np.packbits(plain, bitorder="little") if in_bytes else np.ascontiguousarray(plain)
        stored = np.empty_like(plain)
        for target, source in _matching_views(stored, plain, box, in_bytes or tile):
            target[...] = source
        return stored

    in_bytes = _tile_in_bytes(mask.shape, tile)
    pieces = map(tiled, _boxes(mask.shape, tile, [tuple(map(range, mask.shape))]))
    chunks = pieces if in_bytes else bits.pack_pieces(pieces)
    return ChunkedArray((bits.byte_count(mask.size),), BYTE, chunks)


def stored_mask(manifest: Manifest, name: str) -> LazyArray:
    """The mask of a tensor that has a `tile`, of which nothing is read yet."""
    about = manifest.tensors[name]
    shape = parse_shape(manifest.path, name, about.get("shape"))
    tile = about["tile"]
    if not (
        manifest.format == "masks"
        and isinstance(tile, list)
        and 0 < len(tile) == len(shape)
        and all(is_count(t) and 0 < t <= n for t, n in zip(tile, shape, strict=True))
        and math.prod(tile) <= BAND
    ):
        raise corrupted(manifest.path, f"{name!r} cannot have the tile {tile!r:.80}")

    def read(start: int, stop: int) -> np.ndarray:
        parts = mask.read_regions(list(_rectangles(shape, start, stop)))
        return np.concatenate([np.empty(0, BOOL), *parts], axis=None)

    _, packed = bits.stored_bits(manifest, name, block_of(tile))
    mask = _Tiled(shape, BOOL, read, tuple(tile), packed)
    return mask


@dataclasses.dataclass(frozen=True)
class _Tiled(LazyArray):
    tile: Shape
    packed: LazyArray

    def covering(self, regions: Sequence[Region]) -> Iterator[tuple[Region, np.ndarray]]:
        in_bytes = _tile_in_bytes(self.shape, self.tile)
        entries = bits.from_bits((self.size,), self.packed)
        for box in _boxes(self.shape, self.tile, regions):
            i, j = _place(box, self.shape)
            stored = self.packed.read(i // 8, j // 8) if in_bytes else entries.read(i, j)
            plain = np.empty_like(stored)
            for source, target in _matching_views(stored, plain, box, in_bytes or self.tile):
                target[...] = source
            plain = np.unpackbits(plain, bitorder="little") if in_bytes else plain
            yield box, plain.view(BOOL).reshape(region_shape(box))


def _tile_in_bytes(shape: Shape, tile: Shape) -> Shape | None:
    """The tile of the packed mask, if its rows are whole bytes. Those are quicker to reorder."""
    return None if shape[-1] % 8 or tile[-1] % 8 else (*tile[:-1], tile[-1] // 8)


def _boxes(shape: Shape, tile: Shape, regions: Sequence[Region]) -> Iterator[Region]:
    """The tiles that `regions` touch, joined into boxes that are each contiguous in the file."""
    needed = np.zeros([-(-n // t) for n, t in zip(shape, tile, strict=True)], BOOL)
    for region in filter(all, regions):
        pairs = zip(region, tile, strict=True)
        needed[tuple(slice(span.start // t, -(-span.stop // t)) for span, t in pairs)] = True

    def inside(leading: Region, needed: np.ndarray) -> Iterator[Region]:
        """The boxes within `leading`, which is one tile long on each of the first axes."""
        axis = len(leading)
        length = shape[axis]
        step = tile[axis]
        trailing = shape[axis + 1 :]
        layer = math.prod(region_shape(leading)) * step * math.prod(trailing)
        layers = needed.reshape(len(needed), -1)
        # Runs of layers that are needed whole are read together. The others are cut further.
        whole = layers.all(1) & (layer <= BAND)
        edges = np.flatnonzero(np.diff(whole, prepend=False, append=False))
        for first, last in edges.reshape(-1, 2).tolist():
            for i, j in spans(first, last, max(1, streams.SLAB // layer)):
                yield (*leading, range(length)[i * step : j * step], *map(range, trailing))
        for i in np.flatnonzero(layers.any(1) & ~whole).tolist():
            yield from inside((*leading, range(length)[i * step : (i + 1) * step]), needed[i])

    return inside((), needed)


def _place(box: Region, shape: Shape) -> tuple[int, int]:
    """Where a box starts and stops among the stored entries."""
    lengths = region_shape(box)
    start = sum(
        math.prod(lengths[:axis]) * span.start * math.prod(shape[axis + 1 :])
        for axis, span in enumerate(box)
    )
    return start, start + math.prod(lengths)


def _matching_views(
    stored: np.ndarray, plain: np.ndarray, box: Region, tile: Shape
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each size of tile in a box, views of the same elements in its two flat orders."""
    plain = plain.reshape(*region_shape(box)[:-1], -1)  # The last axis may count bytes.
    # Each axis becomes two, so those of length 1 go, lest NumPy run out of axes.
    steps = [step for step, length in zip(tile, plain.shape, strict=True) if length > 1] or [1]
    plain = np.atleast_1d(plain.squeeze())
    for cuts in itertools.product(*map(_cuts, plain.shape, steps)):
        places, counts, lengths = zip(*cuts, strict=True)
        tiles = stored  # It becomes (*counts, elements of a tile), one axis at a time.
        for place, count, total in zip(places, counts, plain.shape, strict=True):
            tiles = tiles.reshape(*tiles.shape[:-1], total, -1)[..., place, :]
            tiles = tiles.reshape(*tiles.shape[:-2], count, -1)
        grid = plain[places].reshape(np.ravel([counts, lengths], order="F"))
        grid = grid.transpose(*range(0, grid.ndim, 2), *range(1, grid.ndim, 2))
        row = f"V{lengths[-1]}"  # As one element, a tile's row is copied much faster.
        yield tiles.reshape(grid.shape).view(row), grid.view(row)


def _cuts(length: int, step: int) -> list[tuple[slice, int, int]]:
    """Along an axis, the span, number and length of the whole tiles, and of the short last one."""
    count, rest = divmod(length, step)
    cuts = [(slice(length - rest), count, step), (slice(length - rest, length), 1, rest)]
    return [cut for cut in cuts if cut[1] and cut[2]]


def _rectangles(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """The few regions that make up `array.ravel()[start:stop]`, in order."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        index = [start // stride % length for stride, length in zip(strides, shape, strict=True)]
        axis = next(a for a, n in enumerate(strides) if start % n == 0 and start + n <= stop)
        along = range(index[axis], shape[axis])[: (stop - start) // strides[axis]]
        yield (*(range(i, i + 1) for i in index[:axis]), along, *map(range, shape[axis + 1 :]))
        start += len(along) * strides[axis]
