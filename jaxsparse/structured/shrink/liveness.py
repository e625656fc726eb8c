"""Dead-code elimination by channel: which slices are zero, and which the outputs depend on.

`Zeros` runs forwards from the masks. `Liveness` runs backwards from the outputs, and stops where a
channel is multiplied by such a zero. Both read only the signatures of the steps.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxsparse.ir import compat
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.program import Call, Value
from jaxsparse.ir.signature import Axis, Flags, Index, IndexKind, Signature, Subscripts, is_known
from jaxsparse.structured.shrink.parts import (
    Part,
    Slices,
    first_only,
    simplified,
    union,
    united,
    whole,
)

ZeroPositions = dict[Index, np.ndarray]
"""For some indices of a step, the positions that are zero."""


class Zeros:
    """Follows zero slices forwards through a program.

    Attributes:
        slices: For the values that have any, the positions along each axis whose slice is zero.
        positions: For each step, the positions along its indices at which it computes only zeros.
    """

    def __init__(self, flow: Dataflow, given: Mapping[Value, Slices]) -> None:
        self.positions: dict[Step, ZeroPositions] = {}
        # Literal zeros, as in `max(x, 0)`. They let zeros through, but only masks start any.
        literals = {value: True for value in flow.readers if _is_literal_zero(value)}
        self._literal_zeros = flow.forward(literals, _spread_literal_zeros)
        self.slices = flow.forward(given, self._rule, lambda first, _: first)

    def _rule(self, step: Step, operands: list[Slices | None]) -> list[Slices | None]:
        signature = step.signature
        factors = {}
        for position in signature.zero_factors:
            if step.operands[position] not in self._literal_zeros:
                factors[position] = _by_index(signature.operands[position], operands[position])
        zero = _zeros_of_step(signature, factors)
        self.positions[step] = zero

        results: list[Slices | None] = []
        for axes in signature.results:
            slices = tuple(axis.join(zero, default=False) for axis in axes)
            has_zeros = any(flags is not None for flags in slices)
            results.append(slices if has_zeros else None)
        return results


def _is_literal_zero(value: Value) -> bool:
    number = value.known_array if value.ndim == 0 else None
    return number is not None and bool(number == 0)


def _spread_literal_zeros(step: Step, is_zero: list[bool | None]) -> list[bool]:
    factors = step.signature.zero_factors
    if factors and all(is_zero[position] for position in factors):
        return [True] * len(step.results)
    return []


def _by_index(axes: Subscripts, slices: Slices | None) -> ZeroPositions:
    """An operand's zero slices, in terms of the step's indices."""
    zero: ZeroPositions = {}
    for axis, flags in zip(axes, slices or (), strict=False):
        if flags is not None:
            zero.update(axis.split(flags, np.all))
    return zero


def _zeros_of_step(signature: Signature, factors: Mapping[int, ZeroPositions]) -> ZeroPositions:
    """Where a step computes only zeros, given where each of its factors is zero."""
    combine = np.logical_or if signature.zero_if == "any" else np.logical_and
    indices: ZeroPositions = {}
    for factor in factors.values():
        indices.update(factor)
    zero = {}
    for index in indices:
        voters = signature.voters(index, factors)
        votes = [factors[position].get(index, np.False_) for position in voters]
        flags = np.asarray(functools.reduce(combine, votes))
        if flags.any():
            zero[index] = flags
    return zero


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
        self.flow = flow
        self.zeros = Zeros(flow, zeros)
        self.wanted = wanted
        self.live_steps: dict[Step, LiveStep] = {}

        outputs: dict[Value, Part] = {}
        for value, part in zip(flow.program.outputs, wanted, strict=False):
            if part is not None:
                outputs[value] = united(outputs.get(value, part), part)
        effects = [step for step in flow.steps if compat.has_effects(step.op.eqn)]
        self.needed = flow.backward(outputs, self._rule, united, effects)
        while True:
            unread = self._read_only_by_derivatives()
            if not unread:
                break
            self.needed.update({value: whole(value) for value in unread})
            self.needed = flow.backward(self.needed, self._rule, united)

    def _read_only_by_derivatives(self) -> list[Value]:
        """A custom derivative may read an operand that the function itself ignores."""
        unread = []
        for op in {step.op for step in self.live_steps if step.crossing}:
            if isinstance(op, Call) and op.has_custom_derivative:
                unread += [value for value in op.bodies[0].inputs if value not in self.needed]
        return unread

    def _rule(self, step: Step, needed: list[Part | None]) -> Sequence[Part | None]:
        signature = step.signature
        live = self._live_positions(step, needed)
        is_empty_sum = step.kind == "matmul" and _sums_nothing(live)
        if not step.op.is_concatenation:  # Nothing else can do without an operand.
            for axes in signature.operands:
                _keep_one_position(axes, live)
        operands = tuple(_part(axes, live) for axes in signature.operands)
        results = tuple(_part(axes, live) for axes in signature.results)
        if is_empty_sum:  # It reads nothing, so the whole branch above it is dead.
            operands = (None,) * len(operands)
        self.live_steps[step] = LiveStep(live, operands, results)
        return operands

    def _live_positions(self, step: Step, needed: list[Part | None]) -> dict[Index, Flags]:
        """The positions along each index that the needed parts of the results depend on."""
        read = _read_positions(step.signature, needed)
        zero = self.zeros.positions.get(step, {})
        live: dict[Index, Flags] = {}
        for index in step.signature.indices:
            flags = None
            if index.kind is IndexKind.SUMMED and index in zero:
                flags = ~zero[index]
            elif index.kind is IndexKind.FREE and is_known(index.size):
                flags = simplified(read[index]) if index in read else np.zeros(index.size, bool)
                if index in zero and step.signature.multiplies_along(index):
                    flags = ~zero[index] if flags is None else flags & ~zero[index]
            live[index] = flags
        return live


def _read_positions(signature: Signature, needed: Sequence[Part | None]) -> dict[Index, Flags]:
    """The needed parts of a step's results, in terms of its indices."""
    read: dict[Index, Flags] = {}
    for axes, part in zip(signature.results, needed, strict=True):
        for axis, flags in zip(axes, part or (), strict=False):
            by_index: dict[Index, Flags] = dict.fromkeys(axis.indices)
            if flags is not None:
                by_index.update(axis.split(flags, np.any))
            for index, positions in by_index.items():
                read[index] = union(read[index], positions) if index in read else positions
    return read


def _is_empty(flags: Flags) -> bool:
    return flags is not None and not flags.any()


def _sums_nothing(live: Mapping[Index, Flags]) -> bool:
    return any(index.kind is IndexKind.SUMMED and _is_empty(live[index]) for index in live)


def _keep_one_position(axes: Subscripts, live: dict[Index, Flags]) -> None:
    """Leaves one position where none would be left, as few operations take an empty array."""
    for axis in axes:
        if axis.joined:
            continue
        for index in axis.indices:
            if _is_empty(live[index]):
                live[index] = first_only(index.size)


def _part(axes: Subscripts, live: Mapping[Index, Flags]) -> Part | None:
    """The part of an operand or a result at these positions; None if that is nothing."""
    part = tuple(simplified(axis.join(live, default=True)) for axis in axes)
    return None if any(map(_is_empty, part)) else part
