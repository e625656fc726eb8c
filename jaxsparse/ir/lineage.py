"""How a value is derived from a parameter, entry for entry."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.positions import Origin, labels_of
from jaxsparse.ir.program import Op, Value


class Stop(NamedTuple):
    """A place where a parameter is used other than as a matrix.

    Attributes:
        kind: `"lookup"`: rows are gathered from it. `"offset"`: it is added to activations, or
            scales them as a vector. `"summary"`: it is reduced or compared. `"lost"`: it meets
            activations in some other way. `"changed"`: an unknown operation transforms it.
        op: The operation.
    """

    kind: Literal["lookup", "offset", "summary", "lost", "changed"]
    op: Op


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Lineage:
    """How a value comes from a parameter, still entry for entry.

    Attributes:
        path: The parameter.
        value: The value.
        origin: Which of the parameter's axes each axis of the value is made of.
        step: The step that computes the value; None for the parameter itself.
        parents: The lineage of each operand of that step that has one, by position.
        stop: One that it has passed, and that would be misread if a matmul came next:
            `w[:, order]` looks like a lookup, and `w + noise` like an offset.
    """

    path: str
    value: Value
    origin: Origin
    step: Step | None = None
    parents: Mapping[int, Lineage] = dataclasses.field(default_factory=dict)
    stop: Stop | None = None

    @property
    def parameter(self) -> Value:
        """The input of the program that it starts from."""
        lineage = self
        while lineage.parents:
            lineage = next(iter(lineage.parents.values()))
        return lineage.value

    @property
    def first_change(self) -> Step | None:
        """The first step on the way that does more than copy, cast or move the entries."""
        for step in self.steps():
            if not step.preserves_values:
                return step
        return None

    def history(self) -> list[Lineage]:
        """This one and all before it in execution order, starting with the parameter's own."""
        found = {self}
        unvisited = [self]
        while unvisited:
            fresh = set(unvisited.pop().parents.values()) - found
            found |= fresh
            unvisited += fresh
        return sorted(found, key=lambda each: each.step.number if each.step else -1)

    def steps(self) -> list[Step]:
        """The steps from the parameter to the value."""
        steps = [each.step for each in self.history() if each.step]
        return list(dict.fromkeys(steps))

    def labels_from(self, known: Mapping[Lineage, np.ndarray]) -> np.ndarray | None:
        """The value's labels, given those of its parents. None if they cannot be followed."""
        assert self.step is not None
        operands = {position: known[parent] for position, parent in self.parents.items()}
        return labels_of(self.step, operands, self.step.results.index(self.value))

    def labels(self, own: np.ndarray) -> np.ndarray | None:
        """Where labels on the parameter end up, with a leading axis for each scan entered."""
        first, *later = self.history()
        known = {first: own}
        for lineage in later:
            labels = lineage.labels_from(known)
            if labels is None:
                return None
            known[lineage] = labels
        return known[self]
