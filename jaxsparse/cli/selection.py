"""Which tensors a command takes, by `--where`, `--exclude`, `--layout` and the rest."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxsparse.core.messages import some
from jaxsparse.core.paths import nearest
from jaxsparse.core.selectors import exact, match, segments
from jaxsparse.masks.conventions import LeafInfo
from jaxsparse.masks.plan import axis_names, depends_on_guess, ignores_scales, why_unfit
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.roles import router_block
from jaxsparse.masks.rules import Rule
from jaxsparse.patterns import NM, Layout, Pattern
from jaxsparse.patterns.ranked import needs_axes
from jaxsparse.storage.model_files import ModelFiles

_SPARED = {
    "embedding": "embedding, see --embeddings",
    "head": "output head, see --head",
    "router": "router, see --where",
}


@dataclasses.dataclass(frozen=True)
class TensorSelection:
    """What a pattern applies to.

    Attributes:
        pattern: The pattern.
        layouts: The axes of each tensor that it applies to.
        left_dense: For each reason, the other tensors that could have been weights.
        unjudged: Those among them that nobody chose to spare: their name, shape or dtype did.
        remarks: For each thing that the user may not have meant, the tensors.
    """

    pattern: Pattern
    layouts: dict[str, Layout]
    left_dense: dict[str, list[str]]
    unjudged: set[str]
    remarks: dict[str, list[str]]

    def notes(self, name_unjudged: bool = False) -> list[str]:
        """Lines that say what was passed over or assumed, with a few names each."""
        passed = [
            f"Passed over ({why}): "
            + some(names, len(names) if name_unjudged and names[0] in self.unjudged else 4)
            for why, names in self.left_dense.items()
        ]
        return passed + [f"{what}: {some(names)}" for what, names in self.remarks.items()]

    def registry(self, name: str) -> Registry:
        """A registry in which a selected tensor is a weight, with its layout."""
        return Registry().add(exact(name), self.layouts[name], role="weight")


def describe(model: ModelFiles, layouts: Sequence[tuple[str, int, Layout]]) -> dict[str, LeafInfo]:
    """Each tensor's role and axes, given the values of `--layout`."""
    given: dict[str, Layout] = {}
    infos = Registry().describe_tree(model.shapes) if layouts else {}
    for selector, rank, layout in layouts:
        found = _matching("--layout", selector, model.shapes)
        names = [n for n in found if infos[n].role != "other" and model.shapes[n].ndim == rank]
        if not names:
            raise ValueError(f"--layout {selector!r} matches no weight that has {rank} axes.")
        given |= dict.fromkeys(names, layout)
    return model.describe(given)


def role_of(info: LeafInfo) -> str:
    """The registry's role, or `"head"` or `"router"`. Known axes make any name a weight."""
    if info.role == "other":
        return "other"
    roles = {"output head": "head", "router": "router", "embedding": "embedding"}
    sure = info.declared or (info.part == "fused experts" and not info.assumed)
    return roles.get(info.part or "", "weight" if info.role == "unknown" and sure else info.role)


def select(model: ModelFiles, args: argparse.Namespace, pattern: Pattern) -> TensorSelection:
    """Works out `--where`, `--exclude` and the rest, for a pattern."""
    shapes, infos, rule = model.shapes, describe(model, args.layout), Rule(pattern)
    roles = {name: role_of(info) for name, info in infos.items()}
    reasons, unjudged = _reasons(shapes, infos, args)
    copies = _keep_ties(model, reasons, [n for n in reasons if roles[n] in ("embedding", "head")])
    chosen = {name: infos[copies.get(name, name)] for name, why in reasons.items() if why is None}
    if needs_axes(pattern):
        _refuse_doubts(chosen, shapes)
    layouts = {}
    left_dense: dict[str, list[str]] = {}
    remarks: dict[str, list[str]] = {}
    for name, why in reasons.items():
        if not why and (why := why_unfit(pattern, shapes[name].shape, chosen[name].layout)):
            unjudged.add(name)
        if why:
            left_dense.setdefault(why, []).append(name)
            continue
        info = chosen[name]
        layouts[name] = info.layout
        axes = ",".join(axis_names(info.layout, shapes[name].ndim))
        for remark, applies in {
            f"Taken on request ({info.part or info.role})": roles[name] != "weight",
            f"Taken with {copies.get(name)}, of which it is a tied copy": name in copies,
            f"Taken for {axes}, a guess ({info.assumed}; see --layout)": depends_on_guess(
                rule, info
            ),
            "Ranked without their scales (quantised)": ignores_scales(rule, info),
        }.items():
            if applies:
                remarks.setdefault(remark, []).append(name)
    if not layouts:
        why = "; ".join(f"{some(names, 2)} ({why})" for why, names in left_dense.items())
        why = why or "it has no floating weights of two or more axes"
        raise ValueError(f"{model.path} has no tensor to take: {why}.")
    return TensorSelection(pattern, layouts, left_dense, unjudged, remarks)


