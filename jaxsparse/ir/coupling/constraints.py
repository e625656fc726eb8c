"""The places of a program where channels cannot be removed, or cannot be reordered."""

from collections.abc import Collection, Iterator

import numpy as np

from jaxsparse.ir.coupling.graph import Place
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.obstacles import Obstacle, obstacle_at
from jaxsparse.ir.primitives import GENERATORS
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Index, IndexKind
from jaxsparse.ir.trace import Traced

Constraint = tuple[Place, Obstacle]
"""A place whose positions must stay as they are, and why."""


def removal_constraints(
    traced: Traced, flow: Dataflow, activations: Collection[Value], maskable: Collection[Index]
) -> Iterator[Constraint]:
    """The places where a channel stays needed although the `maskable` indices are masked for it."""
    yield from _interface(traced, flow)
    for step in flow.steps:
        if step.op.name in GENERATORS:  # Unread channels of their results cost next to nothing.
            continue
        is_layer = step.kind == "matmul" and any(v not in activations for v in step.operands[:2])
        for index in step.signature.indices:
            if index.kind is IndexKind.FREE or index in maskable:
                continue
            if is_layer and index.kind is IndexKind.SUMMED:
                yield index, _closed_over(step)
            else:
                yield index, obstacle_at(step, index)


def reordering_constraints(
    traced: Traced, flow: Dataflow, *, noise: bool = True, movable: Collection[int] = ()
) -> Iterator[Constraint]:
    """The places where the order of the channels matters.

    Args:
        traced: The model.
        flow: Its steps.
        noise: Whether the order of random draws matters.
        movable: The positions of the outputs whose order does not.
    """
    yield from _interface(traced, flow, movable)
    for step in flow.steps:
        if step.op.name == "random_bits" and not noise:
            continue
        for index in step.signature.indices:
            if index.kind is IndexKind.FIXED:
                yield index, obstacle_at(step, index)
        for value in step.operands:
            if value.is_constant:
                for axis in _varying_axes(value):
                    yield (value, axis), _closed_over(step)


def _interface(
    traced: Traced, flow: Dataflow, movable: Collection[int] = ()
) -> Iterator[Constraint]:
    outputs = [value for k, value in enumerate(flow.program.outputs) if k not in movable]
    for verb, values in (("takes", traced.args), ("returns", outputs)):
        for value in values:
            for axis in range(value.ndim):
                yield (value, axis), Obstacle("fn", f"{verb} these channels", "interface")


def _closed_over(step: Step) -> Obstacle:
    reason = "uses a closed-over or computed array in the place of a leaf of the params"
    return Obstacle(step.op.place, reason, "closed over")


def _varying_axes(constant: Value) -> Iterator[int]:
    """The axes along which a constant changes, or may."""
    array = constant.known_array if constant.ndim else None
    for axis in range(constant.ndim):
        if array is None or (array != np.roll(array, 1, axis)).any():
            yield axis
