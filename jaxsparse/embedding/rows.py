"""Gradients on some rows of a table, and what each kind of id means."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.embedding.tables import read_rows


class RowGrad(NamedTuple):
    """A table's gradient on some rows. It takes the place of the dense gradient in the tree.

    Ids may repeat. A negative id is padding, and an id past the last row is out of range: the
    values of both are dropped, and neither wraps round or is clamped to another row.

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


def checked(grad: RowGrad, shape: tuple[int, ...], path: str) -> RowGrad:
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
