"""The threshold above which a given number of keys lie, found by counting alone.

Each pass over the scores counts those at or above a grid of thresholds, and the two on either side
of the answer become the next bracket. Sampling and interpolation only decide where the grid goes,
so they change the number of passes (about four) and never the answer. The counts by row then say
where the kept ties end.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.layout import Shape, extent, other_axes
from jaxsparse.core.sharding import on_mesh, varying_like
from jaxsparse.patterns.topk.counts import (
    Count,
    column_axes,
    count_reduction,
    count_true,
    last_true,
    reduce_together,
)
from jaxsparse.patterns.topk.keys import KeySpace

_THRESHOLDS = 7
_SAMPLE_SIZE = 2**16
_WORTH_SAMPLING = 2**17
_FOCUS_ROWS = 192

ToKeys = Callable[[Any], jax.Array]


class Bound(NamedTuple):
    """One end of a bracket.

    Attributes:
        key: The threshold.
        surplus: How many more entries are at or above it than are to be kept.
        parts: The count of those entries in each part (a row, or a leaf of a global ranking).
    """

    key: Any
    surplus: Any
    parts: Count


class Grid(NamedTuple):
    """Evenly spaced thresholds."""

    start: Any
    step: Any


class Tally(NamedTuple):
    """What a pass finds: the counts by threshold and part, and the extreme keys in the bracket."""

    parts: Count
    lowest: jax.Array
    highest: jax.Array


Probe = Callable[[jax.Array, Bound, Bound], Tally]
"""`probe(thresholds, low, high)` makes one pass, for thresholds inside the bracket."""


def tally_rows(keys: jax.Array, thresholds: jax.Array, low: jax.Array, high: jax.Array) -> Tally:
    """One pass over an array, with its rows as the parts."""
    limits = jnp.iinfo(keys.dtype)
    top, bottom = keys.dtype.type(limits.max), keys.dtype.type(limits.min)
    *counts, lowest, highest = reduce_together(
        [
            *(count_reduction(keys >= threshold) for threshold in thresholds),
            (jnp.where(keys >= low, keys, top), lax.min, top),
            (jnp.where(keys < high, keys, bottom), lax.max, bottom),
        ],
        column_axes(keys.shape),
    )
    return Tally(Count.of(jnp.stack(counts)), lowest.min(initial=top), highest.max(initial=bottom))


def find_bracket(
    probe: Probe, source: Any, sizes: Count, keep: Count, space: KeySpace, guess: Grid | None = None
) -> tuple[Bound, Bound]:
    """Narrows a bracket until one end keeps exactly `keep`, or all the keys in it are equal.

    Args:
        probe: Makes a pass. It computes the keys anew, so that they need not be stored.
        source: The arrays that it reads.
        sizes: The number of entries in each part.
        keep: The number of entries to keep.
        space: The range of the keys.
        guess: Where to look first.
    """

    def bound(key: Any, parts: Count) -> Bound:
        return Bound(key, parts.sum().minus(keep).approximate(), parts)

    def is_open(state: tuple[Bound, Bound, Grid]) -> jax.Array:
        low, high, _ = state
        return (low.surplus > 0) & (high.surplus < 0) & (low.key + 1 < high.key)

    def narrow(state: tuple[Bound, Bound, Grid]) -> tuple[Bound, Bound, Grid]:
        low, high, grid = state
        width = _width(low.key, high.key)
        thresholds = _thresholds(grid, low.key, high.key)
        tally = probe(thresholds, low, high)
        bounds = jax.vmap(bound)(thresholds, tally.parts)
        enough = jnp.sum(bounds.surplus >= 0, dtype=jnp.int32)
        low = _bound_or(bounds, enough - 1, low)
        high = _bound_or(bounds, enough, high)
        # Shrinking to keys that occur ends the search at once among many equal scores.
        low = low._replace(key=jnp.maximum(low.key, tally.lowest))
        high = high._replace(key=jnp.minimum(high.key, tally.highest + 1))
        return low, high, _next_grid(low, high, width, space)

    low, high = bound(space.pruned, sizes), bound(space.beyond, sizes.minus(sizes))
    step = np.float32((int(space.beyond) - int(space.pruned)) / (_THRESHOLDS + 1))
    grid = guess or Grid(space.dtype(int(space.pruned) + int(step)), step)
    return lax.while_loop(is_open, narrow, varying_like((low, high, grid), (source, keep)))[:2]


def bisect_keys(keys: jax.Array, ranks: jax.Array, space: KeySpace) -> jax.Array:
    """The key at each rank, 1 being the highest. A pass a bit, but quick to compile."""

    def enough(thresholds: jax.Array) -> jax.Array:
        counts = reduce_together(
            [count_reduction(keys >= each) for each in thresholds], range(keys.ndim)
        )
        return jnp.stack(counts) >= ranks

    bounds = (np.full(ranks.shape, key) for key in (space.pruned, space.beyond - 1))
    return last_true(enough, *bounds)


def guess_from_sample(keys: jax.Array, keep: Count, space: KeySpace) -> Grid:
    """A grid that spans three standard errors on either side of a sample's answer."""
    stride = max(keys.size // _SAMPLE_SIZE, 61)
    while math.gcd(stride, keys.size) > 1:  # Or the sample would miss some columns.
        stride += 1
    sample = lax.slice(keys.ravel(), (0,), (keys.size,), (stride,))
    share = jnp.clip(keep.rough / np.float32(keys.size), 0, 1)
    margin = 3 * jnp.sqrt(share * (1 - share) * sample.size) + 2
    ranks = jnp.clip(share * sample.size + margin * np.array([1, -1], np.float32), 1, sample.size)
    low, high = bisect_keys(sample, ranks.astype(jnp.int32), space)
    return Grid(low, jnp.maximum(_width(low, high + 1).astype(jnp.float32) / (_THRESHOLDS - 1), 1))


def _next_grid(low: Bound, high: Bound, last_width: jax.Array, space: KeySpace) -> Grid:
    """Close round the interpolated answer while that pays, and otherwise across the bracket."""
    span = _width(low.key, high.key)
    width = span.astype(jnp.float32)
    inside = low.surplus - high.surplus
    share = low.surplus / inside
    error = jnp.sqrt(share * (1 - share) / inside) + 0.05 * width / np.float32(space.binade)
    even = 1 / (_THRESHOLDS + 1)
    # After a miss the grid is even, so any two passes shrink the bracket at least fourfold.
    spacing = jnp.where(span <= last_width // 4, jnp.minimum(0.75 * error, even), even)
    step = jnp.maximum(spacing * width, 1)
    first = jnp.clip(share * width - step * (_THRESHOLDS // 2), step, width - step * _THRESHOLDS)
    return Grid(_advance(low.key, jnp.maximum(first, 1).astype(span.dtype)), step)


def _thresholds(grid: Grid, low: jax.Array, high: jax.Array) -> jax.Array:
    """The grid's thresholds, in order and strictly inside the bracket."""
    start = jnp.clip(grid.start, low + 1, high - 1)
    room = _width(start, high - 1)
    offsets = grid.step * np.arange(_THRESHOLDS, dtype=np.float32)
    return _advance(start, jnp.minimum(offsets.astype(room.dtype), room))


def _bound_or(bounds: Bound, index: jax.Array, otherwise: Bound) -> Bound:
    exists = (index >= 0) & (index < _THRESHOLDS)

    def pick(many: jax.Array, old: jax.Array) -> jax.Array:
        chosen = (np.arange(_THRESHOLDS, dtype=np.int32) == index).reshape(-1, *[1] * old.ndim)
        return jnp.where(exists, jnp.sum(many, 0, many.dtype, where=chosen), old)

    return jax.tree.map(pick, bounds, otherwise)


def _width(low: jax.Array, high: jax.Array) -> jax.Array:
    """`high - low`, unsigned, as it may not fit the keys' dtype."""
    return lax.bitcast_convert_type(high - low, jnp.dtype(f"u{low.dtype.name}"))


def _advance(key: jax.Array, offset: jax.Array) -> jax.Array:
    return key + lax.bitcast_convert_type(offset, key.dtype)


class Cutoff(NamedTuple):
    """Keeps keys from `low` up before the place (`row`, `column`), and from `high` up after it."""

    low: jax.Array
    high: jax.Array
    row: jax.Array
    column: jax.Array


def find_cutoff(
    to_keys: ToKeys, source: Any, keep: Count, space: KeySpace, *, alone: bool
) -> Cutoff:
    """The cutoff that keeps the `keep` highest keys, found in a few passes.

    Args:
        to_keys: Computes the keys from `source`, elementwise.
        source: A tree of arrays of one shape.
        keep: How many to keep.
        space: The range of the keys.
        alone: False under `vmap`, where a branch saves nothing because both sides run.
    """
    if on_mesh(source):
        return _find_cutoff(to_keys, source, keep, space, focus=False)
    shape = jax.tree.leaves(source)[0].shape
    matrix = _matrix_shape(shape)
    source = jax.tree.map(lambda array: array.reshape(matrix), source)
    focus = alone and matrix[0] >= 4 * _FOCUS_ROWS
    return _in_shape(_find_cutoff(to_keys, source, keep, space, focus), matrix, shape)


def barrier(source: Any, arguments: Any) -> tuple[Any, Any]:
    """Ties arrays to the arguments of one pass over them.

    Otherwise the compiler computes their keys once and stores them, which takes as much memory as
    the arrays themselves, and more time than all the passes that it saves.
    """
    return lax.optimization_barrier((source, arguments))


def bisect_cutoff(keys: jax.Array, keep: Count, space: KeySpace) -> Cutoff:
    """`find_cutoff` for small arrays, where compiling takes longer than a pass for each bit."""
    (low,) = bisect_keys(keys, keep.wrapped[None], space)
    places = _flat_index(keys.shape, range(keys.ndim))

    def fits(end: jax.Array) -> jax.Array:
        return count_true(keys >= jnp.where(places < end, low, low + 1)) <= keep.wrapped

    end = last_true(fits, np.int32(0), np.int32(keys.size))
    width = extent(keys.shape, column_axes(keys.shape))
    return Cutoff(low, low + 1, lax.div(end, np.int32(width)), lax.rem(end, np.int32(width)))


def apply_cutoff(keys: jax.Array, cutoff: Cutoff) -> jax.Array:
    """True for the entries that a cutoff keeps."""
    columns = column_axes(keys.shape)
    row = _flat_index(keys.shape, other_axes(keys.ndim, columns))
    width = np.int32(extent(keys.shape, columns))
    end = jnp.where(row < cutoff.row, width, jnp.where(row == cutoff.row, cutoff.column, 0))
    return keys >= jnp.where(_flat_index(keys.shape, columns) < end, cutoff.low, cutoff.high)


def _find_cutoff(to_keys: ToKeys, source: Any, keep: Count, space: KeySpace, focus: bool) -> Cutoff:
    def every_row(thresholds: jax.Array, low: Bound, high: Bound) -> Tally:
        arrays, bracket = barrier(source, (thresholds, low.key, high.key))
        return tally_rows(to_keys(arrays), *bracket)

    def open_rows(thresholds: jax.Array, low: Bound, high: Bound) -> Tally:
        """Reads only the rows with an entry in the bracket: the others' counts cannot change."""
        (rows,) = jnp.nonzero(low.parts.wrapped > high.parts.wrapped, size=_FOCUS_ROWS)
        keys = to_keys(jax.tree.map(lambda array: array.at[rows].get(mode="clip"), source))
        tally = tally_rows(keys, thresholds, low.key, high.key)
        known = jnp.broadcast_to(high.parts.wrapped, (len(thresholds), *high.parts.wrapped.shape))
        return tally._replace(parts=Count.of(known.at[:, rows].set(tally.parts.wrapped)))

    def probe(thresholds: jax.Array, low: Bound, high: Bound) -> Tally:
        few = low.surplus - high.surplus <= _FOCUS_ROWS
        return lax.cond(few, open_rows, every_row, thresholds, low, high)

    keys = to_keys(source)
    columns = column_axes(keys.shape)
    rows = other_axes(keys.ndim, columns)
    sizes = jnp.full(keys.shape[: len(rows)], extent(keys.shape, columns), jnp.int32)
    # A strided sample would cross the devices of a mesh.
    sampled = keys.size >= _WORTH_SAMPLING and not on_mesh(keys)
    low, high = find_bracket(
        probe if focus else every_row,
        source,
        Count.of(sizes),
        keep,
        space,
        guess_from_sample(keys, keep, space) if sampled else None,
    )
    # The entries left inside the bracket fill the remaining places, row by row.
    row, left = _fill(low.parts.minus(high.parts).wrapped, keep.minus(high.parts.sum()))
    arrays, row = barrier(source, row)
    keys = to_keys(arrays)
    if on_mesh(keys):
        in_row = _flat_index(keys.shape, rows) == row
        inside = count_true(in_row & (keys >= low.key) & (keys < high.key), rows)
    else:
        last = lax.dynamic_index_in_dim(keys.reshape(sizes.size, -1), row)
        inside = ((last >= low.key) & (last < high.key)).astype(jnp.int32)
    return Cutoff(low.key, high.key, row, _fill(inside, left)[0])


def _fill(counts: jax.Array, room: Count) -> tuple[jax.Array, Count]:
    """How many leading counts fit in `room`, and the room left after them."""
    places = _flat_index(counts.shape, range(counts.ndim))

    def left(end: jax.Array) -> Count:
        return room.minus(Count.of(jnp.where(places < end, counts, 0)).sum())

    end = last_true(lambda end: left(end).approximate() >= 0, np.int32(0), np.int32(counts.size))
    return end, left(end)


def _flat_index(shape: Shape, axes: Sequence[int]) -> jax.Array:
    """Each entry's flat index over some axes, without a reshape that would disturb a sharding."""
    thin = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    index = jnp.zeros(thin, jnp.int32)
    for axis in axes:
        index = index * shape[axis] + lax.broadcasted_iota(jnp.int32, thin, axis)
    return index


def _matrix_shape(shape: Shape) -> Shape:
    """The array as a matrix. A thin one is made squarer, with rows long enough to count fast."""
    size, width = math.prod(shape), extent(shape, column_axes(shape))
    if max(width, size // width) <= 16 * math.isqrt(size) or size >= 2**31:
        return (size // width, width)
    candidates = np.arange(1, math.isqrt(size) // 8 + 2)
    height = int(candidates[size % candidates == 0][-1])
    return (height, size // height)


def _in_shape(cutoff: Cutoff, shape: Shape, new_shape: Shape) -> Cutoff:
    """The same cutoff, counted in the rows and columns of another shape."""
    old, new = (extent(each, column_axes(each)) for each in (shape, new_shape))
    if old == new:
        return cutoff
    end = jnp.where(
        cutoff.row < math.prod(shape) // old, cutoff.row * old + cutoff.column, math.prod(shape)
    )
    return cutoff._replace(row=end // new, column=end % new)