def pattern_name(pattern: Any) -> str:
    """A pattern as `--pattern` spells it."""
    return f"{pattern.n}:{pattern.m}" if isinstance(pattern, NM) else f"{100 * pattern.sparsity:g}%"


def _reasons(
    shapes: dict[str, Any], infos: dict[str, LeafInfo], args: argparse.Namespace
) -> tuple[dict[str, str | None], set[str]]:
    """For each tensor that could be a weight, why it is not taken, or None; and the unjudged."""
    roles = {name: role_of(info) for name, info in infos.items()}
    asked = {"embedding": args.embeddings, "head": args.head}
    for role, flag in (("embedding", "--embeddings"), ("head", "--head")):
        if asked[role] and role not in roles.values():
            tied = " A head that is tied to the embeddings goes with them." * (role == "head")
            raise ValueError(f"{flag}: no tensor is named like one. Use --where.{tied}")
    where = {name for each in args.where for name in _matching_weights(each, shapes, roles)}
    excluded = {name for each in args.exclude for name in _matching("--exclude", each, shapes)}
    reasons: dict[str, str | None] = {}
    unjudged = set()
    for name, info in infos.items():
        role = roles[name]
        if role == "other" and info.part != "quantised":
            continue
        if name in excluded:
            reasons[name] = "--exclude"
        elif role != "other" and (asked.get(role) or name in where):
            reasons[name] = None
        elif role in _SPARED:
            reasons[name] = _SPARED[role]
        elif args.where and name not in where:
            reasons[name] = "outside --where"
        elif role == "weight":
            reasons[name] = None
        else:
            unjudged.add(name)
            unknown = "unknown name, see --layout"
            unknown = (
                f"{info.part}, see --where" if info.part == "weight-norm direction" else unknown
            )
            reasons[name] = f"{shapes[name].dtype}, not floating" if role == "other" else unknown
    return reasons, unjudged


def _keep_ties(
    model: ModelFiles, reasons: dict[str, str | None], names: list[str]
) -> dict[str, str]:
    """Gives the copies of a tied tensor one fate. Returns the original of each that is taken."""
    copies: dict[str, str] = {}
    for name in names:
        if reasons[name] is None and name not in copies:
            group = [other for other in names if other != name and model.tied(name, other)]
            if any(reasons[other] == "--exclude" for other in group):
                reasons[name] = "tied to an excluded tensor"
            else:
                copies |= dict.fromkeys(group, name)
    reasons |= dict.fromkeys(copies)
    return copies


def _matching(option: str, selector: str, shapes: dict[str, Any]) -> set[str]:
    selected = match(selector)
    found = {name for name in shapes if selected(name, None)}
    if not found:
        width = len(segments(selector))
        names = [segments(name) for name in shapes]
        runs = {".".join(parts[i : i + width]) for parts in names for i in range(len(parts))}
        hint = nearest(".".join(segments(selector)), sorted(runs))
        raise ValueError(f"{option} {selector!r} matches no tensor. {hint}")
    return found


def _matching_weights(selector: str, shapes: dict[str, Any], roles: dict[str, str]) -> set[str]:
    found = _matching("--where", selector, shapes)
    if all(roles[name] == "other" for name in found):
        raise ValueError(
            f"--where {selector!r} matches only {some(sorted(found))}. Biases, norms, statistics "
            "and integers are never pruned."
        )
    # A selector of a whole block does not mean its router, which decides which experts run.
    selected = match(selector)
    return {n for n in found if roles[n] != "router" or not selected(router_block(n), None)}


def _refuse_doubts(infos: dict[str, LeafInfo], shapes: dict[str, Any]) -> None:
    doubted = [
        name
        for name, info in infos.items()
        if info.doubt or (info.guess and info.role == "unknown")
    ]
    if not doubted:
        return
    name, *others = doubted
    info, shape = infos[name], shapes[name].shape
    guess = ",".join(axis_names(info.layout, len(shape)))
    raise ValueError(
        f"The input axis of {name!r} {shape} is not known: {info.assumed}. "
        f"Name its axes with --layout (only a guess: --layout '{name}={guess}'), or use --exclude."
        + (f" The same goes for {some(others)}." if others else "")
    )
