"""A linear layer: a weight, the matmul or convolution that it reaches, and how it gets there."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from jaxsparse.core.layout import Axes, extent
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.lineage import Lineage
from jaxsparse.ir.positions import NONE, collapse, merge_axes
from jaxsparse.ir.primitives import matrix_axes
from jaxsparse.ir.program import Op, Value
from jaxsparse.ir.weight_entries import NotAMatrix, SliceChoice, follow_entries

MatmulKind = Literal["dense", "convolution", "ragged"]

_KINDS: dict[str, MatmulKind] = {
    "dot_general": "dense",
    "conv_general_dilated": "convolution",
    "ragged_dot_general": "ragged",
}


class WeightMatrices(NamedTuple):
    """The part of a weight that a matmul multiplies by, for each of the matmul's groups.

    A group is an entry of the batch axes, an expert of a ragged matmul, or a group of a
    convolution. Each array has a leading axis for each scan that the weight has entered, of length
    1 unless the steps differ. `NONE` marks inputs and outputs that belong to other arrays.

    Attributes:
        slices: `(*scans, groups, outputs)`: the slice of the weight's stack behind each output.
            With a `choice`, the flat position in `choice.index` of the index that picks it.
        rows: `(*scans, groups, inputs)`: the weight's row for each input of the matmul.
        columns: `(*scans, groups, outputs)`: its column for each output.
        choice: The indexing that picks slices as the program runs, if there is one.
    """

    slices: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    choice: SliceChoice | None


@dataclasses.dataclass(frozen=True, eq=False)
class LinearLayer:
    """A parameter as the matrix of one matmul or convolution. A shared weight has several.

    Attributes:
        step: The matmul.
        operand: Which of its operands the parameter became, 0 or 1.
        lineage: How the parameter got here.
        axes: The parameter's own axes as stack, window, inputs and outputs; None if a reshape
            split one of them between two roles.
        has_activation_operand: Whether the other operand is an activation.
        has_weight_operand: Whether the other operand is a parameter's matrix too.
    """

    step: Step
    operand: int
    lineage: Lineage
    axes: Axes | None
    has_activation_operand: bool
    has_weight_operand: bool

    @property
    def path(self) -> str:
        return self.lineage.path

    @property
    def op(self) -> Op:
        return self.step.op

    @property
    def kind(self) -> MatmulKind:
        return _KINDS[self.op.name]

    @property
    def weight(self) -> Value:
        """The operand that the parameter became."""
        return self.op.inputs[self.operand]

    @property
    def activation(self) -> Value:
        """The other operand: the layer's input."""
        return self.op.inputs[1 - self.operand]

    @property
    def output(self) -> Value:
        return self.op.outputs[0]

    @property
    def weight_axes(self) -> Axes:
        """The axes of `weight`, with the matmul's batch axes as the stack."""
        return matrix_axes(self.op, self.operand)

    @property
    def activation_axes(self) -> Axes:
        """The axes of `activation`. Its `outputs` are those of the tokens."""
        return matrix_axes(self.op, 1 - self.operand)

    @property
    def feature_groups(self) -> int:
        """The groups of a convolution; 1 for any other matmul."""
        return self.op.params.get("feature_group_count", 1)

    @property
    def change(self) -> Step | None:
        """The first step that changes the weight's values on the way. None if they arrive exact."""
        return self.lineage.first_change

    def matrices(self, axes: Axes) -> WeightMatrices:
        """Which rows and columns of which slices it multiplies by, if the weight has these axes.

        The values may have an offset, or a factor for each output: see `change`.

        Raises:
            NotAMatrix: The operand is not made of rectangles of such a weight.
        """
        op = self.op
        if self.kind == "convolution" and (self.operand != 1 or op.params["batch_group_count"] > 1):
            raise NotAMatrix(f"it is not the plain kernel of the convolution at {op.source}")
        entries = follow_entries(self.lineage, axes)
        slices = self._by_group(entries.slices, "outputs")
        rows = self._by_group(entries.rows, "inputs")
        columns = self._by_group(entries.columns, "outputs")
        return WeightMatrices(slices, rows, columns, entries.choice)

    def _by_group(self, labels: np.ndarray, side: Literal["inputs", "outputs"]) -> np.ndarray:
        """Labels of the operand that vary along one side only, as `(*scans, groups, side)`."""
        labels = self._as_matrices(labels)
        other_side = labels.ndim - 1 if side == "inputs" else labels.ndim - 2
        common = collapse(labels, [other_side])
        if common is None:
            raise NotAMatrix(
                f"its layout is not the one that the matmul at {self.op.source} uses, which does "
                "not multiply by it as one matrix"
            )
        is_own = labels != NONE
        rectangle = is_own.any(-2, keepdims=True) & is_own.any(-1, keepdims=True)
        if (is_own != rectangle).any():
            raise NotAMatrix(f"it is no rectangle of the matrix in the matmul at {self.op.source}")

        stack, window, inputs, outputs = self.weight_axes
        groups = extent(self.weight.shape, stack) * self.feature_groups
        if side == "inputs":
            length = extent(self.weight.shape, window + inputs)
        else:
            length = extent(self.weight.shape, outputs) // self.feature_groups
        return np.broadcast_to(common.squeeze(other_side), (*labels.shape[:-3], groups, length))

    def _as_matrices(self, labels: np.ndarray) -> np.ndarray:
        """Labels of the operand as `(*scans, groups, inputs, outputs)`."""
        scans = labels.ndim - self.weight.ndim
        stack, window, inputs, outputs = self.weight_axes
        merged = [[axis] for axis in range(scans)]
        for axes in (stack, window + inputs, outputs):
            merged.append([scans + axis for axis in axes])
        labels = merge_axes(labels, labels.shape[:scans] + self.weight.shape, merged)
        if self.feature_groups > 1 and labels.shape[-1] > 1:
            # A convolution's groups are runs of its outputs.
            runs = labels.reshape(*labels.shape[:scans], labels.shape[-2], self.feature_groups, -1)
            return runs.swapaxes(-3, -2)
        return labels
