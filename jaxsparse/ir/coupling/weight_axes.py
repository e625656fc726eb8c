"""Which axes of which parameters meet each index of a program's matmuls and lookups.

A `Lineage` says where a weight's entries go. This says less and more: whether masking a whole
slice of the weight makes a whole slice of the layer's operand zero.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal

from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.obstacles import Obstacle, obstacle_at
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Index, IndexKind, Subscripts, indices_of
from jaxsparse.ir.uses import ParameterUses

LeafAxis = tuple[str, int]
"""A parameter's path, and one of its axes."""

Sources = frozenset[LeafAxis]
"""Axes of parameters whose masking makes the matching slices of a value zero."""

_ByAxis = tuple[Sources, ...]

Side = Literal["reads", "writes", "passes", "looks up"]


@dataclasses.dataclass(frozen=True)
class WeightAxis:
    """A weight's axes, where they are an index of a matmul or of a lookup.

    Attributes:
        index: The index.
        sources: The axes.
        side: Whether the layer sums over the index, creates it, carries it through (as a depthwise
            convolution does), or creates it by looking up a row of a table.
        sibling_indices: The indices that make up this side of the layer, as `(heads, dim)` do.
    """

    index: Index
    sources: Sources
    side: Side
    sibling_indices: tuple[Index, ...]


@dataclasses.dataclass(frozen=True)
class LostAxis:
    """An index of a layer that is made from weights, but that no mask of theirs can reach."""

    index: Index
    paths: tuple[str, ...]
    obstacle: Obstacle


def weight_axes(uses: ParameterUses, weights: Mapping[str, Value]) -> list[WeightAxis]:
    """Where the axes of these weights meet the indices of matmuls and lookups, in order."""
    # Experts that the tokens choose depend on the data, but are weights still.
    matrices: set[Value] = set()
    for layer in uses.layers:
        matrices.update(lineage.value for lineage in layer.lineage.history())
    found: dict[tuple[int, int], list[WeightAxis]] = {}

    def rule(step: Step, sources: list[_ByAxis | None]) -> Sequence[_ByAxis | None]:
        operands = list(map(_by_index, step.signature.operands, sources))
        is_lookup = step.op.name == "gather" and step.results[0] not in matrices
        if step.kind == "matmul" or is_lookup:
            for position, own in enumerate(operands):
                found[step.number, position] = _weight_axes_of(step, position, own)
            return []
        results = _pass_on(step, operands)
        for position, value in enumerate(step.results):
            if value in uses.activations and value not in matrices:
                results[position] = None
        return results

    given = {}
    for path, value in weights.items():
        given[value] = tuple(frozenset({(path, axis)}) for axis in range(value.ndim))
    uses.flow.forward(given, rule)
    ordered = []
    for place in sorted(found):
        ordered += found[place]
    return ordered


def _by_index(axes: Subscripts, sources: _ByAxis | None) -> dict[Index, Sources]:
    found = {}
    for axis, own in zip(axes, sources or (), strict=False):
        if own:
            found.update(dict.fromkeys(axis.indices, own))
    return found


def _weight_axes_of(step: Step, position: int, found: Mapping[Index, Sources]) -> list[WeightAxis]:
    other_operands = [axes for k, axes in enumerate(step.signature.operands) if k != position]
    shared = indices_of(*other_operands)

    def side(index: Index) -> Side:
        if index.kind is IndexKind.SUMMED:
            return "reads"
        if step.kind != "matmul":
            return "looks up"
        return "passes" if index in shared else "writes"

    usable = [index for index in found if _can_be_a_channel(index)]
    axes = []
    for index in usable:
        siblings = tuple(other for other in usable if side(other) == side(index))
        axes.append(WeightAxis(index, found[index], side(index), siblings))
    return axes


def _can_be_a_channel(index: Index) -> bool:
    return index.kind is not IndexKind.FIXED and index.size > 1


def _pass_on(step: Step, operands: Sequence[Mapping[Index, Sources]]) -> list[_ByAxis | None]:
    """The sources of the results of a step that transposes, casts, scales or joins weights."""
    signature = step.signature
    factors = list(signature.zero_factors)
    if step.op.name == "mul":
        # A factor that is broadcast is a scale of the weight, not the weight.
        factors = [k for k in factors if step.operands[k].shape == step.results[0].shape]

    def of_index(index: Index) -> Sources:
        parts = [operands[k].get(index, frozenset()) for k in signature.voters(index, factors)]
        return _together(parts, need_all=signature.zero_if != "any")

    results: list[_ByAxis | None] = []
    for axes in signature.results:
        found = []
        for axis in axes:
            parts = [of_index(index) for index in axis.indices]
            found.append(_together(parts, need_all=axis.joined))
        results.append(tuple(found) if any(found) else None)
    return results


def _together(parts: Sequence[Sources], *, need_all: bool) -> Sources:
    if need_all and not all(parts):
        return frozenset()
    return frozenset[LeafAxis]().union(*parts)


def lost_axes(
    uses: ParameterUses, weights: Mapping[str, Value], found: Collection[Index]
) -> list[LostAxis]:
    """The indices of layers, other than those `found`, with the place where each was lost."""
    flow = uses.flow
    derived = flow.descendants(weights.values()) - uses.activations
    lost = []
    for value, axis, index in _derived_operand_indices(uses, derived):
        if index in found or not _can_be_a_channel(index):
            continue
        obstacle = _where_lost(flow, derived, value, axis)
        if obstacle is not None:
            ancestors = flow.ancestors([value])
            paths = tuple(path for path in weights if weights[path] in ancestors)
            lost.append(LostAxis(index, paths, obstacle))
    return lost


def _derived_operand_indices(
    uses: ParameterUses, derived: Collection[Value]
) -> Iterator[tuple[Value, int, Index]]:
    """Each index of a derived value that multiplies an activation, with the value and the axis."""
    for step in uses.flow.steps:
        if step.kind != "matmul" or uses.activations.isdisjoint(step.operands):
            continue
        for value, axes in step.reads():
            if value in derived:
                for k, axis in enumerate(axes):
                    yield from ((value, k, index) for index in axis.indices)


def _where_lost(
    flow: Dataflow, derived: Collection[Value], value: Value, axis: int
) -> Obstacle | None:
    """Follows an axis of a computed weight back to a step that masked slices do not pass."""
    while value in flow.writers:
        step = flow.writers[value]
        signature = step.signature
        indices = signature.results[step.results.index(value)][axis].indices
        for index in indices:
            if index.kind is IndexKind.FIXED and index.size > 1:
                return obstacle_at(step, index)
        source = _first_holder(step, indices, derived)
        if source is None:
            return None
        adds_more = signature.zero_if != "any" and len(step.operands) > 1
        if step.kind == "matmul" or signature.zero_if == "never" or adds_more:
            return Obstacle(step.op.place, "computes a weight in which masked entries are not zero")
        value, axis = source
    return None


def _first_holder(
    step: Step, indices: Sequence[Index], among: Collection[Value]
) -> tuple[Value, int] | None:
    """The first of some operands that has one of these indices, and its axis with it."""
    for operand, axes in step.reads():
        for place, axis in enumerate(axes):
            if operand in among and not set(indices).isdisjoint(axis.indices):
                return operand, place
    return None
