"""Following each token's place in the batch through a program, to leave padding out.

Shapes cannot tell: a layer may see its tokens flattened, transposed, shifted, pooled or a step at a
time. So each value carries labels that give its entries' index along each axis of `valid`.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxsparse.core.layout import Shape, extent, other_axes
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.positions import NONE, collapse, move_labels, numbering
from jaxsparse.ir.program import Value
from jaxsparse.oneshot.calibration.batches import Batch
from jaxsparse.oneshot.calibration.statistics import DotRows, LayerInput


class _Mark(NamedTuple):
    """Labels for one axis of one mask, and the names of the batch's arrays that they come from."""

    mask: Hashable
    axis: int
    labels: np.ndarray
    arrays: frozenset[str]


_Marks = dict[Hashable, _Mark]
"""A value may have several for one axis, as attention's scores have for the tokens."""


@dataclasses.dataclass(frozen=True)
class TokenPlaces:
    """Where the entries of a layer's input lie in the masks of `valid`.

    Attributes:
        indices: For each mask, labels for each of its axes; -1 where that axis has been pooled.
        lost_at: The step from which on the tokens are not those of the batch, or in no fixed order.
    """

    indices: Mapping[Hashable, tuple[np.ndarray, ...]]
    lost_at: Step | None

    def real(self, valid: Mapping[Hashable, np.ndarray]) -> np.ndarray | None:
        """Which entries are not padding. What pools several tokens is real if one of them is."""
        real = []
        for key, indices in self.indices.items():
            mask = valid[key]
            for axis in range(mask.ndim):
                mask = np.concatenate([mask, mask.any(axis, keepdims=True)], axis)
            real.append(mask[indices])
        return functools.reduce(np.logical_and, real) if real else None


class Tokens:
    """The tokens of one shape of batch, followed through the program that takes `args`."""

    def __init__(self, flow: Dataflow, args: Iterable[Value], batch: Batch) -> None:
        self._shapes = {key: mask.shape for key, mask in batch.valid.items()}
        self._masked: dict[Hashable, list[Value]] = {key: [] for key in batch.valid}
        given = {}
        for value, (name, key) in zip(args, batch.arrays(), strict=True):
            if key in batch.valid:
                self._masked[key].append(value)
            else:  # All of it is real, which is not the same as having lost track of it.
                key = value
                self._shapes[key] = value.shape
            given[value] = _merged(_leading(value, name, key, self._shapes[key]))
        for key, values in self._masked.items():
            _check_shape(key, self._shapes[key], values)
        self._reached = {key: flow.descendants(values) for key, values in self._masked.items()}
        self._flow, self._marks = flow, flow.forward(given, _rule, _joined)

    def places(self, layer: LayerInput) -> TokenPlaces:
        """The places of the tokens that a layer gets."""
        activation, features = layer.activation, layer.reader.features
        tokens = extent(activation.shape, other_axes(activation.ndim, features))
        found: dict[Hashable, dict[int, np.ndarray]] = {key: {} for key in self._shapes}
        for mark in sorted(self._of_tokens(layer), key=lambda mark: mark.labels.size):
            found[mark.mask][mark.axis] = mark.labels  # Of several for one axis, the finest.

        def explains(key: Hashable) -> bool:
            shape, axes = self._shapes[key], found[key]
            is_resampled = bool(axes) and not isinstance(layer.reader.rows, DotRows)
            return len(axes) == len(shape) > 0 or tokens <= extent(shape, axes) or is_resampled

        pooled = np.full((1,) * activation.ndim, NONE)
        indices = {
            key: tuple(found[key].get(axis, pooled) for axis in range(len(self._shapes[key])))
            for key, reached in self._reached.items()
            if layer.operand in reached
        }
        is_lost = bool(indices) and not any(map(explains, found))
        return TokenPlaces(indices, self._last_loss(layer.operand) if is_lost else None)

    def _last_loss(self, value: Value) -> Step:
        """The latest step before a value at which some axis of the batch goes out of sight."""

        def axes(value: Value) -> set[tuple[Hashable, int]]:
            return {(mark.mask, mark.axis) for mark in self._marks.get(value, {}).values()}

        writers = (self._flow.writers.get(each) for each in self._flow.ancestors([value]))
        steps = sorted(filter(None, writers), key=lambda step: step.number)
        losing = [s for s in steps if any(axes(v) - axes(s.results[0]) for v in s.operands)]
        return (losing or steps or [self._flow.readers[value][0][0]])[-1]

    def streams(self, layers: Iterable[LayerInput]) -> list[set[str]]:
        """The batch's arrays whose tokens reach these layers, grouped as fn aligns them."""

        def sources(marks: Iterable[_Mark]) -> set[frozenset[str]]:
            along_tokens = (m for m in marks if 0 < m.axis == len(self._shapes[m.mask]) - 1)
            return {mark.arrays for mark in along_tokens if mark.labels.size > 1}

        groups: list[set[str]] = []
        for arrays in sources(mark for marks in self._marks.values() for mark in marks.values()):
            joined = set(arrays).union(*(group for group in groups if group & arrays))
            groups = [group for group in groups if not group & arrays] + [joined]
        seen = set().union(*sources(mark for layer in layers for mark in self._of_tokens(layer)))
        return sorted((group for group in groups if group & seen), key=min)

    def _of_tokens(self, layer: LayerInput) -> Iterator[_Mark]:
        for mark in self._marks.get(layer.operand, {}).values():
            if (labels := collapse(mark.labels, layer.reader.features)) is not None:
                yield mark._replace(labels=labels)


