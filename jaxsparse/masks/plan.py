"""Which rule applies to which leaf, worked out from paths and shapes alone."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jaxsparse.core.errors import InputError
from jaxsparse.core.layout import Layout, Shape, extent
from jaxsparse.core.messages import PruningWarning, counted
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.selectors import match, require_matches
from jaxsparse.masks.conventions import LeafInfo, can_be_pruned, embedding_layout
from jaxsparse.masks.registry import PruneFn, Registry, registry_or_default
from jaxsparse.masks.rules import Rule, Spec, as_rules
from jaxsparse.masks.scores import as_score
from jaxsparse.patterns.base import Pattern, applies
from jaxsparse.patterns.n_m import NOfM
from jaxsparse.patterns.ranked import needs_axes

_SHOWN = 5
_TRACE = "registry=js.trace_registry(fn, params, *args)"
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
        shortfalls: What the spec asked for in vain or left to a guess, as sentences.
        overlooked: The dense leaves that may be weights which the spec is meant for, and why.
    """

    targets: dict[str, Target]
    left_dense: dict[str, str]
    shortfalls: tuple[str, ...] = ()
    overlooked: dict[str, str] = dataclasses.field(default_factory=dict)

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
    rules = as_rules(spec)
    infos = registry_or_default(registry).describe_tree(params)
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
        raise InputError(
            f"The spec takes none of the leaves and prunes nothing: {_reasons(left_dense)}. "
            "Name the weights with js.Rule(pattern, where=...), or add them to the registry."
        )
    targets = {}
    unfit = {}
    for path in filter(owners.__contains__, leaves):
        if 0 in leaves[path].shape:  # As in a branch that was removed whole.
            left_dense[path] = "empty"
            continue
        target = _target(path, tuple(leaves[path].shape), owners[path], infos[path])
        why = None if target.prune_fn else why_unfit(target.pattern, target.shape, target.layout)
        if why:
            unfit[path] = why
        else:
            targets[path] = target
    if unfit:
        shortfalls.append(f"Left dense: {_reasons(unfit)}. Exclude them to accept that.")
    dense = {path: why for path, why in (left_dense | unfit).items() if path not in targets}
    overlooked = {path: dense[path] for path in _overlooked(rules, leaves, infos) if path in dense}
    quantized = {p: why for p, why in overlooked.items() if infos[p].role == "other"}
    if quantized:
        shortfalls.append(
            f"Left dense: {_reasons(quantized)}. Prune the weights as floats, before they are "
            "quantized. Exclude them to accept that."
        )
    unknown = {path: why for path, why in overlooked.items() if path not in quantized}
    size = sum(math.prod(leaves[path].shape) for path in unknown)
    taken = sum(math.prod(leaves[path].shape) for path in owners)
    if size > max(taken, _NOTABLE_SIZE):
        shortfalls.append(
            f"The spec takes {taken:,} weights, but leaves {size:,} dense: {_reasons(unknown)}. "
            f"Select them with where= and layout=, or pass {_TRACE}. Exclude them to accept that."
        )
    shortfalls += _guesses(targets, infos)
    for message in shortfalls if warn else ():
        warnings.warn(message, PruningWarning, stacklevel=3)
    return Plan(targets, dense, tuple(shortfalls), unfit | overlooked)


def depends_on_guess(rule: Rule, info: LeafInfo) -> bool:
    """Whether a leaf's mask could be another, if its axes are not as assumed."""
    if not info.assumed or rule.layout or info.prune_fn:
        return False
    if needs_axes(rule.pattern):
        return True
    one_ranking = rule.spread == "global" and as_score(rule.score).elementwise
    return info.stack_assumed and not one_ranking and 0 < getattr(rule.pattern, "sparsity", 0) < 1


def ignores_scales(rule: Rule, info: LeafInfo) -> bool:
    """Whether a rule compares quantized numbers that have different scales."""
    return info.part == "quantized" and not isinstance(rule.pattern, NOfM)


def why_not_a_weight(leaf: Any, info: LeafInfo) -> str:
    """Why a leaf has no mask, as far as the registry can tell."""
    if len(getattr(leaf, "shape", ())) >= 2 and not can_be_pruned(leaf):
        return f"{leaf.dtype}, not floating"
    if not can_be_pruned(leaf) or info.role == "other":
        return "not a weight"
    if info.excluded:
        return "excluded in the registry"
    if info.role == "weight":
        return "not selected"
    what = "embedding" if info.role == "embedding" else info.part or "unknown name"
    return f"{what}: only on request"


