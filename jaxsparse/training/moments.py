"""Finding, placing and resetting the per-weight state of any optimizer, such as Adam's moments.

Nothing here knows an optimizer by name. Optax transformations keep per-weight state in copies of
the params' tree, so such state is recognised by its keys and its shape.
"""

import collections
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath

from jaxsparse.core.paths import flatten, replace_leaves
from jaxsparse.core.sharding import copy_like, where_like
from jaxsparse.masks.apply import Masks


def place_moments(state: Any, params: Any) -> Any:
    """Gives per-weight state the sharding of its weight, which a jitted `zeros_like` loses."""
    moments, weights = find_moments(state, params), flatten(params)

    def place(keys: KeyPath, value: Any) -> Any:
        weight = weights[moments[keys][0]] if keys in moments else None
        if isinstance(weight, jax.core.Tracer) and np.shape(value) == weight.shape:
            return copy_like(value, weight)
        return value

    return jax.tree.map_with_path(place, state)


def reset_pruned(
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

    def reset(keys: KeyPath, value: Any) -> Any:
        if keys not in fresh or getattr(value, "dtype", None) == np.bool_:
            return value  # Bools are the masks of a transformation inside.
        if keys in owners:
            mask = masks[owners[keys]]
        elif np.shape(value) == (total,):
            mask = _ravel(masks, weights)  # The state of `optax.flatten`.
        else:
            return value
        return where_like(mask, jnp.asarray(value), fresh[keys])

    return jax.tree.map_with_path(reset, state)


def _owners(
    optimizer: optax.GradientTransformation, state: Any, params: Any, masks: Masks
) -> dict[KeyPath, str]:
    """The path of the masked weight that each per-weight array of `state` belongs to."""
    moments = {keys: of for keys, of in find_moments(state, params).items() if of[0] in masks}
    # Beside a square weight, a record may hold a preconditioner (Shampoo, SOAP) of the same shape.
    # It gives itself away by not following the weight when that is made oblong.
    square = {path for path, in_record in moments.values() if in_record and _is_square(masks[path])}
    if square:
        weights = flatten(params)
        oblong = replace_leaves(params, {path: _oblong(weights[path]) for path in square})
        confirmed = find_moments(jax.eval_shape(optimizer.init, oblong), oblong)
        moments = {keys: of for keys, of in moments.items() if keys in confirmed or not of[1]}
    return {keys: path for keys, (path, _) in moments.items()}


def _is_square(array: jax.Array) -> bool:
    return array.ndim == 2 and array.shape[0] == array.shape[1]


def _oblong(weight: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((weight.shape[0], weight.shape[1] + 1), weight.dtype)


def _ravel(masks: Masks, weights: dict[str, Any]) -> jax.Array:
    whole = [masks.get(path, jnp.ones(np.shape(w), bool)) for path, w in weights.items()]
    return jnp.concatenate([mask.ravel() for mask in whole])


def find_moments(
    state: Any, params: Any, *, pooled: bool = False
) -> dict[KeyPath, tuple[str, bool]]:
    """Maps each leaf of `state` that has a value for each weight to the path of its parameter.

    Such a leaf stands at the parameter's place in a copy of the params'
    tree, and ends in the parameter's shape (L-BFGS puts its history in front). The flag tells
    whether it is one field of a record at that place. With `pooled`, axes may also have size 1,
    as in an accumulator with one value for each row.
    """
    places = _places(params)
    shapes = {path: np.shape(leaf) for path, leaf in flatten(params).items()}
    nodes = jax.tree.leaves_with_path(state, is_leaf=_is_hidden)
    copies = _roots_of_copies(nodes, places)
    moments = {}
    for keys, leaf in nodes:
        for start, stop in () if _is_hidden(leaf) else _matches(keys, places):
            if keys[:start] in copies:
                path = places[keys[start:stop]]
                if _ends_with(np.shape(leaf), shapes[path], pooled):
                    moments[keys] = (path, stop < len(keys))
                break
    return moments


def _places(params: Any) -> dict[KeyPath, str]:
    """The path of each leaf, by the keys that JAX reaches it with."""
    numbered, treedef = jax.tree.flatten_with_path(params)
    numbers = flatten(jax.tree.unflatten(treedef, range(len(numbered))))
    return {numbered[number][0]: path for path, number in numbers.items()}


def _roots_of_copies(nodes: list[tuple[KeyPath, Any]], places: dict[KeyPath, str]) -> set[KeyPath]:
    """The nodes below which every parameter has a place, be it one that `optax.masked` hides."""
    below = collections.defaultdict(list)
    for place in places:
        for length in range(len(place)):
            below[place[:length]].append(place)
    covered = collections.defaultdict(set)
    for keys, leaf in nodes:
        for start, stop in _matches(keys, places):
            covered[keys[:start]].add(keys[start:stop])
        if _is_hidden(leaf):
            for start in range(len(keys)):
                covered[keys[:start]].update(below.get(keys[start:], ()))
    return {root for root, found in covered.items() if len(found) == len(places)}


def _matches(keys: KeyPath, places: dict[KeyPath, str]) -> Iterable[tuple[int, int]]:
    """The slices of `keys` that spell a parameter's place, the innermost first."""
    for start in reversed(range(len(keys) + 1)):
        for stop in range(start, len(keys) + 1):
            if keys[start:stop] in places:
                yield start, stop


def _ends_with(shape: tuple[int, ...], end: tuple[int, ...], pooled: bool) -> bool:
    pairs = zip(reversed(shape), reversed(end), strict=False)
    return len(shape) >= len(end) and all(a == b or (pooled and a == 1) for a, b in pairs)


def _is_hidden(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)
