"""What a leaf is for, by its name and its neighbours: one table for the library and commands."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp

from jaxsparse.core.dtypes import is_floating, refuse_foreign_arrays
from jaxsparse.core.layout import Shape
from jaxsparse.core.selectors import Match, segments

Part = Literal[
    "output head",
    "router",
    "embedding",
    "fused experts",
    "weight-norm direction",
    "weight-norm gain",
    "quantized",
    "quantization scale",
]
"""The parts of a model that call for other treatment than a hidden layer's weight."""


class NamedLeaf(NamedTuple):
    """A leaf's name and shape, the shapes of the whole tree, and its block's stack axis."""

    parents: tuple[str, ...]
    name: str
    shape: Shape
    tree: Mapping[tuple[str, ...], Shape]
    stack_axis: int | None = None

    @property
    def stacked(self) -> bool:
        return self.stack_axis is not None

    @property
    def layer(self) -> str:
        return next((parent for parent in reversed(self.parents) if not parent.isdigit()), "")

    @property
    def bias(self) -> Shape:
        return self.sibling("bias", "b") if self.name in ("kernel", "w", "weight") else ()

    def sibling(self, *names: str) -> Shape:
        """The shape of the first of these leaves in its layer, or `()`."""
        return next(filter(None, (self.tree.get((*self.parents, name)) for name in names)), ())

    def in_layer(self, *layers: str) -> Shape:
        """The shape of its namesake in the first of these layers beside its own, or `()`."""
        keys = ((*self.parents[:-1], layer, self.name) for layer in layers)
        return next(filter(None, map(self.tree.get, keys)), ())


def words(expression: str) -> Callable[[str], Any]:
    """A test of a whole name, in any case."""
    return re.compile(expression, re.IGNORECASE).fullmatch


_STATISTICS = r"(running_|moving_)?(mean|var|variance)|cached_(key|value)"
_is_non_weight = words(r"(?-i:b)(_?\d+)?|(.*_)?(bias|scale)(_.*)?|offset|gamma|beta|" + _STATISTICS)
_is_norm = words(
    r"(?!.*(conv|dense|linear|proj|fc|mlp|weight|spectral))"
    r"(.*norm[a-z]?_?\d*d?|.*norms|norm_.*|(.*_)?(ln|bn|gn)(_?\d+|_.*|f)?)"
)
_STATE_COLLECTIONS = {"batch_stats", "cache", "intermediates"}

is_embedding_layer = words(
    r"(?!.*(unembed|proj|embed_out))"
    r"(.*embed.*|(.*_)?embs?|wte|wpe|shared|relative_attention_bias)"
)
# Tables in CTRL and SAM. The names are too common to keep a leaf from being a weight by default.
_is_likely_embedding = re.compile(r"(^transformer/w|_tokens?)/weight$").search
_is_head = re.compile(
    r"(?!(.*/)?router/)("
    r"(.*/)?(\w*lm_head|lm_loss|embed_out|unembed\w*|output_layer|pred_layer|vocab_projector"
    r"|predictions/decoder|decoder/output_projection|\w*classifier|classification_head|qa_outputs"
    r"|seq_relationship|dense_prediction|multiple_choice_head|bbox_predictor|logits\w*"
    r"|pooler/dense)/"
    r"|((params|model|module)/)?"
    r"((fc|heads?|score|output|output_projection|proj_out)/|decoder/(weight|kernel|bias)$))"
).match
_is_router = words(r"(.*_)?router|shared_expert_gate")
_is_experts = words(r"(?!shared)(.*_)?experts|switch_mlp")
_is_weight_name = words(r".*(weight|kernel|qvalue).*|w|w_q|embeddings?")
_is_quantizer_state = words(r"(.*_)?(scales?|biases|q?zeros|zero_points?|absmax|quant_.*)(_inv)?")
_GAINS = {"weight_v": "weight_g", "original1": "original0"}
_DIRECTIONS = {gain: direction for direction, gain in _GAINS.items()}


@dataclasses.dataclass(frozen=True, repr=False)
class _Heads(Match):
    or_tied: bool = False

    def __call__(self, path: str, leaf: Any) -> bool:
        names = segments(path)
        return bool(_is_head("/".join(names))) or (
            self.or_tied and any(map(is_embedding_layer, names))
        )

    def alternatives(self) -> tuple[Match, ...]:
        # A head that is tied to the embeddings has no leaf, and excluding it is no mistake.
        return (_Heads(or_tied=True),)

    def spelling(self) -> str:
        return "head"

    def __repr__(self) -> str:
        return "js.heads"


heads: Match = _Heads()
"""Selects the leaves of output heads, such as `lm_head`: those that the command line skips."""


