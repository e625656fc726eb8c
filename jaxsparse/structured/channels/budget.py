"""How much of a model may remain. Shares are arrays: of the FLOPs, and of the parameters."""

import dataclasses

import numpy as np

from jaxsparse.core.checks import check_fraction
from jaxsparse.core.errors import InputError

TOLERANCE = 0.03
"""How far under its budget a model may land without a reason being given."""

ROUNDING = 1e-9
"""A difference between two shares that counts as none."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """The most that may remain of a model, as shares of the dense one's. Give one or both.

    Attributes:
        flops: The share of the FLOPs, as `cost` counts them for the first batch.
        parameters: The share of the parameters, embeddings and batch statistics included.

    Example:
        >>> js.Budget(flops=0.5)
        Budget(flops=0.5, parameters=None)
    """

    flops: float | None = None
    parameters: float | None = None

    def __post_init__(self) -> None:
        if self.flops is None and self.parameters is None:
            raise InputError("Budget() limits nothing. Give flops=0.5, parameters=0.5, or both.")
        for name, value in dataclasses.asdict(self).items():
            if value is not None:
                object.__setattr__(self, name, check_fraction(name, value))
            if value == 0:
                raise InputError(f"{name} is 0, but it is the share that remains. Give more.")


def limits_of(budget: Budget) -> np.ndarray:
    """The largest shares of the FLOPs and of the parameters."""
    return np.array([budget.flops or np.inf, budget.parameters or np.inf]) + ROUNDING


def in_words(shares: np.ndarray, budget: Budget) -> str:
    """Those of the two shares that the budget limits."""
    parts = []
    if budget.flops is not None:
        parts.append(f"{shares[0]:.1%} of the FLOPs")
    if budget.parameters is not None:
        parts.append(f"{shares[1]:.1%} of the parameters")
    return " and ".join(parts)
