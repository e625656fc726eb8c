"""The steps at which tokens meet the experts that they have chosen."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir import compat
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.fingerprint import fingerprint
from jaxsparse.ir.primitives import matrix_axes
from jaxsparse.ir.program import Program, Value
from jaxsparse.ir.signature import Index, indices_of


class ExpertChoice(NamedTuple):
    """A `weights[choice]`, or a `ragged_dot` whose group sizes are the choice.

    Attributes:
        experts: The index of the experts in the weights.
        tokens: The indices that say which choice applies, in the step's other arrays.
    """

    weights: Value
    experts: Index
    tokens: tuple[Index, ...]


def routing_of(step: Step) -> ExpertChoice | None:
    """How a step gives each token an expert's weights, if it does."""
    if step.crossing or not step.signature.known:
        return None
    op, operands = step.op, step.signature.operands
    if op.name == "ragged_dot_general":
        left, right = (matrix_axes(op, operand) for operand in (0, 1))
        is_plain = not left.stack and len(left.outputs) == len(right.stack) == 1
        if is_plain and op.params["group_offset"] is None:
            tokens = indices_of(tuple(operands[0][k] for k in left.outputs))
            return ExpertChoice(op.inputs[1], operands[1][right.stack[0]].indices[0], tuple(tokens))
    if op.name == "gather":
        numbers, (result,) = op.params["dimension_numbers"], step.signature.results
        chosen = numbers.start_index_map
        if len(chosen) == 1 and chosen == numbers.collapsed_slice_dims:
            batch = tuple(result[k] for k in other_axes(len(result), numbers.offset_dims))
            return ExpertChoice(
                op.inputs[0], operands[0][chosen[0]].indices[0], tuple(indices_of(batch))
            )
    return None


def choose_alike(flow: Dataflow, steps: Sequence[Step]) -> bool:
    """Whether these routings give every token the same expert."""
    ways = {(step.op.name, step.op.params.get("mode")) for step in steps}
    first, *others = (step.operands[-1] for step in steps)
    return len(ways) == 1 and all(_are_equal(flow, first, other) for other in others)


def _are_equal(flow: Dataflow, a: Value, b: Value) -> bool:
    """Each `w[ids]` wraps negative indices afresh, so equal values need not be the same one."""
    if a is b:
        return True
    if a.known_array is not None and b.known_array is not None:
        return a.dtype == b.dtype and np.array_equal(a.known_array, b.known_array)
    steps = [step for value in (a, b) if (step := flow.writers.get(value))]
    if len(steps) < 2 or any(s.crossing or compat.has_effects(s.op.eqn) for s in steps):
        return False
    first, second = (
        fingerprint(Program(step.operands, (step.op,), (value,)))
        for step, value in zip(steps, (a, b), strict=True)
    )
    pairs = zip(steps[0].operands, steps[1].operands, strict=True)
    return not a.is_inexact and first == second and all(_are_equal(flow, *pair) for pair in pairs)
