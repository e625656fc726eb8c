"""When the patterns of a model in sparse form change, and how SET and GSE change them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsparse.core.paths import PyTree
from jaxsparse.core.sharding import freely_sharded, place_like, where_like
from jaxsparse.masks import scores
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.scores import leaf_key
from jaxsparse.training.methods.base import Arrays, all_finite, if_due
from jaxsparse.training.methods.regrowth import GSE, SET, Stacks, stack_axes, swap_masks
from jaxsparse.training.sparse_form import rewiring
from jaxsparse.training.sparse_form.weights import (
    CANDIDATE,
    KEPT,
    MaskedWeight,
    TrainableWeight,
)

Weights = dict[str, Any]
"""`TrainableWeight`s and `MaskedWeight`s by path."""

Patterns = dict[str, Arrays]
"""The integer arrays that a refresh can change, by path and then by name."""


class Changes(NamedTuple):
    """What a step does besides training.

    Attributes:
        patterns: What to add to each weight's integer arrays.
        training: Which of a weight's values train in this step. The rest end it at zero. A weight
            is left out if all its values always train.
        postponed: Whether a swap was due, but its gradients were not finite.
        checksum: That of the patterns which the next step must find, or 0 if they do not change.
        intact: Whether the last step's change of pattern has arrived as it was sent.
    """

    patterns: Patterns
    training: Arrays
    postponed: ArrayLike
    checksum: jax.Array
    intact: ArrayLike


def check_method(method: SET | GSE | None, weights: Weights) -> None:
    """Refuses weights that the method cannot change."""
    for path, weight in weights.items():
        if len(jax.tree.leaves(weight)) == 1:
            raise ValueError(
                f"sparsify needs the indices of {path!r}, but these params lack them. With "
                "Equinox, filter by eqx.is_array, not by eqx.is_inexact_array."
            )
        if isinstance(method, GSE) and _lacks_candidates(weight):
            raise ValueError(
                f"GSE compares the gradients of candidate weights, but {path!r} has no room for "
                "any. Give candidates=1.0 to js.accelerate or js.init_sparse."
            )


def _lacks_candidates(weight: Any) -> bool:
    if not isinstance(weight, TrainableWeight) or weight.grid.candidates:
        return False
    return weight.kept_slots < weight.grid.rows * weight.grid.columns


def refresh(
    method: SET | GSE | None,
    step: jax.Array,
    checksum: jax.Array,
    weights: Weights,
    grads: Weights,
    values: PyTree,
    registry: Registry,
) -> Changes:
    """This step's changes, under one conditional. `values` is the tree that the optimizer sees."""
    masked = {path: weight for path, weight in weights.items() if isinstance(weight, MaskedWeight)}
    masks = {path: weight.tomask() for path, weight in masked.items()}
    if method is None:
        return Changes({}, masks, False, checksum, True)

    # Each group changes under a conditional of its own, so that XLA gives them all one scratch.
    groups = [masked] if masked else []
    for path, weight in weights.items():
        # A layer that keeps every weight has no candidates, and GSE cannot change it.
        if path not in masked and (isinstance(method, SET) or weight.grid.candidates):
            groups.append({path: weight})
    without_axes = {path: masks[path] for path, weight in masked.items() if weight.axes is None}
    stacks = stack_axes(registry, values, without_axes) if without_axes else {}

    changing: Weights = {}
    for group in groups:
        changing |= group
    old = _patterns(changing)
    is_due = method.due(step)
    if isinstance(method, GSE):
        is_due |= method.due(step + 1)

    def change() -> tuple[Any, ...]:
        new, regrown, postponed = _change(method, step, groups, grads, stacks)
        differences = jax.tree.map(jnp.subtract, new, old)
        intact = (checksum == 0) | (checksum == _checksum(old))
        return differences, regrown, postponed, jnp.where(is_due, _checksum(new), 0), intact

    zeros = jax.tree.map(jnp.zeros_like, old)
    unchanged = (zeros, _none_regrown(changing), jnp.asarray(False), checksum, jnp.asarray(True))
    differences, regrown, postponed, next_checksum, intact = if_due(
        is_due | (checksum != 0), change, unchanged
    )

    training = {}
    for path in differences:
        training[path] = _training(weights[path], differences[path], regrown[path])
    return Changes(differences, training, postponed, next_checksum, intact)


def _checksum(patterns: Patterns) -> jax.Array:
    """It is never 0."""
    total = jnp.uint32(0)
    for array in jax.tree.leaves(patterns):
        total += jnp.square(array.astype(np.uint32)).sum(dtype=np.uint32)
    return jnp.maximum(total, 1)


def _change(
    method: SET | GSE, step: jax.Array, groups: list[Weights], grads: Weights, stacks: Stacks
) -> tuple[Patterns, Arrays, jax.Array]:
    """The next patterns, which slots are regrown, and whether the swap is postponed."""
    postponed = jnp.asarray(False)
    if isinstance(method, GSE):
        finite = all_finite(grad.values for grad in grads.values())
        postponed = method.due(step) & ~finite
    swaps = method.due(step) & ~postponed
    samples = method.due(step + 1) & ~postponed

    patterns: Patterns = {}
    regrown: Arrays = {}
    for group in groups:
        swap = functools.partial(_swap, method, step, group, grads, stacks)
        new, flags = if_due(swaps, swap, (_patterns(group), _none_regrown(group)))
        if isinstance(method, GSE):
            swapped = {path: weight.replace(**new[path]) for path, weight in group.items()}
            new = if_due(samples, functools.partial(_add_candidates, method, step, swapped), new)
        patterns |= new
        regrown |= flags
    return patterns, regrown, postponed


