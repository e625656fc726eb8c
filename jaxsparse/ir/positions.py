"""Where a step puts the entries of an operand, read from its signature.

An `Origin` says which axes of a parameter each axis of a value is made of, and costs nothing
however large the parameter is. Labels are exact: a NumPy array of the value's rank, with length 1
along each axis that it does not vary on. They say which input of a layer a weight belongs to, and
which token an activation does.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxsparse.core.layout import extent, other_axes
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.program import Scan
from jaxsparse.ir.signature import Axis, Index, IndexKind, Link, indices_of


class Factor(NamedTuple):
    """A factor of an axis's length, and the parameter's axes that it runs along."""

    axes: tuple[int, ...]
    size: int
    repeats: bool = False
    """Whether it comes from broadcasting, so that every position along it holds the same."""


Factors = tuple[Factor, ...]
Origin = tuple[Factors, ...]
"""For each axis of a value, the factors that it is made of, the slowest first."""


def own_origin(shape: Sequence[int]) -> Origin:
    """The origin of the parameter itself."""
    return tuple((Factor((axis,), size),) for axis, size in enumerate(shape))


def source_axes(factors: Iterable[Factor]) -> tuple[int, ...]:
    """The parameter's axes among these factors, in order, each once."""
    return tuple(dict.fromkeys(axis for factor in factors for axis in factor.axes))


def blend(factors: Sequence[Factor], size: int) -> Factor:
    """One factor in place of several that can no longer be told apart."""
    return Factor(source_axes(factors), size, bool(factors) and all(f.repeats for f in factors))


def keeps_positions(step: Step, operand: int, result: int) -> bool:
    """Whether every entry stays where it is. Most steps do that, and it needs no signature."""
    same_shape = step.operands[operand].shape == step.results[result].shape
    return same_shape and step.kind in ("copy", "elementwise")


def move_origin(step: Step, operand: int, origin: Origin, result: int = 0) -> Origin:
    """The origin of one result of a step that copies, moves or maps the operand's entries."""
    if keeps_positions(step, operand, result):
        return origin
    signature = step.signature
    found: dict[Index, Factors] = {}
    for axis, factors in zip(signature.operands[operand], origin, strict=True):
        if axis.joined:
            found.update((index, _resized(factors, index.size)) for index in axis.indices)
        else:
            found.update(_divided(factors, axis.indices))
    for source, target, _ in signature.links(operand, result):
        found.update(_divided(sum((found[index] for index in source), ()), target))

    def of_index(index: Index) -> Factors:
        new = () if index.size == 1 else (Factor((), index.size, index.kind is IndexKind.FREE),)
        return found.get(index, new)

    def of_axis(axis: Axis, size: int) -> Factors:
        if axis.joined:
            return _resized(sum((found.get(index, ()) for index in axis.indices), ()), size)
        return sum(map(of_index, axis.indices), ())

    return tuple(map(of_axis, signature.results[result], step.results[result].shape))


def _resized(factors: Factors, size: int) -> Factors:
    return factors if math.prod(f.size for f in factors) == size else (blend(factors, size),)


