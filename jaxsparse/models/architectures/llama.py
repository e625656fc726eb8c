"""Llama (Touvron et al., 2023) and its variants, named as in Hugging Face checkpoints.

Mistral adds a sliding window, Qwen2 biases on queries, keys and values, and Qwen3 norms on queries
and keys.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.layout import Shape
from jaxsparse.models.architectures import base
from jaxsparse.models.architectures.layers import Cache, Embed, Past, attend, pasts
from jaxsparse.models.architectures.settings import (
    LARGEST_HEAD,
    MOST_BLOCKS,
    MOST_HEADS,
    MOST_POSITIONS,
    BlockSizes,
    Settings,
)

_LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "bos_token_id": None,
    "eos_token_id": None,
}
_DEFAULTS = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
_QUERY_KEY_VALUE = ("q_proj", "k_proj", "v_proj")


@dataclasses.dataclass(frozen=True)
class Config(base.Config):
    """The sizes of a Llama, and what its variants add.

    Attributes:
        frequencies: Radians per position, for each rotated pair of a head's features.
        biased: The names of the layers that have a bias.
        query_key_norm: Whether each head's queries and keys go through a norm.
        windows: The sliding window of each block, if any has one.
    """

    frequencies: tuple[float, ...]
    biased: tuple[str, ...] = ()
    query_key_norm: bool = False
    windows: tuple[int | None, ...] = ()

    def with_blocks(self, indices: Sequence[int]) -> Self:
        windows = tuple(self.windows[index] for index in indices) if self.windows else ()
        return dataclasses.replace(super().with_blocks(indices), windows=windows)


def _read_config(settings: Settings) -> Config:
    kind = settings.get("model_type")
    settings.choice("hidden_act", ("silu", "swish"))
    width = settings.size("hidden_size")
    depth = settings.size("num_hidden_layers", most=MOST_BLOCKS)
    heads = settings.size("num_attention_heads", most=MOST_HEADS)
    key_heads = settings.divisor("num_key_value_heads", heads, "heads", if_null=heads)
    head_size = settings.size("head_dim", width // heads, most=LARGEST_HEAD)
    if head_size % 2:
        raise InputError(f"head_dim is {head_size}, but rotary positions need an even number.")
    return Config(
        vocab=settings.size("vocab_size"),
        positions=settings.size("max_position_embeddings", most=MOST_POSITIONS),
        width=width,
        depth=depth,
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        mlp_width=settings.size("intermediate_size"),
        frequencies=tuple(_rotary_frequencies(settings, head_size).tolist()),
        epsilon=settings.number("rms_norm_eps"),
        tied=settings.flag("tie_word_embeddings"),
        biased=_biased(kind, settings),
        query_key_norm=kind == "qwen3",
        windows=_windows(kind, settings, depth),
        blocks=settings.blocks(depth),
    )


def _biased(kind: str, settings: Settings) -> tuple[str, ...]:
    if kind == "qwen2":
        return _QUERY_KEY_VALUE
    names = []
    if kind != "mistral" and settings.flag("attention_bias"):
        names += [*_QUERY_KEY_VALUE, "o_proj"]
    if kind == "llama" and settings.flag("mlp_bias"):
        names += ["gate_proj", "up_proj", "down_proj"]
    return tuple(names)


def _windows(kind: str, settings: Settings, depth: int) -> tuple[int | None, ...]:
    types = settings.get("layer_types")
    if types is not None:
        if not isinstance(types, list) or len(types) != depth:
            raise InputError(f"layer_types is {types!r}, but it must list all {depth} layers.")
        for each in types:
            if each not in _LAYER_TYPES:
                raise InputError(f"layer_types has {each!r}, which is not supported.")
    in_use = kind == "mistral" or (kind != "llama" and settings.flag("use_sliding_window"))
    if not in_use or settings.get("sliding_window") is None:
        return ()
    window = settings.size("sliding_window", most=MOST_POSITIONS)
    if kind == "mistral":
        # transformers reads such a config as another model, Ministral.
        settings.choice("layer_types", (None,))
        return (window,) * depth
    if types is None:
        first = settings.size("max_window_layers") if settings.get("max_window_layers") else 0
        return tuple(window if index >= first else None for index in range(depth))
    return tuple(window if each == "sliding_attention" else None for each in types)


def _rotary_frequencies(settings: Settings, head_size: int) -> np.ndarray:
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(each, dict) for each in given.values()):
        raise InputError(f"the rope parameters are {given!r}, but they must be one flat object.")
    original = "original_max_position_embeddings"
    if settings.get(original):
        given = given | {original: settings.get(original)}
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": settings.get("rope_theta"),
        "partial_rotary_factor": settings.get("partial_rotary_factor"),
        original: settings.get("max_position_embeddings"),
    }
    rope = Settings(given, defaults)
    rope.choice("partial_rotary_factor", (None, 1))
    plain = rope.number("rope_theta") ** -(np.arange(0, head_size, 2) / head_size)
    match rope.choice("rope_type", ("default", "dynamic", "linear", "llama3")):
        case "linear":
            return plain / rope.number("factor")
        case "llama3":
            turns = rope.size(original, most=MOST_POSITIONS) * plain / (2 * np.pi)
            bounds = [rope.number("low_freq_factor"), rope.number("high_freq_factor")]
            if bounds[0] > bounds[1]:
                raise InputError(f"low_freq_factor is {bounds[0]}, above high_freq_factor.")
            return plain * np.interp(turns, bounds, [1 / rope.number("factor"), 1])
    return plain  # "dynamic" differs only past max_position_embeddings, which is refused.


def _write_config(c: Config, settings: dict[str, Any]) -> dict[str, Any] | None:
    if len(set(c.blocks)) > 1:
        return None
    block = c.block(0)
    settings = settings | {
        "num_attention_heads": block.heads,
        "num_key_value_heads": block.key_heads,
        "head_dim": c.head_size,
        "intermediate_size": block.mlp_width,
    }
    if settings["model_type"] != "llama" or c.width % block.heads == 0:
        return settings
    # transformers refuses a Llama whose heads do not divide its width. Without a window, its
    # Mistral is the same model, and may have such heads, but no biases.
    return None if c.biased else _as_mistral(settings, c.positions)


def _block_settings(c: Config, settings: dict[str, Any]) -> dict[str, Any]:
    windows = c.windows or (None,) * c.depth
    is_qwen = settings["model_type"].startswith("qwen")
    lists: dict[str, Any] = {}
    if settings.get("layer_types") is not None:
        lists["layer_types"] = [_LAYER_TYPES[window is not None] for window in windows]
    if is_qwen:  # Without layer_types, the blocks from this one on have a window.
        lists["max_window_layers"] = windows.count(None)
    return lists


def _can_lose_heads(c: Config) -> bool:
    """In llama.cpp's Qwen2, and in transformers' Llama with biases, the width fixes the heads."""
    return c.query_key_norm or not c.biased


def _as_mistral(settings: dict[str, Any], positions: int) -> dict[str, Any]:
    mistral = settings | {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "max_position_embeddings": positions,
        "sliding_window": None,
    }
    mistral.pop("layer_types", None)  # With them, transformers would read it as Ministral.
    # transformers takes a large tokenizer beside an older Mistral config for a faulty one.
    major = str(settings.get("transformers_version")).partition(".")[0]
    if not major.isdecimal() or int(major) < 5:
        mistral["transformers_version"] = "5.0.0"
    return mistral


def _block_sizes(shapes: Mapping[str, Shape], head_size: int) -> BlockSizes:
    return BlockSizes(
        heads=shapes["self_attn/q_proj/kernel"][1] // head_size,
        key_heads=shapes["self_attn/k_proj/kernel"][1] // head_size,
        mlp_width=shapes["mlp/up_proj/kernel"][1],
    )


def rotate(x: jax.Array, rotation: tuple[Any, Any]) -> jax.Array:
    """Rotary position embedding of `(batch, length, heads, head_size)`."""
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _rotation(c: Config, length: int, cache: Cache | None, position: Any) -> tuple[Any, Any]:
    """The cosines and sines for `length` tokens. They are tabled on the host, in float64."""
    places = np.arange(length if cache is None else cache[0][0].shape[2])
    angles = places[None, :, None, None] * np.array(c.frequencies)[None, None, None]
    cos = np.cos(angles).astype(np.float32)
    sin = np.sin(angles).astype(np.float32)
    if cache is None:
        return cos, sin
    return (
        jax.lax.dynamic_slice_in_dim(cos, position, length, axis=1),
        jax.lax.dynamic_slice_in_dim(sin, position, length, axis=1),
    )


def _linear(c: Config, x: jax.Array, features: int, name: str) -> jax.Array:
    return nn.Dense(features, use_bias=name in c.biased, name=name)(x)


class Attention(nn.Module):
    """Grouped-query attention with rotary positions."""

    config: Config
    window: int | None

    @nn.compact
    def __call__(self, x: jax.Array, rotation: Any, past: Past | None) -> tuple[jax.Array, Any]:
        c = self.config

        def project(name: str, heads: int) -> jax.Array:
            flat = _linear(c, x, heads * c.head_size, name)
            return flat.reshape(*x.shape[:-1], heads, c.head_size)

        q = project("q_proj", c.heads)
        k = project("k_proj", c.key_heads)
        v = project("v_proj", c.key_heads)
        if c.query_key_norm:
            q = nn.RMSNorm(c.epsilon, name="q_norm")(q)
            k = nn.RMSNorm(c.epsilon, name="k_norm")(k)
        mixed, cached = attend(rotate(q, rotation), rotate(k, rotation), v, past, self.window)
        return _linear(c, mixed, c.width, "o_proj"), cached


class MLP(nn.Module):
    """A SwiGLU."""

    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        gate = nn.silu(_linear(c, x, c.mlp_width, "gate_proj"))
        up = _linear(c, x, c.mlp_width, "up_proj")
        return _linear(c, gate * up, c.width, "down_proj")


class TransformerBlock(nn.Module):
    """Attention and an MLP, each added to the residual stream."""

    config: Config
    window: int | None

    @nn.compact
    def __call__(self, x: jax.Array, rotation: Any, past: Past | None) -> tuple[jax.Array, Any]:
        c = self.config
        normed = nn.RMSNorm(c.epsilon, name="input_layernorm")(x)
        mixed, cached = Attention(c, self.window, name="self_attn")(normed, rotation, past)
        x += mixed
        normed = nn.RMSNorm(c.epsilon, name="post_attention_layernorm")(x)
        return x + MLP(c, name="mlp")(normed), cached


class Llama(base.Transformer):
    """Pre-norm blocks with rotary positions."""

    config: Config

    @nn.compact
    def __call__(
        self, ids: jax.Array, head: bool = True, cache: Cache | None = None, position: Any = 0
    ) -> Any:
        c = self.config
        words = Embed(c.vocab, c.width, name="embed_tokens")
        x = words(ids)
        rotation = _rotation(c, ids.shape[-1], cache, position)
        new_cache = []
        for index, past in enumerate(pasts(cache, position, c.depth)):
            window = c.windows[index] if c.windows else None
            block = TransformerBlock(c.block(index), window, name=f"layers.{index}")
            x, cached = block(x, rotation, past)
            new_cache.append(cached)
        if cache is not None:
            x = x[:, -1]
        x = nn.RMSNorm(c.epsilon, name="norm")(x)
        if head:
            x = words.attend(x) if c.tied else _linear(c, x, c.vocab, base.HEAD)
        return x if cache is None else (x, tuple(new_cache))


ARCHITECTURE = base.Architecture(
    module=Llama,
    defaults=_DEFAULTS,
    read_config=_read_config,
    depth_key="num_hidden_layers",
    write_config=_write_config,
    block_settings=_block_settings,
    can_lose_heads=_can_lose_heads,
    block_sizes=_block_sizes,
    embedding="embed_tokens",
    block="layers.{}",
    values="self_attn/v_proj",
    attention_output="self_attn/o_proj",
    mlp_output="mlp/down_proj",
    prefix="model.",
    buffers=("rotary_emb.inv_freq",),
)
