"""The scores of a plan's targets."""

import dataclasses
import functools
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxsparse.core.layout import Layout
from jaxsparse.core.sharding import place_like
from jaxsparse.masks.plan import Target
from jaxsparse.masks.scores import Score, as_score


def leaf_key(key: jax.Array, path: str) -> jax.Array:
    """A leaf's own key, which does not change when other leaves come or go."""
    return jax.random.fold_in(key, np.uint32(zlib.crc32(path.encode())))


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Scores leaves on demand, so that they need not all be held at once."""

    weights: Mapping[str, Any]
    grads: Mapping[str, Any] | None
    key: jax.Array | None
    given: Mapping[str, Any]

    def __call__(self, target: Target) -> Any:
        """The scores of a target, as an array."""
        scores = self.deferred(target)
        return scores() if callable(scores) else scores

    def deferred(self, target: Target) -> Any:
        """The scores of a target; for an elementwise score, a `Partial` that computes them."""
        path, weight = target.path, self.weights[target.path]
        if path in self.given:
            return place_like(self.given[path], weight)
        score = as_score(target.rule.score)
        grad = None if self.grads is None else self.grads.get(path)
        if score.needs_grad and self.grads is not None and grad is None:
            raise ValueError(
                f"The score {score!r} needs the gradient of {path!r}, and grads has none. "
                "Pass gradients with the structure of the params."
            )
        score.require(grad=grad is not None, key=self.key is not None)
        if score.elementwise:
            grad = place_like(grad, weight) if score.needs_grad else None
            return Partial(_elementwise(score, target.layout), weight, grad)
        key = None if self.key is None else leaf_key(self.key, path)
        scores = score(weight, grad=grad, key=key, layout=target.layout)
        if getattr(scores, "shape", None) != target.shape:
            raise ValueError(
                f"The score {score!r} gave shape {getattr(scores, 'shape', None)} for {path!r}, "
                f"which has shape {target.shape}. Return one score for each weight."
            )
        return place_like(scores, weight)


@functools.lru_cache(maxsize=256)
def _elementwise(score: Score, layout: Layout) -> Any:
    """One function for each score and layout, since jit's cache compares them by identity."""
    return lambda weight, grad: score(weight, grad=grad, layout=layout)
