"""The four numbers that separate the kept entries of one ranking from the rest, ties included."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.layout import Shape, extent, other_axes
from jaxsparse.core.sharding import on_mesh
from jaxsparse.patterns.topk import threshold
from jaxsparse.patterns.topk.counting import Count, column_axes, count_true, last_true
from jaxsparse.patterns.topk.keys import KeySpace
from jaxsparse.patterns.topk.threshold import Edge, Tally

_WORTH_SAMPLING = 2**17
_FOCUS_ROWS = 192

ToKeys = Callable[[Any], jax.Array]


class Cut(NamedTuple):
    """Keeps keys from `low` up before the place (`row`, `column`), and from `high` up after it."""

    low: jax.Array
    high: jax.Array
    row: jax.Array
    column: jax.Array


def find_cut(to_keys: ToKeys, source: Any, keep: Count, space: KeySpace, *, alone: bool) -> Cut:
    """The cut that keeps the `keep` highest keys, found in a few passes.

    Args:
        to_keys: Computes the keys from `source`, elementwise.
        source: A tree of arrays of one shape.
        keep: How many to keep.
        space: The range of the keys.
        alone: False under `vmap`, where a branch saves nothing because both sides run.
    """
    if on_mesh(source):
        return _find_cut(to_keys, source, keep, space, focus=False)
    shape = jax.tree.leaves(source)[0].shape
    matrix = _matrix_shape(shape)
    source = jax.tree.map(lambda array: array.reshape(matrix), source)
    focus = alone and matrix[0] >= 4 * _FOCUS_ROWS
    return _in_shape(_find_cut(to_keys, source, keep, space, focus), matrix, shape)


def afresh(source: Any, arguments: Any) -> tuple[Any, Any]:
    """Ties arrays to the arguments of one pass over them.

    Otherwise the compiler computes their keys once and stores them, which takes as much memory as
    the arrays themselves, and more time than all the passes that it saves.
    """
    return lax.optimization_barrier((source, arguments))


def find_cut_by_bisection(keys: jax.Array, keep: Count, space: KeySpace) -> Cut:
    """`find_cut` for small arrays, where compiling takes longer than a pass for each bit."""
    (low,) = threshold.bisect_keys(keys, keep.wrapped[None], space)
    places = _flat_index(keys.shape, range(keys.ndim))

    def fits(end: jax.Array) -> jax.Array:
        return count_true(keys >= jnp.where(places < end, low, low + 1)) <= keep.wrapped

    end = last_true(fits, np.int32(0), np.int32(keys.size))
    width = extent(keys.shape, column_axes(keys.shape))
    return Cut(low, low + 1, lax.div(end, np.int32(width)), lax.rem(end, np.int32(width)))


def apply_cut(keys: jax.Array, cut: Cut) -> jax.Array:
    """True for the entries that a cut keeps."""
    columns = column_axes(keys.shape)
    row = _flat_index(keys.shape, other_axes(keys.ndim, columns))
    width = np.int32(extent(keys.shape, columns))
    end = jnp.where(row < cut.row, width, jnp.where(row == cut.row, cut.column, 0))
    return keys >= jnp.where(_flat_index(keys.shape, columns) < end, cut.low, cut.high)


def _find_cut(to_keys: ToKeys, source: Any, keep: Count, space: KeySpace, focus: bool) -> Cut:
    def every_row(thresholds: jax.Array, low: Edge, high: Edge) -> Tally:
        arrays, bracket = afresh(source, (thresholds, low.key, high.key))
        return threshold.tally_rows(to_keys(arrays), *bracket)

    def open_rows(thresholds: jax.Array, low: Edge, high: Edge) -> Tally:
        """Reads only the rows with an entry in the bracket: the others' counts cannot change."""
        (rows,) = jnp.nonzero(low.parts.wrapped > high.parts.wrapped, size=_FOCUS_ROWS)
        keys = to_keys(jax.tree.map(lambda array: array.at[rows].get(mode="clip"), source))
        tally = threshold.tally_rows(keys, thresholds, low.key, high.key)
        known = jnp.broadcast_to(high.parts.wrapped, (len(thresholds), *high.parts.wrapped.shape))
        return tally._replace(parts=Count.of(known.at[:, rows].set(tally.parts.wrapped)))

    def probe(thresholds: jax.Array, low: Edge, high: Edge) -> Tally:
        few = low.surplus - high.surplus <= _FOCUS_ROWS
        return lax.cond(few, open_rows, every_row, thresholds, low, high)

    keys = to_keys(source)
    columns = column_axes(keys.shape)
    rows = other_axes(keys.ndim, columns)
    sizes = jnp.full(keys.shape[: len(rows)], extent(keys.shape, columns), jnp.int32)
    # A strided sample would cross the devices of a mesh.
    sampled = keys.size >= _WORTH_SAMPLING and not on_mesh(keys)
    low, high = threshold.find_bracket(
        probe if focus else every_row,
        Count.of(sizes),
        keep,
        space,
        threshold.guess_from_sample(keys, keep, space) if sampled else None,
    )
    # The entries left inside the bracket fill the remaining places, row by row.
    row, left = _fill(low.parts.minus(high.parts).wrapped, keep.minus(high.parts.sum()))
    arrays, row = afresh(source, row)
    keys = to_keys(arrays)
    if on_mesh(keys):
        in_row = _flat_index(keys.shape, rows) == row
        inside = count_true(in_row & (keys >= low.key) & (keys < high.key), rows)
    else:
        last = lax.dynamic_index_in_dim(keys.reshape(sizes.size, -1), row)
        inside = ((last >= low.key) & (last < high.key)).astype(jnp.int32)
    return Cut(low.key, high.key, row, _fill(inside, left)[0])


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


def _in_shape(cut: Cut, shape: Shape, new_shape: Shape) -> Cut:
    """The same cut, counted in the rows and columns of another shape."""
    old, new = (extent(each, column_axes(each)) for each in (shape, new_shape))
    if old == new:
        return cut
    end = jnp.where(cut.row < math.prod(shape) // old, cut.row * old + cut.column, math.prod(shape))
    return cut._replace(row=end // new, column=end % new)
