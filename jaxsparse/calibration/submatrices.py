"""Which rows and columns of which layer a matmul multiplies, and how it reads its input."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxsparse.calibration.matrix_view import MatrixView
from jaxsparse.calibration.rows import DotRows, PatchRows, Routing
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.program import Cond, Scan, Value
from jaxsparse.ir.weight_entries import NotAMatrix, SliceChoice


class NotCalibratable(Exception):
    """The statistics of a matmul's inputs do not describe what a weight does. It says why."""


class Submatrix(NamedTuple):
    """The part of a layer's matrix that one group of a matmul, or one expert, multiplies.

    Attributes:
        group: The group or the expert.
        number: The slice of the weight's stack.
        rows: The matrix's row for each input of the matmul, or -1 for none.
        columns: The matrix's column for each output of the matmul, or -1 for none.
    """

    group: int
    number: int
    rows: np.ndarray
    columns: np.ndarray


@dataclasses.dataclass(frozen=True)
class MatmulView:
    """One use of a weight, worked out.

    Attributes:
        rows: How the matmul reads its input.
        submatrices: What it multiplies that by.
        routing: How tokens choose among experts, if they do.
        route: What the routing reads.
    """

    rows: DotRows | PatchRows
    submatrices: list[Submatrix]
    routing: Routing | None = None
    route: Value | None = None


def view_matmul(matmul: LinearLayer, view: MatrixView) -> MatmulView:
    """Works out one use of a weight, or raises `NotCalibratable`."""
    _check_control_flow(matmul)
    try:
        matrices = matmul.matrices(view.axes)
    except NotAMatrix as reason:
        raise NotCalibratable(str(reason)) from None
    reader = _row_reader(matmul)
    first_step = (0,) * (matrices.rows.ndim - 2)  # All the steps of a loop use the same part.
    slices = matrices.slices[first_step]
    rows = matrices.rows[first_step]
    columns = matrices.columns[first_step]
    if matrices.choice is not None:
        return _view_experts(matmul, reader, matrices.choice, slices, rows, columns)

    submatrices = []
    for group, own in enumerate(slices):
        for number in np.unique(own[own >= 0]).tolist():
            own_columns = np.where(own == number, columns[group], -1)
            submatrices.append(Submatrix(group, number, rows[group], own_columns))
    if matmul.kind == "ragged":
        group_sizes = matmul.op.inputs[2]
        return MatmulView(reader, submatrices, Routing(len(slices)), group_sizes)
    return MatmulView(reader, submatrices)


def _check_control_flow(matmul: LinearLayer) -> None:
    for scope in matmul.step.scopes:
        if not isinstance(scope, Scan | Cond):
            raise NotCalibratable(f"its inputs stay inside the {scope.name} at {scope.source}")
    for step in matmul.lineage.steps():
        if step.crossing == "slice":  # Any other loop over a stack has been unrolled.
            raise NotCalibratable(
                f"its layers are scanned inside a branch or a loop, at {step.op.source}"
            )


def _row_reader(matmul: LinearLayer) -> DotRows | PatchRows:
    if matmul.kind == "convolution":
        return PatchRows.of(matmul.op)
    is_plain = matmul.operand == 1 and matmul.activation.ndim == 2 and matmul.weight.ndim == 3
    if matmul.kind == "ragged" and not is_plain:
        raise NotCalibratable(f"the ragged matmul at {matmul.op.source} is not tokens × experts")
    axes = matmul.activation_axes
    return DotRows(axes.stack, axes.inputs)


def _view_experts(
    matmul: LinearLayer,
    reader: DotRows | PatchRows,
    choice: SliceChoice,
    index_positions: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
) -> MatmulView:
    """For `experts[index]`, where each group of the matmul has entries of the index of its own."""
    source = matmul.op.source
    if choice.step.scopes != matmul.step.scopes:
        raise NotCalibratable(f"its expert is chosen outside the loop around {source}")
    if (rows != rows[0]).any() or (index_positions < 0).any() or matmul.kind != "dense":
        raise NotCalibratable(f"the matmul at {source} mixes its experts with others")
    submatrices = []
    for expert, number in enumerate(choice.slices.tolist()):
        submatrices.append(Submatrix(expert, number, rows[0], columns[0]))
    picks = tuple(map(tuple, np.unique(index_positions, axis=1).tolist()))
    return MatmulView(reader, submatrices, Routing(len(submatrices), picks), choice.index)
