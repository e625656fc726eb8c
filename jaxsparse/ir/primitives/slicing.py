"""Signatures of the operations that cut, join, pad, gather or scatter."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir.primitives.common import Take, along, free_but, sharing, without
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
    is_known,
    plain,
)


def concatenate(op: Op) -> Signature:
    """`a,b->a+b` along one axis."""
    whole, parts = _joined(op.outputs[0], op.inputs, op.params["dimension"])
    return Signature(parts, (whole,), "holders")


def split(op: Op) -> Signature:
    """`a+b->a,b` along one axis."""
    place = op.params["axis"]
    whole, parts = _joined(op.inputs[0], op.outputs, place)

    def resize(size: Callable) -> dict[str, Any]:
        return {"sizes": tuple(size(part[place]) for part in parts)}

    return Signature((whole,), parts, "any", resize=resize)


def _joined(
    whole: Value, parts: Sequence[Value], place: int
) -> tuple[Subscripts, tuple[Subscripts, ...]]:
    """The axes of a value, and those of the parts that lie end to end in it."""
    axes = free(whole.shape)
    if not is_known(whole.shape[place]):
        part_axes = tuple(sharing(part, axes, [place]) for part in parts)
        return sharing(whole, axes, [place]), part_axes

    def having(axis: Axis) -> Subscripts:
        return (*axes[:place], axis, *axes[place + 1 :])

    indices = tuple(Index(part.shape[place]) for part in parts)
    part_axes = tuple(having(Axis((index,))) for index in indices)
    return having(Axis(indices, joined=True)), part_axes


def stack(op: Op) -> Signature:
    """The new axis is fixed, with a position for each operand."""
    place = op.params["axis"]
    count = len(op.inputs)
    axes = free_but(op.outputs[0], place)

    def links(operand: int, _: int) -> list[Link]:
        return [Link((), axes[place].indices, np.where(np.arange(count) == operand, 0, -1))]

    return Signature((without(axes, [place]),) * count, (axes,), "all", links=links)


def unstack(op: Op) -> Signature:
    """The removed axis is fixed, with a position for each result."""
    place = op.params["axis"]
    axes = free_but(op.inputs[0], place)

    def links(_: int, result: int) -> list[Link]:
        return [Link(axes[place].indices, (), slice(result, result + 1))]

    return Signature((axes,), (without(axes, [place]),) * len(op.outputs), "any", links=links)


def static_slice(op: Op) -> Signature:
    """`before+a+after->a` along each axis without a stride."""
    starts = op.params["start_indices"]
    limits = op.params["limit_indices"]
    strides = op.params["strides"] or (1,) * len(starts)
    is_dense = [stride == 1 for stride in strides]
    result, operand = _with_margins(op.outputs[0], op.inputs[0], starts, is_dense)

    def resize(size: Callable) -> dict[str, Any]:
        new_starts = list(starts)
        new_limits = list(limits)
        for place, axis in enumerate(result):
            # Nothing reads the margins, so they are gone by the time that the operand arrives.
            if not _is_fixed(axis):
                new_starts[place] = 0
                new_limits[place] = size(axis)
        return {"start_indices": tuple(new_starts), "limit_indices": tuple(new_limits)}

    links = _links(operand, result, lambda k: slice(starts[k], limits[k], strides[k]))
    return Signature((operand,), (result,), "any", resize=resize, links=links)


def pad(op: Op) -> Signature:
    """`a->before+a+after` along each axis without interior padding."""
    config = op.params["padding_config"]
    starts = [before for before, _, _ in config]
    is_dense = [interior == 0 for _, _, interior in config]
    operand, result = _with_margins(op.inputs[0], op.outputs[0], starts, is_dense)

    def resize(size: Callable) -> dict[str, Any]:
        widths = list(config)
        for place, axis in enumerate(result):
            if axis.joined:
                before, _, after = axis.indices
                widths[place] = (size(before), size(after), 0)
        return {"padding_config": tuple(widths)}

    def take(place: int) -> np.ndarray:
        before, _, interior = config[place]
        position, gap = np.divmod(np.arange(op.outputs[0].shape[place]) - before, interior + 1)
        return np.where((gap == 0) & (position < op.inputs[0].shape[place]), position, -1)

    links = _links(operand, result, take)
    return Signature((operand, ()), (result,), "all", resize=resize, links=links)


def _with_margins(
    inner: Value, outer: Value, starts: Sequence[Any], is_dense: Sequence[bool]
) -> tuple[Subscripts, Subscripts]:
    """The axes of a value, and of a larger one that holds it. Those with gaps are unrelated."""
    inner_axes = []
    outer_axes = []
    for size, total, before, dense in zip(inner.shape, outer.shape, starts, is_dense, strict=True):
        after = total - size - before
        if dense and before == 0 and after == 0:
            inner_axes.append(plain(size))
            outer_axes.append(inner_axes[-1])
        elif dense and is_known(size, before, after) and min(before, after) >= 0:
            middle = Index(size)
            inner_axes.append(Axis((middle,)))
            outer_axes.append(Axis((Index(before), middle, Index(after)), joined=True))
        else:
            inner_axes.append(plain(size, IndexKind.FIXED))
            outer_axes.append(plain(total, IndexKind.FIXED))
    return tuple(inner_axes), tuple(outer_axes)


def _is_fixed(axis: Axis) -> bool:
    return axis.indices[0].kind is IndexKind.FIXED


def _links(source: Subscripts, target: Subscripts, take: Callable[[int], Take]) -> Callable:
    """Links the fixed axes of the first operand to those in the same places of the result."""
    places = [place for place, axis in enumerate(source) if _is_fixed(axis)]

    def links(operand: int, _: int) -> list[Link]:
        if operand:
            return []
        return [Link(source[k].indices, target[k].indices, take(k)) for k in places]

    return links


def dynamic_slice(op: Op) -> Signature:
    """The axes that are cut are fixed, and linked if their start is known."""
    whole = op.inputs[0].shape
    part = op.outputs[0].shape

    def take(place: int, _: int) -> Take:
        start = op.inputs[1 + place].known_array
        if start is None:
            return None
        first = min(max(int(start), 0), whole[place] - part[place])
        return slice(first, first + part[place])

    # Along an axis that is taken whole, the start is clamped to 0 whatever the length.
    signature = along(op, _differing_axes(whole, part), take)
    return dataclasses.replace(
        signature,
        zero_if="any",
        factors=[0],
        resize=lambda size: {"slice_sizes": tuple(map(size, signature.results[0]))},
    )


def dynamic_update_slice(op: Op) -> Signature:
    """The axes that the update covers whole pass through."""
    places = _differing_axes(op.inputs[0].shape, op.inputs[1].shape)
    return along(op, places, lambda _, operand: None if operand else slice(None))


def _differing_axes(whole: Sequence[Any], part: Sequence[Any]) -> list[int]:
    return [place for place, size in enumerate(whole) if size != part[place]]


def scatter(op: Op) -> Signature:
    """Axes that each update covers whole pass through."""
    numbers = op.params["dimension_numbers"]
    shape = op.inputs[0].shape
    operand, indices, updates = (list(fixed(value.shape)) for value in op.inputs)
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    for k, place in zip(other_axes(len(shape), gone), numbers.update_window_dims, strict=True):
        if op.inputs[2].shape[place] == shape[k] and k not in numbers.scatter_dims_to_operand_dims:
            operand[k] = updates[place] = plain(shape[k])
    return Signature((tuple(operand), tuple(indices), tuple(updates)), (tuple(operand),))


def gather(op: Op) -> Signature:
    """Axes that are taken whole pass through, as do those of the experts that tokens choose."""
    numbers = op.params["dimension_numbers"]
    sizes = op.params["slice_sizes"]
    shape = op.inputs[0].shape
    operand, indices, result = (list(fixed(value.shape)) for value in op.inputs + op.outputs)
    for k, place in enumerate(other_axes(len(result), numbers.offset_dims)):
        result[place] = indices[k]
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for k, place in batching:
        operand[k] = indices[place]

    whole = []
    windows = []
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    for k, place in zip(other_axes(len(shape), gone), numbers.offset_dims, strict=True):
        if sizes[k] == shape[k] and k not in numbers.start_index_map:
            operand[k] = result[place] = plain(shape[k])
            whole.append(k)
        else:
            take = slice(None) if sizes[k] == shape[k] else None
            windows.append(Link(operand[k].indices, result[place].indices, take))

    def resize(size: Callable) -> dict[str, Any]:
        new_sizes = list(sizes)
        for k in whole:
            new_sizes[k] = size(operand[k])
        return {"slice_sizes": tuple(new_sizes)}

    fill = op.params["fill_value"]  # For positions out of range; NaN unless it was chosen.
    keeps_zero = fill is None or fill == 0 or fill != fill
    return Signature(
        (tuple(operand), tuple(indices)),
        (tuple(result),),
        zero_if="any" if keeps_zero else "never",
        factors=[0],
        resize=resize,
        links=lambda position, _: () if position else windows,
    )
