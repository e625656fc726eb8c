"""The optax transformations that keep weights sparse."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, TypeGuard

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxsparse.core.paths import flatten, replace_leaves
from jaxsparse.masks.apply import Masks, require_flat, validate_masks
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.registry import Registry, registry_or_default
from jaxsparse.training.methods.base import (
    Arrays,
    Fixed,
    FromMasks,
    Method,
    Snapshot,
    cancel_pruned,
)
from jaxsparse.training.methods.regrowth import GSE, SET
from jaxsparse.training.moments import place_moments, reset_pruned
from jaxsparse.training.sparse_form.transform import sparse_form_transformation
from jaxsparse.training.sparse_form.weights import is_trainable
from jaxsparse.training.state import (
    NOT_A_PARAM,
    box_like_weights,
    is_placeholder,
    masks_in_scope,
    owners_by_path,
    rebox,
    store,
    unbox,
    visible,
)


class SparsifyState(NamedTuple):
    """The state of `sparsify`.

    Attributes:
        sparse_step: The number of updates so far, less those whose refresh was postponed.
        masks: By path: a bool array, a `PackedMask`, or `optax.MaskedNode()` for a hidden leaf.
        memory: The method's own state: STE's dense weights, the prior of STE and ACDC, or None.
        inner_state: The state of the wrapped optimizer.
    """

    sparse_step: jax.Array
    masks: Any
    memory: Any
    inner_state: optax.OptState

    def held_masks(self) -> Mapping[str, Any]:
        return self.masks

    def with_masks(self, masks: Mapping[str, Any]) -> Self:
        return self._replace(masks=masks)


class MaskUpdatesState(NamedTuple):
    """The state of `mask_updates`: its masks, as in `SparsifyState`."""

    masks: Any

    def held_masks(self) -> Mapping[str, Any]:
        return self.masks

    def with_masks(self, masks: Mapping[str, Any]) -> Self:
        return self._replace(masks=masks)


def sparsify(
    inner: optax.GradientTransformation | optax.MultiSteps,
    masks_or_method: Masks | Method | GSE | None = None,
    *,
    registry: Registry | None = None,
    packed: bool = False,
    boxed: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that it trains a sparse subnetwork.

    The optimizer sees zero weights, zero gradients and initial moments outside the masks, and the
    result is `where(mask, update, -param)`, so that `optax.apply_updates` leaves exactly +0.0
    there. Nothing may rescale the result: the whole chain belongs in `inner`.

    Args:
        inner: Any optax optimizer. Extra arguments of `update` are forwarded to it.
        masks_or_method: Fixed masks, or a method that changes them: `Gradual`, `RigL`, `SET`,
            `STE`, `ACDC`, or a `Method` of your own. Params in sparse form, from
            `js.accelerate(..., trainable=True)` or `js.init_sparse`, hold their own pattern. For
            them give nothing, which keeps it, or `SET` without masks or `GSE`, which change it.
        registry: Says which leaves are weights and how they are laid out. By default the default
            registry as it is now.
        packed: Keep one bit per weight in the state, instead of one byte.
        boxed: Put each mask, and a method's per-weight memory, in the Flax box of its weight, such
            as `nn.Partitioned`, so that `nn.get_sharding` and its like split them too.

    Returns:
        A transformation whose `update` needs `params`.

    Example:
        >>> params = {"kernel": jnp.array([[1.0], [-2.0], [3.0], [4.0]])}
        >>> params, masks = js.prune(params, js.NM(2, 4))
        >>> tx = js.sparsify(optax.sgd(0.5), masks)
        >>> updates, state = tx.update({"kernel": jnp.ones((4, 1))}, tx.init(params), params)
        >>> optax.apply_updates(params, updates)["kernel"].ravel().tolist()
        [0.0, 0.0, 2.5, 3.5]
    """
    optimizer = _as_optimizer(inner)
    known = registry_or_default(registry)
    if _is_for_sparse_form(masks_or_method):
        if packed or boxed:
            raise ValueError(
                "packed= and boxed= say how the state holds masks, but sparsify got none. Give it "
                "the masks, or for params in sparse form leave these options out."
            )
        return sparse_form_transformation(optimizer, masks_or_method, known)
    given: Any = masks_or_method
    method = given if isinstance(given, Method) else Fixed(given)

    def init(params: optax.Params) -> SparsifyState:
        step = jnp.zeros((), jnp.int32)
        if is_placeholder(params):
            memory = None if method.init_memory({}) is None else NOT_A_PARAM
            return SparsifyState(step, _mask_placeholders(method), memory, optimizer.init(params))
        _refuse_sparse_form(params)
        held = _initial_masks(method.init_masks(params, known), params, packed, boxed)
        weights = _masked_leaves(params, visible(held), "params")
        # A method may simply return the weights: sharing their buffers would break donation.
        memory = place_moments(jax.tree.map(jnp.copy, method.init_memory(weights)), weights)
        if boxed:
            memory = box_like_weights(memory, owners_by_path(memory, weights), params)
        return SparsifyState(step, held, memory, place_moments(optimizer.init(params), params))

    def update(
        grads: optax.Updates, state: SparsifyState, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, SparsifyState]:
        held, memory = unbox((state.masks, state.memory)) if boxed else (state.masks, state.memory)
        stored = visible(held)
        weights = _check_params(params, stored, "sparsify")
        dense_grads = _masked_leaves(grads, stored, "gradients")
        step, postponed = state.sparse_step, list[ArrayLike]()
        now = Snapshot(step, params, weights, dense_grads, memory, known, stored, postponed.append)
        updates, inner_state = None, state.inner_state

        def optimize(weights: Arrays, seen_grads: Arrays, masks: Masks) -> Arrays:
            nonlocal updates, inner_state
            seen = replace_leaves(params, weights)
            inner_state = reset_pruned(optimizer, inner_state, seen, masks)
            updates, inner_state = optimizer.update(
                replace_leaves(grads, seen_grads), inner_state, seen, **extra_args
            )
            return _masked_leaves(updates, stored, "inner optimizer's updates")

        result = method.advance(now, optimize)
        waits = functools.reduce(jnp.logical_or, postponed, jnp.zeros((), bool))
        step = jnp.where(waits, step, optax.safe_increment(step))
        held, memory = {**held, **result.stored}, result.memory
        if boxed:
            held, memory = rebox((held, memory), (state.masks, state.memory))
        return replace_leaves(updates, result.updates), SparsifyState(
            step, held, memory, inner_state
        )

    return optax.GradientTransformationExtraArgs(init, update)


