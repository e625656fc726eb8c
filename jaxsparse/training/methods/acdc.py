"""Alternating compressed and decompressed training."""

import dataclasses
from typing import Any

import jax

from jaxsparse.masks.apply import Masks
from jaxsparse.masks.rules import Spec
from jaxsparse.training.methods.base import (
    Arrays,
    FromSpec,
    Snapshot,
    check_span,
    check_steps,
)


@dataclasses.dataclass(frozen=True)
class ACDC(FromSpec):
    """Alternates `period` sparse and `period` dense steps from `begin`; stays sparse from `end`.

    Step t is sparse when

        t ≥ end,   or   t ≥ begin and ⌊(t − begin) / period⌋ is even

    (Peste et al., 2021, "AC/DC: Alternating Compressed/DeCompressed Training of Deep Neural
    Networks"). Each sparse phase prunes the dense weights to the spec afresh. In a dense phase the
    pruned weights train on from zero, with fresh moments.

    Attributes:
        spec: A pattern, a rule or a list of rules.
        begin: The first sparse step.
        end: The step from which there are no more dense ones.
        period: The length of each phase.
        key: For scores that are random.
        prior: Earlier masks to start from. What they prune stays pruned, in the dense phases too,
            and counts toward the spec. The state's `memory` holds them.

    Example:
        >>> tx = js.sparsify(optax.sgd(0.1), js.ACDC(js.NM(2, 4), end=2, period=1))
        >>> params = grads = {"kernel": jnp.arange(1.0, 5.0).reshape(4, 1)}
        >>> state, update = tx.init(params), jax.jit(tx.update)
        >>> for _ in range(4):
        ...     updates, state = update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(js.density(params))
        0.5
        1.0
        0.5
        0.5
    """

    spec: Spec
    _: dataclasses.KW_ONLY
    begin: int = 0
    end: int
    period: int
    key: Any = None
    prior: Masks | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_span(self.begin, self.end)
        check_steps("period", self.period, least=1)
        super().__post_init__()

    def init_memory(self, weights: Arrays) -> Masks | None:
        return None if self.prior is None else self._prior_for(weights)

    def due(self, step: jax.Array) -> jax.Array:
        return self._is_sparse(step) != self._is_sparse(step - 1)

    def refresh(self, now: Snapshot) -> Masks:
        prior = {} if self.prior is None else now.memory
        dense = ~self._is_sparse(now.step)
        masks = self._prune(now, self._plan(now), prior)
        return {path: mask | (dense & prior.get(path, True)) for path, mask in masks.items()}

    def _is_sparse(self, step: jax.Array) -> jax.Array:
        even_phase = (step - self.begin) // self.period % 2 == 0
        return (step >= self.end) | ((step >= self.begin) & even_phase)
