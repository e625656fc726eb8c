"""Masks of tables, for each element or each row, from arrays or a store, at one bit each."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsparse.core.layout import Shape
from jaxsparse.core.paths import PyTree, flatten, map_leaves
from jaxsparse.core.sharding import copy_like, freely_sharded, is_traced, place_like
from jaxsparse.embedding.rows import per_row, read_rows, row_shape
from jaxsparse.masks.apply import require_flat, validate_masks
from jaxsparse.masks.packing import PackedMask, pack, unpack
from jaxsparse.storage import load_masks
from jaxsparse.storage.errors import MAX_BYTES
from jaxsparse.training.methods.base import if_due
from jaxsparse.training.state import masks_in_scope, visible

MaskSource = Mapping[str, Any] | str | os.PathLike[str] | None


def check_source(masks: MaskSource, names: Any, kind: str | None) -> None:
    """Refuses a source that is neither masks nor a store, and store options without a store."""
    if isinstance(masks, str | os.PathLike):
        return
    if masks is not None:
        require_flat(masks)
    if names is not None or kind is not None:
        raise ValueError(
            "names= and kind= say how to read a mask store, but masks= is not the path of one. "
            "Pass masks='masks.sqlite', or key the arrays by their paths and drop these options."
        )


def initial_masks(
    source: MaskSource, names: Any, kind: str | None, params: PyTree
) -> dict[str, Any]:
    """Packed copies beside their tables, and a `MaskedNode` for each leaf that optax hides."""
    if isinstance(source, str | os.PathLike):
        masks, what = _load(source, names, kind, params), f"mask from {os.fspath(source)} for"
    else:
        masks, what = dict(source or {}), "mask"
    shown, tables = masks_in_scope(masks, params), flatten(params)
    _validate(shown, params, what)
    return {
        path: _packed_beside(mask, tables[path]) if path in shown else optax.MaskedNode()
        for path, mask in masks.items()
    }


def kept_in_rows(mask: PackedMask, ids: jax.Array) -> jax.Array:
    """`unpack(mask)[ids]` for flat ids, reading only the bytes of those rows."""
    if mask.axis:
        bits = read_rows(mask.bits, ids)
        return unpack(PackedMask(bits, (len(ids), *mask.shape[1:]), mask.axis))
    positions = per_row((ids & 7).astype(jnp.uint8), len(mask.shape))
    return (read_rows(mask.bits, ids >> 3) >> positions) & 1 != 0


def zero_outside(array: jax.Array, keep: jax.Array | None) -> jax.Array:
    """`array` with +0.0 where it is pruned."""
    return array if keep is None else jnp.where(keep, array, jnp.zeros((), array.dtype))


def prune_tables_if(
    due: jax.Array, tables: Mapping[str, jax.Array], masks: Mapping[str, PackedMask]
) -> dict[str, jax.Array]:
    """Applies the masks to their whole tables if `due`, and otherwise does not touch the tables.

    One conditional serves them all, since each makes a GPU wait for the host. Call it after a
    step's rows are written. Before, nothing would order it with the lookups, and XLA would give it
    copies of the tables.
    """
    masked = {path: tables[path] for path in masks}
    return if_due(due, lambda: {p: _prune_table(masked[p], masks[p]) for p in masks}, masked)


def prune_accumulators(accumulators: PyTree, masks: Mapping[str, Any]) -> PyTree:
    """Zeros the accumulators of pruned weights, so the step needs no conditional.

    One of shape `(rows, 1)` is left alone. It may be row-wise, and then is never reset; only a
    step, which sees the table, can tell.
    """
    masks = visible(masks)

    def prune(path: str, accumulator: jax.Array) -> jax.Array:
        skipped = path not in masks or is_column(accumulator)
        return accumulator if skipped else _prune_table(accumulator, masks[path])

    return map_leaves(prune, accumulators)


def is_column(array: Any) -> bool:
    """Whether an array has the shape `(rows, 1)`."""
    return array.ndim > 1 and array.shape == row_shape(array)


@jax.jit
def _prune_table(table: jax.Array, mask: PackedMask) -> jax.Array:
    return freely_sharded(lambda t, mask: zero_outside(t, unpack(mask)), table, mask, like=table)


def _load(
    store: str | os.PathLike[str], names: Any, kind: str | None, params: PyTree
) -> dict[str, PackedMask]:
    # The usual limit would refuse the mask of a really large table.
    limit = max(MAX_BYTES, sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(params)))
    masks = load_masks(store, names=names, kind=kind, packed=True, max_bytes=limit)
    if not masks:
        raise ValueError(f"No mask was read from {os.fspath(store)}. Check the store and names=.")
    return masks


def _validate(masks: Mapping[str, Any], params: PyTree, what: str) -> None:
    """`validate_masks`, with a second shape that a mask may have."""

    def as_masked(path: str, leaf: Any) -> Any:
        if path not in masks:
            return leaf
        shape = tuple(masks[path].shape)
        if not jnp.ndim(leaf):
            raise ValueError(f"The {what} {path!r} belongs to a scalar, which has no rows to mask.")
        if shape not in (leaf.shape, row_shape(leaf)):
            raise ValueError(
                f"The {what} {path!r} has shape {shape}, but the table has shape {leaf.shape}. "
                f"A mask has that shape, or {row_shape(leaf)} to keep or prune whole rows."
            )
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    validate_masks(masks, map_leaves(as_masked, params), what=what)


def _packed_beside(mask: Any, table: Any) -> PackedMask:
    axis = _packing_axis(tuple(mask.shape))
    if is_traced(table):
        return pack(place_like(jnp.asarray(unpack(mask)), table), axis)
    packed = pack(mask, axis)
    return PackedMask(copy_like(packed.bits, table), packed.shape, axis)


def _packing_axis(shape: Shape) -> int:
    """The last of the axes that waste the fewest bits. The mesh has no say: checkpoints move."""
    return min(reversed(range(len(shape))), key=lambda axis: -shape[axis] % 8 / max(shape[axis], 1))
