"""The graph in which the positions of one channel are connected.

Axes that a signature gives the same index form a *class*, which has a node for each position.
Concatenations, splits and reshapes tie single nodes of different classes, and the nodes that end up
connected are one *channel*.
"""

import collections
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.obstacles import Obstacle
from jaxsparse.ir.program import Op, Value
from jaxsparse.ir.signature import Axis, Index, IndexKind

Place = tuple[Value, int] | Index
"""An axis of a value, or an index of a step."""

_NOT_CHOSEN = "has these channels on an axis such as (heads, head_dim), where only one can change"
_MERGED = "merges the channels into an axis that has to stay as it is"
_FREE = -1


def length_of(place: Place) -> int:
    """How many positions a place has."""
    if isinstance(place, Index):
        return place.size
    value, axis = place
    return value.shape[axis]


def untied_axes(flow: Dataflow, ignored: Collection[Value] = ()) -> set[tuple[Value, int]]:
    """The axes of the `ignored` values, and those along which a value only repeats itself.

    A mask that is broadcast over the heads of every layer does not tie those heads together.
    """
    untied: set[tuple[Value, int]] = set()
    for value in ignored:
        untied.update((value, k) for k in range(value.ndim))
    for step in flow.steps:
        varying: set[Index] = set()
        for value, axes in step.reads():
            for k, axis in enumerate(axes):
                if (value, k) not in untied or step.kind == "matmul":
                    varying.update(axis.indices)
        for value, axes in step.writes():
            for k, axis in enumerate(axes):
                is_free = all(index.kind is IndexKind.FREE for index in axis.indices)
                if is_free and not axis.joined and varying.isdisjoint(axis.indices):
                    untied.add((value, k))
    return untied


class _DisjointSets:
    """Union-find, to which an item is added when it is first seen."""

    def __init__(self) -> None:
        self._parent: dict[Hashable, Hashable] = {}

    def root(self, item: Hashable) -> Hashable:
        parent = self._parent.setdefault(item, item)
        while parent != item:
            self._parent[item] = self._parent[parent]
            item = parent
            parent = self._parent[item]
        return item

    def unite(self, first: Hashable, second: Hashable) -> bool:
        """Puts two items in one set, and says whether they were apart."""
        first = self.root(first)
        second = self.root(second)
        self._parent[first] = second
        return first != second


class AxisClasses:
    """The classes of a program's axes and indices, and their nodes, which are numbered in a row.

    Attributes:
        members: The places in each class.
        class_of: The class of each place.
        starts: The first node of each class, and then the number of nodes.
        joined: The axes that are several indices end to end.
        nested: The axes that run over several indices.
        op_of: The operation that each index belongs to.
    """

    def __init__(
        self, flow: Dataflow, params: Iterable[Value], untied: Collection[tuple[Value, int]]
    ) -> None:
        self.joined: list[tuple[Place, Axis]] = []
        self.nested: list[tuple[Place, Axis]] = []
        self.op_of: dict[Index, Op] = {}
        self._sets = _DisjointSets()
        places: list[Place] = []
        for value in params:
            places += [(value, k) for k in range(value.ndim)]
        for step in flow.steps:
            self.op_of.update(dict.fromkeys(step.signature.indices, step.op))
            for value, axes in (*step.reads(), *step.writes()):
                for k, axis in enumerate(axes):
                    places += [(value, k), *axis.indices]
                    if (value, k) not in untied:
                        self._add((value, k), axis)
        self._unite_factors()

        by_root = collections.defaultdict(list)
        for place in dict.fromkeys(places):
            by_root[self._sets.root(place)].append(place)
        self.members: list[list[Place]] = list(by_root.values())
        self.class_of: dict[Place, int] = {}
        for number, members in enumerate(self.members):
            self.class_of.update(dict.fromkeys(members, number))
        lengths = [length_of(members[0]) for members in self.members]
        self.starts = np.cumsum([0, *lengths])

    def nodes(self, place: Place) -> slice:
        number = self.class_of[place]
        return slice(self.starts[number], self.starts[number + 1])

    def _add(self, place: Place, axis: Axis) -> None:
        if axis.is_plain:
            self._sets.unite(axis.indices[0], place)
        elif axis.joined:
            self.joined.append((place, axis))
        else:
            self.nested.append((place, axis))

    def _unite_factors(self) -> None:
        """A batch that is merged with the heads is the same batch once it is split off again."""
        has_changed = True
        while has_changed:
            has_changed = False
            first_with: dict[Hashable, Index] = {}
            for place, axis in self.nested:
                stride = 1
                for index in reversed(axis.indices):
                    factor = (self._sets.root(place), stride, index.size)
                    has_changed |= self._sets.unite(index, first_with.setdefault(factor, index))
                    stride *= index.size


