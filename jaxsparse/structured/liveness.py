"""Dead-code elimination by channel: which slices are zero, and which the outputs depend on."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir import compat
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Axis, Flags, Index, IndexKind, Signature, Subscripts, is_known

Slices = tuple[Flags, ...]
"""Flags for each axis of a value."""


def masked_slices(mask: np.ndarray) -> Slices:
    """For each axis of a mask, the positions whose whole slice is pruned, or None for none."""
    empty = (np.asarray(~mask.any(other_axes(mask.ndim, [axis]))) for axis in range(mask.ndim))
    return tuple(flags if flags.any() else None for flags in empty)


class Zeros:
    """Follows zero slices forwards through a program.

    Attributes:
        slices: For the values that have any, the positions along each axis whose slice is zero.
        positions: For each step, the positions along its indices at which it computes only zeros.
    """

    def __init__(self, flow: Dataflow, given: Mapping[Value, Slices]) -> None:
        self.positions: dict[Step, dict[Index, np.ndarray]] = {}
        # Literal zeros, as in `max(x, 0)`. They let zeros through, but only masks start any.
        literals = {value: True for value in flow.readers if _is_literal_zero(value)}
        self._blank = flow.forward(literals, _stays_blank)
        self.slices = flow.forward(given, self._rule, lambda first, _: first)

    def _rule(self, step: Step, operands: list[Slices | None]) -> list[Slices | None]:
        factors = [k for k in step.signature.zero_factors if step.operands[k] not in self._blank]
        each = {k: _by_index(step.signature.operands[k], operands[k] or ()) for k in factors}
        zero = self.positions[step] = _combined(step.signature, each)
        found = (
            tuple(a.join(zero, default=False) for a in axes) for axes in step.signature.results
        )
        return [None if is_whole(slices) else slices for slices in found]


def _stays_blank(step: Step, blank: list[bool | None]) -> list[bool]:
    factors = step.signature.zero_factors
    return [True] * len(step.results) if factors and all(blank[k] for k in factors) else []


def _by_index(axes: Subscripts, slices: Slices) -> dict[Index, np.ndarray]:
    pairs = ((axis, flags) for axis, flags in zip(axes, slices, strict=False) if flags is not None)
    return dict(part for axis, flags in pairs for part in axis.split(flags, np.all))


def _combined(
    signature: Signature, factors: Mapping[int, Mapping[Index, np.ndarray]]
) -> dict[Index, np.ndarray]:
    """Where a step computes only zeros, given where each of its factors is zero."""
    vote = np.logical_or if signature.zero_if == "any" else np.logical_and
    zero = {}
    for index in {index: None for found in factors.values() for index in found}:
        votes = (factors[k].get(index, np.False_) for k in signature.voters(index, factors))
        if (flags := np.asarray(functools.reduce(vote, votes))).any():
            zero[index] = flags
    return zero


def _is_literal_zero(value: Value) -> bool:
    number = value.known_array if value.ndim == 0 else None
    return number is not None and bool(number == 0)


Part = tuple[Flags, ...]
"""A part of a value: the positions that it has along each axis, None standing for all of them."""


def whole(value: Value) -> Part:
    """The part that is all of a value."""
    return (None,) * value.ndim


def is_whole(part: Part | None) -> bool:
    """Whether a part is there and lacks nothing."""
    return part is not None and all(flags is None for flags in part)


def simplified(flags: Flags) -> Flags:
    """None in place of flags that are all set."""
    return None if flags is None or flags.all() else flags


def shape_of(part: Part, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of this part of an array."""
    return tuple(n if f is None else int(f.sum()) for f, n in zip(part, shape, strict=True))


def count_missing(wanted: Flags, held: Flags) -> int:
    """How many of the wanted positions along an axis are not held."""
    return 0 if held is None else int((~held if wanted is None else wanted & ~held).sum())


