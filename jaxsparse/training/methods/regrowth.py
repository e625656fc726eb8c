"""Methods that start sparse, and swap weak weights for new ones: RigL, SET and GSE."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxsparse.core.checks import check_fraction, check_key
from jaxsparse.core.layout import extent, other_axes
from jaxsparse.core.sharding import freely_sharded
from jaxsparse.masks import scores
from jaxsparse.masks.apply import Masks
from jaxsparse.masks.budgets import round_product, to_fixed_point
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.scores import leaf_key
from jaxsparse.patterns.topk.counts import count_true
from jaxsparse.patterns.topk.selection import Ranking, keep_highest_each, unstack_via_scan
from jaxsparse.training.methods.base import (
    Arrays,
    FromMasks,
    Optimize,
    Snapshot,
    StepResult,
    check_steps,
    train_subnetwork,
)

Stacks = Mapping[str, tuple[int, ...]]
"""The stack axes of each leaf, by path."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _SwapSchedule:
    """When weights are swapped, and how many."""

    end: int
    every: int = 100
    drop: float = 0.3

    def __post_init__(self) -> None:
        check_steps("end", self.end)
        check_steps("every", self.every, least=1)
        check_fraction("drop", self.drop)

    def due(self, step: jax.Array) -> jax.Array:
        return (step > 0) & (step < self.end) & (step % self.every == 0)

    def share_digits(self, step: jax.Array) -> jax.Array:
        """The share that a step swaps, as `round_product` takes it."""
        end = max(self.end, 1)
        steps = range(0, end, self.every)
        shares = [float(self.drop) * (1 + math.cos(math.pi * each / end)) / 2 for each in steps]
        return jnp.asarray(to_fixed_point(shares))[step // self.every]


@dataclasses.dataclass(frozen=True, eq=False)
class _Regrowth(_SwapSchedule, FromMasks):
    """The swap in masks. A subclass says which pruned weights are the most promising."""

    def __post_init__(self) -> None:
        FromMasks.__post_init__(self)
        _SwapSchedule.__post_init__(self)
        if not self.masks:
            raise ValueError(
                f"{type(self).__name__} got no masks, so it would train a dense model. Make the "
                "first ones with js.prune(params, spec)."
            )

    def refresh(self, now: Snapshot) -> Masks:
        masks = now.masks
        growth = {path: self._growth_scores(now, path) for path in masks}
        stacks = stack_axes(now.registry, now.params, masks)
        return swap_masks(masks, now.weights, growth, stacks, self.share_digits(now.step))

    def advance(self, now: Snapshot, optimize: Optimize) -> StepResult:
        stored = self._refresh_if_due(now)
        # Regrown weights skip this step, so they end it at zero and with fresh moments.
        staying = jax.tree.map(jnp.bitwise_and, stored, now.stored)
        return StepResult(train_subnetwork(now, optimize, staying), stored, None)

    def _growth_scores(self, now: Snapshot, path: str) -> jax.Array:
        """An array like the weight, largest in magnitude where weights should come in."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class RigL(_Regrowth):
    """Swaps each layer's smallest weights for the pruned ones with the largest gradient.

    At each multiple t of `every` with 0 < t < `end`, the swapped share of a layer's kept weights is

        drop · (1 + cos(π t / end)) / 2

    (Evci et al., 2020, "Rigging the Lottery: Making All Tickets Winners"), or as many as the layer
    has pruned, if those are fewer. Regrown weights start at zero with fresh moments. Each layer's
    count never changes. The swap is unstructured: it does not preserve N:M or blocks.

    Attributes:
        masks: The masks to start from, which settle each layer's count.
        end: The step from which the masks stay as they are.
        every: The steps between swaps.
        drop: The share that is swapped at first.

    Example:
        >>> params, grads = {"w": jnp.array([2.0, 1, 0, 0])}, {"w": jnp.array([9.0, 0, 2, 1])}
        >>> tx = js.sparsify(optax.sgd(0.01), js.RigL({"w": params["w"] != 0}, end=99, every=1))
        >>> state, update = tx.init(params), jax.jit(tx.update)
        >>> for _ in range(2):
        ...     _, state = update(grads, state, params)
        >>> js.get_masks(state)["w"].tolist()
        [True, False, True, False]
    """

    def _growth_scores(self, now: Snapshot, path: str) -> jax.Array:
        grad, weight = now.grads[path], now.weights[path]
        if grad.shape != weight.shape:
            raise ValueError(
                f"RigL ranks the gradient of {path!r}, but it has shape {grad.shape}, not "
                f"{weight.shape}. Aggregate per-example gradients before sparsify, or use js.SET."
            )
        return grad


@dataclasses.dataclass(frozen=True, eq=False)
class SET(_Regrowth):
    """Swaps each layer's smallest weights for pruned ones drawn at random.

    Mocanu et al., 2018, "Scalable training of artificial neural networks with adaptive sparse
    connectivity inspired by network science". The schedule and the other options are `RigL`'s.

    Attributes:
        masks: The masks to start from. Leave them out for params in sparse form, which hold their
            own pattern. There, a weight that is made of blocks swaps whole blocks.
        key: Each swap of each leaf draws from its own key, folded from this one.

    Example:
        >>> masks = {"w": jnp.array([True, False, False])}
        >>> js.SET(masks, end=1000, key=jax.random.key(0)).every
        100
    """

    masks: Masks = dataclasses.field(default=None, repr=False)  # type: ignore[arg-type]
    key: Any = dataclasses.field(kw_only=True, default=None)

    def __post_init__(self) -> None:
        if self.masks is None:
            _SwapSchedule.__post_init__(self)
        else:
            super().__post_init__()
        check_key(self.key, "SET grows weights at random, so it")

    def _growth_scores(self, now: Snapshot, path: str) -> jax.Array:
        key = leaf_key(jax.random.fold_in(self.key, now.step), path)
        return scores.random(now.weights[path], key=key)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GSE(_SwapSchedule):
    """Swaps each layer's smallest weights for the sampled candidates with the largest gradient.

    Heddes et al., 2024, "Always-Sparse Training by Growing Connections with Guided Stochastic
    Exploration". It is for params in sparse form that were made with `candidates=`. In the step
    before a swap, the candidates join the pattern as zeros, so that their gradient comes with the
    others. The schedule is `RigL`'s, but no swap is larger than the number of candidates.

    Attributes:
        end: The step from which the pattern stays as it is.
        every: The steps between swaps.
        drop: The share that is swapped at first.
        key: Each swap of each leaf draws its candidates from its own key, folded from this one.

    Example:
        >>> tx = js.sparsify(optax.adam(1e-3), js.GSE(end=1000, key=jax.random.key(0)))
    """

    key: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_key(self.key, "GSE draws its candidates at random, so it")


def stack_axes(registry: Registry, params: Any, masks: Masks) -> dict[str, tuple[int, ...]]:
    """The axes along which each masked leaf holds separate layers."""
    infos = registry.describe_tree(params)
    return {path: infos[path].layout.stack_axes(mask.ndim) for path, mask in masks.items()}


def swap_masks(
    masks: Masks, weights: Arrays, growth: Arrays, stacks: Stacks, digits: jax.Array
) -> Masks:
    """Swaps a share of each layer's smallest weights for the pruned ones of the largest growth."""
    rankings = []
    for path, (stay, come) in _swap_counts(masks, stacks, digits).items():
        mask, stack = masks[path], stacks[path]
        rankings.append(Ranking(Partial(jnp.abs, weights[path]), stay, stack, mask))
        rankings.append(Ranking(Partial(jnp.abs, growth[path]), come, stack, ~mask))
    chosen = iter(keep_highest_each(rankings, fast_compile=True))
    return {path: next(chosen) | next(chosen) for path in masks}


def _swap_counts(masks: Masks, stacks: Stacks, digits: jax.Array) -> dict[str, jax.Array]:
    """How many weights stay and how many come in, in each layer of each leaf's stack."""
    # Leaves with stacks of one shape go together, so that the arithmetic is compiled once.
    alike = collections.defaultdict(list)
    for path, mask in masks.items():
        alike[tuple(mask.shape[axis] for axis in stacks[path])].append(path)
    counts: dict[str, jax.Array] = {}
    for paths in alike.values():
        kept, pruned = jnp.stack([_count_kept(masks[p], stacks[p]) for p in paths], axis=1)
        swapped = jnp.minimum(round_product(digits, kept), pruned)
        counts.update(
            zip(paths, unstack_via_scan(jnp.stack([kept - swapped, swapped], axis=1)), strict=True)
        )
    return {path: counts[path] for path in masks}


@jax.jit(static_argnames="stack")
def _count_kept(mask: jax.Array, stack: tuple[int, ...]) -> jax.Array:
    """The numbers of kept and of pruned weights in each layer of the stack."""
    axes = other_axes(mask.ndim, stack)
    size = extent(mask.shape, axes)
    if size >= 2**32:
        raise ValueError(
            f"A weight of shape {mask.shape} is one layer, and a swap counts only up to 2³². "
            "Register one of its axes as a stack, with js.Layout(stack=...)."
        )
    kept = freely_sharded(lambda mask: count_true(mask, axes), mask).astype(jnp.uint32)
    return jnp.stack([kept, np.uint32(size) - kept])
