"""Which rows and columns of which layer a product multiplies, read from the way there."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxsparse.core.layout import extent, other_axes
from jaxsparse.ir import axes
from jaxsparse.ir.products import operand_roles
from jaxsparse.ir.program import Op, Scan, Value
from jaxsparse.ir.uses import Use
from jaxsparse.oneshot import labels
from jaxsparse.oneshot.solvers.matrix_view import MatrixView
from jaxsparse.oneshot.taps import DotRows, PatchRows, Routing

UNCHANGED = frozenset(
    {"convert_element_type", "copy", "device_put", "name", "optimization_barrier"}
    | {"layout_constraint", "mesh_cast", "reduce_precision", "reshard", "sharding_constraint"}
    | {"stop_gradient", "xla_metadata_value"}
)
"""Operations whose result has the values of their operand, but for rounding."""

_SCALING = frozenset({"div", "mul", "neg"})


class NotCalibratable(Exception):
    """The statistics of a product's inputs do not describe what a weight does. It says why."""


class Block(NamedTuple):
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
class Site:
    """One use of a weight, worked out.

    Attributes:
        rows: How the product reads its input.
        blocks: What it multiplies that by.
        routing: How tokens choose among experts, if they do.
        route: What the routing reads.
        exact: Whether the operand holds the weight's own values, neither scaled nor added to.
    """

    rows: DotRows | PatchRows
    blocks: list[Block]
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

    indices: Value
    experts: np.ndarray


def read_site(use: Use, leaf: Value, view: MatrixView) -> Site:
    """Works out one use of a weight, or raises `NotCalibratable`."""
    for scope in use.scopes:
        if not isinstance(scope, Scan) and scope.name != "cond":
            raise NotCalibratable(f"its inputs stay inside the {scope.name} at {scope.source}")
    numbers, choice = _follow(use, leaf, view)
    reader, numbers = _rows(use), _by_group(use, numbers)
    exact = all(op.name in UNCHANGED or op.name not in axes.ELEMENTWISE for op in use.steps)
    if choice is not None:
        return Site(reader, *_chosen_blocks(use, numbers, choice), choice.indices, exact)
    slices, rows, columns = numbers
    blocks = [
        Block(group, int(index), rows[group], np.where(slices[group] == index, columns[group], -1))
        for group in range(len(slices))
        for index in np.unique(slices[group][slices[group] >= 0])
    ]
    if use.op.name == "ragged_dot_general":
        return Site(reader, blocks, Routing(len(slices)), use.op.inputs[2], exact)
    return Site(reader, blocks, None, None, exact)


def _follow(use: Use, leaf: Value, view: MatrixView) -> tuple[_Numbers, _Choice | None]:
    """Numbers the weight's entries, and takes the numbers along to the product's operand."""
    stack, window, inputs, outputs = view.axes
    numbers = _Numbers(*map(view.numbering, (stack, window + inputs, outputs)))
    choice = None
    for op, operand, result in _steps(use, leaf):
        _check_linear(op, operand, numbers, gathered=choice is not None)
        moved = (labels.move(op, operand, each, result) for each in numbers)
        if len(known := [each for each in moved if each is not None]) == len(numbers):
            numbers = _Numbers(*known)
        elif op.name in ("gather", "dynamic_slice") and choice is None:
            choice, numbers = _Choice(op.inputs[1], numbers.slices.ravel()), _chosen(op, numbers)
        else:
            raise NotCalibratable(f"it cannot be followed through the {op.name} at {op.source}")
    return numbers, choice


def _chosen_blocks(use: Use, numbers: _Numbers, choice: _Choice) -> tuple[list[Block], Routing]:
    places, rows, columns = numbers
    bodies = use.scopes[-1].bodies if use.scopes else ()
    if bodies and not any(choice.indices in body.consumers for body in bodies):
        raise NotCalibratable(f"its expert is chosen outside the loop round {use.op.source}")
    if (rows != rows[0]).any() or (places < 0).any() or use.op.name != "dot_general":
        raise NotCalibratable(f"the product at {use.op.source} mixes its experts with others")
    blocks = [Block(e, int(index), rows[0], columns[0]) for e, index in enumerate(choice.experts)]
    return blocks, Routing(len(blocks), tuple(map(tuple, np.unique(places, axis=1).tolist())))


