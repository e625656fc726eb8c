"""Letting each layer of a `scan` lose channels of its own.

Stacked layers share one program, so they have to keep the same positions. But channels that never
leave a layer, such as its heads, can be reordered in that layer alone, until the dead ones of all
layers line up.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.core.sharding import is_traced
from jaxsparse.ir.dataflow import Crossing, Dataflow, Step
from jaxsparse.ir.program import Value
from jaxsparse.ir.trace import Traced
from jaxsparse.structured.coupling import (
    Constraint,
    CoupledChannels,
    find_couplings,
    reordering_constraints,
)
from jaxsparse.structured.weight_axes import LeafAxis


@dataclasses.dataclass(frozen=True, eq=False)
class LayerOrder:
    """The new order of the channels of a stacked leaf.

    Attributes:
        stack: The axis of its layers.
        positions: For some axes, a matrix whose row l lists layer l's old positions in new order.
    """

    stack: int
    positions: dict[int, np.ndarray]

    def apply(self, array: Any) -> Any:
        """The leaf, or an array of its shape, with each layer's channels in their new order."""
        xp = jnp if is_traced(array) else np
        for axis, order in self.positions.items():
            array = xp.take_along_axis(array, along(order, self.stack, axis, array.ndim), axis)
        return array

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, LayerOrder) and self.stack == other.stack
        return is_alike and _same(self.positions, other.positions)  # type: ignore[attr-defined]


class ScannedLayers:
    """The scanned leaves of a program.

    Args:
        traced: The model.
        flow: Its steps.
        versions: The outputs that replace a leaf, by position. They may move as that leaf does.
        noise: Whether the order of random draws matters.
        movable: The positions of further outputs, which may come in each layer's own order.

    Attributes:
        axes: For each leaf that goes straight into a scan, the axis that is scanned.
        couplings: The channels that each layer may order as it likes.
    """

    def __init__(
        self,
        traced: Traced,
        flow: Dataflow,
        versions: Mapping[int, str],
        *,
        noise: bool = True,
        movable: Iterable[int] = (),
    ) -> None:
        found = {
            path: _scan_crossing(flow, value, "slice") for path, value in traced.params.items()
        }
        self._params = traced.params
        self._crossings = {path: entry[0] for path, entry in found.items() if entry}
        self.axes = {path: entry[1] for path, entry in found.items() if entry}
        self._new_names: dict[str, str] = {}
        values, free = dict(traced.params), list(movable)
        stacked = (_scan_crossing(flow, flow.program.outputs[k], "stack") for k in free)
        self._returned = {entry[0] for entry in stacked if entry}
        for position, path in versions.items():
            output = flow.program.outputs[position]
            crossing, axis = _scan_crossing(flow, output, "stack") or (None, None)
            if crossing and axis == self.axes.get(path) and path not in self._new_names:
                name = self._new_names[path] = f"{path}, updated"
                values[name], self._crossings[name] = output, crossing
                free.append(position)
        constraints = reordering_constraints(traced, flow, noise=noise, movable=free)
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
            crossed -= self._returned - own
            if coupled.obstacles or crossed != own or len({s.op for s in crossed}) != 1:
                continue
            leaves = {axis: at for axis, at in coupled.leaves.items() if axis[0] in self.axes}
            updated = {(self._new_names.get(p, p), k): at for (p, k), at in leaves.items()}
            if _same(leaves | updated, coupled.leaves):
                yield dataclasses.replace(coupled, leaves=leaves)

    def is_private(self, leaves: Mapping[LeafAxis, np.ndarray]) -> bool:
        """Whether these are the positions of one of the `couplings`."""
        return any(_same(coupled.leaves, leaves) for coupled in self.couplings)

    def masked_last(self, masks: Mapping[str, np.ndarray]) -> dict[str, LayerOrder]:
        """Orders that put each layer's masked channels last, wherever layers differ in them."""

        def order_of(coupled: CoupledChannels) -> np.ndarray | None:
            votes = sum(
                self._is_masked(masks[path], path, axis)[:, places].any(axis=2).astype(int)
                for (path, axis), places in coupled.leaves.items()
                if path in masks
            )
            differ = isinstance(votes, np.ndarray) and (votes != votes[0]).any()
            return np.argsort(votes, axis=1, kind="stable") if differ else None

        return self._orders(order_of)

    def matching(self, orders: Mapping[str, LayerOrder]) -> dict[str, LayerOrder]:
        """The orders that this program needs, if some of its leaves have these.

        They differ from the given ones if the program could tell that channels have moved.
        """

        def order_of(coupled: CoupledChannels) -> np.ndarray | None:
            for (path, axis), places in coupled.leaves.items():
                if path in orders and axis in orders[path].positions:
                    channel_at = np.zeros(self._params[path].shape[axis], int)
                    channel_at[places[:, 0]] = np.arange(coupled.size)
                    order = channel_at[orders[path].positions[axis][:, places[:, 0]]]
                    return order if orders[path].stack == self.axes[path] else None
            return None

        return self._orders(order_of)

    def _orders(
        self, order_of: Callable[[CoupledChannels], np.ndarray | None]
    ) -> dict[str, LayerOrder]:
        """The order of each leaf, given that of each coupling's channels in each layer."""
        orders: dict[str, LayerOrder] = {}
        for coupled in self.couplings:
            order = order_of(coupled)
            if order is None or (order == np.arange(coupled.size)).all():
                continue
            for (path, axis), places in coupled.leaves.items():
                unmoved = np.tile(np.arange(self._params[path].shape[axis]), (len(order), 1))
                positions = orders.setdefault(path, LayerOrder(self.axes[path], {})).positions
                positions.setdefault(axis, unmoved)[:, places] = places[order]
        return orders

    def _is_masked(self, mask: np.ndarray, path: str, axis: int) -> np.ndarray:
        """For each layer and each position along an axis, whether nothing is left there."""
        moved = np.moveaxis(mask, (self.axes[path], axis), (0, 1))
        return np.asarray(~moved.any(axis=tuple(range(2, mask.ndim))))


def _same(a: Mapping[Any, np.ndarray], b: Mapping[Any, np.ndarray]) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[axis], b[axis]) for axis in a)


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
