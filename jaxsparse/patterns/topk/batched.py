"""One compiled search for rankings of any shapes, for eager calls on an accelerator or a mesh.

It bisects all the cutoffs in one loop. That takes up to ten times the passes of `selection`, but an
array adds only a count to the program, and not a search.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.layout import extent, other_axes
from jaxsparse.core.sharding import freely_sharded, sharding_of
from jaxsparse.patterns.topk.counts import Count, column_axes, count_by_slice, midpoint
from jaxsparse.patterns.topk.keys import key_space
from jaxsparse.patterns.topk.selection import (
    Ranking,
    apply_cutoffs,
    at_or_above,
    keep_highest_each,
)
from jaxsparse.patterns.topk.threshold import Cutoff


def keep_highest_batch(rankings: Sequence[Ranking]) -> list[jax.Array]:
    """`keep_highest_each` for concrete rankings on the same devices."""

    def kind(ranking: Ranking) -> Any:
        leaves, structure = jax.tree.flatten((ranking.scores, ranking.prior))
        return structure, ranking.stack, *((x.shape, x.dtype, sharding_of(x)) for x in leaves)

    if len(set(map(kind, rankings))) == 1:  # These share the quicker search through jit's cache.
        return keep_highest_each(rankings)
    return _keep_highest([each.keeping(each.keep) for each in rankings])


@jax.jit
def _keep_highest(rankings: list[Ranking]) -> list[jax.Array]:
    return list(map(apply_cutoffs, rankings, freely_sharded(_find_cutoffs, rankings)))


def _find_cutoffs(rankings: list[Ranking]) -> list[Cutoff]:
    """Bisects the key, then the row, then the column, in arrays with a column for each slice."""
    scores = [jax.eval_shape(Ranking.values, each) for each in rankings]
    stacks = [[s.shape[axis] for axis in r.stack] for s, r in zip(scores, rankings, strict=True)]
    sizes = [math.prod(stack) for stack in stacks]
    ranges = np.repeat(list(map(_ranges, scores, rankings)), sizes, axis=0).T
    dtype = np.result_type(*(key_space(each.dtype).dtype for each in scores))
    lows, highs = jnp.asarray(ranges.astype(dtype))

    def cutoffs(fields: jax.Array) -> list[Cutoff]:
        parts = jnp.split(fields, np.cumsum(sizes)[:-1], axis=1)
        return list(map(_cutoff, parts, stacks, scores))

    def surplus(fields: jax.Array) -> jax.Array:
        return jnp.concatenate(list(map(_surplus, rankings, cutoffs(fields))))

    def bisect(field: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        fields, found = state

        def halve(bounds: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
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
    return cutoffs(lax.fori_loop(0, 3, bisect, start)[0])


def _ranges(scores: jax.ShapeDtypeStruct, ranking: Ranking) -> list[list[int]]:
    """The lowest and the highest key, row and column of a cutoff."""
    space = key_space(scores.dtype)
    shape = [scores.shape[axis] for axis in other_axes(scores.ndim, ranking.stack)]
    columns = column_axes(shape)
    height = extent(shape, other_axes(len(shape), columns))
    return [[int(space.pruned), space.limit], [0, height], [0, extent(shape, columns)]]


def _cutoff(fields: jax.Array, stack: list[int], scores: jax.ShapeDtypeStruct) -> Cutoff:
    key, row, column = fields.reshape(3, *stack)
    key = key.astype(key_space(scores.dtype).dtype)
    return Cutoff(key, key + 1, row.astype(jnp.int32), column.astype(jnp.int32))


@jax.jit
def _surplus(ranking: Ranking, cutoffs: Cutoff) -> jax.Array:
    """How many more entries each slice's cutoff keeps than it should."""
    counts = count_by_slice(at_or_above(ranking, cutoffs), ranking.stack)
    keep = Count(*(jnp.broadcast_to(part, counts.wrapped.shape) for part in ranking.keep))
    return counts.minus(keep).approximate().ravel()
