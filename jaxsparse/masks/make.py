"""Making masks for a tree of parameters, and pruning it."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxsparse.core.checks import check_mask
from jaxsparse.core.host import on_host
from jaxsparse.core.layout import Layout, other_axes
from jaxsparse.core.messages import PruningWarning, some
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.sharding import device_batches, freely_sharded, is_traced, place_like
from jaxsparse.masks import budgets
from jaxsparse.masks.apply import (
    Masks,
    apply_masks,
    as_mask,
    require_fit,
    require_flat,
    require_no_nan,
    validate_masks,
)
from jaxsparse.masks.budgets import Ramp, round_product, to_fixed_point
from jaxsparse.masks.plan import Plan, Target, make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Spec
from jaxsparse.masks.scores import Score, as_score, leaf_key, magnitude
from jaxsparse.masks.summary import emptied_layers
from jaxsparse.patterns.n_m import NM, highest_in_groups, highest_in_groups_on_host
from jaxsparse.patterns.ranked import RankedPattern
from jaxsparse.patterns.topk import host
from jaxsparse.patterns.topk.counts import Count, count_true
from jaxsparse.patterns.topk.selection import Ranking, global_counts, keep_highest_each

Arrays = Mapping[str, Any]

_MOST_STORED_SCORES = 2**28


def make_masks(
    params: PyTree,
    spec: Spec,
    *,
    grads: PyTree = None,
    key: jax.Array | None = None,
    scores: PyTree = None,
    prior: Arrays | None = None,
    registry: Registry | None = None,
) -> Masks:
    """Makes the masks that a spec asks for, and leaves the params as they are.

    Args:
        params: Any tree of arrays.
        spec: A pattern, a `Rule`, or a list of rules, of which the first to match a leaf applies.
        grads: Gradients like `params`, for scores that need them.
        key: A random key, for scores that need one.
        scores: Precomputed scores, instead of the rule's: a tree like `params`, or `{path: array}`.
        prior: Earlier masks. What they prune stays pruned, and counts toward the sparsity.
        registry: Which leaves are weights, and their axes. By default, `default_registry()`.

    Returns:
        A dict of bool arrays by path, True where a weight is kept, for the pruned leaves only.

    >>> params = {"kernel": jnp.array([[1.0, -4.0], [3.0, 2.0]]), "bias": jnp.ones(2)}
    >>> js.make_masks(params, js.Unstructured(0.5))
    {'kernel': Array([[False,  True], [ True, False]], dtype=bool)}
    """
    return _pruned(make_plan(params, spec, registry), params, grads, key, scores, prior)[0]


def prune(
    params: PyTree,
    spec: Spec,
    *,
    grads: PyTree = None,
    key: jax.Array | None = None,
    scores: PyTree = None,
    prior: Arrays | None = None,
    registry: Registry | None = None,
) -> tuple[PyTree, Masks]:
    """Returns the pruned params and their masks. The arguments are those of `make_masks`.

    >>> params, masks = js.prune({"kernel": jnp.array([[1.0], [-4.0], [3.0], [2.0]])}, js.NM(2, 4))
    >>> params["kernel"].ravel().tolist()
    [0.0, -4.0, 3.0, 0.0]
    """
    masks, new = _pruned(make_plan(params, spec, registry), params, grads, key, scores, prior)
    return apply_masks(replace_leaves(params, new) if new else params, masks), masks


def plan_masks(
    plan: Plan,
    weights: Arrays,
    *,
    grads: Arrays | None = None,
    key: jax.Array | None = None,
    scores: Arrays | None = None,
    prior: Arrays | None = None,
    ramp: Ramp | None = None,
    fast_compile: bool = False,
) -> Masks:
    """The masks of a plan's targets, from flat dicts that the caller has validated.

    `fast_compile` trades running time for compile time, as in `keep_highest_each`.
    """
    scorer = Scorer(weights, grads, key, scores or {})
    return execute(plan, scorer, _placed(prior or {}, weights), ramp, fast_compile)[0]


def _pruned(
    plan: Plan,
    params: PyTree,
    grads: PyTree,
    key: jax.Array | None,
    scores: PyTree,
    prior: Arrays | None,
) -> tuple[Masks, dict[str, Any]]:
    weights = flatten(params)
    scores = _checked_scores(scores, plan, weights)
    prior = {} if prior is None else prior
    validate_masks(prior, params, what="prior mask")
    if grads is not None:
        grads = {path: grad for path, grad in flatten(grads).items() if hasattr(grad, "shape")}
        require_fit(grads, weights, what="gradient")
        read = [path for path, each in plan.targets.items() if as_score(each.rule.score).needs_grad]
        require_no_nan({path: grads[path] for path in read if path in grads}, "The gradient of ")
    if key is not None and not hasattr(key, "dtype"):
        raise TypeError(f"key={key!r} is not a random key. Give jax.random.key(seed).")
    require_no_nan({path: weights[path] for path in plan.targets})
    prior = _placed(prior, weights)
    masks, new_weights = execute(plan, Scorer(weights, grads, key, scores), prior)
    _warn_of_emptied(plan, masks)
    masks = prior | masks
    return {path: masks[path] for path in weights if path in masks}, new_weights


def _placed(masks: Arrays, weights: Arrays) -> Masks:
    return {path: as_mask(mask, weights.get(path)) for path, mask in masks.items()}


def _warn_of_emptied(plan: Plan, masks: Masks) -> None:
    """A shared budget can take all of a layer, such as a head that starts at zero."""
    shared = [
        target
        for path, target in plan.targets.items()
        if target.rule.spread != "uniform" and masks[path].size and not is_traced(masks[path])
        if cast(RankedPattern, target.pattern).sparsity < 1
    ]
    stacks = [target.layout.stack_axes(len(target.shape)) for target in shared]
    counts = emptied_layers([masks[target.path] for target in shared], stacks)
    emptied = [repr(each.path) for each, count in zip(shared, counts, strict=True) if count]
    if emptied:
        warnings.warn(
            f"Every weight of a layer is pruned, so nothing passes through it, in {some(emptied)}. "
            "Exclude it, lower the sparsity, or use spread='uniform'.",
            PruningWarning,
            stacklevel=4,
        )


def _checked_scores(tree: PyTree, plan: Plan, weights: Arrays) -> Arrays:
    scores = flatten(tree)
    if all(path in scores for path, leaf in weights.items() if hasattr(leaf, "shape")):
        # A tree like the params cannot help having scores for the leaves that stay dense.
        scores = {path: score for path, score in scores.items() if path not in plan.left_dense}
    require_flat(scores, what="score")
    require_fit(scores, weights, what="score")
    for path in scores:
        if path not in plan.targets:
            raise ValueError(
                f"There are scores for {path!r}, but the spec does not prune it "
                f"({plan.left_dense[path]}). Select it with where=, or leave its scores out."
            )
    return scores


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
        path = target.path
        weight = self.weights[target.path]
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
        if score == magnitude:  # The NumPy twin knows this function, and reads the weight itself.
            return Partial(jnp.abs, weight)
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


def execute(
    plan: Plan,
    scorer: Scorer,
    prior: Mapping[str, Any],
    ramp: Ramp | None = None,
    fast_compile: bool = False,
) -> tuple[Masks, dict[str, Any]]:
    """The masks of a plan's targets, and the weights that pruning functions returned."""
    masks: Masks = {}
    for targets in plan.by_rule():
        if isinstance(targets[0].pattern, RankedPattern):
            masks |= _ranked_masks(targets, scorer, prior, ramp, fast_compile)
    others = [target for path, target in plan.targets.items() if path not in masks]
    new_weights = {}
    for target in others:
        path = target.path
        earlier = prior.get(target.path)
        if target.prune_fn is not None:
            context = PruneContext(path, target.layout, scorer(target), earlier)
            new_weights[path], masks[path] = _call_prune_fn(target, scorer.weights[path], context)
        elif type(target.pattern) is NM:
            entries = Ranking(scorer.deferred(target), prior=earlier)
            rank: Any = highest_in_groups_on_host if host.serves([entries]) else highest_in_groups
            masks[path] = rank(entries, target.pattern, target.layout)
        else:
            mask = target.pattern.mask(scorer(target), target.layout, prior=earlier)
            masks[path] = _checked_mask(mask, target, f"{target.pattern}.mask")
        masks[path] = as_mask(masks[path], scorer.weights[path])
    if ramp is not None:
        masks |= _ramp_masks(others, masks, scorer, prior, ramp)
    return {p: _within_prior(masks[p], prior.get(p)) for p in plan.targets}, new_weights


