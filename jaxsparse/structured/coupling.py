"""Which channels of a program are tied together, so that they go or move as one.

Axes that a signature gives the same index form a *class*. Concatenations, splits and reshapes tie
single positions of different classes, and the positions that end up connected are one *channel*.
Channels that run through the same classes are interchangeable, and are `CoupledChannels`.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxsparse.core.messages import some
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.program import Op, Value
from jaxsparse.ir.signature import Axis, Index, IndexKind
from jaxsparse.ir.trace import Traced
from jaxsparse.structured.obstacles import Obstacle, what_it_does
from jaxsparse.structured.weight_axes import LeafAxis

Place = tuple[Value, int] | Index
"""An axis of a value, or an index of a step."""

Constraint = tuple[Place, Obstacle]
"""A place whose positions must stay as they are, and why."""

NOT_CHOSEN = "has these channels on one axis with others, and only those can change"
"""The reason that the features of a head stay, for one."""

_MERGED = "merges the channels into an axis that has to stay as it is"
_OUTER = Obstacle("an outer index", "is a channel already")


@dataclasses.dataclass(frozen=True, eq=False)
class CoupledChannels:
    """Channels that can stand in for one another.

    Attributes:
        size: How many there are.
        leaves: For each axis of a parameter that they run along, a matrix whose row i holds the
            positions of channel i.
        places: The same matrix for every axis and index of the program that they run along.
        regrouped_by: The operations that split or join them, and then those that reshape them.
        obstacles: What keeps them as they are. If there is nothing, they are free.
    """

    size: int
    leaves: Mapping[LeafAxis, np.ndarray]
    places: Mapping[Place, np.ndarray]
    regrouped_by: tuple[Op, ...]
    obstacles: tuple[Obstacle, ...]

    @property
    def regrouping(self) -> str:
        """Where users can find the first few operations that regroup them."""
        return some(dict.fromkeys(op.place for op in self.regrouped_by), 2)


def parts_of_layers(couplings: Sequence[CoupledChannels]) -> list[CoupledChannels]:
    """Those that the program has split from others which run through the same leaves."""
    counts = collections.Counter(frozenset(coupled.leaves) for coupled in couplings)
    return [each for each in couplings if counts[frozenset(each.leaves)] > 1 and each.regrouped_by]


def find_couplings(
    flow: Dataflow,
    params: Mapping[str, Value],
    constraints: Iterable[Constraint],
    *,
    through: Iterable[Place],
    sibling_indices: Iterable[Sequence[Index]] = (),
    prefer_slowest: bool,
    ignored: Collection[Value] = (),
) -> list[CoupledChannels]:
    """The couplings of channels that run through some places.

    Of the indices that are nested in one axis, only one can be a channel; the rest are fixed.

    Args:
        flow: The program.
        params: Its parameters.
        constraints: What must not change.
        through: The places of interest.
        sibling_indices: Further sets of indices, slowest first, of which one can be a channel.
        prefer_slowest: Whether to choose heads rather than the features of a head, if both can be.
        ignored: Values that tie nothing, as each reader may take its own channels of them.
    """
    graph = _Graph(flow, params.values(), untied_axes(flow, ignored))
    for place, obstacle in constraints:
        graph.constrain(place, obstacle)
    graph.choose(sibling_indices, prefer_slowest)
    return list(graph.couplings(params, through))


def find_outer_and_inner(
    flow: Dataflow, params: Mapping[str, Value], constraints: Iterable[Constraint], **options: Any
) -> tuple[list[CoupledChannels], list[CoupledChannels]]:
    """The couplings of the slowest indices, and then those of the next slowest.

    The first has the groups of a convolution or of grouped-query attention, and the second has the
    channels or the query heads inside those. The options are those of `find_couplings`.
    """
    constraints = list(constraints)
    outer = find_couplings(flow, params, constraints, prefer_slowest=True, **options)
    free = [(c.size, p, at) for c in outer if not c.obstacles for p, at in c.places.items()]
    if all(at.shape[1] == 1 for *_, at in free):
        return outer, []
    constraints += [(place, _OUTER) for size, place, _ in free if _length(place) == size]
    inner = find_couplings(flow, params, constraints, prefer_slowest=True, **options)
    return outer, [coupled for coupled in inner if _OUTER not in coupled.obstacles]


def _length(place: Place) -> int:
    return place.size if isinstance(place, Index) else place[0].shape[place[1]]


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
        self._ops = {index: step.op for step in flow.steps for index in step.signature.indices}
        places: list[Place] = [(value, k) for value in params for k in range(value.ndim)]
        for step in flow.steps:
            for value, axes in itertools.chain(step.reads(), step.writes()):
                for k, axis in enumerate(axes):
                    places += [(value, k), *axis.indices]
                    if (value, k) in untied:
                        continue
                    if axis.is_plain:
                        self._unite(axis.indices[0], (value, k))
                    else:
                        self._composite.append(((value, k), axis))
        self._nested = [(place, axis) for place, axis in self._composite if not axis.joined]
        self._unite_factors()
        members = collections.defaultdict(list)
        for place in dict.fromkeys(places):
            members[self._root(place)].append(place)
        self._members = list(members.values())
        self._class = {place: number for number, own in enumerate(self._members) for place in own}
        self._starts = np.cumsum([0, *(_length(own[0]) for own in self._members)])
        self._constraints: dict[int, list[Obstacle]] = {}
        self._ties = [np.zeros((2, 0), int)]
        for place, axis in self._composite:
            if axis.joined:
                self._tie(place, axis, axis.indices)

    def _unite(self, a: Hashable, b: Hashable) -> bool:
        """Puts two places in one class, and says whether they were apart."""
        a, b = self._root(a), self._root(b)
        self._parent[a] = b
        return a != b

    def _unite_factors(self) -> None:
        """A batch that is merged with the heads is the same batch once it is split off again."""
        has_changed = True
        while has_changed:
            has_changed, first = False, {}  # type: ignore[var-annotated]
            for place, axis in self._nested:
                stride = 1
                for index in axis.indices[::-1]:
                    factor = self._root(place), stride, index.size
                    has_changed |= self._unite(index, first.setdefault(factor, index))
                    stride *= index.size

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
        fixed_by = np.full(len(channels), -1)  # For each channel, a class with a constraint.
        for number in self._constraints:
            fixed_by[channels[self._starts[number] : self._starts[number + 1]]] = number

        def is_fixed(place: Place) -> bool:
            return bool((fixed_by[channels[self._nodes(place)]] >= 0).all())

        def causes(place: Place) -> list[Obstacle]:
            return self._constraints[fixed_by[channels[self._nodes(place)][0]]][:2]

        def fix(place: Place, *obstacles: Obstacle) -> None:
            for obstacle in obstacles:
                self.constrain(place, obstacle)
            fixed_by[channels[self._nodes(place)]] = self._class[place]

        def choose_one(indices: Sequence[Index]) -> Index:
            ordered = [i for i in indices[:: 1 if prefer_slowest else -1] if i.size > 1]
            chosen = next((index for index in ordered if not is_fixed(index)), ordered[0])
            for index in () if is_fixed(chosen) else ordered:
                if index is not chosen:
                    fix(index, Obstacle(self._ops[index].place, NOT_CHOSEN))
            return chosen

        # A constraint further on should inform an earlier choice, so spread the constraints first.
        while uneven := [
            (place, axis)
            for place, axis in self._nested
            if is_fixed(place) != all(map(is_fixed, axis.indices))
        ]:
            for place, axis in uneven:
                if not is_fixed(place):
                    fix(place, *causes(axis.indices[0]))
                for index in itertools.filterfalse(is_fixed, axis.indices):
                    fix(index, *causes(place), Obstacle(self._ops[index].place, _MERGED))
        for indices in sibling_indices:
            choose_one(indices)
        for place, axis in self._nested:
            self._tie(place, axis, [choose_one(axis.indices)])

    def couplings(
        self, params: Mapping[str, Value], through: Iterable[Place]
    ) -> Iterator[CoupledChannels]:
        channels = self._channels()
        classes = np.repeat(np.arange(len(self._starts) - 1), np.diff(self._starts))
        order = np.argsort(channels, kind="stable")
        bounds = np.cumsum([0, *np.bincount(channels)])
        distinct = {self._class[place]: place for place in through}.values()
        asked = (c for place in distinct for c in channels[self._nodes(place)].tolist())
        by_route: dict[bytes, list[np.ndarray]] = {}
        for channel in dict.fromkeys(asked):
            nodes = order[bounds[channel] : bounds[channel + 1]]
            by_route.setdefault(classes[nodes].tobytes(), []).append(nodes)
        leaf_axes = {(p, k): self._class[v, k] for p, v in params.items() for k in range(v.ndim)}
        joined = [(place, axis) for place, axis in self._composite if axis.joined]
        regroupings = [
            (self._class[place], self._ops[axis.indices[0]])
            for place, axis in joined + self._nested
        ]
        for rows in by_route.values():
            nodes = np.stack(sorted(rows, key=lambda row: row[0]))
            route = classes[nodes[0]]
            positions = {
                c: nodes[:, route == c] - self._starts[c] for c in np.unique(route).tolist()
            }
            yield CoupledChannels(
                len(nodes),
                {leaf: positions[c] for leaf, c in leaf_axes.items() if c in positions},
                {place: at for c, at in positions.items() for place in self._members[c]},
                tuple(op for c, op in regroupings if c in positions),
                tuple(dict.fromkeys(o for c in positions for o in self._constraints.get(c, ()))),
            )


CLOSED_OVER = "uses a closed-over or computed array in the place of a leaf of the params"
"""A reason that users can remove, by passing every weight in the params."""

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
