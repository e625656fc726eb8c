"""Making masks for a tree of parameters, and pruning it."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse.core.messages import PruningWarning
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.selectors import Selector
from jaxsparse.core.sharding import is_traced, place_like
from jaxsparse.masks.apply import (
    Masks,
    apply_masks,
    require_fit,
    require_flat,
    require_values,
    validate_masks,
)
from jaxsparse.masks.budgets import Ramp
from jaxsparse.masks.executing import execute
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.plan import Plan, make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Rule, Spec
from jaxsparse.masks.scores import as_score
from jaxsparse.masks.scoring import Scorer
from jaxsparse.patterns.ranked import Unstructured
from jaxsparse.patterns.topk.counting import total_true
from jaxsparse.patterns.topk.keys import is_nonzero

Arrays = Mapping[str, Any]


def make_masks(
    params: PyTree,
    spec: Spec,
    *,
    grads: PyTree = None,
    key: jax.Array | None = None,
    scores: Arrays | None = None,
    prior: Arrays | None = None,
    registry: Registry | None = None,
) -> Masks:
    """Makes the masks that a spec asks for, and leaves the params as they are.

    Args:
        params: Any tree of arrays.
        spec: A pattern, a `Rule`, or a list of rules, of which the first to take a leaf has it.
        grads: Gradients like `params`, for scores that need them.
        key: A random key, for scores that need one.
        scores: Ready `{path: array}` scores, in the place of the rule's for those leaves.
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
    scores: Arrays | None = None,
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
    seldom: bool = False,
) -> Masks:
    """The masks of a plan's targets, from flat dicts that the caller has validated.

    `seldom` trades running time for compile time, as in `keep_highest_each`.
    """
    scorer = Scorer(weights, grads, key, scores or {})
    return execute(plan, scorer, _placed(prior or {}, weights), ramp, seldom)[0]


def masks_from_zeros(
    params: PyTree, where: "Selector | None" = None, *, registry: Registry | None = None
) -> Masks:
    """Takes over a sparse checkpoint: masks that keep the non-zero weights.

    A leaf without zeros gets no mask. Nor does one that is all zeros, such as a new LoRA's B,
    since it could never train. Both depend on the values, so this cannot run under jit.

    Args:
        params: Any tree of arrays.
        where: The leaves to look at, as in `Rule`. By default, the registry's weights.
        registry: Which leaves are weights.

    >>> js.masks_from_zeros({"kernel": jnp.array([[0.0, 2.0]]), "bias": jnp.zeros(2)})
    {'kernel': Array([[False,  True]], dtype=bool)}
    """
    leaves = flatten(params)
    if is_traced(leaves):
        raise TypeError("Which leaves get a mask depends on their values. Call this outside jit.")
    plan = make_plan(params, Rule(Unstructured(0), where), registry)
    _refuse_nan({path: leaves[path] for path in plan.targets})
    masks = {}
    for path in plan.targets:
        mask = _nonzero(leaves[path])
        if 0 < total_true(mask) < mask.size:
            masks[path] = place_like(mask, leaves[path])
    if not masks:
        message = "No selected weight is partly zeros, so there are no masks. Is it pruned yet?"
        warnings.warn(message, PruningWarning, stacklevel=2)
    return masks


_nonzero = jax.jit(is_nonzero)


def _pruned(
    plan: Plan,
    params: PyTree,
    grads: PyTree,
    key: jax.Array | None,
    scores: Arrays | None,
    prior: Arrays | None,
) -> tuple[Masks, dict[str, Any]]:
    weights = flatten(params)
    scores, prior = {} if scores is None else scores, {} if prior is None else prior
    validate_masks(prior, params, what="prior mask")
    _validate_scores(scores, plan, weights)
    if grads is not None:
        grads = {path: grad for path, grad in flatten(grads).items() if hasattr(grad, "shape")}
        require_fit(grads, weights, what="gradient")
        read = [path for path, each in plan.targets.items() if as_score(each.rule.score).needs_grad]
        _refuse_nan({path: grads[path] for path in read if path in grads}, "The gradient of ")
    if key is not None and not hasattr(key, "dtype"):
        raise TypeError(f"key={key!r} is not a random key. Give jax.random.key(seed).")
    _refuse_nan({path: weights[path] for path in plan.targets})
    prior = _placed(prior, weights)
    masks, new_weights = execute(plan, Scorer(weights, grads, key, scores), prior)
    masks = prior | masks
    return {path: masks[path] for path in weights if path in masks}, new_weights


def _placed(masks: Arrays, weights: Arrays) -> Masks:
    return {
        path: place_like(jnp.asarray(unpack(mask)), weights.get(path))
        for path, mask in masks.items()
    }


def _validate_scores(scores: Arrays, plan: Plan, weights: Arrays) -> None:
    require_flat(scores, what="score")
    require_fit(scores, weights, what="score")
    for path in scores:
        if path not in plan.targets:
            raise ValueError(
                f"There are scores for {path!r}, but the spec does not prune it "
                f"({plan.left_dense[path]}). Select it with where=, or leave its scores out."
            )


def _refuse_nan(arrays: Arrays, what: str = "") -> None:
    require_values(arrays)
    for path, array in arrays.items():
        if not is_traced(array) and (count := total_true(array, jnp.isnan)):
            raise ValueError(
                f"{what}{path!r} holds {count} NaN, so its weights cannot be ranked. Training may "
                "have diverged: go back to an earlier checkpoint, or use jnp.nan_to_num."
            )
