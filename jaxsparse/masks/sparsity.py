"""The zeros of weights: their density, and the masks that they imply."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_outside_jit
from jaxsparse.core.host import chunks, on_host
from jaxsparse.core.messages import PruningWarning
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.selectors import Selector
from jaxsparse.core.sharding import freely_sharded, is_traced
from jaxsparse.core.stored_sparse import StoredSparse, count_kept
from jaxsparse.masks.apply import (
    Masks,
    as_mask,
    require_no_nan,
    require_values,
    zero_pruned,
)
from jaxsparse.masks.packing import PackedMask, unpack
from jaxsparse.masks.plan import make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Rule
from jaxsparse.patterns.ranked import Unstructured
from jaxsparse.patterns.topk.counts import column_axes, count_true, total_true
from jaxsparse.patterns.topk.keys import is_nonzero


def density(array_or_tree: PyTree) -> Any:
    """Non-zeros over size, of an array, or of all the arrays in a tree of params or masks.

    The result is a Python float, or under jit a float32 scalar. A weight that is stored sparse
    counts as its kept entries out of its dense size, and is not unpacked.

    >>> js.density(jnp.array([0.0, 1.0, 2.0, 3.0]))
    0.75
    """
    leaves = flatten(array_or_tree, lambda node: isinstance(node, PackedMask | StoredSparse))
    for path, leaf in leaves.items():
        for array in jax.tree.leaves(leaf):
            require_values({path: array})
    arrays = [leaf for leaf in leaves.values() if is_numeric(leaf)]
    size = sum(math.prod(np.shape(array)) for array in arrays)
    if size == 0:
        raise ValueError("There are no numbers here to count. Pass an array or a tree of arrays.")
    if is_traced(arrays):
        return sum(freely_sharded(_rough_nonzeros, unpack(each)) for each in arrays) / float(size)
    return sum(map(nonzeros, arrays)) / size


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf is an array of numbers or a mask, and not a random key or a setting."""
    dtype = getattr(leaf, "dtype", None)
    kinds = (jnp.number, jnp.bool)
    numeric = dtype is not None and any(jnp.issubdtype(dtype, kind) for kind in kinds)
    return numeric or isinstance(leaf, PackedMask | StoredSparse)


def nonzeros(array: Any) -> int:
    """The exact number of non-zeros in a concrete array or mask."""
    if isinstance(array, StoredSparse):
        return count_kept(array)
    if 0 in array.shape:  # JAX 0.10 loses the mesh of a call that reads only an empty array.
        return 0
    if not on_host(array):
        return total_true([unpack(array)], is_nonzero)[0]
    flat = unpack(jax.tree.map(np.asarray, array)).ravel("K")
    return sum(int(np.count_nonzero(is_nonzero(flat[at]))) for at in chunks(flat.size))


def nonzeros_outside(weight: Any, mask: Any) -> int:
    """The number of non-zeros of a concrete weight where its mask is False."""
    if not on_host((weight, mask)):
        return nonzeros(weight) - nonzeros(zero_pruned(weight, mask))
    flat, kept = (np.asarray(each).ravel() for each in (weight, mask))
    counts = (np.count_nonzero(is_nonzero(flat[at]) > kept[at]) for at in chunks(flat.size))
    return int(sum(counts))


def _rough_nonzeros(array: jax.Array | StoredSparse) -> jax.Array:
    if isinstance(array, StoredSparse):
        counts = array.kept_counts()
        return jnp.asarray(counts, jnp.float32).sum()
    array = jnp.atleast_1d(array)
    return count_true(is_nonzero(array), column_axes(array.shape)).sum(dtype=jnp.float32)


def masks_from_zeros(
    params: PyTree, where: "Selector | None" = None, *, registry: Registry | None = None
) -> Masks:
    """Recovers the masks of a sparse checkpoint, which keep its non-zero weights.

    A leaf without zeros gets no mask. Nor does one that is all zeros, such as a new LoRA's B,
    since it could never train. Both depend on the values, so this cannot run under jit.

    Args:
        params: Any tree of arrays.
        where: The leaves to look at, as in `Rule`. By default, the registry's weights.
        registry: Which leaves are weights.

    >>> js.masks_from_zeros({"kernel": jnp.array([[0.0, 2.0]]), "bias": jnp.zeros(2)})
    {'kernel': Array([[False,  True]], dtype=bool)}
    """
    leaves = flatten(params)
    check_outside_jit("js.masks_from_zeros", leaves)
    plan = make_plan(params, Rule(Unstructured(0), where), registry)
    require_no_nan({path: leaves[path] for path in plan.targets})
    masks = {}
    for path in plan.targets:
        leaf = leaves[path]
        if not leaf.size:
            continue
        mask = is_nonzero(np.asarray(leaf)) if on_host(leaf) else _nonzero(leaf)
        if 0 < nonzeros(mask) < mask.size:
            masks[path] = as_mask(mask, leaf)
    if not masks:
        message = "No selected weight is partly zeros, so there are no masks. Is it pruned yet?"
        warnings.warn(message, PruningWarning, stacklevel=2)
    return masks


_nonzero = jax.jit(is_nonzero)