def _within_prior(mask: jax.Array, prior: Any) -> jax.Array:
    if prior is None:
        return mask
    if on_host((mask, prior)):
        return as_mask(np.asarray(mask) & np.asarray(prior), mask)
    return mask & prior


def _ranked_masks(
    targets: Sequence[Target],
    scorer: Scorer,
    prior: Mapping[str, Any],
    ramp: Ramp | None,
    fast_compile: bool,
) -> Masks:
    pattern = cast(RankedPattern, targets[0].pattern)
    rule = targets[0].rule
    weights = [scorer.weights[target.path] for target in targets]

    def ranking(target: Target) -> Ranking:
        return pattern.ranking(scorer.deferred(target), target.layout, prior.get(target.path))

    def expand(index: int, kept: Any) -> jax.Array:
        mask = pattern.expand(kept, weights[index], targets[index].layout)
        return as_mask(mask, weights[index]) if isinstance(mask, np.ndarray) else mask

    whole = []
    if rule.spread == "global":
        whole = [dataclasses.replace(ranking(target), stack=()) for target in targets]
        total = budgets.kept_count(*budgets.total_units(targets), ramp)
        if host.serves(whole) and not is_traced(total):
            kept = host.keep_highest_globally(whole, total)
            return {each.path: expand(i, kept[i]) for i, each in enumerate(targets)}
        keeps = global_counts(whole, total)
    else:
        keeps = budgets.kept_counts(targets, prior, ramp)

    traced = is_traced((scorer.weights, scorer.grads, scorer.key, scorer.given, prior, keeps))
    max_size = math.inf if as_score(rule.score).elementwise else _MOST_STORED_SCORES
    masks: Masks = {}
    for batch in [list(range(len(targets)))] if traced else device_batches(weights, max_size):
        rankings = [(whole[i] if whole else ranking(targets[i])).keeping(keeps[i]) for i in batch]
        results: list[Any]
        if not is_traced(rankings) and host.serves(rankings):
            results = [host.keep_highest(each) for each in rankings]
        else:
            results = keep_highest_each(rankings, fast_compile=fast_compile)
        masks |= {targets[i].path: expand(i, kept) for i, kept in zip(batch, results, strict=True)}
    return masks


