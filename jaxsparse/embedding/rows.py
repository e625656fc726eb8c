"""Rows of a table: ids, gradients on some rows, and reading and writing rows.

Ids and rows are replicated over the table's devices. Each device then serves the rows that it
holds, and the compiler has no reason to move the table.
"""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.dtypes import wide_dtype
from jaxsparse.core.layout import Shape
from jaxsparse.core.sharding import freely_sharded, replicated


class RowGrad(NamedTuple):
    """A table's gradient on some rows. It takes the place of the dense gradient in the tree.

    Ids may repeat. A negative id is padding, and an id past the last row is out of range: the
    values of both are dropped, and neither wraps around or is clamped to another row.

    Attributes:
        ids: Integers of any shape.
        values: The gradient of each looked-up row, of shape `ids.shape + table.shape[1:]`.
    """

    ids: jax.Array
    values: jax.Array


def lookup(table: jax.Array, ids: jax.Array, *, padding_id: int | None = None) -> jax.Array:
    """`table[ids]`, with zeros for padding and for ids out of range.

    A table that is sharded by row is not gathered, on Auto or Explicit axes.

    Args:
        table: An array with one row for each id.
        ids: Integers of any shape. Negative ones are padding.
        padding_id: One more id that is padding. Its row gets no gradient.

    Example:
        >>> js.embedding.lookup(jnp.array([[1.0], [2.0]]), jnp.array([1, -1, 2])).tolist()
        [[2.0], [0.0], [0.0]]
    """
    return _lookup(jnp.asarray(table), as_ids(ids, "The ids"), as_padding_id(padding_id))


@jax.jit
def _lookup(table: jax.Array, ids: jax.Array, padding_id: Any) -> jax.Array:
    # Indexing cuts 64-bit ids to 32 bits, which could turn one out of range into a row.
    rows = read_rows(table, mark_padding(ids, padding_id).clip(-1, len(table)))
    split = jax.typeof(ids).sharding
    if any(split.spec):  # Explicit axes: the rows belong where their ids are.
        return jax.sharding.reshard(rows, split)
    return rows


def as_ids(ids: Any, what: str) -> jax.Array:
    """Signed ids of 32 bits or more. One too large for that stays out of range, and never wraps."""
    if not isinstance(ids, jax.Array):
        ids = np.asarray(ids, None if hasattr(ids, "dtype") or np.size(ids) else np.int32)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"{what} have the dtype {ids.dtype}, but ids are integers. Cast them, and keep "
            "ordinary optax transformations away from them: those take ids for gradients."
        )
    dtype = jax.dtypes.canonicalize_dtype(np.int64 if ids.dtype.itemsize == 8 else np.int32)
    have, fit = np.iinfo(ids.dtype), np.iinfo(dtype)
    if have.max > fit.max:
        ids = ids.clip(*np.array([max(have.min, fit.min), fit.max], ids.dtype))
    return jnp.asarray(ids.astype(dtype))


def as_padding_id(padding_id: Any) -> Any:
    """None, or one id, kept in range as `as_ids` keeps those that it is compared with."""
    if isinstance(padding_id, numbers.Integral) and not isinstance(padding_id, bool):
        fit = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
        return min(max(int(padding_id), -1), fit.max)
    is_scalar_array = isinstance(padding_id, jax.Array | np.ndarray) and padding_id.ndim == 0
    if padding_id is None or (is_scalar_array and jnp.issubdtype(padding_id.dtype, jnp.integer)):
        return padding_id
    raise TypeError(f"padding_id is {padding_id!r}, but it is one integer id, or None.")


def mark_padding(ids: jax.Array, padding_id: Any) -> jax.Array:
    """Turns the caller's padding id into -1."""
    return ids if padding_id is None else jnp.where(ids == padding_id, -1, ids)


