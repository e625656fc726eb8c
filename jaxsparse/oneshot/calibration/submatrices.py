"""Which rows and columns of which layer a product multiplies, read from the way there."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from jaxsparse.core.layout import extent
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.positions import collapse, merge_axes, move_labels, numbering
from jaxsparse.ir.primitives import SUMS, matrix_axes
from jaxsparse.ir.program import Scan, Value
from jaxsparse.ir.uses import Lineage, Use
from jaxsparse.oneshot.calibration.statistics import DotRows, PatchRows, Routing
from jaxsparse.oneshot.solvers.matrix_view import MatrixView

_SCALING = frozenset({"div", "mul", "neg"})


class NotCalibratable(Exception):
    """The statistics of a product's inputs do not describe what a weight does. It says why."""


class Submatrix(NamedTuple):
    """The part of a layer's matrix that one group of a product, or one expert, multiplies.

    Attributes:
        group: The group or the expert.
        number: The slice of the weight's stack.
        rows: The matrix's row for each input of the product, or -1 for none.
        columns: The matrix's column for each output of the product, or -1 for none.
    """

    group: int
    number: int
    rows: np.ndarray
    columns: np.ndarray


@dataclasses.dataclass(frozen=True)
class ProductView:
    """One use of a weight, worked out.

    Attributes:
        rows: How the product reads its input.
        submatrices: What it multiplies that by.
        routing: How tokens choose among experts, if they do.
        route: What the routing reads.
        exact: Whether the operand holds the weight's own values, neither scaled nor added to.
    """

    rows: DotRows | PatchRows
    submatrices: list[Submatrix]
    routing: Routing | None
    route: Value | None
    exact: bool


class _Numbers(NamedTuple):
    """For each entry of a value, the slice, the row and the column of the weight that it holds."""

    slices: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


class _Choice(NamedTuple):
    """Indices that choose experts as the program runs, and the slice that each expert is."""

    step: Step
    experts: np.ndarray


def view_product(use: Use, view: MatrixView) -> ProductView:
    """Works out one use of a weight, or raises `NotCalibratable`."""
    for scope in use.step.scopes:
        if not isinstance(scope, Scan) and scope.name != "cond":
            raise NotCalibratable(f"its inputs stay inside the {scope.name} at {scope.source}")
    numbers, choice = _follow(use, view)
    reader, numbers = _rows(use), _by_group(use, numbers)
    exact = all(step.preserves_values for step in use.lineage.steps())
    if choice is not None:
        route = choice.step.operands[1]
        return ProductView(reader, *_expert_submatrices(use, numbers, choice), route, exact)
    slices, rows, columns = numbers
    submatrices = [
        Submatrix(
            group, int(index), rows[group], np.where(slices[group] == index, columns[group], -1)
        )
        for group in range(len(slices))
        for index in np.unique(slices[group][slices[group] >= 0])
    ]
    if use.op.name == "ragged_dot_general":
        return ProductView(reader, submatrices, Routing(len(slices)), use.op.inputs[2], exact)
    return ProductView(reader, submatrices, None, None, exact)


def _follow(use: Use, view: MatrixView) -> tuple[_Numbers, _Choice | None]:
    """Numbers the weight's entries, and takes the numbers along to the product's operand."""
    stack, window, inputs, outputs = view.axes
    first, *later = use.lineage.history()
    known = [{first: numbering(view.shape, axes)} for axes in (stack, window + inputs, outputs)]
    choice = None
    for lineage in later:
        assert lineage.step is not None
        step, op = lineage.step, lineage.step.op
        before = [_Numbers(*(each[p] for each in known)) for p in lineage.parents.values()]
        _check_linear(lineage, step, before, gathered=choice is not None)
        moved: Any = before[0] if step.crossing else [lineage.labels_from(each) for each in known]
        if any(labels is None for labels in moved):
            if op.name not in ("gather", "dynamic_slice") or choice is not None:
                raise NotCalibratable(f"it cannot be followed through the {op.name} at {op.source}")
            choice, moved = _Choice(step, before[0].slices.ravel()), _chosen(step, before[0])
        for each, labels in zip(known, moved, strict=True):
            each[lineage] = labels
    return _Numbers(*(each[use.lineage] for each in known)), choice


def _expert_submatrices(
    use: Use, numbers: _Numbers, choice: _Choice
) -> tuple[list[Submatrix], Routing]:
    places, rows, columns = numbers
    if choice.step.scopes != use.step.scopes:
        raise NotCalibratable(f"its expert is chosen outside the loop around {use.op.source}")
    if (rows != rows[0]).any() or (places < 0).any() or use.op.name != "dot_general":
        raise NotCalibratable(f"the product at {use.op.source} mixes its experts with others")
    submatrices = [
        Submatrix(e, int(index), rows[0], columns[0]) for e, index in enumerate(choice.experts)
    ]
    return submatrices, Routing(
        len(submatrices), tuple(map(tuple, np.unique(places, axis=1).tolist()))
    )


