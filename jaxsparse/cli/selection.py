"""Which tensors of a checkpoint are weights, what their axes are, and which a command takes."""

import argparse
import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxsparse.cli.sources import Checkpoint
from jaxsparse.core.messages import some
from jaxsparse.core.paths import nearest
from jaxsparse.core.selectors import exact, match, segments
from jaxsparse.masks.conventions import LeafInfo, can_be_pruned
from jaxsparse.masks.plan import make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Rule
from jaxsparse.masks.summary import axis_names
from jaxsparse.patterns import NM, Layout, Pattern
from jaxsparse.patterns.ranked import needs_axes

_IN_OUT, _OUT_IN = Layout(inputs=0, outputs=1), Layout(inputs=1, outputs=0)

# Models that name their matrices as GPT-2 does: some use its Conv1D, and the rest a Linear.
_GPT2_LAYERS = ("c_attn", "q_attn", "c_fc", "c_proj")
_GPT2_NAMES = match([f"{layer}.{leaf}" for layer in _GPT2_LAYERS for leaf in ("weight", "kernel")])
_GPT2_LAYOUTS = {
    **dict.fromkeys(("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer"), _IN_OUT),
    **dict.fromkeys(("gpt_bigcode", "gpt_neo", "starcoder2", "qwen", "exaone"), _OUT_IN),
}

_is_head = re.compile(
    r"(^|/)(lm_head|embed_out|unembed\w*|output_layer|vocab_projector|predictions/decoder"
    r"|\w*classifier|classification_head|qa_outputs|logits\w*)/"
    r"|^((params|model|module)/)?(fc|heads?|score|output|proj_out)/"
).search


@dataclasses.dataclass(frozen=True)
class Selection:
    """What a pattern applies to.

    Attributes:
        pattern: The pattern.
        layouts: The axes of each tensor that it applies to.
        left_dense: For each reason, the other tensors that could have been weights.
        remarks: What the user may not have meant.
    """

    pattern: Pattern
    layouts: dict[str, Layout]
    left_dense: dict[str, list[str]]
    remarks: list[str]

    def notes(self) -> list[str]:
        """Lines that say what was passed over or assumed."""
        passed = [f"Passed over ({why}): {some(names)}" for why, names in self.left_dense.items()]
        return passed + self.remarks


def describe(
    checkpoint: Checkpoint, layouts: Sequence[tuple[str, int, Layout]]
) -> dict[str, LeafInfo]:
    """Each tensor's role and axes, from its name, then `config.json`, then `--layout`."""
    shapes = checkpoint.shapes()
    infos = Registry().describe_tree(shapes)
    candidates = [name for name, info in infos.items() if info.role != "other"]

    given: dict[str, Layout] = {}
    for selector, rank, layout in layouts:
        found = _matching("--layout", selector, shapes)
        names = [name for name in candidates if name in found and shapes[name].ndim == rank]
        if not names:
            raise ValueError(f"--layout {selector!r} matches no weight that has {rank} axes.")
        given |= dict.fromkeys(names, layout)
    matrices = [name for name in candidates if name not in given and shapes[name].ndim == 2]
    gpt2_like = [name for name in matrices if _GPT2_NAMES(name, None)]
    for name in gpt2_like:
        infos[name] = _configured(checkpoint, name, infos[name])
    return infos | {name: _declared(infos[name], layout) for name, layout in given.items()}


def role_of(name: str, info: LeafInfo) -> str:
    """The registry's role, or `"head"` for the output head."""
    return "head" if info.role != "other" and _is_head("/".join(segments(name))) else info.role


def select(checkpoint: Checkpoint, args: argparse.Namespace) -> Selection:
    """Works out `--pattern`, `--where`, `--exclude` and the rest, from the headers alone."""
    shapes, infos = checkpoint.shapes(), describe(checkpoint, args.layout)
    roles = {name: role_of(name, info) for name, info in infos.items()}
    reasons = _reasons(shapes, roles, args)
    chosen = [name for name, why in reasons.items() if why is None]
    if needs_axes(args.pattern):
        _refuse_doubts({name: infos[name] for name in chosen}, shapes)
    layouts = {}
    for name in chosen:
        rule = Rule(args.pattern, where=exact(name), layout=infos[name].layout)
        plan = make_plan({name: shapes[name]}, rule, Registry(), warn=False)
        reasons[name] = plan.left_dense.get(name)
        if name in plan.targets:
            layouts[name] = infos[name].layout
    left_dense: dict[str, list[str]] = {}
    for name, why in reasons.items():
        if why is not None:
            left_dense.setdefault(why, []).append(name)
    if not layouts:
        why = "; ".join(f"{some(names, 2)} ({why})" for why, names in left_dense.items())
        why = why or "it has no floating weights of two or more axes"
        raise ValueError(f"{checkpoint.path} has no tensor to take: {why}.")
    asked = [name for name in layouts if roles[name] in ("embedding", "head")]
    remarks = [f"Taken on request (embedding or output head): {some(asked)}"] if asked else []
    return Selection(args.pattern, layouts, left_dense, remarks)


