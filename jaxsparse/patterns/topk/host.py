"""The NumPy twin of `selection`: the same masks, bit for bit, without compiling.

A model is pruned once, and compiling a search for each of its shapes takes a hundred times longer
than ranking it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core import host
from jaxsparse.core.dtypes import is_floating
from jaxsparse.core.host import aligned_empty, as_unsigned, chunks, on_host
from jaxsparse.core.layout import extent, other_axes
from jaxsparse.patterns.topk.counts import Count
from jaxsparse.patterns.topk.keys import KeySpace, common_dtype, key_space, ranked_dtype
from jaxsparse.patterns.topk.selection import Ranking

_WORTH_SAMPLING = 2**14
_STANDARD_ERRORS = 4
_BOOL = np.dtype(bool)


@dataclasses.dataclass(frozen=True)
class HostScores:
    """Floating scores in NumPy, whose keys are computed a chunk at a time and never stored.

    Attributes:
        values: The scores, or with `absolute` the weights whose magnitudes they are.
        prior: Entries that are False here rank lowest.
        absolute: Whether the sign is ignored.
    """

    values: np.ndarray
    prior: np.ndarray | None
    absolute: bool

    @classmethod
    def of(cls, ranking: Ranking) -> "HostScores":
        """The scores of a ranking that `serves` accepts, in the dtype that JAX would rank."""
        absolute = getattr(ranking.scores, "func", None) is jnp.abs
        scores = ranking.scores.args[0] if absolute else ranking.scores
        if callable(scores):
            with jax.core.eval_context():  # Concrete arrays may be met inside somebody's jit.
                scores = _evaluate(scores)
        dtype = ranked_dtype(jax.dtypes.canonicalize_dtype(scores.dtype.type))
        with np.errstate(over="ignore"):
            values = np.asarray(scores, dtype)
        return cls(values, None if ranking.prior is None else np.asarray(ranking.prior), absolute)

    def map(self, fn: Callable[[np.ndarray], np.ndarray]) -> "HostScores":
        """The values and the prior, both rearranged by `fn`."""
        prior = None if self.prior is None else fn(self.prior)
        return HostScores(fn(self.values), prior, self.absolute)

    def __getitem__(self, index: Any) -> "HostScores":
        return self.map(lambda array: array[index])

    def keys(self) -> np.ndarray:
        """`order_keys`, in integers as wide as the scores."""
        space, width = _key_space(self.values.dtype), 8 * self.values.itemsize
        bits = self.values.view(f"int{width}")
        keys = bits & (2 ** (width - 1) - 1)
        nan = keys > space.limit if keys.max(initial=0) > space.limit else None
        if not self.absolute:
            sign = bits >> (width - 1)
            keys ^= sign
            keys -= sign
        if nan is not None:
            keys[nan] = -space.limit - 1
        if self.prior is not None:  # Several times faster than `np.where`.
            keys -= int(space.pruned)
            keys *= self.prior
            keys += int(space.pruned)
        return keys

    def within_prior(self, mask: np.ndarray) -> np.ndarray:
        """The mask, from which the prior's pruned entries are cleared in place."""
        return mask if self.prior is None else np.logical_and(mask, self.prior, out=mask)


def serves(rankings: Sequence[Ranking]) -> bool:
    """Whether the rankings are on the host, and have floating scores."""

    def dtype(scores: Any) -> np.dtype:
        if getattr(scores, "func", None) is jnp.abs:
            return scores.args[0].dtype
        return (jax.eval_shape(_evaluate, scores) if callable(scores) else scores).dtype

    arrays = [(each.scores, each.prior) for each in rankings]
    return on_host(arrays) and all(is_floating(dtype(each.scores)) for each in rankings)


def keep_highest(ranking: Ranking) -> np.ndarray:
    """True at the `keep` highest scores of each slice, as `selection.keep_highest` has it."""
    scores = HostScores.of(ranking)
    return scores.within_prior(_by_slice(scores, Count.of(ranking.keep).exact(), ranking.stack))


