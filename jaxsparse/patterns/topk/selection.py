"""Keeping exactly the highest scores, without sorting, copying or gathering them."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.layout import extent, other_axes
from jaxsparse.core.sharding import (
    freely_sharded,
    is_traced,
    sharding_is_hidden,
    sharding_of,
    varying_like,
)
from jaxsparse.patterns.topk.counts import Count, column_axes, count_by_slice, midpoint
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
_LARGE = 2**22  # Beyond this, a shared bisection's passes cost more than compiling a search.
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
    """`keep_highest` for many arrays on the same devices, with few compiled searches.

    Arrays of one type take turns in one search. Those of rare types share a bisection, which takes
    up to ten times the passes, but to which an array adds only a count. Under jit that is for small
    arrays, unless `fast_compile` says that the search seldom runs.
    """
    rankings = [each.keeping(each.keep) for each in rankings]
    groups = _group_by_type(rankings)
    if is_traced(rankings):
        limit = _LARGE if fast_compile else _SMALL
        rare = [g for g in groups if len(g) <= _FEW and _size(rankings[g[0]]) <= limit]
    else:  # Eager calls of one type share through jit's cache instead.
        rare, groups = groups, [[index] for index in range(len(rankings))]
    together = sorted(itertools.chain(*rare)) if len(rare) > 1 else []
    masks: dict[int, jax.Array] = {}
    if together:
        kept = _keep_highest_together([rankings[index] for index in together])
        masks.update(zip(together, kept, strict=True))
    for group in groups:
        if group[0] not in masks:
            kept = _keep_highest_group([rankings[index] for index in group], fast_compile)
            masks.update(zip(group, kept, strict=True))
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


def _size(ranking: Ranking) -> int:
    return np.size(jax.tree.leaves(ranking.scores)[0])


def _group_by_type(rankings: Sequence[Ranking]) -> list[list[int]]:
    """The indices of the rankings, in groups that can take turns in one loop."""
    groups, in_jit = collections.defaultdict(list), is_traced(rankings)
    for index, ranking in enumerate(rankings):
        # A loop forces one sharding on its arrays, so it is for those whose shardings can be seen.
        leaves, structure = jax.tree.flatten(ranking)
        hidden = in_jit and sharding_is_hidden(ranking)
        kind = index if hidden else (structure, *((jax.typeof(x), sharding_of(x)) for x in leaves))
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
    return list(map(_apply_cutoffs, rankings, rows))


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
    find: Callable[[Ranking], Cutoff] = of_slice
    for _ in slices:
        find = jax.vmap(find)
    return find(in_front.keeping(ranking.keep.broadcast_to(slices)))


def _at_or_above(ranking: Ranking, cutoffs: jax.Array) -> jax.Array:
    """True for the entries that the cutoff of their slice keeps, even if the prior does not.

    `cutoffs` has the fields of a `Cutoff` along its first axis, and then the slices.
    """
    ranking, cutoffs = barrier(ranking, cutoffs)
    keys, apply = ranking.order_keys(), apply_cutoff
    for depth, axis in reversed(list(enumerate(ranking.stack))):
        apply = jax.vmap(apply, (axis - depth, 0), axis - depth)
    fields = cutoffs.reshape(4, *(keys.shape[axis] for axis in ranking.stack))
    return apply(keys, Cutoff(*fields.astype(keys.dtype)))


@jax.jit
def _apply_cutoffs(ranking: Ranking, cutoffs: jax.Array) -> jax.Array:
    """The mask of a ranking, with the sharding of its scores."""

    def kept(ranking: Ranking, cutoffs: jax.Array) -> jax.Array:
        mask = _at_or_above(ranking, cutoffs)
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


@jax.jit
def _keep_highest_together(rankings: list[Ranking]) -> list[jax.Array]:
    return list(map(_apply_cutoffs, rankings, freely_sharded(_bisect_together, rankings)))


def _bisect_together(rankings: list[Ranking]) -> list[jax.Array]:
    """Bisects the key, then the row, then the column, in arrays with a column for each slice."""
    scores = [jax.eval_shape(Ranking.values, each) for each in rankings]
    stacks = [[s.shape[axis] for axis in r.stack] for s, r in zip(scores, rankings, strict=True)]
    sizes = [math.prod(stack) for stack in stacks]
    ranges = np.repeat(list(map(_ranges, scores, rankings)), sizes, axis=0).T
    dtype = np.result_type(*(key_space(each.dtype).dtype for each in scores))
    lows, highs = jnp.asarray(ranges.astype(dtype))
    keep = Count.concatenate(r.keep.broadcast_to(s) for r, s in zip(rankings, stacks, strict=True))

    def cutoffs(fields: jax.Array) -> list[jax.Array]:
        key, row, column = fields
        return jnp.split(jnp.stack([key, key + 1, row, column]), np.cumsum(sizes)[:-1], axis=1)

    def surplus(fields: jax.Array) -> jax.Array:
        """How many more entries each slice's cutoff keeps than it should."""
        kept = Count.concatenate(map(_count_kept, rankings, cutoffs(fields)))
        return kept.minus(keep).approximate()

    def bisect(field: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        fields, found = state

        def halve(bounds: Any) -> Any:
            low, high, found = bounds
            middle = midpoint(low, high)
            extra = surplus(fields.at[field].set(middle))
            # A higher key keeps fewer entries, and a later row or column keeps more.
            rise, exact = jnp.where(field == 0, extra >= 0, extra <= 0), extra == 0
            high = jnp.where(exact, middle, jnp.where(rise, high, jnp.maximum(middle - 1, low)))
            return jnp.where(rise, middle, low), high, found | exact

        low, high = (jnp.where(found, fields[field], ends[field]) for ends in (lows, highs))
        low, _, found = lax.while_loop(lambda b: (b[0] < b[1]).any(), halve, (low, high, found))
        return fields.at[field].set(low), found

    # While the key is sought, the place lies after the last row, so that every tie is kept.
    start = lows.at[1].set(highs[1]), jnp.zeros(sum(sizes), bool)
    return cutoffs(lax.fori_loop(0, 3, bisect, varying_like(start, rankings))[0])


def _ranges(scores: jax.ShapeDtypeStruct, ranking: Ranking) -> list[list[int]]:
    """The lowest and the highest key, row and column of a cutoff."""
    space = key_space(scores.dtype)
    shape = [scores.shape[axis] for axis in other_axes(scores.ndim, ranking.stack)]
    columns = column_axes(shape)
    height = extent(shape, other_axes(len(shape), columns))
    return [[int(space.pruned), space.limit], [0, height], [0, extent(shape, columns)]]


@jax.jit
def _count_kept(ranking: Ranking, cutoffs: jax.Array) -> Count:
    return count_by_slice(_at_or_above(ranking, cutoffs), ranking.stack)
