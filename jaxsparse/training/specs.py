"""What the methods that prune to a spec have in common."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse.core.checks import check_key
from jaxsparse.core.paths import flatten
from jaxsparse.masks.apply import Masks
from jaxsparse.masks.plan import Plan, make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Spec, as_rules
from jaxsparse.masks.scores import as_score
from jaxsparse.training.method import Snapshot


def checked_spec(spec: Spec, key: Any) -> Spec:
    """The spec, made hashable, once it is known to be one and to have the key that it needs."""
    keyed = [rule for rule in as_rules(spec) if as_score(rule.score).needs_key]
    check_key(key, f"The score of {keyed[0]}" if keyed else None)
    return tuple(spec) if isinstance(spec, list) else spec


def dense_masks(params: Any, spec: Spec, registry: Registry) -> Masks:
    """All-True masks for the leaves that the spec takes."""
    leaves, plan = flatten(params), make_plan(params, spec, registry)
    return {path: jnp.ones_like(leaves[path], bool) for path in plan.targets}


def plan_again(now: Snapshot, spec: Spec) -> Plan:
    """The plan that `init` made. It follows from paths and shapes, so no state holds it."""
    plan = make_plan(now.params, spec, now.registry, warn=False)
    if differing := sorted(plan.targets.keys() ^ now.stored.keys()):
        raise ValueError(
            f"The spec and the optimizer's state disagree on whether to prune {differing[0]!r}. "
            "The state was made with another spec or registry, or a selector depends on more than "
            "paths and shapes. Call `init` again, with the spec that is in use."
        )
    return plan


def key_at(key: Any, step: jax.Array) -> Any:
    """A step's own key, so that the state holds none and a resumed run draws the same."""
    return None if key is None else jax.random.fold_in(key, step)
