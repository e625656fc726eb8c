"""Which rule has which leaf, worked out from paths and shapes alone."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jaxsparse.core.layout import Layout, Shape, extent
from jaxsparse.core.messages import PruningWarning
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.selectors import match, require_matches
from jaxsparse.masks.conventions import LeafInfo, can_be_pruned
from jaxsparse.masks.registry import PruneFn, Registry, registry_or_default
from jaxsparse.masks.rules import Rule, Spec, as_rules
from jaxsparse.patterns.base import Pattern, applies
from jaxsparse.patterns.ranked import needs_axes

_SHOWN = 5
_UNKNOWN = "unknown name: only on request"
_NOTABLE_SIZE = 2**16


@dataclasses.dataclass(frozen=True)
class Target:
    """A leaf that gets a mask."""

    path: str
    shape: Shape
    rule: Rule
    layout: Layout
    prune_fn: PruneFn | None = None

    @property
    def pattern(self) -> Pattern:
        return self.rule.pattern


@dataclasses.dataclass(frozen=True)
class Plan:
    """A spec worked out for one tree.

    Attributes:
        targets: The leaves that get a mask, in the tree's order.
        left_dense: Why each other leaf does not.
        shortfalls: What the spec asked for in vain, as sentences.
    """

    targets: dict[str, Target]
    left_dense: dict[str, str]
    shortfalls: tuple[str, ...] = ()

    def by_rule(self) -> list[list[Target]]:
        """The targets without a pruning function, in the groups that share a budget."""
        groups: dict[int, list[Target]] = {}
        for target in self.targets.values():
            if target.prune_fn is None:
                groups.setdefault(id(target.rule), []).append(target)
        return list(groups.values())


def make_plan(
    params: PyTree, spec: Spec, registry: Registry | None = None, *, warn: bool = True
) -> Plan:
    """Gives each leaf to the first rule that takes it, refusing rules that match nothing."""
    leaves = _leaves_of(params)
    rules, infos = as_rules(spec), registry_or_default(registry).describe_tree(params)
    left_dense = {path: why_not_a_weight(leaves[path], infos[path]) for path in leaves}
    owners: dict[str, Rule] = {}
    shortfalls = []
    for index, rule in enumerate(rules):
        wanted, passed_over = _wanted(rule, leaves, infos)
        left_dense |= dict.fromkeys(passed_over, "excluded by the rule")
        if wanted and owners.keys() >= set(wanted) and not _is_fallback(rule, rules[:index]):
            shortfalls.append(
                f"{rule} has no effect: earlier rules took its leaves. Put it first, or to combine "
                "two patterns, prune twice with prior=."
            )
        owners = dict.fromkeys(wanted, rule) | owners
    if not owners:
        raise ValueError(
            f"The spec takes none of the leaves and prunes nothing: {_reasons(left_dense)}. "
            "Name the weights with js.Rule(pattern, where=...), or add them to the registry."
        )
    targets, unfit = {}, {}
    for path in filter(owners.__contains__, leaves):
        target = _target(path, tuple(leaves[path].shape), owners[path], infos[path])
        if target.prune_fn or applies(target.pattern, target.shape, target.layout):
            targets[path] = target
        else:
            unfit[path] = _why_unfit(target)
    if unfit:
        shortfalls.append(f"Left dense: {_reasons(unfit)}. Exclude them to accept that.")
    dense = {path: why for path, why in (left_dense | unfit).items() if path not in targets}
    shortfalls += _overlooked(rules, leaves, dense, sum(_size(leaves[path]) for path in owners))
    for message in shortfalls if warn else ():
        warnings.warn(message, PruningWarning, stacklevel=3)
    return Plan(targets, dense, tuple(shortfalls))


def why_not_a_weight(leaf: Any, info: LeafInfo) -> str:
    """Why a leaf has no mask, as far as the registry can tell."""
    if len(getattr(leaf, "shape", ())) >= 2 and not can_be_pruned(leaf):
        return f"{leaf.dtype}, not floating"
    if not can_be_pruned(leaf) or info.role == "other":
        return "not a weight"
    if info.excluded:
        return "excluded in the registry"
    reasons = {"embedding": "embedding: only on request", "unknown": _UNKNOWN}
    return reasons.get(info.role, "not selected")


def fitting(layout: Layout, path: str, shape: Shape) -> Layout:
    """The layout of a leaf, once it is known to name axes that the leaf has."""
    try:
        layout.resolve(len(shape))
    except ValueError as error:
        raise ValueError(f"The layout of {path!r} {shape} does not fit it: {error}") from None
    return layout


def _leaves_of(params: PyTree) -> dict[str, Any]:
    leaves = flatten(params)
    if "" in leaves and not hasattr(leaves[""], "shape"):
        raise TypeError(
            f"The params are a {type(params).__name__}, which is no tree of arrays. Pass the "
            "weights first, such as model.init(...) or nnx.state(model) gives, and then the spec."
        )
    return leaves


def _is_fallback(rule: Rule, earlier: Sequence[Rule]) -> bool:
    """Whether a rule is there for what others leave, which may well be nothing."""
    return rule.where is None and all(
        each.where is not None or each.exclude is not None for each in earlier
    )


def _overlooked(
    rules: Sequence[Rule], leaves: Mapping[str, Any], dense: Mapping[str, str], taken: int
) -> list[str]:
    """A sentence, if a spec for the whole model misses most of it for want of known names."""
    whole = [rule for rule in rules if rule.where is None]
    excluded = match([rule.exclude for rule in whole if rule.exclude is not None])
    unknown = {p: why for p, why in dense.items() if why == _UNKNOWN and not excluded(p, leaves[p])}
    size = sum(_size(leaves[path]) for path in unknown)
    if not whole or size <= max(taken, _NOTABLE_SIZE):
        return []
    return [
        f"The spec takes {taken:,} weights, but leaves {size:,} dense: {_reasons(unknown)}. Select "
        "them with where= and layout=, or pass registry=js.trace_registry(fn, params, *args). "
        "Exclude them to accept that."
    ]


def _size(leaf: Any) -> int:
    return math.prod(leaf.shape)


def _wanted(
    rule: Rule, leaves: Mapping[str, Any], infos: Mapping[str, LeafInfo]
) -> tuple[list[str], list[str]]:
    """The leaves that a rule takes if they are free, and those that it excludes."""
    prunable = [path for path, info in infos.items() if info.role != "other" and not info.excluded]
    if rule.where is None:
        chosen = [path for path in prunable if infos[path].role == "weight"]
    else:
        where = match(rule.where)
        require_matches(where, leaves, "where")
        chosen = [path for path in prunable if where(path, leaves[path])]
        if not chosen:
            matched = [path for path, leaf in leaves.items() if where(path, leaf)]
            reasons = {path: why_not_a_weight(leaves[path], infos[path]) for path in matched}
            raise ValueError(
                f"where={where!r} matches nothing that may be pruned: {_reasons(reasons)}. "
                "Select other leaves, or add these to the registry."
            )
    if rule.exclude is None:
        return chosen, []
    exclude = match(rule.exclude)
    require_matches(exclude, leaves, "exclude")
    excluded = {path for path in chosen if exclude(path, leaves[path])}
    return [path for path in chosen if path not in excluded], list(excluded)


def _target(path: str, shape: Shape, rule: Rule, info: LeafInfo) -> Target:
    layout = rule.layout or info.layout
    if info.doubt and needs_axes(rule.pattern) and not (rule.layout or info.prune_fn):
        raise ValueError(
            f"{rule.pattern} needs to know the input and output axes of {path!r} {shape}, but "
            f"{info.doubt}. If you have not yet, read them from the model with "
            "registry=js.trace_registry(fn, params, *args), such as "
            "js.trace_registry(lambda model, x: model(x), model, x) for a module. Or give "
            "layout=js.Layout(inputs, outputs, stack), in a rule or the registry."
        )
    return Target(path, shape, rule, fitting(layout, path, shape), info.prune_fn)


def _why_unfit(target: Target) -> str:
    inputs = extent(target.shape, target.layout.resolve(len(target.shape)).inputs)
    group = getattr(target.pattern, "m", 0)
    if inputs < group:
        return f"only {inputs} input{'s' * (inputs != 1)}, fewer than m={group}"
    return f"{target.pattern} does not apply"


def _reasons(reasons: Mapping[str, str]) -> str:
    """A few paths with their reasons, those that could be weights first."""
    ordered = sorted(reasons.items(), key=lambda item: item[1] == "not a weight")
    shown = ", ".join(f"{path!r} ({why})" for path, why in ordered[:_SHOWN]) or "there are none"
    return shown + (f" and {len(ordered) - _SHOWN} more" if len(ordered) > _SHOWN else "")
