"""What the names of Flax, Haiku, Equinox and PyTorch say about a leaf."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax.numpy as jnp

from jaxsparse.patterns.layout import Layout
from jaxsparse.tree.leaves import PyTree, flatten
from jaxsparse.tree.selectors import segments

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


def _words(expression: str) -> Callable[[str], Any]:
    return re.compile(expression, re.IGNORECASE).fullmatch


_is_non_weight = _words(
    r"b|(.*_)?bias(_.*)?|scale|offset|gamma|beta|(running_|moving_)?(mean|var|variance)"
    r"|average|hidden|cached_(key|value)"
)
_is_norm = _words(r".*norm[a-z]?_?\d*d?|.*norms|norm_.*|(.*_)?(ln|bn|gn)(_?\d+|_.*|f)?")
_is_embedding = _words(
    r"(?!.*(unembed|proj)).*(embed.*|(^|_)embs?)|wte|wpe|shared|relative_attention_bias"
)
_is_torch_weight = _words(r"weight(_(ih|hh|hr)(_l\d+)?(_reverse)?)?|(in|q|k|v)_proj_weight")
_is_dense = _words(r"(Scan|Vmap|Checkpoint|Remat)*Dense_\d+")
_is_general = _words(r".*(DenseGeneral|Einsum)_\d+")
_is_convolution = _words(r".*conv.*")
_is_transposed = _words(r".*(conv.*transpose|deconv).*")
_STATE_COLLECTIONS = {"batch_stats", "cache", "intermediates"}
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
    is_array = hasattr(leaf, "dtype") and hasattr(leaf, "shape")
    return is_array and len(leaf.shape) >= 2 and jnp.issubdtype(leaf.dtype, jnp.floating)


def by_convention(tree: PyTree) -> dict[str, LeafInfo]:
    """What conventions say of each leaf of a tree."""
    leaves = flatten(tree)
    infos = {path: by_name(path, leaf, leaves) for path, leaf in leaves.items()}
    # Equinox calls every parameter `weight`, but its trees keep the class of each layer.
    for prefix, layer in flatten(tree, lambda node: _equinox_class(node) is not None).items():
        if kind := _equinox_class(layer):
            for name, leaf in flatten(layer).items():
                if _is_torch_weight(name) and can_be_pruned(leaf):
                    infos[f"{prefix}/{name}" if prefix else name] = _equinox(kind, layer, leaf)
    return infos


def by_name(path: str, leaf: Any, leaves: Mapping[str, Any]) -> LeafInfo:
    """What a leaf's path says of it. The shape of its bias, if among `leaves`, is a check."""
    *parents, name = segments(path) or [""]
    layer = next((parent for parent in reversed(parents) if not parent.isdigit()), "")
    if not can_be_pruned(leaf) or _is_non_weight(name) or _STATE_COLLECTIONS & set(parents):
        return LeafInfo("other")
    if name in ("embedding", "embeddings"):
        return LeafInfo("embedding", _stacked(len(leaf.shape) - 2))
    if name in ("kernel", "w", "w_i", "w_h"):
        bias = leaves.get(path.removesuffix(name) + "bias") if name == "kernel" else None
        return _flax(layer, name, tuple(leaf.shape), tuple(getattr(bias, "shape", ())))
    if _is_torch_weight(name):
        return _torch(layer, len(leaf.shape))
    return LeafInfo("unknown")


def in_doubt(reason: str, rank: int) -> LeafInfo:
    """A weight whose axes are not known. Its leading axis is taken for a stack."""
    return LeafInfo("weight", _stacked(min(rank - 2, 1)), reason)


def _stacked(depth: int, inputs: int = -2, outputs: int = -1) -> Layout:
    return Layout(inputs, outputs, 0 if depth == 1 else tuple(range(depth)))


def _flax(layer: str, name: str, shape: tuple[int, ...], bias: tuple[int, ...]) -> LeafInfo:
    rank = len(shape)
    if rank == 2:
        return LeafInfo("weight")
    if _is_general(layer):
        return in_doubt(f"{layer} can contract any of its axes", rank)
    if layer in ("query", "key", "value", "out"):
        layout, biased = (Layout((0, 1), 2), 2) if layer == "out" else (Layout(0, (1, 2)), 1)
        if rank == 3 and bias in ((), shape[biased:]):
            return LeafInfo("weight", layout)
        if rank == 3 or layer != "out" or len(bias) != 1:
            return in_doubt("it is named like attention, but seems to be stacked", rank)
    if _is_dense(layer):
        if bias in ((), (*shape[:-2], shape[-1])):
            return LeafInfo("weight", _stacked(rank - 2))
        return in_doubt("its bias shows that it is not stacked on the leading axes", rank)
    if name == "w" and _is_transposed(layer):
        return LeafInfo("weight", Layout(inputs=-1, outputs=-2))
    depth = max(len(bias) - 1, 0)
    if _is_convolution(layer) and bias[:depth] == shape[:depth] and depth <= rank - 2:
        return LeafInfo("weight", _stacked(depth))
    if rank > 3 and depth == 0:
        return LeafInfo("weight")
    return in_doubt("it could be a convolution, a stack or attention", rank)


def _torch(layer: str, rank: int) -> LeafInfo:
    if _is_norm(layer) and not _is_convolution(layer):
        return LeafInfo("other")
    if rank == 2 and _is_embedding(layer):
        return LeafInfo("embedding")
    if layer in ("c_attn", "c_fc", "c_proj"):
        return in_doubt("GPT-2's matrices are stored either way round", rank)
    if _is_transposed(layer):
        reason = "a transposed convolution is stored either way round"
        return LeafInfo("weight", Layout(inputs=0, outputs=1), reason)
    return LeafInfo("weight", Layout(inputs=1, outputs=0))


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
