"""Writing every way to slice an array with plain slices, which channels can be followed through.

If any axis of `x` is symbolic, as in `jax.export`, JAX traces `x[..., :64]` as a gather and
`x[0, 0]` as a dynamic slice. They have to lose the same channels as they do for every other shape.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxsparse.ir import compat
from jaxsparse.ir.constants import known_positions
from jaxsparse.ir.loading import load
from jaxsparse.ir.program import Op, Program
from jaxsparse.ir.signatures import is_known

_CLAMPING = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS


class _Range(NamedTuple):
    """The positions read along one axis. `start` is None if only the running program knows it."""

    start: Any
    length: Any
    stride: int = 1


def as_plain_slices(op: Op, program: Program) -> list[Op]:
    """Operations with the same effect as `op`: slices if it amounts to some, or else itself."""
    find_ranges = _RANGES.get(op.name)
    ranges = find_ranges and find_ranges(op, program)
    if not ranges:
        return [op]
    pairs = zip(ranges, op.inputs[0].shape, strict=True)
    if not any(start is not None and length != size for (start, length, _), size in pairs):
        return [op]

    def sliced(x: jax.Array, *indices: jax.Array) -> jax.Array:
        with compat.replaying(op.eqn):
            for axis, (start, length, stride) in enumerate(ranges):
                if start is None:
                    start = _running_start(op, indices, axis)
                    x = lax.dynamic_slice_in_dim(
                        x, start, length, axis, allow_negative_indices=False
                    )
                elif length != x.shape[axis]:
                    x = _slice_along(x, axis, _Range(start, length, stride))
            return x.reshape(op.outputs[0].shape)

    steps = load(jax.make_jaxpr(sliced)(*(value.aval for value in op.inputs)))
    outer = dict(zip(steps.inputs + steps.outputs, op.inputs + op.outputs, strict=True))
    return [
        dataclasses.replace(
            step,
            inputs=tuple(outer.get(value, value) for value in step.inputs),
            outputs=tuple(outer.get(value, value) for value in step.outputs),
            callers=op.callers,
        )
        for step in steps.ops
    ]


def _running_start(op: Op, indices: Sequence[jax.Array], axis: int) -> jax.Array:
    if op.name == "dynamic_slice":
        return indices[axis]
    place = op.params["dimension_numbers"].start_index_map.index(axis)
    return lax.index_in_dim(indices[0], place, keepdims=False)


def _slice_along(x: jax.Array, axis: int, positions: _Range) -> jax.Array:
    start, length, stride = positions
    if axis < x.ndim - 1 or not _interleaves(positions, x.shape[axis]):
        return lax.slice_in_dim(x, start, start + (length - 1) * stride + 1, stride, axis)
    first = start - start % stride
    rows = lax.slice_in_dim(x, first, first + length * stride, axis=axis)
    rows = rows.reshape(*x.shape[:-1], length, stride)
    return lax.index_in_dim(rows, start % stride, axis + 1, keepdims=False)


def _interleaves(positions: _Range, size: Any) -> bool:
    """Whether they are one column of whole rows, as the gates `h[..., ::2]` of an MLP are."""
    start, length, stride = positions
    return is_known(*positions, size) and 1 < stride <= (size - start + start % stride) // length


def _of_slice(op: Op, program: Program) -> list[_Range] | None:
    if op.params["strides"] is None or 0 in op.outputs[0].shape or not op.outputs[0].ndim:
        return None
    ranges = list(
        map(_Range, op.params["start_indices"], op.outputs[0].shape, op.params["strides"])
    )
    return ranges if _interleaves(ranges[-1], op.inputs[0].shape[-1]) else None


def _of_dynamic_slice(op: Op, program: Program) -> list[_Range] | None:
    starts = [known_positions(value, program).item() for value in op.inputs[1:]]
    return list(map(_window, starts, op.params["slice_sizes"], op.inputs[0].shape))


def _window(start: float, length: Any, size: Any) -> _Range:
    """What a dynamic slice reads, which moves a window back inside the array."""
    if length == size:
        return _Range(0, length)
    if np.isnan(start) or not is_known(length, size):
        return _Range(None, length)
    return _Range(int(np.clip(start, 0, size - length)), length)


def _of_gather(op: Op, program: Program) -> list[_Range] | None:
    numbers, (operand, indices) = op.params["dimension_numbers"], op.inputs
    if indices.ndim > 2 or not is_known(*indices.shape) or 0 in indices.shape:
        return None
    rows = np.atleast_2d(known_positions(indices, program))
    columns = dict(zip(numbers.start_index_map, rows.T, strict=True))
    starts = [columns[k][0] if k in columns else 0 for k in range(operand.ndim)]
    ranges = list(map(_window, starts, op.params["slice_sizes"], operand.shape))
    is_inside = [r.start for r in ranges] == starts
    if numbers.operand_batching_dims or not (is_inside or op.params["mode"] in _CLAMPING):
        return None
    if indices.ndim == 1:
        return ranges

    # Several windows are a strided slice if they step evenly along one axis, which stays in place.
    moving = [k for k, column in columns.items() if (column != column[0]).any()]
    if not is_inside or len(moving) != 1 or moving[0] not in numbers.collapsed_slice_dims:
        return None
    axis, positions = moving[0], columns[moving[0]]
    stride, *others = np.unique(np.diff(positions))
    place = axis - sum(k < axis for k in numbers.collapsed_slice_dims)
    is_even = not others and stride > 0 and is_known(operand.shape[axis])
    if not is_even or place in numbers.offset_dims or positions[-1] >= operand.shape[axis]:
        return None
    ranges[axis] = _Range(int(positions[0]), len(positions), int(stride))
    return ranges


_RANGES: dict[str, Callable[[Op, Program], list[_Range] | None]] = {
    "dynamic_slice": _of_dynamic_slice,
    "gather": _of_gather,
    "slice": _of_slice,
}
