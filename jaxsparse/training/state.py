"""The masks in an optimizer's state: their form there, and reading and replacing them."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.tree_util import DictKey, KeyPath

from jaxsparse.core.paths import flatten, is_box, nearest
from jaxsparse.core.sharding import copy_like
from jaxsparse.masks.apply import Masks
from jaxsparse.masks.packing import PackedMask, pack, unpack

AnyMask = jax.Array | PackedMask

NOT_A_PARAM = False
"""A leaf in the state that `optax.tree_map_params` probes, for a part with no params in it."""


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
    for holder in _require_mask_nodes(opt_state):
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
    parts = [holder.held_masks() for holder in _require_mask_nodes(opt_state)]
    hidden = {path for part in parts for path in part}
    for part in map(visible, parts):
        hidden -= part.keys()
    if isinstance(masks, Mapping):
        masks = {path: mask for path, mask in masks.items() if path not in hidden}
    current = {path: mask for part in parts for path, mask in visible(part).items()}
    check_replacement(masks, current, "set_masks was given")

    return rebox(_replace(unbox(opt_state), masks), opt_state)


def mask_nodes(tree: Any) -> Iterator[MaskHolder]:
    """The `MaskHolder`s in `tree`, those inside others included."""
    if _is_holder(tree):
        yield tree
    for node in jax.tree.leaves(tree, is_leaf=lambda node: node is not tree and _is_holder(node)):
        if node is not tree and _is_holder(node):
            yield from mask_nodes(node)


def visible(held: Mapping[str, Any]) -> dict[str, AnyMask]:
    """The masks whose leaves `optax.masked` or `optax.partition` does not hide."""
    return {path: mask for path, mask in held.items() if not isinstance(mask, optax.MaskedNode)}


def masks_in_scope(masks: Mapping[str, Any], params: Any) -> dict[str, Any]:
    """The masks, less those whose leaves are behind an `optax.MaskedNode` in `params`."""
    nodes = flatten(params, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    hidden = tuple(path and f"{path}/" for path in nodes.keys() - visible(nodes).keys())
    return {path: mask for path, mask in masks.items() if not f"{path}/".startswith(hidden)}


def _require_mask_nodes(opt_state: Any) -> list[MaskHolder]:
    holders = list(mask_nodes(unbox(opt_state)))
    if not holders:
        raise ValueError(
            f"This {type(opt_state).__name__} holds no masks. Pass the state of an optimizer built "
            "with js.sparsify or js.mask_updates, not the params or the optimizer's definition. A "
            "state restored as plain dicts needs its types back: restore it with a target. In "
            "sparse form, the params hold the pattern: js.to_dense(params) gives the masks."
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


def unbox(tree: Any) -> Any:
    """Opens Flax's boxes: NNX's variables, and linen's `nn.Partitioned` and its like."""

    def content(node: Any) -> Any:
        if isinstance(node, nnx.Variable):
            return node.get_value()
        # Not `node.unbox()`, which would add a sharding constraint.
        return jax.tree.leaves(node, lambda part: part is not node)[0] if is_box(node) else node

    return jax.tree.map(content, tree, is_leaf=is_box)


def rebox(tree: Any, like: Any) -> Any:
    """Undoes `unbox(like)`, for a tree with other values."""
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))


def owners_by_path(tree: Any, weights: Mapping[str, Any]) -> dict[KeyPath, str]:
    """The weight that each array belongs to that has its shape and stands under its path."""
    owners = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        named = [key.key for key in keys if isinstance(key, DictKey) and key.key in weights]
        if named and jnp.shape(leaf) == weights[named[-1]].shape:
            owners[keys] = named[-1]
    return owners


def box_like_weights(tree: Any, owners: Mapping[KeyPath, str], params: Any) -> Any:
    """Puts each leaf that has an owner, a path of the params, in a box like its owner's."""
    boxes = flatten(params, is_box)

    def box(keys: KeyPath, leaf: Any) -> Any:
        return jax.tree.map(lambda _: leaf, boxes[owners[keys]]) if keys in owners else leaf

    return jax.tree.map_with_path(box, tree)


def store(mask: AnyMask, weight: Any, *, packed: bool) -> AnyMask:
    """A copy of `mask` for a new state, so that donating the state leaves the caller's valid."""
    placed = copy_like(unpack(mask), weight)
    return pack(placed, _packing_axis(placed.shape)) if packed else placed


def store_like(mask: AnyMask, old: AnyMask) -> AnyMask:
    """A copy of `mask` in the form and the sharding of `old`."""
    if not isinstance(old, PackedMask):
        return copy_like(unpack(mask), old)
    new = pack(copy_like(unpack(mask), unpack(old)), old.axis)
    return jax.tree.map(copy_like, new, old)


def check_replacement(new: Any, old: Mapping[str, Any], source: str) -> None:
    """Requires boolean masks with exactly the paths and shapes of `old`."""
    if not isinstance(new, Mapping):
        raise TypeError(
            f"{source} a {type(new).__name__}, but masks are a flat dict {{path: bool array}}."
        )
    for path, mask in new.items():
        if path not in old:
            raise ValueError(
                f"{source} a mask for {path!r}, for which the state holds none. "
                f"{nearest(str(path), old)} Paths are fixed by `init`: use "
                "js.rebase if the root differs, or build a new optimizer to mask other leaves."
            )
        if not isinstance(mask, PackedMask) and getattr(mask, "dtype", None) != np.bool_:
            kind = getattr(mask, "dtype", type(mask).__name__)
            raise TypeError(
                f"{source} a mask of type {kind} for {path!r}. A mask is a bool array, True "
                "where the weight is kept: convert it with `array != 0`."
            )
        if tuple(mask.shape) != tuple(old[path].shape):
            raise ValueError(
                f"{source} a mask of shape {tuple(mask.shape)} for {path!r}, but the state's has "
                f"shape {tuple(old[path].shape)}. Make the masks from the params being trained."
            )
    if missing := [path for path in old if path not in new]:
        raise ValueError(
            f"{source} no mask for {', '.join(map(repr, missing))}. Every mask of the state needs "
            "a successor: to change only some, use {**old_masks, **changed}."
        )


def _packing_axis(shape: tuple[int, ...]) -> int:
    """The axis that wastes the fewest bits and, among those, halves most often.

    The mesh has no say in it, so that a checkpoint can be restored on any other.
    """
    merits = [(-(-size % 8) / max(size, 1), size & -size) for size in shape]
    return merits.index(max(merits))


def is_placeholder(params: Any) -> bool:
    """Whether `optax.tree_map_params` is asking where the state keeps its copies of the params."""
    builtin = params is None or isinstance(params, Mapping | tuple | list)
    treedef: Any = jax.tree.structure(params)
    return not builtin and treedef.num_leaves == 0 and treedef.num_nodes == 1
