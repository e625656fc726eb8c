"""The layouts that the names of Flax, Haiku, Keras, Equinox and PyTorch imply.

The shapes of the leaves around a weight check its name. Where they contradict it, the weight is in
doubt. Where neither settles the axes, the layout is marked as a guess.
"""

import collections
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jaxsparse.core.dtypes import is_floating
from jaxsparse.core.layout import Layout, Shape
from jaxsparse.core.messages import printable
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.masks import roles
from jaxsparse.masks.roles import NamedLeaf, Part, may_be_weight, words

Role = Literal["weight", "embedding", "other", "unknown"]


@dataclass(frozen=True)
class LeafInfo:
    """What a registry knows of one leaf.

    Attributes:
        role: A `"weight"` is pruned by default; an `"embedding"` or an `"unknown"` leaf on request;
            an `"other"` (a bias, a norm's scale, a statistic) never.
        layout: Its axes. With a `doubt` or a `guess`, they are only assumed.
        doubt: Why the axes are not known, if they are not. Patterns that need them raise an error.
        declared: Whether the layout was registered or traced, and not read from a name.
        excluded: Whether the registry excludes it.
        prune_fn: Its own pruning function, if it has one.
        guess: Why the axes are only likely. Patterns that need them raise an error too.
        stack_assumed: Whether even the stack axes are assumed, on which every pattern depends.
        part: What it is in the model, if not a hidden layer's weight: a `"router"`, for example.
    """

    role: Role
    layout: Layout = field(default_factory=Layout)
    doubt: str | None = None
    declared: bool = False
    excluded: bool = False
    prune_fn: Callable[..., Any] | None = None
    guess: str | None = None
    stack_assumed: bool = False
    part: Part | None = None

    @property
    def assumed(self) -> str | None:
        """Why the layout is only assumed, if it is."""
        return self.doubt or self.guess

    def with_layout(self, layout: Layout) -> "LeafInfo":
        """The same leaf, with axes that are known for sure."""
        return replace(
            self, layout=layout, declared=True, doubt=None, guess=None, stack_assumed=False
        )


_is_torch_weight = words(r"weight(_(ih|hh|hr)(_l\d+)?(_reverse)?)?|(in|q|k|v)_proj_weight")
_is_dense = words(r"(Scan|Vmap|Checkpoint|Remat)*Dense_\d+")
_is_general = words(r".*(DenseGeneral|Einsum)_\d+")
_is_convolution = words(r".*conv.*")
_is_transposed = words(r".*(conv.*transpose|transposed?_?conv|deconv|convtr).*")
_is_upsampling = words(r"resize|up(sampl|scal|conv).*")
_is_product = words(r".*(dense|linear|einsum|expert).*")
_FLAX_WEIGHTS = ("kernel", "w", "w_i", "w_h")
_INTO_HEADS = {"query", "key", "value"}
_ATTENTION = {*_INTO_HEADS, "out"}
_QUERIES = ("query", "q_proj")
_KEYS = ("key", "k_proj")
_OUT_OF_HEADS = ("out", "attention_output", "o_proj", "out_proj")
_PROJECTIONS = {*_QUERIES, *_KEYS, "value", "v_proj", *_OUT_OF_HEADS}
_GATED_PAIRS = (("gate_up_proj", "down_proj"), ("input_linear", "output_linear"))
GPT2_LAYERS = {"c_attn", "q_attn", "c_fc", "c_proj"}
_NARROWEST_MODEL = 16
_ANY_KIND = "it could be a convolution, a stack or attention"
_ON_AXIS_1 = "its block seems to be stacked on axis 1"
_TRANSPOSED_BIAS = "its bias fits the axis that its name calls the inputs"
_AMONG_TRANSPOSED = "other matrices in this tree are stored transposed"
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
    return len(getattr(leaf, "shape", ())) >= 2 and is_floating(getattr(leaf, "dtype", bool))


def embedding_layout(info: LeafInfo) -> Layout:
    """An embedding's axes for N:M. A tied head contracts its width, and a lookup nothing."""
    return info.layout if info.declared else Layout(-1, -2, info.layout.stack)


def by_convention(tree: PyTree) -> dict[str, LeafInfo]:
    """What conventions say of each leaf of a tree."""
    leaves = flatten(tree)
    infos = by_names(leaves)
    # Equinox calls every parameter `weight`, but its trees keep the class of each layer.
    for prefix, layer in flatten(tree, lambda node: _equinox_class(node) is not None).items():
        kind = _equinox_class(layer)
        if kind:
            for name, leaf in flatten(layer).items():
                if _is_torch_weight(name) and can_be_pruned(leaf):
                    path = f"{prefix}/{name}" if prefix else name
                    infos[path] = replace(_equinox(kind, layer, leaf), part=infos[path].part)
    return infos


