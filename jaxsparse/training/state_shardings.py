"""The shardings of an optimizer's state, from those of the params."""

from collections.abc import Mapping
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import KeyPath

from jaxsparse.core.paths import flatten, nearest
from jaxsparse.core.sharding import fitting_spec
from jaxsparse.training.moments import find_moments
from jaxsparse.training.state import mask_nodes, owners_by_path, visible


def state_shardings(tx: optax.GradientTransformation, params: Any, shardings: Any = None) -> Any:
    """Returns the sharding of each leaf of `tx.init(params)`, without making the state.

    Masks, moments and STE's dense weights take their weight's sharding, and the rest is
    replicated. Use the result for `jax.jit(out_shardings=...)`, `jax.device_put` and Orbax.

    Args:
        tx: The optimizer, with any wrappers.
        params: Arrays or `jax.ShapeDtypeStruct`s.
        shardings: A `NamedSharding` for each leaf of the params. By default the leaves' own.

    Example:
        >>> mesh = jax.make_mesh((1,), ("model",))
        >>> by_row = jax.NamedSharding(mesh, jax.P("model", None))
        >>> params = {"kernel": jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=by_row)}
        >>> tx = js.sparsify(optax.adam(0.1), js.Gradual(js.NM(2, 4), end=100))
        >>> js.state_shardings(tx, params).masks["kernel"] == by_row
        True
    """
    by_path = _shardings_by_path(params, shardings)
    replicated = NamedSharding(next(iter(by_path.values())).mesh, PartitionSpec())
    state = jax.eval_shape(tx.init, params)
    owners = {keys: path for keys, (path, _) in find_moments(state, params, pooled=True).items()}
    owners |= _mask_owners(state, flatten(params))
    ranks = {path: len(leaf.shape) for path, leaf in flatten(params).items()}

    def sharding_of(keys: KeyPath, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        if keys not in owners:
            return replicated
        sharding, leading = by_path[owners[keys]], leaf.ndim - ranks[owners[keys]]
        sharding = sharding.update(spec=PartitionSpec(*[None] * leading, *sharding.spec))
        return sharding.update(spec=fitting_spec(sharding, leaf.shape))  # Packed masks are shorter.

    return jax.tree.map_with_path(sharding_of, state)


def _shardings_by_path(params: Any, shardings: Any) -> dict[str, NamedSharding]:
    leaves = flatten(params)
    found: dict[str, Any]
    if shardings is None:
        found = {path: getattr(leaf, "sharding", None) for path, leaf in leaves.items()}
    elif isinstance(shardings, Sharding):
        found = dict.fromkeys(leaves, shardings)
    else:
        found = flatten(shardings)
    for path in leaves:
        if not isinstance(found.get(path), NamedSharding):
            has = f"has {found[path]!r}." if path in found else f"has none. {nearest(path, found)}"
            raise ValueError(
                f"state_shardings needs a NamedSharding for every parameter, but {path!r} {has} "
                "Put the params on a mesh with jax.device_put, or pass a tree of `shardings`."
            )
    return {path: found[path] for path in leaves}


def _mask_owners(state: Any, leaves: Mapping[str, Any]) -> dict[KeyPath, str]:
    """The owners of what mask holders keep by path: masks, and a method's memory."""
    places, treedef = jax.tree.flatten_with_path(state)
    owners = {}
    for holder in mask_nodes(jax.tree.unflatten(treedef, range(len(places)))):
        masks = visible(holder.held_masks())
        # Leaves are numbered here, so that a part of the state tells where it is in the whole.
        numbers = dict(jax.tree.leaves_with_path(holder))
        shapes = jax.tree.map(lambda number: places[number][1], holder)
        for keys, (path, _) in find_moments(shapes, {path: leaves[path] for path in masks}).items():
            owners[places[numbers[keys]][0]] = path
        for keys, path in owners_by_path(shapes, leaves).items():  # A prior may cover only some.
            owners[places[numbers[keys]][0]] = path
        for path, mask in masks.items():
            owners |= {places[number][0]: path for number in jax.tree.leaves(mask)}
    return owners
