"""The masks of `make_masks` for the common cases, bit for bit, in NumPy.

A command meets each shape only a few times and its tensors are on the host, so compiling a program
for each would take longer than all the rest of its work. `make_masks` remains the definition: it
takes every case that is declined here, NaN included, and the tests hold the two to the same masks.
"""

import math

import numpy as np

from jaxsparse.patterns import NM, Layout, Pattern, Unstructured
from jaxsparse.storage.streams import as_unsigned, spans

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_LONGEST_GROUP = 32
_IN_CACHE = 2**17
"""How many weights are worked on at a time."""


def magnitude_mask(weight: np.ndarray, pattern: Pattern, layout: Layout) -> np.ndarray | None:
    """The mask that keeps the largest weights, or None if it is left to `make_masks`."""
    if weight.dtype.name not in _DTYPES or not weight.size:
        return None
    axes, mask = layout.resolve(weight.ndim), None
    if isinstance(pattern, Unstructured) and not (pattern.per_output or axes.stack):
        mask = _largest(weight.reshape(-1), weight.size - round(pattern.sparsity * weight.size))
    elif isinstance(pattern, NM) and pattern.m <= _LONGEST_GROUP and len(axes.inputs) == 1:
        length, *after = weight.shape[axes.inputs[0] :]
        if length % pattern.m == 0:
            mask = _largest_in_groups(weight.reshape(-1), pattern.n, pattern.m, math.prod(after))
    return None if mask is None else mask.reshape(weight.shape)


def _keys(weight: np.ndarray) -> np.ndarray:
    """Integers in the order of the magnitudes, with NaN above infinity: the bits but the sign."""
    bits = as_unsigned(weight)
    return bits & (np.iinfo(bits.dtype).max >> 1)


def _has_nan(keys: np.ndarray, dtype: np.dtype) -> bool:
    return bool(keys.max() > _keys(np.full(1, np.inf, dtype))[0])


def _largest(weight: np.ndarray, keep: int) -> np.ndarray | None:
    if keep == 0:
        return None
    ranked = _keys(weight)
    ranked.partition(weight.size - keep)
    kept = ranked[weight.size - keep :]
    if _has_nan(kept, weight.dtype):
        return None
    threshold, mask = kept[0], np.empty(weight.size, bool)
    ties = int(np.count_nonzero(kept == threshold))  # So many of them are kept: the first.
    for start, stop in spans(0, weight.size, _IN_CACHE):
        keys = _keys(weight[start:stop])
        np.greater(keys, threshold, out=mask[start:stop])
        if ties:
            first = np.flatnonzero(keys == threshold)[:ties]
            mask[start + first] = True
            ties -= first.size
    return mask


def _largest_in_groups(weight: np.ndarray, n: int, m: int, stride: int) -> np.ndarray | None:
    """Ranks groups whose members lie `stride` apart, by comparing the weights with shifted ones.

    Slicing out each group's first, second, … member would do half the comparisons, but NumPy is
    fast only on contiguous memory.
    """
    step = max(1, _IN_CACHE // (m * stride)) * m * stride
    place = np.tile(np.arange(m, dtype=np.uint8).repeat(stride), step // (m * stride))
    mask = np.empty(weight.size, bool)
    for start, stop in spans(0, weight.size, step):
        keys = _keys(weight[start:stop])
        if _has_nan(keys, weight.dtype):
            return None
        # Each weight starts behind all later members, and swaps with each that it beats or equals.
        rank = m - 1 - place[: keys.size]
        for distance in range(1, m):
            shift = distance * stride
            wins = keys[:-shift] >= keys[shift:]
            wins &= place[: wins.size] < m - distance
            rank[:-shift] -= wins.view(np.uint8)
            rank[shift:] += wins.view(np.uint8)
        np.less(rank, n, out=mask[start:stop])
    return mask
