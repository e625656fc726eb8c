"""Where a parameter's axes go as it is transposed, reshaped, sliced and scaled."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxsparse.ir.program import Op


class Factor(NamedTuple):
    """A factor of an axis's length, and the parameter's axes that it runs along."""

    axes: tuple[int, ...]
    size: int
    repeats: bool = False
    """Whether it comes from broadcasting, so that every position along it holds the same."""


Origin = tuple[tuple[Factor, ...], ...]
"""For each axis of a value, the factors that it is made of, the slowest first."""

UNARY = frozenset(
    """
    abs acos acosh asin asinh atan atanh cbrt ceil conj convert_element_type copy cos cosh erf
    erf_inv erfc exp exp2 expm1 floor imag integer_pow log log1p log2 logistic neg real
    reduce_precision round rsqrt sign sin sinh sqrt square tan tanh name stop_gradient
    layout_constraint mesh_cast pbroadcast pvary reshard sharding_constraint xla_metadata_value
    """.split()  # noqa: SIM905
)
ADDITIVE = frozenset({"add", "add_any", "sub"})
ELEMENTWISE = (
    UNARY | ADDITIVE | {"atan2", "clamp", "complex", "div", "max", "min", "mul", "pow", "select_n"}
)
PAIRWISE = frozenset({"device_put", "optimization_barrier"})
"""These pass each operand on, unchanged, as the result in the same place."""

JOINING = frozenset({"concatenate", "stack"})
# These keep the rank and the meaning of each axis of their first operand.
_RESIZING = frozenset({"dynamic_slice", "pad", "rev", "slice", "split"})


def start(shape: Sequence[int]) -> Origin:
    """The origin of the parameter itself."""
    return tuple((Factor((axis,), size),) for axis, size in enumerate(shape))


def source_axes(factors: Sequence[Factor]) -> tuple[int, ...]:
    """The parameter's axes among these factors, in order, each once."""
    return tuple(dict.fromkeys(axis for factor in factors for axis in factor.axes))


def move(op: Op, operand: int, origin: Origin, shape: Sequence[int]) -> Origin | None:
    """The origin of a result with this shape, or None if the operation mixes entries up."""
    if op.name in ELEMENTWISE or op.name in PAIRWISE:
        return _broadcast(origin, range(len(origin)), shape)
    if op.name == "concatenate" or (op.name in _RESIZING and operand == 0):
        return resize(origin, shape)
    if op.name in _RULES and (operand == 0 or op.name == "stack"):
        return _RULES[op.name](op, origin, shape)
    return None


def _size(factors: Sequence[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def _blend(factors: Sequence[Factor], size: int) -> Factor:
    """One factor in the place of several that can no longer be told apart."""
    return Factor(source_axes(factors), size, bool(factors) and all(f.repeats for f in factors))


def resize(origin: Origin, shape: Sequence[int]) -> Origin:
    """The origin once the axes have been cut or extended to these lengths."""
    return tuple(
        factors if _size(factors) == size else (_blend(factors, size),)
        for factors, size in zip(origin, shape, strict=True)
    )


def _broadcast(origin: Origin, places: Sequence[int], shape: Sequence[int]) -> Origin:
    result: list[tuple[Factor, ...]] = [(Factor((), n, True),) if n != 1 else () for n in shape]
    for factors, place in zip(origin, places, strict=True):
        if _size(factors) == shape[place]:
            result[place] = factors
    return tuple(result)


def _without(origin: Origin, dropped: Sequence[int]) -> Origin:
    return tuple(factors for axis, factors in enumerate(origin) if axis not in dropped)


def _insert(origin: Origin, axis: int, shape: Sequence[int]) -> Origin:
    return (*origin[:axis], (Factor((), shape[axis]),), *origin[axis:])


def _reshape(op: Op, origin: Origin, shape: Sequence[int]) -> Origin | None:
    if 0 in shape:
        return None
    order = op.params["dimensions"] or range(len(origin))
    pending = [factor for axis in order for factor in origin[axis]][::-1]
    result: list[tuple[Factor, ...]] = []
    for size in shape:
        if size == 1:
            result.append((pending.pop(),) if pending and pending[-1].size == 1 else ())
        else:
            result.append(_take(pending, size))
    return tuple(result)


def _take(pending: list[Factor], size: int) -> tuple[Factor, ...]:
    """Pops factors that multiply to `size`, dividing or blending those that do not fit."""
    taken = []
    while size > 1:
        factor = pending.pop()
        while size % factor.size and factor.size % size:
            following = pending.pop()
            factor = _blend([factor, following], factor.size * following.size)
        if factor.size > size:
            pending.append(factor._replace(size=factor.size // size))
            factor = factor._replace(size=size)
        if factor.size > 1:
            taken.append(factor)
        size //= factor.size
    return tuple(taken)


def _gather(op: Op, origin: Origin, shape: Sequence[int]) -> Origin:
    numbers = op.params["dimension_numbers"]
    kept = _without(origin, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    by_place = dict(zip(numbers.offset_dims, kept, strict=True))
    return resize(tuple(by_place.get(axis, ()) for axis in range(len(shape))), shape)


def _all_gather(op: Op, origin: Origin, shape: Sequence[int]) -> Origin:
    if op.params["tiled"]:
        return resize(origin, shape)
    return _insert(origin, op.params["all_gather_dimension"], shape)


def _tile(op: Op, origin: Origin, shape: Sequence[int]) -> Origin:
    return tuple(
        (Factor((), count, True), *factors) if count != 1 else factors
        for factors, count in zip(origin, op.params["reps"], strict=True)
    )


_RULES: dict[str, Callable[[Op, Origin, Sequence[int]], Origin | None]] = {
    "all_gather": _all_gather,
    "broadcast_in_dim": lambda op, o, shape: _broadcast(
        o, op.params["broadcast_dimensions"], shape
    ),
    "gather": _gather,
    "reshape": _reshape,
    "squeeze": lambda op, o, _: _without(o, op.params["dimensions"]),
    "stack": lambda op, o, shape: _insert(o, op.params["axis"], shape),
    "tile": _tile,
    "transpose": lambda op, o, _: tuple(o[axis] for axis in op.params["permutation"]),
    "unstack": lambda op, o, _: _without(o, [op.params["axis"]]),
}
