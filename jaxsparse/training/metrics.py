"""Sparsity and mask churn, for a training log."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.masks.apply import Masks
from jaxsparse.training.state import check_replacement, get_masks


def mask_metrics(
    opt_state: Any, previous: Any = None, *, per_layer: bool = False
) -> dict[str, jax.Array]:
    """Returns the sparsity of the masks and their churn, as float32 scalars. Jittable.

    Both are shares of all the weights that have masks; leaves without one do not count.

    Args:
        opt_state: Anything that `get_masks` takes, or masks.
        previous: The same from an earlier step.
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
    masks = _as_masks(opt_state)
    metrics = _shares("sparsity", {path: ~mask for path, mask in masks.items()}, per_layer)
    if previous is not None:
        earlier = _as_masks(previous)
        check_replacement(earlier, masks, "`previous` has")
        changed = {path: mask ^ earlier[path] for path, mask in masks.items()}
        metrics |= _shares("churn", changed, per_layer)
    return metrics


def _as_masks(source: Any) -> Masks:
    if isinstance(source, Mapping) and all(
        getattr(value, "dtype", None) == np.bool_ for value in source.values()
    ):
        return dict(source)
    return get_masks(source)


def _shares(name: str, flags: Masks, per_layer: bool) -> dict[str, jax.Array]:
    counts = {path: _count(jnp.atleast_1d(flag)) for path, flag in flags.items()}
    size = sum(flag.size for flag in flags.values())
    shares = {name: sum(counts.values(), jnp.float32(0)) / float(max(size, 1))}
    if per_layer:
        for path, count in counts.items():
            shares[f"{name}/{path}"] = count / float(max(flags[path].size, 1))
    return shares


def _count(flags: jax.Array) -> jax.Array:
    """Counts in int32 as far as that cannot overflow, and goes on in float32."""
    axes = None if flags.size < 2**31 else -1
    return jnp.sum(flags, axes, dtype=jnp.int32).astype(jnp.float32).sum()
