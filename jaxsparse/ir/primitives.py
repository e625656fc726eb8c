"""The table of primitives: what each does with values, axes and positions, and its FLOPs.

Nothing is assumed of a primitive that is not in `PRIMITIVES`, at the end of this file.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import Axes, extent, other_axes
from jaxsparse.ir.program import Op, Value
from jaxsparse.ir.signature import (
    Axis,
    Index,
    IndexKind,
    Link,
    Signature,
    Subscripts,
    fixed,
    free,
    indices_of,
    is_known,
    nested,
    plain,
)

Kind = Literal["copy", "move", "elementwise", "reduction", "product", "other"]
"""A copy leaves each entry in its place, and a move cuts, joins, repeats or rearranges them."""

SignatureRule = Callable[[Op], Signature | None]

SUMS = frozenset({"add", "add_any", "sub"})


class Primitive(NamedTuple):
    """One entry of the table.

    Attributes:
        kind: What it does with the values of its operands.
        signature: How axes and positions pass through it; None for a form that is not understood.
        matrix_axes: For a product, an operand's axes by what they do if it is the weight.
        flops: Two for each multiply-add.
    """

    kind: Kind
    signature: SignatureRule
    matrix_axes: Callable[[Op, int], Axes] | None = None
    flops: Callable[[Op], int] = lambda op: 0


def kind_of(op: Op) -> Kind:
    """What an operation does with the values of its operands."""
    return PRIMITIVES.get(op.name, _UNKNOWN).kind


def preserves_values(op: Op) -> bool:
    """Whether it only copies or moves entries. A cast to 16 bits counts, quantising not."""
    if op.name == "convert_element_type" and op.inputs[0].is_inexact:
        return (
            jnp.issubdtype(op.outputs[0].dtype, jnp.floating) and op.outputs[0].dtype.itemsize > 1
        )
    if op.name == "reduce_precision":
        return op.params["mantissa_bits"] >= jnp.finfo(jnp.bfloat16).nmant
    return kind_of(op) in ("copy", "move")


def signature_of(op: Op) -> Signature:
    """How axes and positions pass through an operation. If that is not known, all are fixed."""
    is_empty = any(size == 0 for value in op.inputs + op.outputs for size in value.shape)
    rule = (
        _UNKNOWN
        if is_empty and op.name not in ("concatenate", "split")
        else PRIMITIVES.get(op.name, _UNKNOWN)
    )
    return rule.signature(op) or Signature(
        _all_fixed(op.inputs), _all_fixed(op.outputs), known=False
    )


def matrix_axes(op: Op, operand: int) -> Axes:
    """The axes of a product's operand, taking it as the weight. Summed ones pair up in order."""
    rule = PRIMITIVES[op.name].matrix_axes
    assert rule is not None
    return rule(op, operand)


def flops_of(op: Op) -> int:
    """Two for each multiply-add of a product or a convolution, not counting any bodies."""
    return PRIMITIVES.get(op.name, _UNKNOWN).flops(op)


def _all_fixed(values: Sequence[Value]) -> tuple[Subscripts, ...]:
    return tuple(fixed(value.shape) for value in values)


def _sharing(value: Value, axes: Sequence[Axis], but: Collection[int] = ()) -> Subscripts:
    """`axes` for a value of their rank, but fixed in the places named and where it is broadcast."""
    return tuple(
        axis if k not in but and axis.indices[0].size == size else plain(size, IndexKind.FIXED)
        for k, (size, axis) in enumerate(zip(value.shape, axes, strict=False))
    )


def _replacing(axes: Subscripts, place: int, axis: Axis) -> Subscripts:
    return (*axes[:place], axis, *axes[place + 1 :])


def _without(axes: Subscripts, places: Collection[int]) -> Subscripts:
    return tuple(axis for k, axis in enumerate(axes) if k not in places)


