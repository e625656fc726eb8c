"""One matmul, and the scales and shifts after it that can be folded into its weights."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxsparse.ir.affine import is_shift
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.program import Op, Scan, Value


class Term(NamedTuple):
    """An operation between a layer's result and one number for each channel.

    Attributes:
        op: The scaling or the shift.
        position: Which of its operands is the layer's result.
        axis: The axis of the channels.
    """

    op: Op
    position: int
    axis: int

    @property
    def vector(self) -> Value:
        """The other operand."""
        return self.op.inputs[1 - self.position]


@dataclasses.dataclass(frozen=True)
class Fold:
    """A matmul with the terms after it, which are usually its bias and a batch norm.

    Attributes:
        layer: The matmul and its kernel.
        axis: The axis of the matmul's weight operand along which the output channels run.
        terms: What to fold.
        bias: The path of the leaf that takes the combined shift, if there is one to take it.
    """

    layer: LinearLayer
    axis: int
    terms: tuple[Term, ...]
    bias: str | None = None

    @property
    def kernel(self) -> str:
        return self.layer.path

    @property
    def scans(self) -> list[Scan]:
        """The scans round the matmul."""
        return scans_round(self.layer.step)

    @property
    def layer_scans(self) -> list[Scan]:
        """Those of them that have another slice of the kernel at each step."""
        slicing = [step.op for step in self.layer.lineage.steps() if step.crossing == "slice"]
        return [scan for scan in self.scans if scan in slicing]

    @property
    def bias_shape(self) -> tuple[int, ...]:
        """The shape of the new bias: the layers, and then the channels."""
        layers = [scan.length for scan in self.layer_scans]
        return (*layers, self.layer.weight.shape[self.axis])

    @property
    def has_shift(self) -> bool:
        return any(is_shift(term.op) for term in self.terms)

    def has_channels_first(self, shape: tuple[int, ...]) -> bool:
        """Whether a bias of this shape is stacked along its last axes."""
        *layers, channels = self.bias_shape
        return shape != self.bias_shape and shape == (channels, *layers)


def scans_round(step: Step) -> list[Scan]:
    """The scans that a step is inside, outermost first."""
    return [scope for scope in step.scopes if isinstance(scope, Scan)]


def needed_operands(step: Step) -> Sequence[Value]:
    """What it takes to compute a step. For a value that leaves a call, that is the whole call."""
    if step.crossing in ("enter", "slice"):
        return step.operands[:1]
    return step.op.inputs


def sources(flow: Dataflow, values: Iterable[Value]) -> list[Value]:
    """The values and all that it takes to compute them, the nearest first."""
    found = list(dict.fromkeys(values))
    seen = set(found)
    for value in found:  # The list grows as it is read.
        if value not in flow.writers:
            continue
        for operand in needed_operands(flow.writers[value]):
            if operand not in seen:
                seen.add(operand)
                found.append(operand)
    return found