def named_leaves(leaves: Mapping[str, Any]) -> dict[str, NamedLeaf]:
    """The arrays among some leaves."""
    refuse_foreign_arrays(leaves)
    arrays = {p: x for p, x in leaves.items() if hasattr(x, "dtype") and hasattr(x, "shape")}
    keys = {path: tuple(segments(path)) or ("",) for path in arrays}
    tree = {keys[path]: tuple(array.shape) for path, array in arrays.items()}
    return {
        p: NamedLeaf(key[:-1], key[-1], tuple(arrays[p].shape), tree) for p, key in keys.items()
    }


def may_be_weight(leaf: NamedLeaf) -> bool:
    """Whether a leaf is anything but a bias, a norm's scale or a statistic."""
    if len(leaf.shape) < 2 or _is_non_weight(leaf.name) or _STATE_COLLECTIONS & {*leaf.parents}:
        return False
    if leaf.name in ("average", "hidden"):
        return not leaf.layer.endswith("ema")  # Haiku's moving statistics.
    # Some norms call their scale `weight` or `kernel`. Their bias, if any, has the scale's shape.
    if leaf.bias:
        return leaf.bias != leaf.shape or not (leaf.name == "weight" or _is_norm(leaf.layer))
    return len(leaf.shape) > 3 or not _is_norm(leaf.layer)


def is_statistic(path: str) -> bool:
    """Whether a leaf's name says that it is measured, as a batch norm's mean is, and not learnt."""
    *parents, name = segments(path) or [""]
    is_moving = bool(parents) and parents[-1].endswith("ema")  # Haiku's.
    return bool(words(_STATISTICS)(name) or _STATE_COLLECTIONS & {*parents} or is_moving)


def _holds_experts(leaf: NamedLeaf) -> bool:
    """Whether a leaf lies under `experts`, but under no one expert's number."""
    for name in reversed((*leaf.parents, leaf.name)):
        if _is_experts(name):
            return True
        if name != leaf.name and re.fullmatch(r"(expert_?)?\d+", name):
            break
    return False


def parts(named: Mapping[str, NamedLeaf], leaves: Mapping[str, Any]) -> dict[str, Part]:
    """The part that each leaf plays, if it is a special one."""
    named = {path: leaf for path, leaf in named.items() if may_be_weight(leaf)}
    quantized = {path for path, leaf in named.items() if _is_quantized(leaf, leaves[path].dtype)}
    quantized_layers = {named[path].parents for path in quantized}
    mixtures = set()
    for leaf in named.values():
        for depth, name in enumerate(leaf.parents):
            if _is_experts(name):
                mixtures.add(leaf.parents[:depth])

    def part(path: str, leaf: NamedLeaf) -> Part | None:
        if path in quantized:
            return "quantized"
        if not is_floating(leaves[path].dtype):
            return None
        if leaf.parents in quantized_layers and _is_quantizer_state(leaf.name):
            return "quantization scale"
        if _is_gain(leaf.shape, leaf.sibling(_DIRECTIONS.get(leaf.name, ""))):
            return "weight-norm gain"
        if _is_gain(leaf.sibling(_GAINS.get(leaf.name, "")), leaf.shape):
            return "weight-norm direction"
        if _routes(leaf, mixtures):
            return "router"
        if heads(path, leaf):
            return "output head"
        if _is_likely_embedding("/".join((*leaf.parents, leaf.name))) and not leaf.bias:
            return "embedding"
        return "fused experts" if _holds_experts(leaf) else None

    special: dict[str, Part] = {}
    for path, leaf in named.items():
        found = part(path, leaf)
        if found:
            special[path] = found
    return special


def router_block(path: str) -> str:
    """The path of the block whose experts a router chooses among."""
    return "/".join(
        itertools.takewhile(lambda name: name != "gate" and not _is_router(name), segments(path))
    )


def _is_quantized(leaf: NamedLeaf, dtype: Any) -> bool:
    """Whether a leaf is a weight whose stored numbers are not its values."""
    if _is_quantizer_state(leaf.name) or not jnp.issubdtype(dtype, jnp.number):
        return False
    if is_floating(dtype):
        scale = leaf.sibling(f"{leaf.name}_scale", f"{leaf.name}_scale_inv")
        return dtype.itemsize == 1 and math.prod(scale) > 1
    return jnp.issubdtype(dtype, jnp.integer) and bool(
        dtype.itemsize == 1 or _is_weight_name(leaf.name)
    )


def _is_gain(gain: Shape, direction: Shape) -> bool:
    """Whether a shape is that of the norms of `direction` over all axes but one."""
    fits = len(gain) == len(direction) > 1 and gain != direction
    return fits and sum(side > 1 for side in gain) <= 1


def _routes(leaf: NamedLeaf, mixtures: set[tuple[str, ...]]) -> bool:
    names = (*leaf.parents, leaf.name)
    if "gate" in names and len(leaf.shape) == 2:  # Anywhere else, it is the gate of a SwiGLU.
        block = names[: names.index("gate")]
        if block in mixtures or (block and re.search(r"(?i)moe(_?block)?(_\d+)?$", block[-1])):
            return True
    return any(map(_is_router, names))