def by_names(leaves: Mapping[str, Any]) -> dict[str, LeafInfo]:
    """What the paths and shapes of some leaves say of each."""
    arrays = roles.named_leaves(leaves)
    named = {path: leaf for path, leaf in arrays.items() if is_floating(leaves[path].dtype)}
    stack_axes = _stack_axes(named)
    parts = roles.parts(arrays, leaves)
    infos = dict.fromkeys(leaves, LeafInfo("other"))
    for path, leaf in named.items():
        if leaf.name == "b" and leaf.sibling("a") and len(leaf.shape) > 1:
            infos[path] = _unknown(leaf)  # The second factor of a LoRA, and no bias.
        elif may_be_weight(leaf):
            infos[path] = _by_part(leaf._replace(stack_axis=stack_axes.get(path)), parts.get(path))
    infos |= _beside_transposed(named, infos)
    infos |= _unknown_beside_transposed(named, infos)
    return infos | {path: replace(infos[path], part=part) for path, part in parts.items()}


def in_doubt(reason: str, rank: int) -> LeafInfo:
    """A weight whose axes are not known. Its leading axis is taken for a stack."""
    return LeafInfo("weight", _stacked(min(rank - 2, 1)), reason, stack_assumed=rank > 2)


def _stacked(depth: int, inputs: int = -2, outputs: int = -1) -> Layout:
    return Layout(inputs, outputs, 0 if depth == 1 else tuple(range(depth)))


def _stack_axes(named: Mapping[str, NamedLeaf]) -> dict[str, int]:
    """The stack axis of each leaf under a node that looks like the work of `scan` or `vmap`."""
    blocks = collections.defaultdict(list)
    for path, leaf in named.items():
        for depth in range(len(leaf.parents) + 1):
            blocks[tuple(leaf.parents[:depth])].append(path)
    axes: dict[str, int] = {}
    # Outer nodes come last and win: the more leaves share an axis, the less likely by chance.
    for _, paths in sorted(blocks.items(), key=lambda item: -len(item[0])):
        block = [named[path] for path in paths]
        found = [axis for axis in (0, 1) if _is_stack(block, axis)]
        if found:
            axes |= dict.fromkeys(paths, found[0])
    return axes


def _is_stack(block: list[NamedLeaf], axis: int) -> bool:
    """Whether all leaves share an axis, and one of them would not have it otherwise."""
    sizes = {leaf.shape[axis : axis + 1] for leaf in block}
    if len(sizes) > 1 or sizes & {(), (1,)}:
        return False
    if any(len(leaf.shape) == 2 and _by_name(leaf).role == "embedding" for leaf in block):
        return False
    # Attention's biases are (heads, dim), and a convolution's may be (channels, 1).
    vectors = [leaf for leaf in block if not may_be_weight(leaf) and leaf.layer not in _INTO_HEADS]
    if any(len(leaf.shape) == 2 and leaf.shape[1] > 1 for leaf in vectors):
        return True
    # In true attention, the query starts with the inputs and the last projection with the heads.
    layers = {leaf.layer for leaf in block if leaf.name in _FLAX_WEIGHTS and len(leaf.shape) == 3}
    return axis == 0 and len(layers) > 1 and bool(layers & _ATTENTION and layers - _INTO_HEADS)


def _beside_transposed(
    named: Mapping[str, NamedLeaf], infos: Mapping[str, LeafInfo]
) -> dict[str, LeafInfo]:
    """If biases show some matrices to be transposed, so may be those whose bias shows nothing."""
    matrices = {p: x for p, x in named.items() if len(x.shape) == 2 and infos[p].role == "weight"}
    transposed = {leaf.name for leaf in matrices.values() if _has_transposed_bias(leaf)}
    return {
        path: replace(infos[path], guess=_AMONG_TRANSPOSED)
        for path, leaf in matrices.items()
        if leaf.name in transposed and (not leaf.bias or leaf.shape[0] == leaf.shape[1])
    }


def _unknown_beside_transposed(
    named: Mapping[str, NamedLeaf], infos: Mapping[str, LeafInfo]
) -> dict[str, LeafInfo]:
    """A matrix with an unknown name is `(in, out)`, unless others in its tree are not."""
    matrices = {path: infos[path] for path, leaf in named.items() if len(leaf.shape) == 2}
    if not any(_is_stored_transposed(named[path], info) for path, info in matrices.items()):
        return {}
    guesses = {}
    for path, info in matrices.items():
        if info.role == "unknown" and not info.guess and info.layout == Layout():
            guesses[path] = replace(info, guess=_AMONG_TRANSPOSED)
    return guesses


def _is_stored_transposed(matrix: NamedLeaf, info: LeafInfo) -> bool:
    if info.role != "weight":
        return False
    return info.layout.resolve(2).inputs == (1,) or _has_transposed_bias(matrix)


