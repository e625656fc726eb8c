"""Naming the pattern that a weight's zeros make."""

import math
from collections.abc import Iterator

import numpy as np

from jaxsparse.core.layout import Layout, extent

_STRAY = 0.001
"""The share of weights that may be zero by chance, as in bfloat16, without hiding a pattern."""

_LONGEST_GROUP = 32
_LONGEST_TILE = 128
_COINCIDENCE = math.log(1e-4)


def detect(keep: np.ndarray, layout: Layout, sure: bool = True) -> str:
    """The pattern of a mask. Unless `sure` of the layout, it names axes by their numbers."""
    kept = int(np.count_nonzero(keep))
    if kept >= (1 - _STRAY) * keep.size:
        return "dense"
    if kept == 0:
        return "all zeros"
    axes = layout.resolve(keep.ndim)
    # (stack, window, inputs, outputs), and the same with its last two axes exchanged.
    down = keep.transpose(axes.order).reshape([extent(keep.shape, group) for group in axes])
    across = down.swapaxes(2, 3)
    numbered = f"axis {axes.inputs[-1]}", f"axis {axes.outputs[-1]}"
    sides = ("inputs", "outputs") if sure else numbered
    whole = _channels(down, kept, sides)
    if whole:
        return whole
    groups = _n_of_m(down, kept), _n_of_m(across, kept)
    tile = _tile_length(down, kept), _tile_length(across, kept)
    if groups[0] and groups[0] == groups[1]:
        return f"{groups[0]} transposable"
    if min(tile) > 1 or (max(tile) > 1 and not any(groups)):
        return "{}×{} blocks".format(*tile)
    if groups[0]:
        return groups[0] if sure else f"{groups[0]} along {sides[0]}"
    if groups[1]:
        return f"{groups[1]} along {sides[1]}"
    return (None if sure else _along_any_axis(keep, kept)) or "unstructured"


def _along_any_axis(keep: np.ndarray, kept: int) -> str | None:
    """N:M along an axis that a guessed layout took for a stack or a window."""
    for axis in range(keep.ndim):
        lines = keep.reshape(1, math.prod(keep.shape[:axis]), keep.shape[axis], -1)
        found = _n_of_m(lines, kept)
        if found:
            return f"{found} along axis {axis}"
    return None


def _channels(keep: np.ndarray, kept: int, sides: tuple[str, str]) -> str | None:
    """A name if whole inputs and outputs account for the zeros."""
    inputs = keep.any((1, 3))
    outputs = keep.any((1, 2))
    room = keep.shape[1] * int((inputs.sum(1) * outputs.sum(1)).sum())
    if kept < (1 - _STRAY) * room:
        return None
    names = [side for side, live in zip(sides, (inputs, outputs), strict=True) if not live.all()]
    return f"channels ({', '.join(names)})"


def _group_counts(keep: np.ndarray, longest: int) -> Iterator[tuple[int, np.ndarray]]:
    """For m = 2, 4, 8, …, the number kept in each group of m along axis 2."""
    counts = keep.view(np.uint8)
    m = 2
    while m <= min(longest, keep.shape[2]):
        evens = counts[:, :, ::2]
        odds = counts[:, :, 1::2]
        counts = evens.copy(order="K")
        counts[:, :, : odds.shape[2]] += odds
        yield m, counts
        m *= 2


def _n_of_m(keep: np.ndarray, kept: int) -> str | None:
    """The N:M along axis 2 that chance explains worst. Any very sparse weight obeys some."""
    density = kept / keep.size
    found = []
    for m, counts in _group_counts(keep, _LONGEST_GROUP):
        n = int(counts.max())
        full = counts[:, :, : keep.shape[2] // m]
        if n < m:
            odds = sum(
                math.comb(m, k) * density**k * (1 - density) ** (m - k) for k in range(n + 1)
            )
            chance = full.size * math.log(odds)
            if chance < _COINCIDENCE or (full.size > 1 and full.min() == n):
                found.append((chance, f"{n}:{m}"))
    return min(found)[1] if found else None


def _tile_length(keep: np.ndarray, kept: int) -> int:
    """The longest runs along axis 2 that are each kept or pruned whole."""
    length = 1
    for m, counts in _group_counts(keep, _LONGEST_TILE):
        short = -keep.shape[2] % m * np.count_nonzero(counts[:, :, -1])
        if kept < (1 - _STRAY) * (m * np.count_nonzero(counts) - short):
            break
        length = m
    return length
