"""Which axes of which parameters meet each index of a program's products and lookups."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

from jaxsparse.ir.dataflow import Flow, Step
from jaxsparse.ir.products import PRODUCTS
from jaxsparse.ir.program import Value
from jaxsparse.ir.signatures import Index, Role, indices_of

LeafAxis = tuple[str, int]
"""A parameter's path, and one of its axes."""

Sources = frozenset[LeafAxis]
"""Axes of parameters whose masking makes the matching slices of a value zero."""

Side = Literal["reads", "writes", "passes", "looks up"]


@dataclasses.dataclass(frozen=True)
class Meeting:
    """A weight's axes, where they are an index of a product or of a lookup.

    Attributes:
        side: Whether the layer sums over the index, creates it, carries it through (as a depthwise
            convolution does), or creates it by looking up a row of a table.
        rivals: The indices that make up this side of the layer together, as `(heads, dim)` do.
    """

    index: Index
    sources: Sources
    side: Side
    rivals: tuple[Index, ...]


def meetings(
    flow: Flow, weights: Mapping[str, Value], fixed: Collection[Value]
) -> Iterator[Meeting]:
    """Where the weights are used. `fixed` holds the values that no argument has a part in."""
    sources = {
        value: tuple(frozenset({(path, axis)}) for axis in range(value.ndim))
        for path, value in weights.items()
    }
    for step in flow.steps:
        if step.op.name in PRODUCTS or step.op.name == "gather":
            for position, value in enumerate(step.operands):
                if value in sources:
                    yield from _meet(step, position, _by_index(step, position, sources))
        elif any(v in sources for v in step.operands) and all(v in fixed for v in step.operands):
            sources.update(_pass_on(step, sources))


def _by_index(
    step: Step, position: int, sources: Mapping[Value, tuple[Sources, ...]]
) -> dict[Index, Sources]:
    pairs = zip(
        step.signature.operands[position], sources.get(step.operands[position], ()), strict=False
    )
    return {index: found for axis, found in pairs if found for index in axis.indices}


def _meet(step: Step, position: int, found: Mapping[Index, Sources]) -> Iterator[Meeting]:
    others = indices_of(*(a for k, a in enumerate(step.signature.operands) if k != position))

    def side(index: Index) -> Side:
        if index.role is Role.SUMMED:
            return "reads"
        if step.op.name == "gather":
            return "looks up"
        return "passes" if index in others else "writes"

    usable = [index for index in found if index.role is not Role.FIXED and index.size > 1]
    for index in usable:
        rivals = tuple(other for other in usable if side(other) == side(index))
        yield Meeting(index, found[index], side(index), rivals)


def _pass_on(
    step: Step, sources: Mapping[Value, tuple[Sources, ...]]
) -> Iterator[tuple[Value, tuple[Sources, ...]]]:
    """The sources of the results of a step that transposes, casts, scales or joins weights."""
    signature = step.signature
    each = {k: _by_index(step, k, sources) for k in signature.zero_factors}
    if step.op.name == "mul":
        # A factor that is broadcast is a scale of the weight, not the weight.
        each = {k: each[k] for k in each if step.operands[k].shape == step.results[0].shape}

    def of_index(index: Index) -> Sources:
        voters = signature.voters(index, each)
        return _together([each[k].get(index) for k in voters], signature.zero_if != "any")

    for value, axes in step.writes():
        found = tuple(_together(list(map(of_index, a.indices)), a.joined) for a in axes)
        if any(found):
            yield value, found


def _together(parts: list, need_all: bool) -> Sources:
    if need_all and not all(parts):
        return frozenset()
    return frozenset().union(*filter(None, parts))
