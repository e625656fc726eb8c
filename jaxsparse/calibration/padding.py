"""Following each token's place in the batch through a program, to leave padding out.

Shapes cannot tell: a layer may see its tokens flattened, transposed, shifted, pooled or a step at a
time. So each value carries labels that give its entries' index along each axis of `valid`.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.calibration.batches import Batch, TokenArrays
from jaxsparse.calibration.rows import LayerInput, PatchRows
from jaxsparse.core.layout import Shape, extent, other_axes
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.positions import NONE, collapse, move_labels, numbering
from jaxsparse.ir.primitives import JOINS
from jaxsparse.ir.program import Value
from jaxsparse.ir.trace import Skeleton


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
    """Where the entries of a layer's input lie among the batch's tokens.

    Attributes:
        indices: For each mask, labels for each of its axes; -1 where that axis has been pooled.
        lost_at: The step from which on the tokens are not those of the batch, or in no fixed order.
    """

    indices: Mapping[Hashable, tuple[np.ndarray, ...]]
    lost_at: Step | None

    def gather(self, arrays: TokenArrays) -> np.ndarray | None:
        """The flag of each entry's token. None if none of these reach the layer.

        What pools several tokens is real if any is, and what mixes several inputs if all are.
        """
        gathered = []
        for key, indices in self.indices.items():
            array = arrays[key]
            for axis in range(array.ndim):  # The index -1 finds the pooled value.
                array = np.concatenate([array, array.max(axis, keepdims=True, initial=0)], axis)
            gathered.append(array[indices])
        return functools.reduce(np.minimum, gathered) if gathered else None


class Tokens:
    """The tokens of one shape of batch, followed through a program.

    Args:
        flow: The program's steps.
        args: Its inputs for the batch's arrays.
        data: A batch.
        shapes: The shapes of the batch's masks, by key.
    """

    def __init__(
        self,
        flow: Dataflow,
        args: Iterable[Value],
        data: Any,
        shapes: Mapping[Hashable, Shape],
    ) -> None:
        self._flow = flow
        self._shapes = dict(shapes)
        self._places: dict[LayerInput, TokenPlaces] = {}
        masked: dict[Hashable, list[Value]] = {key: [] for key in shapes}
        given = {}
        _, skeleton = Skeleton.split(data)
        for value, keys in zip(args, skeleton.places(), strict=True):
            key = None if None in shapes else keys[0].key
            if key in shapes:
                masked[key].append(value)
            else:  # All of it is real, which is not the same as having lost track of it.
                key = value
                self._shapes[key] = value.shape
            name = f"batch{jax.tree_util.keystr(keys)}"
            given[value] = _merged(_leading_axes(value, name, key, self._shapes[key]))
        for key, values in masked.items():
            _check_shape(key, shapes[key], values)
        self._reached = {key: flow.descendants(values) for key, values in masked.items()}
        self._marks = flow.forward(given, _rule, _joined)

    def places(self, layer: LayerInput) -> TokenPlaces:
        """The places of the tokens that a layer gets."""
        if layer not in self._places:
            self._places[layer] = self._find_places(layer)
        return self._places[layer]

    def _find_places(self, layer: LayerInput) -> TokenPlaces:
        found: dict[Hashable, dict[int, np.ndarray]] = {key: {} for key in self._shapes}
        for mark in sorted(self._token_marks(layer), key=lambda mark: mark.labels.size):
            found[mark.mask][mark.axis] = mark.labels  # Of several for one axis, the finest.

        pooled = np.full((1,) * layer.activation.ndim, NONE)
        indices = {}
        for key, reached in self._reached.items():
            if layer.operand in reached:
                axes = range(len(self._shapes[key]))
                indices[key] = tuple(found[key].get(axis, pooled) for axis in axes)
        is_followed = any(_explains(layer, self._shapes[key], found[key]) for key in found)
        if indices and not is_followed:
            return TokenPlaces(indices, self._last_loss(layer.operand))
        return TokenPlaces(indices, None)

    def _last_loss(self, value: Value) -> Step:
        """The latest step before a value at which some axis of the batch goes out of sight."""

        def axes(value: Value) -> set[tuple[Hashable, int]]:
            return {(mark.mask, mark.axis) for mark in self._marks.get(value, {}).values()}

        writers = self._flow.writers
        steps = [writers[each] for each in self._flow.ancestors([value]) if each in writers]
        steps.sort(key=lambda step: step.number, reverse=True)
        for step in steps:
            if any(axes(operand) - axes(step.results[0]) for operand in step.operands):
                return step
        if steps:
            return steps[0]
        first_reader, _ = self._flow.readers[value][0]
        return first_reader

    def sequences(self, layers: Iterable[LayerInput]) -> list[set[str]]:
        """The batch's arrays whose tokens reach these layers, grouped as fn aligns them."""
        aligned: set[frozenset[str]] = set()
        for marks in self._marks.values():
            aligned.update(mark.arrays for mark in marks.values() if self._is_sequence(mark))
        groups: list[set[str]] = []
        for arrays in aligned:
            overlapping = [group for group in groups if group & arrays]
            groups = [group for group in groups if not group & arrays]
            groups.append(set(arrays).union(*overlapping))

        reaching: set[str] = set()
        for layer in layers:
            for mark in filter(self._is_sequence, self._token_marks(layer)):
                reaching |= mark.arrays
        return sorted((group for group in groups if group & reaching), key=min)

    def has_sequence(self, value: Value) -> bool:
        """Whether the tokens of some sequence are still apart in a value."""
        marks = self._marks.get(value, {}).values()
        return any(map(self._is_sequence, marks))

    def _is_sequence(self, mark: _Mark) -> bool:
        """Whether it runs along a mask's last axis, and that is not the axis of the examples."""
        last_axis = len(self._shapes[mark.mask]) - 1
        return last_axis > 0 and mark.axis == last_axis and mark.labels.size > 1

    def _token_marks(self, layer: LayerInput) -> Iterator[_Mark]:
        """The marks of a layer's input that are the same for all the features of a token."""
        for mark in self._marks.get(layer.operand, {}).values():
            labels = collapse(mark.labels, layer.reader.features)
            if labels is not None:
                yield mark._replace(labels=labels)


