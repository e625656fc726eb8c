"""Updates to some rows of a table, and applying them."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsparse.core.paths import PyTree, flatten, map_leaves, nearest
from jaxsparse.embedding.masks import kept_in_rows, prune_tables_if, zero_outside
from jaxsparse.embedding.rows import RowGrad, checked_rows, read_rows, segment_by_id, write_rows
from jaxsparse.masks.packing import PackedMask

_LARGE_TABLE = 2**22  # From here a pass over the weights costs far more than a step.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowUpdate:
    """What `adagrad` returns for a `RowGrad`. `table + update` applies it.

    Attributes:
        ids: Flat. No row is named twice, and ids outside the table fill the spare places.
        values: What to add to each row.
        mask: The table's mask, if it has one.
        mask_changed: Whether the mask has yet to be applied to the whole table.
        seal: Two constants whose types change under arithmetic on every leaf of the tree, which
            would send the values to other rows.
    """

    ids: jax.Array
    values: jax.Array
    mask: PackedMask | None = None
    mask_changed: jax.Array | None = None
    seal: tuple[Any, Any] = (False, 1.0)

    __array_ufunc__ = None  # So that a NumPy table defers to `__radd__` too.

    def __radd__(self, table: jax.Array) -> jax.Array:
        # This is all that `optax.apply_updates`, and so every train state, needs.
        return _apply_row_updates({"": table}, {"": self})[""]


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """`optax.apply_updates` for a tree of dense updates and row updates.

    Call it in the same jitted function as `update`, with the params and the state donated. The
    rows are then written in place, and all the masked tables share one conditional.

    Args:
        params: The parameters.
        updates: For each parameter an array, a `RowUpdate`, None for no change, or a `RowGrad`,
            whose values are added as they are.

    Example:
        >>> update = js.embedding.RowGrad(jnp.array([2, 2]), jnp.array([[1.0], [3.0]]))
        >>> js.embedding.apply_updates({"t": jnp.zeros((3, 1))}, {"t": update})["t"].tolist()
        [[0.0], [0.0], [4.0]]
    """
    changes, leaves = flatten(updates, lambda node: node is None or is_rows(node)), flatten(params)
    for path, change in changes.items():
        if change is not None and path not in leaves:
            raise ValueError(f"The params have no leaf {path!r} to update. {nearest(path, leaves)}")

    row_updates = {path: each for path, each in changes.items() if isinstance(each, RowUpdate)}
    tables = _apply_row_updates(leaves, row_updates)

    def apply(path: str, leaf: Any) -> Any:
        if path not in changes:
            raise ValueError(f"There is no update for {path!r}. Give None to leave it as it is.")
        change = changes[path]
        if isinstance(change, RowGrad):
            change = _merge(leaf, checked_rows(change, leaf.shape, path))
        if path in tables or change is None:
            return tables.get(path, leaf)
        return optax.apply_updates(leaf, change)

    return map_leaves(apply, params)


def is_rows(node: Any) -> bool:
    """Whether a node of a tree is a gradient or an update for some rows of a table."""
    return isinstance(node, RowGrad | RowUpdate)


def _apply_row_updates(
    tables: Mapping[str, jax.Array], updates: Mapping[str, RowUpdate]
) -> dict[str, jax.Array]:
    new = {path: _add_rows(tables[path], update) for path, update in updates.items()}
    masks = {path: update.mask for path, update in updates.items() if update.mask is not None}
    flags = [flag for path in masks if (flag := updates[path].mask_changed) is not None]
    if flags:
        new |= prune_tables_if(functools.reduce(jnp.logical_or, flags), new, masks)
    return new


@jax.jit
def _merge(table: jax.Array, update: RowGrad) -> RowUpdate:
    segments = segment_by_id(update, table)
    return RowUpdate(segments.unique_ids, segments.total(segments.values))


@jax.jit
def _add_rows(table: jax.Array, update: RowUpdate) -> jax.Array:
    _check_update(table, update)
    _warn_if_widened(table)
    ids = update.ids
    rows = read_rows(table, ids).astype(update.values.dtype) + update.values
    if update.mask is not None:
        rows = zero_outside(rows, kept_in_rows(update.mask, ids))
    return write_rows(table, ids, rows)


def _check_update(table: jax.Array, update: RowUpdate) -> None:
    # A Python factor promotes the bool; one cast to each leaf's dtype ends the float's weak type.
    flag, number = map(jax.typeof, update.seal)
    if flag.dtype != bool or not number.weak_type:
        raise TypeError(
            "Something has changed every leaf of a RowUpdate, its ids included. Keep ordinary "
            "optax transformations away from row updates: give adagrad the rate or the schedule "
            "itself, and the other leaves their own chain with js.embedding.partition."
        )
    if update.values.shape[1:] != table.shape[1:]:
        raise ValueError(
            f"An update with rows of shape {update.values.shape[1:]} does not fit a table of shape "
            f"{table.shape}. Apply the updates to the params that the optimizer was made for."
        )


def _warn_if_widened(table: jax.Array) -> None:
    """There is no way round: a bitcast to integers is a pass over the table too."""
    widens = jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu"
    if widens and table.dtype == jnp.bfloat16 and table.size >= _LARGE_TABLE:
        warnings.warn(
            f"On a CPU, JAX {jax.__version__} converts the whole bfloat16 table of shape "
            f"{table.shape} to write any row, so every step passes over all of it. Keep the table "
            "in float32 or float16 and cast the looked-up rows, or use JAX 0.12.",
            RuntimeWarning,
            stacklevel=2,
        )
