"""What the commands say of a plan, and of the files that they wrote."""

import collections
from typing import Any

import rich.filesize

from jaxsparse.cli.selection import ChosenTensors, role_of
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, say, some
from jaxsparse.masks.plan import Plan, axis_names, depends_on_guess, ignores_scales
from jaxsparse.patterns import NM
from jaxsparse.storage.huggingface import ARRAY_SUFFIXES
from jaxsparse.storage.model_files import ModelFiles
from jaxsparse.storage.model_writer import ModelWriter

_SPARED = {
    "embedding": "embedding, see --embeddings",
    "head": "output head, see --head",
    "router": "router, see --where",
}


class PlanNotes:
    """What a plan passes over or assumes. It refuses a plan that takes nothing.

    Attributes:
        skipped: The possible weights that no flag spared, but their name, shape or dtype did.
    """

    def __init__(self, files: ModelFiles, selection: ChosenTensors, plan: Plan) -> None:
        self.skipped: set[str] = set()
        self._passed_over: dict[str, list[str]] = collections.defaultdict(list)
        self._remarks: dict[str, list[str]] = collections.defaultdict(list)
        taken = set(selection.taken)
        for name, info in selection.infos.items():
            if name in plan.targets:
                for remark in _remarks(name, selection, plan):
                    self._remarks[remark].append(name)
            elif name in taken and files.shapes[name].size == 0:
                self._passed_over["empty"].append(name)
            elif name in taken:
                self._skip(name, plan.left_dense[name])
            elif info.role != "other" or info.part == "quantized":
                reason = _why_spared(name, selection)
                if reason:
                    self._passed_over[reason].append(name)
                else:
                    self._skip(name, _why_skipped(name, selection, files))
        if not plan.targets:
            reasons = [f"{some(names, 2)} ({why})" for why, names in self._passed_over.items()]
            why = "; ".join(reasons) or "it has no floating weights of two or more axes"
            raise InputError(f"{files.path} has no tensor to take: {why}.")

    def print(self, name_all_skipped: bool = False) -> None:
        """Prints a line for each reason, with a few names."""
        for reason, names in self._passed_over.items():
            name_all = name_all_skipped and names[0] in self.skipped
            say(f"Passed over ({reason}): {some(names, len(names) if name_all else 4)}")
        for remark, names in self._remarks.items():
            say(f"{remark}: {some(names)}")

    def _skip(self, name: str, reason: str) -> None:
        self.skipped.add(name)
        self._passed_over[reason].append(name)


def pattern_name(pattern: Any) -> str:
    """A pattern as `--pattern` spells it."""
    if isinstance(pattern, NM):
        return f"{pattern.n}:{pattern.m}"
    return f"{100 * pattern.sparsity:g}%"


def print_files(writer: ModelWriter) -> None:
    """Says what was written, and what beside it is out of date."""
    stale = [path for path in writer.leftovers if path.suffix in ARRAY_SUFFIXES]
    if stale:
        names = some(path.relative_to(writer.output).as_posix() for path in stale)
        say(f"Left from before, and may not match the new weights: {names}")
    if writer.omitted:
        omitted = [path.relative_to(writer.source.path).as_posix() for path in writer.omitted]
        say(f"Not copied, as they are no config, tokenizer or licence: {some(omitted, 8)}")
    before = sum(path.stat().st_size for path in writer.shards)
    after = sum(path.stat().st_size for path in writer.shards.values() if path.exists())
    sizes = f"{rich.filesize.decimal(after)} of tensors, from {rich.filesize.decimal(before)}"
    count = sum(path.exists() for path in {*writer.copies.values(), writer.record})
    others = f", and {counted(count, 'other file')}" if count else ""
    say(f"Wrote {writer.output}: {sizes}{others}.")


def _why_spared(name: str, selection: ChosenTensors) -> str | None:
    """The flag or the default that leaves a tensor out, if one does."""
    if name in selection.excluded:
        return "--exclude"
    if name in selection.tied_to_excluded:
        return "tied to an excluded tensor"
    role = role_of(selection.infos[name])
    if role in _SPARED:
        return _SPARED[role]
    if selection.where is not None and name not in selection.where:
        return "outside --where"
    return None


def _why_skipped(name: str, selection: ChosenTensors, files: ModelFiles) -> str:
    info = selection.infos[name]
    if info.role == "other":
        return f"{files.shapes[name].dtype}, not floating"
    if info.part == "weight-norm direction":
        return f"{info.part}, see --where"
    return "unknown name, see --layout"


def _remarks(name: str, selection: ChosenTensors, plan: Plan) -> list[str]:
    """What the user may not have meant, of a tensor that is pruned."""
    info = selection.infos[name]
    target = plan.targets[name]
    remarks = []
    if role_of(info) != "weight":
        remarks.append(f"Taken on request ({info.part or info.role})")
    if name in selection.copies:
        remarks.append(f"Taken with {selection.copies[name]}, of which it is a tied copy")
    if depends_on_guess(target.rule, info):
        axes = ",".join(axis_names(target.layout, len(target.shape)))
        remarks.append(f"Taken for {axes}, a guess ({info.assumed}; see --layout)")
    if ignores_scales(target.rule, info):
        remarks.append("Ranked without their scales (quantized)")
    return remarks
