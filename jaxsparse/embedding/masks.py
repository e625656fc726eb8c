"""Masks of tables, for each element or each row, from arrays or a store, at one bit each."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxsparse.core.layout import Shape
from jaxsparse.core.paths import PyTree, flatten, map_leaves
from jaxsparse.core.sharding import copy_like, freely_sharded, is_traced, place_like
from jaxsparse.embedding.rows import per_row, read_rows, row_shape
from jaxsparse.masks.apply import require_flat, validate_masks
from jaxsparse.masks.packing import PackedMask, pack, unpack
from jaxsparse.storage import load_masks
from jaxsparse.storage.errors import MAX_BYTES
from jaxsparse.training.state import masks_in_scope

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


def prune_table(table: jax.Array, mask: PackedMask, due: jax.Array) -> jax.Array:
    """Applies the mask to the whole table if `due`, and otherwise does not touch the table.

    Call it after a step's rows are written. Before, nothing would order it with the lookups, and
    XLA would give it a copy of the table.
    """

    def run(table: jax.Array, mask: PackedMask, due: jax.Array) -> jax.Array:
        return lax.cond(due, lambda table: zero_outside(table, unpack(mask)), lambda t: t, table)

    return freely_sharded(run, table, mask, due, like=table)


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
