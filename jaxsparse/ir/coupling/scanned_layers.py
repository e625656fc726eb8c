"""The leaves that hold a stack of layers for a `scan`, and the channels that stay in one layer."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxsparse.ir.coupling.channels import CoupledChannels
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Subscripts


class ScannedLayers:
    """The scanned leaves of a program.

    Args:
        flow: The program.
        leaves: Its params, and any outputs that are new versions of them.
        movable: Further outputs, whose channels may come in each layer's own order.

    Attributes:
        axes: For each leaf that goes straight into a scan or comes out of one, the scanned axis.
    """

    def __init__(
        self, flow: Dataflow, leaves: Mapping[str, Value], movable: Iterable[Value] = ()
    ) -> None:
        self.axes: dict[str, int] = {}
        self._crossing_of: dict[str, Step] = {}
        for path, value in leaves.items():
            found = _out_of_scan(flow, value) if value in flow.writers else _into_scan(flow, value)
            if found is not None:
                self._crossing_of[path] = found.step
                self.axes[path] = found.axis

        self._movable: set[Step | None] = set()
        for value in movable:
            found = _out_of_scan(flow, value)
            if found is not None:
                self._movable.add(found.step)
        scans = {step.op for step in self._crossing_of.values()}
        self._crossings = [step for step in flow.steps if step.crossing and step.op in scans]

    def is_private(self, coupled: CoupledChannels) -> bool:
        """Whether channels enter and leave one scan only with the leaves that they run through."""
        own = {self._crossing_of.get(path) for path, _ in coupled.leaves}
        ignored = self._movable - own
        crossed = set()
        for step in self._crossings:
            carries_them = not coupled.places.keys().isdisjoint(step.signature.indices)
            if carries_them and step not in ignored:
                crossed.add(step)
        return crossed == own and len({step.op for step in crossed}) == 1


class _Crossing(NamedTuple):
    """The step by which a leaf enters a scan or an output leaves one, and its scanned axis."""

    step: Step
    axis: int


def _into_scan(flow: Dataflow, value: Value) -> _Crossing | None:
    """None if anything else reads the leaf on the way, or does more than copy and transpose it."""
    axes: list[int] | None = list(range(value.ndim))
    while axes is not None:
        reader = flow.only_reader(value)
        if reader is None or len(reader[0].operands) != 1:
            return None
        step = reader[0]
        if step.crossing == "slice":
            return _Crossing(step, axes[0])
        axes = _permuted(step, axes, step.signature.operands[0], step.signature.results[0])
        value = step.results[0]
    return None


def _out_of_scan(flow: Dataflow, output: Value) -> _Crossing | None:
    """The same, backwards from an output."""
    if output in flow.readers:
        return None
    value = output
    axes: list[int] | None = list(range(value.ndim))
    while axes is not None:
        step = flow.writers.get(value)
        if step is None or len(step.operands) != 1:
            return None
        if step.crossing == "stack":
            return _Crossing(step, axes[0])
        axes = _permuted(step, axes, step.signature.results[0], step.signature.operands[0])
        value = step.operands[0]
        if flow.only_reader(value) is None:
            return None
    return None


def _permuted(step: Step, axes: list[int], here: Subscripts, there: Subscripts) -> list[int] | None:
    """Names of the axes on one side of a step in the order of the other, if it only moves axes."""
    if not step.preserves_values or set(here) != set(there):
        return None
    return [axes[here.index(axis)] for axis in there]
