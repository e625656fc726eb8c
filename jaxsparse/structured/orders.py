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
from jaxsparse.ir.coupling.blocks import Blocks, block_axis, find_blocks
from jaxsparse.ir.coupling.channels import (
    CoupledChannels,
    find_outer_and_inner,
)
from jaxsparse.ir.coupling.constraints import reordering_constraints
from jaxsparse.ir.coupling.scanned_layers import ScannedLayers
from jaxsparse.ir.coupling.weight_axes import LeafAxis
from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.positions import NONE, compact
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import is_known
from jaxsparse.ir.trace import Traced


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
        index = list(np.indices(array.shape, sparse=True))
        for axis, old in self.positions.items():
            if index[axis].size > 1:
                index[axis] = old
        array = array if is_traced(array) else np.asarray(array)
        return array[tuple(index)]

    def then(self, later: "ChannelOrder") -> "ChannelOrder":
        """Both orders as one."""
        positions = dict(later.positions)
        for axis, old in self.positions.items():
            positions[axis] = later.apply(old)
        return ChannelOrder({axis: compact(old) for axis, old in positions.items()})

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
            places = self.leaves[path, axis]
            column = np.zeros(labels.shape[axis], int)  # Which of its channel's positions each is.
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
        self._params = traced.params
        self._values = dict(traced.params)
        self._updated_names = {}
        outputs = flow.program.outputs
        updates = {path: position for position, path in versions.items()}
        for path, position in updates.items():
            self._updated_names[path] = f"{path}, updated"
            self._values[f"{path}, updated"] = outputs[position]
        movable = list(movable)
        self._layers = ScannedLayers(flow, self._values, [outputs[k] for k in movable])

        unordered = [*movable, *updates.values()]
        constraints = reordering_constraints(traced, flow, noise=noise, movable=unordered)
        through = []
        for path in paths:
            value = traced.params[path]
            through += [(value, axis) for axis in range(value.ndim)]
        outer, inner = find_outer_and_inner(flow, self._values, constraints, through=through)
        for coupled in outer + inner:
            if coupled.obstacles or coupled.size == 1:
                continue
            blocks = find_blocks(flow, coupled)
            is_private = self._layers.is_private(coupled)
            if blocks or (is_private and coupled not in inner):
                self._add(coupled, blocks, is_private)
        # Blocks are numbered as they lie once each layer has its order.
        self._found.sort(key=lambda each: each.has_blocks)

    def _add(self, coupled: CoupledChannels, blocks: Blocks | None, is_private: bool) -> None:
        stacks = {}
        if is_private:
            stacks = {path: self._layers.axes[path] for path, _ in coupled.leaves}
        labels = {}
        for (path, axis), places in coupled.leaves.items():
            value = self._values[path]
            copy = _copy_labels(value, axis, stacks.get(path), blocks)
            channels = channel_labels(places, axis, value.shape)
            labels[path, axis] = np.where(channels == NONE, NONE, copy * coupled.size + channels)

        # The new version of a leaf has to move just as the leaf does.
        own = {axis: array for axis, array in labels.items() if axis[0] in self._params}
        expected = dict(own)
        for (path, axis), array in own.items():
            if path in self._updated_names:
                expected[self._updated_names[path], axis] = array
        if _same(expected, labels):
            leaves = {axis: coupled.leaves[axis] for axis in own}
            self._found.append(Reorderable(coupled.size, leaves, own, stacks, bool(blocks)))

    def of(self, coupled: CoupledChannels) -> Reorderable | None:
        """The copies of these very channels, if there are several."""
        for each in self._found:
            if _same(each.leaves, coupled.leaves):
                return each
        return None

    def masked_last(self, masks: Mapping[str, np.ndarray]) -> dict[str, ChannelOrder]:
        """Orders that put each copy's masked channels last, wherever copies differ in them."""

        def order_of(each: Reorderable, so_far: Mapping[str, ChannelOrder]) -> np.ndarray | None:
            votes = np.zeros(each.num_copies * each.size, int)
            for (path, _), labels in each.labels.items():
                if path not in masks:
                    continue
                is_kept = np.asarray(masks[path].any(repeated_axes(labels), keepdims=True))
                if path in so_far:
                    is_kept = so_far[path].apply(is_kept)
                if each.has_blocks:
                    # The rows of a grouped kernel meet columns that are masked for other reasons.
                    votes += sum_by_label(is_kept, labels, len(votes)) == 0
                else:
                    votes += sum_by_label(~is_kept, labels, len(votes)) > 0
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


def _copy_labels(value: Value, axis: int, stack: int | None, blocks: Blocks | None) -> np.ndarray:
    """The copy, by layer and then by block, of the channels along an axis of a leaf."""
    copy = np.zeros((1,) * value.ndim, int)
    if stack is not None:
        copy = _laid(np.arange(value.shape[stack]), stack, value.ndim)
    if blocks:
        copy = copy * (1 + max(numbers.max() for numbers in blocks.values()))
        place = block_axis(blocks, value, axis)
        if place is not None:
            copy = copy + _laid(blocks[value, place], place, value.ndim)
    return copy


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
