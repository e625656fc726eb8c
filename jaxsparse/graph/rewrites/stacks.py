"""Letting each layer of a `scan` lose channels of its own.

Stacked layers share one program, so they have to keep the same positions. But channels that never
leave a layer, such as its heads, can be reordered in that layer alone, until the dead ones of all
layers line up.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxsparse.graph.program import Scan, Value
from jaxsparse.graph.rewrites.coupling import Family, find_families
from jaxsparse.graph.rewrites.flow import Flow, Step
from jaxsparse.graph.rewrites.pins import reordering_pins
from jaxsparse.graph.rewrites.signatures import is_known
from jaxsparse.graph.rewrites.weights import LeafAxis
from jaxsparse.graph.tracing import Traced

_MOVES = frozenset({"convert_element_type", "copy", "name", "sharding_constraint", "transpose"})


class Stacks:
    """The scanned leaves of a program.

    Attributes:
        axes: For each leaf that goes straight into a scan, the axis that is scanned.
        families: The channels that each layer may order as it likes.
    """

    def __init__(self, traced: Traced, flow: Flow, *, noise: bool = True) -> None:
        found = {path: _entry(flow, value) for path, value in traced.params.items()}
        self._entries = {path: entry[0] for path, entry in found.items() if entry}
        self.axes = {path: entry[1] for path, entry in found.items() if entry}
        self.families = list(self._private(traced, flow, noise)) if self.axes else []

    def _private(self, traced: Traced, flow: Flow, noise: bool) -> Iterator[Family]:
        entries = set(self._entries.values())
        scans = {step.op for step in entries}
        crossings = [step for step in flow.steps if step.is_crossing and step.op in scans]
        indices = [index for step in crossings for index in step.signature.indices]
        pins = reordering_pins(traced, flow, noise=noise)
        for family in find_families(
            flow, traced.params, pins, indices=indices, prefer_slowest=True
        ):
            crossed = {
                s for s in crossings if not family.widths.keys().isdisjoint(s.signature.indices)
            }
            own = {self._entries.get(path) for path, _ in family.leaves}
            if not family.obstacles and crossed == own and len({s.op for s in crossed}) == 1:
                yield family

    def is_private(self, leaves: Mapping[LeafAxis, np.ndarray]) -> bool:
        """Whether these are the positions of one of the `families`."""
        return any(
            family.leaves.keys() == leaves.keys()
            and all(np.array_equal(family.leaves[axis], leaves[axis]) for axis in leaves)
            for family in self.families
        )


class LineUp:
    """Puts each layer's masked channels last, wherever the layers of a scan differ in them."""

    def __init__(self, traced: Traced, flow: Flow, masks: Mapping[str, np.ndarray]) -> None:
        stacks = Stacks(traced, flow)
        self._axes = stacks.axes
        self._used = _used(traced, flow)
        self._families: list[Family] = []
        # Row l of each lists the old positions of layer l, in their new order.
        self._orders: dict[LeafAxis, np.ndarray] = {}
        for family in stacks.families:
            votes = sum(
                self._is_masked(masks[path], path, axis)[:, places].any(axis=2).astype(int)
                for (path, axis), places in family.leaves.items()
                if path in masks
            )
            if isinstance(votes, np.ndarray) and (votes != votes[0]).any():
                self._add(family, np.argsort(votes, axis=1, kind="stable"), traced)

    def _is_masked(self, mask: np.ndarray, path: str, axis: int) -> np.ndarray:
        """For each layer and each position along an axis, whether nothing is left there."""
        moved = np.moveaxis(mask, (self._axes[path], axis), (0, 1))
        return np.asarray(~moved.any(axis=tuple(range(2, mask.ndim))))

    def _add(self, family: Family, order: np.ndarray, traced: Traced) -> None:
        self._families.append(family)
        for (path, axis), places in family.leaves.items():
            unmoved = np.tile(np.arange(traced.params[path].shape[axis]), (len(order), 1))
            self._orders.setdefault((path, axis), unmoved)[:, places] = places[order]

    def moves(self, path: str) -> bool:
        """Whether anything in this leaf changes its place."""
        return any(path == moved for moved, _ in self._orders)

    def reorder(self, path: str, array: np.ndarray) -> np.ndarray:
        """A leaf, or its mask, with each layer's channels in their new order."""
        for axis in range(array.ndim):
            if (path, axis) in self._orders:
                order = along(self._orders[path, axis], self._axes[path], axis, array.ndim)
                array = np.take_along_axis(array, order, axis)
        return array

    def check(self, traced: Traced, flow: Flow) -> None:
        """Refuses another call of the model if it could tell that channels have moved."""
        if not self._families:
            return
        if all(is_known(*value.shape) for value in traced.args):
            # Dropout is as good in one order as in another.
            stacks = Stacks(traced, flow, noise=False)
            is_safe = all(stacks.is_private(family.leaves) for family in self._families)
        else:  # Positions along a symbolic axis cannot be listed.
            is_safe = _used(traced, flow) <= self._used
        if not is_safe:
            raise ValueError(
                "shrink has reordered channels within each scanned layer, and this call ties them "
                "to other arrays than the call that it was shown. Shrink this call itself."
            )


def _used(traced: Traced, flow: Flow) -> set[str]:
    return {path for path, value in traced.params.items() if value in flow.readers}


def along(matrix: np.ndarray, stack: int | None, axis: int, ndim: int) -> np.ndarray:
    """A `(layers, positions)` matrix, laid along those axes of an array of this rank."""
    if stack is None:
        return np.expand_dims(matrix[0], [k for k in range(ndim) if k != axis])
    others = [k for k in range(ndim) if k not in (stack, axis)]
    return np.expand_dims(matrix if stack < axis else matrix.T, others)


def _entry(flow: Flow, value: Value) -> tuple[Step, int] | None:
    """The step by which a leaf enters a scan, if that is its only use, and the axis scanned."""
    origin = list(range(value.ndim))
    while len(flow.readers.get(value, ())) == 1 and value not in flow.program.outputs:
        ((step, _),) = flow.readers[value]
        if len(step.operands) > 1 or not (step.is_crossing or step.op.name in _MOVES):
            return None
        if step.results[0].ndim != value.ndim:
            is_input = isinstance(step.op, Scan) and step.results[0].ndim < value.ndim
            return (step, origin[0]) if is_input else None
        if step.op.name == "transpose":
            origin = [origin[k] for k in step.op.params["permutation"]]
        value = step.results[0]
    return None
