"""Signatures of the operations that rearrange or repeat all of an array."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxsparse.ir.primitives.common import along, free_but, sharing, without
from jaxsparse.ir.program import Op
from jaxsparse.ir.signature import (
    Axis,
    Index,
    IndexKind,
    Link,
    Signature,
    Subscripts,
    free,
    indices_of,
    is_known,
    nested,
    plain,
)


def broadcast(op: Op) -> Signature:
    """The axes that are not repeated pass through."""
    axes = free(op.outputs[0].shape)
    operand = sharing(op.inputs[0], [axes[k] for k in op.params["broadcast_dimensions"]])
    return Signature(
        (operand,), (axes,), "any", resize=lambda size: {"shape": tuple(map(size, axes))}
    )


def transpose(op: Op) -> Signature:
    """Every axis passes through, to another place."""
    axes = free(op.inputs[0].shape)
    moved = tuple(axes[k] for k in op.params["permutation"])
    return Signature((axes,), (moved,), "any")


def reverse(op: Op) -> Signature:
    """The reversed axes are fixed, and linked back to front."""
    signature = along(op, op.params["dimensions"], lambda *_: slice(None, None, -1))
    return dataclasses.replace(signature, zero_if="any")


def tile(op: Op) -> Signature:
    """A repeated axis becomes `(copy, position)`."""
    copies = {k: Index(count) for k, count in enumerate(op.params["reps"]) if count != 1}
    if not is_known(*(op.outputs[0].shape[k] for k in copies)):
        return along(op, list(copies))
    axes = free(op.inputs[0].shape)
    tiled = list(axes)
    for place, index in copies.items():
        tiled[place] = nested(index, *axes[place].indices)

    def resize(size: Callable) -> dict[str, Any]:
        return {"reps": tuple(size(copies[k]) if k in copies else 1 for k in range(len(axes)))}

    return Signature((axes,), (tuple(tiled),), "any", resize=resize)


def all_gather(op: Op) -> Signature:
    """The gathered axis is fixed."""
    place = op.params["all_gather_dimension"]
    if op.params["tiled"]:
        return along(op, [place])
    axes = free_but(op.outputs[0], place)
    return Signature((without(axes, [place]),), (axes,))


def reshape(op: Op) -> Signature:
    """`(h d)->h d`, in the factors that the two shapes share."""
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


class _Factoring:
    """A shape whose axes are divided into indices, from both ends inwards."""

    def __init__(self, shape: Sequence[Any]) -> None:
        self._sizes = list(shape)  # What is left of each axis.
        self.open_axes = collections.deque(k for k, size in enumerate(shape) if size != 1)
        self._slowest: list[list[Index]] = [[] for _ in shape]
        self._fastest: list[list[Index]] = [[] for _ in shape]

    def size_at(self, end: int) -> Any:
        """What is left of the first open axis (0) or the last (-1)."""
        return self._sizes[self.open_axes[end]]

    def take(self, end: int, index: Index) -> None:
        axis = self.open_axes[end]
        if end == 0:
            self._slowest[axis].append(index)
        else:
            self._fastest[axis].insert(0, index)
        self._sizes[axis] //= index.size
        if self._sizes[axis] == 1:
            del self.open_axes[end]

    def subscripts(self) -> Subscripts:
        """The axes, with a fixed index for whatever is left of each."""
        axes = []
        for axis, size in enumerate(self._sizes):
            rest = [] if size == 1 else [Index(size, IndexKind.FIXED)]
            axes.append(nested(*self._slowest[axis], *rest, *self._fastest[axis]))
        return tuple(axes)


def _common_factors(old: Sequence[Any], new: Sequence[Any]) -> list[Subscripts]:
    """The axes of two shapes in terms of the factors that they share, peeled from either end."""
    before = _Factoring(old)
    after = _Factoring(new)
    for end in (-1, 0):
        while before.open_axes and after.open_axes:
            old_size = before.size_at(end)
            new_size = after.size_at(end)
            if old_size % new_size == 0:
                index = Index(new_size)
            elif new_size % old_size == 0:
                index = Index(old_size)
            else:
                break
            before.take(end, index)
            after.take(end, index)
    return _fix_symbolic([before.subscripts(), after.subscripts()])


def _fix_symbolic(arrays: list[Subscripts]) -> list[Subscripts]:
    """Fixes whatever is nested with a symbolic size, as its positions cannot be listed."""
    composite = [axis for axis in sum(arrays, ()) if not axis.is_plain]
    stuck: set[Index] = set()
    for _ in composite:  # Each round reaches at least one more axis, or none ever will.
        for axis in composite:
            if any(index in stuck or not is_known(index.size) for index in axis.indices):
                stuck.update(axis.indices)

    def listable(axis: Axis) -> Axis:
        if stuck.isdisjoint(axis.indices):
            return axis
        return plain(axis.length(lambda index: index.size), IndexKind.FIXED)

    return [tuple(map(listable, array)) for array in arrays]


def _reshape_links(before: Subscripts, after: Subscripts) -> list[Link]:
    """Links what shares no factor as one run, and axes of length 1 that stay where they are."""
    links = [Link(_unshared(before), _unshared(after), slice(None))]
    old_units = _units_by_offset(before)
    for offset, new_units in _units_by_offset(after).items():
        for old, new in zip(old_units[offset], new_units, strict=False):
            links.append(Link((old,), (new,), slice(None)))
    return links


def _unshared(axes: Subscripts) -> tuple[Index, ...]:
    return tuple(i for i in indices_of(axes) if i.kind is IndexKind.FIXED and i.size != 1)


def _units_by_offset(axes: Subscripts) -> dict[Any, list[Index]]:
    """The indices of size 1, by the product of the sizes before them."""
    units = collections.defaultdict(list)
    offset = 1
    for index in indices_of(axes):
        offset *= index.size
        if index.size == 1:
            units[offset].append(index)
    return units