def why_unfit(pattern: Pattern, shape: Shape, layout: Layout) -> str | None:
    """Why a pattern cannot prune a weight of this shape, if it cannot."""
    if applies(pattern, shape, layout):
        return None
    inputs = extent(shape, layout.resolve(len(shape)).inputs)
    group = getattr(pattern, "m", 0)
    if inputs < group:
        return f"only {counted(inputs, 'input')}, fewer than m={group}"
    return f"{pattern} does not apply"


def fitting(layout: Layout, path: str, shape: Shape) -> Layout:
    """The layout of a leaf, once it is known to name axes that the leaf has."""
    try:
        layout.resolve(len(shape))
    except ValueError as error:
        raise InputError(f"The layout of {path!r} {shape} does not fit it: {error}") from None
    return layout


def axis_names(layout: Layout, ndim: int) -> list[str]:
    """What each axis is for, in the words of the summary and of `--layout`."""
    groups = zip(("stack", "window", "in", "out"), layout.resolve(ndim), strict=True)
    names: dict[int, str] = {}
    for name, group in groups:
        names |= dict.fromkeys(group, name)
    return [names[axis] for axis in range(ndim)]


def _leaves_of(params: PyTree) -> dict[str, Any]:
    leaves = flatten(params)
    if "" in leaves and not hasattr(leaves[""], "shape"):
        raise TypeError(
            f"The params are a {type(params).__name__}, which is not a tree of arrays. Pass the "
            "weights first, such as model.init(...) or nnx.state(model) gives, and then the spec."
        )
    return leaves


def _is_fallback(rule: Rule, earlier: Sequence[Rule]) -> bool:
    """Whether a rule is there for what others leave, which may well be nothing."""
    return rule.where is None and all(
        each.where is not None or each.exclude is not None for each in earlier
    )


def _overlooked(
    rules: Sequence[Rule], leaves: Mapping[str, Any], infos: Mapping[str, LeafInfo]
) -> list[str]:
    """The leaves that a rule is for, if only their name were known or their dtype floating."""

    def is_for(rule: Rule, path: str) -> bool:
        inside = rule.where is None or match(rule.where)(path, leaves[path])
        return inside and (rule.exclude is None or not match(rule.exclude)(path, leaves[path]))

    paths = []
    for path, info in infos.items():
        is_quantized = info.role == "other" and info.part == "quantized"
        could_be_weight = info.role == "unknown" or is_quantized
        if could_be_weight and not info.excluded and any(is_for(rule, path) for rule in rules):
            paths.append(path)
    return paths


def _guesses(targets: Mapping[str, Target], infos: Mapping[str, LeafInfo]) -> list[str]:
    """Sentences on the masks that rest on something unknown."""
    assumed = {}
    tables = {}
    scaled = {}
    for path, target in targets.items():
        info = infos[path]
        if depends_on_guess(target.rule, info):
            axes = "×".join(axis_names(target.layout, len(target.shape)))
            assumed[path] = f"taken for {axes}: {info.assumed}"
        named_like_table = info.role == "weight" and info.part == "embedding"
        if named_like_table and target.rule.where is None and not info.declared:
            tables[path] = "named like an embedding"
        if ignores_scales(target.rule, info):
            scaled[path] = "quantized"

    sentences = []
    if assumed:
        sentences.append(
            f"The result depends on a guess at the axes of {_reasons(assumed)}. Pass {_TRACE}, or "
            "give layout=js.Layout(inputs, outputs, stack) in a rule or the registry."
        )
    if tables:
        sentences.append(f"Taken for weights: {_reasons(tables)}. Exclude them, or pass {_TRACE}.")
    if scaled:
        sentences.append(
            f"Ranked without their scales: {_reasons(scaled)}. Multiply them by their scales first."
        )
    return sentences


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
            raise InputError(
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
    is_table = info.role == "embedding" and isinstance(rule.pattern, NOfM)
    layout = rule.layout or (embedding_layout(info) if is_table else info.layout)
    if info.assumed and needs_axes(rule.pattern) and not (rule.layout or info.prune_fn):
        raise InputError(
            f"{rule.pattern} needs to know the input and output axes of {path!r} {shape}, but "
            f"{info.assumed}. If you have not yet, read them from the model with {_TRACE}, such as "
            "js.trace_registry(lambda model, x: model(x), model, x) for a module. Or give "
            "layout=js.Layout(inputs, outputs, stack), in a rule or the registry."
        )
    return Target(path, shape, rule, fitting(layout, path, shape), info.prune_fn)


def _reasons(reasons: Mapping[str, str]) -> str:
    """A few paths with their reasons, those that could be weights first."""
    ordered = sorted(reasons.items(), key=lambda item: item[1] == "not a weight")
    shown = ", ".join(f"{path!r} ({why})" for path, why in ordered[:_SHOWN]) or "there are none"
    return shown + (f" and {len(ordered) - _SHOWN} more" if len(ordered) > _SHOWN else "")