def _by_part(leaf: NamedLeaf, part: Part | None) -> LeafInfo:
    if part in ("weight-norm gain", "quantization scale"):
        return LeafInfo("other")
    if part == "weight-norm direction":
        parents = leaf.parents if leaf.name == "weight_v" else leaf.parents[:-2]
        info = _torch(leaf._replace(parents=parents, name="weight", stack_axis=None))
        return replace(info, role="unknown", doubt=None, guess=info.assumed)
    info = _by_name(leaf)
    layout = _gated_layout(leaf) if len(leaf.shape) == 3 else None
    if layout:
        return LeafInfo(info.role, layout)
    if part != "fused experts" or _is_convolution(leaf.layer) or info.role == "embedding":
        return info
    if len(leaf.shape) == 2 and info.role == "unknown":
        return replace(info, guess="it may hold several experts", stack_assumed=True)
    if len(leaf.shape) == 3 and (info.assumed or leaf.name == "weight"):
        layout = _stacked(1, 2, 1) if leaf.name == "weight" else _stacked(1)
        return LeafInfo(info.role, layout, info.doubt, guess="experts are stored either way round")
    return info


def _gated_layout(leaf: NamedLeaf) -> Layout | None:
    """The axes of stacked gated MLPs, whose first matrix has twice the second's hidden units."""
    name, find = (leaf.layer, leaf.in_layer) if leaf.name == "weight" else (leaf.name, leaf.sibling)
    up, down = map(find, next((pair for pair in _GATED_PAIRS if name in pair), ("", "")))
    if len(up) == len(down) == 3:
        for inputs, outputs in ((1, 2), (2, 1)):
            if (up[0], up[inputs], up[outputs]) == (down[0], down[outputs], 2 * down[inputs]):
                return Layout(inputs, outputs, stack=0)
    return None


def _by_name(leaf: NamedLeaf) -> LeafInfo:
    if leaf.name in ("embedding", "embeddings"):
        return LeafInfo("embedding", _stacked(len(leaf.shape) - 2))
    if leaf.name in _FLAX_WEIGHTS:
        return _flax(leaf)
    return _torch(leaf) if _is_torch_weight(leaf.name) else _unknown(leaf)


def _unknown(leaf: NamedLeaf) -> LeafInfo:
    if len(leaf.shape) == 2:
        return LeafInfo("unknown")
    several = math.prod(leaf.shape[:-2]) > 1
    return LeafInfo("unknown", guess="its name is unusual", stack_assumed=several)


def _flax(leaf: NamedLeaf) -> LeafInfo:
    layer = leaf.layer
    shape = leaf.shape
    bias = leaf.bias
    rank = len(leaf.shape)
    if rank == 2:
        return LeafInfo("weight", doubt=_TRANSPOSED_BIAS if _has_transposed_bias(leaf) else None)
    if leaf.stack_axis == 1 and not bias:
        return replace(in_doubt(_ON_AXIS_1, rank), layout=Layout(0, -1, stack=1))
    if _is_general(layer):
        return in_doubt(f"{printable(layer)} can contract any of its axes", rank)
    layout = _projection_layout(leaf) if rank == 3 and layer in _PROJECTIONS else None
    if layout:
        return LeafInfo("weight", layout)
    if layer in _ATTENTION and (rank == 3 or bias != shape[-1:]):
        return _attention(leaf)
    if _is_dense(layer):
        if bias in ((), (*shape[:-2], shape[-1])):
            return LeafInfo("weight", _stacked(rank - 2))
        info = in_doubt("its bias shows that it is not stacked on the leading axes", rank)
        on_axis_1 = rank == 3 and bias == (shape[2], shape[1])
        return replace(info, layout=Layout(0, -1, stack=1)) if on_axis_1 else info
    if _is_convolution(layer) or (rank > 3 and _passes_for_convolution(leaf)):
        return _convolution(leaf)
    return in_doubt(_ANY_KIND, rank)


def _projection_layout(leaf: NamedLeaf) -> Layout | None:
    """The axes of one of attention's kernels, if the last one, `(heads, dim, out)`, shows them."""
    query, key, out = (leaf.in_layer(*names) for names in (_QUERIES, _KEYS, _OUT_OF_HEADS))
    if leaf.stacked or not len(query) == len(key) == len(out) == 3:
        return None
    heads = [axis for axis in (0, 1) if out[:2] == (query[axis], query[2])]
    # With the heads first, only fewer keys than queries tell attention from a stack of matrices.
    if heads != [1] and (heads != [0] or key[0] == query[0]):
        return None
    return Layout((0, 1), 2) if leaf.layer in _OUT_OF_HEADS else Layout(1 - heads[0], (heads[0], 2))


