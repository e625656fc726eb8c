"""Patterns that rank units (weights, tiles or channels) and prune a given share of them."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_fraction
from jaxsparse.core.host import on_host
from jaxsparse.core.layout import Layout, Shape, extent, other_axes
from jaxsparse.core.sharding import freely_sharded, is_traced, replicated
from jaxsparse.patterns.base import as_array, checked_scores
from jaxsparse.patterns.topk.counts import Count, count_by_slice
from jaxsparse.patterns.topk.keys import is_nonzero
from jaxsparse.patterns.topk.selection import Ranking, keep_highest_each


@dataclasses.dataclass(frozen=True)
class RankedPattern(abc.ABC):
    """The common part of `Unstructured`, `Block` and `Channel`.

    A subclass says what its units are. A rule can then share its sparsity among many weights.
    """

    sparsity: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "sparsity", check_fraction("sparsity", self.sparsity))

    @abc.abstractmethod
    def units(self, shape: Shape, layout: Layout) -> tuple[Shape, int]:
        """The shape of the stack of separate rankings in a weight, and the units in each."""

    @abc.abstractmethod
    def ranking(self, scores: Any, layout: Layout, prior: Any) -> Ranking:
        """The units' scores. A unit that the prior has pruned whole is never kept."""

    @abc.abstractmethod
    def any_in_unit(self, flags: Any, layout: Layout) -> tuple[Any, tuple[int, ...]]:
        """Whether each unit has a True entry, and the stack axes of that array."""

    @abc.abstractmethod
    def expand(self, kept: Any, like: Any, layout: Layout) -> Any:
        """The mask of the weight `like`, from that of its units. NumPy arrays stay so."""

    def mask(self, scores: Any, layout: Layout = Layout(), *, prior: Any = None) -> jax.Array:
        """Prunes the `round(sparsity * units)` lowest units of each slice, the prior's included."""
        scores, prior = checked_scores(scores, prior)
        _, units = self.units(scores.shape, layout)
        keep = units - round(self.sparsity * units)
        (kept,) = keep_highest_each([self.ranking(scores, layout, prior).keeping(keep)])
        mask = self.expand(kept, scores, layout)
        return mask if prior is None else mask & prior

    def check(self, array: Any, layout: Layout = Layout()) -> Any:
        """Whether at least `round(sparsity * units)` units of each slice are all zeros."""
        array = as_array(array)
        _, units = self.units(array.shape, layout)
        allowed, live = units - round(self.sparsity * units), self.live_units(array, layout)
        if is_traced(live):
            return jnp.all(Count.of(allowed).minus(live).approximate() >= 0)
        return bool(np.all(live.exact() <= allowed))

    def live_units(self, array: Any, layout: Layout) -> Count:
        """The number of units that are not all zeros, in each ranking."""
        if on_host(array):
            return count_by_slice(*self.any_in_unit(is_nonzero(np.asarray(array)), layout))
        return _live_units(array, self, layout)


@jax.jit(static_argnums=(1, 2))
def _live_units(array: jax.Array, pattern: RankedPattern, layout: Layout) -> Count:
    def count(array: jax.Array) -> Count:
        return count_by_slice(*pattern.any_in_unit(is_nonzero(array), layout))

    return jax.tree.map(replicated, freely_sharded(count, array))


@dataclasses.dataclass(frozen=True)
class Unstructured(RankedPattern):
    """Prunes single weights.

    Attributes:
        sparsity: The fraction to prune.
        per_output: Whether each output unit is ranked on its own, and not the layer as a whole.

    >>> js.Unstructured(0.5).mask(jnp.array([[1.0, 4.0], [3.0, 2.0]])).astype(int).tolist()
    [[0, 1], [1, 0]]
    """

    per_output: bool = False

    def units(self, shape: Shape, layout: Layout) -> tuple[Shape, int]:
        stack = self._stack(len(shape), layout)
        return tuple(shape[axis] for axis in stack), extent(shape, other_axes(len(shape), stack))

    def ranking(self, scores: Any, layout: Layout, prior: Any) -> Ranking:
        ndim = np.ndim(jax.tree.leaves(scores)[0])
        return Ranking(scores, stack=self._stack(ndim, layout), prior=prior)

    def any_in_unit(self, flags: Any, layout: Layout) -> tuple[Any, tuple[int, ...]]:
        return flags, self._stack(flags.ndim, layout)

    def expand(self, kept: Any, like: Any, layout: Layout) -> Any:
        return kept

    def _stack(self, ndim: int, layout: Layout) -> tuple[int, ...]:
        if not self.per_output:
            return layout.stack_axes(ndim)
        axes = layout.resolve(ndim)
        return tuple(sorted(axes.stack + axes.outputs))


def needs_axes(pattern: Any) -> bool:
    """Whether a pattern's result depends on which axes are inputs and which outputs."""
    return not isinstance(pattern, Unstructured) or pattern.per_output
