"""Which slices of each value are zero whatever the inputs, given those of some weights."""

import functools
from collections.abc import Mapping

import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir.constants import constant_array
from jaxsparse.ir.dataflow import Flow, Step
from jaxsparse.ir.program import Value
from jaxsparse.ir.signatures import Flags, Index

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

    def __init__(self, flow: Flow, given: Mapping[Value, Slices]) -> None:
        self.slices = dict(given)
        self.positions: dict[Step, dict[Index, np.ndarray]] = {}
        # Literal zeros, as in `max(x, 0)`. They let zeros through, but only masks start any.
        self._blank = {value for value in flow.readers if _is_literal_zero(value)}
        for step in flow.steps:
            self._follow(step)

    def _follow(self, step: Step) -> None:
        factors = [k for k in step.signature.zero_factors if step.operands[k] not in self._blank]
        if step.signature.zero_factors and not factors:
            self._blank.update(step.results)
        if not any(step.operands[k] in self.slices for k in factors):
            return
        zero = self.positions[step] = self._combine(step, factors)
        for value, axes in step.writes():
            slices = tuple(axis.join(zero, default=False) for axis in axes)
            if any(flags is not None for flags in slices):
                self.slices[value] = slices

    def _combine(self, step: Step, factors: list[int]) -> dict[Index, np.ndarray]:
        signature = step.signature
        each = {k: self._of_operand(step, k) for k in factors}
        zero = {}
        for index in {index: None for found in each.values() for index in found}:
            votes = (each[k].get(index, np.False_) for k in signature.voters(index, factors))
            vote = np.logical_or if signature.zero_if == "any" else np.logical_and
            flags = np.asarray(functools.reduce(vote, votes))
            if flags.any():
                zero[index] = flags
        return zero

    def _of_operand(self, step: Step, position: int) -> dict[Index, np.ndarray]:
        slices = self.slices.get(step.operands[position], ())
        pairs = zip(step.signature.operands[position], slices, strict=False)
        return dict(
            part for axis, flags in pairs if flags is not None for part in axis.split(flags, np.all)
        )


def _is_literal_zero(value: Value) -> bool:
    number = constant_array(value) if value.ndim == 0 else None
    return number is not None and bool(number == 0)
