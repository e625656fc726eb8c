"""Carrying out a plan: from the weights and their scores to masks. All of it is jittable."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxsparse.core.layout import Layout, other_axes
from jaxsparse.core.sharding import freely_sharded, is_traced, place_like
from jaxsparse.masks import budgets
from jaxsparse.masks.apply import Masks
from jaxsparse.masks.budgets import Ramp
from jaxsparse.masks.plan import Plan, Target
from jaxsparse.masks.scoring import Scorer
from jaxsparse.masks.shares import share_of, to_digits
from jaxsparse.patterns.n_m import NM, highest_in_groups
from jaxsparse.patterns.ranked import RankedPattern
from jaxsparse.patterns.topk.counting import Count, count_true
from jaxsparse.patterns.topk.selection import Ranking, keep_highest_each, share_globally


@dataclasses.dataclass(frozen=True)
class PruneContext:
    """What a registered `prune_fn` is told about its leaf.

    Attributes:
        path: The leaf's path.
        layout: Its axes.
        scores: Its scores under the rule.
        prior: Its earlier mask, or None. What that prunes stays pruned, whatever is returned.
    """

    path: str
    layout: Layout
    scores: jax.Array
    prior: jax.Array | None


def execute(
    plan: Plan,
    scorer: Scorer,
    prior: Mapping[str, Any],
    ramp: Ramp | None = None,
    seldom: bool = False,
) -> tuple[Masks, dict[str, Any]]:
    """The masks of a plan's targets, and the weights that pruning functions returned."""
    masks: Masks = {}
    for targets in plan.by_rule():
        if isinstance(targets[0].pattern, RankedPattern):
            masks |= _ranked_masks(targets, scorer, prior, ramp, seldom)
    others = [target for path, target in plan.targets.items() if path not in masks]
    new_weights = {}
    for target in others:
        path, earlier = target.path, prior.get(target.path)
        if target.prune_fn is not None:
            context = PruneContext(path, target.layout, scorer(target), earlier)
            new_weights[path], masks[path] = _call_prune_fn(target, scorer.weights[path], context)
        elif type(target.pattern) is NM:
            entries = Ranking(scorer.deferred(target), prior=earlier)
            masks[path] = highest_in_groups(entries, target.pattern, target.layout)
        else:
            mask = target.pattern.mask(scorer(target), target.layout, prior=earlier)
            masks[path] = _checked_mask(mask, target, f"{target.pattern}.mask")
        masks[path] = place_like(masks[path], scorer.weights[path])
    if ramp is not None:
        masks |= _partway(others, masks, scorer, prior, ramp)
    return {p: masks[p] & prior[p] if p in prior else masks[p] for p in plan.targets}, new_weights


def _ranked_masks(
    targets: Sequence[Target],
    scorer: Scorer,
    prior: Mapping[str, Any],
    ramp: Ramp | None,
    seldom: bool,
) -> Masks:
    pattern = cast(RankedPattern, targets[0].pattern)

    def ranking(target: Target, **changes: Any) -> Ranking:
        units = pattern.ranking(scorer.deferred(target), target.layout, prior.get(target.path))
        return dataclasses.replace(units, **changes)

    if targets[0].rule.spread == "global":
        whole = [ranking(target, stack=()) for target in targets]
        keeps = share_globally(whole, budgets.kept_count(*budgets.total_units(targets), ramp))
        rankings = (dataclasses.replace(r, keep=k) for r, k in zip(whole, keeps, strict=True))
    else:
        rankings = (
            ranking(target, keep=budgets.kept_count(budgets.units_of(target)[1], pruned, ramp))
            for target, pruned in zip(targets, budgets.pruned_counts(targets), strict=True)
        )
    if is_traced((scorer.weights, scorer.grads, scorer.key, scorer.given, prior, ramp)):
        kept = keep_highest_each(list(rankings), seldom=seldom)
    else:  # One leaf at a time, so that one leaf's scores are held at a time.
        kept = [keep_highest_each([each])[0] for each in rankings]
    return {
        target.path: pattern.expand(units, scorer.weights[target.path], target.layout)
        for target, units in zip(targets, kept, strict=True)
    }


def _partway(
    targets: Sequence[Target], masks: Masks, scorer: Scorer, prior: Mapping[str, Any], ramp: Ramp
) -> Masks:
    """Spares the highest of the weights that the full masks remove."""
    rankings = []
    for target in targets:
        removed = ~masks[target.path]
        stack = target.layout.stack_axes(len(target.shape))
        if isinstance(target.pattern, NM) and target.prune_fn is None:
            count = target.pattern.pruned_count(target.shape, target.layout)
            spared = budgets.kept_count(count, count, ramp)
        else:
            spared = _spared(removed, stack, ramp)
        candidates = removed & prior[target.path] if target.path in prior else removed
        rankings.append(Ranking(scorer.deferred(target), spared, stack, candidates))
    pairs = zip(targets, keep_highest_each(rankings, seldom=True), strict=True)
    return {target.path: masks[target.path] | spared for target, spared in pairs}


def _spared(removed: jax.Array, stack: tuple[int, ...], ramp: Ramp) -> Count:
    """`kept_count` where the number removed depends on the scores, and is not known on the host."""
    count = freely_sharded(lambda r: count_true(r, other_axes(r.ndim, stack)), removed)
    digits = jnp.asarray(to_digits(ramp.shares))[ramp.index]
    return Count.of(count - share_of(digits, count.astype(jnp.uint32)).astype(jnp.int32))


def _call_prune_fn(target: Target, weight: Any, context: PruneContext) -> tuple[Any, jax.Array]:
    result = cast(Any, target.prune_fn)(weight, target.pattern, context)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"The prune_fn of {target.path!r} returned a {type(result).__name__}. "
            "Return the pair (weight, mask)."
        )
    new, mask = result
    if getattr(new, "shape", None) != target.shape:
        raise ValueError(
            f"The prune_fn of {target.path!r} returned a weight of shape "
            f"{getattr(new, 'shape', None)}. Keep the weight's shape, {target.shape}."
        )
    new = place_like(new.astype(weight.dtype), weight)
    return new, _checked_mask(mask, target, "The prune_fn")


def _checked_mask(mask: Any, target: Target, source: str) -> jax.Array:
    shape, dtype = getattr(mask, "shape", None), getattr(mask, "dtype", type(mask).__name__)
    if shape != target.shape or dtype != jnp.bool:
        raise ValueError(
            f"{source} gave {target.path!r} a mask of shape {shape} and dtype {dtype}. "
            f"Return a bool array of the weight's shape, {target.shape}."
        )
    return jnp.asarray(mask)
