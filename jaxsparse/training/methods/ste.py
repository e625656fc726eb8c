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
)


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

    def __post_init__(self) -> None:
        check_number("decay", self.decay)
        super().__post_init__()

    def init_masks(self, params: Any, registry: Registry) -> Masks:
        leaves, plan = flatten(params), make_plan(params, self.spec, registry)
        weights = {path: jnp.asarray(leaves[path]) for path in plan.targets}
        return plan_masks(plan, weights, grads=jax.tree.map(jnp.ones_like, weights), key=self.key)

    def init_memory(self, weights: Arrays) -> Arrays:
        return weights

    def advance(self, now: Snapshot, optimize: Optimize) -> StepResult:
        # Where the params have a value it counts, so that changes made to them are not undone.
        dense = {path: where_like(w != 0, w, now.memory[path]) for path, w in now.weights.items()}
        grads = {
            path: self._refine(now.grads[path], dense[path], mask)
            for path, mask in now.masks.items()
        }
        updates = optimize(dense, grads, {})
        trained = {path: (w + updates[path]).astype(w.dtype) for path, w in dense.items()}
        masks = plan_masks(self._plan(now), trained, grads=now.grads, key=self.key)
        # The difference is exactly zero or exactly the dense weight, so it adds no rounding.
        moves = {path: (dense[path] - w) + updates[path] for path, w in now.weights.items()}
        return StepResult(cancel_pruned(moves, now.weights, masks), now.store(masks), trained)

    def _refine(self, grad: jax.Array, weight: jax.Array, mask: jax.Array) -> jax.Array:
        return where_like(mask, grad, grad + float(self.decay) * weight.astype(grad.dtype))
