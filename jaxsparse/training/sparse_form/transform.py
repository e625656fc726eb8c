"""`sparsify` for params in sparse form. The patterns are in the params, and move by the updates."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsparse.core.paths import PyTree, flatten, map_leaves, replace_leaves
from jaxsparse.core.sharding import is_traced, where_like
from jaxsparse.core.stored_sparse import is_stored_sparse
from jaxsparse.masks.registry import Registry
from jaxsparse.training.methods.base import cancel_pruned
from jaxsparse.training.methods.regrowth import GSE, SET
from jaxsparse.training.moments import place_moments, reset_pruned
from jaxsparse.training.sparse_form.refresh import check_method, refresh
from jaxsparse.training.sparse_form.shape_check import refuse_matrix_optimizers
from jaxsparse.training.sparse_form.weights import (
    MaskedWeight,
    TrainableWeight,
    is_inexact,
    is_trainable,
    nan_unless,
    trainable_weights,
)
from jaxsparse.training.state import NOT_A_PARAM, is_placeholder


class SparseFormState(NamedTuple):
    """The state of `sparsify` for params in sparse form.

    Attributes:
        sparse_step: The number of updates so far, less those whose refresh was postponed.
        checksum: That of the patterns after an update that changed them, and otherwise 0.
        counts: For `mask_metrics`: each weight's kept and dense sizes, in float32, by path.
        inner_state: The state of the wrapped optimizer.
    """

    sparse_step: jax.Array
    checksum: jax.Array
    counts: Any
    inner_state: optax.OptState


def sparse_form_transformation(
    optimizer: optax.GradientTransformationExtraArgs, method: SET | GSE | None, registry: Registry
) -> optax.GradientTransformationExtraArgs:
    """Runs the optimizer on the kept values, and the method on the patterns."""

    def init(params: optax.Params) -> SparseFormState:
        step = jnp.zeros((), jnp.int32)
        checksum = jnp.zeros((), jnp.uint32)
        if is_placeholder(params):
            return SparseFormState(step, checksum, NOT_A_PARAM, optimizer.init(params))
        weights = _checked_weights(params)
        check_method(method, weights)
        for weight in weights.values():
            weight.check_header()
        values = _floating_leaves(params)
        sparse = [path for path, weight in weights.items() if isinstance(weight, TrainableWeight)]
        if sparse:
            refuse_matrix_optimizers(optimizer, values, sparse)
        counts = {path: kept_and_dense_size(weight) for path, weight in weights.items()}
        inner_state = place_moments(optimizer.init(values), values)
        return SparseFormState(step, checksum, counts, inner_state)

    def update(
        grads: optax.Updates, state: SparseFormState, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, SparseFormState]:
        weights = _checked_weights(params)
        weight_grads = trainable_weights(grads)
        missing = weights.keys() - weight_grads.keys()
        if missing:
            raise ValueError(
                f"The gradients have no sparse weight at {min(missing)!r}. They must have the "
                "structure of the params: jax.grad(fast_fn, allow_int=True)(fast, ...)."
            )
        values = _floating_leaves(params)
        value_grads = _floating_leaves(grads)
        step = state.sparse_step
        changes = refresh(method, step, state.checksum, weights, weight_grads, values, registry)

        # Regrown weights skip this step, so they end it at zero and with fresh moments.
        old = flatten(values)
        masks = {path: mask.reshape(old[path].shape) for path, mask in changes.training.items()}
        seen = _masked(values, masks)
        inner_state = reset_pruned(optimizer, state.inner_state, seen, masks)
        updates, inner_state = optimizer.update(
            _masked(value_grads, masks), inner_state, seen, **extra_args
        )
        by_path = flatten(updates)
        by_path |= cancel_pruned(by_path, old, masks)
        if is_traced(changes.intact):
            by_path |= {path: nan_unless(changes.intact, by_path[path]) for path in weights}
        elif not changes.intact:
            raise ValueError(
                "The last update changed the patterns, but these params do not have that change. "
                "Apply every update, and put all that scales or clips it inside js.sparsify."
            )

        def update_of(path: str, leaf: Any) -> Any:
            if is_trainable(leaf):
                return _weight_update(leaf, by_path[path], changes.patterns.get(path, {}))
            if path in by_path or not hasattr(leaf, "dtype"):
                return by_path.get(path)
            return jnp.zeros_like(leaf)

        step = jnp.where(changes.postponed, step, optax.safe_increment(step))
        new_state = SparseFormState(step, changes.checksum, state.counts, inner_state)
        return map_leaves(update_of, params, is_trainable), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def kept_and_dense_size(weight: Any) -> jax.Array:
    """The two numbers in float32, since they may not fit an int32."""
    kept = jnp.asarray(weight.kept_counts(), np.float32).sum()
    return jnp.stack([kept, np.float32(math.prod(weight.shape))])


def _checked_weights(params: Any) -> dict[str, Any]:
    if params is None:
        raise ValueError(
            "sparsify needs the params, which hold the patterns. "
            "Call `tx.update(grads, state, params)`."
        )
    for path, leaf in flatten(params, is_stored_sparse).items():
        if is_stored_sparse(leaf) and not is_trainable(leaf):
            raise TypeError(
                f"{path!r} is packed for inference, and cannot be trained. Make the params with "
                "js.accelerate(..., trainable=True)."
            )
    weights = trainable_weights(params)
    if not weights:
        raise ValueError(
            "sparsify got no masks, and the params hold no sparse weight, so nothing would be kept "
            "sparse. Give it the masks, as js.sparsify(optimizer, masks) or js.SET(masks, ...), or "
            "train the params from js.accelerate(..., trainable=True) or js.init_sparse."
        )
    return weights


def _floating_leaves(tree: PyTree) -> PyTree:
    """What the inner optimizer sees: each weight's kept values at its path, and no integers."""

    def floating(_: str, leaf: Any) -> Any:
        if isinstance(leaf, TrainableWeight):
            # The rank stays, since masks for weight decay often go by `ndim`.
            ones = [1] * (len(leaf.shape) - len(leaf.stack) - 1)
            kept = leaf.values[..., : leaf.kept_slots * leaf.grid.area]
            return kept.reshape(*leaf.stack, *ones, -1)
        if isinstance(leaf, MaskedWeight):
            return leaf.values
        return leaf if is_inexact(leaf) else None

    return map_leaves(floating, tree, is_trainable)


def _masked(tree: PyTree, masks: dict[str, jax.Array]) -> PyTree:
    leaves = flatten(tree)
    masked = {path: where_like(mask, jnp.asarray(leaves[path])) for path, mask in masks.items()}
    return replace_leaves(tree, masked)


def _weight_update(weight: Any, values: jax.Array, pattern: dict[str, jax.Array]) -> Any:
    """What `optax.apply_updates` is to add to each of a weight's arrays."""
    if isinstance(weight, TrainableWeight):
        values = values.reshape(*weight.stack, -1)
        if weight.grid.candidates:
            zeros = weight.grid.candidates * weight.grid.area
            values = jnp.pad(values, [(0, 0)] * len(weight.stack) + [(0, zeros)])
    return jax.tree.map(jnp.zeros_like, weight).replace(values=values, **pattern)