def _ramp_masks(
    targets: Sequence[Target], masks: Masks, scorer: Scorer, prior: Mapping[str, Any], ramp: Ramp
) -> Masks:
    """Keeps the highest of the weights that the full masks remove."""
    rankings = []
    for target in targets:
        removed = ~masks[target.path]
        stack = target.layout.stack_axes(len(target.shape))
        if isinstance(target.pattern, NM) and target.prune_fn is None:
            count = target.pattern.pruned_count(target.shape, target.layout)
            spared = budgets.kept_count(count, count, ramp)
        else:
            spared = _spared_count(removed, stack, ramp)
        candidates = removed & prior[target.path] if target.path in prior else removed
        rankings.append(Ranking(scorer.deferred(target), spared, stack, candidates))
    pairs = zip(targets, keep_highest_each(rankings, fast_compile=True), strict=True)
    return {target.path: masks[target.path] | spared for target, spared in pairs}


def _spared_count(removed: jax.Array, stack: tuple[int, ...], ramp: Ramp) -> Count:
    """`kept_count` where the number removed depends on the scores, and is not known on the host."""
    count = freely_sharded(lambda r: count_true(r, other_axes(r.ndim, stack)), removed)
    digits = jnp.asarray(to_fixed_point(ramp.shares))[ramp.index]
    return Count.of(count - round_product(digits, count.astype(jnp.uint32)).astype(jnp.int32))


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
    check_mask(f"{source}'s result for {target.path!r}", mask, target.shape)
    return jnp.asarray(mask)