def _copy(op: Op) -> Signature:
    """Each result is the operand in its position. A barrier, for one, passes several."""
    axes = tuple(free(value.shape) for value in op.inputs)
    return Signature(axes, axes, "any" if len(axes) == 1 else "holders")


def _elementwise(zero_if: Any, factors: slice = slice(None)) -> SignatureRule:
    def rule(op: Op) -> Signature | None:
        if op.outputs[0].ndim != max(value.ndim for value in op.inputs):
            return None  # A bit cast to another width changes the rank.
        axes = free(op.outputs[0].shape)
        operands = tuple(_sharing(value, axes) for value in op.inputs)
        return Signature(operands, (axes,), zero_if, range(len(operands))[factors])

    return rule


def _power(op: Op) -> Signature | None:
    return _elementwise("any" if op.params["y"] > 0 else "never")(op)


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


def _reshape(op: Op) -> Signature:
    shape = op.inputs[0].shape
    order = op.params["dimensions"] or range(len(shape))
    before, after = _common_factors([shape[k] for k in order], op.outputs[0].shape)
    return Signature(
        (tuple(before[k] for k in np.argsort(order)),),
        (after,),
        "any",
        resize=lambda size: {"new_sizes": tuple(map(size, after))},
        links=lambda *_: _reshape_links(before, after),
    )


def _reshape_links(before: Subscripts, after: Subscripts) -> list[Link]:
    """Links what shares no factor as one run, and axes of length 1 that stay where they are."""
    source, target = (
        [i for i in indices_of(axes) if i.kind is IndexKind.FIXED] for axes in (before, after)
    )
    run = (tuple(index for index in side if index.size != 1) for side in (source, target))
    links = [Link(*run, slice(None))]  # type: ignore[call-arg,arg-type]
    units = collections.defaultdict(list)
    for side, axes in enumerate((before, after)):
        stride = 1
        for index in indices_of(axes):
            stride *= index.size
            if index.size == 1:
                units[stride, side].append((index,))
    for stride, side in list(units):
        pairs = zip(units[stride, 0], units[stride, 1], strict=False) if side else ()
        links += [Link(a, b, slice(None)) for a, b in pairs]
    return links


def _common_factors(*shapes: Sequence[Any]) -> list[Subscripts]:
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
            factors[k].append(Index(size, IndexKind.FIXED))
    return _fix_symbolic(
        [
            tuple(nested(*slow, *fast[::-1]) for slow, fast in zip(*side, strict=True))
            for side in zip(slowest, fastest, strict=True)
        ]
    )


