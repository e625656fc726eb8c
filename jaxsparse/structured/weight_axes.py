"""Which axes of which parameters meet each index of a program's products and lookups."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from jaxsparse.ir.dataflow import Step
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
