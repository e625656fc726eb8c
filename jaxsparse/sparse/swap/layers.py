"""Which linear layers can multiply by a weight's sparse form, and by which part of it."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from jaxsparse.core.layout import Axes, extent
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.lineage import Lineage
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.positions import NONE, collapse
from jaxsparse.ir.primitives import GRADIENT_STOPS
from jaxsparse.ir.program import Call, Scan, Value
from jaxsparse.ir.weight_entries import NotAMatrix, SliceChoice
from jaxsparse.sparse.weight import FLOAT_DTYPES


class NeedsDense(Exception):
    """An operation cannot read a sparse weight. The message says why."""


@dataclasses.dataclass(frozen=True, eq=False)
class SparseLayer:
    """A linear layer, in terms of its weight's sparse form.

    Attributes:
        stack: The sizes of the weight's stack axes.
        rows: The weight's input for each input of the matmul.
        columns: The weight's output for each output of the matmul.
        slices: The slice of the stack at each step of the scans round it, or for each value of
            `index`. None if the matmul multiplies by the whole stack, or there is none.
        index: The value that picks the slice as the program runs.
    """

    linear: LinearLayer
    stack: tuple[int, ...]
    rows: np.ndarray
    columns: np.ndarray
    slices: np.ndarray | None = None
    index: Value | None = None

    @property
    def input_key(self) -> Hashable:
        """Equal for the layers that one call of the kernels can serve."""
        linear = self.linear
        reading = linear.activation_axes if linear.kind == "dense" else linear.op
        slices = None
        if self.slices is not None:
            slices = (self.slices.shape, self.slices.tobytes())
        of_input = (linear.step.scopes, linear.activation, reading, self.rows.tobytes())
        return of_input, self.stack, slices, self.index, linear.output.dtype

    @property
    def scans(self) -> list[Scan]:
        """The scans round it whose steps take different slices."""
        if self.slices is None:
            return []
        scans = [scope for scope in self.linear.step.scopes if isinstance(scope, Scan)]
        lengths = zip(scans, self.slices.shape, strict=False)
        return [scan for scan, length in lengths if length > 1]


def sparse_layer(linear: LinearLayer, axes: Axes) -> SparseLayer:
    """The layer, for a weight that is stored sparse with these axes.

    Raises:
        NeedsDense: It does not multiply by whole matrices of that weight, as they are.
    """
    shape = linear.lineage.parameter.shape
    place = linear.op.place
    _check_matmul(linear)
    if extent(shape, axes.window) > 1:
        raise NeedsDense(f"the {place} multiplies by only a part of it")
    check_unchanged(linear.step, linear.lineage)
    try:
        matrices = linear.matrices(axes)
    except NotAMatrix as reason:
        raise NeedsDense(str(reason)) from None
    if (matrices.rows == NONE).any() or (matrices.columns == NONE).any():
        raise NeedsDense(f"it is joined to other arrays for the {place}")

    leading = range(matrices.rows.ndim - 1)
    rows = collapse(matrices.rows, leading)
    columns = collapse(matrices.columns, leading)
    slices = collapse(matrices.slices, [len(leading)])
    if rows is None or columns is None or slices is None:
        raise NeedsDense(f"the {place} does not multiply by it as one matrix")
    if not np.array_equal(np.sort(rows.ravel()), np.arange(extent(shape, axes.inputs))):
        raise NeedsDense(f"the {place} sums over other axes, or only some of its inputs")

    stack = tuple(shape[axis] for axis in axes.stack)
    layer = SparseLayer(linear, stack, rows.ravel(), columns.ravel())
    if matrices.choice is not None:
        return _with_choice(layer, matrices.choice)
    return _with_slices(layer, slices[..., 0]) if stack else layer


def check_unchanged(reader: Step, lineage: Lineage) -> None:
    """Requires that a weight's values reach a step as they are, and where it can be rewritten."""
    for scope in reader.scopes:
        if not isinstance(scope, Call):
            raise NeedsDense(f"its matmul is inside the {scope.place}")
    if lineage.stop is not None:
        raise NeedsDense(f"the {lineage.stop.op.place} changes it")
    for step in lineage.steps():
        leaves_control_flow = step.crossing == "exit" and step.op.name != "remat2"
        if not step.preserves_values or leaves_control_flow:
            raise NeedsDense(f"the {step.op.place} changes it before it is multiplied")


def is_frozen(lineage: Lineage) -> bool:
    """Whether the weight gets no gradient along this way."""
    return any(step.op.name in GRADIENT_STOPS for step in lineage.steps())


def _check_matmul(linear: LinearLayer) -> None:
    place = linear.op.place
    if linear.kind == "ragged":
        raise NeedsDense(f"the {place} has no sparse form")
    if linear.kind == "convolution":
        window = extent(linear.weight.shape, linear.weight_axes.window)
        groups = linear.feature_groups * linear.op.params["batch_group_count"]
        if window > 1 or groups > 1 or linear.operand != 1:
            raise NeedsDense("it is the kernel of a convolution that has a window or groups")
    if linear.has_weight_operand and not linear.has_activation_operand:
        raise NeedsDense(f"the {place} multiplies it by another weight")
    for value in (linear.activation, linear.output):
        if value.dtype not in FLOAT_DTYPES:
            raise NeedsDense(f"the {place} is in {value.dtype}")


def _with_choice(layer: SparseLayer, choice: SliceChoice) -> SparseLayer:
    """The layer for `stack[i]`, with an `i` that its matmul can see."""
    scopes = choice.step.scopes
    is_visible = layer.linear.step.scopes[: len(scopes)] == scopes
    if not choice.is_scalar or not is_visible:
        place = choice.step.op.place
        raise NeedsDense(f"the {place} chooses among its entries as the program runs")
    return dataclasses.replace(layer, slices=choice.slices, index=choice.index)


def _with_slices(layer: SparseLayer, slices: np.ndarray) -> SparseLayer:
    """The layer for these slices, which are `(*scans, groups)`: one at a time, or all at once."""
    one_for_all_groups = collapse(slices, [slices.ndim - 1])
    if one_for_all_groups is not None:
        return dataclasses.replace(layer, slices=one_for_all_groups[..., 0])
    varies_with_scans = slices.size > slices.shape[-1]
    whole_stack = np.arange(np.prod(layer.stack))
    if varies_with_scans or not np.array_equal(slices.ravel(), whole_stack):
        place = layer.linear.op.place
        raise NeedsDense(f"the {place} multiplies by only some of its layers at once")
    return layer
