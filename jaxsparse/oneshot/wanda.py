"""Wanda: pruning by weights and activations, with no refit."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse.oneshot.matrices import unwrap
from jaxsparse.oneshot.solving import MatrixSolver, Pruned
from jaxsparse.patterns.base import Pattern
from jaxsparse.patterns.layout import Layout
from jaxsparse.patterns.ranked import Unstructured
from jaxsparse.patterns.selection import keep_highest


@dataclasses.dataclass(frozen=True)
class Wanda(MatrixSolver):
    """Ranks by |Wᵢⱼ| · ‖Xᵢ‖, and leaves the kept weights as they are.

    Sun et al., "A Simple and Effective Pruning Approach for Large Language Models", 2023.

    Attributes:
        per_output: Whether `Unstructured` ranks within each output unit, as in the paper. The
            layer's total stays exact: where the outputs cannot share it evenly, the first ones
            keep one more weight. If False, the pattern is taken as it is.

    >>> weight, gram = jnp.array([[1.0], [2.0]]), jnp.diag(jnp.array([9.0, 1.0]))
    >>> js.Wanda().solve(weight, gram, js.Unstructured(0.5))[0].ravel().tolist()
    [1.0, 0.0]
    """

    per_output: bool = True

    def _prune(self, weight: jax.Array, gram: jax.Array, pattern: Pattern, prior: Any) -> Pruned:
        scores = jnp.abs(weight) * jnp.sqrt(jnp.diagonal(gram))[:, None]
        inner = unwrap(pattern)
        if self.per_output and isinstance(inner, Unstructured) and not inner.per_output:
            keep = scores.size - round(inner.sparsity * scores.size)
            room = jnp.full(scores.shape[1], len(scores)) if prior is None else prior.sum(0)
            return weight, keep_highest(scores, _share(keep, room), stack=(1,), prior=prior)
        return weight, pattern.mask(scores, Layout(), prior=prior)


def _share(total: int, room: jax.Array) -> jax.Array:
    """Shares a total as evenly as each one's room allows."""

    def refine(step: jax.Array, level: jax.Array) -> jax.Array:
        higher = level + (1 << (29 - step))
        return jnp.where(jnp.minimum(room, higher).sum() <= total, higher, level)

    level = jax.lax.fori_loop(0, 30, refine, 0)
    shares, has_room = jnp.minimum(room, level), room > level
    return shares + (has_room & (jnp.cumsum(has_room) <= total - shares.sum()))