def _attention(leaf: NamedLeaf) -> LeafInfo:
    layout, biased = (Layout((0, 1), 2), 2) if leaf.layer == "out" else (Layout(0, (1, 2)), 1)
    unstacked = leaf.bias == leaf.shape[biased:] if leaf.bias else not leaf.stacked
    if len(leaf.shape) == 3 and unstacked:
        inputs, heads = (*leaf.in_layer("query"), *leaf.shape)[:2]
        if inputs < heads and not leaf.bias and leaf.layer != "out":
            guess = "it would have more heads than inputs, so the heads seem to come first"
            return LeafInfo("weight", Layout(1, (0, 2)), guess=guess, stack_assumed=True)
        return LeafInfo("weight", layout)
    doubt = "it seems to be stacked attention"
    if len(leaf.shape) != 4:
        return in_doubt(doubt, len(leaf.shape))
    layout = Layout((1, 2), 3, stack=0) if leaf.layer == "out" else Layout(1, (2, 3), stack=0)
    return replace(in_doubt(doubt, 4), layout=layout)


def _passes_for_convolution(leaf: NamedLeaf) -> bool:
    """Whether nothing speaks against a kernel of four or more axes being one convolution."""
    if leaf.bias:
        return len(_channel_bias(leaf)) == 1
    # Scanned attention is (layers, width, heads, dim), and windows that long are square.
    sides = {side for side in leaf.shape[:-2] if side > 1}
    oblong = len(sides) > 1 and max(sides) >= _NARROWEST_MODEL
    return not (leaf.stacked or oblong or _is_product(leaf.layer))


def _convolution(leaf: NamedLeaf) -> LeafInfo:
    shape = leaf.shape
    bias = _channel_bias(leaf)
    rank = len(leaf.shape)
    depth = len(bias) - 1 if bias else int(leaf.stacked and rank > 3)
    if bias and (depth > rank - 2 or bias[:depth] != shape[:depth]):
        return in_doubt(_ANY_KIND, rank)
    # Of the two libraries, only Haiku always swaps the channels of a transposed convolution.
    inputs, outputs = (-1, -2) if leaf.name == "w" and _is_transposed(leaf.layer) else (-2, -1)
    transposed = _fits_only_inputs(bias[depth:], shape[inputs], shape[outputs])
    doubt = _TRANSPOSED_BIAS if transposed else None
    return LeafInfo("weight", _stacked(depth, inputs, outputs), doubt)


def _channel_bias(leaf: NamedLeaf) -> Shape:
    """The shape of a convolution's bias, without the ones that broadcast it over an image."""
    size = math.prod(leaf.bias)
    is_image = len(leaf.bias) >= len(leaf.shape) - 1
    return (size,) if is_image and size in leaf.bias and size in leaf.shape[-2:] else leaf.bias


def _has_transposed_bias(leaf: NamedLeaf) -> bool:
    """Whether a weight's bias fits only the axis that its name calls the inputs."""
    if leaf.name in _FLAX_WEIGHTS:
        inputs, outputs = leaf.shape[:2]
    elif leaf.layer in GPT2_LAYERS:  # Their names call neither axis the inputs.
        return False
    else:
        outputs, inputs = leaf.shape[:2]
    return _fits_only_inputs(leaf.bias, inputs, outputs)


def _fits_only_inputs(bias: Shape, inputs: int, outputs: int) -> bool:
    return bias == (inputs,) and inputs != outputs and inputs > 1


def _torch(leaf: NamedLeaf) -> LeafInfo:
    layer = leaf.layer
    shape = leaf.shape
    bias = leaf.bias
    rank = len(leaf.shape)
    if rank == 2 and roles.is_embedding_layer(layer) and not bias:
        return LeafInfo("embedding")
    if layer in GPT2_LAYERS:
        return in_doubt("GPT-2's matrices are stored either way round", rank)
    if rank > 2 and _seems_stacked(leaf):
        return in_doubt("it could be a convolution or a stack", rank)
    doubt = _TRANSPOSED_BIAS if _has_transposed_bias(leaf) else None
    if rank > 2 and _is_transposed(layer):
        doubt = "a transposed convolution is stored either way round"
    info = LeafInfo("weight", Layout(0, 1) if doubt else Layout(inputs=1, outputs=0), doubt)
    if rank > 2 and _is_upsampling(layer) and (not bias or shape[0] == shape[1]):
        return replace(info, guess="it could be a transposed convolution")
    if rank == 3 and shape[2] >= _NARROWEST_MODEL and not (bias or _is_convolution(layer)):
        return replace(info, guess="it could be a convolution or a stack", stack_assumed=True)
    return info


def _seems_stacked(leaf: NamedLeaf) -> bool:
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
