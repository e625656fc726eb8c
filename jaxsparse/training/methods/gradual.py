"""Gradual pruning on a cubic schedule."""

import dataclasses
from typing import Any, cast

import jax

from jaxsparse.core.sharding import is_traced
from jaxsparse.masks.apply import Masks
from jaxsparse.masks.budgets import Ramp, total_units
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.plan import Plan, Target
from jaxsparse.masks.rules import Spec
from jaxsparse.patterns.ranked import RankedPattern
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
        prior: Earlier masks to start from. What they prune stays pruned and counts toward the
            spec, and the schedule starts at their sparsity.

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
    prior: Masks | None = dataclasses.field(default=None, repr=False)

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
        plan, span = self._plan(now), self.end - self.begin
        left = 1 - self._share_done(plan)
        shares = [1 - left * (1 - done / span) ** 3 for done in range(0, span, self.every)]
        return self._prune(now, plan, now.masks, Ramp((*shares, 1.0), index))

    def _share_done(self, plan: Plan) -> float:
        """The share of the spec's work that the prior has done, where it has done the least.

        It is taken as 0 where units cannot be counted on the host: for N:M, and a traced prior.
        """
        prior = self.prior or {}
        ranked = all(
            isinstance(target.pattern, RankedPattern) and target.prune_fn is None
            for target in plan.targets.values()
        )
        if not prior or not ranked or is_traced(prior):
            return 0.0

        def pruned(target: Target) -> int:
            if target.path not in prior:
                return 0
            with jax.ensure_compile_time_eval():
                pattern = cast(RankedPattern, target.pattern)
                live = pattern.live_units(unpack(prior[target.path]), target.layout)
            return total_units([target])[0] - int(live.exact().sum())

        shares = [1.0]
        for targets in plan.by_rule():
            for budget in (
                [[t] for t in targets] if targets[0].rule.spread == "uniform" else [targets]
            ):
                if wanted := total_units(budget)[1]:
                    shares.append(sum(map(pruned, budget)) / wanted)
        return min(shares)
