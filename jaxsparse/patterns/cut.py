"""The four numbers that separate the kept entries of one ranking from the rest, ties included."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.patterns import threshold
from jaxsparse.patterns.counting import Count, column_axes, count_true, last_true
from jaxsparse.patterns.keys import KeySpace
from jaxsparse.patterns.layout import Shape, extent, other_axes
from jaxsparse.patterns.placement import on_mesh

_WORTH_SAMPLING = 2**17

ToKeys = Callable[[Any], jax.Array]


class Cut(NamedTuple):
    """Keeps keys from `low` up before the place (`row`, `column`), and from `high` up after it."""

    low: jax.Array
    high: jax.Array
    row: jax.Array
    column: jax.Array


def find_cut(to_keys: ToKeys, source: Any, keep: Count, space: KeySpace) -> Cut:
    """The cut that keeps the `keep` highest of `to_keys(source)`, in a few passes over `source`."""
    shape = jax.eval_shape(to_keys, source).shape
    squarer = shape if on_mesh(source) else _squarer(shape)
    cut = _find_cut(lambda source: to_keys(source).reshape(squarer), source, keep, space)
    return _in_shape(cut, squarer, shape)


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


def _find_cut(to_keys: ToKeys, source: Any, keep: Count, space: KeySpace) -> Cut:
    def probe(*bracket: jax.Array) -> threshold.Tally:
        arrays, bracket = afresh(source, bracket)
        return threshold.tally_rows(to_keys(arrays), *bracket)

    keys = to_keys(source)
    columns = column_axes(keys.shape)
    rows = other_axes(keys.ndim, columns)
    sizes = jnp.full(keys.shape[: len(rows)], extent(keys.shape, columns), jnp.int32)
    # A strided sample would cross the devices of a mesh.
    sampled = keys.size >= _WORTH_SAMPLING and not on_mesh(keys)
    low, high = threshold.find_bracket(
        probe,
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


def _squarer(shape: Shape) -> Shape:
    """The shape, or for a long thin array a matrix of its size with few rows and columns."""
    size, width = math.prod(shape), extent(shape, column_axes(shape))
    if max(width, size // width) <= 64 * math.isqrt(size) or size >= 2**31:
        return shape
    candidates = np.arange(1, math.isqrt(size) + 1)
    height = int(candidates[size % candidates == 0][-1])
    return (height, size // height)


def _in_shape(cut: Cut, shape: Shape, new_shape: Shape) -> Cut:
    if shape == new_shape:
        return cut
    old, new = (extent(each, column_axes(each)) for each in (shape, new_shape))
    end = jnp.where(cut.row < math.prod(shape) // old, cut.row * old + cut.column, math.prod(shape))
    return cut._replace(row=end // new, column=end % new)
