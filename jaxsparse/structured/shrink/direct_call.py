"""Whether a model's own code, given the small params, would compute something else.

Code that reads its sizes from its weights runs a small model as it is. Code with sizes of its own
usually fails on one. But some does neither: it splits the two heads that are left into four.
Finding out takes a second trace, which only `js.shrink` itself spends.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxsparse.core.layout import Shape
from jaxsparse.core.paths import PyTree
from jaxsparse.ir.coupling.slices import channel_flow
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.obstacles import Obstacle
from jaxsparse.ir.program import Value
from jaxsparse.ir.rewritten import trace_call
from jaxsparse.ir.signature import is_known
from jaxsparse.structured.shrink.liveness import Liveness, LiveStep
from jaxsparse.structured.shrink.parts import Part, shape_of


class _Pair(NamedTuple):
    """A step of the full program, what remains of it, and the step of the direct call."""

    full: Step
    remains: LiveStep | None
    direct: Step


class _Shapes(NamedTuple):
    """The shapes of an operand or a result in those three programs."""

    full: Shape
    shrunk: Shape
    direct: Shape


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
    direct_lines = _steps_by_line(channel_flow(traced.program))
    noise = _noise(live.flow)
    for line, steps in _steps_by_line(live.flow).items():
        if len(steps) != len(direct_lines[line]):
            continue
        pairs = []
        for step, direct in zip(steps, direct_lines[line], strict=True):
            if not noise.issuperset(step.results):
                pairs.append(_Pair(step, live.live_steps.get(step), direct))
        reason = _wrong_shape(pairs) or _wrong_number(pairs)
        if reason is not None:
            return Obstacle(steps[0].op.place, reason)
    return None


def _steps_by_line(flow: Dataflow) -> dict[tuple[str, str], list[Step]]:
    lines = collections.defaultdict(list)
    for step in flow.steps:
        if not step.crossing:
            lines[step.op.name, step.op.source].append(step)
    return lines


def _noise(flow: Dataflow) -> set[Value]:
    """Random draws, which are as good in one shape as in another."""
    draws = [step.results[0] for step in flow.steps if step.op.is_random_draw]
    if not draws:
        return set()
    inputs = [value for value in flow.program.inputs if value.is_inexact]
    return flow.descendants(draws) - flow.descendants(inputs)


def _shapes(pair: _Pair) -> list[_Shapes]:
    values = pair.full.operands + pair.full.results
    direct_values = pair.direct.operands + pair.direct.results
    parts: Sequence[Part | None] = [None] * len(values)
    if pair.remains is not None:
        parts = pair.remains.operands + pair.remains.results
    shapes = []
    for value, part, direct in zip(values, parts, direct_values, strict=False):
        if value.ndim == direct.ndim and is_known(*value.shape, *direct.shape):
            shrunk = (0,) * value.ndim if part is None else shape_of(part, value.shape)
            shapes.append(_Shapes(value.shape, shrunk, direct.shape))
    return shapes


def _wrong_shape(pairs: Sequence[_Pair]) -> str | None:
    """Moving entries otherwise does no harm by itself, nor does computing some in vain."""
    if not pairs or pairs[0].full.kind in ("copy", "move"):
        return None
    shapes = []
    for pair in pairs:
        shapes += _shapes(pair)
    needed = sum(math.prod(each.shrunk) for each in shapes)
    computed = sum(math.prod(each.direct) for each in shapes)
    if pairs[0].full.kind == "elementwise" and computed >= needed:
        return None
    for full, shrunk, direct in shapes:
        sizes = zip(shrunk, direct, full, strict=True)
        if not all(least <= size <= most for least, size, most in sizes):
            return f"would work on the shape {direct}, where {shrunk} is right"
    return None


def _wrong_number(pairs: Sequence[_Pair]) -> str | None:
    """Scales that follow a size. Integers that do are positions, unless they go on as floats."""
    for step, remains, direct in pairs:
        is_arithmetic = step.kind in ("copy", "elementwise") and step.results[0].is_inexact
        if remains is None or not is_arithmetic:
            continue
        for value, direct_value in zip(step.operands, direct.operands, strict=False):
            if value.ndim or direct_value.ndim:
                continue
            right = value.known_array
            used = direct_value.known_array
            if right is not None and used is not None and right.tobytes() != used.tobytes():
                return f"would use the number {used}, where {right} is right"
    return None
