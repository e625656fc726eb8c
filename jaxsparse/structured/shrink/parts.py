"""Parts of an array, as a set of positions along each axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Flags

Part = tuple[Flags, ...]
"""A part of a value: the positions that it has along each axis, None standing for all of them."""

Slices = tuple[Flags, ...]
"""For each axis of a value, the positions whose whole slice is zero, None standing for none."""


def whole(value: Value) -> Part:
    """The part that is all of a value."""
    return (None,) * value.ndim


def is_whole(part: Part | None) -> bool:
    """Whether a part is there and lacks nothing."""
    return part is not None and all(flags is None for flags in part)


def simplified(flags: Flags) -> Flags:
    """None in place of flags that are all set."""
    return None if flags is None or flags.all() else flags


def first_only(size: int) -> Flags:
    """The first position of an axis."""
    return simplified(np.arange(size) == 0)


def shape_of(part: Part, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of this part of an array."""
    axes = zip(part, shape, strict=True)
    return tuple(size if flags is None else int(flags.sum()) for flags, size in axes)


def count_missing(wanted: Flags, held: Flags) -> int:
    """How many of the wanted positions along an axis are not held."""
    if held is None:
        return 0
    missing = ~held if wanted is None else wanted & ~held
    return int(missing.sum())


def union(first: Flags, second: Flags) -> Flags:
    """The positions along an axis that either of two parts has."""
    if first is None or second is None:
        return None
    return simplified(first | second)


def united(known: Part, more: Part) -> Part:
    """Both parts of a value; `known` itself if it lacks nothing."""
    if any(map(count_missing, more, known)):
        return tuple(map(union, known, more))
    return known


def select(array: Any, part: Part) -> Any:
    """That part of an array."""
    for axis, flags in enumerate(part):
        if flags is not None:
            array = array.take(np.flatnonzero(flags), axis)
    return array


def masked_slices(mask: np.ndarray) -> Slices:
    """The slices that a mask prunes entirely."""
    slices = []
    for axis in range(mask.ndim):
        is_empty = np.asarray(~mask.any(other_axes(mask.ndim, [axis])))
        slices.append(is_empty if is_empty.any() else None)
    return tuple(slices)
