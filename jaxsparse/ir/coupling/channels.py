"""Which channels of a program are tied together, so that they go or move as one."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from jaxsparse.core.messages import some
from jaxsparse.ir.coupling.constraints import Constraint
from jaxsparse.ir.coupling.graph import AxisClasses, ChannelGraph, Place, length_of, untied_axes
from jaxsparse.ir.coupling.weight_axes import LeafAxis
from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.obstacles import Obstacle
from jaxsparse.ir.program import Op, Value
from jaxsparse.ir.signature import Index

_OUTER = Obstacle("an outer index", "is a channel already")


@dataclasses.dataclass(frozen=True, eq=False)
class CoupledChannels:
    """Channels that run through the same axes, and so can stand in for one another.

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

    @functools.cached_property
    def value_axes(self) -> dict[tuple[Value, int], np.ndarray]:
        """Those of the `places` that are axes of values."""
        return {place: at for place, at in self.places.items() if not isinstance(place, Index)}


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
    prefer_slowest: bool,
) -> list[CoupledChannels]:
    """The couplings of channels that run through some places.

    Of the indices that are nested in one axis, only one can be a channel; the rest are fixed.

    Args:
        flow: The program.
        params: Its parameters.
        constraints: What must not change.
        through: The places of interest.
        prefer_slowest: Whether to choose heads rather than the features of a head, if both can be.
    """
    classes = AxisClasses(flow, params.values(), untied_axes(flow))
    graph = ChannelGraph(classes, constraints, (), prefer_slowest=prefer_slowest)
    return _couplings(classes, graph, params, through)


def find_outer_and_inner(
    flow: Dataflow,
    params: Mapping[str, Value],
    constraints: Iterable[Constraint],
    *,
    through: Sequence[Place],
    sibling_indices: Sequence[Sequence[Index]] = (),
    ignored: Collection[Value] = (),
) -> tuple[list[CoupledChannels], list[CoupledChannels]]:
    """The couplings of the slowest indices, and then those of the next slowest.

    The first has the groups of a convolution or of grouped-query attention, and the second has the
    channels or the query heads inside those.

    Args:
        flow: The program.
        params: Its parameters.
        constraints: What must not change.
        through: The places of interest.
        sibling_indices: Further sets of indices, slowest first, of which one can be a channel.
        ignored: Values that tie nothing, as each reader may take its own channels of them.
    """
    classes = AxisClasses(flow, params.values(), untied_axes(flow, ignored))
    constraints = list(constraints)
    graph = ChannelGraph(classes, constraints, sibling_indices, prefer_slowest=True)
    outer = _couplings(classes, graph, params, through)

    has_wide_channels = False
    for coupled in outer:
        if coupled.obstacles:
            continue
        for place, positions in coupled.places.items():
            has_wide_channels |= positions.shape[1] > 1
            if length_of(place) == coupled.size:
                constraints.append((place, _OUTER))
    if not has_wide_channels:
        return outer, []
    graph = ChannelGraph(classes, constraints, sibling_indices, prefer_slowest=True)
    inner = _couplings(classes, graph, params, through)
    return outer, [coupled for coupled in inner if _OUTER not in coupled.obstacles]


def _couplings(
    classes: AxisClasses, graph: ChannelGraph, params: Mapping[str, Value], through: Iterable[Place]
) -> list[CoupledChannels]:
    leaf_classes = {}
    for path, value in params.items():
        for axis in range(value.ndim):
            leaf_classes[path, axis] = classes.class_of[value, axis]
    regroupings = []
    for place, composite in classes.joined + classes.nested:
        regroupings.append((classes.class_of[place], classes.op_of[composite.indices[0]]))

    couplings = []
    for positions in graph.couplings(through):
        places: dict[Place, np.ndarray] = {}
        obstacles: dict[Obstacle, None] = {}
        for number, matrix in positions.items():
            places.update(dict.fromkeys(classes.members[number], matrix))
            obstacles.update(dict.fromkeys(graph.obstacles.get(number, ())))
        coupled = CoupledChannels(
            size=len(next(iter(positions.values()))),
            leaves={leaf: positions[n] for leaf, n in leaf_classes.items() if n in positions},
            places=places,
            regrouped_by=tuple(op for n, op in regroupings if n in positions),
            obstacles=tuple(obstacles),
        )
        couplings.append(coupled)
    return couplings
