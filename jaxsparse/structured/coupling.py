"""Which channels of a program are tied together, so that they go or move as one.

Axes that a signature gives the same index form a *class*. Concatenations, splits and reshapes tie
single positions of different classes, and the positions that end up connected are one *channel*.
Channels that run through the same classes are interchangeable, and are `CoupledChannels`.
"""

import dataclasses
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Axis, Index, IndexKind
from jaxsparse.ir.trace import Traced
from jaxsparse.structured.obstacles import Obstacle, what_it_does
from jaxsparse.structured.weight_axes import LeafAxis

Place = tuple[Value, int] | Index
"""An axis of a value, or an index of a step."""

Constraint = tuple[Place, Obstacle]
"""A place whose positions must stay as they are, and why."""

NOT_CHOSEN = Obstacle("a nested axis", "is changed instead, as heads are and not their insides")
_NESTED = Obstacle("a reshape", "merges the channels into an axis that has to stay as it is")


@dataclasses.dataclass(frozen=True, eq=False)
class CoupledChannels:
    """Channels that can stand in for one another.

    Attributes:
        size: How many there are.
        leaves: For each axis of a parameter that they run along, a matrix whose row i holds the
            positions of channel i.
        widths: For each index that was asked about, how many of its positions a channel takes.
        obstacles: What keeps them as they are. If there is nothing, they are free.
    """

    size: int
    leaves: Mapping[LeafAxis, np.ndarray]
    widths: Mapping[Index, int]
    obstacles: tuple[Obstacle, ...]


def find_couplings(
    flow: Dataflow,
    params: Mapping[str, Value],
    constraints: Iterable[Constraint],
    *,
    indices: Iterable[Index],
    sibling_indices: Iterable[Sequence[Index]] = (),
    prefer_slowest: bool,
    ignored: Collection[Value] = (),
) -> list[CoupledChannels]:
    """The couplings of channels that run through any of `indices`.

    Of the indices that are nested in one axis, only one can be a channel; the rest are fixed.

    Args:
        flow: The program.
        params: Its parameters.
        constraints: What must not change.
        indices: The indices of interest.
        sibling_indices: Further sets of indices, slowest first, of which one can be a channel.
        prefer_slowest: Whether to choose heads rather than the features of a head, if both can be.
        ignored: Values that tie nothing, as each reader may take its own channels of them.
    """
    graph = _Graph(flow, params.values(), untied_axes(flow, ignored))
    for place, obstacle in constraints:
        graph.constrain(place, obstacle)
    graph.choose(sibling_indices, prefer_slowest)
    return list(graph.couplings(params, list(indices)))


def untied_axes(flow: Dataflow, ignored: Collection[Value] = ()) -> set[tuple[Value, int]]:
    """The axes of the `ignored` values, and those along which a value only repeats itself.

    A mask that is broadcast over the heads of every layer does not tie those heads together.
    """
    untied = {(value, k) for value in ignored for k in range(value.ndim)}
    for step in flow.steps:
        varying = {
            index
            for value, axes in step.reads()
            for k, axis in enumerate(axes)
            if (value, k) not in untied or step.kind == "product"
            for index in axis.indices
        }
        untied.update(
            (value, k)
            for value, axes in step.writes()
            for k, axis in enumerate(axes)
            if not axis.joined
            and all(i.kind is IndexKind.FREE and i not in varying for i in axis.indices)
        )
    return untied


