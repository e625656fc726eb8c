"""Reading and replacing the masks inside an optimizer's state, however deep they sit."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxsparse.core.paths import flatten
from jaxsparse.masks.apply import Masks
from jaxsparse.masks.packing import unpack
from jaxsparse.training.stored import Stored, check_replacement, store_like


@runtime_checkable
class MaskHolder(Protocol):
    """A node of an optimizer's state that `get_masks` and `set_masks` work on.

    Any pytree node with these two methods is one, a NamedTuple included.
    """

    def held_masks(self) -> Mapping[str, Any]:
        """Bool arrays or `PackedMask`s by path; `optax.MaskedNode()` where the leaf is hidden."""

    def with_masks(self, masks: Mapping[str, Any]) -> Self:
        """This node with other masks, which have the form of those from `held_masks`."""


def get_masks(opt_state: Any) -> Masks:
    """Returns the current masks of an optimizer's state.

    Args:
        opt_state: The state, or any tree around it, such as a `TrainState` or an `nnx.Optimizer`.

    Returns:
        Copies, which outlive a donated state. The masks of several transformations are merged;
        where two mask one leaf, a weight is kept if both keep it.

    Example:
        >>> masks = {"w": jnp.array([True, False])}
        >>> state = js.sparsify(optax.adam(0.1), masks).init({"w": jnp.ones(2)})
        >>> js.get_masks(state)["w"].tolist()
        [True, False]
    """
    masks: dict[str, jax.Array] = {}
    for holder in _find_holders(opt_state):
        for path, stored in visible(holder.held_masks()).items():
            mask = unpack(stored)
            masks[path] = masks[path] & mask if path in masks else jnp.copy(mask)
    return masks


def set_masks(opt_state: Any, masks: Masks) -> Any:
    """Returns an optimizer's state with other masks, which take effect in the next update.

    The masks are copied into the form and the sharding of the old ones, so nothing recompiles.
    The argument is not changed: write `optimizer = js.set_masks(optimizer, masks)` under NNX too.

    Args:
        opt_state: The state, or any tree around it, such as a `TrainState` or an `nnx.Optimizer`.
        masks: The same paths and shapes as `get_masks` gives.

    Example:
        >>> params = {"w": jnp.ones(2)}
        >>> state = js.sparsify(optax.adam(0.1), {"w": jnp.array([True, True])}).init(params)
        >>> state = js.set_masks(state, {"w": jnp.array([False, True])})
        >>> js.get_masks(state)["w"].tolist()
        [False, True]
    """
    parts = [holder.held_masks() for holder in _find_holders(opt_state)]
    hidden = {path for part in parts for path in part}
    for part in map(visible, parts):
        hidden -= part.keys()
    if isinstance(masks, Mapping):
        masks = {path: mask for path, mask in masks.items() if path not in hidden}
    current = {path: mask for part in parts for path, mask in visible(part).items()}
    check_replacement(masks, current, "set_masks was given")

    leaves = jax.tree.leaves(_replace(_unbox(opt_state), masks))
    return jax.tree.unflatten(jax.tree.structure(opt_state), leaves)  # Back into their boxes.


def holders_in(tree: Any) -> Iterator[MaskHolder]:
    """The holders in `tree`, those inside other holders included."""
    if _is_holder(tree):
        yield tree
    for node in jax.tree.leaves(tree, is_leaf=lambda node: node is not tree and _is_holder(node)):
        if node is not tree and _is_holder(node):
            yield from holders_in(node)


def visible(held: Mapping[str, Any]) -> dict[str, Stored]:
    """The masks whose leaves `optax.masked` or `optax.partition` does not hide."""
    return {path: mask for path, mask in held.items() if not isinstance(mask, optax.MaskedNode)}


def shown_masks(masks: Mapping[str, Any], params: Any) -> dict[str, Any]:
    """The masks, less those whose leaves are behind an `optax.MaskedNode` in `params`."""
    nodes = flatten(params, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    hidden = tuple(path and f"{path}/" for path in nodes.keys() - visible(nodes).keys())
    return {path: mask for path, mask in masks.items() if not f"{path}/".startswith(hidden)}


def _find_holders(opt_state: Any) -> list[MaskHolder]:
    holders = list(holders_in(_unbox(opt_state)))
    if not holders:
        raise ValueError(
            f"This {type(opt_state).__name__} holds no masks. Pass the state of an optimizer built "
            "with js.sparsify or js.mask_updates, not the params or the optimizer's definition. A "
            "state restored as plain dicts needs its types back: restore it with a target."
        )
    return holders


def _replace(tree: Any, masks: Masks) -> Any:
    def is_inner_holder(node: Any) -> bool:
        return node is not tree and _is_holder(node)

    new = jax.tree.map(
        lambda node: _replace(node, masks) if is_inner_holder(node) else node,
        tree,
        is_leaf=is_inner_holder,
    )
    if not _is_holder(new):
        return new
    held = new.held_masks()
    fresh = {path: store_like(masks[path], old) for path, old in visible(held).items()}
    return new.with_masks({**held, **fresh})


def _is_holder(node: Any) -> bool:
    # On the type, since `isinstance` with a protocol is slow and boxes forward attributes.
    return issubclass(type(node), MaskHolder)


def _unbox(tree: Any) -> Any:
    """Opens the variables in which `nnx.Optimizer` keeps each array."""

    def is_box(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    return jax.tree.map(
        lambda node: node.get_value() if is_box(node) else node, tree, is_leaf=is_box
    )
