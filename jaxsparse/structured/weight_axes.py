"""Which axes of which parameters meet each index of a program's products and lookups."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal

from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Index, IndexKind, Subscripts, indices_of
from jaxsparse.ir.uses import ParameterUses
from jaxsparse.structured.obstacles import Obstacle, what_it_does

LeafAxis = tuple[str, int]
"""A parameter's path, and one of its axes."""

Sources = frozenset[LeafAxis]
"""Axes of parameters whose masking makes the matching slices of a value zero."""

_ByAxis = tuple[Sources, ...]

Side = Literal["reads", "writes", "passes", "looks up"]


@dataclasses.dataclass(frozen=True)
class WeightAxis:
    """A weight's axes, where they are an index of a product or of a lookup.

    Attributes:
        side: Whether the layer sums over the index, creates it, carries it through (as a depthwise
            convolution does), or creates it by looking up a row of a table.
        sibling_indices: The indices that make up this side of the layer, as `(heads, dim)` do.
    """

    index: Index
    sources: Sources
    side: Side
    sibling_indices: tuple[Index, ...]


def weight_axes(uses: ParameterUses, weights: Mapping[str, Value]) -> list[WeightAxis]:
    """Where the axes of these weights meet the indices of products and lookups, in order."""
    every = (use for usage in uses.usages.values() for use in usage.uses)
    # Experts that the tokens choose depend on the data, but are weights still.
    matrices = {lineage.value for use in every for lineage in use.lineage.history()}
    found: dict[tuple[int, int], list[WeightAxis]] = {}

    def rule(step: Step, sources: list[_ByAxis | None]) -> Sequence[_ByAxis | None]:
        by_index = [
            _by_index(a, own or ()) for a, own in zip(step.signature.operands, sources, strict=True)
        ]
        is_lookup = step.op.name == "gather" and step.results[0] not in matrices
        if step.kind == "product" or is_lookup:
            for position, own in enumerate(by_index):
                found[step.number, position] = list(_weight_axes_of(step, position, own))
            return []
        pairs = zip(step.results, _pass_on(step, by_index), strict=True)
        return [own if v in matrices or v not in uses.data else None for v, own in pairs]

    own = {v: tuple(frozenset({(p, k)}) for k in range(v.ndim)) for p, v in weights.items()}
    uses.flow.forward(own, rule)
    return [axis for place in sorted(found) for axis in found[place]]


@dataclasses.dataclass(frozen=True)
class LostAxis:
    """An index of a layer that is made from weights, but that no mask of theirs can reach."""

    index: Index
    paths: tuple[str, ...]
    obstacle: Obstacle


def lost_axes(
    uses: ParameterUses, weights: Mapping[str, Value], found: Collection[Index]
) -> Iterator[LostAxis]:
    """The indices of layers, other than those `found`, with the place where each was lost."""
    flow = uses.flow
    derived = flow.descendants(weights.values()) - uses.data
    for step in flow.steps:
        if step.kind != "product" or uses.data.isdisjoint(step.operands):
            continue
        for value, axes in step.reads():
            for k, axis in enumerate(axes if value in derived else ()):
                for index in axis.indices:
                    if index in found or index.kind is IndexKind.FIXED or index.size == 1:
                        continue
                    if obstacle := _where_lost(flow, derived, value, k):
                        before = flow.ancestors([value])
                        paths = tuple(path for path in weights if weights[path] in before)
                        yield LostAxis(index, paths, obstacle)


def _where_lost(
    flow: Dataflow, derived: Collection[Value], value: Value, k: int
) -> Obstacle | None:
    """Follows an axis of a computed weight back to a step that masked slices do not pass."""
    while step := flow.writers.get(value):
        own = step.signature.results[step.results.index(value)][k].indices
        holders = [
            (operand, place)
            for operand, axes in step.reads()
            for place, axis in enumerate(axes)
            if not set(own).isdisjoint(axis.indices)
        ]
        if fixed := [i for i in own if i.kind is IndexKind.FIXED and i.size > 1]:
            return Obstacle(step.op.place, what_it_does(step, fixed[0]))
        if not (onward := [holder for holder in holders if holder[0] in derived]):
            return None
        adds_more = step.signature.zero_if != "any" and len(step.operands) > 1
        if step.kind == "product" or step.signature.zero_if == "never" or adds_more:
            return Obstacle(step.op.place, "computes a weight in which masked entries are not zero")
        value, k = onward[0]
    return None


def _by_index(axes: Subscripts, sources: _ByAxis) -> dict[Index, Sources]:
    pairs = zip(axes, sources, strict=False)
    return {index: found for axis, found in pairs if found for index in axis.indices}


def _weight_axes_of(
    step: Step, position: int, found: Mapping[Index, Sources]
) -> Iterator[WeightAxis]:
    others = indices_of(*(a for k, a in enumerate(step.signature.operands) if k != position))

    def side(index: Index) -> Side:
        if index.kind is IndexKind.SUMMED:
            return "reads"
        if step.op.name == "gather":
            return "looks up"
        return "passes" if index in others else "writes"

    usable = [index for index in found if index.kind is not IndexKind.FIXED and index.size > 1]
    for index in usable:
        sibling_indices = tuple(other for other in usable if side(other) == side(index))
        yield WeightAxis(index, found[index], side(index), sibling_indices)


def _pass_on(step: Step, operands: Sequence[Mapping[Index, Sources]]) -> Iterator[_ByAxis | None]:
    """The sources of the results of a step that transposes, casts, scales or joins weights."""
    signature = step.signature
    each = {k: operands[k] for k in signature.zero_factors}
    if step.op.name == "mul":
        # A factor that is broadcast is a scale of the weight, not the weight.
        each = {k: each[k] for k in each if step.operands[k].shape == step.results[0].shape}

    def of_index(index: Index) -> Sources:
        voters = signature.voters(index, each)
        return _together([each[k].get(index) for k in voters], signature.zero_if != "any")

    for axes in signature.results:
        found = tuple(_together(list(map(of_index, a.indices)), a.joined) for a in axes)
        yield found if any(found) else None


def _together(parts: list, need_all: bool) -> Sources:
    if need_all and not all(parts):
        return frozenset()
    return frozenset().union(*filter(None, parts))
