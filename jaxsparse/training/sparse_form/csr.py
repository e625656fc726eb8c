"""The pattern of one trainable layer, and its edits. Nothing here sorts or is of dense size.

The pattern is CSR over blocks, with a row for each block of outputs. A single weight is a block of
1×1. Each entry names the slot of its values, so an edit moves entries and never a value.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class CSRPattern(NamedTuple):
    """Int32 arrays. Entries from `offsets[-1]` on are unused.

    Attributes:
        indices: Each entry's column, rising within a row.
        offsets: Each row's first entry, and then the end of the last row.
        slots: Where each entry's values are.
    """

    indices: Any
    offsets: Any
    slots: Any

    @property
    def capacity(self) -> int:
        return self.indices.shape[-1]

    @property
    def rows(self) -> int:
        return self.offsets.shape[-1] - 1

    def in_use(self) -> jax.Array:
        """Whether each entry is part of a row."""
        return arange(self.capacity) < self.offsets[-1]

    def coordinates(self) -> tuple[jax.Array, jax.Array]:
        """The row and the column of each slot. Each unused slot has its own row, past the last."""
        slots = jnp.where(self.in_use(), self.slots, self.capacity)
        rows = row_numbers(self.offsets, self.capacity)
        unused = jnp.full_like(self.slots, self.rows) + arange(self.capacity)
        return put(unused, slots, rows), put(jnp.zeros_like(unused), slots, self.indices)


class NewEntries(NamedTuple):
    """Entries to insert, in the pattern's order. Those from `offsets[-1]` on are unused.

    Attributes:
        offsets: As in `CSRPattern`.
        indices: As in `CSRPattern`.
        before: The entry of the old pattern that each comes before.
    """

    offsets: jax.Array
    indices: jax.Array
    before: jax.Array


def arange(size: int) -> jax.Array:
    """0, 1, … in int32."""
    return jnp.arange(size, dtype=np.int32)


def take(array: jax.Array, at: jax.Array) -> jax.Array:
    """`array[at]`, with `at` clipped to the array."""
    return array.at[at].get(mode="clip", wrap_negative_indices=False)


def put(array: jax.Array, at: jax.Array, new: Any) -> jax.Array:
    """The array with `new` at `at`. What falls outside it is dropped."""
    return array.at[at].set(new, mode="drop", wrap_negative_indices=False)


def offsets_of(counts: jax.Array) -> jax.Array:
    """The sum of the counts before each, and then the sum of all."""
    return jnp.pad(jnp.cumsum(counts, dtype=np.int32), (1, 0))


def true_before(flags: jax.Array) -> jax.Array:
    """`offsets_of` for flags. Counting bits in words is many times quicker than `cumsum`."""
    words = len(flags) // 32 + 1
    by_word = jnp.pad(flags, (0, 32 * words - len(flags))).reshape(words, 32)
    bits = np.uint32(1) << np.arange(32, dtype=np.uint32)[None]
    packed = jnp.where(by_word, bits, np.uint32(0)).sum(-1, dtype=np.uint32)
    in_earlier_words = offsets_of(jnp.bitwise_count(packed))[:-1, None]
    in_own_word = jnp.bitwise_count(packed[:, None] & (bits - 1)).astype(np.int32)
    return (in_earlier_words + in_own_word).ravel()[: len(flags) + 1]


def row_numbers(offsets: jax.Array, size: int) -> jax.Array:
    """The row of each of `size` entries. Those past the end get the row after the last."""
    zeros = jnp.zeros_like(offsets, shape=size)
    row_ends = zeros.at[offsets[1:]].add(1, mode="drop", wrap_negative_indices=False)
    return jnp.cumsum(row_ends, dtype=np.int32)


def true_places(flags: jax.Array, size: int) -> jax.Array:
    """Where the first `size` true flags are."""
    ranks = true_before(flags)[:-1]
    # The false flags go to a spare entry, since dropping them would be a branch for each.
    spare = jnp.zeros_like(ranks, shape=size + 1)
    return put(spare, jnp.where(flags, ranks, size), arange(len(flags)))[:size]


def remove(pattern: CSRPattern, keep: jax.Array) -> CSRPattern:
    """The pattern with only the entries where `keep` is true."""
    kept_before = true_before(keep)
    sources = true_places(keep, pattern.capacity)
    return CSRPattern(
        take(pattern.indices, sources),
        take(kept_before, pattern.offsets),
        take(pattern.slots, sources),
    )


def merge(pattern: CSRPattern, keep: jax.Array, new: NewEntries, slots: jax.Array) -> CSRPattern:
    """The entries where `keep` is true together with new ones, which get these slots."""
    size = pattern.capacity
    numbers = arange(len(slots))
    kept_before = true_before(keep)
    new_places = jnp.where(numbers < new.offsets[-1], take(kept_before, new.before) + numbers, size)
    is_new = put(jnp.zeros_like(keep), new_places, True)
    new_before = true_before(is_new)[:-1]
    old_sources = take(true_places(keep, size), arange(size) - new_before)
    sources = jnp.where(is_new, size + new_before, old_sources)
    return CSRPattern(
        take(jnp.concatenate([pattern.indices, new.indices]), sources),
        take(kept_before, pattern.offsets) + new.offsets,
        take(jnp.concatenate([pattern.slots, slots]), sources),
    )


def count_free(pattern: CSRPattern, columns: int) -> jax.Array:
    """The number of places without an entry, or the largest int32 if there are more."""
    places = min(pattern.rows * columns, 2**32 - 1)
    free = np.uint32(places) - pattern.offsets[-1].astype(np.uint32)
    return jnp.minimum(free, np.uint32(2**31 - 1)).astype(np.int32)


class Noise(NamedTuple):
    """The random numbers of one draw: two for each row, from 0 to 1, and bits for each place."""

    priorities: jax.Array
    phases: jax.Array
    bits: jax.Array

    @classmethod
    def draw(cls, key: jax.Array, rows: int, places: int) -> "Noise":
        """They come from one call, since each is slow to compile."""
        bits = jax.random.bits(key, (2 * rows + places,), np.uint32)
        uniform = (bits[: 2 * rows] >> 8).astype(np.float32) * 2**-24
        return cls(uniform[:rows], uniform[rows:], bits[2 * rows :])


def spread_over_rows(
    noise: Noise, pattern: CSRPattern, columns: int, count: jax.Array
) -> jax.Array:
    """Divides `count` among the rows in proportion to their free places, rounding at random."""
    free = columns - jnp.diff(pattern.offsets)
    if pattern.rows * columns < 2**31:
        all_free = count_free(pattern, columns).astype(np.float32)
    else:
        all_free = np.float32(pattern.rows * columns) - pattern.offsets[-1].astype(np.float32)
    shares = free.astype(np.float32) * (count.astype(np.float32) / jnp.maximum(all_free, 1))
    # The margin is wider than the rounding errors, so the two sums lie either side of `count`.
    least = jnp.floor(shares * (1 - 2**-20)).astype(np.int32)
    most = jnp.minimum(jnp.ceil(shares * (1 + 2**-20)).astype(np.int32), free)
    fractions = shares - least.astype(np.float32)
    order = jnp.argsort(noise.priorities / fractions)
    room = take(most - least, order)
    extra = jnp.clip(count - least.sum(dtype=np.int32) - offsets_of(room)[:-1], 0, room)
    return least.at[order].add(extra)


def draw_free_places(
    noise: Noise, pattern: CSRPattern, columns: int, counts: jax.Array
) -> NewEntries:
    """Draws `counts` distinct free places in each row, and no more in all than the noise has.

    A row's free places are cut into as many runs as it needs, and one is drawn from each. So every
    free place has about the same chance, and the draws come in order.
    """
    size = len(noise.bits)
    offsets = offsets_of(counts)
    free = columns - jnp.diff(pattern.offsets)
    lengths, rests = jnp.divmod(free, jnp.maximum(counts, 1))
    slopes = rests.astype(np.float32) / jnp.maximum(counts, 1).astype(np.float32)
    rows = row_numbers(offsets, size)

    def run_start(number: jax.Array) -> jax.Array:
        """The rest is dealt out evenly, from a random phase."""
        longer = number.astype(np.float32) * take(slopes, rows) + take(noise.phases, rows)
        longer = jnp.minimum(longer.astype(np.int32), take(rests, rows))
        is_end = number == take(counts, rows)
        return jnp.where(is_end, take(free, rows), number * take(lengths, rows) + longer)

    numbers = arange(size) - take(offsets, rows)
    starts = run_start(numbers)
    widths = jnp.maximum(run_start(numbers + 1) - starts, 1).astype(np.uint32)
    ranks = starts + (noise.bits % widths).astype(np.int32)

    # An entry comes before the free place of some rank if at most that many are free before it.
    first = take(pattern.offsets, rows)
    before = _search(pattern, rows, lambda at: take(pattern.indices, at) - (at - first) <= ranks)
    return NewEntries(offsets, ranks + before - first, before)


def count_shared(pattern: CSRPattern, other: CSRPattern, kept_slots: int) -> jax.Array:
    """How many places both patterns have, in one of their first `kept_slots` slots."""
    rows = row_numbers(pattern.offsets, pattern.capacity)
    found = _search(other, rows, lambda at: take(other.indices, at) < pattern.indices)
    is_shared = found < take(other.offsets, rows + 1)
    is_shared &= take(other.indices, found) == pattern.indices
    is_shared &= (pattern.slots < kept_slots) & (take(other.slots, found) < kept_slots)
    return is_shared.sum(dtype=np.int32)


def _search(pattern: CSRPattern, rows: jax.Array, is_before: Any) -> jax.Array:
    """In each of the rows, the first entry `at` that is not `is_before(at)`, or the row's end."""
    stops = take(pattern.offsets, rows + 1)
    steps = 32 - jax.lax.clz(jnp.diff(pattern.offsets).max())

    def advance(step: jax.Array, found: jax.Array) -> jax.Array:
        further = found + (1 << (steps - 1 - step))
        return jnp.where((further <= stops) & is_before(further - 1), further, found)

    return jax.lax.fori_loop(np.int32(0), steps, advance, take(pattern.offsets, rows))
