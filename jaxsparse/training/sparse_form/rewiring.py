"""Swapping a trainable weight's smallest blocks for new ones, at a cost that follows its slots."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.sharding import freely_sharded
from jaxsparse.masks.budgets import round_product
from jaxsparse.patterns.topk.selection import Ranking, keep_highest_each
from jaxsparse.training.sparse_form import csr
from jaxsparse.training.sparse_form.csr import CSRPattern
from jaxsparse.training.sparse_form.weights import TrainableWeight, over_stack

Swap = tuple[CSRPattern, jax.Array]
"""The next pattern, and for each slot of a kept block whether it now holds a new one."""


@jax.jit(static_argnames="most")
def swap_at_random(weight: TrainableWeight, key: jax.Array, digits: jax.Array, most: float) -> Swap:
    """SET's swap of a share of each layer. `digits` spell the share, which is at most `most`."""
    grid = weight.grid
    size = min(int(most * weight.kept_slots) + 1, weight.kept_slots)

    def swap(layer: TrainableWeight, key: jax.Array) -> Swap:
        pattern = layer.pattern
        noise = csr.Noise.draw(key, grid.rows, size)
        dropped = _smallest(layer, digits, grid.columns - jnp.diff(pattern.offsets))
        if grid.per_output:
            counts = _count_by_row(dropped, grid.rows)
        else:
            count = dropped.sum(dtype=np.int32)
            counts = csr.spread_over_rows(noise, pattern, grid.columns, count)
        new = csr.draw_free_places(noise, pattern, grid.columns, counts)
        keep = _holds_kept(layer) & ~csr.take(dropped, pattern.slots)
        # Freed slots are filled in order, so the kernels still read the values nearly in order.
        return csr.merge(pattern, keep, new, csr.true_places(dropped, size)), dropped

    return _each_layer(swap, weight, _layer_keys(key, weight))


@jax.jit
def add_candidates(weight: TrainableWeight, key: jax.Array) -> CSRPattern:
    """Puts the candidates' slots at random free places, so that the next gradient has theirs."""
    grid = weight.grid

    def add(layer: TrainableWeight, key: jax.Array) -> CSRPattern:
        pattern = layer.pattern
        noise = csr.Noise.draw(key, grid.rows, grid.candidates)
        free = grid.columns - jnp.diff(pattern.offsets)
        if grid.per_output:
            counts = jnp.minimum(grid.candidates // grid.rows, free)
        else:
            count = jnp.minimum(grid.candidates, csr.count_free(pattern, grid.columns))
            counts = csr.spread_over_rows(noise, pattern, grid.columns, count)
        new = csr.draw_free_places(noise, pattern, grid.columns, counts)
        slots = layer.kept_slots + csr.arange(grid.candidates)
        return csr.merge(pattern, _holds_kept(layer), new, slots)

    return _each_layer(add, weight, _layer_keys(key, weight))


@jax.jit
def swap_for_candidates(weight: TrainableWeight, grads: jax.Array, digits: jax.Array) -> Swap:
    """GSE's swap, for the candidates with the largest gradients. The other candidates go."""
    grid = weight.grid
    kept_slots = weight.kept_slots

    def swap(layer: TrainableWeight, grads: jax.Array) -> Swap:
        pattern = layer.pattern
        scores = _block_sizes(grads, grid.area)[kept_slots:]
        sampled = pattern.offsets[-1] - layer.kept_blocks
        if grid.per_output:
            dropped = _smallest(layer, digits, jnp.full(grid.rows, sampled // grid.rows))
            counts = _count_by_row(dropped, grid.rows)
            chosen = _highest(scores.reshape(grid.rows, -1), counts, stack=(0,)).ravel()
        else:
            dropped = _smallest(layer, digits, sampled[None])
            in_use = csr.arange(grid.candidates) < sampled
            chosen = _highest(scores, dropped.sum(dtype=np.int32), prior=in_use)
        freed = csr.true_places(dropped, min(kept_slots, grid.candidates))
        of_kept = jnp.where(dropped, -1, csr.arange(kept_slots))
        of_candidates = jnp.where(chosen, csr.take(freed, csr.true_before(chosen)[:-1]), -1)
        slots = csr.take(jnp.concatenate([of_kept, of_candidates]), pattern.slots)
        return csr.remove(pattern._replace(slots=slots), pattern.in_use() & (slots >= 0)), dropped

    return _each_layer(swap, weight, grads)


def _smallest(layer: TrainableWeight, digits: jax.Array, room: jax.Array) -> jax.Array:
    """Flags the slots of a share of the smallest blocks, but no more than there is room to regrow.

    `room` has a count for each row. Only its sum matters, unless each row must keep its count.
    """
    grid = layer.grid
    kept = layer.kept_blocks
    sizes = _block_sizes(layer.values, grid.area)[: layer.kept_slots]
    may_go = csr.arange(layer.kept_slots) < kept
    if grid.per_output:
        by_row = sizes.reshape(grid.rows, -1)
        must_stay = jnp.maximum(by_row.shape[1] - room, 0)
        may_go = ~_highest(by_row, must_stay, stack=(0,)).ravel()
    available = may_go.sum(dtype=np.int32)
    count = round_product(digits, kept.astype(np.uint32)).astype(np.int32)
    count = jnp.minimum(jnp.minimum(count, available), _saturating_sum(room))
    return may_go & ~_highest(sizes, available - count, prior=may_go)


def _highest(scores: jax.Array, keep: Any, stack: tuple[int, ...] = (), prior: Any = None) -> Any:
    return keep_highest_each([Ranking(scores, keep, stack, prior)], fast_compile=True)[0]


def _saturating_sum(counts: jax.Array) -> jax.Array:
    """The sum, or a number that no count of slots passes if it may overflow."""
    is_huge = counts.sum(dtype=np.float32) > 2**31 - 2**24
    return jnp.where(is_huge, 2**31 - 2**24, counts.sum(dtype=np.int32))


def _block_sizes(values: jax.Array, area: int) -> jax.Array:
    """The sum of each slot's magnitudes."""
    if area == 1:
        return jnp.abs(values)
    return jnp.abs(values).reshape(-1, area).sum(-1, dtype=np.float32)


def _count_by_row(flags: jax.Array, rows: int) -> jax.Array:
    return flags.reshape(rows, -1).sum(-1, dtype=np.int32)


def _holds_kept(layer: TrainableWeight) -> jax.Array:
    """Whether each entry is a kept block, and neither unused nor a candidate."""
    return layer.pattern.in_use() & (layer.slots < layer.kept_slots)


def _layer_keys(key: jax.Array, weight: TrainableWeight) -> jax.Array:
    return jax.random.split(key, weight.stack) if weight.stack else key


def _each_layer(fn: Callable[..., Any], weight: TrainableWeight, argument: jax.Array) -> Any:
    return freely_sharded(over_stack(fn, weight.stack), weight, argument)