class _Graph:
    """A node for each position of each class, and the ties between them."""

    def __init__(
        self, flow: Dataflow, params: Iterable[Value], untied: Collection[tuple[Value, int]]
    ) -> None:
        self._parent: dict[Hashable, Hashable] = {}
        self._composite: list[tuple[Place, Axis]] = []
        sizes: dict[Place, int] = {(v, k): n for v in params for k, n in enumerate(v.shape)}
        for step in flow.steps:
            for value, axes in itertools.chain(step.reads(), step.writes()):
                for k, axis in enumerate(axes):
                    sizes[value, k] = value.shape[k]
                    sizes.update((index, index.size) for index in axis.indices)
                    if (value, k) in untied:
                        continue
                    if axis.is_plain:
                        self._parent[self._root(axis.indices[0])] = self._root((value, k))
                    else:
                        self._composite.append(((value, k), axis))
        roots = {self._root(place): size for place, size in sizes.items()}
        numbers = {root: number for number, root in enumerate(roots)}
        self._class = {place: numbers[self._root(place)] for place in sizes}
        self._starts = np.cumsum([0, *roots.values()])
        self._constraints: dict[int, list[Obstacle]] = {}
        self._ties = [np.zeros((2, 0), int)]
        for place, axis in self._composite:
            if axis.joined:
                self._tie(place, axis, axis.indices)

    def _root(self, place: Hashable) -> Hashable:
        while (parent := self._parent.setdefault(place, place)) != place:
            self._parent[place] = self._parent[parent]
            place = parent
        return place

    def _nodes(self, place: Place) -> slice:
        number = self._class[place]
        return slice(self._starts[number], self._starts[number + 1])

    def _tie(self, place: Place, axis: Axis, chosen: Sequence[Index]) -> None:
        for index, positions in axis.positions():
            if index in chosen:
                own = np.arange(index.size).repeat(positions.shape[1]) + self._nodes(index).start
                self._ties.append(np.stack([own, positions.ravel() + self._nodes(place).start]))

    def _channels(self) -> np.ndarray:
        """The channel of each node."""
        a, b = np.concatenate(self._ties, axis=1)
        ties = coo_array((np.ones(len(a), bool), (a, b)), shape=(self._starts[-1],) * 2)
        return connected_components(ties, directed=False)[1]

    def constrain(self, place: Place, obstacle: Obstacle) -> None:
        if place in self._class:
            self._constraints.setdefault(self._class[place], []).append(obstacle)

    def choose(self, sibling_indices: Iterable[Sequence[Index]], prefer_slowest: bool) -> None:
        """Ties each nested axis to one of its indices, if possible one that is not constrained."""
        channels = self._channels()
        fixed_nodes = np.zeros(len(channels), bool)
        for number in self._constraints:
            fixed_nodes[channels[self._starts[number] : self._starts[number + 1]]] = True

        def is_fixed(place: Place) -> bool:
            return bool(fixed_nodes[channels[self._nodes(place)]].all())

        def choose_one(indices: Sequence[Index]) -> Index:
            ordered = [i for i in indices[:: 1 if prefer_slowest else -1] if i.size > 1]
            chosen = next((index for index in ordered if not is_fixed(index)), ordered[0])
            obstacle = _NESTED if is_fixed(chosen) else NOT_CHOSEN
            for index in ordered:
                if index is not chosen:
                    self.constrain(index, obstacle)
                    fixed_nodes[channels[self._nodes(index)]] = True
            return chosen

        nested = [(place, axis) for place, axis in self._composite if not axis.joined]
        # A constraint further on should inform an earlier choice, so spread the constraints first.
        while spread := [
            member
            for place, axis in nested
            if is_fixed(place) != all(map(is_fixed, axis.indices))
            for member in (place, *axis.indices)
        ]:
            for other in spread:
                fixed_nodes[channels[self._nodes(other)]] = True
        for indices in sibling_indices:
            choose_one(indices)
        for place, axis in nested:
            self._tie(place, axis, [choose_one(axis.indices)])

    def couplings(
        self, params: Mapping[str, Value], indices: list[Index]
    ) -> Iterator[CoupledChannels]:
        channels = self._channels()
        classes = np.repeat(np.arange(len(self._starts) - 1), np.diff(self._starts))
        order = np.argsort(channels, kind="stable")
        bounds = np.cumsum([0, *np.bincount(channels)])
        asked = (c for index in indices for c in channels[self._nodes(index)].tolist())
        by_route: dict[bytes, list[np.ndarray]] = {}
        for channel in dict.fromkeys(asked):
            nodes = order[bounds[channel] : bounds[channel + 1]]
            by_route.setdefault(classes[nodes].tobytes(), []).append(nodes)
        leaf_axes = {(p, k): self._class[v, k] for p, v in params.items() for k in range(v.ndim)}
        for rows in by_route.values():
            nodes = np.stack(sorted(rows, key=lambda row: row[0]))
            route = classes[nodes[0]]
            positions = {
                c: nodes[:, route == c] - self._starts[c] for c in np.unique(route).tolist()
            }
            yield CoupledChannels(
                len(nodes),
                {leaf: positions[c] for leaf, c in leaf_axes.items() if c in positions},
                {
                    i: positions[self._class[i]].shape[1]
                    for i in indices
                    if self._class[i] in positions
                },
                tuple(dict.fromkeys(o for c in positions for o in self._constraints.get(c, ()))),
            )


CLOSED_OVER = "uses a closed-over or computed array in the place of a leaf of the params"
"""The one reason that users can remove, and so the one that they are warned of."""

# These make arrays from nothing, so unread channels of their results cost next to nothing.
_GENERATORS = frozenset({"iota", "random_bits"})


def removal_constraints(
    traced: Traced, flow: Dataflow, data: Collection[Value], maskable: Collection[Index]
) -> Iterator[Constraint]:
    """The places where a channel stays needed although the `maskable` indices are masked for it."""
    yield from _ends(traced, flow)
    for step in flow.steps:
        for index in step.signature.indices:
            if index.kind is IndexKind.FREE or index in maskable or step.op.name in _GENERATORS:
                continue
            is_layer = step.kind == "product" and any(v not in data for v in step.operands[:2])
            is_weight = is_layer and index.kind is IndexKind.SUMMED
            yield (
                index,
                Obstacle(step.op.place, CLOSED_OVER if is_weight else what_it_does(step, index)),
            )


def reordering_constraints(
    traced: Traced, flow: Dataflow, *, noise: bool = True, movable: Collection[int] = ()
) -> Iterator[Constraint]:
    """The places where the order of the channels matters.

    Args:
        traced: The model.
        flow: Its steps.
        noise: Whether the order of random draws matters.
        movable: The positions of the outputs whose order does not.
    """
    yield from _ends(traced, flow, movable)
    for step in flow.steps:
        if step.op.name == "random_bits" and not noise:
            continue
        for index in step.signature.indices:
            if index.kind is IndexKind.FIXED:
                yield index, Obstacle(step.op.place, what_it_does(step, index))
        yield from _constants(step)


def _ends(traced: Traced, flow: Dataflow, movable: Collection[int] = ()) -> Iterator[Constraint]:
    outputs = [value for k, value in enumerate(flow.program.outputs) if k not in movable]
    for verb, values in (("takes", traced.args), ("returns", outputs)):
        for value in values:
            for axis in range(value.ndim):
                yield (value, axis), Obstacle("fn", f"{verb} these channels")


def _constants(step: Step) -> Iterator[Constraint]:
    for value in step.operands:
        if value.is_constant:
            array = value.known_array if value.ndim else None
            for axis in range(value.ndim):
                if array is None or (array != np.roll(array, 1, axis)).any():
                    yield (value, axis), Obstacle(step.op.place, CLOSED_OVER)
