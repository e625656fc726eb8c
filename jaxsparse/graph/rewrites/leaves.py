"""Editing parameters on the host, and putting them back where they were."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxsparse.patterns.placement import fitting_spec, is_traced
from jaxsparse.tree.leaves import nearest


def require_concrete(arrays: Mapping[str, Any], what: str, caller: str) -> None:
    """Refuses tracers and mere shapes, for work that reads values on the host."""
    for path, array in arrays.items():
        if is_traced(array) or isinstance(array, jax.ShapeDtypeStruct):
            raise TypeError(
                f"{caller} needs the values of the {what}, but {path!r} is a "
                f"{type(array).__name__}. Call it on real arrays, outside jit."
            )


def require_some_used(scores: Mapping[str, Any] | None, ranked: Collection[str], what: str) -> None:
    """Refuses scores that would have no effect at all."""
    if scores and scores.keys().isdisjoint(ranked):
        first = next(iter(scores))
        raise ValueError(
            f"None of the scores would be used: {first!r} is not among the weights that {what}. "
            f"Give scores for those. {nearest(first, ranked)}"
        )


def put_like(array: np.ndarray, like: Any) -> Any:
    """`array` on the devices of `like`, split as it is along each axis that still divides."""
    if not isinstance(like, jax.Array):
        return array
    sharding = like.sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=fitting_spec(sharding, array.shape))
    return jax.device_put(array, sharding if like.committed else None)


def put_mask_like(mask: np.ndarray, like: Any) -> jax.Array:
    """A mask beside its weight, and a JAX array even if the weight is not."""
    return put_like(mask, like) if isinstance(like, jax.Array) else jax.device_put(mask)


def with_shape(leaf: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """The type of a leaf, but for its shape."""
    aval = jax.typeof(leaf)
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    if sharding is not None:
        sharding = sharding.update(spec=fitting_spec(sharding, shape))
    return jax.ShapeDtypeStruct(shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