def keep_highest_globally(rankings: Sequence[Ranking], keep: Count) -> list[np.ndarray]:
    """True at the `keep` highest scores of all the rankings. Among equals, earlier ones stay."""
    parts = [HostScores.of(each) for each in rankings]
    dtype = common_dtype(part.values.dtype for part in parts)
    masks = [aligned_empty(part.values.shape, _BOOL) for part in parts]
    flat = [part.map(np.ravel) for part in parts]
    _select(flat, dtype, int(keep.exact()), [mask.ravel() for mask in masks])
    return [part.within_prior(mask) for part, mask in zip(parts, masks, strict=True)]


def keep_highest_in_groups(groups: HostScores, n: int, axis: int) -> np.ndarray:
    """True at the n highest scores along a short axis, by comparing the keys with shifted ones.

    Slicing out each group's first, second, … member would do half the comparisons, but NumPy is
    fast only on contiguous memory.
    """
    shape = groups.values.shape
    m, stride = shape[axis], math.prod(shape[axis + 1 :])
    if m > 32 or not groups.values.size:
        return groups.within_prior(_by_slice(groups, n, other_axes(len(shape), [axis])))
    count = max(min(host.CHUNK, groups.values.size) // (m * stride), 1)
    place = np.tile(np.arange(m, dtype=np.uint8).repeat(stride), count)
    mask, flat = aligned_empty(shape, _BOOL), groups.map(np.ravel)
    for at in chunks(mask.size, place.size):
        keys = flat[at].keys()
        # Each entry starts behind all later members, and swaps with each that it beats or equals.
        rank = m - 1 - place[: keys.size]
        for distance in range(1, m):
            shift = distance * stride
            wins = keys[:-shift] >= keys[shift:]
            wins &= place[: wins.size] < m - distance
            rank[:-shift] -= wins.view(np.uint8)
            rank[shift:] += wins.view(np.uint8)
        np.less(rank, n, out=mask.ravel()[at])
    return groups.within_prior(mask)


def count_nan(array: np.ndarray) -> int:
    """The number of NaN in an array."""
    flat = array.ravel("K")
    if flat.dtype not in (jnp.float16, jnp.bfloat16):
        return sum(int(np.count_nonzero(np.isnan(flat[at]))) for at in chunks(flat.size))
    # NumPy has no quick loop for 16-bit floats.
    bits, limit = as_unsigned(flat), _key_space(flat.dtype).limit
    return sum(int(np.count_nonzero(bits[at] & 0x7FFF > limit)) for at in chunks(flat.size))


@jax.jit
def _evaluate(scores: Callable[[], jax.Array]) -> jax.Array:
    return scores()


_key_space: Callable[[np.dtype], KeySpace] = functools.cache(key_space)


def _by_slice(scores: HostScores, keep: Any, stack: tuple[int, ...]) -> np.ndarray:
    """The `keep` highest keys of each slice along `stack`."""
    shape = scores.values.shape
    ranked = other_axes(len(shape), stack)
    height, width = extent(shape, stack), extent(shape, ranked)
    rows = scores.map(lambda array: array.transpose(stack + ranked).reshape(height, width))
    keep = np.broadcast_to(keep, [shape[axis] for axis in stack]).ravel()
    mask = aligned_empty((height, width), _BOOL)
    if width >= _WORTH_SAMPLING:
        for row in range(height):
            _select([rows[row]], rows.values.dtype, int(keep[row]), [mask[row]])
    elif width:
        for at in chunks(height, max(host.CHUNK // width, 1)):
            mask[at] = _by_sorting(rows[at].map(np.ascontiguousarray).keys(), keep[at, None])
    moved = mask.reshape([shape[axis] for axis in stack + ranked])
    return moved.transpose(np.argsort(stack + ranked).tolist())


def _by_sorting(keys: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """The highest keys of each row. `keep` is a column."""
    width = keys.shape[1]
    # Only some processors have a quick sort for 16 bits.
    ordered = np.sort(keys.astype(np.promote_types(keys.dtype, np.int32), copy=False))
    threshold = np.take_along_axis(ordered, np.clip(width - keep, 0, width - 1), 1)
    mask = keys >= threshold
    rows = np.flatnonzero(mask.sum(1) > keep[:, 0])
    above = keys[rows] > threshold[rows]
    ties = mask[rows] ^ above
    mask[rows] = above | (ties & (ties.cumsum(1) <= keep[rows] - above.sum(1, keepdims=True)))
    return mask


_Chunk = tuple[Callable[[], np.ndarray], np.ndarray]
"""A function that computes some keys, and their part of a mask."""


def _select(parts: list[HostScores], dtype: np.dtype, keep: int, masks: list[np.ndarray]) -> None:
    """Writes the masks of one ranking over flat parts, most often in a single pass.

    A sample brackets the threshold, and only the keys inside the bracket are sorted. A sample that
    misleads costs more passes, and never changes the answer.
    """

    def keys(scores: HostScores) -> np.ndarray:
        return dataclasses.replace(scores, values=scores.values.astype(dtype, copy=False)).keys()

    pieces = [
        (functools.partial(keys, part[at]), mask[at])
        for part, mask in zip(parts, masks, strict=True)
        for at in chunks(mask.size)
    ]
    size, space = sum(mask.size for mask in masks), _key_space(dtype)
    bottom, top = int(space.pruned) - 1, int(space.beyond)
    stride = min(max(size >> 16, 61), 1021)
    while size and math.gcd(stride, size) > 1:  # Or the sample would miss some columns.
        stride += 1
    sample = [keys(part[::stride].map(np.ascontiguousarray)) for part in parts]
    low, high = _bracket(np.concatenate(sample), keep / max(size, 1), bottom, top)
    while side := _fill_from_bracket(pieces, low, high, keep):
        if _fill_from_ties(pieces, high if side > 0 else low, keep):
            return
        low, high = (high, top) if side > 0 else (bottom, low)


def _bracket(sample: np.ndarray, share: float, bottom: int, top: int) -> tuple[int, int]:
    """Two keys between which the threshold most likely lies, with few others."""
    ordered = np.sort(np.concatenate([[bottom, top], sample]))
    margin = _STANDARD_ERRORS * math.sqrt(share * (1 - share) * sample.size) + 2
    ranks = (1 - share) * sample.size + np.array([-margin, margin + 1])
    low, high = map(int, ordered[np.clip(ranks, 0, sample.size + 1).astype(int)])

    def is_rare(key: int) -> bool:
        return bool(0 < np.count_nonzero(sample == key) <= sample.size // 32)

    # A very common key, such as the zero of a pruned weight, stays outside and is only counted.
    return low - is_rare(low), high + is_rare(high)


def _fill_from_bracket(pieces: Sequence[_Chunk], low: int, high: int, keep: int) -> int:
    """Writes the masks and returns 0, or says on which side of the bracket the threshold is."""
    places, inside = [], []
    for compute_keys, mask in pieces:
        keys = compute_keys()
        keep -= int(np.count_nonzero(np.greater_equal(keys, high, out=mask)))
        places.append(np.flatnonzero((keys > low) > mask))
        inside.append(keys.take(places[-1]))
    ends = np.cumsum([0, *map(len, places)])
    if not 0 <= keep <= ends[-1]:
        return 1 if keep < 0 else -1
    if keep:
        (kept,) = _by_sorting(np.concatenate(inside)[None], np.array([[keep]]))
        for (_, mask), at, start in zip(pieces, places, ends, strict=False):
            mask[at] = kept[start : start + at.size]
    return 0


def _fill_from_ties(pieces: Sequence[_Chunk], threshold: int, keep: int) -> bool:
    """Keeps the keys above a threshold and the first of its ties. Says whether that is `keep`."""
    for compute_keys, mask in pieces:
        keep -= int(np.count_nonzero(np.greater(compute_keys(), threshold, out=mask)))
    for compute_keys, mask in pieces:
        if keep <= 0:
            break
        ties = compute_keys() == threshold
        if (count := int(np.count_nonzero(ties))) > keep:
            ties[np.flatnonzero(ties)[keep] :] = False
        mask |= ties
        keep -= min(count, keep)
    return keep == 0
