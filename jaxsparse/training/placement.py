"""Puts state where its weight is: in and out of `jit`, on Auto and on Explicit axes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.patterns.placement import is_traced, place_like


def copy_like(array: Any, like: Any) -> jax.Array:
    """A copy of `array`, safe to donate, with the sharding of `like`, which has its shape."""
    if is_traced(like):
        array = place_like(jnp.asarray(array), like)
        # Shardings given as `jit(in_shardings=...)` leave no trace, so tie the two in any case.
        return jnp.where(like != like, array, array)
    if _spans_processes(like) and not is_traced(array) and not _spans_processes(array):
        array = np.asarray(array)  # Each process then takes its own part from the host.
    return jnp.array(place_like(array, like))


def choose(mask: jax.Array, kept: jax.Array, pruned: Any = 0) -> jax.Array:
    """`jnp.where` in the dtype and sharding of `kept`, which may have more leading axes."""
    mask, pruned = (
        place_like(jnp.broadcast_to(array, kept.shape), kept)
        for array in (mask, jnp.asarray(pruned, kept.dtype))
    )
    return jax.lax.select(mask, kept, pruned)


def _spans_processes(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable
