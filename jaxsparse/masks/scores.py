"""How much each weight matters. The highest scores are kept.

A score of your own is any function `score(weight, *, grad, key, layout)` that returns an array of
the weight's shape. `grad` and `key` are None unless the caller has them.
"""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.layout import Layout
from jaxsparse.core.sharding import freely_sharded

__all__ = ["Score", "lamp", "magnitude", "random", "taylor"]


@dataclasses.dataclass(frozen=True, repr=False)
class Score:
    """A score function that declares what it needs, so that a lack is refused early.

    Attributes:
        fn: `fn(weight, *, grad, key, layout)`.
        needs_grad: Whether it reads `grad`.
        needs_key: Whether it reads `key`.
        elementwise: Whether it is one cheap operation on each weight and its gradient. A ranking
            then computes it anew in each pass, and never stores it.
    """

    fn: Callable[..., jax.Array]
    needs_grad: bool = False
    needs_key: bool = False
    elementwise: bool = False

    def __call__(
        self, weight: Any, *, grad: Any = None, key: Any = None, layout: Layout = Layout()
    ) -> jax.Array:
        self.require(grad=grad is not None, key=key is not None)
        return self.fn(weight, grad=grad, key=key, layout=layout)

    def require(self, *, grad: bool, key: bool) -> None:
        """Refuses to go on without what the score needs."""
        if self.needs_grad and not grad:
            raise ValueError(
                f"The score {self!r} needs gradients. Pass grads=jax.grad(loss)(params)."
            )
        if self.needs_key and not key:
            raise ValueError(f"The score {self!r} needs a random key. Pass key=jax.random.key(0).")

    def __repr__(self) -> str:
        return getattr(self.fn, "__name__", repr(self.fn)).lstrip("_")


def as_score(score: Callable[..., Any]) -> Score:
    """Any score function as a `Score`."""
    return score if isinstance(score, Score) else Score(score)


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float64 if array.dtype == jnp.float64 else jnp.float32)


def _magnitude(weight: jax.Array, **_: Any) -> jax.Array:
    return jnp.abs(weight)


def _random(weight: jax.Array, *, key: jax.Array, **_: Any) -> jax.Array:
    return _uniform_like(weight, key)


@jax.jit
def _uniform_like(weight: jax.Array, key: jax.Array) -> jax.Array:
    return freely_sharded(
        lambda key: jax.random.uniform(key, weight.shape, jnp.float32), key, like=weight
    )


def _taylor(weight: jax.Array, *, grad: jax.Array, **_: Any) -> jax.Array:
    return jnp.abs(_widened(weight) * _widened(grad))


def _lamp(weight: jax.Array, *, layout: Layout, **_: Any) -> jax.Array:
    return _lamp_by_slice(weight, layout.stack_axes(weight.ndim))


@jax.jit(static_argnums=1)
def _lamp_by_slice(weight: jax.Array, stack: tuple[int, ...]) -> jax.Array:
    def shares(weight: jax.Array) -> jax.Array:
        front = tuple(range(len(stack)))
        moved = jnp.moveaxis(jnp.abs(_widened(weight)), stack, front)
        sizes = lax.collapse(moved, len(stack))
        # The definition ranks each layer, so this is the one place where a weight is sorted.
        order = jnp.argsort(sizes, descending=True, stable=True)
        falling = jnp.take_along_axis(sizes, order, -1)
        finite = jnp.where(jnp.isfinite(falling), falling, 0)
        largest = finite.max(-1, keepdims=True, initial=0)
        squares = jnp.where(finite > 0, (finite / largest) ** 2, 0)
        share = jnp.where(squares > 0, squares / squares.cumsum(-1), 0)
        share = jnp.where(jnp.isfinite(falling), share, falling)
        scores = jnp.put_along_axis(sizes, order, share, -1, inplace=False)
        return jnp.moveaxis(scores.reshape(moved.shape), front, stack)

    return freely_sharded(shares, weight, like=weight)


magnitude = Score(_magnitude, elementwise=True)
"""|weight|."""

random = Score(_random, needs_key=True)
"""Uniform noise, from a key that is folded with the leaf's path."""

taylor = Score(_taylor, needs_grad=True, elementwise=True)
"""|weight × gradient|: the first-order change in the loss when a weight is removed."""

lamp = Score(_lamp)
"""w² / Σ v², over the weights v of the layer that are at least as large, for `spread="global"`.

See Lee et al., "Layer-adaptive Sparsity for the Magnitude-based Pruning" (2021).
"""


def leaf_key(key: jax.Array, path: str) -> jax.Array:
    """A leaf's own key, which does not change when other leaves come or go."""
    return jax.random.fold_in(key, np.uint32(zlib.crc32(path.encode())))
