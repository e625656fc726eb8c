"""What keeps channels from being removed, and what keeps them from being reordered."""

from collections.abc import Collection, Iterator

import numpy as np

from jaxsparse.ir.constants import constant_array
from jaxsparse.ir.dataflow import Flow, Step
from jaxsparse.ir.products import PRODUCTS
from jaxsparse.ir.program import Value
from jaxsparse.ir.signatures import Index, Role
from jaxsparse.ir.tracing import Traced
from jaxsparse.structured.coupling import Pin
from jaxsparse.structured.obstacles import Obstacle, what_it_does

CLOSED_OVER = "uses a closed-over or computed array in the place of a leaf of the params"
"""The one reason that users can remove, and so the one that they are warned of."""

# These make arrays from nothing, so unread channels of their results cost next to nothing.
_GENERATORS = frozenset({"iota", "random_bits"})


def removal_pins(
    traced: Traced, flow: Flow, fixed: Collection[Value], maskable: Collection[Index]
) -> Iterator[Pin]:
    """The places where a channel stays needed although the `maskable` indices are masked for it."""
    yield from _ends(traced, flow)
    for step in flow.steps:
        for index in step.signature.indices:
            if index.role is Role.FREE or index in maskable or step.op.name in _GENERATORS:
                continue
            is_layer = step.op.name in PRODUCTS and any(v in fixed for v in step.operands)
            is_weight = is_layer and index.role is Role.SUMMED
            yield (
                index,
                Obstacle(step.place, CLOSED_OVER if is_weight else what_it_does(step, index)),
            )


def reordering_pins(
    traced: Traced, flow: Flow, *, noise: bool = True, movable: Collection[int] = ()
) -> Iterator[Pin]:
    """The places where the order of the channels matters.

    Args:
        traced: The model.
        flow: Its steps.
        noise: Whether the order of random draws matters.
        movable: The positions of the outputs whose order does not.
    """
    yield from _ends(traced, flow, movable)
    for step in flow.steps:
        if step.op.name == "random_bits" and not noise:
            continue
        for index in step.signature.indices:
            if index.role is Role.FIXED:
                yield index, Obstacle(step.place, what_it_does(step, index))
        yield from _constants(step)


def _ends(traced: Traced, flow: Flow, movable: Collection[int] = ()) -> Iterator[Pin]:
    outputs = [value for k, value in enumerate(flow.program.outputs) if k not in movable]
    for verb, values in (("takes", traced.args), ("returns", outputs)):
        for value in values:
            for axis in range(value.ndim):
                yield (value, axis), Obstacle("fn", f"{verb} these channels")


def _constants(step: Step) -> Iterator[Pin]:
    for value in step.operands:
        if value.is_constant:
            array = constant_array(value) if value.ndim else None
            for axis in range(value.ndim):
                if array is None or (array != np.roll(array, 1, axis)).any():
                    yield (value, axis), Obstacle(step.place, CLOSED_OVER)
