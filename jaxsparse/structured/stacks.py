"""Letting each layer of a `scan` lose channels of its own.

Stacked layers share one program, so they have to keep the same positions. But channels that never
leave a layer, such as its heads, can be reordered in that layer alone, until the dead ones of all
layers line up.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir.dataflow import Flow, Step
from jaxsparse.ir.program import Scan, Value
from jaxsparse.ir.signatures import is_known
from jaxsparse.ir.tracing import Traced
from jaxsparse.structured.coupling import Family, Pin, find_families
from jaxsparse.structured.pins import reordering_pins
from jaxsparse.structured.weights import LeafAxis

_MOVES = frozenset({"convert_element_type", "copy", "name", "sharding_constraint", "transpose"})


class Stacks:
    """The scanned leaves of a program.

    Args:
        traced: The model.
        flow: Its steps.
        versions: The outputs that replace a leaf, by position. They may move as that leaf does.
        noise: Whether the order of random draws matters.

    Attributes:
        axes: For each leaf that goes straight into a scan, the axis that is scanned.
        families: The channels that each layer may order as it likes.
    """

    def __init__(
        self, traced: Traced, flow: Flow, versions: Mapping[int, str], *, noise: bool = True
    ) -> None:
        found = {path: _entry(flow, value) for path, value in traced.params.items()}
        self._doors = {path: entry[0] for path, entry in found.items() if entry}
        self.axes = {path: entry[1] for path, entry in found.items() if entry}
        self._new_names: dict[str, str] = {}
        values, movable = dict(traced.params), []
        for position, path in versions.items():
            output = flow.program.outputs[position]
            door, axis = _exit(flow, output) or (None, None)
            if door and axis == self.axes.get(path) and path not in self._new_names:
                name = self._new_names[path] = f"{path}, updated"
                values[name], self._doors[name] = output, door
                movable.append(position)
        pins = reordering_pins(traced, flow, noise=noise, movable=movable)
        self.families = list(self._private(flow, values, pins)) if self.axes else []

    def _private(
        self, flow: Flow, values: Mapping[str, Value], pins: Iterable[Pin]
    ) -> Iterator[Family]:
        scans = {step.op for step in self._doors.values()}
        crossings = [step for step in flow.steps if step.is_crossing and step.op in scans]
        indices = [index for step in crossings for index in step.signature.indices]
        for family in find_families(flow, values, pins, indices=indices, prefer_slowest=True):
            crossed = {
                s for s in crossings if not family.widths.keys().isdisjoint(s.signature.indices)
            }
            own = {self._doors.get(path) for path, _ in family.leaves}
            if family.obstacles or crossed != own or len({s.op for s in crossed}) != 1:
                continue
            leaves = {axis: at for axis, at in family.leaves.items() if axis[0] in self.axes}
            updated = {(self._new_names.get(p, p), k): at for (p, k), at in leaves.items()}
            if _same(leaves | updated, family.leaves):
                yield dataclasses.replace(family, leaves=leaves)

    def is_private(self, leaves: Mapping[LeafAxis, np.ndarray]) -> bool:
        """Whether these are the positions of one of the `families`."""
        return any(_same(family.leaves, leaves) for family in self.families)


def _same(a: Mapping[LeafAxis, np.ndarray], b: Mapping[LeafAxis, np.ndarray]) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[axis], b[axis]) for axis in a)


class LineUp:
    """Puts each layer's masked channels last, wherever the layers of a scan differ in them."""

    def __init__(
        self,
        traced: Traced,
        flow: Flow,
        masks: Mapping[str, np.ndarray],
        versions: Mapping[int, str],
    ) -> None:
        stacks = Stacks(traced, flow, versions)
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

    def check(self, traced: Traced, flow: Flow, versions: Mapping[int, str]) -> None:
        """Refuses another call of the model if it could tell that channels have moved."""
        if not self._families:
            return
        if all(is_known(*value.shape) for value in traced.args):
            # Dropout is as good in one order as in another.
            stacks = Stacks(traced, flow, versions, noise=False)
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
        return np.expand_dims(matrix[0], other_axes(ndim, [axis]))
    return np.expand_dims(matrix if stack < axis else matrix.T, other_axes(ndim, [stack, axis]))


def _entry(flow: Flow, value: Value) -> tuple[Step, int] | None:
    """The step by which a leaf enters a scan, if that is its only use, and the axis scanned."""
    origin = np.arange(value.ndim)
    while len(flow.readers.get(value, ())) == 1 and value not in flow.program.outputs:
        ((step, _),) = flow.readers[value]
        if not _only_moves(step):
            return None
        if step.results[0].ndim != value.ndim:
            is_input = isinstance(step.op, Scan) and step.results[0].ndim < value.ndim
            return (step, int(origin[0])) if is_input else None
        if step.op.name == "transpose":
            origin = origin[list(step.op.params["permutation"])]
        value = step.results[0]
    return None


def _exit(flow: Flow, value: Value) -> tuple[Step, int] | None:
    """The step by which an output leaves a scan, if it has no other use, and the axis stacked."""
    origin, uses = np.arange(value.ndim), 0
    while (step := flow.writers.get(value)) and len(flow.readers.get(value, ())) == uses:
        if not _only_moves(step):
            return None
        if step.operands[0].ndim != value.ndim:
            is_output = isinstance(step.op, Scan) and step.operands[0].ndim < value.ndim
            return (step, int(origin[0])) if is_output else None
        if step.op.name == "transpose":
            origin = origin[np.argsort(step.op.params["permutation"])]
        value, uses = step.operands[0], 1
    return None


def _only_moves(step: Step) -> bool:
    return len(step.operands) == 1 and (step.is_crossing or step.op.name in _MOVES)
