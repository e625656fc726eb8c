"""Following each token's place in the batch through a program, to leave padding out of a tap.

Shapes cannot tell: a layer may see its tokens flattened, transposed, shifted, pooled or a step at a
time. So each value carries labels that give its entries' index along each axis of `valid`.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxsparse.core.layout import Shape, extent, other_axes
from jaxsparse.ir import axes
from jaxsparse.ir.program import Op, Program, Scan, Value
from jaxsparse.ir.tracing import Traced
from jaxsparse.oneshot import labels
from jaxsparse.oneshot.taps import DotRows, Tap

Marks = list[tuple[int, np.ndarray]]
"""An axis of `valid`, and labels for it. Attention's scores have two for the tokens' axis."""


@dataclasses.dataclass(frozen=True)
class TokenPlaces:
    """Where the entries of a tap's activation lie in `valid`.

    Attributes:
        indices: Labels for each axis of `valid`. They are -1 where that axis has been pooled.
        lost: Whether the tap has tokens that are not those of `valid`, or not in a fixed order.
    """

    indices: tuple[np.ndarray, ...]
    lost: bool

    def real(self, valid: np.ndarray) -> np.ndarray:
        """Which entries are not padding. What pools several tokens is real if one of them is."""
        for axis in range(valid.ndim):
            valid = np.concatenate([valid, valid.any(axis, keepdims=True)], axis)
        return valid[self.indices]


def find_tokens(traced: Traced, taps: Iterable[Tap], shape: Shape) -> dict[Tap, TokenPlaces]:
    """The places of each tap's tokens, for a `valid` of this shape."""
    if not shape or not any(value.shape[: len(shape)] == shape for value in traced.args):
        raise ValueError(
            f"valid(batch) has shape {shape}, but no array of the batch starts with those axes: "
            f"their shapes are {[value.shape for value in traced.args]}. Return one bool for each "
            "token of the batch as it is given, such as `ids != pad`."
        )
    start = {value: list(_leading(value, shape)) for value in traced.args}
    known = _follow(traced.program, [start.get(value, []) for value in traced.program.inputs])
    return {tap: _places(tap, known.get(tap.activation, []), shape) for tap in taps}


def _leading(value: Value, shape: Shape) -> Iterator[tuple[int, np.ndarray]]:
    for axis, size in enumerate(shape):
        if value.shape[: axis + 1] == shape[: axis + 1]:
            yield axis, labels.place(np.arange(size), [0], [axis], value.ndim)


def _places(tap: Tap, marks: Marks, shape: Shape) -> TokenPlaces:
    activation, features = tap.activation, tap.reader.features
    marks = sorted(_without(marks, features), key=lambda mark: mark[1].size)
    found = dict(marks)  # Of several for one axis, the finest.
    pooled = np.full((1,) * activation.ndim, labels.NONE)
    tokens = extent(activation.shape, other_axes(activation.ndim, features))
    explained = extent(shape, found)
    is_dot = isinstance(tap.reader.rows, DotRows)
    lost = len(found) < len(shape) and tokens > explained and (is_dot or not found)
    return TokenPlaces(tuple(found.get(axis, pooled) for axis in range(len(shape))), lost)


def _follow(program: Program, inputs: Sequence[Marks]) -> dict[Value, Marks]:
    known = dict(zip(program.inputs, inputs, strict=True))
    for op in program.ops:
        operands = [known.get(value, []) for value in op.inputs]
        if any(operands):
            known.update(zip(op.outputs, map(_merged, _results(op, operands)), strict=True))
    return known


def _run(program: Program, inputs: Sequence[Marks]) -> list[Marks]:
    known = _follow(program, inputs)
    return [known.get(value, []) for value in program.outputs]


def _merged(marks: Marks) -> Marks:
    """Labels that vary along the same axes become one, which names the latest token."""
    merged: dict[tuple[int, Shape], np.ndarray] = {}
    for axis, each in marks:
        other = merged.get((axis, each.shape), each)
        merged[axis, each.shape] = each if other is each else np.maximum(each, other)
    return [(axis, each) for (axis, _), each in merged.items()]


def _without(marks: Marks, summed: Sequence[int]) -> Marks:
    """The marks that outlive a sum over some axes."""
    collapsed = ((axis, labels.collapse(each, summed)) for axis, each in marks)
    return [(axis, each) for axis, each in collapsed if each is not None]


def _placed(marks: Marks, kept: Sequence[int], places: Sequence[int], result: Value) -> Marks:
    """The marks of a result that has these axes of the operand, in new places."""
    marks = _without(marks, other_axes(marks[0][1].ndim, kept)) if marks else []
    return [(axis, labels.place(each, kept, places, result.ndim)) for axis, each in marks]