def pools_tokens(model: AnalysedModel, batch: Batch) -> bool:
    """Whether the outputs with the very shape of a mask are pooled, and have it only by chance.

    An embedding may have as many features as the batch has tokens in a row.
    """
    shapes = {key: mask.shape for key, mask in batch.valid.items()}
    alike = []
    for value in model.program.outputs:
        if value.is_inexact and value.ndim > 1 and value.shape in shapes.values():
            alike.append(value)
    if not alike:
        return False
    tokens = Tokens(model.flow, model.args, batch.data, shapes)
    return not any(map(tokens.has_sequence, alike))


def _explains(layer: LayerInput, shape: Shape, labelled: Mapping[int, np.ndarray]) -> bool:
    """Whether the labelled axes of a mask account for all the rows of a layer's input."""
    if labelled and (len(labelled) == len(shape) or isinstance(layer.reader.rows, PatchRows)):
        return True
    token_axes = other_axes(layer.activation.ndim, layer.reader.features)
    return extent(layer.activation.shape, token_axes) <= extent(shape, labelled)


def _check_shape(key: Hashable, shape: Shape, values: list[Value]) -> None:
    if not shape or not any(value.shape[: len(shape)] == shape for value in values):
        place = "" if key is None else f"[{key!r}]"
        raise ValueError(
            f"valid(batch){place} has shape {shape}, but no array of the batch{place} starts with "
            f"those axes: their shapes are {[value.shape for value in values]}. Return one entry "
            "for each token of the batch as it is given, as `ids != pad` has."
        )


def _leading_axes(value: Value, name: str, key: Hashable, shape: Shape) -> Iterator[_Mark]:
    for axis in range(len(shape)):
        if value.shape[: axis + 1] == shape[: axis + 1]:
            yield _Mark(key, axis, numbering(value.shape, [axis]), frozenset({name}))


def _merged(marks: Iterable[_Mark]) -> _Marks:
    """Labels that vary along the same axes become one, which names the latest token."""
    merged: _Marks = {}
    for mark in marks:
        key = mark.mask, mark.axis, mark.labels.shape
        other = merged.setdefault(key, mark)
        if other.labels is not mark.labels or other.arrays != mark.arrays:
            labels = np.maximum(mark.labels, other.labels)
            merged[key] = mark._replace(labels=labels, arrays=mark.arrays | other.arrays)
    return merged


def _joined(old: _Marks, new: _Marks) -> _Marks:
    """Both together, or `old` itself if nothing is new."""
    both = _merged([*old.values(), *new.values()])
    if both.keys() != old.keys():
        return both
    for key, mark in both.items():
        if mark.arrays != old[key].arrays or not np.array_equal(mark.labels, old[key].labels):
            return both
    return old


def _rule(step: Step, operands: list[_Marks | None]) -> list[_Marks | None]:
    return [_result(step, operands, result) or None for result in range(len(step.results))]


def _result(step: Step, operands: list[_Marks | None], result: int) -> _Marks:
    value = step.results[result]
    if 0 in value.shape:
        return {}
    moved: list[_Mark] = []
    for position in step.sources(result):
        marks = operands[position] or {}
        keeps_shape = step.operands[position].shape == value.shape
        # An unknown operation that keeps the shape, like an attention kernel, keeps the order.
        if keeps_shape and step.kind == "other" and not step.signature.known:
            moved += marks.values()
            continue
        for mark in marks.values():
            labels = move_labels(step, position, mark.labels, result)
            if labels is not None:
                moved.append(mark._replace(labels=labels))
    if step.op.name not in JOINS:
        return _merged(moved)

    # What is joined on, like a class token, belongs to its example.
    joined_axis = step.op.params.get("dimension", step.op.params.get("axis")) - value.ndim
    extended = []
    for mark in _merged(moved).values():
        labels = collapse(mark.labels, [joined_axis])
        extended.append(mark if labels is None else mark._replace(labels=labels))
    return _merged(extended)
