"""Placing and resetting the per-weight state of any optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath

from jaxsparse.core.paths import flatten, replace_leaves
from jaxsparse.core.sharding import copy_like, where_like
from jaxsparse.masks.apply import Masks
from jaxsparse.training.mirrors import find_mirrors


def place_moments(state: Any, params: Any) -> Any:
    """Gives per-weight state the sharding of its weight, which a jitted `zeros_like` loses."""
    mirrors, weights = find_mirrors(state, params), flatten(params)

    def place(keys: KeyPath, value: Any) -> Any:
        weight = weights[mirrors[keys][0]] if keys in mirrors else None
        if isinstance(weight, jax.core.Tracer) and np.shape(value) == weight.shape:
            return copy_like(value, weight)
        return value

    return jax.tree.map_with_path(place, state)


def forget_pruned(
    optimizer: optax.GradientTransformation, state: Any, params: Any, masks: Masks
) -> Any:
    """Returns `state` with the per-weight values of pruned weights as `init` would make them.

    Initial values, and not zeros, because Adagrad's accumulator and Rprop's step size start
    elsewhere. Statistics that weights share, such as Adafactor's rows and columns, stay.
    """
    if not masks:
        return state
    fresh_state = optimizer.init(params)
    fresh = dict(jax.tree.leaves_with_path(fresh_state))
    owners = _owners(optimizer, fresh_state, params, masks)
    weights = flatten(params)
    total = sum(np.size(weight) for weight in weights.values())

    def forget(keys: KeyPath, value: Any) -> Any:
        if keys not in fresh or getattr(value, "dtype", None) == np.bool_:
            return value  # Bools are the masks of a transformation inside.
        if keys in owners:
            mask = masks[owners[keys]]
        elif np.shape(value) == (total,):
            mask = _ravel(masks, weights)  # The state of `optax.flatten`.
        else:
            return value
        return where_like(mask, jnp.asarray(value), fresh[keys])

    return jax.tree.map_with_path(forget, state)


def _owners(
    optimizer: optax.GradientTransformation, state: Any, params: Any, masks: Masks
) -> dict[KeyPath, str]:
    """The path of the masked weight that each per-weight array of `state` belongs to."""
    mirrors = {keys: of for keys, of in find_mirrors(state, params).items() if of[0] in masks}
    # Beside a square weight, a record may hold a preconditioner (Shampoo, SOAP) of the same shape.
    # It gives itself away by not following the weight when that is made oblong.
    square = {path for path, in_record in mirrors.values() if in_record and _is_square(masks[path])}
    if square:
        weights = flatten(params)
        oblong = replace_leaves(params, {path: _oblong(weights[path]) for path in square})
        confirmed = find_mirrors(jax.eval_shape(optimizer.init, oblong), oblong)
        mirrors = {keys: of for keys, of in mirrors.items() if keys in confirmed or not of[1]}
    return {keys: path for keys, (path, _) in mirrors.items()}


def _is_square(array: jax.Array) -> bool:
    return array.ndim == 2 and array.shape[0] == array.shape[1]


def _oblong(weight: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((weight.shape[0], weight.shape[1] + 1), weight.dtype)


def _ravel(masks: Masks, weights: dict[str, Any]) -> jax.Array:
    whole = [masks.get(path, jnp.ones(np.shape(w), bool)) for path, w in weights.items()]
    return jnp.concatenate([mask.ravel() for mask in whole])
