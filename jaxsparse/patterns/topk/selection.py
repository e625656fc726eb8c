"""Keeping exactly the highest scores, without sorting, copying or gathering them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.sharding import freely_sharded, is_traced, sharding_is_hidden
from jaxsparse.patterns.topk.counts import Count
from jaxsparse.patterns.topk.keys import common_dtype, key_space, order_keys
from jaxsparse.patterns.topk.threshold import (
    Bound,
    Cutoff,
    Tally,
    apply_cutoff,
    barrier,
    bisect_cutoff,
    find_bracket,
    find_cutoff,
    tally_rows,
)

_SMALL = 2**16
_MEDIUM = 2**20 - 1  # Bisection stores its keys, which beyond this costs more than compiling does.
_FEW = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ranking:
    """Scores, and how many of them to keep.

    Attributes:
        scores: An array, or a `jax.tree_util.Partial` that computes one elementwise from arrays.
            That runs anew in each pass, so the scores never take memory.
        keep: How many to keep in each slice: one integer, or an array over the stack axes.
        stack: The axes, in rising order and counted from 0, whose slices are ranked on their own.
        prior: Entries that are False here are never kept.
    """

    scores: Any
    keep: Any = 0
    stack: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    prior: Any = None

    def keeping(self, keep: Any) -> "Ranking":
        """The same scores, with `keep` as a `Count`."""
        return dataclasses.replace(self, keep=Count.of(keep))

    def values(self) -> jax.Array:
        """The scores as an array."""
        return self.scores() if callable(self.scores) else self.scores

    def order_keys(self) -> jax.Array:
        """The integers that are ranked."""
        return order_keys(self.values(), self.prior)


def keep_highest(
    scores: Any, keep: Any, *, stack: Sequence[int] = (), prior: Any = None
) -> jax.Array:
    """True at the `keep` highest scores of each slice along `stack`.

    Among equal scores the lower flat index is kept, and NaN ranks lowest. Entries outside `prior`
    are never kept, so fewer than `keep` may be.
    """
    stack = tuple(sorted(axis % np.ndim(scores) for axis in stack))
    return keep_highest_each([Ranking(scores, keep, stack, prior)])[0]


def keep_highest_each(
    rankings: Sequence[Ranking], *, fast_compile: bool = False
) -> list[jax.Array]:
    """`keep_highest` for many arrays. Those of one shape share the compiled search.

    `fast_compile` is for a search that seldom runs: the same masks, from more passes that are much
    quicker to compile.
    """
    rankings = [each.keeping(each.keep) for each in rankings]
    masks: dict[int, jax.Array] = {}
    # Eager calls share through jit's cache instead.
    alone = [[index] for index in range(len(rankings))]
    for indices in _group_by_type(rankings) if is_traced(rankings) else alone:
        kept = _keep_highest_group([rankings[i] for i in indices], fast_compile)
        masks.update(zip(indices, kept, strict=True))
    return [masks[index] for index in range(len(rankings))]


def global_counts(rankings: Sequence[Ranking], keep: Any) -> list[Count]:
    """How many of the `keep` highest scores of all the rankings together lie in each.

    Among equal scores, those of an earlier ranking are kept. The rankings' own `keep` and `stack`
    are not read.
    """
    return _global_counts(list(rankings), Count.of(keep))


def unstack_via_scan(stacked: jax.Array) -> list[jax.Array]:
    """`jnp.unstack` for small rows, by way of a loop.

    A plain slice is fused into whatever reads it, whose code is then compiled once for each offset.
    """
    if len(stacked) == 1:
        return [stacked[0]]
    rows = [jnp.zeros_like(stacked[0])] * len(stacked)
    return lax.scan(lambda rows, row: ([*rows[1:], row], None), rows, stacked)[0]


def _group_by_type(rankings: Sequence[Ranking]) -> list[list[int]]:
    """The indices of the rankings, in groups that can take turns in one loop."""
    groups = collections.defaultdict(list)
    for index, ranking in enumerate(rankings):
        # A loop forces one sharding on its arrays, so it is for those whose shardings can be seen.
        leaves, structure = jax.tree.flatten(ranking)
        kind = index if sharding_is_hidden(ranking) else (structure, *map(jax.typeof, leaves))
        groups[kind].append(index)
    return list(groups.values())


def _map_sequentially(fn: Callable[[Ranking], Any], rankings: list[Ranking]) -> Any:
    """The stacked results of `fn`, compiled once, at the price of copying each ranking in turn."""
    if len(rankings) == 1:
        return jax.tree.map(lambda result: result[None], fn(rankings[0]))
    choices = [functools.partial(lambda ranking: ranking, each) for each in rankings]
    return lax.map(lambda index: fn(lax.switch(index, choices)), jnp.arange(len(choices)))


@jax.jit(static_argnames="fast_compile")
def _keep_highest_group(rankings: list[Ranking], fast_compile: bool) -> list[jax.Array]:
    find = functools.partial(_find_cutoffs, fast_compile=fast_compile)
    cutoffs = freely_sharded(functools.partial(_map_sequentially, find), rankings)
    rows = unstack_via_scan(jnp.stack(cutoffs, axis=1))
    return [apply_cutoffs(each, Cutoff(*row)) for each, row in zip(rankings, rows, strict=True)]


def _find_cutoffs(ranking: Ranking, fast_compile: bool) -> Cutoff:
    """The cutoff of each slice, as arrays over the stack axes."""
    scores = jax.eval_shape(Ranking.values, ranking)
    space = key_space(scores.dtype)
    slices = [scores.shape[axis] for axis in ranking.stack]

    def of_slice(ranking: Ranking) -> Cutoff:
        if scores.size == 0:
            return Cutoff(*jnp.zeros(4, jnp.int32))
        if scores.size <= (_MEDIUM if fast_compile else _SMALL):
            return bisect_cutoff(ranking.order_keys(), ranking.keep, space)
        source = dataclasses.replace(ranking, keep=None)
        return find_cutoff(Ranking.order_keys, source, ranking.keep, space, alone=not slices)

    # Counting down columns is far slower than one transposition and counting along rows.
    in_front = jax.tree.map(
        lambda array: jnp.moveaxis(array, ranking.stack, range(len(slices))),
        dataclasses.replace(ranking, keep=None),
    )
    keep = Count(*(jnp.broadcast_to(part, slices) for part in ranking.keep))
    find: Callable[[Ranking], Cutoff] = of_slice
    for _ in slices:
        find = jax.vmap(find)
    return find(dataclasses.replace(in_front, keep=keep))


def at_or_above(ranking: Ranking, cutoffs: Cutoff) -> jax.Array:
    """True for the entries that the cutoff of their slice keeps, even if the prior does not."""
    ranking, cutoffs = barrier(ranking, cutoffs)
    apply = apply_cutoff
    for depth, axis in reversed(list(enumerate(ranking.stack))):
        apply = jax.vmap(apply, (axis - depth, 0), axis - depth)
    return apply(ranking.order_keys(), cutoffs)


@jax.jit
def apply_cutoffs(ranking: Ranking, cutoffs: Cutoff) -> jax.Array:
    """The mask of a ranking, with the sharding of its scores."""

    def kept(ranking: Ranking, cutoffs: Cutoff) -> jax.Array:
        mask = at_or_above(ranking, cutoffs)
        return mask if ranking.prior is None else mask & ranking.prior

    return freely_sharded(kept, ranking, cutoffs, like=jax.tree.leaves(ranking.scores)[0])


@jax.jit
def _global_counts(rankings: list[Ranking], keep: Count) -> list[Count]:
    groups = _group_by_type(rankings)
    # A few leaves are quicker to compile one by one than to copy in every pass.
    groups = [part for g in groups for part in ([g] if len(g) > _FEW else [[i] for i in g])]
    return freely_sharded(functools.partial(_search_counts, groups), rankings, keep)


def _search_counts(groups: list[list[int]], rankings: list[Ranking], keep: Count) -> list[Count]:
    shapes = [jax.eval_shape(Ranking.values, ranking) for ranking in rankings]
    dtype = common_dtype(each.dtype for each in shapes)

    @jax.jit
    def tally_leaf(bracket: tuple[jax.Array, ...], ranking: Ranking) -> Tally:
        ranking, bracket = barrier(ranking, bracket)
        keys = order_keys(ranking.values().astype(dtype), ranking.prior)
        tally = tally_rows(keys, *bracket)
        return tally._replace(parts=jax.vmap(Count.sum)(tally.parts))

    def probe(thresholds: jax.Array, low: Bound, high: Bound) -> Tally:
        count = functools.partial(tally_leaf, (thresholds, low.key, high.key))
        tallies = [
            _map_sequentially(count, [rankings[index] for index in group]) for group in groups
        ]
        order = np.argsort(np.concatenate(groups))
        tally = jax.tree.map(lambda *by_group: jnp.concatenate(by_group)[order].T, *tallies)
        return Tally(tally.parts, tally.lowest.min(), tally.highest.max())

    sizes = Count.of([math.prod(each.shape) for each in shapes])
    low, high = find_bracket(probe, rankings, sizes, keep, key_space(dtype))

    def take(room: Count, inside: Count) -> tuple[Count, Count]:
        fits = room.minus(inside).approximate() >= 0
        taken = Count(*(jnp.where(fits, *options) for options in zip(inside, room, strict=True)))
        return room.minus(taken), taken

    _, ties = lax.scan(take, keep.minus(high.parts.sum()), low.parts.minus(high.parts))
    return [Count(*each) for each in zip(*map(jnp.unstack, high.parts.plus(ties)), strict=True)]
