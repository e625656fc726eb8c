"""What the rules for signatures share."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from jaxsparse.ir.program import Op, Value
from jaxsparse.ir.signature import Axis, IndexKind, Link, Signature, Subscripts, free, plain

SignatureRule = Callable[[Op], Signature | None]
"""How axes and positions pass through an operation; None for a form that is not understood."""

Take = slice | np.ndarray | None
"""Where the entries along an axis come from, as for a `Link`."""


def sharing(value: Value, axes: Sequence[Axis], but: Collection[int] = ()) -> Subscripts:
    """`axes` for a value of their rank, but fixed in the places named and where it is broadcast."""
    own = []
    for place, (size, axis) in enumerate(zip(value.shape, axes, strict=False)):
        is_shared = place not in but and axis.indices[0].size == size
        own.append(axis if is_shared else plain(size, IndexKind.FIXED))
    return tuple(own)


def free_but(value: Value, place: int) -> Subscripts:
    """Axes that are free, but for the one in this place."""
    return sharing(value, free(value.shape), but=[place])


def without(axes: Subscripts, places: Collection[int]) -> Subscripts:
    """The axes but for those in some places."""
    return tuple(axis for place, axis in enumerate(axes) if place not in places)


def along(
    op: Op, places: Collection[int], take: Callable[[int, int], Take] = lambda axis, operand: None
) -> Signature:
    """For an operation that works along some axes, and treats the rest as a batch.

    `take(axis, operand)` says where along those axes the entries come from.
    """
    axes = free(op.inputs[0].shape)
    operands = tuple(sharing(value, axes, places) for value in op.inputs)
    results = tuple(sharing(value, axes, places) for value in op.outputs)

    def links(operand: int, result: int) -> list[Link]:
        source = operands[operand]
        target = results[result]
        if not source:
            return []
        return [Link(source[k].indices, target[k].indices, take(k, operand)) for k in places]

    return Signature(operands, results, links=links)


def resampled(old: int, new: int) -> np.ndarray:
    """After a stride or a window, a position stands for the nearest one in proportion."""
    return (2 * np.arange(new) + 1) * old // (2 * new)
