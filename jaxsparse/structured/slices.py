"""Writing every way to slice an array with plain slices, which channels can be followed through.

If any axis of `x` is symbolic, as in `jax.export`, JAX traces `x[..., :64]` as a gather and
`x[0, 0]` as a dynamic slice. They have to lose the same channels as they do for every other shape.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxsparse.core.layout import other_axes
from jaxsparse.ir import compat
from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.load import load_function
from jaxsparse.ir.program import Call, Op, Program, Value, While
from jaxsparse.ir.rewrite import rewrite, substitute
from jaxsparse.ir.signature import is_known

_CLAMPING = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS


_Producers = Mapping[Value, Op]


def channel_flow(program: Program) -> Dataflow:
    """The steps of a program as the analyses of channels read them, with every slice plain."""
    producers = {value: op for op in program.walk() for value in op.outputs}
    return Dataflow(rewrite(program, lambda op: _as_plain_slices(op, producers)), _can_resize)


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


def _as_plain_slices(op: Op, producers: _Producers) -> list[Op] | None:
    """Slices with the same effect as `op`, if it amounts to some."""
    if op.name == "concatenate" and 0 not in op.outputs[0].shape:
        filled = tuple(value for value in op.inputs if 0 not in value.shape)
        return None if filled == op.inputs else [dataclasses.replace(op, inputs=filled)]
    find_ranges = _RANGES.get(op.name)
    ranges = find_ranges and find_ranges(op, producers)
    if not ranges:
        return None
    pairs = zip(ranges, op.inputs[0].shape, strict=True)
    if not any(start is not None and length != size for (start, length, _), size in pairs):
        return None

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


def _of_slice(op: Op, producers: _Producers) -> list[_Range] | None:
    if op.params["strides"] is None or 0 in op.outputs[0].shape or not op.outputs[0].ndim:
        return None
    ranges = list(
        map(_Range, op.params["start_indices"], op.outputs[0].shape, op.params["strides"])
    )
    return ranges if _interleaves(ranges[-1], op.inputs[0].shape[-1]) else None


def _of_dynamic_slice(op: Op, producers: _Producers) -> list[_Range] | None:
    starts = [_known_positions(value, producers).item() for value in op.inputs[1:]]
    return list(map(_window, starts, op.params["slice_sizes"], op.inputs[0].shape))


def _window(start: float, length: Any, size: Any) -> _Range:
    """What a dynamic slice reads, which moves a window back inside the array."""
    if length == size:
        return _Range(0, length)
    if np.isnan(start) or not is_known(length, size):
        return _Range(None, length)
    return _Range(int(np.clip(start, 0, size - length)), length)


def _of_gather(op: Op, producers: _Producers) -> list[_Range] | None:
    numbers, (operand, indices) = op.params["dimension_numbers"], op.inputs
    if indices.ndim > 2 or not is_known(*indices.shape) or 0 in indices.shape:
        return None
    rows = np.atleast_2d(_known_positions(indices, producers))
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


_RANGES: dict[str, Callable[[Op, _Producers], list[_Range] | None]] = {
    "dynamic_slice": _of_dynamic_slice,
    "gather": _of_gather,
    "slice": _of_slice,
}


def _known_positions(value: Value, producers: _Producers) -> np.ndarray:
    """The entries of an index array that follow from constants, with NaN for the others."""
    op, array = producers.get(value), value.known_array
    if op is not None and op.name in _ARITHMETIC and all(map(_is_index, (*op.inputs, value))):
        array = _ARITHMETIC[op.name](op, *(_known_positions(v, producers) for v in op.inputs))
    return np.broadcast_to(np.nan if array is None else array.astype(float), value.shape)


def _is_index(value: Value) -> bool:
    # Narrower integers might wrap round.
    return value.dtype in (np.bool_, np.int32, np.int64) and is_known(*value.shape)


def _laid_along(array: np.ndarray, axes: tuple[int, ...], op: Op) -> np.ndarray:
    return np.expand_dims(array, other_axes(op.outputs[0].ndim, axes))


def _iota(op: Op) -> np.ndarray:
    axis = op.params["dimension"]
    return _laid_along(np.arange(op.outputs[0].shape[axis]), (axis,), op)


def _convert(op: Op, x: np.ndarray) -> np.ndarray:
    return np.sign(x) ** 2 if op.outputs[0].dtype == np.bool_ else x


# All that JAX uses to work out the positions of `x[-1, 1::2]`.
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": lambda op, x, y: x + y,
    "broadcast_in_dim": lambda op, x: _laid_along(x, op.params["broadcast_dimensions"], op),
    "concatenate": lambda op, *parts: np.concatenate(parts, op.params["dimension"]),
    "convert_element_type": _convert,
    "iota": _iota,
    "lt": lambda op, x, y: np.heaviside(y - x, 0),
    "mul": lambda op, x, y: x * y,
    "select_n": lambda op, k, *cases: np.select([k == i for i in range(len(cases))], cases, np.nan),
}
