"""A budget, and sharing it among groups of channels by the damage for each FLOP or parameter."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxsparse.core.checks import check_fraction
from jaxsparse.structured.channel_costs import ChannelCosts
from jaxsparse.structured.groups import ChannelGroup

TOLERANCE = 0.03
"""How far under its budget a model may land without a reason being given."""

_MOST_SIZES = 128
_ROUNDING = 1e-9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """The most that may remain of a model, as shares of the dense one's. Give one or both.

    Attributes:
        flops: The share of the FLOPs, as `cost` counts them for the first batch.
        parameters: The share of the parameters, embeddings and batch statistics included.

    >>> js.Budget(flops=0.5)
    Budget(flops=0.5, parameters=None)
    """

    flops: float | None = None
    parameters: float | None = None

    def __post_init__(self) -> None:
        if self.flops is None and self.parameters is None:
            raise ValueError("Budget() limits nothing. Give flops=0.5, parameters=0.5, or both.")
        for name, value in dataclasses.asdict(self).items():
            if value is not None:
                object.__setattr__(self, name, check_fraction(name, value))
            if value == 0:
                raise ValueError(f"{name} is 0, but it is the share that remains. Give more.")


def limits_of(budget: Budget) -> np.ndarray:
    """The largest shares of the FLOPs and of the parameters."""
    return np.array([budget.flops or np.inf, budget.parameters or np.inf]) + _ROUNDING


def size_step(group: ChannelGroup, multiple_of: int) -> int:
    """The number of channels that a group's new size has to be a multiple of."""
    return multiple_of // math.gcd(multiple_of, group.width)


class Allocation:
    """The sizes that the groups may take, and the search among them.

    Args:
        groups: The groups that may lose channels.
        costs: What they cost.
        multiple_of: What the features that each layer keeps have to be a multiple of.
        uniform: Whether like groups take one size.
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
        kinds = [(g.size, g.width, len(g.producers)) if uniform else g for g in groups]
        numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
        self._costs, self._may_empty = costs, not (uniform or keep_branches)
        self._unit = np.array([numbers[kind] for kind in kinds])
        self._members = self._unit[None] == np.arange(len(numbers))[:, None]
        # A unit is the groups that take one size. Its row runs from its full size down to 0.
        firsts = [groups[row.argmax()] for row in self._members]
        rows = [_sizes(group.size, size_step(group, multiple_of)) for group in firsts]
        self._sizes = np.array([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
        self._kept = self._sizes / self._sizes[:, :1]
        self._empty = (self._sizes > 0).sum(1)

    def least(self, budget: Budget) -> np.ndarray:
        """The shares that remain if channels go until the budget is met, or none are left."""
        return self._shares(self._descend(np.sqrt(1 - self._kept), limits_of(budget)))

    def choose(self, damages: Sequence[np.ndarray], budget: Budget) -> list[int]:
        """Each group's size, given the damage that its channels do as they go one by one."""
        totals = np.zeros(self._sizes.shape)
        for unit, own in zip(self._unit, damages, strict=True):
            totals[unit] += np.cumsum([0, *own])[len(own) - self._sizes[unit]]
        limits = limits_of(budget)
        state = self._refill(self._descend(totals, limits), totals, limits)
        return _at(self._sizes, state)[self._unit].tolist()

    def _shares(self, state: np.ndarray) -> np.ndarray:
        return self._costs.shares(_at(self._kept, state)[self._unit])

    def _savings(self, state: np.ndarray) -> np.ndarray:
        """Of each cost, for each unit and size, to first order."""
        kept = _at(self._kept, state)
        slopes = self._members @ self._costs.slopes(kept[self._unit])
        return slopes.T[:, :, None] * (kept[:, None] - self._kept)

    def _descend(self, damages: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """Cuts the unit that does the least damage for what it saves, until the limits are met.

        A cut may be of any length, so a branch can go whole although its first channels are dear.
        """
        state, columns = np.zeros(len(self._sizes), int), np.arange(self._sizes.shape[1])
        last = self._empty - (not self._may_empty)
        while (excess := (self._shares(state) - limits)[:, None, None]).max() > 0:
            savings = self._savings(state)
            useful = np.minimum(savings, np.maximum(excess, 0)).sum(0)
            allowed = (columns > state[:, None]) & (columns <= last[:, None]) & (useful > _ROUNDING)
            if not allowed.any():
                break
            close = allowed & ((savings - excess).min(0) <= TOLERANCE)
            unit, column = _cheapest(damages, state, useful, close if close.any() else allowed)
            if column < self._empty[unit]:
                state[unit] = column
            elif dead := self._costs.branch({unit, *np.flatnonzero(state == self._empty)}):
                state[list(dead)] = self._empty[list(dead)]
            else:
                last[unit] -= 1
        return state

    def _refill(self, state: np.ndarray, damages: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """Gives back what the last cut took beyond the budget, most valuable first."""
        columns = np.arange(self._sizes.shape[1])
        allowed = np.broadcast_to((state < self._empty)[:, None], self._sizes.shape).copy()
        while True:
            extra, room = -self._savings(state), (limits - self._shares(state))[:, None, None]
            allowed &= (columns < state[:, None]) & (extra <= room).all(0)
            if not allowed.any():
                return state
            spent = np.maximum(extra[np.isfinite(limits)].sum(0), _ROUNDING)
            unit, column = _cheapest(damages, state, spent, allowed)
            larger = np.where(np.arange(len(state)) == unit, column, state)
            state = larger if (self._shares(larger) <= limits).all() else state
            allowed[unit, column] = False


def _sizes(size: int, step: int) -> np.ndarray:
    """Multiples of the step, or in a large group of a power of two times it."""
    coarse = step * 2 ** max(math.ceil(math.log2(size / step / _MOST_SIZES)), 0)
    return np.unique([*range(0, size, coarse), min(step, size), size])[::-1]


def _at(table: np.ndarray, state: np.ndarray) -> np.ndarray:
    return table[np.arange(len(state)), state]


def _cheapest(
    damages: np.ndarray, state: np.ndarray, amounts: np.ndarray, allowed: np.ndarray
) -> tuple[int, int]:
    """The allowed move with the least change in damage for its amount."""
    change = damages - _at(damages, state)[:, None]
    ratios = np.divide(change, amounts, out=np.full(change.shape, np.inf), where=allowed)
    return divmod(int(ratios.argmin()), ratios.shape[1])