def _check_linear(lineage: Lineage, step: Step, before: list[_Numbers], *, gathered: bool) -> None:
    """Refuses what changes a weight by more than an offset, or a factor for each output."""
    op = step.op
    if step.crossing == "slice":
        raise NotCalibratable(f"its layers are scanned inside a branch or a loop, at {op.source}")
    if step.crossing:
        same = all(all(map(np.array_equal, each, before[0])) for each in before)
        if not same or len(before) < len(step.operands) - step.control:
            raise NotCalibratable(f"the {op.name} at {op.source} chooses between it and another")
        if step.kind != "copy":
            raise NotCalibratable(f"it is split among devices by the {op.name} at {op.source}")
    if step.preserves_values or (op.name in SUMS and len(before) == 1):
        return
    operand = next(iter(lineage.parents))
    if op.name in _SCALING | {"select_n"} and (op.name, operand) != ("div", 1) and len(before) == 1:
        others = [value for index, value in enumerate(op.inputs) if index != operand]
        by_row = [axis for axis, size in enumerate(before[0].rows.shape) if size > 1]
        # `jnp.take` fills in for indices that are out of range with a `select_n`.
        filled = op.name == "select_n" and gathered
        if filled or all(v.ndim == 0 or v.shape[axis] == 1 for v in others for axis in by_row):
            return
    raise NotCalibratable(f"the {op.name} at {op.source} changes it entry by entry")


def _chosen(step: Step, numbers: _Numbers) -> _Numbers:
    """After indexing experts along axis 0: the slices give way to the places of their indices."""
    op, shape = step.op, step.operands[0].shape
    by_expert = numbers.slices.size == len(numbers.slices)
    alike = len(numbers.rows) == len(numbers.columns) == 1
    if not (by_expert and alike and tuple(op.params["slice_sizes"]) == (1, *shape[1:])):
        raise NotCalibratable(f"the {op.name} at {op.source} takes other parts than whole experts")
    if op.name == "dynamic_slice":
        return numbers._replace(slices=np.zeros((1,) * len(shape), int))
    gather, indices = op.params["dimension_numbers"], op.inputs[1].shape
    if gather.operand_batching_dims:
        raise NotCalibratable(f"the gather at {op.source} has experts of its own for each example")
    places = np.arange(math.prod(indices)).reshape(indices)[..., gather.start_index_map.index(0)]
    moved: Any = (move_labels(step, 0, labels) for labels in numbers[1:])
    return _Numbers(np.expand_dims(places, gather.offset_dims), *moved)


def _rows(use: Use) -> DotRows | PatchRows:
    op = use.op
    if op.name == "conv_general_dilated":
        if use.operand != 1 or op.params["batch_group_count"] != 1:
            raise NotCalibratable(f"it is not the plain kernel of the convolution at {op.source}")
        return PatchRows.of(op)
    ragged = op.name == "ragged_dot_general"
    if ragged and (use.operand != 1 or use.activation.ndim != 2 or use.weight.ndim != 3):
        raise NotCalibratable(f"the ragged product at {op.source} is not tokens × experts")
    axes = matrix_axes(op, 1 - use.operand)
    return DotRows(axes.stack, axes.inputs)


def _by_group(use: Use, numbers: _Numbers) -> _Numbers:
    """Slices and columns as `(groups, outputs)` of the product, and rows as `(groups, inputs)`."""
    op, shape = use.op, use.weight.shape
    groups, window, inputs, outputs = matrix_axes(op, use.operand)
    inputs = window + inputs
    sizes = [extent(shape, part) for part in (groups, inputs, outputs)]
    count = op.params.get("feature_group_count", 1)

    def as_matrices(labels: np.ndarray) -> np.ndarray:
        labels = merge_axes(labels, shape, (groups, inputs, outputs))
        if count > 1 and labels.shape[2] > 1:  # A convolution's groups are runs of its outputs.
            return labels.reshape(labels.shape[1], count, -1).transpose(1, 0, 2)
        return labels

    def along(labels: np.ndarray, kept: int) -> np.ndarray:
        common = collapse(labels, [3 - kept])
        if common is None:
            raise NotCalibratable(f"its layout is not the one that the product at {op.source} uses")
        if (
            (labels >= 0)
            != (labels >= 0).any(1, keepdims=True) & (labels >= 0).any(2, keepdims=True)
        ).any():
            raise NotCalibratable(f"it is no rectangle of the matrix in the product at {op.source}")
        length = sizes[2] // count if kept == 2 else sizes[1]
        return np.broadcast_to(common.squeeze(3 - kept), (sizes[0] * count, length))

    return _Numbers(*map(along, map(as_matrices, numbers), (2, 1, 2)))
