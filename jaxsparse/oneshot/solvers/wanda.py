"""Wanda: pruning by weights and activations, with no refit."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.oneshot.solvers.base import MatrixSolver, choose
from jaxsparse.oneshot.solvers.contract import Pruned, SolverNeeds
from jaxsparse.oneshot.solvers.matrix_pattern import unwrap
from jaxsparse.patterns.base import Pattern
from jaxsparse.patterns.ranked import Unstructured
from jaxsparse.patterns.topk.counts import count_true, last_true
from jaxsparse.patterns.topk.keys import key_space, order_keys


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

    @property
    def needs(self) -> SolverNeeds:
        """What it needs of `one_shot`: only the inputs' norms."""
        return SolverNeeds(diagonal_only=True)

    def _prune(self, weight: jax.Array, gram: jax.Array, pattern: Pattern, prior: Any) -> Pruned:
        scores = jnp.abs(weight) * jnp.sqrt(jnp.diagonal(gram))[:, None]
        inner = unwrap(pattern)
        if not (self.per_output and type(inner) is Unstructured and not inner.per_output):
            return weight, choose(pattern, scores, prior)
        total = scores.size - round(inner.sparsity * scores.size)
        outputs = scores.shape[1]
        if prior is None:
            keep: Any = (total + outputs - 1 - np.arange(outputs)) // outputs
        else:
            keep = _share(total, prior.sum(0))
        return weight, _highest_of_each_output(scores, keep, prior)


def _highest_of_each_output(scores: jax.Array, keep: Any, prior: Any) -> jax.Array:
    """Plain bisection. It compiles in a quarter of `keep_highest`'s time, and runs just once."""
    keys = order_keys(scores, prior)
    space = key_space(scores.dtype)
    lowest = np.full(scores.shape[1], space.pruned)
    highest = np.full(scores.shape[1], space.beyond - 1)

    def keeps_enough(threshold: jax.Array) -> jax.Array:
        return count_true(keys >= threshold[None], [0]) >= keep

    threshold = last_true(keeps_enough, lowest, highest)[None]
    above = keys > threshold
    tied = keys == threshold
    room = keep - count_true(above, [0])
    return above | (tied & (jnp.cumsum(tied, 0) <= room[None]))


def _share(total: int, room: jax.Array) -> jax.Array:
    """Shares a total as evenly as each one's room allows."""
    level = last_true(lambda n: jnp.minimum(room, n).sum() <= total, np.int32(0), np.int32(total))
    shares = jnp.minimum(room, level)
    has_room = room > level
    gets_one_more = has_room & (jnp.cumsum(has_room) <= total - shares.sum())
    return shares + gets_one_more
