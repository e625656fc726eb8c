"""What `adagrad` remembers between steps, and reading the learning rate from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxsparse.core.paths import PyTree, flatten, nearest
from jaxsparse.embedding.masks import prune_accumulators
from jaxsparse.embedding.rows import as_ids, lookup, per_row
from jaxsparse.embedding.update_rule import step_size


class AdagradState(NamedTuple):
    """The state of `adagrad`.

    Attributes:
        adagrad_step: The number of updates so far.
        accumulators: The sums of squares, as a tree like the params, in at least float32. A
            row-wise one has the shape `(rows, 1)`.
        masks: By path, a `PackedMask`, or `optax.MaskedNode()` for a leaf that optax hides.
        mask_changed: Whether the next step applies the masks to whole tables.
        out_of_range: How many ids past the end of their table have been dropped so far.
        last_rates: By path, the learning rate of the last step, after the schedule and LARS.
        last_eps: The `eps` of the last step.
    """

    adagrad_step: jax.Array
    accumulators: PyTree
    masks: Any
    mask_changed: jax.Array
    out_of_range: jax.Array
    last_rates: Any
    last_eps: jax.Array

    def held_masks(self) -> Mapping[str, Any]:
        return self.masks

    def with_masks(self, masks: Mapping[str, Any]) -> Self:
        kept = jax.tree.map(jnp.bitwise_and, dict(self.masks), dict(masks))
        accumulators = prune_accumulators(self.accumulators, kept)
        # Derived from the old flag, so that it keeps its devices and nothing recompiles.
        changed = jnp.logical_or(self.mask_changed, True)
        return self._replace(accumulators=accumulators, masks=masks, mask_changed=changed)


def effective_learning_rate(opt_state: Any, path: str, ids: jax.Array | None = None) -> jax.Array:
    """The factor `rate / (√accumulator + eps)` by which the last step scaled a leaf's gradient.

    It is positive, includes the schedule and LARS, and has the shape of the accumulator. It takes
    no account of the mask: a pruned weight does not move, whatever this says.

    Args:
        opt_state: The state of `adagrad`, or any tree around it.
        path: The leaf.
        ids: Only these rows, which avoids a pass over the table. Ids outside it get 0.

    Example:
        >>> tx, params = js.embedding.adagrad(0.5, eps=0.0), {"w": jnp.zeros(2)}
        >>> _, state = tx.update({"w": jnp.array([1.0, 4.0])}, tx.init(params), params)
        >>> js.embedding.effective_learning_rate(state, "w").tolist()
        [0.5, 0.125]
    """
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, AdagradState))
    states = [nnx.as_pure(node) for node in nodes if isinstance(node, AdagradState)]
    if not states:
        raise ValueError(f"This {type(opt_state).__name__} holds no state of js.embedding.adagrad.")
    for state in states:
        if path in state.last_rates:
            rate, accumulator = state.last_rates[path], flatten(state.accumulators)[path]
            if ids is not None:
                ids = as_ids(ids, "The ids")
                rate = jnp.where((ids >= 0) & (ids < len(accumulator)), rate, 0)
                accumulator = lookup(accumulator, ids)
                rate = per_row(rate, accumulator.ndim)
            return step_size(rate, accumulator, state.last_eps)
    trained = [known for state in states for known in state.last_rates]
    raise ValueError(f"js.embedding.adagrad trains no leaf {path!r}. {nearest(path, trained)}")
