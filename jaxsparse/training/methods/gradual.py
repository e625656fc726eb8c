"""Gradual pruning on a cubic schedule."""

import dataclasses
from typing import Any

import jax

from jaxsparse.masks.apply import Masks
from jaxsparse.masks.budgets import Ramp
from jaxsparse.masks.rules import Spec
from jaxsparse.training.methods.base import (
    FromSpec,
    Snapshot,
    check_span,
    check_steps,
)


@dataclasses.dataclass(frozen=True)
class Gradual(FromSpec):
    """Prunes a little more at `begin`, `begin + every`, …, and reaches the spec at `end`.

    At step t the pruned share of the units that the spec would remove, lowest scores first, is

        1 − (1 − p)³,   p = (t − begin) / (end − begin)

    (Zhu and Gupta, 2017, "To prune, or not to prune"). So it serves every pattern, N:M included.
    What is pruned stays pruned. Steps count from 0: run more than `end` of them.

    Attributes:
        spec: The target: a pattern, a rule or a list of rules.
        begin: The step of the first refresh.
        end: The step of the last. With `end == begin`, everything goes at once.
        every: The steps between refreshes.
        key: For scores that are random.

    Example:
        >>> tx = js.sparsify(optax.sgd(0.1), js.Gradual(js.Unstructured(0.5), end=2, every=1))
        >>> params = {"kernel": jnp.arange(1.0, 17.0).reshape(4, 4)}
        >>> state, update = tx.init(params), jax.jit(tx.update)
        >>> for _ in range(3):
        ...     updates, state = update(params, state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(jnp.count_nonzero(params["kernel"]))
        16
        9
        8
    """

    spec: Spec
    _: dataclasses.KW_ONLY
    begin: int = 0
    end: int
    every: int = 100
    key: Any = None

    def __post_init__(self) -> None:
        check_span(self.begin, self.end)
        check_steps("every", self.every, least=1)
        super().__post_init__()

    def due(self, step: jax.Array) -> jax.Array:
        on_the_way = (self.begin <= step) & (step < self.end)
        return (on_the_way & ((step - self.begin) % self.every == 0)) | (step == self.end)

    def refresh(self, now: Snapshot) -> Masks:
        # Rounded up, since `end` may come sooner than a whole interval after the refresh before.
        index = -((self.begin - now.step) // self.every)
        return self._prune(now, prior=now.masks, ramp=Ramp(self._shares(), index))

    def _shares(self) -> tuple[float, ...]:
        span = self.end - self.begin
        return (*(1 - (1 - done / span) ** 3 for done in range(0, span, self.every)), 1.0)
