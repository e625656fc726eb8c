"""Telling the zeros that pruning left in a weight from those that are there by chance."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.host import on_host
from jaxsparse.core.layout import other_axes
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.sharding import place_like
from jaxsparse.masks.apply import beside, require_values
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.registry import Registry
from jaxsparse.patterns.topk.keys import is_nonzero

_CHANCE_SHARE = 0.04
"""Weights that were once rounded to int8 have one to three percent of zeros."""
_CHANCE_COUNT = 8
_PRUNED_SHARE = 0.2


def earlier_masks(
    params: PyTree,
    known: Mapping[str, Any],
    registry: Registry,
    *,
    refitted: Collection[str] = (),
) -> dict[str, Any]:
    """The masks of the weights that were plainly pruned, beyond what `known` says of them.

    Each slice of a stack is judged alone, since one layer of a scan may be all that was pruned.
    A weight that is all zeros, as a new LoRA's B is, gets no mask: it could never train.

    Args:
        params: Any tree of arrays.
        known: Masks that the caller has. A mask of the result lies within its known one.
        registry: Tells weights from biases, and gives their stack axes.
        refitted: Weights that get a mask even if they are all zeros, as a refit would fill them.
    """
    infos = registry.describe_tree(params)
    masks = {}
    for path, weight in flatten(params).items():
        if infos[path].role == "other" or not weight.size:
            continue
        require_values({path: weight})
        axes = other_axes(weight.ndim, infos[path].layout.stack_axes(weight.ndim))
        given = unpack(known[path]) if path in known else None
        if on_host((weight, given)):
            given = None if given is None else np.asarray(given)
            mask, is_pruned = _judge(np.asarray(weight), given, axes)
        else:
            mask, is_pruned = _judge_on_device(weight, given, axes)
        if is_pruned and (path in refitted or mask.any()):
            masks[path] = beside(mask, weight)
    return masks


def _judge(weight: Any, given: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """The mask without the zeros of the pruned slices, and whether there are such slices."""
    zeros = ~is_nonzero(weight)
    size = math.prod(weight.shape[axis] for axis in axes)
    if given is not None:
        zeros = zeros & given
        size = given.sum(axes, keepdims=True, dtype=np.float32)
    count = zeros.sum(axes, keepdims=True, dtype=np.float32)
    # In a tiny matrix, a few zeros are a large share.
    many = (count > _CHANCE_COUNT) | (count > _PRUNED_SHARE * size)
    pruned = many & (count > _CHANCE_SHARE * size)
    mask = ~(zeros & pruned)
    if given is not None:
        mask = mask & given
    return mask, pruned.any()


@jax.jit(static_argnums=2)
def _judge_on_device(weight: Any, given: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    if given is not None:
        given = place_like(given, weight)
    return _judge(weight, given, axes)