def pattern_name(pattern: Any) -> str:
    """A pattern as `--pattern` spells it."""
    return f"{pattern.n}:{pattern.m}" if isinstance(pattern, NM) else f"{100 * pattern.sparsity:g}%"


@contextlib.contextmanager
def on_device(weight: np.ndarray) -> Iterator[jax.Array]:
    """A weight as a JAX array. Inside the block, JAX does not narrow it."""
    with jax.enable_x64(weight.dtype == np.float64):
        yield jax.device_put(weight)


def _reasons(
    shapes: dict[str, Any], roles: dict[str, str], args: argparse.Namespace
) -> dict[str, str | None]:
    """For each tensor that could be a weight, why it is not taken, or None."""
    requests = {"embedding": ("--embeddings", args.embeddings), "head": ("--head", args.head)}
    for role, (flag, asked) in requests.items():
        if asked and role not in roles.values():
            tied = " A head that is tied to the embeddings goes with them." * (role == "head")
            raise ValueError(f"{flag}: no tensor is named like one. Use --where.{tied}")
    where = {name for each in args.where for name in _matching_weights(each, shapes, roles)}
    excluded = {name for each in args.exclude for name in _matching("--exclude", each, shapes)}

    def why(name: str) -> str | None:
        flag, asked = requests.get(roles[name], ("", False))
        if roles[name] == "other":
            return f"{shapes[name].dtype}, not floating"
        if name in excluded:
            return "--exclude"
        if asked or name in where:
            return None
        if flag:
            return f"{'output head' if roles[name] == 'head' else 'embedding'}, see {flag}"
        if roles[name] == "unknown":
            return "unknown name, see --layout"
        return "outside --where" if args.where else None

    return {
        name: why(name) for name in shapes if roles[name] != "other" or _quantised(name, shapes)
    }


def _quantised(name: str, shapes: dict[str, Any]) -> bool:
    """Whether only its dtype keeps a tensor from being a weight."""
    named = re.search(r"(weight|kernel)$", name) is not None
    return named and shapes[name].ndim >= 2 and not can_be_pruned(shapes[name])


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
    return found


def _refuse_doubts(infos: dict[str, LeafInfo], shapes: dict[str, Any]) -> None:
    doubted = [name for name, info in infos.items() if info.doubt or info.role == "unknown"]
    if not doubted:
        return
    name, *others = doubted
    info, shape = infos[name], shapes[name].shape
    guess = ",".join(axis_names(info.layout, len(shape)))
    raise ValueError(
        f"The input axis of {name!r} {shape} is not known: {info.doubt or 'its name is unusual'}. "
        f"Name its axes with --layout (only a guess: --layout '{name}={guess}'), or use --exclude."
        + (f" The same goes for {some(others)}." if others else "")
    )


def _declared(info: LeafInfo, layout: Layout) -> LeafInfo:
    return LeafInfo("weight" if info.role == "unknown" else info.role, layout, declared=True)


def _configured(checkpoint: Checkpoint, name: str, info: LeafInfo) -> LeafInfo:
    """What `config.json` says of a matrix. A part of a composite model has a section of its own."""
    config = checkpoint.config or {}
    section = config.get(segments(name)[0])
    model = (section if isinstance(section, dict) else config).get("model_type")
    layout = _GPT2_LAYOUTS.get(str(model).strip().lower())
    if name.endswith("kernel"):
        return _flax_conv1d(checkpoint, info) if layout == _IN_OUT else info
    if layout:
        return _declared(info, layout)
    if info.doubt is None:
        return info
    found = f"config.json has model_type {model!r}" if model else "no config.json names the model"
    return dataclasses.replace(info, doubt=f"{info.doubt}, and {found}")


def _flax_conv1d(checkpoint: Checkpoint, info: LeafInfo) -> LeafInfo:
    """A `kernel` of GPT-2. The Flax model of transformers has it transposed; other ports do not."""
    if checkpoint.shards[0].metadata.get("format") == "flax":
        return _declared(info, _OUT_IN)
    return dataclasses.replace(info, doubt="GPT-2's kernels are stored either way round")
