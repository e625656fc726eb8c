"""`--where`, `--exclude`, `--layout` and the rest, as a `Rule` and a `Registry` for `make_plan`."""

import argparse
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import some
from jaxsparse.core.paths import nearest
from jaxsparse.core.selectors import exact, match, segments
from jaxsparse.masks.conventions import LeafInfo
from jaxsparse.masks.plan import Plan, axis_names, make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.roles import router_block
from jaxsparse.masks.rules import Rule
from jaxsparse.patterns import Layout, Pattern
from jaxsparse.patterns.ranked import needs_axes
from jaxsparse.storage.model_files import ModelFiles

_ROLE_OF_PART = {"output head": "head", "router": "router", "embedding": "embedding"}


@dataclasses.dataclass(frozen=True)
class ChosenTensors:
    """The tensors that the flags name.

    Attributes:
        infos: The role and the axes of every tensor.
        registry: The registry that gives those.
        taken: The names to prune, in the files' order.
        where: Those that `--where` matches, or None without that flag.
        excluded: Those that `--exclude` matches.
        tied_to_excluded: Those that are left out because a copy of them is.
        copies: For each that is taken because a tied copy of it is, that copy.
    """

    infos: dict[str, LeafInfo]
    registry: Registry
    taken: list[str]
    where: set[str] | None
    excluded: set[str]
    tied_to_excluded: set[str]
    copies: dict[str, str]

    def plan(self, files: ModelFiles, pattern: Pattern) -> Plan:
        """What the library makes of a rule for these tensors."""
        if not self.taken:
            return Plan(targets={}, left_dense={})
        if needs_axes(pattern):
            _refuse_unknown_axes(self, files)
        rule = Rule(pattern, where=exact(self.taken))
        return make_plan(files.shapes, rule, self.registry, warn=False)


def select(files: ModelFiles, args: argparse.Namespace) -> ChosenTensors:
    """Reads the flags. Without any, they name the weights of the hidden layers."""
    registry = read_layouts(files, args.layout)
    infos = files.describe(registry)
    roles = {name: role_of(info) for name, info in infos.items()}

    wanted = set()
    if args.embeddings:
        wanted |= _with_role("embedding", "--embeddings", roles)
    if args.head:
        wanted |= _with_role("head", "--head", roles)
    where = None
    if args.where:
        where = set()
        for selector in args.where:
            where |= _matching_weights(selector, roles)
        wanted |= {name for name in where if roles[name] != "other"}
    else:
        wanted |= {name for name, role in roles.items() if role == "weight"}
    excluded = set()
    for selector in args.exclude:
        excluded |= _matching("--exclude", selector, roles)
    wanted -= excluded

    copies, tied_to_excluded = _find_ties(files, roles, wanted, excluded)
    for copy, original in copies.items():  # With the same axes, they get the same mask.
        registry = registry.add(exact(copy), infos[original].layout, role=infos[copy].role)
    wanted = (wanted - tied_to_excluded) | copies.keys()
    taken = [name for name in infos if name in wanted]
    return ChosenTensors(infos, registry, taken, where, excluded, tied_to_excluded, copies)


def read_layouts(files: ModelFiles, layouts: Sequence[tuple[str, int, Layout]]) -> Registry:
    """The files' registry, with the values of `--layout`."""
    registry = files.registry()
    infos = registry.describe_tree(files.shapes) if layouts else {}
    for selector, rank, layout in layouts:
        names = set()
        for name in _matching("--layout", selector, infos):
            if infos[name].role != "other" and files.shapes[name].ndim == rank:
                names.add(name)
        if not names:
            raise InputError(f"--layout {selector!r} matches no weight that has {rank} axes.")
        for role in {infos[name].role for name in names}:
            same_role = [name for name in names if infos[name].role == role]
            registry = registry.add(exact(same_role), layout, role=role)
    return registry


def role_of(info: LeafInfo) -> str:
    """The registry's role, or `"head"` or `"router"`. Known axes make any name a weight."""
    if info.role == "other":
        return "other"
    if info.part in _ROLE_OF_PART:
        return _ROLE_OF_PART[info.part]
    has_known_axes = info.declared or (info.part == "fused experts" and not info.assumed)
    if info.role == "unknown" and has_known_axes:
        return "weight"
    return info.role


def _with_role(role: str, flag: str, roles: Mapping[str, str]) -> set[str]:
    names = {name for name in roles if roles[name] == role}
    if not names:
        advice = "Use --where."
        if role == "head":
            advice += " A head that is tied to the embeddings goes with them."
        raise InputError(f"{flag}: no tensor is named like one. {advice}")
    return names


def _matching(flag: str, selector: str, names: Iterable[str]) -> set[str]:
    selected = match(selector)
    found = {name for name in names if selected(name, None)}
    if found:
        return found
    wanted = segments(selector)
    runs = set()
    for parts in map(segments, names):
        for start in range(len(parts)):
            runs.add(".".join(parts[start : start + len(wanted)]))
    hint = nearest(".".join(wanted), sorted(runs))
    raise InputError(f"{flag} {selector!r} matches no tensor. {hint}")


def _matching_weights(selector: str, roles: Mapping[str, str]) -> set[str]:
    found = _matching("--where", selector, roles)
    if all(roles[name] == "other" for name in found):
        raise InputError(
            f"--where {selector!r} matches only {some(sorted(found))}. Biases, norms, statistics "
            "and integers are never pruned."
        )
    # A selector of a whole block does not mean its router, which decides which experts run.
    selected = match(selector)
    routers = {name for name in found if roles[name] == "router"}
    return found - {name for name in routers if selected(router_block(name), None)}


def _find_ties(
    files: ModelFiles, roles: Mapping[str, str], wanted: set[str], excluded: set[str]
) -> tuple[dict[str, str], set[str]]:
    """Copies of a tied tensor are all pruned, or none. Gives `copies` and `tied_to_excluded`."""
    tables = [name for name, role in roles.items() if role in ("embedding", "head")]
    copies: dict[str, str] = {}
    tied_to_excluded = set()
    for name in tables:
        if name not in wanted or name in copies:
            continue
        tied = [other for other in tables if other != name and files.tied(name, other)]
        if excluded.intersection(tied):
            tied_to_excluded.add(name)
        else:
            copies |= dict.fromkeys(tied, name)
    return copies, tied_to_excluded


def _refuse_unknown_axes(selection: ChosenTensors, files: ModelFiles) -> None:
    """`make_plan` refuses them too, but its advice is for Python."""
    unknown = []
    for name in selection.taken:
        if selection.infos[name].assumed and name not in selection.copies:
            unknown.append(name)
    if not unknown:
        return
    name, *others = unknown
    info = selection.infos[name]
    shape = files.shapes[name].shape
    guess = ",".join(axis_names(info.layout, len(shape)))
    message = (
        f"The input axis of {name!r} {shape} is not known: {info.assumed}. "
        f"Name its axes with --layout (only a guess: --layout '{name}={guess}'), or use --exclude."
    )
    if others:
        message += f" The same goes for {some(others)}."
    raise InputError(message)
