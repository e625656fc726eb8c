"""The leaves that hold a stack of layers for a `scan`, and the channels that stay in one layer."""

from collections.abc import Iterable, Mapping

from jaxsparse.ir.dataflow import Crossing, Dataflow, Step
from jaxsparse.ir.program import Value
from jaxsparse.structured.coupling import CoupledChannels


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
        found = {
            path: _scan_crossing(flow, value, "stack" if value in flow.writers else "slice")
            for path, value in leaves.items()
        }
        self._own = {path: entry[0] for path, entry in found.items() if entry}
        self.axes = {path: entry[1] for path, entry in found.items() if entry}
        stacked = (_scan_crossing(flow, value, "stack") for value in movable)
        self._returned = {entry[0] for entry in stacked if entry}
        scans = {step.op for step in self._own.values()}
        self._crossings = [step for step in flow.steps if step.crossing and step.op in scans]

    def is_private(self, coupled: CoupledChannels) -> bool:
        """Whether channels enter and leave one scan only with the leaves that they run through."""
        crossed = {
            step
            for step in self._crossings
            if any(index in coupled.places for index in step.signature.indices)
        }
        own = {self._own.get(path) for path, _ in coupled.leaves}
        crossed -= self._returned - own
        return crossed == own and len({step.op for step in crossed}) == 1


def _scan_crossing(flow: Dataflow, value: Value, crossing: Crossing) -> tuple[Step, int] | None:
    """The step by which a leaf enters a scan or an output leaves one, and the axis scanned.

    None if anything else uses it on the way, or does more than copy and transpose it.
    """
    is_forward = crossing == "slice"
    axes, uses = list(range(value.ndim)), int(is_forward)
    while len(flow.readers.get(value, ())) == uses:
        step = flow.readers[value][0][0] if is_forward else flow.writers.get(value)
        if step is None or len(step.operands) != 1 or (uses and value in flow.program.outputs):
            return None
        if step.crossing == crossing:
            return step, axes[0]
        ends = next(step.reads()), next(step.writes())
        (_, here), (value, there) = ends if is_forward else ends[::-1]
        if not step.preserves_values or set(here) != set(there):
            return None
        axes, uses = [axes[here.index(axis)] for axis in there], 1
    return None