def mask_updates(
    masks: Masks, *, packed: bool = False, boxed: bool = False
) -> optax.GradientTransformationExtraArgs:
    """The last step of an `optax.chain`: replaces updates by `where(mask, update, -param)`.

    The steps before it see dense gradients. For an optimizer that treats each weight on its own,
    that equals `sparsify`; for one that mixes them (LAMB, Muon, Adafactor, clipping by the global
    norm) pruned weights influence the rest, so prefer `sparsify`.

    Args:
        masks: The masks to keep.
        packed: Keep one bit per weight in the state, instead of one byte.
        boxed: Put each mask in the Flax box of its weight, as in `sparsify`.

    Example:
        >>> params = {"w": jnp.array([1.0, 2.0])}
        >>> tx = optax.chain(optax.sgd(0.5), js.mask_updates({"w": jnp.array([False, True])}))
        >>> updates, state = tx.update({"w": jnp.ones(2)}, tx.init(params), params)
        >>> optax.apply_updates(params, updates)["w"].tolist()
        [0.0, 1.5]
    """
    if isinstance(masks, Method):
        raise TypeError(
            f"mask_updates takes fixed masks, but got the method {type(masks).__name__}, which "
            "must see the gradients. Use js.sparsify(optimizer, method)."
        )
    fixed = Fixed(masks)

    def init(params: optax.Params) -> MaskUpdatesState:
        if is_placeholder(params):
            return MaskUpdatesState(_mask_placeholders(fixed))
        return MaskUpdatesState(_initial_masks(fixed.masks, params, packed, boxed))

    def update(
        updates: optax.Updates, state: MaskUpdatesState, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, MaskUpdatesState]:
        stored = visible(unbox(state.masks) if boxed else state.masks)
        weights = _check_params(params, stored, "mask_updates")
        current = {path: unpack(mask) for path, mask in stored.items()}
        cancelled = cancel_pruned(_masked_leaves(updates, stored, "updates"), weights, current)
        return replace_leaves(updates, cancelled), state

    return optax.GradientTransformationExtraArgs(init, update)


def _is_for_sparse_form(method: Any) -> TypeGuard[SET | GSE | None]:
    return (
        method is None or isinstance(method, GSE) or (isinstance(method, SET) and not method.masks)
    )


def _refuse_sparse_form(params: Any) -> None:
    if any(map(is_trainable, jax.tree.leaves(params, is_trainable))):
        raise TypeError(
            "These params are in sparse form and hold their own pattern, but sparsify was given "
            "masks, or a method that needs dense weights. Use js.sparsify(optimizer), with "
            "js.SET(end=..., key=...) or js.GSE to change the pattern."
        )


def _as_optimizer(inner: Any) -> optax.GradientTransformationExtraArgs:
    if isinstance(inner, optax.MultiSteps):  # It takes extra arguments, but its type hides that.
        return optax.GradientTransformationExtraArgs(inner.init, inner.update)
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"The first argument of sparsify is a {type(inner).__name__}, not an optax optimizer. "
            "Call it as js.sparsify(optax.adamw(1e-3), masks)."
        )
    return optax.with_extra_args_support(inner)


def _initial_masks(masks: Masks, params: Any, packed: bool, boxed: bool) -> dict[str, Any]:
    """The masks for a new state. Those of leaves that `optax.masked` hides take no room."""
    require_flat(masks)
    shown, leaves = masks_in_scope(masks, params), flatten(params)
    validate_masks(shown, params)
    stored = {path: store(mask, leaves[path], packed=packed) for path, mask in shown.items()}
    if boxed:
        owners = {keys: keys[0].key for keys, _ in jax.tree.leaves_with_path(stored)}
        stored = box_like_weights(stored, owners, params)
    return {path: stored.get(path, optax.MaskedNode()) for path in masks}


def _check_params(params: Any, stored: Mapping[str, Any], name: str) -> Arrays:
    if params is None:
        raise ValueError(
            f"{name} needs the params, since it cancels pruned weights by their own values. "
            "Call `tx.update(grads, state, params)`."
        )
    validate_masks(stored, params)
    return _masked_leaves(params, stored, "params")


def _masked_leaves(tree: Any, masks: Mapping[str, Any], name: str) -> Arrays:
    leaves = flatten(tree)
    if missing := [path for path in masks if path not in leaves]:
        raise ValueError(
            f"The {name} have no array at {missing[0]!r}, which has a mask. They must have the "
            "structure of the params given to `init`; drop the masks of untrained leaves."
        )
    return {path: jnp.asarray(leaves[path]) for path in masks}


def _mask_placeholders(method: Method) -> Any:
    return (
        dict.fromkeys(method.masks, NOT_A_PARAM) if isinstance(method, FromMasks) else NOT_A_PARAM
    )
