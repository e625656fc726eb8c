"""The steps at which tokens meet the experts that they have chosen."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxsparse.core.layout import other_axes
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.primitives import matrix_axes
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Index, indices_of


class ExpertChoice(NamedTuple):
    """A `weights[choice]`, or a `ragged_dot` whose group sizes are the choice.

    Attributes:
        weights: The stack of experts.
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
    if step.op.name == "ragged_dot_general":
        return _of_ragged_dot(step)
    if step.op.name == "gather":
        return _of_gather(step)
    return None


def _of_ragged_dot(step: Step) -> ExpertChoice | None:
    left = matrix_axes(step.op, 0)
    right = matrix_axes(step.op, 1)
    is_plain = not left.stack and len(left.outputs) == len(right.stack) == 1
    if not is_plain or step.op.params["group_offset"] is not None:
        return None
    activation, weights, _ = step.signature.operands
    experts = weights[right.stack[0]].indices[0]
    return ExpertChoice(step.operands[1], experts, activation[left.outputs[0]].indices)


def _of_gather(step: Step) -> ExpertChoice | None:
    numbers = step.op.params["dimension_numbers"]
    chosen = numbers.start_index_map
    if len(chosen) != 1 or chosen != numbers.collapsed_slice_dims:
        return None
    experts = step.signature.operands[0][chosen[0]].indices[0]
    (result,) = step.signature.results
    batch = tuple(result[k] for k in other_axes(len(result), numbers.offset_dims))
    return ExpertChoice(step.operands[0], experts, tuple(indices_of(batch)))


def choose_alike(flow: Dataflow, steps: Sequence[Step]) -> bool:
    """Whether these routings give every token the same expert."""
    ways = {(step.op.name, step.op.params.get("mode")) for step in steps}
    first, *others = (step.operands[-1] for step in steps)
    return len(ways) == 1 and all(flow.constants.are_equal(first, other) for other in others)