def _steps(use: Use, leaf: Value) -> Iterator[tuple[Op, int, int]]:
    """Each operation on the way, with the operand that the weight enters by and its result."""
    outer: dict[Value, Value] = {}
    for scope in use.scopes:
        for index, body in enumerate(scope.bodies):
            outer.update(zip(body.inputs, scope.operands(index) or (), strict=True))

    def resolved(value: Value) -> Value:
        return resolved(outer[value]) if value in outer else value

    def link(sources: Sequence[Value], readers: Sequence[Value]) -> tuple[int, int]:
        for operand, value in enumerate(map(resolved, readers)):
            if value in sources:
                return sources.index(value), operand
        raise NotCalibratable(f"control flow chooses the weight of the product at {use.op.source}")

    sources = [(leaf,), *(op.outputs for op in use.steps)]
    if any(op.bodies for op in use.steps):
        raise NotCalibratable(f"its layers are scanned inside a branch, at {use.op.source}")
    links = list(map(link, sources, [*(op.inputs for op in use.steps), (use.weight,)]))
    for op, (_, operand), (result, _) in zip(use.steps, links, links[1:], strict=False):
        yield op, operand, result


def _check_linear(op: Op, operand: int, numbers: _Numbers, *, gathered: bool) -> None:
    """Refuses what changes a weight by more than an offset, or a factor for each output."""
    if op.name not in axes.ELEMENTWISE or op.name in UNCHANGED | axes.ADDITIVE:
        return
    if op.name in _SCALING | {"select_n"} and (op.name, operand) != ("div", 1):
        others = [value for index, value in enumerate(op.inputs) if index != operand]
        by_row = [axis for axis, size in enumerate(numbers.rows.shape) if size > 1]
        # `jnp.take` fills in for indices that are out of range with a `select_n`.
        filled = op.name == "select_n" and gathered
        if filled or all(v.ndim == 0 or v.shape[axis] == 1 for v in others for axis in by_row):
            return
    raise NotCalibratable(f"the {op.name} at {op.source} changes it entry by entry")


def _chosen(op: Op, numbers: _Numbers) -> _Numbers:
    """After indexing experts along axis 0: the slices give way to the places of their indices."""
    shape, result = op.inputs[0].shape, op.outputs[0]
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
    kept = other_axes(len(shape), gather.collapsed_slice_dims)
    return _Numbers(
        np.expand_dims(places, gather.offset_dims),
        *(labels.place(each, kept, gather.offset_dims, result.ndim) for each in numbers[1:]),
    )


def _rows(use: Use) -> DotRows | PatchRows:
    op = use.op
    if op.name == "conv_general_dilated":
        if use.operand != 1 or op.params["batch_group_count"] != 1:
            raise NotCalibratable(f"it is not the plain kernel of the convolution at {op.source}")
        return PatchRows.of(op)
    contracted, batch = _dot_numbers(op)
    ragged = op.name == "ragged_dot_general"
    if ragged and (use.operand != 1 or use.activation.ndim != 2 or use.weight.ndim != 3):
        raise NotCalibratable(f"the ragged product at {op.source} is not tokens × experts")
    return DotRows(tuple(batch[1 - use.operand]), tuple(contracted[1 - use.operand]))


def _dot_numbers(op: Op) -> tuple[Sequence[Sequence[int]], ...]:
    if op.name == "ragged_dot_general":
        return op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return op.params["dimension_numbers"]


def _by_group(use: Use, numbers: _Numbers) -> _Numbers:
    """Slices and columns as `(groups, outputs)` of the product, and rows as `(groups, inputs)`."""
    op, shape = use.op, use.weight.shape
    roles = operand_roles(op, use.operand)
    outputs = [axis for axis, role in enumerate(roles) if role == "outputs"]
    if op.name == "conv_general_dilated":
        _, channels, *window = op.params["dimension_numbers"].rhs_spec
        groups, inputs = [], [*window, channels]
    else:
        contracted, batch = (list(side[use.operand]) for side in _dot_numbers(op))
        groups = batch + [a for a, role in enumerate(roles) if role == "stack" and a not in batch]
        inputs = contracted
    sizes = [extent(shape, part) for part in (groups, inputs, outputs)]
    count = op.params.get("feature_group_count", 1)

    def along(each: np.ndarray, kept: int) -> np.ndarray:
        each = labels.as_matrices(each, shape, (groups, inputs, outputs))
        if count > 1 and each.shape[2] > 1:  # A convolution's groups are runs of its outputs.
            each = each.reshape(each.shape[1], count, -1).transpose(1, 0, 2)
        common = labels.collapse(each, [3 - kept])
        if common is None:
            raise NotCalibratable(f"its layout is not the one that the product at {op.source} uses")
        length = sizes[2] // count if kept == 2 else sizes[1]
        return np.broadcast_to(common.squeeze(3 - kept), (sizes[0] * count, length))

    return _Numbers(along(numbers.slices, 2), along(numbers.rows, 1), along(numbers.columns, 2))
