"""Finding the key above which a given number of entries lie, by counting alone.

Each pass over the scores counts those at or above a comb of thresholds, and the two teeth on either
side of the answer become the next bracket. Sampling and interpolation only decide where the comb
goes, so they change the number of passes (about four) and never the answer.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.patterns.topk.counting import (
    Count,
    column_axes,
    counting,
    last_true,
    reduce_together,
)
from jaxsparse.patterns.topk.keys import KeySpace

_TEETH = 7
_SAMPLE_SIZE = 2**16


class Edge(NamedTuple):
    """One end of a bracket.

    Attributes:
        key: The threshold.
        surplus: How many more entries are at or above it than are to be kept.
        parts: The count of those entries in each part (a row, or a leaf of a global ranking).
    """

    key: Any
    surplus: Any
    parts: Count


class Comb(NamedTuple):
    """Evenly spaced thresholds."""

    start: Any
    step: Any


class Tally(NamedTuple):
    """What a pass finds: the counts by threshold and part, and the extreme keys in the bracket."""

    parts: Count
    lowest: jax.Array
    highest: jax.Array


Probe = Callable[[jax.Array, Edge, Edge], Tally]
"""`probe(thresholds, low, high)` makes one pass, for thresholds inside the bracket."""


def tally_rows(keys: jax.Array, thresholds: jax.Array, low: jax.Array, high: jax.Array) -> Tally:
    """One pass over an array, with its rows as the parts."""
    limits = jnp.iinfo(keys.dtype)
    top, bottom = keys.dtype.type(limits.max), keys.dtype.type(limits.min)
    *counts, lowest, highest = reduce_together(
        [
            *(counting(keys >= threshold) for threshold in thresholds),
            (jnp.where(keys >= low, keys, top), lax.min, top),
            (jnp.where(keys < high, keys, bottom), lax.max, bottom),
        ],
        column_axes(keys.shape),
    )
    return Tally(Count.of(jnp.stack(counts)), lowest.min(), highest.max())


def find_bracket(
    probe: Probe, sizes: Count, keep: Count, space: KeySpace, guess: Comb | None = None
) -> tuple[Edge, Edge]:
    """Narrows a bracket until one end keeps exactly `keep`, or all the keys in it are equal.

    Args:
        probe: Makes a pass. It computes the keys anew, so that they need not be stored.
        sizes: The number of entries in each part.
        keep: The number of entries to keep.
        space: The range of the keys.
        guess: Where to look first.
    """

    def edge(key: Any, parts: Count) -> Edge:
        return Edge(key, parts.sum().minus(keep).approximate(), parts)

    def is_open(state: tuple[Edge, Edge, Comb]) -> jax.Array:
        low, high, _ = state
        return (low.surplus > 0) & (high.surplus < 0) & (low.key + 1 < high.key)

    def narrow(state: tuple[Edge, Edge, Comb]) -> tuple[Edge, Edge, Comb]:
        low, high, comb = state
        width = _width(low.key, high.key)
        thresholds = _teeth(comb, low.key, high.key)
        tally = probe(thresholds, low, high)
        teeth = jax.vmap(edge)(thresholds, tally.parts)
        enough = jnp.sum(teeth.surplus >= 0, dtype=jnp.int32)
        low = _tooth_or(teeth, enough - 1, low)
        high = _tooth_or(teeth, enough, high)
        # Shrinking to keys that occur ends the search at once among many equal scores.
        low = low._replace(key=jnp.maximum(low.key, tally.lowest))
        high = high._replace(key=jnp.minimum(high.key, tally.highest + 1))
        return low, high, _next_comb(low, high, width, space)

    low, high = edge(space.pruned, sizes), edge(space.beyond, sizes.minus(sizes))
    step = np.float32((int(space.beyond) - int(space.pruned)) / (_TEETH + 1))
    comb = guess or Comb(space.dtype(int(space.pruned) + int(step)), step)
    return lax.while_loop(is_open, narrow, (low, high, comb))[:2]


def bisect_keys(keys: jax.Array, ranks: jax.Array, space: KeySpace) -> jax.Array:
    """The key at each rank, 1 being the highest. A pass a bit, but quick to compile."""

    def enough(thresholds: jax.Array) -> jax.Array:
        counts = reduce_together([counting(keys >= each) for each in thresholds], range(keys.ndim))
        return jnp.stack(counts) >= ranks

    bounds = (np.full(ranks.shape, key) for key in (space.pruned, space.beyond - 1))
    return last_true(enough, *bounds)


def guess_from_sample(keys: jax.Array, keep: Count, space: KeySpace) -> Comb:
    """A comb that spans three standard errors on either side of a sample's answer."""
    stride = max(keys.size // _SAMPLE_SIZE, 61)
    while math.gcd(stride, keys.size) > 1:  # Or the sample would miss some columns.
        stride += 1
    sample = lax.slice(keys.ravel(), (0,), (keys.size,), (stride,))
    share = jnp.clip(keep.rough / np.float32(keys.size), 0, 1)
    margin = 3 * jnp.sqrt(share * (1 - share) * sample.size) + 2
    ranks = jnp.clip(share * sample.size + margin * np.array([1, -1], np.float32), 1, sample.size)
    low, high = bisect_keys(sample, ranks.astype(jnp.int32), space)
    return Comb(low, jnp.maximum(_width(low, high + 1).astype(jnp.float32) / (_TEETH - 1), 1))


def _next_comb(low: Edge, high: Edge, last_width: jax.Array, space: KeySpace) -> Comb:
    """Close round the interpolated answer while that pays, and otherwise across the bracket."""
    span = _width(low.key, high.key)
    width = span.astype(jnp.float32)
    inside = low.surplus - high.surplus
    share = low.surplus / inside
    error = jnp.sqrt(share * (1 - share) / inside) + 0.05 * width / np.float32(space.binade)
    even = 1 / (_TEETH + 1)
    # After a miss the comb is even, so any two passes shrink the bracket at least fourfold.
    spacing = jnp.where(span <= last_width // 4, jnp.minimum(0.75 * error, even), even)
    step = jnp.maximum(spacing * width, 1)
    first = jnp.clip(share * width - step * (_TEETH // 2), step, width - step * _TEETH)
    return Comb(_advance(low.key, jnp.maximum(first, 1).astype(span.dtype)), step)


def _teeth(comb: Comb, low: jax.Array, high: jax.Array) -> jax.Array:
    """The comb's thresholds, in order and strictly inside the bracket."""
    start = jnp.clip(comb.start, low + 1, high - 1)
    room = _width(start, high - 1)
    offsets = comb.step * np.arange(_TEETH, dtype=np.float32)
    return _advance(start, jnp.minimum(offsets.astype(room.dtype), room))


def _tooth_or(teeth: Edge, index: jax.Array, otherwise: Edge) -> Edge:
    exists = (index >= 0) & (index < _TEETH)

    def pick(many: jax.Array, old: jax.Array) -> jax.Array:
        chosen = (np.arange(_TEETH, dtype=np.int32) == index).reshape(-1, *[1] * old.ndim)
        return jnp.where(exists, jnp.sum(many, 0, many.dtype, where=chosen), old)

    return jax.tree.map(pick, teeth, otherwise)


def _width(low: jax.Array, high: jax.Array) -> jax.Array:
    """`high - low`, unsigned, as it may not fit the keys' dtype."""
    return lax.bitcast_convert_type(high - low, jnp.dtype(f"u{low.dtype.name}"))


def _advance(key: jax.Array, offset: jax.Array) -> jax.Array:
    return key + lax.bitcast_convert_type(offset, key.dtype)