def _swap(
    method: SET | GSE, step: jax.Array, group: Weights, grads: Weights, stacks: Stacks
) -> tuple[Patterns, Arrays]:
    """The next patterns of one sparse weight, or of all that stay dense, and what is regrown."""
    key = jax.random.fold_in(method.key, step)
    digits = method.share_digits(step)
    patterns: Patterns = {}
    regrown: Arrays = {}
    growth: Arrays = {}
    for path, weight in group.items():
        if isinstance(weight, MaskedWeight) and isinstance(method, GSE):
            growth[path] = grads[path].values
        elif isinstance(weight, MaskedWeight):
            growth[path] = scores.random(weight.values, key=leaf_key(key, path))
        elif isinstance(method, GSE):
            pattern, regrown[path] = rewiring.swap_for_candidates(
                weight, grads[path].values, digits
            )
            patterns[path] = pattern._asdict()
        else:
            pattern, regrown[path] = rewiring.swap_at_random(
                weight, leaf_key(key, path), digits, float(method.drop)
            )
            patterns[path] = pattern._asdict()

    # Weights that stay dense swap as they do in training with masks.
    for path, mask in _swap_masked(group, growth, stacks, digits).items():
        patterns[path] = {"mask": mask.astype(np.int8)}
        regrown[path] = mask & ~group[path].tomask()
    like = (_patterns(group), _none_regrown(group))
    return jax.tree.map(place_like, (patterns, regrown), like)


def _swap_masked(weights: Weights, growth: Arrays, stacks: Stacks, digits: jax.Array) -> Arrays:
    """The next masks of the weights that have `growth`. `stacks` has those that lack axes."""
    masks: Arrays = {}
    magnitudes: Arrays = {}
    growth_scores: Arrays = {}
    own_stacks = dict(stacks)
    for path in growth:
        weight = weights[path]
        masks[path] = _by_block(weight, weight.tomask()).astype(bool)
        magnitudes[path] = _by_block(weight, weight.values)
        growth_scores[path] = _by_block(weight, growth[path])
        if weight.block != (1, 1):
            own_stacks[path] = tuple(range(len(weight.axes.stack)))
        elif weight.axes is not None:
            own_stacks[path] = weight.axes.stack

    new = swap_masks(masks, magnitudes, growth_scores, own_stacks, digits)
    for path, mask in new.items():
        if weights[path].block != (1, 1):
            new[path] = _from_blocks(weights[path], mask)
    return new


def _by_block(weight: Any, array: jax.Array) -> jax.Array:
    """The sum of each block's magnitudes, as matrices. Single weights stay as they are."""
    block_inputs, block_outputs = weight.block

    def sum_blocks(array: jax.Array) -> jax.Array:
        matrices = weight.axes.to_matrices(jnp.abs(array.astype(np.float32)))
        *leading, inputs, outputs = matrices.shape
        blocks = (inputs // block_inputs, block_inputs, outputs // block_outputs, block_outputs)
        return matrices.reshape(*leading, *blocks).sum((-3, -1))

    return array if weight.block == (1, 1) else freely_sharded(sum_blocks, array)


def _from_blocks(weight: Any, mask: jax.Array) -> jax.Array:
    """The weight's mask, given one with an entry for each block."""

    def expand(mask: jax.Array) -> jax.Array:
        matrices = mask.repeat(weight.block[0], -2).repeat(weight.block[1], -1)
        return weight.axes.from_matrices(matrices, weight.shape)

    return freely_sharded(expand, mask, like=weight.mask)


def _add_candidates(method: GSE, step: jax.Array, group: Weights) -> Patterns:
    key = jax.random.fold_in(method.key, step)
    patterns = {}
    for path, weight in group.items():
        if isinstance(weight, MaskedWeight):  # Its whole gradient is computed anyway.
            patterns[path] = {"mask": where_like(weight.tomask(), weight.mask, CANDIDATE)}
        else:
            patterns[path] = rewiring.add_candidates(weight, leaf_key(key, path))._asdict()
    return jax.tree.map(place_like, patterns, _patterns(group))


def _patterns(group: Weights) -> Patterns:
    patterns = {}
    for path, weight in group.items():
        if isinstance(weight, MaskedWeight):
            patterns[path] = {"mask": weight.mask}
        else:
            patterns[path] = weight.pattern._asdict()
    return patterns


def _none_regrown(group: Weights) -> Arrays:
    flags = {}
    for path, weight in group.items():
        if isinstance(weight, MaskedWeight):
            flags[path] = jnp.zeros_like(weight.mask, bool)
        else:
            flags[path] = jnp.zeros_like(weight.slots[..., : weight.kept_slots], bool)
    return flags


def _training(weight: Any, difference: Arrays, regrown: jax.Array) -> jax.Array:
    if isinstance(weight, MaskedWeight):
        return (weight.mask + difference["mask"] == KEPT) & ~regrown
    by_value = jnp.broadcast_to(~regrown[..., None], (*regrown.shape, weight.grid.area))
    return by_value.reshape(*weight.stack, -1)
