"""Editing parameters on the host, and putting them back where they were."""

from collections.abc import Collection, Mapping
from typing import Any

import jax

from jaxsparse.core.paths import nearest
from jaxsparse.core.sharding import is_traced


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