def _fix_symbolic(arrays: list[Subscripts]) -> list[Subscripts]:
    """Fixes whatever is nested with a symbolic size, as its positions cannot be listed."""
    stuck: set[Index] = set()
    axes = [axis for array in arrays for axis in array if not axis.is_plain]
    for _ in axes:
        for axis in axes:
            if any(index in stuck or not is_known(index.size) for index in axis.indices):
                stuck.update(axis.indices)
    return [
        tuple(
            plain(axis.length(lambda index: index.size), IndexKind.FIXED)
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


def _along(op: Op, places: Collection[int], take: Callable = lambda k, operand: None) -> Signature:
    """For an operation that works along some axes, and treats the rest as a batch.

    `take(axis, operand)` says where along those axes the entries come from, as for a `Link`.
    """
    axes = free(op.inputs[0].shape)
    operands, results = (
        tuple(_sharing(value, axes, places) for value in side) for side in (op.inputs, op.outputs)
    )

    def links(operand: int, result: int) -> list[Link]:
        source, target = operands[operand], results[result]
        return [
            Link(source[k].indices, target[k].indices, take(k, operand)) for k in places if source
        ]

    return Signature(operands, results, links=links)


def _reverse(op: Op) -> Signature:
    signature = _along(op, op.params["dimensions"], lambda *_: slice(None, None, -1))
    return dataclasses.replace(signature, zero_if="any")


def _cumulative(op: Op) -> Signature:
    return _along(op, [op.params["axis"]], lambda *_: slice(None))


def _resampled(old: int, new: int) -> np.ndarray:
    """After a stride or a window, a position stands for the nearest one in proportion."""
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _joined(
    whole: Value, parts: Sequence[Value], place: int
) -> tuple[Subscripts, tuple[Subscripts, ...]]:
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
    whole, parts = _joined(op.outputs[0], op.inputs, op.params["dimension"])
    return Signature(parts, (whole,), "holders")


def _split(op: Op) -> Signature:
    place = op.params["axis"]
    whole, parts = _joined(op.inputs[0], op.outputs, place)
    return Signature(
        (whole,), parts, "any", resize=lambda size: {"sizes": tuple(size(p[place]) for p in parts)}
    )


def _stack(op: Op) -> Signature:
    place, count = op.params["axis"], len(op.inputs)
    axes = _sharing(op.outputs[0], free(op.outputs[0].shape), but=[place])

    def links(operand: int, _: int) -> list[Link]:
        return [Link((), axes[place].indices, np.where(np.arange(count) == operand, 0, -1))]

    return Signature((_without(axes, [place]),) * count, (axes,), "all", links=links)


def _unstack(op: Op) -> Signature:
    place = op.params["axis"]
    axes = _sharing(op.inputs[0], free(op.inputs[0].shape), but=[place])
    return Signature(
        (axes,),
        (_without(axes, [place]),) * len(op.outputs),
        "any",
        links=lambda _, result: [Link(axes[place].indices, (), slice(result, result + 1))],
    )


def _all_gather(op: Op) -> Signature:
    place = op.params["all_gather_dimension"]
    if op.params["tiled"]:
        return _along(op, [place])
    axes = _sharing(op.outputs[0], free(op.outputs[0].shape), but=[place])
    return Signature((_without(axes, [place]),), (axes,))


def _with_margins(inner: Any, before: Any, after: Any, exact: bool) -> tuple[Axis, Axis]:
    """An axis, and a longer one that holds it. They are unrelated unless `exact`."""
    if exact and before == 0 and after == 0:
        return (plain(inner),) * 2
    if exact and is_known(inner, before, after) and min(before, after) >= 0:
        middle = Index(inner)
        return Axis((middle,)), Axis((Index(before), middle, Index(after)), joined=True)
    return plain(inner, IndexKind.FIXED), plain(inner + before + after, IndexKind.FIXED)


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
            (start, limit) if inner.indices[0].kind is IndexKind.FIXED else (0, size(inner))
            for (inner, _), start, limit in zip(pairs, starts, limits, strict=True)
        ]
        return dict(zip(("start_indices", "limit_indices"), zip(*bounds, strict=True), strict=True))

    result, operand = (tuple(pair[side] for pair in pairs) for side in (0, 1))
    links = _links(operand, result, lambda k: slice(starts[k], limits[k], strides[k]))
    return Signature((operand,), (result,), "any", resize=resize, links=links)


def _links(source: Subscripts, target: Subscripts, take: Callable[[int], Any]) -> Callable:
    """Links the fixed axes of the first operand to those in the same places of the result."""
    places = [k for k, axis in enumerate(source) if axis.indices[0].kind is IndexKind.FIXED]
    return lambda operand, _: [
        Link(source[k].indices, target[k].indices, take(k)) for k in places if not operand
    ]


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

    def take(k: int) -> np.ndarray:
        position, gap = np.divmod(
            np.arange(op.outputs[0].shape[k]) - config[k][0], config[k][2] + 1
        )
        return np.where((gap == 0) & (position < op.inputs[0].shape[k]), position, -1)

    links = _links(operand, result, take)
    return Signature((operand, ()), (result,), "all", resize=resize, links=links)


def _dynamic_slice(op: Op) -> Signature:
    # Along an axis that is taken whole, the start is clamped to 0 whatever the length.
    whole, part = op.inputs[0].shape, op.outputs[0].shape

    def take(k: int, _: int) -> slice | None:
        start = op.inputs[1 + k].known_array
        first = None if start is None else min(max(int(start), 0), whole[k] - part[k])
        return None if first is None else slice(first, first + part[k])

    signature = _along(op, [k for k, size in enumerate(whole) if size != part[k]], take)
    return dataclasses.replace(
        signature,
        zero_if="any",
        factors=[0],
        resize=lambda size: {"slice_sizes": tuple(map(size, signature.results[0]))},
    )


def _dynamic_update_slice(op: Op) -> Signature:
    shapes = zip(op.inputs[0].shape, op.inputs[1].shape, strict=True)
    places = [k for k, (a, b) in enumerate(shapes) if a != b]
    return _along(op, places, lambda _, operand: None if operand else slice(None))


def _scatter(op: Op) -> Signature:
    """Axes that each update covers whole pass through."""
    numbers, shape = op.params["dimension_numbers"], op.inputs[0].shape
    operand, indices, updates = (list(fixed(value.shape)) for value in op.inputs)
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    for k, place in zip(other_axes(len(shape), gone), numbers.update_window_dims, strict=True):
        if op.inputs[2].shape[place] == shape[k] and k not in numbers.scatter_dims_to_operand_dims:
            operand[k] = updates[place] = plain(shape[k])
    return Signature((tuple(operand), tuple(indices), tuple(updates)), (tuple(operand),))


def _gather(op: Op) -> Signature:
    """Axes that are taken whole pass through, as do those of the experts that tokens choose."""
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    shape = op.inputs[0].shape
    operand, indices, result = (list(fixed(value.shape)) for value in op.inputs + op.outputs)
    for k, place in enumerate(other_axes(len(result), numbers.offset_dims)):
        result[place] = indices[k]
    for k, own in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        operand[k] = indices[own]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    whole, windows = [], []
    for k, place in zip(other_axes(len(shape), gone), numbers.offset_dims, strict=True):
        if sizes[k] == shape[k] and k not in numbers.start_index_map:
            operand[k] = result[place] = plain(shape[k])
            whole.append(k)
        else:
            take = slice(None) if sizes[k] == shape[k] else None
            windows.append(Link(operand[k].indices, result[place].indices, take))

    def resize(size: Callable) -> dict[str, Any]:
        new = (size(operand[k]) if k in whole else old for k, old in enumerate(sizes))
        return {"slice_sizes": tuple(new)}

    fill = op.params["fill_value"]  # For positions out of range; NaN unless it was chosen.
    keeps_zero = fill is None or fill == 0 or fill != fill
    return Signature(
        (tuple(operand), tuple(indices)),
        (tuple(result),),
        "any" if keeps_zero else "never",
        [0],
        resize,
        lambda position, _: () if position else windows,
    )


def _dropping(kind: IndexKind, param: str, keeps_zero: bool = True) -> SignatureRule:
    """The rule for an operation whose results lack the axes that its parameter lists."""

    def rule(op: Op) -> Signature | None:
        if len(op.inputs) > 1:
            return None
        # A collective lists axes of the mesh too, by name.
        places = [int(axis) for axis in op.params[param] if isinstance(axis, int | np.integer)]
        shape = op.inputs[0].shape
        axes = tuple(plain(n, kind if k in places else IndexKind.FREE) for k, n in enumerate(shape))
        return Signature((axes,), (_without(axes, places),), "any" if keeps_zero else "never")

    return rule


def _pool(op: Op) -> Signature:
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    settings = list(zip(*(op.params[name] for name in names), strict=True))
    places = [k for k, setting in enumerate(settings) if setting != (1, 1, (0, 0), 1, 1)]
    old, new = op.inputs[0].shape, op.outputs[0].shape
    signature = _along(op, places, lambda k, _: _resampled(old[k], new[k]))
    # A window that holds nothing but padding has a maximum of -inf.
    meets_data = all(is_known(w, *p) and max(p) < w and b == d == 1 for w, _, p, b, d in settings)
    return dataclasses.replace(signature, zero_if="any") if meets_data else signature


def _dot_axes(op: Op, operand: int) -> Axes:
    ragged = op.params.get("ragged_dot_dimension_numbers")
    summed, batch = ragged.dot_dimension_numbers if ragged else op.params["dimension_numbers"]
    groups = ragged.rhs_group_dimensions if ragged and operand else ()
    stack, inputs = (*batch[operand], *groups), tuple(summed[operand])
    return Axes(stack, (), inputs, other_axes(op.inputs[operand].ndim, stack + inputs))


def _dot(op: Op) -> Signature:
    left, right = (_dot_axes(op, operand) for operand in (0, 1))
    lhs, rhs = (list(free(value.shape)) for value in op.inputs[:2])
    for a, b in zip(left.inputs, right.inputs, strict=True):
        lhs[a] = rhs[b] = plain(op.inputs[0].shape[a], IndexKind.SUMMED)
    for a, b in zip(left.stack, right.stack, strict=False):
        rhs[b] = lhs[a]
    result = (*(lhs[k] for k in left.stack + left.outputs), *(rhs[k] for k in right.outputs))
    return Signature((tuple(lhs), tuple(rhs)), (result,), "any")


def _ragged_dot(op: Op) -> Signature | None:
    """Runs of tokens, each multiplied by its own expert. Neither can change places."""
    numbers, left = op.params["ragged_dot_dimension_numbers"], _dot_axes(op, 0)
    if numbers.lhs_ragged_dimensions[0] not in left.outputs:  # As in a backward pass.
        return None
    signature = _dot(op)
    (lhs, rhs), (result,) = signature.operands, signature.results
    placed = (
        *(lhs[k] for k in left.stack + left.outputs),
        *(rhs[k] for k in _dot_axes(op, 1).stack),
    )
    new = {axis: plain(axis.indices[0].size, IndexKind.FIXED) for axis in placed}
    lhs, rhs, result = (tuple(new.get(axis, axis) for axis in axes) for axes in (lhs, rhs, result))
    return Signature((lhs, rhs, fixed(op.inputs[2].shape)), (result,), "any", [0, 1])


def _dot_flops(op: Op) -> int:
    return 2 * math.prod(op.inputs[0].shape) * extent(op.inputs[1].shape, _dot_axes(op, 1).outputs)


def _convolution_axes(op: Op, operand: int) -> Axes:
    outputs, inputs, *window = op.params["dimension_numbers"][operand]
    return Axes((), tuple(window), (inputs,), (outputs,))


def _convolution_flops(op: Op) -> int:
    """A transposed convolution does not multiply the zeros that it puts between its inputs."""
    _, window, inputs, _ = _convolution_axes(op, 1)
    products = math.prod(op.outputs[0].shape) * extent(op.inputs[1].shape, window + inputs)
    return 2 * products // math.prod(op.params["lhs_dilation"])


def _convolution(op: Op) -> Signature | None:
    groups, kernel = op.params["feature_group_count"], op.inputs[1].shape
    lhs_spec, rhs_spec, out_spec = op.params["dimension_numbers"]
    if op.params["batch_group_count"] != 1 or not is_known(groups, *kernel):
        return None
    group = [Index(groups)] if groups > 1 else []
    read, written = (
        Index(kernel[rhs_spec[1]], IndexKind.SUMMED),
        Index(kernel[rhs_spec[0]] // groups),
    )
    lhs, rhs, result = (list(fixed(value.shape)) for value in op.inputs + op.outputs)
    lhs[lhs_spec[0]] = result[out_spec[0]] = plain(op.inputs[0].shape[lhs_spec[0]])
    lhs[lhs_spec[1]], rhs[rhs_spec[1]] = nested(*group, read), nested(read)
    rhs[rhs_spec[0]] = result[out_spec[1]] = nested(*group, written)

    def links(operand: int, _: int) -> list[Link]:
        spatial = [] if operand else zip(lhs_spec[2:], out_spec[2:], strict=True)
        old, new = op.inputs[0].shape, op.outputs[0].shape
        return [
            Link(lhs[a].indices, result[b].indices, _resampled(old[a], new[b])) for a, b in spatial
        ]

    return Signature(
        (tuple(lhs), tuple(rhs)),
        (tuple(result),),
        "any",
        resize=lambda size: {"feature_group_count": size(group[0]) if group else 1},
        links=links,
    )


_UNKNOWN = Primitive("other", lambda op: None)

_TABLE = {
    """convert_element_type copy device_put layout_constraint mesh_cast name optimization_barrier
    pbroadcast pvary reduce_precision reshard sharding_constraint stop_gradient xla_metadata_value
    """: Primitive("copy", _copy),
    "all_gather": Primitive("move", _all_gather),
    "broadcast_in_dim": Primitive("move", _broadcast),
    "concatenate": Primitive("move", _concatenate),
    "dynamic_slice": Primitive("move", _dynamic_slice),
    "gather": Primitive("move", _gather),
    "pad": Primitive("move", _pad),
    "reshape": Primitive("move", _reshape),
    "rev": Primitive("move", _reverse),
    "slice": Primitive("move", _slice),
    "split": Primitive("move", _split),
    "squeeze": Primitive("move", _dropping(IndexKind.FIXED, "dimensions")),
    "stack": Primitive("move", _stack),
    "tile": Primitive("move", _tile),
    "transpose": Primitive("move", _transpose),
    "unstack": Primitive("move", _unstack),
    """abs asin asinh atan atanh cbrt ceil conj erf erf_inv expm1 floor imag log1p mul neg real
    round sign sin sinh sqrt square tan tanh""": Primitive("elementwise", _elementwise("any")),
    "add add_any complex max min sub": Primitive("elementwise", _elementwise("all")),
    "div": Primitive("elementwise", _elementwise("any", slice(1))),
    "select_n": Primitive("elementwise", _elementwise("all", slice(1, None))),
    "integer_pow": Primitive("elementwise", _power),
    """acos acosh and atan2 bessel_i0e bessel_i1e bitcast_convert_type clamp clz cos cosh digamma eq
    eq_to erfc exp exp2 fma fmuladd ge gt igamma igammac is_finite le le_to lgamma log log2 logistic
    lt lt_to ne nextafter not one_minus_square or polygamma population_count pow rem rsqrt
    shift_left shift_right_arithmetic shift_right_logical xor zeta
    """: Primitive("elementwise", _elementwise("never")),
    "psum psum_invariant reduce_sum": Primitive("reduction", _dropping(IndexKind.SUMMED, "axes")),
    "pmax pmin reduce_and reduce_max reduce_min reduce_or reduce_prod": Primitive(
        "reduction", _dropping(IndexKind.POOLED, "axes")
    ),
    "argmax argmin": Primitive("reduction", _dropping(IndexKind.FIXED, "axes", keeps_zero=False)),
    "conv_general_dilated": Primitive(
        "product", _convolution, _convolution_axes, _convolution_flops
    ),
    "dot_general": Primitive("product", _dot, _dot_axes, _dot_flops),
    "ragged_dot_general": Primitive("product", _ragged_dot, _dot_axes, _dot_flops),
    "cumlogsumexp cummax cummin cumprod cumsum": Primitive("other", _cumulative),
    "dynamic_update_slice": Primitive("other", _dynamic_update_slice),
    "iota": Primitive("other", _iota),
    "reduce_window_max reduce_window_min reduce_window_sum": Primitive("other", _pool),
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub": Primitive(
        "other", _scatter
    ),
    "sort": Primitive("other", lambda op: _along(op, [op.params["dimension"]])),
}

PRIMITIVES = {name: entry for names, entry in _TABLE.items() for name in names.split()}
