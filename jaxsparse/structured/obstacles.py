"""The warning and the checks that the rewrites share."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax

from jaxsparse.core.messages import PruningWarning, listing
from jaxsparse.core.paths import nearest
from jaxsparse.core.sharding import is_traced


class RewriteWarning(PruningWarning):
    """A rewrite did less than was asked of it. Its result is still the same function.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     _ = js.fold_batch_norm(lambda p, x: x @ p["w"], {"w": jnp.eye(2)}, jnp.ones(2))
        >>> caught[0].category is js.RewriteWarning
        True
    """


def warn(summary: str, items: Iterable[object] = ()) -> None:
    """Warns on behalf of the public function that calls this."""
    warnings.warn(summary + listing(items), RewriteWarning, stacklevel=3)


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
