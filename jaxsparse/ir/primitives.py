"""The signature of each JAX primitive. One that is not listed keeps all its axes as they are."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir.program import Op, Value
from jaxsparse.ir.signatures import (
    Axes,
    Axis,
    Index,
    Role,
    Signature,
    fixed,
    free,
    is_known,
    nested,
    plain,
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_KEEP_ZERO = _names("""
    abs asin asinh atan atanh cbrt ceil conj convert_element_type copy device_put erf erf_inv expm1
    floor imag log1p mesh_cast mul name neg optimization_barrier pvary real reduce_precision reshard
    round sharding_constraint sign sin sinh sqrt square stop_gradient tan tanh
""")
_ZERO_IF_ALL = _names("add add_any complex max min sub")
_OTHER_ELEMENTWISE = _names("""
    acos acosh and atan2 bessel_i0e bessel_i1e bitcast_convert_type clamp clz cos cosh digamma div
    eq eq_to erfc exp exp2 fma fmuladd ge gt igamma igammac integer_pow is_finite le le_to lgamma
    log log2 logistic lt lt_to ne nextafter not one_minus_square or polygamma population_count pow
    rem rsqrt select_n shift_left shift_right_arithmetic shift_right_logical xor zeta
""")


def signature_of(op: Op) -> Signature:
    """The signature of an operation that holds no other program."""
    rule = _RULES.get(op.name)
    is_empty = any(size == 0 for value in op.inputs + op.outputs for size in value.shape)
    return (rule and not is_empty and rule(op)) or unknown(op.inputs, op.outputs)


def unknown(operands: Sequence[Value], results: Sequence[Value]) -> Signature:
    """The signature that is right for every operation, as it allows nothing."""
    return Signature(_all_fixed(operands), _all_fixed(results), known=False)


def _all_fixed(values: Sequence[Value]) -> tuple[Axes, ...]:
    return tuple(fixed(value.shape) for value in values)


def _sharing(value: Value, axes: Sequence[Axis], but: Collection[int] = ()) -> Axes:
    """`axes` for a value of their rank, but fixed in the places named and where it is broadcast."""
    return tuple(
        axis if k not in but and axis.indices[0].size == size else plain(size, Role.FIXED)
        for k, (size, axis) in enumerate(zip(value.shape, axes, strict=False))
    )


def _replacing(axes: Axes, place: int, axis: Axis) -> Axes:
    return (*axes[:place], axis, *axes[place + 1 :])


def _without(axes: Axes, places: Collection[int]) -> Axes:
    return tuple(axis for k, axis in enumerate(axes) if k not in places)


def _elementwise(op: Op) -> Signature | None:
    # A barrier may pass several arrays, and a bit cast to another width changes the rank.
    if len(op.outputs) != 1 or op.outputs[0].ndim != max(value.ndim for value in op.inputs):
        return None
    axes = free(op.outputs[0].shape)
    signature = Signature(tuple(_sharing(value, axes) for value in op.inputs), (axes,))
    if op.name in _KEEP_ZERO or (op.name == "integer_pow" and op.params["y"] > 0):
        return dataclasses.replace(signature, zero_if="any")
    if op.name == "div":
        return dataclasses.replace(signature, zero_if="any", factors=[0])
    if op.name == "select_n":
        return dataclasses.replace(signature, zero_if="all", factors=range(1, len(op.inputs)))
    return dataclasses.replace(signature, zero_if="all") if op.name in _ZERO_IF_ALL else signature


def _broadcast(op: Op) -> Signature:
    axes = free(op.outputs[0].shape)
    operand = _sharing(op.inputs[0], [axes[k] for k in op.params["broadcast_dimensions"]])
    return Signature(
        (operand,), (axes,), "any", resize=lambda size: {"shape": tuple(map(size, axes))}
    )


def _iota(op: Op) -> Signature:
    axes = _sharing(op.outputs[0], free(op.outputs[0].shape), but=[op.params["dimension"]])
    return Signature((), (axes,), resize=lambda size: {"shape": tuple(map(size, axes))})


def _transpose(op: Op) -> Signature:
    axes = free(op.inputs[0].shape)
    return Signature((axes,), (tuple(axes[k] for k in op.params["permutation"]),), "any")


def _reshape(op: Op) -> Signature | None:
    if op.params["dimensions"] is not None:
        return None
    before, after = _common_factors(op.inputs[0].shape, op.outputs[0].shape)
    return Signature(
        (before,), (after,), "any", resize=lambda size: {"new_sizes": tuple(map(size, after))}
    )


def _common_factors(*shapes: Sequence[Any]) -> list[Axes]:
    """The axes of two shapes in terms of the factors that they share, peeled from either end."""
    left = [collections.deque([k, n] for k, n in enumerate(shape) if n != 1) for shape in shapes]
    slowest, fastest = ([[[] for _ in shape] for shape in shapes] for _ in range(2))  # type: ignore[var-annotated]
    for end, found in ((-1, fastest), (0, slowest)):
        while all(left):
            a, b = (side[end][1] for side in left)
            if a % b != 0 and b % a != 0:
                break
            index = Index(b if a % b == 0 else a)
            for side, factors in zip(left, found, strict=True):
                factors[side[end][0]].append(index)
                side[end][1] //= index.size
                if side[end][1] == 1:
                    del side[end]
    for side, factors in zip(left, slowest, strict=True):
        for k, size in side:
            factors[k].append(Index(size, Role.FIXED))
    return _fix_symbolic(
        [
            tuple(nested(*slow, *fast[::-1]) for slow, fast in zip(*side, strict=True))
            for side in zip(slowest, fastest, strict=True)
        ]
    )


def _fix_symbolic(arrays: list[Axes]) -> list[Axes]:
    """Fixes whatever is nested with a symbolic size, as its positions cannot be listed."""
    stuck: set[Index] = set()
    axes = [axis for array in arrays for axis in array if not axis.is_plain]
    for _ in axes:
        for axis in axes:
            if any(index in stuck or not is_known(index.size) for index in axis.indices):
                stuck.update(axis.indices)
    return [
        tuple(
            plain(axis.length(lambda index: index.size), Role.FIXED)
            if stuck.intersection(axis.indices)
            else axis
            for axis in array
        )
        for array in arrays
    ]


def _tile(op: Op) -> Signature:
    copies = [Index(count) for count in op.params["reps"]]
    changed = [k for k, copy in enumerate(copies) if copy.size != 1]
    if not is_known(*(op.outputs[0].shape[k] for k in changed)):
        return _along(op, changed)
    axes = free(op.inputs[0].shape)
    tiled = tuple(nested(copies[k], *a.indices) if k in changed else a for k, a in enumerate(axes))

    def resize(size: Callable) -> dict[str, Any]:
        return {"reps": tuple(size(copy) if k in changed else 1 for k, copy in enumerate(copies))}

    return Signature((axes,), (tiled,), "any", resize=resize)


def _along(op: Op, places: Collection[int]) -> Signature:
    """For an operation that works along some axes, and treats the rest as a batch."""
    axes = free(op.inputs[0].shape)
    return Signature(
        tuple(_sharing(value, axes, places) for value in op.inputs),
        tuple(_sharing(value, axes, places) for value in op.outputs),
    )


def _pieces(whole: Value, parts: Sequence[Value], place: int) -> tuple[Axes, tuple[Axes, ...]]:
    """The axes of a value, and those of the parts that lie end to end in it."""
    axes = free(whole.shape)
    if not is_known(whole.shape[place]):
        return _sharing(whole, axes, [place]), tuple(_sharing(p, axes, [place]) for p in parts)
    indices = tuple(Index(part.shape[place]) for part in parts)
    return (
        _replacing(axes, place, Axis(indices, joined=True)),
        tuple(_replacing(axes, place, Axis((index,))) for index in indices),
    )


def _concatenate(op: Op) -> Signature:
    whole, parts = _pieces(op.outputs[0], op.inputs, op.params["dimension"])
    return Signature(parts, (whole,), "holders")


def _split(op: Op) -> Signature:
    place = op.params["axis"]
    whole, parts = _pieces(op.inputs[0], op.outputs, place)
    return Signature(
        (whole,), parts, "any", resize=lambda size: {"sizes": tuple(size(p[place]) for p in parts)}
    )


def _stack(op: Op) -> Signature:
    axes = _sharing(op.outputs[0], free(op.outputs[0].shape), but=[op.params["axis"]])
    return Signature((_without(axes, [op.params["axis"]]),) * len(op.inputs), (axes,), "all")


def _with_margins(inner: Any, before: Any, after: Any, exact: bool) -> tuple[Axis, Axis]:
    """An axis, and a longer one that holds it. They are unrelated unless `exact`."""
    if exact and before == 0 and after == 0:
        return (plain(inner),) * 2
    if exact and is_known(inner, before, after) and min(before, after) >= 0:
        middle = Index(inner)
        return Axis((middle,)), Axis((Index(before), middle, Index(after)), joined=True)
    return plain(inner, Role.FIXED), plain(inner + before + after, Role.FIXED)


def _slice(op: Op) -> Signature:
    starts, limits = op.params["start_indices"], op.params["limit_indices"]
    strides = op.params["strides"] or (1,) * len(starts)
    pairs = [
        _with_margins(inner, start, outer - inner - start, stride == 1)
        for inner, outer, start, stride in zip(
            op.outputs[0].shape, op.inputs[0].shape, starts, strides, strict=True
        )
    ]

    def resize(size: Callable) -> dict[str, Any]:
        # Nothing reads the margins, so they are gone by the time that the operand arrives.
        bounds = [
            (start, limit) if inner.indices[0].role is Role.FIXED else (0, size(inner))
            for (inner, _), start, limit in zip(pairs, starts, limits, strict=True)
        ]
        return dict(zip(("start_indices", "limit_indices"), zip(*bounds, strict=True), strict=True))

    result, operand = (tuple(pair[side] for pair in pairs) for side in (0, 1))
    return Signature((operand,), (result,), "any", resize=resize)


def _pad(op: Op) -> Signature:
    config = op.params["padding_config"]
    pairs = [
        _with_margins(inner, before, outer - inner - before, interior == 0)
        for inner, outer, (before, _, interior) in zip(
            op.inputs[0].shape, op.outputs[0].shape, config, strict=True
        )
    ]
    operand, result = (tuple(pair[side] for pair in pairs) for side in (0, 1))

    def resize(size: Callable) -> dict[str, Any]:
        widths = (
            (size(axis.indices[0]), size(axis.indices[2]), 0) if axis.joined else old
            for axis, old in zip(result, config, strict=True)
        )
        return {"padding_config": tuple(widths)}

    return Signature((operand, ()), (result,), "all", resize=resize)


def _dynamic_slice(op: Op) -> Signature:
    # Along an axis that is taken whole, the start is clamped to 0 whatever the length.
    shapes = zip(op.inputs[0].shape, op.outputs[0].shape, strict=True)
    signature = _along(op, [k for k, (a, b) in enumerate(shapes) if a != b])
    return dataclasses.replace(
        signature,
        zero_if="any",
        factors=[0],
        resize=lambda size: {"slice_sizes": tuple(map(size, signature.results[0]))},
    )


def _dynamic_update_slice(op: Op) -> Signature:
    shapes = zip(op.inputs[0].shape, op.inputs[1].shape, strict=True)
    return _along(op, [k for k, (a, b) in enumerate(shapes) if a != b])


def _gather(op: Op) -> Signature:
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    shape = op.inputs[0].shape
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced = other_axes(len(shape), gone)
    operand, result = list(fixed(shape)), list(fixed(op.outputs[0].shape))
    whole = []
    for k, place in zip(sliced, numbers.offset_dims, strict=True):
        if sizes[k] == shape[k] and k not in numbers.start_index_map:
            operand[k] = result[place] = plain(shape[k])
            whole.append(k)

    def resize(size: Callable) -> dict[str, Any]:
        new = (size(operand[k]) if k in whole else old for k, old in enumerate(sizes))
        return {"slice_sizes": tuple(new)}

    fill = op.params["fill_value"]  # For positions out of range; NaN unless it was chosen.
    keeps_zero = fill is None or fill == 0 or fill != fill
    operands = tuple(operand), fixed(op.inputs[1].shape)
    return Signature(operands, (tuple(result),), "any" if keeps_zero else "never", [0], resize)


def _dropping(role: Role, param: str, keeps_zero: bool = True) -> Callable[[Op], Signature | None]:
    """The rule for an operation whose results lack the axes that its parameter lists."""

    def rule(op: Op) -> Signature | None:
        if len(op.inputs) > 1:
            return None
        listed = op.params[param]
        listed = listed if isinstance(listed, tuple | list) else [listed]
        # A collective lists axes of the mesh too, by name.
        places = [int(axis) for axis in listed if isinstance(axis, int | np.integer)]
        shape = op.inputs[0].shape
        axes = tuple(plain(n, role if k in places else Role.FREE) for k, n in enumerate(shape))
        results = (_without(axes, places),) * len(op.outputs)
        return Signature((axes,), results, "any" if keeps_zero else "never")

    return rule


def _pool(op: Op) -> Signature:
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    settings = list(zip(*(op.params[name] for name in names), strict=True))
    signature = _along(op, [k for k, s in enumerate(settings) if s != (1, 1, (0, 0), 1, 1)])
    # A window that holds nothing but padding has a maximum of -inf.
    meets_data = all(is_known(w, *p) and max(p) < w and b == d == 1 for w, _, p, b, d in settings)
    return dataclasses.replace(signature, zero_if="any") if meets_data else signature


def _dot(op: Op) -> Signature:
    summed, batch = op.params["dimension_numbers"]
    lhs, rhs = (list(free(value.shape)) for value in op.inputs)
    for role, pairs in ((Role.SUMMED, summed), (Role.FREE, batch)):
        for left, right in zip(*pairs, strict=True):
            lhs[left] = rhs[right] = plain(op.inputs[0].shape[left], role)
    result = (
        *(lhs[k] for k in batch[0]),
        *_without(tuple(lhs), (*summed[0], *batch[0])),
        *_without(tuple(rhs), (*summed[1], *batch[1])),
    )
    return Signature((tuple(lhs), tuple(rhs)), (result,), "any")


def _convolution(op: Op) -> Signature | None:
    groups, kernel = op.params["feature_group_count"], op.inputs[1].shape
    lhs_spec, rhs_spec, out_spec = op.params["dimension_numbers"]
    if op.params["batch_group_count"] != 1 or not is_known(groups, *kernel):
        return None
    group = [Index(groups)] if groups > 1 else []
    read, written = Index(kernel[rhs_spec[1]], Role.SUMMED), Index(kernel[rhs_spec[0]] // groups)
    lhs, rhs, result = (list(fixed(value.shape)) for value in op.inputs + op.outputs)
    lhs[lhs_spec[0]] = result[out_spec[0]] = plain(op.inputs[0].shape[lhs_spec[0]])
    lhs[lhs_spec[1]], rhs[rhs_spec[1]] = nested(*group, read), nested(read)
    rhs[rhs_spec[0]] = result[out_spec[1]] = nested(*group, written)
    return Signature(
        (tuple(lhs), tuple(rhs)),
        (tuple(result),),
        "any",
        resize=lambda size: {"feature_group_count": size(group[0]) if group else 1},
    )


_RULES: dict[str, Callable[[Op], Signature | None]] = {
    **dict.fromkeys(_KEEP_ZERO | _ZERO_IF_ALL | _OTHER_ELEMENTWISE, _elementwise),
    **dict.fromkeys(
        _names("cumlogsumexp cummax cummin cumprod cumsum"),
        lambda op: _along(op, [op.params["axis"]]),
    ),
    **dict.fromkeys(_names("reduce_window_max reduce_window_min reduce_window_sum"), _pool),
    **dict.fromkeys(
        _names("reduce_and reduce_max reduce_min reduce_or reduce_prod"),
        _dropping(Role.POOLED, "axes"),
    ),
    **dict.fromkeys(_names("argmax argmin"), _dropping(Role.FIXED, "axes", keeps_zero=False)),
    **dict.fromkeys(_names("pmax pmin"), _dropping(Role.POOLED, "axes")),
    **dict.fromkeys(_names("psum psum_invariant reduce_sum"), _dropping(Role.SUMMED, "axes")),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda op: dataclasses.replace(_along(op, op.params["dimensions"]), zero_if="any"),
    "slice": _slice,
    "sort": lambda op: _along(op, [op.params["dimension"]]),
    "split": _split,
    "squeeze": _dropping(Role.FIXED, "dimensions"),
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _dropping(Role.FIXED, "axis"),
}