def checked_rows(grad: RowGrad, shape: tuple[int, ...], path: str) -> RowGrad:
    """`grad` as arrays, if it fits a table of this shape."""
    ids, values = as_ids(grad.ids, f"The ids for {path!r}"), jnp.asarray(grad.values)
    if not shape:
        raise ValueError(f"{path!r} is a scalar and has no rows. Give it a dense gradient.")
    if values.shape != ids.shape + shape[1:]:
        raise ValueError(
            f"The RowGrad for {path!r} has ids of shape {ids.shape} and values of shape "
            f"{values.shape}. The table has shape {shape}, so the values need the shape "
            f"{ids.shape + shape[1:]}: one row for each id."
        )
    return RowGrad(ids, values)


def read_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, with zeros for ids outside the table."""

    def read(table: jax.Array, ids: jax.Array) -> jax.Array:
        return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    return replicated(freely_sharded(read, table, replicated(ids, table)), table)


def write_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Replaces rows. Ids outside the table are dropped, and no other may be repeated."""

    def write(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        return table.at[ids].set(rows, mode="drop", wrap_negative_indices=False)

    rows = replicated(rows.astype(table.dtype), table)
    return freely_sharded(write, table, replicated(ids, table), rows, like=table)


def per_row(vector: jax.Array, ndim: int) -> jax.Array:
    """Adds trailing axes, so that one value for each row broadcasts against rows of rank `ndim`."""
    return jnp.expand_dims(vector, tuple(range(vector.ndim, ndim)))


def row_shape(table: Any) -> Shape:
    """The shape of one value for each row: `(rows, 1)`."""
    return np.shape(table)[:1] + (1,) * (np.ndim(table) - 1)


class Segments(NamedTuple):
    """A `RowGrad` whose ids are sorted, so that the repeats of each id form a segment.

    Attributes:
        ids: Flat and rising. Every id outside the table has become the number of rows.
        values: The rows, which need not be in the order of `ids`.
        ends: For each row of `values`, the place in `ids` where its segment ends.
    """

    ids: jax.Array
    values: jax.Array
    ends: jax.Array

    @property
    def first(self) -> jax.Array:
        """Whether each place starts a segment."""
        return jnp.concatenate([jnp.ones(1, bool), self.ids[1:] != self.ids[:-1]])

    @property
    def unique_ids(self) -> jax.Array:
        """Each id at the end of its segment, and -1 elsewhere."""
        return jnp.where(jnp.roll(self.first, -1), self.ids, -1)

    def total(self, values: jax.Array) -> jax.Array:
        """Sums an array in the order of `self.values` into the ends of the segments."""
        return jax.ops.segment_sum(values, self.ends, len(self.ids))

    def in_order(self) -> "Segments":
        """With the values in the order of the ids. The repeats of an id keep their order."""
        ends, order = lax.sort_key_val(self.ends, jnp.arange(len(self.ends)), is_stable=True)
        return Segments(self.ids, self.values[order], ends)

    def running_total(self, values: jax.Array) -> jax.Array:
        """A cumulative sum within each segment. A difference of global sums would cancel."""

        def join(left: tuple, right: tuple) -> tuple:
            restarts = per_row(right[0], values.ndim)
            return left[0] | right[0], jnp.where(restarts, right[1], left[1] + right[1])

        return lax.associative_scan(join, (self.first, values))[1]


def segment_by_id(grad: RowGrad, table: jax.Array) -> Segments:
    """Sorts a gradient's ids for `table` or its accumulator, and widens its values to float32."""
    rows, row = table.shape[0], grad.values.shape[grad.ids.ndim :]
    ids = replicated(grad.ids, table).ravel()
    values = replicated(grad.values, table).reshape(len(ids), *row).astype(wide_dtype(table))
    if not len(ids):
        ids, values = jnp.full(1, -1), jnp.zeros((1, *row), values.dtype)
    ids = jnp.where((ids >= 0) & (ids < rows), ids, rows)
    # Sorting the ids alone and searching them is quicker than sorting the rows along with them.
    rising = lax.sort(ids)
    ends = jnp.searchsorted(rising, ids, side="right", method="scan_unrolled") - 1
    return Segments(rising, values, ends)