def _results(op: Op, operands: list[Marks]) -> list[Marks]:
    if isinstance(op, Scan):
        return _scan(op, operands)
    if op.name == "cond":
        branches = [_run(body, operands[1:]) for body in op.bodies]
        return [[mark for marks in each for mark in marks] for each in zip(*branches, strict=True)]
    results = [
        [mark for index, marks in enumerate(operands) for mark in _result(op, index, marks, result)]
        for result in range(len(op.outputs))
    ]
    if op.name in axes.JOINING:  # What is joined on, like a class token, belongs to its example.
        joined, along = _merged(results[0]), [op.params.get("dimension", op.params.get("axis", 0))]
        return [[(_without([mark], along) or [mark])[0] for mark in joined]]
    return results


def _result(op: Op, operand: int, marks: Marks, index: int) -> Marks:
    source, result = op.inputs[operand], op.outputs[index]
    if not marks or 0 in result.shape:
        return []
    if op.name == "dot_general":
        return _dot(op, operand, marks)
    if op.name == "gather":
        return _gather(op, operand, marks)
    if op.name == "conv_general_dilated" and operand == 0:
        inner, _, outer = ((spec[0], *spec[2:]) for spec in op.params["dimension_numbers"])
        return _resampled(_placed(marks, inner, outer, result), result)
    if op.name.startswith("reduce_window") and source.ndim == result.ndim:
        return _resampled(marks, result)
    if op.name.startswith(("reduce_", "arg")) and "axes" in op.params:
        return _placed(
            marks, other_axes(source.ndim, op.params["axes"]), range(result.ndim), result
        )
    if op.name == "sort":
        return _without(marks, [op.params["dimension"]])
    if op.name == "ragged_dot_general" or (op.name.startswith("scatter") and operand):
        return []
    moved = ((axis, labels.move(op, operand, each, index)) for axis, each in marks)
    return [(axis, each) for axis, each in moved if each is not None] or (
        marks if source.shape == result.shape else []
    )


def _dot(op: Op, operand: int, marks: Marks) -> Marks:
    contracted, batch = op.params["dimension_numbers"]
    free = [other_axes(op.inputs[i].ndim, (*contracted[i], *batch[i])) for i in (0, 1)]
    first = len(batch[0]) + operand * len(free[0])
    places = [*range(len(batch[0])), *range(first, first + len(free[operand]))]
    return _placed(marks, (*batch[operand], *free[operand]), places, op.outputs[0])


def _gather(op: Op, operand: int, marks: Marks) -> Marks:
    numbers, source, result = op.params["dimension_numbers"], op.inputs[operand], op.outputs[0]
    batch = other_axes(result.ndim, numbers.offset_dims)
    if operand == 1:
        return _placed(marks, range(source.ndim - 1), batch, result)
    sliced = other_axes(
        source.ndim, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    )
    places = {
        axis: place
        for axis, place in zip(sliced, numbers.offset_dims, strict=True)
        if source.shape[axis] == result.shape[place]
    }
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    places.update((axis, batch[of_indices]) for axis, of_indices in pairs)
    return _placed(marks, list(places), list(places.values()), result)


def _resampled(marks: Marks, result: Value) -> Marks:
    """After a stride or a window: a position takes the label of the nearest in proportion."""

    def resample(each: np.ndarray) -> np.ndarray:
        sizes = [new if old > 1 else 1 for old, new in zip(each.shape, result.shape, strict=True)]
        pairs = zip(each.shape, sizes, strict=True)
        return each[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in pairs))]

    return [(axis, resample(each)) for axis, each in marks]


def _scan(op: Scan, operands: list[Marks]) -> list[Marks]:
    consts, carry, xs = op.split_inputs(operands)
    by_step = [(axis, x.ravel()) for marks in xs for axis, x in marks if x.size == len(x) > 1]
    slices = [[(axis, x[0]) for axis, x in _without(marks, [0])] for marks in xs]
    for _ in range(2):  # A carry that starts as zeros gets its marks from the first step.
        after, ys = op.split_outputs(_run(op.body, [*consts, *carry, *slices]))
        carry = [_merged(old + new) for old, new in zip(carry, after, strict=True)]
    stacked = [
        [(axis, each[None]) for axis, each in marks] + _placed(by_step, [0], [0], value)
        for marks, value in zip(ys, op.split_outputs(op.outputs)[1], strict=True)
    ]
    return [*carry, *stacked]
