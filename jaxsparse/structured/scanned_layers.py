"""Letting each layer of a `scan` lose channels of its own.

Stacked layers share one program, so they have to keep the same positions. But channels that never
leave a layer, such as its heads, can be reordered in that layer alone, until the dead ones of all
layers line up.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir.dataflow import Crossing, Dataflow, Step
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import is_known
from jaxsparse.ir.trace import Traced
from jaxsparse.structured.coupling import (
    Constraint,
    CoupledChannels,
    find_couplings,
    reordering_constraints,
)
from jaxsparse.structured.weight_axes import LeafAxis


class ScannedLayers:
    """The scanned leaves of a program.

    Args:
        traced: The model.
        flow: Its steps.
        versions: The outputs that replace a leaf, by position. They may move as that leaf does.
        noise: Whether the order of random draws matters.

    Attributes:
        axes: For each leaf that goes straight into a scan, the axis that is scanned.
        couplings: The channels that each layer may order as it likes.
    """

    def __init__(
        self, traced: Traced, flow: Dataflow, versions: Mapping[int, str], *, noise: bool = True
    ) -> None:
        found = {
            path: _scan_crossing(flow, value, "slice") for path, value in traced.params.items()
        }
        self._crossings = {path: entry[0] for path, entry in found.items() if entry}
        self.axes = {path: entry[1] for path, entry in found.items() if entry}
        self._new_names: dict[str, str] = {}
        values, movable = dict(traced.params), []
        for position, path in versions.items():
            output = flow.program.outputs[position]
            crossing, axis = _scan_crossing(flow, output, "stack") or (None, None)
            if crossing and axis == self.axes.get(path) and path not in self._new_names:
                name = self._new_names[path] = f"{path}, updated"
                values[name], self._crossings[name] = output, crossing
                movable.append(position)
        constraints = reordering_constraints(traced, flow, noise=noise, movable=movable)
        self.couplings = list(self._private(flow, values, constraints)) if self.axes else []

    def _private(
        self, flow: Dataflow, values: Mapping[str, Value], constraints: Iterable[Constraint]
    ) -> Iterator[CoupledChannels]:
        scans = {step.op for step in self._crossings.values()}
        crossings = [step for step in flow.steps if step.crossing and step.op in scans]
        indices = [index for step in crossings for index in step.signature.indices]
        for coupled in find_couplings(
            flow, values, constraints, indices=indices, prefer_slowest=True
        ):
            crossed = {
                s for s in crossings if not coupled.widths.keys().isdisjoint(s.signature.indices)
            }
            own = {self._crossings.get(path) for path, _ in coupled.leaves}
            if coupled.obstacles or crossed != own or len({s.op for s in crossed}) != 1:
                continue
            leaves = {axis: at for axis, at in coupled.leaves.items() if axis[0] in self.axes}
            updated = {(self._new_names.get(p, p), k): at for (p, k), at in leaves.items()}
            if _same(leaves | updated, coupled.leaves):
                yield dataclasses.replace(coupled, leaves=leaves)

    def is_private(self, leaves: Mapping[LeafAxis, np.ndarray]) -> bool:
        """Whether these are the positions of one of the `couplings`."""
        return any(_same(coupled.leaves, leaves) for coupled in self.couplings)


def _same(a: Mapping[LeafAxis, np.ndarray], b: Mapping[LeafAxis, np.ndarray]) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[axis], b[axis]) for axis in a)


class LayerAlignment:
    """Puts each layer's masked channels last, wherever the layers of a scan differ in them."""

    def __init__(
        self,
        traced: Traced,
        flow: Dataflow,
        masks: Mapping[str, np.ndarray],
        versions: Mapping[int, str],
    ) -> None:
        scanned = ScannedLayers(traced, flow, versions)
        self._axes = scanned.axes
        self._used = _used(traced, flow)
        self._couplings: list[CoupledChannels] = []
        # Row l of each lists the old positions of layer l, in their new order.
        self._orders: dict[LeafAxis, np.ndarray] = {}
        for coupled in scanned.couplings:
            votes = sum(
                self._is_masked(masks[path], path, axis)[:, places].any(axis=2).astype(int)
                for (path, axis), places in coupled.leaves.items()
                if path in masks
            )
            if isinstance(votes, np.ndarray) and (votes != votes[0]).any():
                self._add(coupled, np.argsort(votes, axis=1, kind="stable"), traced)

    def _is_masked(self, mask: np.ndarray, path: str, axis: int) -> np.ndarray:
        """For each layer and each position along an axis, whether nothing is left there."""
        moved = np.moveaxis(mask, (self._axes[path], axis), (0, 1))
        return np.asarray(~moved.any(axis=tuple(range(2, mask.ndim))))

    def _add(self, coupled: CoupledChannels, order: np.ndarray, traced: Traced) -> None:
        self._couplings.append(coupled)
        for (path, axis), places in coupled.leaves.items():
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

    def check(self, traced: Traced, flow: Dataflow, versions: Mapping[int, str]) -> None:
        """Refuses another call of the model if it could tell that channels have moved."""
        if not self._couplings:
            return
        if all(is_known(*value.shape) for value in traced.args):
            # Dropout is as good in one order as in another.
            scanned = ScannedLayers(traced, flow, versions, noise=False)
            is_safe = all(scanned.is_private(coupled.leaves) for coupled in self._couplings)
        else:  # Positions along a symbolic axis cannot be listed.
            is_safe = _used(traced, flow) <= self._used
        if not is_safe:
            raise ValueError(
                "shrink has reordered channels within each scanned layer, and this call ties them "
                "to other arrays than the call that it was shown. Shrink this call itself."
            )


def _used(traced: Traced, flow: Dataflow) -> set[str]:
    return {path for path, value in traced.params.items() if value in flow.readers}


def along(matrix: np.ndarray, stack: int | None, axis: int, ndim: int) -> np.ndarray:
    """A `(layers, positions)` matrix, laid along those axes of an array of this rank."""
    if stack is None:
        return np.expand_dims(matrix[0], other_axes(ndim, [axis]))
    return np.expand_dims(matrix if stack < axis else matrix.T, other_axes(ndim, [stack, axis]))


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
