"""Whether a model's own code, given the small params, would compute something else.

Code that reads its sizes from its weights runs a small model as it is. Code with sizes of its own
usually fails on one. But some does neither: it splits the two heads that are left into four.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxsparse.core.layout import Shape
from jaxsparse.core.paths import PyTree
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.program import Value
from jaxsparse.ir.rewritten import trace_call
from jaxsparse.ir.signature import is_known
from jaxsparse.structured.liveness import Liveness, LiveStep, shape_of
from jaxsparse.structured.obstacles import Obstacle
from jaxsparse.structured.slices import channel_flow


def first_difference(
    live: Liveness, fn: Callable[..., Any], small: PyTree, args: Sequence[Any]
) -> Obstacle | None:
    """Where `fn(small, *args)` departs from the shrunk program; None if it fails, or does not.

    Both come from the same code, so their operations pair up by line. Nothing is computed.
    """
    try:
        traced = trace_call(fn, small, *args)
    except Exception:  # Whatever the model raises, a user who calls it would see too.
        return None
    theirs, noise = _by_line(channel_flow(traced.program)), _noise(live.flow)
    for line, steps in _by_line(live.flow).items():
        if len(steps) != len(theirs[line]):
            continue
        pairs = [
            _Pair(step, live.live_steps.get(step), direct)
            for step, direct in zip(steps, theirs[line], strict=True)
            if not noise.issuperset(step.results)
        ]
        for reason in itertools.chain(_other_shapes(pairs), _other_numbers(pairs)):
            return Obstacle(steps[0].op.place, reason)
    return None


class _Pair(NamedTuple):
    """A step of the full program, what remains of it, and the step of the direct call."""

    step: Step
    live: LiveStep | None
    direct: Step

    def shapes(self) -> Iterator[tuple[Shape, Shape, Shape]]:
        """The shrunk, the direct and the full shape of each operand and result."""
        ours, theirs = ((*s.operands, *s.results) for s in (self.step, self.direct))
        parts = (*self.live.operands, *self.live.results) if self.live else [None] * len(ours)
        for value, part, other in zip(ours, parts, theirs, strict=False):
            if value.ndim == other.ndim and is_known(*value.shape, *other.shape):
                least = (0,) * value.ndim if part is None else shape_of(part, value.shape)
                yield least, other.shape, value.shape


def _by_line(flow: Dataflow) -> dict[tuple[str, str], list[Step]]:
    lines = collections.defaultdict(list)
    for step in flow.steps:
        if not step.crossing:
            lines[step.op.name, step.op.source].append(step)
    return lines


def _noise(flow: Dataflow) -> set[Value]:
    """Random draws, which are as good in one shape as in another."""
    draws = [step.results[0] for step in flow.steps if step.op.name == "random_bits"]
    inputs = [value for value in flow.program.inputs if value.is_inexact]
    return flow.descendants(draws) - flow.descendants(inputs) if draws else set()


def _other_shapes(pairs: Sequence[_Pair]) -> Iterator[str]:
    """Moving entries otherwise does no harm by itself, nor does computing some in vain."""
    shapes = [each for pair in pairs for each in pair.shapes()]
    if not shapes or pairs[0].step.kind in ("copy", "move"):
        return
    needed, computed, _ = (sum(map(math.prod, side)) for side in zip(*shapes, strict=True))
    if pairs[0].step.kind == "elementwise" and computed >= needed:
        return
    for least, direct, full in shapes:
        if not all(a <= b <= c for a, b, c in zip(least, direct, full, strict=True)):
            yield f"would work on the shape {direct}, where {least} is right"


def _other_numbers(pairs: Sequence[_Pair]) -> Iterator[str]:
    """Scales that follow a size. Integers that do are positions, unless they go on as floats."""
    for step, live, direct in pairs:
        if live and step.kind in ("copy", "elementwise") and step.results[0].is_inexact:
            for value, other in zip(step.operands, direct.operands, strict=False):
                right, used = (v.known_array if v.ndim == 0 else None for v in (value, other))
                if right is not None and used is not None and right.tobytes() != used.tobytes():
                    yield f"would use the number {used}, where {right} is right"
