"""Sparsity and mask churn, for a training log."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.sharding import freely_sharded
from jaxsparse.training.sparse_form.csr import count_shared
from jaxsparse.training.sparse_form.transform import SparseFormState, kept_and_dense_size
from jaxsparse.training.sparse_form.weights import (
    TrainableWeight,
    is_trainable,
    over_stack,
    trainable_weights,
)
from jaxsparse.training.state import check_replacement, get_masks, unbox


def mask_metrics(
    opt_state: Any, previous: Any = None, *, per_layer: bool = False
) -> dict[str, jax.Array]:
    """Returns the sparsity of the masks and their churn, as float32 scalars. Jittable.

    Both are shares of all the weights that have masks; leaves without one do not count.

    Args:
        opt_state: Anything that `get_masks` takes, masks, or params in sparse form.
        previous: The same from an earlier step. In sparse form, churn needs the params.
        per_layer: Add `"sparsity/<path>"` and `"churn/<path>"` for each mask.

    Returns:
        `"sparsity"`, the share that is pruned, and with `previous` also `"churn"`, the share that
        was pruned or regrown since then.

    Example:
        >>> before = {"w": jnp.array([True, True, False, False])}
        >>> after = {"w": jnp.array([True, False, False, False])}
        >>> {name: float(x) for name, x in js.mask_metrics(after, before).items()}
        {'sparsity': 0.75, 'churn': 0.25}
    """
    now = _patterns(opt_state)
    counts = {path: _pruned_and_size(pattern) for path, pattern in now.items()}
    sizes = {path: size for path, (_, size) in counts.items()}
    pruned = {path: count for path, (count, _) in counts.items()}
    metrics = _shares("sparsity", pruned, sizes, per_layer)
    if previous is not None:
        earlier = _patterns(previous)
        _check_comparable(now, earlier)
        changed = {path: _count_changed(now[path], earlier[path]) for path in now}
        metrics |= _shares("churn", changed, sizes, per_layer)
    return metrics


class _Counts(NamedTuple):
    """All that the optimizer's state knows of a weight in sparse form."""

    kept: jax.Array
    size: jax.Array


def _patterns(source: Any) -> dict[str, Any]:
    """By path, a mask, a `TrainableWeight`, or `_Counts`."""
    if isinstance(source, Mapping) and all(
        getattr(value, "dtype", None) == np.bool_ for value in source.values()
    ):
        return dict(source)
    if any(map(is_trainable, jax.tree.leaves(source, is_trainable))):
        weights = trainable_weights(source)
        return {p: w if isinstance(w, TrainableWeight) else w.tomask() for p, w in weights.items()}
    nodes = jax.tree.leaves(unbox(source), lambda node: isinstance(node, SparseFormState))
    states = [node for node in nodes if isinstance(node, SparseFormState)]
    if states:
        return {path: _Counts(*pair) for state in states for path, pair in state.counts.items()}
    return dict(get_masks(source))


def _pruned_and_size(pattern: Any) -> tuple[jax.Array, Any]:
    if isinstance(pattern, TrainableWeight):
        pattern = _Counts(*kept_and_dense_size(pattern))
    if isinstance(pattern, _Counts):
        return pattern.size - pattern.kept, pattern.size
    return _count(~pattern), float(pattern.size)


def _sparse_structure(patterns: dict[str, Any]) -> Any:
    return jax.tree.structure({path: w for path, w in patterns.items() if is_trainable(w)})


def _check_comparable(now: dict[str, Any], earlier: dict[str, Any]) -> None:
    if any(isinstance(each, _Counts) for each in [*now.values(), *earlier.values()]):
        raise ValueError(
            "Churn compares two patterns, but in sparse form the params hold those, and not the "
            "optimizer's state. Call js.mask_metrics(params, earlier_params)."
        )
    if _sparse_structure(now) != _sparse_structure(earlier):
        raise ValueError(
            "`previous` has other sparse weights than these params. Give the same model's params "
            "from an earlier step."
        )
    masks = {path: mask for path, mask in now.items() if not is_trainable(mask)}
    earlier_masks = {path: mask for path, mask in earlier.items() if not is_trainable(mask)}
    check_replacement(earlier_masks, masks, "`previous` has")


def _count_changed(now: Any, earlier: Any) -> jax.Array:
    if not isinstance(now, TrainableWeight):
        return _count(now ^ earlier)
    count = functools.partial(count_shared, kept_slots=now.kept_slots)
    shared = freely_sharded(over_stack(count, now.stack), now.pattern, earlier.pattern)
    changed = (now.kept_blocks - shared) + (earlier.kept_blocks - shared)
    return changed.astype(jnp.float32).sum() * now.grid.area


def _shares(
    name: str, counts: dict[str, jax.Array], sizes: dict[str, Any], per_layer: bool
) -> dict[str, jax.Array]:
    shares = {
        name: sum(counts.values(), jnp.float32(0)) / jnp.maximum(sum(sizes.values(), 0.0), 1.0)
    }
    if per_layer:
        for path, count in counts.items():
            shares[f"{name}/{path}"] = count / jnp.maximum(sizes[path], 1.0)
    return shares


def _count(flags: jax.Array) -> jax.Array:
    """Counts in int32 as far as that cannot overflow, and goes on in float32."""
    axes = None if flags.size < 2**31 else -1
    return jnp.sum(jnp.atleast_1d(flags), axes, dtype=jnp.int32).astype(jnp.float32).sum()
