"""Sharing a budget among groups of channels, by their saliency for each FLOP or parameter."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from jaxsparse.structured.channels.budget import ROUNDING, TOLERANCE
from jaxsparse.structured.channels.costs import ChannelCosts
from jaxsparse.structured.channels.counts import size_step
from jaxsparse.structured.channels.groups import ChannelGroup

_MOST_SIZES = 128


class Allocation:
    """The sizes that the groups may take, and a greedy search among them.

    A *unit* is the groups that take one size. Tables have a row for each unit, and a column for
    each of its sizes, from the full one down to 0. A *state* is the column of each unit.

    Args:
        groups: The groups that may lose channels.
        costs: What they cost.
        multiple_of: What the features that each layer keeps have to be a multiple of.
        uniform: Whether every layer keeps the same number of heads, and of MLP units.
        keep_branches: Whether no group may be emptied.
    """

    def __init__(
        self,
        groups: Sequence[ChannelGroup],
        costs: ChannelCosts,
        *,
        multiple_of: int,
        uniform: bool,
        keep_branches: bool,
    ) -> None:
        self._costs = costs
        self._may_empty = not (uniform or keep_branches)
        units: dict[Hashable, int] = {}
        unit_of_group = []
        rows: list[np.ndarray] = []
        for group in groups:
            kind = (group.size, group.width, len(group.producers)) if uniform else group
            if kind not in units:
                units[kind] = len(rows)
                rows.append(_sizes(group.size, size_step(group.width, multiple_of)))
            unit_of_group.append(units[kind])
        self._unit_of_group = np.array(unit_of_group)
        self._is_member = self._unit_of_group[None] == np.arange(len(rows))[:, None]

        width = max(map(len, rows))
        self._sizes = np.array([np.pad(row, (0, width - len(row))) for row in rows])
        self._kept = self._sizes / self._sizes[:, :1]
        self._empty_column = (self._sizes > 0).sum(1)

    def least(self, limits: np.ndarray) -> np.ndarray:
        """The shares that remain if channels go until the limits are met, or none are left."""
        # With a concave loss, the first channels to go cost the most, so groups go whole.
        losses = np.sqrt(1 - self._kept)
        return self._shares(self._descend(losses, limits))

    def choose(self, saliencies: Sequence[np.ndarray], limits: np.ndarray) -> list[int]:
        """Each group's size, given the loss that each of its channels adds as they go in turn."""
        losses = np.zeros(self._sizes.shape)
        for unit, saliency in zip(self._unit_of_group, saliencies, strict=True):
            removed = len(saliency) - self._sizes[unit]
            losses[unit] += np.cumsum([0, *saliency])[removed]
        state = self._descend(losses, limits)
        state = self._refill(state, losses, limits)
        return _at(self._sizes, state)[self._unit_of_group].tolist()

    def estimate(self, sizes: Sequence[int]) -> np.ndarray:
        """The shares that are expected to remain if the groups have these sizes."""
        return self._costs.shares(sizes / self._sizes[self._unit_of_group, 0])

    def _shares(self, state: np.ndarray) -> np.ndarray:
        return self._costs.shares(_at(self._kept, state)[self._unit_of_group])

    def _savings(self, state: np.ndarray) -> np.ndarray:
        """A table for each of the two costs: what going to each size saves, to first order."""
        kept = _at(self._kept, state)
        slopes = self._is_member @ self._costs.slopes(kept[self._unit_of_group])
        return slopes.T[:, :, None] * (kept[:, None] - self._kept)

    def _descend(self, losses: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """Cuts the unit that adds the least loss for what it saves, until the limits are met.

        A cut may be of any length, so a branch can go whole although its first channels are dear.
        """
        state = np.zeros(len(self._sizes), int)
        columns = np.arange(self._sizes.shape[1])
        last_column = self._empty_column - (0 if self._may_empty else 1)
        while True:
            excess = (self._shares(state) - limits)[:, None, None]
            savings = self._savings(state)
            useful = np.minimum(savings, np.maximum(excess, 0)).sum(0)
            allowed = (columns > state[:, None]) & (columns <= last_column[:, None])
            allowed &= useful > ROUNDING
            if not allowed.any():
                return state

            lands_close = allowed & ((savings - excess).min(0) <= TOLERANCE)
            moves = lands_close if lands_close.any() else allowed
            unit, column = _cheapest(losses, state, useful, moves)
            if column < self._empty_column[unit]:
                state[unit] = column
                continue
            already_empty = np.flatnonzero(state == self._empty_column)
            unused = self._costs.unused_groups({unit, *already_empty})
            if unused is None:
                last_column[unit] -= 1
            else:
                state[unused] = self._empty_column[unused]

    def _refill(self, state: np.ndarray, losses: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """Gives back what the last cut took beyond the budget, most valuable first."""
        columns = np.arange(self._sizes.shape[1])
        allowed = np.ones(self._sizes.shape, bool)
        allowed[state >= self._empty_column] = False
        while True:
            extra = -self._savings(state)
            room = (limits - self._shares(state))[:, None, None]
            allowed &= (columns < state[:, None]) & (extra <= room).all(0)
            if not allowed.any():
                return state

            spent = np.maximum(extra[np.isfinite(limits)].sum(0), ROUNDING)
            unit, column = _cheapest(losses, state, spent, allowed)
            allowed[unit, column] = False
            larger = state.copy()
            larger[unit] = column
            if (self._shares(larger) <= limits).all():
                state = larger


def _sizes(size: int, step: int) -> np.ndarray:
    """Multiples of the step, or in a large group of a power of two times it."""
    doublings = max(math.ceil(math.log2(size / step / _MOST_SIZES)), 0)
    multiples = range(0, size, step * 2**doublings)
    return np.unique([*multiples, min(step, size), size])[::-1]


def _at(table: np.ndarray, state: np.ndarray) -> np.ndarray:
    return table[np.arange(len(state)), state]


def _cheapest(
    losses: np.ndarray, state: np.ndarray, amounts: np.ndarray, allowed: np.ndarray
) -> tuple[int, int]:
    """The unit and the column of the allowed move with the least change in loss for its amount."""
    change = losses - _at(losses, state)[:, None]
    ratios = np.divide(change, amounts, out=np.full(change.shape, np.inf), where=allowed)
    return divmod(int(ratios.argmin()), ratios.shape[1])
