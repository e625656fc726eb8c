"""What a rewrite left alone, and why."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from jaxsparse.core.messages import PruningWarning, listing
from jaxsparse.core.paths import nearest
from jaxsparse.core.sharding import is_traced
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.signature import Index, IndexKind


class RewriteWarning(PruningWarning):
    """A rewrite did less than was asked of it. Its result is still the same function."""


class Obstacle(NamedTuple):
    """Something that stood in a rewrite's way.

    Attributes:
        place: A parameter's path, or an operation with its line of source.
        reason: What it does, and what follows from that.
    """

    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place} {self.reason}"


MIXES = "mixes the channels"
"""The reason that a normalisation, a softmax or any other reduction gives."""


def warn(summary: str, items: Iterable[object]) -> None:
    """Warns on behalf of the public function that calls this."""
    warnings.warn(summary + listing(items), RewriteWarning, stacklevel=3)


def what_it_does(step: Step, index: Index) -> str:
    """Why a step cannot treat the positions along an index one by one."""
    if not step.signature.known:
        return "is an operation whose use of channels is not known"
    if index.kind is IndexKind.FIXED:
        return "depends on the position of each channel"
    return MIXES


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