def _divided(factors: Factors, indices: Sequence[Index]) -> dict[Index, Factors]:
    """Shares factors among nested indices, dividing or blending those that do not fit."""
    if len(indices) <= 1:
        return {index: _resized(factors, index.size) for index in indices}
    pending = list(reversed(factors))
    shares = {}
    for index in indices:
        size = index.size
        taken = []
        while size > 1:
            factor = pending.pop()
            while size % factor.size and factor.size % size:
                following = pending.pop()
                factor = blend([factor, following], factor.size * following.size)
            if factor.size > size:
                pending.append(factor._replace(size=factor.size // size))
                factor = factor._replace(size=size)
            if factor.size > 1:
                taken.append(factor)
            size //= factor.size
        shares[index] = tuple(taken)
    return shares


NONE = -1
"""The label of entries that come from elsewhere, as after a concatenation."""


def numbering(shape: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    """Labels with each entry's flat index over some axes."""
    numbers = np.arange(extent(shape, axes), dtype=np.int32).reshape([shape[k] for k in axes])
    in_order = numbers.transpose(np.argsort(axes).tolist())
    return in_order.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])


def move_labels(step: Step, operand: int, labels: np.ndarray, result: int = 0) -> np.ndarray | None:
    """The labels of one result, or None if it mixes entries whose labels differ.

    Inside scans, labels have a leading axis for the steps of each.
    """
    loops = labels.ndim - step.operands[operand].ndim
    if step.crossing and isinstance(step.op, Scan):
        if step.crossing == "exit":
            return _dropped(labels, [loops - 1])
        comes_in = step.crossing in ("enter", "carry") and operand == 0
        return np.expand_dims(labels, loops) if comes_in else labels
    if keeps_positions(step, operand, result):
        return labels

    signature = step.signature
    links = signature.links(operand, result)
    target = signature.results[result]
    leading = [Index(size) for size in labels.shape[:loops]]
    reached = indices_of(target)
    held = list(leading)
    for axis in signature.operands[operand]:
        labels, indices = _split(labels, len(held), axis, reached)
        held += indices
    for link in links:
        others = [index for index in held if index not in link.source]
        linked = _linked(_arranged(labels, held, [*others, *link.source]), link)
        if linked is None:
            return None
        labels = linked
        held = [*others, *link.target]

    gone = [k for k, index in enumerate(held) if k >= loops and index not in reached]
    remaining = _dropped(labels, gone)
    if remaining is None:
        return None
    held = [index for k, index in enumerate(held) if k not in gone]
    groups = []
    for axis in target:
        groups.append([index for index in axis.indices if not axis.joined or index in held])
    labels = _arranged(remaining, held, [*leading, *itertools.chain(*groups)])
    for place, (axis, indices) in enumerate(zip(target, groups, strict=True), loops):
        labels = _joined(labels, place, axis, indices)
    return labels


def labels_of(step: Step, operands: Mapping[int, np.ndarray], result: int) -> np.ndarray | None:
    """The labels of a result, from those of some operands by position. None if any two clash."""
    moved = [move_labels(step, position, labels, result) for position, labels in operands.items()]
    parts = [labels for labels in moved if labels is not None]
    if len(parts) < len(moved):
        return None
    if len(parts) == 1:
        return parts[0]
    common = collapse(np.stack(np.broadcast_arrays(*parts)), [0])
    return None if common is None else compact(common[0])


def collapse(labels: np.ndarray, along: Iterable[int]) -> np.ndarray | None:
    """The labels with length 1 along some axes, or None if they vary along them."""
    along = tuple(axis for axis in along if labels.shape[axis] > 1)
    if not along:
        return labels
    common = labels.max(along, keepdims=True)
    return common if ((labels == common) | (labels == NONE)).all() else None


def compact(labels: np.ndarray) -> np.ndarray:
    """The same labels with length 1 along every axis that they do not vary on."""
    for axis in range(labels.ndim):
        first = labels.take([0], axis)
        labels = first if labels.shape[axis] > 1 and (labels == first).all() else labels
    return labels


def merge_axes(
    labels: np.ndarray, shape: Sequence[int], groups: Sequence[Sequence[int]]
) -> np.ndarray:
    """Makes each group of axes into one, which has length 1 if the labels do not vary on it."""
    labels = labels.transpose(list(itertools.chain(*groups)))
    for place, group in enumerate(groups):
        labels = _flattened(labels, place, [shape[axis] for axis in group])
    return labels


def _flattened(labels: np.ndarray, place: int, sizes: Sequence[int]) -> np.ndarray:
    before = labels.shape[:place]
    after = labels.shape[place + len(sizes) :]
    if math.prod(labels.shape[place : place + len(sizes)]) > 1:
        labels = np.broadcast_to(labels, (*before, *sizes, *after))
    return labels.reshape(*before, -1, *after)


def _unflattened(labels: np.ndarray, place: int, indices: Sequence[Index]) -> np.ndarray:
    sizes = [index.size if labels.shape[place] > 1 else 1 for index in indices]
    labels = labels.reshape((*labels.shape[:place], *sizes, *labels.shape[place + 1 :]))
    return compact(labels) if len(indices) > 1 else labels


def _dropped(labels: np.ndarray, axes: Sequence[int]) -> np.ndarray | None:
    common = collapse(labels, axes)
    return None if common is None else common.squeeze(tuple(axes))


def _arranged(labels: np.ndarray, held: list[Index], wanted: list[Index]) -> np.ndarray:
    """The labels with an axis for each wanted index, among which are all those that are held."""
    moved = labels.transpose([held.index(index) for index in wanted if index in held])
    return np.expand_dims(moved, tuple(k for k, index in enumerate(wanted) if index not in held))


def _split(
    labels: np.ndarray, place: int, axis: Axis, reached: Iterable[Index]
) -> tuple[np.ndarray, Sequence[Index]]:
    """Gives each index of an axis an axis of its own. Of joined ones, only one is followed."""
    if not axis.joined:
        return _unflattened(labels, place, axis.indices), axis.indices
    index, positions = next(pair for pair in axis.positions() if pair[0] in reached)
    return labels.take(positions[:, 0], place) if labels.shape[place] > 1 else labels, [index]


def _joined(labels: np.ndarray, place: int, axis: Axis, indices: Sequence[Index]) -> np.ndarray:
    """Undoes `_split`."""
    labels = _flattened(labels, place, [index.size for index in indices])
    if not axis.joined or not indices:
        return labels
    take = [np.arange(i.size) if i in indices else np.full(i.size, -1) for i in axis.indices]
    return _taken(labels, place, np.concatenate(take))


def _linked(labels: np.ndarray, link: Link) -> np.ndarray | None:
    """Replaces the last axes, those of the link's source, by those of its target."""
    place = labels.ndim - len(link.source)
    flat = _flattened(labels, place, [index.size for index in link.source])
    if isinstance(link.take, np.ndarray):
        flat = _taken(flat, place, link.take)
    elif link.take is not None and flat.shape[place] > 1:
        flat = flat[..., link.take]
    elif flat.shape[place] > 1:
        return None
    return _unflattened(flat, place, link.target)


def _taken(labels: np.ndarray, place: int, take: np.ndarray) -> np.ndarray:
    if labels.shape[place] == 1 and (take >= 0).all():
        return labels
    found = np.expand_dims(take >= 0, other_axes(labels.ndim, [place]))
    return np.where(found, labels.take(take, place, mode="clip"), NONE)
