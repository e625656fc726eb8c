"""Numbers attached to the entries of a value, and where a program's operations move them.

Labels are a NumPy array of the value's rank, with length 1 along each axis that they do not vary
on, so they are far smaller than the value. They say which input of a layer a weight belongs to,
and which token an activation does.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jaxsparse.core.layout import extent, other_axes
from jaxsparse.ir import axes
from jaxsparse.ir.program import Op

NONE = -1
"""The label of entries that come from elsewhere, as after a concatenation."""


def move(op: Op, operand: int, labels: np.ndarray, result: int = 0) -> np.ndarray | None:
    """The labels of one result, or None if the operation does more than rearrange entries."""
    if op.name in axes.PAIRWISE:
        return labels if operand == result else None
    if op.name in axes.ELEMENTWISE:
        return labels.reshape(labels.shape or (1,) * op.outputs[0].ndim)
    if op.name in axes.JOINING:
        return _join(op, operand, labels)
    if op.name == "split":
        start = sum(op.params["sizes"][:result])
        return _cut(labels, op.params["axis"], slice(start, start + op.params["sizes"][result]))
    if op.name == "unstack":
        axis = op.params["axis"]
        return _cut(labels, axis, slice(result, result + 1)).squeeze(axis)
    return _RULES[op.name](op, labels) if op.name in _RULES and operand == 0 else None


def collapse(labels: np.ndarray, along: Iterable[int]) -> np.ndarray | None:
    """The labels with length 1 along some axes, or None if they vary along them."""
    common = labels.max(tuple(along), keepdims=True)
    return common if ((labels == common) | (labels == NONE)).all() else None


def place(labels: np.ndarray, kept: Sequence[int], places: Sequence[int], ndim: int) -> np.ndarray:
    """Drops all but the `kept` axes, which must have length 1, and puts those in new places."""
    front = labels.transpose([*kept, *other_axes(labels.ndim, kept)])
    padded = front.reshape(front.shape[: len(kept)] + (1,) * (ndim - len(kept)))
    return np.moveaxis(padded, range(len(kept)), places)


def stretch(labels: np.ndarray, shape: Sequence[int], along: Iterable[int]) -> np.ndarray:
    """The labels at their value's full length along some axes."""
    along = set(along)
    return np.broadcast_to(
        labels, [(shape if i in along else labels.shape)[i] for i in range(len(shape))]
    )


def _cut(labels: np.ndarray, axis: int, part: slice) -> np.ndarray:
    return labels if labels.shape[axis] == 1 else labels[(slice(None),) * axis + (part,)]


def _slice(op: Op, labels: np.ndarray) -> np.ndarray:
    strides = op.params["strides"] or (1,) * labels.ndim
    parts = map(slice, op.params["start_indices"], op.params["limit_indices"], strides)
    for axis, part in enumerate(parts):
        labels = _cut(labels, axis, part)
    return labels


def _dynamic_slice(op: Op, labels: np.ndarray) -> np.ndarray | None:
    for axis, (start, size) in enumerate(zip(op.inputs[1:], op.params["slice_sizes"], strict=True)):
        if labels.shape[axis] > size:
            if not start.is_constant:
                return None
            first = min(max(int(start.constant), 0), labels.shape[axis] - size)
            labels = _cut(labels, axis, slice(first, first + size))
    return labels


def _embed(labels: np.ndarray, axis: int, length: int, places: np.ndarray) -> np.ndarray:
    """The labels at these places of an axis of another length. Places outside it are cut off."""
    moved = np.moveaxis(labels, axis, 0)
    result = np.full((length, *moved.shape[1:]), NONE)
    inside = (places >= 0) & (places < length)
    result[places[inside]] = moved if len(moved) == 1 else moved[inside]
    return np.moveaxis(result, 0, axis)


def _join(op: Op, operand: int, labels: np.ndarray) -> np.ndarray:
    if op.name == "stack":
        axis = op.params["axis"]
        return _embed(np.expand_dims(labels, axis), axis, len(op.inputs), np.array([operand]))
    axis = op.params["dimension"]
    sizes = [value.shape[axis] for value in op.inputs]
    return _embed(labels, axis, sum(sizes), sum(sizes[:operand]) + np.arange(sizes[operand]))


def _pad(op: Op, labels: np.ndarray) -> np.ndarray:
    for axis, (low, high, gaps) in enumerate(op.params["padding_config"]):
        if low or high or gaps:
            places = low + (gaps + 1) * np.arange(op.inputs[0].shape[axis])
            labels = _embed(labels, axis, op.outputs[0].shape[axis], places)
    return labels


def _reshape(op: Op, labels: np.ndarray) -> np.ndarray:
    order = op.params["dimensions"] or range(labels.ndim)
    labels, old = labels.transpose(order), [op.inputs[0].shape[axis] for axis in order]
    new = op.outputs[0].shape
    # Axes mix only within the runs between the products that both shapes pass through.
    old_ends, new_ends = (list(itertools.accumulate(s, operator.mul)) for s in (old, new))
    bounds = sorted(set(old_ends) & set(new_ends))
    old_runs, new_runs = np.searchsorted(bounds, old_ends), np.searchsorted(bounds, new_ends)
    varying = old_runs[np.array(labels.shape, int) > 1]
    labels = stretch(labels, old, np.flatnonzero(np.isin(old_runs, varying)))
    return shrink(labels.reshape(np.where(np.isin(new_runs, varying), new, 1).astype(int)))


def shrink(labels: np.ndarray) -> np.ndarray:
    """The same labels with length 1 along every axis that they do not vary on."""
    for axis in range(labels.ndim):
        first = _cut(labels, axis, slice(1))
        labels = first if (labels == first).all() else labels
    return labels


def as_matrices(
    labels: np.ndarray, shape: Sequence[int], groups: Sequence[Sequence[int]]
) -> np.ndarray:
    """Merges each group of axes into one, which has length 1 if the labels do not vary on it."""
    varying = [group for group in groups if any(labels.shape[axis] > 1 for axis in group)]
    labels = stretch(labels, shape, itertools.chain(*varying))
    sizes = [extent(labels.shape, group) for group in groups]
    return labels.transpose(list(itertools.chain(*groups))).reshape(sizes)


_RULES: dict[str, Callable[[Op, np.ndarray], np.ndarray | None]] = {
    "broadcast_in_dim": lambda op, labels: place(
        labels, range(labels.ndim), op.params["broadcast_dimensions"], op.outputs[0].ndim
    ),
    "dynamic_slice": _dynamic_slice,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda op, labels: np.flip(labels, op.params["dimensions"]),
    "slice": _slice,
    "squeeze": lambda op, labels: labels.squeeze(tuple(op.params["dimensions"])),
    "transpose": lambda op, labels: labels.transpose(op.params["permutation"]),
}