def _check_shape(key: Hashable, shape: Shape, values: list[Value]) -> None:
    if not shape or not any(value.shape[: len(shape)] == shape for value in values):
        place = "" if key is None else f"[{key!r}]"
        raise ValueError(
            f"valid(batch){place} has shape {shape}, but no array of the batch{place} starts with "
            f"those axes: their shapes are {[value.shape for value in values]}. Return one bool "
            "for each token of the batch as it is given, such as `ids != pad`."
        )


def _leading(value: Value, name: str, key: Hashable, shape: Shape) -> Iterator[_Mark]:
    for axis in range(len(shape)):
        if value.shape[: axis + 1] == shape[: axis + 1]:
            yield _Mark(key, axis, numbering(value.shape, [axis]), frozenset({name}))


def _merged(marks: Iterable[_Mark]) -> _Marks:
    """Labels that vary along the same axes become one, which names the latest token."""
    merged: _Marks = {}
    for mark in marks:
        other = merged.setdefault(key := (mark.mask, mark.axis, mark.labels.shape), mark)
        if other.labels is not mark.labels or other.arrays != mark.arrays:
            labels = np.maximum(mark.labels, other.labels)
            merged[key] = mark._replace(labels=labels, arrays=mark.arrays | other.arrays)
    return merged


def _joined(old: _Marks, new: _Marks) -> _Marks:
    both = _merged([*old.values(), *new.values()])
    is_same = both.keys() == old.keys() and all(
        mark.arrays == old[key].arrays and np.array_equal(mark.labels, old[key].labels)
        for key, mark in both.items()
    )
    return old if is_same else both


def _rule(step: Step, operands: list[_Marks | None]) -> list[_Marks | None]:
    return [_result(step, operands, result) or None for result in range(len(step.results))]


def _result(step: Step, operands: list[_Marks | None], result: int) -> _Marks:
    value, found = step.results[result], []
    for position in () if 0 in value.shape else step.sources(result):
        # An unknown operation that keeps the shape, like an attention kernel, keeps the order.
        is_alike = step.kind == "other" and step.operands[position].shape == value.shape
        for mark in (operands[position] or {}).values():
            if is_alike and not step.signature.known:
                found.append(mark)
            elif (labels := move_labels(step, position, mark.labels, result)) is not None:
                found.append(mark._replace(labels=labels))
    if step.op.name not in ("concatenate", "stack"):
        return _merged(found)
    # What is joined on, like a class token, belongs to its example.
    along = [step.op.params.get("dimension", step.op.params.get("axis")) - value.ndim]
    pairs = ((mark, collapse(mark.labels, along)) for mark in _merged(found).values())
    return _merged(
        mark if labels is None else mark._replace(labels=labels) for mark, labels in pairs
    )
