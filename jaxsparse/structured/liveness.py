"""Dead-code elimination by channel: which positions of each value the outputs depend on."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxsparse.ir import compat
from jaxsparse.ir.dataflow import Flow, Step
from jaxsparse.ir.program import Value
from jaxsparse.ir.signatures import Axes, Axis, Flags, Index, Role, is_known
from jaxsparse.structured.zeros import Slices, Zeros

Part = tuple[Flags, ...]
"""A part of a value: the positions that it has along each axis, None standing for all of them."""


def whole(value: Value) -> Part:
    """The part that is all of a value."""
    return (None,) * value.ndim


def is_whole(part: Part | None) -> bool:
    """Whether a part is there and lacks nothing."""
    return part is not None and all(flags is None for flags in part)


def simplified(flags: Flags) -> Flags:
    """None in the place of flags that are all set."""
    return None if flags is None or flags.all() else flags


def shape_of(part: Part, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of this part of an array."""
    return tuple(n if f is None else int(f.sum()) for f, n in zip(part, shape, strict=True))


def count_missing(wanted: Flags, held: Flags) -> int:
    """How many of the wanted positions along an axis are not held."""
    return 0 if held is None else int((~held if wanted is None else wanted & ~held).sum())


@dataclasses.dataclass(frozen=True)
class Cut:
    """What remains of a step.

    Attributes:
        live: The positions along each index that it still runs over.
        operands: The part of each operand that it reads; None if it does without the operand.
        results: The part of each result that it computes, which may be more than is needed.
            What is needed and not computed is zero.
    """

    live: Mapping[Index, Flags]
    operands: tuple[Part | None, ...]
    results: tuple[Part | None, ...]

    def size(self, item: Axis | Index) -> Any:
        """The length that remains of an axis or an index."""
        if isinstance(item, Axis):
            return item.length(self.size)
        flags = self.live[item]
        return item.size if flags is None else int(flags.sum())


class Liveness:
    """Follows what the outputs need backwards through a program, up to where zeros absorb it.

    Attributes:
        flow: The program.
        zeros: Its zero slices.
        wanted: The part of each output to compute. Any further outputs are not computed.
        needed: The part of each value that something reads. Dead values are absent.
        cuts: What remains of each step. Dead steps are absent.
    """

    def __init__(self, flow: Flow, zeros: Mapping[Value, Slices], wanted: Sequence[Part]) -> None:
        self.flow, self.zeros = flow, Zeros(flow, zeros)
        self.wanted = wanted
        self.needed: dict[Value, Part] = {}
        self.cuts: dict[Step, Cut] = {}
        for value, part in zip(flow.program.outputs, self.wanted, strict=False):
            self._require(value, part)
        # What one turn of a loop reads, the turn before has to compute.
        while self._sweep() and flow.has_loops:
            pass

    def _sweep(self) -> bool:
        grew = False
        for step in reversed(self.flow.steps):
            if self._feeds_only_a_derivative(step):
                self._require(step.results[0], whole(step.results[0]))
            if self._any_needed(step.results) or compat.has_effects(step.op.eqn):
                cut = self.cuts[step] = self._cut(step)
                for value, part in zip(step.operands, cut.operands, strict=True):
                    grew |= part is not None and self._require(value, part)
        return grew

    def _any_needed(self, values: Sequence[Value]) -> bool:
        return any(value in self.needed for value in values)

    def _feeds_only_a_derivative(self, step: Step) -> bool:
        """A custom derivative may read an operand that the function itself ignores."""
        return (
            step.is_crossing
            and step.op.name in compat.CUSTOM_CALLS
            and step.results[0] in step.op.bodies[0].inputs
            and step.results[0] not in self.needed
            and self._any_needed(step.op.outputs)
        )

    def _require(self, value: Value, part: Part) -> bool:
        """Adds to what is needed of a value, and says whether that was anything new."""
        known = self.needed.get(value)
        if known is None:
            self.needed[value] = part
            return True
        if not any(map(count_missing, part, known)):
            return False
        self.needed[value] = tuple(map(_union, part, known))
        return True

    def _cut(self, step: Step) -> Cut:
        live = self._live(step)
        if step.op.name != "concatenate":  # Nothing else can do without an operand.
            for axes in step.signature.operands:
                _keep_some(axes, live)
        operands, results = (
            tuple(_part(axes, live) for axes in side)
            for side in (step.signature.operands, step.signature.results)
        )
        return Cut(live, operands, results)

    def _live(self, step: Step) -> dict[Index, Flags]:
        read: dict[Index, Flags] = {}
        for value, axes in step.writes():
            for axis, flags in zip(axes, self.needed.get(value, ()), strict=False):
                parts = dict.fromkeys(axis.indices) if flags is None else axis.split(flags, np.any)
                for index, part in dict(parts).items():
                    read[index] = _union(read[index], part) if index in read else part
        zero = self.zeros.positions.get(step, {})
        live: dict[Index, Flags] = dict.fromkeys(step.signature.indices)
        for index in live:
            if index.role is Role.SUMMED and index in zero:
                live[index] = ~zero[index]
            elif index.role is Role.FREE and is_known(index.size):
                live[index] = (
                    simplified(read[index]) if index in read else np.zeros(index.size, bool)
                )
                if index in zero and step.signature.multiplies_along(index):
                    flags = live[index]
                    live[index] = ~zero[index] if flags is None else flags & ~zero[index]
        return live


def _union(a: Flags, b: Flags) -> Flags:
    return None if a is None or b is None else simplified(a | b)


def _keep_some(axes: Axes, live: dict[Index, Flags]) -> None:
    """Leaves one position where none would be left, as few operations take an empty array."""
    for axis in axes:
        for index in () if axis.joined else axis.indices:
            flags = live[index]
            if flags is not None and not flags.any():
                live[index] = simplified(np.arange(index.size) == 0)


def _part(axes: Axes, live: Mapping[Index, Flags]) -> Part | None:
    part = tuple(simplified(axis.join(live, default=True)) for axis in axes)
    return part if all(flags is None or flags.any() for flags in part) else None
