"""The sparse-refined straight-through estimator."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse.core.checks import check_number
from jaxsparse.core.paths import flatten
from jaxsparse.core.sharding import where_like
from jaxsparse.masks.apply import Masks
from jaxsparse.masks.make import plan_masks
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.plan import make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Spec
from jaxsparse.training.methods.base import (
    Arrays,
    FromSpec,
    Optimize,
    Snapshot,
    StepResult,
    cancel_pruned,
    if_finite,
)
from jaxsparse.training.state import AnyMask


@dataclasses.dataclass(frozen=True)
class STE(FromSpec):
    """Trains dense weights on the gradient of their pruned form, and re-masks after every step.

    With dense weights w and their mask m, the optimizer updates w from

        ∇L(m ⊙ w) + decay · (1 − m) ⊙ w

    (SR-STE: Zhou et al., 2021, "Learning N:M Fine-grained Structured Sparse Neural Networks From
    Scratch"). The params hold m ⊙ w, so the model needs no change; w is in the state's `memory`.
    Give `init` the dense params. They are sparse from the first update on.

    Attributes:
        spec: A pattern, a rule or a list of rules. A score that needs gradients sees ones in
            `init`.
        decay: Pulls pruned weights towards zero, so that masks settle. 0 is the plain estimator.
        key: For scores that are random; every step uses the same.
        prior: Earlier masks to start from. What they prune stays pruned, in w too, and counts
            toward the spec. The state's `memory` is then `{"dense": w, "prior": masks}`.

    Example:
        >>> params = {"kernel": jnp.array([[4.0], [3.0], [2.0], [1.0]])}
        >>> tx = js.sparsify(optax.sgd(1.0), js.STE(js.NM(2, 4), decay=0.0))
        >>> grads = {"kernel": jnp.array([[0.0], [0.0], [0.0], [-4.0]])}
        >>> updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
        >>> optax.apply_updates(params, updates)["kernel"].ravel().tolist()
        [4.0, 0.0, 0.0, 5.0]
    """

    spec: Spec
    _: dataclasses.KW_ONLY
    decay: float = 2e-4
    key: Any = None
    prior: Masks | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_number("decay", self.decay)
        super().__post_init__()

    def init_masks(self, params: Any, registry: Registry) -> Masks:
        leaves, masks = flatten(params), super().init_masks(params, registry)
        weights = {path: jnp.asarray(leaves[path]) for path in masks if path in leaves}
        plan, prior = make_plan(params, self.spec, registry, warn=False), self._prior_for(weights)
        ones = jax.tree.map(jnp.ones_like, weights)
        return masks | plan_masks(plan, weights, grads=ones, key=self.key, prior=prior)

    def init_memory(self, weights: Arrays) -> Any:
        return (
            weights if self.prior is None else {"dense": weights, "prior": self._prior_for(weights)}
        )

    def advance(self, now: Snapshot, optimize: Optimize) -> StepResult:
        memory = {"dense": now.memory, "prior": {}} if self.prior is None else now.memory
        prior = memory["prior"]

        def within_prior(arrays: Arrays) -> Arrays:
            return arrays | {path: where_like(mask, arrays[path]) for path, mask in prior.items()}

        # Where the params have a value it counts, so that changes made to them are not undone.
        dense = within_prior(
            {path: where_like(w != 0, w, memory["dense"][path]) for path, w in now.weights.items()}
        )
        grads = {p: self._refine(now.grads[p], dense[p], mask) for p, mask in now.masks.items()}
        updates = within_prior(optimize(dense, within_prior(grads), prior))
        trained = {path: (w + updates[path]).astype(w.dtype) for path, w in dense.items()}
        # The difference is exactly zero or exactly the dense weight, so it adds no rounding.
        moves = {path: (dense[path] - w) + updates[path] for path, w in now.weights.items()}
        for path in trained:  # Else XLA computes both again later, from a copy of the old memory.
            trained[path], moves[path] = jax.lax.optimization_barrier((trained[path], moves[path]))

        def remask(now: Snapshot) -> dict[str, AnyMask]:
            masks = plan_masks(self._plan(now), trained, grads=now.grads, key=self.key, prior=prior)
            return now.store(prior | masks)

        stored, _ = if_finite(remask, now, now.stored)
        masks = {path: unpack(mask) for path, mask in stored.items()}
        memory = trained if self.prior is None else {"dense": trained, "prior": prior}
        return StepResult(cancel_pruned(moves, now.weights, masks), stored, memory)

    def _refine(self, grad: jax.Array, weight: jax.Array, mask: jax.Array) -> jax.Array:
        return where_like(mask, grad, grad + float(self.decay) * weight.astype(grad.dtype))
