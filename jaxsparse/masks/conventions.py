"""What the names of Flax, Haiku, Equinox and PyTorch say about a leaf.

A name is a claim, and the shapes of the leaves around it are a check. Where they contradict the
name, the weight is in doubt: they do not say enough to put another layout in its place.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from jaxsparse.core.dtypes import is_floating
from jaxsparse.core.layout import Layout, Shape
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.selectors import segments

Role = Literal["weight", "embedding", "other", "unknown"]


@dataclasses.dataclass(frozen=True)
class LeafInfo:
    """What a registry knows of one leaf.

    Attributes:
        role: A `"weight"` is pruned by default; an `"embedding"` or an `"unknown"` leaf on request;
            an `"other"` (a bias, a norm's scale, a statistic) never.
        layout: Its axes. With a `doubt`, only enough of a guess for plain `Unstructured`.
        doubt: Why the axes are not known, if they are not.
        declared: Whether the layout was registered or traced, and not read from a name.
        excluded: Whether the registry excludes it.
        prune_fn: Its own pruning function, if it has one.
    """

    role: Role
    layout: Layout = dataclasses.field(default_factory=Layout)
    doubt: str | None = None
    declared: bool = False
    excluded: bool = False
    prune_fn: Callable[..., Any] | None = None


class _Named(NamedTuple):
    """A leaf's name and shape, the shape of its bias or `()`, and its block's stack axis."""

    parents: list[str]
    name: str
    shape: Shape
    bias: Shape = ()
    stack_axis: int | None = None

    @property
    def stacked(self) -> bool:
        return self.stack_axis is not None

    @property
    def layer(self) -> str:
        return next((parent for parent in reversed(self.parents) if not parent.isdigit()), "")


def _words(expression: str) -> Callable[[str], Any]:
    return re.compile(expression, re.IGNORECASE).fullmatch


_is_non_weight = _words(
    r"(?-i:b)(_?\d+)?|(.*_)?(bias|scale)(_.*)?|offset|gamma|beta"
    r"|(running_|moving_)?(mean|var|variance)|cached_(key|value)"
)
_is_norm = _words(
    r"(?!.*(conv|dense|linear|proj|fc|mlp|weight|spectral))"
    r"(.*norm[a-z]?_?\d*d?|.*norms|norm_.*|(.*_)?(ln|bn|gn)(_?\d+|_.*|f)?)"
)
_is_embedding = _words(
    r"(?!.*(unembed|proj|embed_out))"
    r"(.*embed.*|(.*_)?embs?|wte|wpe|shared|relative_attention_bias)"
)
_is_torch_weight = _words(r"weight(_(ih|hh|hr)(_l\d+)?(_reverse)?)?|(in|q|k|v)_proj_weight")
_is_dense = _words(r"(Scan|Vmap|Checkpoint|Remat)*Dense_\d+")
_is_general = _words(r".*(DenseGeneral|Einsum)_\d+")
_is_convolution = _words(r".*conv.*")
_is_transposed = _words(r".*(conv.*transpose|transposed?_?conv|deconv|convtr).*")
_is_product = _words(r".*(dense|linear|einsum|expert).*")
_FLAX_WEIGHTS = ("kernel", "w", "w_i", "w_h")
_INTO_HEADS = {"query", "key", "value"}
_ATTENTION = {*_INTO_HEADS, "out"}
_GPT2_LAYERS = {"c_attn", "q_attn", "c_fc", "c_proj"}
_STATE_COLLECTIONS = {"batch_stats", "cache", "intermediates"}
_NARROWEST_MODEL = 16
_ANY_KIND = "it could be a convolution, a stack or attention"
_TRANSPOSED_BIAS = "its bias fits the axis that its name calls the inputs"
_EQUINOX_ROLES: dict[str, Role] = {
    "Linear": "weight",
    "Conv": "weight",
    "ConvTranspose": "weight",
    "GRUCell": "weight",
    "LSTMCell": "weight",
    "Embedding": "embedding",
    "LayerNorm": "other",
    "RMSNorm": "other",
    "GroupNorm": "other",
    "BatchNorm": "other",
}


def can_be_pruned(leaf: Any) -> bool:
    """Whether a leaf is a floating array of two or more axes."""
    return _is_floating(leaf) and len(leaf.shape) >= 2


def by_convention(tree: PyTree) -> dict[str, LeafInfo]:
    """What conventions say of each leaf of a tree."""
    leaves = flatten(tree)
    infos = by_names(leaves)
    # Equinox calls every parameter `weight`, but its trees keep the class of each layer.
    for prefix, layer in flatten(tree, lambda node: _equinox_class(node) is not None).items():
        if kind := _equinox_class(layer):
            for name, leaf in flatten(layer).items():
                if _is_torch_weight(name) and can_be_pruned(leaf):
                    infos[f"{prefix}/{name}" if prefix else name] = _equinox(kind, layer, leaf)
    return infos


def by_names(leaves: Mapping[str, Any]) -> dict[str, LeafInfo]:
    """What the paths and shapes of some leaves say of each."""
    named = {path: _named(path, leaves) for path, leaf in leaves.items() if _is_floating(leaf)}
    stack_axes = _stack_axes(named)
    infos = dict.fromkeys(leaves, LeafInfo("other"))
    for path, leaf in named.items():
        if leaf.name == "b" and path.removesuffix("b") + "a" in leaves and len(leaf.shape) > 1:
            infos[path] = LeafInfo("unknown")  # The second factor of a LoRA, and no bias.
        elif _may_be_weight(leaf):
            infos[path] = _by_name(leaf._replace(stack_axis=stack_axes.get(path)))
    return infos


def in_doubt(reason: str, rank: int) -> LeafInfo:
    """A weight whose axes are not known. Its leading axis is taken for a stack."""
    return LeafInfo("weight", _stacked(min(rank - 2, 1)), reason)


def _stacked(depth: int, inputs: int = -2, outputs: int = -1) -> Layout:
    return Layout(inputs, outputs, 0 if depth == 1 else tuple(range(depth)))


def _is_floating(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and is_floating(leaf.dtype)


def _named(path: str, leaves: Mapping[str, Any]) -> _Named:
    *parents, name = segments(path) or [""]
    bias = None
    if name in ("kernel", "w", "weight"):
        prefix = path.removesuffix(name)
        bias = leaves.get(prefix + "bias", leaves.get(prefix + "b"))
    return _Named(parents, name, tuple(leaves[path].shape), tuple(getattr(bias, "shape", ())))


def _may_be_weight(leaf: _Named) -> bool:
    if len(leaf.shape) < 2 or _is_non_weight(leaf.name) or _STATE_COLLECTIONS & {*leaf.parents}:
        return False
    if leaf.name in ("average", "hidden"):
        return not leaf.layer.endswith("ema")  # Haiku's moving statistics.
    # Some norms call their scale `weight` or `kernel`. Their bias, if any, has the scale's shape.
    if leaf.bias:
        return leaf.bias != leaf.shape or not (leaf.name == "weight" or _is_norm(leaf.layer))
    return len(leaf.shape) > 3 or not _is_norm(leaf.layer)


def _stack_axes(named: Mapping[str, _Named]) -> dict[str, int]:
    """The stack axis of each leaf under a node that looks like the work of `scan` or `vmap`."""
    blocks = collections.defaultdict(list)
    for path, leaf in named.items():
        for depth in range(len(leaf.parents) + 1):
            blocks[tuple(leaf.parents[:depth])].append(path)
    axes: dict[str, int] = {}
    # Outer nodes come last and win: the more leaves share an axis, the less likely by chance.
    for _, paths in sorted(blocks.items(), key=lambda item: -len(item[0])):
        block = [named[path] for path in paths]
        if found := [axis for axis in (0, 1) if _is_stack(block, axis)]:
            axes |= dict.fromkeys(paths, found[0])
    return axes


def _is_stack(block: list[_Named], axis: int) -> bool:
    """Whether all leaves share an axis, and one of them would not have it otherwise."""
    sizes = {leaf.shape[axis : axis + 1] for leaf in block}
    if len(sizes) > 1 or sizes & {(), (1,)}:
        return False
    if any(len(leaf.shape) == 2 and _by_name(leaf).role == "embedding" for leaf in block):
        return False
    # Attention's biases are (heads, dim), and a convolution's may be (channels, 1).
    vectors = [leaf for leaf in block if not _may_be_weight(leaf) and leaf.layer not in _INTO_HEADS]
    if any(len(leaf.shape) == 2 and leaf.shape[1] > 1 for leaf in vectors):
        return True
    # In true attention, the query starts with the inputs and the last projection with the heads.
    layers = {leaf.layer for leaf in block if leaf.name in _FLAX_WEIGHTS and len(leaf.shape) == 3}
    return axis == 0 and len(layers) > 1 and bool(layers & _ATTENTION and layers - _INTO_HEADS)


def _by_name(leaf: _Named) -> LeafInfo:
    if leaf.name in ("embedding", "embeddings"):
        return LeafInfo("embedding", _stacked(len(leaf.shape) - 2))
    if leaf.name in _FLAX_WEIGHTS:
        return _flax(leaf)
    return _torch(leaf) if _is_torch_weight(leaf.name) else LeafInfo("unknown")


def _flax(leaf: _Named) -> LeafInfo:
    layer, shape, bias, rank = leaf.layer, leaf.shape, leaf.bias, len(leaf.shape)
    if rank == 2:
        return LeafInfo("weight", doubt=_transposed_bias(bias, *shape))
    if leaf.stack_axis == 1 and not bias:
        return LeafInfo("weight", Layout(0, -1, stack=1), "its block seems to be stacked on axis 1")
    if _is_general(layer):
        return in_doubt(f"{layer} can contract any of its axes", rank)
    if layer in _ATTENTION and (rank == 3 or bias != shape[-1:]):
        return _attention(leaf)
    if _is_dense(layer):
        if bias in ((), (*shape[:-2], shape[-1])):
            return LeafInfo("weight", _stacked(rank - 2))
        return in_doubt("its bias shows that it is not stacked on the leading axes", rank)
    if _is_convolution(layer) or (rank > 3 and _passes_for_convolution(leaf)):
        return _convolution(leaf)
    return in_doubt(_ANY_KIND, rank)


def _attention(leaf: _Named) -> LeafInfo:
    layout, biased = (Layout((0, 1), 2), 2) if leaf.layer == "out" else (Layout(0, (1, 2)), 1)
    unstacked = leaf.bias == leaf.shape[biased:] if leaf.bias else not leaf.stacked
    if len(leaf.shape) == 3 and unstacked:
        return LeafInfo("weight", layout)
    doubt = "it seems to be stacked attention"
    if len(leaf.shape) != 4:
        return in_doubt(doubt, len(leaf.shape))
    guess = Layout((1, 2), 3, stack=0) if leaf.layer == "out" else Layout(1, (2, 3), stack=0)
    return LeafInfo("weight", guess, doubt)


def _passes_for_convolution(leaf: _Named) -> bool:
    """Whether nothing speaks against a kernel of four or more axes being one convolution."""
    if leaf.bias:
        return len(_channel_bias(leaf)) == 1
    # Scanned attention is (layers, width, heads, dim), and windows that long are square.
    sides = {side for side in leaf.shape[:-2] if side > 1}
    oblong = len(sides) > 1 and max(sides) >= _NARROWEST_MODEL
    return not (leaf.stacked or oblong or _is_product(leaf.layer))


def _convolution(leaf: _Named) -> LeafInfo:
    shape, bias, rank = leaf.shape, _channel_bias(leaf), len(leaf.shape)
    depth = len(bias) - 1 if bias else int(leaf.stacked and rank > 3)
    if bias and (depth > rank - 2 or bias[:depth] != shape[:depth]):
        return in_doubt(_ANY_KIND, rank)
    # Of the two libraries, only Haiku always swaps the channels of a transposed convolution.
    inputs, outputs = (-1, -2) if leaf.name == "w" and _is_transposed(leaf.layer) else (-2, -1)
    doubt = _transposed_bias(bias[depth:], shape[inputs], shape[outputs])
    return LeafInfo("weight", _stacked(depth, inputs, outputs), doubt)


def _channel_bias(leaf: _Named) -> Shape:
    """The shape of a convolution's bias, without the ones that broadcast it over an image."""
    size, is_image = math.prod(leaf.bias), len(leaf.bias) >= len(leaf.shape) - 1
    return (size,) if is_image and size in leaf.bias and size in leaf.shape[-2:] else leaf.bias


def _transposed_bias(bias: Shape, inputs: int, outputs: int) -> str | None:
    return _TRANSPOSED_BIAS if bias == (inputs,) != (outputs,) and inputs > 1 else None


def _torch(leaf: _Named) -> LeafInfo:
    layer, shape, bias, rank = leaf.layer, leaf.shape, leaf.bias, len(leaf.shape)
    if rank == 2 and _is_embedding(layer) and not bias:
        return LeafInfo("embedding")
    if layer in _GPT2_LAYERS:
        return in_doubt("GPT-2's matrices are stored either way round", rank)
    if rank > 2 and _seems_stacked(leaf):
        return in_doubt("it could be a convolution or a stack", rank)
    doubt = _transposed_bias(bias, shape[1], shape[0])
    if rank > 2 and _is_transposed(layer):
        doubt = "a transposed convolution is stored either way round"
    return LeafInfo("weight", Layout(0, 1) if doubt else Layout(inputs=1, outputs=0), doubt)


def _seems_stacked(leaf: _Named) -> bool:
    """Whether an `(out, in, *window)` weight is more likely `(layers, out, in, ...)`."""
    if leaf.bias:
        return leaf.bias[:2] == leaf.shape[:2] and leaf.shape[1] > 1
    named_matrix = _is_product(leaf.layer) and not _is_convolution(leaf.layer)
    return leaf.stacked or leaf.name != "weight" or (named_matrix and len(leaf.shape) == 3)


def _equinox_class(node: Any) -> str | None:
    for cls in type(node).__mro__:
        if cls.__module__.startswith("equinox.") and cls.__name__ in _EQUINOX_ROLES:
            return cls.__name__
    return None


def _equinox(kind: str, layer: Any, leaf: Any) -> LeafInfo:
    role = _EQUINOX_ROLES[kind]
    # Axes beyond the layer's own come from `filter_vmap`, which puts them first.
    depth = len(leaf.shape) - 2 - getattr(layer, "num_spatial_dims", 0)
    if role == "weight":
        return LeafInfo(role, _stacked(depth, inputs=depth + 1, outputs=depth))
    return LeafInfo(role, _stacked(depth))
