"""The mathematics of one Adagrad step on one array, dense or by rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from jaxsparse.core.sharding import freely_sharded
from jaxsparse.embedding.masks import kept_in_rows, zero_outside
from jaxsparse.embedding.rows import (
    RowGrad,
    Segments,
    mark_padding,
    per_row,
    read_rows,
    segment_by_id,
    write_rows,
)
from jaxsparse.embedding.updates import RowUpdate
from jaxsparse.masks.packing import PackedMask, unpack


@struct.dataclass
class AdagradOptions:
    """The numbers of a step. None stands for an option that is off."""

    rate: Any
    eps: Any
    decay: Any
    weight_decay: Any
    lars: Any
    padding_id: Any
    dedup: str | None = struct.field(pytree_node=False)


def step_size(rate: Any, accumulator: jax.Array, eps: Any) -> jax.Array:
    """The effective learning rate. It is zero where `eps = 0` and no gradient has come yet."""
    denominator = jnp.sqrt(accumulator) + eps
    return jnp.where(denominator == 0, 0, rate / denominator).astype(accumulator.dtype)


@jax.jit
def dense_step(
    settings: AdagradOptions,
    grad: jax.Array,
    weight: jax.Array | None,
    accumulator: jax.Array,
    mask: PackedMask | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the update, the new accumulator, and the learning rate after LARS."""
    wide = accumulator.dtype
    keep = None
    if mask is not None:
        keep = freely_sharded(lambda m: jnp.broadcast_to(unpack(m), grad.shape), mask, like=grad)
    g = _drop_pruned_nan(grad.astype(wide), keep)
    w = None if weight is None else weight.astype(wide)
    if settings.lars is not None and w is not None:
        settings = dataclasses.replace(
            settings, rate=settings.rate * _lars_factor(g, w, settings.lars)
        )
    if settings.decay is not None:
        accumulator = (settings.decay * accumulator).astype(wide)
    update, accumulator = _adagrad(settings, g, w, accumulator, keep)
    if weight is None:
        return update.astype(grad.dtype), accumulator, settings.rate
    update = update.astype(jnp.promote_types(grad.dtype, weight.dtype))
    if keep is not None:
        update = jnp.where(keep, update, -weight.astype(update.dtype))
    return update, accumulator, settings.rate


@jax.jit
def row_step(
    settings: AdagradOptions,
    grad: RowGrad,
    table: jax.Array | None,
    accumulator: jax.Array,
    mask: PackedMask | None,
    mask_changed: jax.Array,
) -> tuple[RowUpdate, jax.Array, jax.Array]:
    """Returns the update, the new accumulator, and the number of ids that were out of range."""
    grad = grad._replace(ids=mark_padding(grad.ids, settings.padding_id))
    segments = segment_by_id(grad, accumulator)
    if settings.dedup is None:
        segments = segments.in_order()
        ids, g = segments.ids, segments.values
    else:
        ids, g = segments.unique_ids, _merged(segments, settings.dedup)
    keep = None if mask is None else kept_in_rows(mask, ids)
    g, h, w = _drop_pruned_nan(g, keep), read_rows(accumulator, ids), None
    if settings.weight_decay is not None and table is not None:
        w = zero_outside(read_rows(table, ids).astype(h.dtype), keep)

    if settings.dedup is not None:
        update, h = _adagrad(settings, g, w, h, keep)
    elif w is None:
        update, h = _step_repeats_by_prefix_sum(settings, segments._replace(values=g), h, keep)
    else:
        update, h = _step_repeats_by_scan(settings, segments._replace(values=g), w, h, keep)
    ids = segments.unique_ids
    accumulator = write_rows(accumulator, ids, h)
    row_update = RowUpdate(ids, update, mask, None if mask is None else mask_changed)
    out_of_range = jnp.sum(grad.ids >= accumulator.shape[0], dtype=jnp.int32)
    return row_update, accumulator, out_of_range


def _adagrad(
    settings: AdagradOptions,
    g: jax.Array,
    w: jax.Array | None,
    h: jax.Array,
    keep: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """The update and the new accumulator, for the rows of a batch or for a whole array."""
    if settings.weight_decay is not None and w is not None:
        g = g + (settings.weight_decay * w).astype(g.dtype)
    h = h + _squares(g, h)
    if h.shape == g.shape:
        h = zero_outside(h, keep)
    return zero_outside(-step_size(settings.rate, h, settings.eps) * g, keep), h


def _squares(g: jax.Array, h: jax.Array) -> jax.Array:
    """What a gradient adds to its accumulator: row-wise, the mean over the whole row."""
    squares = g * g
    return squares if h.shape == g.shape else squares.mean(tuple(range(1, g.ndim)), keepdims=True)


def _drop_pruned_nan(g: jax.Array, keep: jax.Array | None) -> jax.Array:
    """Row means and LARS see pruned entries, and would spread a NaN from there to kept ones."""
    return g if keep is None else zero_outside(g, keep | jnp.isfinite(g))


def _lars_factor(g: jax.Array, w: jax.Array, offset: Any) -> jax.Array:
    """The LARS factor 1 / (‖g‖ / ‖w‖ + offset), or 1 where that has no value."""
    g_norm, w_norm = jnp.sqrt((g * g).sum()), jnp.sqrt((w * w).sum())
    inverse = g_norm / w_norm + offset
    return jnp.where((w_norm == 0) | (inverse == 0), 1, 1 / inverse)


def _merged(segments: Segments, dedup: str) -> jax.Array:
    total = segments.total(segments.values)
    if dedup == "sum":
        return total
    counts = segments.total(jnp.ones(len(segments.ids), total.dtype))
    return total / per_row(jnp.maximum(counts, 1), total.ndim)


def _step_repeats_by_prefix_sum(
    settings: AdagradOptions, segments: Segments, h: jax.Array, keep: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Steps once for each repeat. A prefix sum gives the accumulator that each of them meets."""
    previous = jnp.roll(_squares(segments.values, h), 1, axis=0)
    met = segments.running_total(jnp.where(per_row(segments.first, h.ndim), h, previous))
    updates, h = _adagrad(settings, segments.values, None, met, keep)
    return segments.total(updates), h


def _step_repeats_by_scan(
    settings: AdagradOptions, segments: Segments, w: jax.Array, h: jax.Array, keep: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The same with weight decay, under which each gradient depends on the step before it."""

    def one_id(carried: tuple, entry: tuple) -> tuple[tuple, tuple]:
        first, g, w, h, keep = entry
        moved, h = jnp.where(first, 0, carried[0]), jnp.where(first, h, carried[1])
        update, h = _adagrad(settings, g, w + moved, h, keep)
        return (moved + update, h), (moved + update, h)

    # Each entry is a batch of one row.
    entries = jax.tree.map(lambda a: a[:, None], (segments.values, w, h, keep))
    _, (moved, h) = lax.scan(one_id, (w[:1], h[:1]), (segments.first, *entries))
    return moved[:, 0], h[:, 0]
