"""Writing every way to slice an array with plain slices, which channels can be followed through.

If any axis of `x` is symbolic, as in `jax.export`, JAX traces `x[..., :64]` as a gather and
`x[0, 0]` as a dynamic slice. They have to lose the same channels as they do for every other shape.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxsparse.ir import compat
from jaxsparse.ir.constants import Constants
from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.load import load_function
from jaxsparse.ir.program import Call, Op, Program, While
from jaxsparse.ir.rewrite import rewrite, substitute
from jaxsparse.ir.signature import is_known

_CLAMPING = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS


def channel_flow(program: Program) -> Dataflow:
    """The steps of a program as the analyses of channels read them, with every slice plain."""
    constants = Constants(program)
    plain = rewrite(program, lambda op: _as_plain_slices(op, constants))
    return Dataflow(plain, enters=_can_resize)


def _can_resize(op: Op) -> bool:
    """Whether a nested operation can run on fewer channels."""
    if compat.has_effects(op.eqn) or any(compat.is_ref(value.aval) for value in op.inputs):
        return False
    if isinstance(op, While):  # Under `vmap`, each example has a condition of its own.
        return op.bodies[0].outputs[0].ndim == 0
    return isinstance(op, Call) and op.params.get("branches_platforms") is None


class _Range(NamedTuple):
    """The positions read along one axis. `start` is None if only the running program knows it."""

    start: Any
    length: Any
    stride: int = 1

    def is_known_part_of(self, size: Any) -> bool:
        return self.start is not None and self.length != size

    def interleaves(self, size: Any) -> bool:
        """Whether they are one column of whole rows, as the gates `h[..., ::2]` of an MLP are."""
        if not is_known(*self, size) or self.stride == 1:
            return False
        first_row = self.start - self.start % self.stride
        return first_row + self.length * self.stride <= size


def _as_plain_slices(op: Op, constants: Constants) -> list[Op] | None:
    """Slices with the same effect as `op`, if it amounts to some."""
    if op.name == "concatenate" and 0 not in op.outputs[0].shape:
        filled = tuple(value for value in op.inputs if 0 not in value.shape)
        return None if filled == op.inputs else [dataclasses.replace(op, inputs=filled)]
    ranges = _ranges(op, constants)
    if not ranges or not any(map(_Range.is_known_part_of, ranges, op.inputs[0].shape)):
        return None

    def sliced(x: jax.Array, *indices: jax.Array) -> jax.Array:
        with compat.replaying(op.eqn):
            for axis, positions in enumerate(ranges):
                if positions.start is None:
                    start = _running_start(op, indices, axis)
                    x = lax.dynamic_slice_in_dim(
                        x, start, positions.length, axis, allow_negative_indices=False
                    )
                elif positions.length != x.shape[axis]:
                    x = _slice_along(x, axis, positions)
            return x.reshape(op.outputs[0].shape)

    slices = load_function(sliced, op.inputs)
    slices = substitute(slices, {slices.outputs[0]: op.outputs[0]})
    return [dataclasses.replace(each, callers=op.callers) for each in slices.ops]


def _running_start(op: Op, indices: Sequence[jax.Array], axis: int) -> jax.Array:
    if op.name == "dynamic_slice":
        return indices[axis]
    place = op.params["dimension_numbers"].start_index_map.index(axis)
    return lax.index_in_dim(indices[0], place, keepdims=False)


def _slice_along(x: jax.Array, axis: int, positions: _Range) -> jax.Array:
    start, length, stride = positions
    if axis < x.ndim - 1 or not positions.interleaves(x.shape[axis]):
        return lax.slice_in_dim(x, start, start + (length - 1) * stride + 1, stride, axis)
    column = start % stride
    rows = lax.slice_in_dim(x, start - column, start - column + length * stride, axis=axis)
    rows = rows.reshape(*x.shape[:-1], length, stride)
    return lax.index_in_dim(rows, column, axis + 1, keepdims=False)


def _ranges(op: Op, constants: Constants) -> list[_Range] | None:
    """What an operation reads along each axis, if it is a slice that is not plain yet."""
    if op.name == "slice":
        return _of_strided_slice(op)
    if op.name == "dynamic_slice":
        starts = [constants.entries(value).item() for value in op.inputs[1:]]
        return _windows(op, starts)
    if op.name == "gather":
        return _of_gather(op, constants)
    return None


def _of_strided_slice(op: Op) -> list[_Range] | None:
    shape = op.outputs[0].shape
    if op.params["strides"] is None or 0 in shape or not shape:
        return None
    ranges = list(map(_Range, op.params["start_indices"], shape, op.params["strides"]))
    return ranges if ranges[-1].interleaves(op.inputs[0].shape[-1]) else None


def _windows(op: Op, starts: Sequence[float]) -> list[_Range]:
    """What a dynamic slice reads, which moves a window back inside the array."""
    ranges = []
    for start, length, size in zip(
        starts, op.params["slice_sizes"], op.inputs[0].shape, strict=True
    ):
        if length == size:
            ranges.append(_Range(0, length))
        elif np.isnan(start) or not is_known(length, size):
            ranges.append(_Range(None, length))
        else:
            ranges.append(_Range(int(np.clip(start, 0, size - length)), length))
    return ranges


def _of_gather(op: Op, constants: Constants) -> list[_Range] | None:
    numbers = op.params["dimension_numbers"]
    operand, indices = op.inputs
    if indices.ndim > 2 or not is_known(*indices.shape) or 0 in indices.shape:
        return None
    rows = np.atleast_2d(constants.entries(indices))
    starts_by_axis = dict(zip(numbers.start_index_map, rows.T, strict=True))
    first_starts = [0.0] * operand.ndim
    for axis, starts in starts_by_axis.items():
        first_starts[axis] = starts[0]
    ranges = _windows(op, first_starts)
    is_inside = [each.start for each in ranges] == first_starts
    if numbers.operand_batching_dims or not (is_inside or op.params["mode"] in _CLAMPING):
        return None
    if indices.ndim == 1:
        return ranges

    # Several windows are a strided slice if they step evenly along one axis, which stays in place.
    moving = [axis for axis, starts in starts_by_axis.items() if (starts != starts[0]).any()]
    if not is_inside or len(moving) != 1 or moving[0] not in numbers.collapsed_slice_dims:
        return None
    axis = moving[0]
    starts = starts_by_axis[axis]
    stride, *other_strides = np.unique(np.diff(starts))
    is_even = not other_strides and stride > 0
    place = axis - sum(k < axis for k in numbers.collapsed_slice_dims)
    if not is_even or place in numbers.offset_dims:
        return None
    if not is_known(operand.shape[axis]) or starts[-1] >= operand.shape[axis]:
        return None
    ranges[axis] = _Range(int(starts[0]), len(starts), int(stride))
    return ranges