@dataclasses.dataclass(frozen=True)
class LiveStep:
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
        wanted: The part of each output to compute. Those with None, and any further ones, are not.
        needed: The part of each value that something reads. Dead values are absent.
        live_steps: What remains of each step. Dead steps are absent.
    """

    def __init__(
        self, flow: Dataflow, zeros: Mapping[Value, Slices], wanted: Sequence[Part | None]
    ) -> None:
        self.flow, self.zeros = flow, Zeros(flow, zeros)
        self.wanted = wanted
        self.live_steps: dict[Step, LiveStep] = {}
        self.needed: dict[Value, Part] = {}
        roots = [step for step in flow.steps if compat.has_effects(step.op.eqn)]
        pairs = zip(flow.program.outputs, wanted, strict=False)
        more = [(value, part) for value, part in pairs if part is not None]
        while more or roots:
            for value, part in more:
                self.needed[value] = united(self.needed.get(value, part), part)
            self.needed = flow.backward(self.needed, self._rule, united, roots)
            more, roots = [(value, whole(value)) for value in self._read_by_derivatives()], []

    def _read_by_derivatives(self) -> list[Value]:
        """A custom derivative may read an operand that the function itself ignores."""
        calls = {s.op for s in self.live_steps if s.crossing and s.op.name in compat.CUSTOM_CALLS}
        return [value for op in calls for value in op.bodies[0].inputs if value not in self.needed]

    def _rule(self, step: Step, needed: list[Part | None]) -> Sequence[Part | None]:
        live = self._live(step, needed)
        summed = (flags for index, flags in live.items() if index.kind is IndexKind.SUMMED)
        is_zero = step.kind == "product" and any(f is not None and not f.any() for f in summed)
        if step.op.name != "concatenate":  # Nothing else can do without an operand.
            for axes in step.signature.operands:
                _keep_some(axes, live)
        operands, results = (
            tuple(_part(axes, live) for axes in side)
            for side in (step.signature.operands, step.signature.results)
        )
        if is_zero:  # A sum of no terms reads nothing, so the whole branch above it is dead.
            operands = (None,) * len(operands)
        self.live_steps[step] = LiveStep(live, operands, results)
        return operands

    def _live(self, step: Step, needed: list[Part | None]) -> dict[Index, Flags]:
        read: dict[Index, Flags] = {}
        for axes, wanted in zip(step.signature.results, needed, strict=True):
            for axis, flags in zip(axes, wanted or (), strict=False):
                parts = dict.fromkeys(axis.indices) if flags is None else axis.split(flags, np.any)
                for index, part in dict(parts).items():
                    read[index] = _union(read[index], part) if index in read else part
        zero = self.zeros.positions.get(step, {})
        live: dict[Index, Flags] = dict.fromkeys(step.signature.indices)
        for index in live:
            if index.kind is IndexKind.SUMMED and index in zero:
                live[index] = ~zero[index]
            elif index.kind is IndexKind.FREE and is_known(index.size):
                live[index] = (
                    simplified(read[index]) if index in read else np.zeros(index.size, bool)
                )
                if index in zero and step.signature.multiplies_along(index):
                    flags = live[index]
                    live[index] = ~zero[index] if flags is None else flags & ~zero[index]
        return live


def united(known: Part, more: Part) -> Part:
    """Both parts of a value; `known` itself if it lacks nothing."""
    return tuple(map(_union, known, more)) if any(map(count_missing, more, known)) else known


def _union(a: Flags, b: Flags) -> Flags:
    return None if a is None or b is None else simplified(a | b)


def _keep_some(axes: Subscripts, live: dict[Index, Flags]) -> None:
    """Leaves one position where none would be left, as few operations take an empty array."""
    for axis in axes:
        for index in () if axis.joined else axis.indices:
            flags = live[index]
            if flags is not None and not flags.any():
                live[index] = simplified(np.arange(index.size) == 0)


def _part(axes: Subscripts, live: Mapping[Index, Flags]) -> Part | None:
    part = tuple(simplified(axis.join(live, default=True)) for axis in axes)
    return part if all(flags is None or flags.any() for flags in part) else None
