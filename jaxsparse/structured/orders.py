"""Letting each layer of a `scan`, each group and each expert lose channels of its own.

They share one program, so they have to keep the same positions. But channels that never leave a
layer, such as its heads, can be reordered in that layer alone, until the dead ones of all layers
line up. The same holds for the channels of a convolution's group, and so on.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.core.sharding import is_traced
from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.positions import NONE, compact
from jaxsparse.ir.signature import is_known
from jaxsparse.ir.trace import Traced
from jaxsparse.structured.blocks import Blocks, block_axis, find_blocks
from jaxsparse.structured.coupling import (
    CoupledChannels,
    find_outer_and_inner,
    reordering_constraints,
)
from jaxsparse.structured.scanned_layers import ScannedLayers
from jaxsparse.structured.weight_axes import LeafAxis


@dataclasses.dataclass(frozen=True, eq=False)
class ChannelOrder:
    """The new order of a leaf's entries.

    Attributes:
        positions: For some axes, an array that broadcasts to the leaf's shape, and that gives each
            new entry's old position along that axis.
    """

    positions: Mapping[int, np.ndarray]

    def apply(self, array: Any) -> Any:
        """The leaf, or an array that broadcasts to its shape, in the new order."""
        unmoved = np.indices(array.shape, sparse=True)
        index = (
            self.positions.get(k, own) if own.size > 1 else own for k, own in enumerate(unmoved)
        )
        return (array if is_traced(array) else np.asarray(array))[tuple(index)]

    def then(self, later: "ChannelOrder") -> "ChannelOrder":
        """Both orders as one."""
        moved = {axis: later.apply(old) for axis, old in self.positions.items()}
        return ChannelOrder({k: compact(old) for k, old in {**later.positions, **moved}.items()})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChannelOrder) and _same(self.positions, other.positions)


@dataclasses.dataclass(frozen=True, eq=False)
class Reorderable:
    """Coupled channels of which there are several independent copies, one in each layer, say.

    Attributes:
        size: The number of channels in each copy.
        leaves: For each axis of a leaf, a matrix whose row i holds the positions of channel i.
        labels: For each of those axes, an array that broadcasts to the leaf's shape, and that
            holds `copy * size + channel`, or `NONE`.
        stacks: The scanned axis of each leaf, if each layer has copies of its own.
        has_blocks: Whether each group or expert has.
    """

    size: int
    leaves: Mapping[LeafAxis, np.ndarray]
    labels: Mapping[LeafAxis, np.ndarray]
    stacks: Mapping[str, int]
    has_blocks: bool

    @property
    def num_copies(self) -> int:
        return int(next(iter(self.labels.values())).max()) // self.size + 1

    def leaf_orders(self, order: np.ndarray) -> Iterator[tuple[str, ChannelOrder]]:
        """How the leaves move, given a row of old channels in their new order for each copy."""
        for (path, axis), labels in self.labels.items():
            places, column = self.leaves[path, axis], np.zeros(labels.shape[axis], int)
            column[places] = np.arange(places.shape[1])
            old = places[order.ravel()[labels], _laid(column, axis, labels.ndim)]
            unmoved = _laid(np.arange(len(column)), axis, labels.ndim)
            yield path, ChannelOrder({axis: np.where(labels == NONE, unmoved, old)})


class Reorderings:
    """The channels that each layer, group or expert of a program may order as it likes.

    Args:
        traced: The model.
        flow: Its steps.
        paths: The leaves of interest.
        versions: The outputs that replace a leaf, by position. They may move as that leaf does.
        noise: Whether the order of random draws matters.
        movable: The positions of further outputs, whose channels may come in any order.
    """

    def __init__(
        self,
        traced: Traced,
        flow: Dataflow,
        paths: Iterable[str],
        versions: Mapping[int, str],
        *,
        noise: bool = True,
        movable: Iterable[int] = (),
    ) -> None:
        self._found: list[Reorderable] = []
        if not all(is_known(*value.shape) for value in traced.args):
            return  # Positions along a symbolic axis cannot be listed.
        outputs, updates = flow.program.outputs, {path: k for k, path in versions.items()}
        self._params, self._new_names = traced.params, {p: f"{p}, updated" for p in updates}
        self._values = {
            **self._params,
            **{self._new_names[p]: outputs[updates[p]] for p in updates},
        }
        movable = list(movable)
        self._layers = ScannedLayers(flow, self._values, (outputs[k] for k in movable))
        outer, inner = find_outer_and_inner(
            flow,
            self._values,
            reordering_constraints(
                traced, flow, noise=noise, movable=[*movable, *updates.values()]
            ),
            through=[(self._params[p], k) for p in paths for k in range(self._params[p].ndim)],
        )
        for coupled in outer + inner:
            if not coupled.obstacles and coupled.size > 1:
                blocks = find_blocks(flow, coupled)
                self._add(coupled, blocks, self._layers.is_private(coupled), coupled in inner)
        # Blocks are numbered as they lie once each layer has its order.
        self._found.sort(key=lambda each: each.has_blocks)

    def _add(
        self, coupled: CoupledChannels, blocks: Blocks | None, is_private: bool, is_inner: bool
    ) -> None:
        if not blocks and (is_inner or not is_private):
            return
        stacks = {path: self._layers.axes[path] for path, _ in coupled.leaves if is_private}
        count = 1 + max(numbers.max() for numbers in blocks.values()) if blocks else 1
        labels = {}
        for (path, axis), places in coupled.leaves.items():
            value = self._values[path]
            copy = np.zeros((1,) * value.ndim, int)
            if is_private:
                copy = count * _laid(np.arange(value.shape[stacks[path]]), stacks[path], value.ndim)
            if blocks and (k := block_axis(blocks, value, axis)) is not None:
                copy = copy + _laid(blocks[value, k], k, value.ndim)
            channels = channel_labels(places, axis, value.shape)
            labels[path, axis] = np.where(channels == NONE, NONE, copy * coupled.size + channels)
        own = {axis: array for axis, array in labels.items() if axis[0] in self._params}
        updated = {(self._new_names.get(path, path), k): array for (path, k), array in own.items()}
        if _same(own | updated, labels):
            leaves = {axis: coupled.leaves[axis] for axis in own}
            self._found.append(Reorderable(coupled.size, leaves, own, stacks, bool(blocks)))

    def of(self, coupled: CoupledChannels) -> Reorderable | None:
        """The copies of these very channels, if there are several."""
        return next((each for each in self._found if _same(each.leaves, coupled.leaves)), None)

    def masked_last(self, masks: Mapping[str, np.ndarray]) -> dict[str, ChannelOrder]:
        """Orders that put each copy's masked channels last, wherever copies differ in them."""

        def order_of(each: Reorderable, so_far: Mapping[str, ChannelOrder]) -> np.ndarray | None:
            votes = np.zeros(each.num_copies * each.size, int)
            for (path, _), labels in each.labels.items():
                if path in masks:
                    left = np.asarray(masks[path].any(repeated_axes(labels), keepdims=True))
                    if path in so_far:
                        left = so_far[path].apply(left)
                    empty, full = (sum_by_label(x, labels, len(votes)) for x in (~left, left))
                    # The rows of a grouped kernel meet columns that are masked for other reasons.
                    votes += full == 0 if each.has_blocks else empty > 0
            rows = votes.reshape(-1, each.size)
            if (rows == rows[0]).all() or (each.has_blocks and not rows.any(axis=1).all()):
                return None
            return np.argsort(rows, axis=1, kind="stable")

        return self._orders(order_of)

    def matching(self, orders: Mapping[str, ChannelOrder]) -> dict[str, ChannelOrder]:
        """The orders that this program needs, if some of its leaves have these.

        They differ from the given ones if the program could tell that channels have moved.
        """

        def order_of(each: Reorderable, _: object) -> np.ndarray | None:
            for (path, axis), labels in each.labels.items():
                if path in orders and axis in orders[path].positions:
                    new, old = np.broadcast_arrays(labels, orders[path].apply(labels))
                    order = np.zeros(each.num_copies * each.size, int)
                    order[new[new != NONE]] = old[new != NONE] % each.size
                    return order.reshape(-1, each.size)
            return None

        return self._orders(order_of)

    def _orders(
        self, order_of: Callable[[Reorderable, Mapping[str, ChannelOrder]], np.ndarray | None]
    ) -> dict[str, ChannelOrder]:
        """The order of each leaf, given that of the channels in each copy."""
        orders: dict[str, ChannelOrder] = {}
        for each in self._found:
            order = order_of(each, orders)
            if order is not None and (order != np.arange(each.size)).any():
                for path, later in each.leaf_orders(order):
                    orders[path] = orders.get(path, ChannelOrder({})).then(later)
        return orders


def channel_labels(places: np.ndarray, axis: int, shape: tuple[int, ...]) -> np.ndarray:
    """The channel at each position along an axis, in an array that broadcasts to this shape."""
    channels = np.full(shape[axis], NONE)
    channels[places] = np.arange(len(places))[:, None]
    return _laid(channels, axis, len(shape))


def repeated_axes(labels: np.ndarray) -> tuple[int, ...]:
    """The axes of a leaf along which its labels do not change."""
    return tuple(axis for axis, size in enumerate(labels.shape) if size == 1)


def sum_by_label(array: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The sum of the entries that have each of `count` labels."""
    array, labels = np.broadcast_arrays(array, labels)
    return np.bincount(labels[labels != NONE], array[labels != NONE], count)


def _laid(vector: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    return np.expand_dims(vector, other_axes(ndim, [axis]))


def _same(a: Mapping[Any, np.ndarray], b: Mapping[Any, np.ndarray]) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[axis], b[axis]) for axis in a)