class ChannelGraph:
    """The ties between the nodes of some classes, and the obstacles to changing each class.

    Of the indices that are nested in one axis, only one can be a channel; the rest are fixed.

    Args:
        classes: The nodes.
        constraints: The places that must not change, and why.
        sibling_indices: Further sets of indices, slowest first, of which one can be a channel.
        prefer_slowest: Whether to choose heads rather than the features of a head, if both can be.

    Attributes:
        obstacles: Those of each class that has any.
    """

    def __init__(
        self,
        classes: AxisClasses,
        constraints: Iterable[tuple[Place, Obstacle]],
        sibling_indices: Iterable[Sequence[Index]],
        *,
        prefer_slowest: bool,
    ) -> None:
        self._classes = classes
        self._prefer_slowest = prefer_slowest
        self._ties = [np.zeros((2, 0), int)]
        for place, axis in classes.joined:
            self._tie(place, axis, axis.indices)
        self.obstacles: dict[int, list[Obstacle]] = {}
        for place, obstacle in constraints:
            if place in classes.class_of:
                self.obstacles.setdefault(classes.class_of[place], []).append(obstacle)

        # While indices are chosen, a channel is what the joined axes alone connect.
        self._channel_of = self._components()
        self._fixed_by = np.full(len(self._channel_of), _FREE)  # A class with an obstacle.
        for number in self.obstacles:
            self._fixed_by[self._channels(classes.members[number][0])] = number
        # A constraint further on should inform an earlier choice, so spread the constraints first.
        self._spread_constraints()
        for indices in sibling_indices:
            self._choose_one(indices)
        for place, axis in classes.nested:
            self._tie(place, axis, [self._choose_one(axis.indices)])
        self._channel_of = self._components()

    def couplings(self, through: Iterable[Place]) -> Iterator[dict[int, np.ndarray]]:
        """The channels through some places, in sets that run through the same classes.

        Yields:
            For each class of a set, a matrix whose row i holds the positions of channel i.
        """
        starts = self._classes.starts
        class_of_node = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        nodes_by_channel = np.argsort(self._channel_of, kind="stable")
        bounds = np.cumsum([0, *np.bincount(self._channel_of)])
        one_per_class = {self._classes.class_of[place]: place for place in through}
        asked = []
        for place in one_per_class.values():
            asked += self._channels(place).tolist()

        by_route: dict[bytes, list[np.ndarray]] = {}
        for channel in dict.fromkeys(asked):
            nodes = nodes_by_channel[bounds[channel] : bounds[channel + 1]]
            by_route.setdefault(class_of_node[nodes].tobytes(), []).append(nodes)
        for rows in by_route.values():
            nodes = np.stack(sorted(rows, key=lambda row: row[0]))
            route = class_of_node[nodes[0]]
            yield {n: nodes[:, route == n] - starts[n] for n in np.unique(route).tolist()}

    def _tie(self, place: Place, axis: Axis, chosen: Sequence[Index]) -> None:
        """Connects each position of the chosen indices to the positions of the axis with it."""
        for index, positions in axis.positions():
            if index in chosen:
                own = np.arange(index.size).repeat(positions.shape[1])
                index_nodes = self._classes.nodes(index).start + own
                axis_nodes = self._classes.nodes(place).start + positions.ravel()
                self._ties.append(np.stack([index_nodes, axis_nodes]))

    def _components(self) -> np.ndarray:
        """The channel of each node."""
        first, second = np.concatenate(self._ties, axis=1)
        count = self._classes.starts[-1]
        edges = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
        _, channels = connected_components(edges, directed=False)
        return channels

    def _channels(self, place: Place) -> np.ndarray:
        return self._channel_of[self._classes.nodes(place)]

    def _is_fixed(self, place: Place) -> bool:
        return bool((self._fixed_by[self._channels(place)] != _FREE).all())

    def _causes(self, place: Place) -> list[Obstacle]:
        """The first few reasons that a place is fixed."""
        return self.obstacles[self._fixed_by[self._channels(place)[0]]][:2]

    def _fix(self, place: Place, obstacles: Sequence[Obstacle]) -> None:
        number = self._classes.class_of[place]
        self.obstacles.setdefault(number, []).extend(obstacles)
        self._fixed_by[self._channels(place)] = number

    def _spread_constraints(self) -> None:
        """Makes a nested axis fixed exactly if all its indices are."""
        while True:
            uneven = []
            for place, axis in self._classes.nested:
                if self._is_fixed(place) != all(map(self._is_fixed, axis.indices)):
                    uneven.append((place, axis))
            if not uneven:
                return
            for place, axis in uneven:
                if not self._is_fixed(place):
                    self._fix(place, self._causes(axis.indices[0]))
                for index in axis.indices:
                    if not self._is_fixed(index):
                        merge = Obstacle(self._classes.op_of[index].place, _MERGED)
                        self._fix(index, [*self._causes(place), merge])

    def _choose_one(self, indices: Sequence[Index]) -> Index:
        """The index that is to be the channel, if possible a free one. Its siblings get fixed."""
        ordered = [index for index in indices if index.size > 1]
        if not self._prefer_slowest:
            ordered.reverse()
        free = [index for index in ordered if not self._is_fixed(index)]
        if not free:
            return ordered[0]
        for index in ordered:
            if index is not free[0]:
                place = self._classes.op_of[index].place
                self._fix(index, [Obstacle(place, _NOT_CHOSEN, "inner axis")])
        return free[0]
