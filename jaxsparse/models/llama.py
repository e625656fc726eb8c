"""Llama (Touvron et al., 2023) and its variants, named as in Hugging Face checkpoints.

Mistral adds a sliding window, Qwen2 biases on queries, keys and values, and Qwen3 norms on queries
and keys.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.models.layers import Cache, Embed, Past, attend, pasts
from jaxsparse.models.settings import BlockSizes, Settings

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
DEFAULTS = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes of a Llama, and what its variants add."""

    vocab: int
    positions: int
    width: int
    depth: int
    heads: int
    key_heads: int
    head_size: int
    mlp_width: int
    frequencies: tuple[float, ...]
    """Radians per position, for each rotated pair of a head's features."""
    epsilon: float = 1e-5
    tied: bool = True
    biased: tuple[str, ...] = ()
    """The names of the layers that have a bias."""
    query_key_norm: bool = False
    windows: tuple[int | None, ...] = ()
    """The sliding window of each block, if any has one."""
    blocks: tuple[BlockSizes, ...] = ()
    """The sizes of each block of a shrunk model, in place of those above."""

    def block(self, index: int) -> Self:
        """The config of one block."""
        sizes: dict[str, Any] = self.blocks[index]._asdict() if self.blocks else {}
        return dataclasses.replace(self, **sizes, blocks=())

    @classmethod
    def from_json(cls, given: Mapping[str, Any]) -> Self:
        """Reads the contents of a `config.json`, and refuses variants that it would misread."""
        kind = given["model_type"]
        settings = Settings(given, DEFAULTS[kind])
        settings.choice("hidden_act", ("silu", "swish"))
        width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_size = settings.size("head_dim", width // heads)
        key_heads = settings.size("num_key_value_heads", heads)
        if heads % key_heads:
            raise ValueError(
                f"num_key_value_heads is {key_heads}, which does not divide the {heads} heads."
            )
        return cls(
            vocab=settings.size("vocab_size"),
            positions=settings.size("max_position_embeddings"),
            width=width,
            depth=settings.size("num_hidden_layers"),
            heads=heads,
            key_heads=key_heads,
            head_size=head_size,
            mlp_width=settings.size("intermediate_size"),
            frequencies=tuple(_rotary_frequencies(settings, head_size).tolist()),
            epsilon=settings.number("rms_norm_eps"),
            tied=settings.flag("tie_word_embeddings"),
            biased=_biased(kind, settings),
            query_key_norm=kind == "qwen3",
            windows=_windows(kind, settings),
            blocks=settings.blocks(settings.size("num_hidden_layers")),
        )


def _biased(kind: str, settings: Settings) -> tuple[str, ...]:
    if kind == "qwen2":
        return ("q_proj", "k_proj", "v_proj")
    attention = kind != "mistral" and settings.flag("attention_bias")
    mlp = kind == "llama" and settings.flag("mlp_bias")
    return ("q_proj", "k_proj", "v_proj", "o_proj") * attention + (
        ("gate_proj", "up_proj", "down_proj") * mlp
    )


def _windows(kind: str, settings: Settings) -> tuple[int | None, ...]:
    in_use = kind == "mistral" or (kind != "llama" and settings.flag("use_sliding_window"))
    if not in_use or settings.get("sliding_window") is None:
        return ()
    window, depth = settings.size("sliding_window"), settings.size("num_hidden_layers")
    if kind == "mistral":
        # transformers reads such a config as another model, Ministral.
        settings.choice("layer_types", (None,))
        return (window,) * depth
    if (types := settings.get("layer_types")) is None:
        first = settings.get("max_window_layers") and settings.size("max_window_layers")
        return tuple(window if index >= (first or 0) else None for index in range(depth))
    if not isinstance(types, list) or len(types) != depth:
        raise ValueError(f"layer_types is {types!r}, but it must list all {depth} layers.")
    return tuple(window if each == "sliding_attention" else None for each in types)


def _rotary_frequencies(settings: Settings, head_size: int) -> np.ndarray:
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(each, dict) for each in given.values()):
        raise ValueError(f"the rope parameters are {given!r}, but they must be one flat object.")
    original = "original_max_position_embeddings"
    rope = Settings(
        given | ({original: settings.get(original)} if settings.get(original) else {}),
        {
            "rope_type": given.get("type", "default"),
            "rope_theta": settings.get("rope_theta"),
            "partial_rotary_factor": settings.get("partial_rotary_factor"),
            original: settings.get("max_position_embeddings"),
        },
    )
    rope.choice("partial_rotary_factor", (None, 1))
    plain = rope.number("rope_theta") ** -(np.arange(0, head_size, 2) / head_size)
    match rope.choice("rope_type", ("default", "dynamic", "linear", "llama3")):
        case "linear":
            return plain / rope.number("factor")
        case "llama3":
            turns = rope.size(original) * plain / (2 * np.pi)
            bounds = [rope.number("low_freq_factor"), rope.number("high_freq_factor")]
            return plain * np.interp(turns, bounds, [1 / rope.number("factor"), 1])
    return plain  # "dynamic" differs only past max_position_embeddings, which is refused.


def rotate(x: jax.Array, rotation: tuple[Any, Any]) -> jax.Array:
    """Rotary position embedding of `(batch, length, heads, head_size)`."""
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _rotation(c: Config, length: int, cache: Cache | None, position: Any) -> tuple[Any, Any]:
    """The cosines and sines for `length` tokens. They are tabled on the host, in float64."""
    places = np.arange(length if cache is None else cache[0][0].shape[2])
    angles = places[None, :, None, None] * np.array(c.frequencies)[None, None, None]
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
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
        q, k, v = (
            _linear(c, x, heads * c.head_size, name).reshape(*x.shape[:-1], heads, c.head_size)
            for name, heads in [
                ("q_proj", c.heads),
                ("k_proj", c.key_heads),
                ("v_proj", c.key_heads),
            ]
        )
        if c.query_key_norm:
            q, k = nn.RMSNorm(c.epsilon, name="q_norm")(q), nn.RMSNorm(c.epsilon, name="k_norm")(k)
        mixed, cached = attend(rotate(q, rotation), rotate(k, rotation), v, past, self.window)
        return _linear(c, mixed, c.width, "o_proj"), cached


class MLP(nn.Module):
    """A SwiGLU."""

    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        gate = nn.silu(_linear(c, x, c.mlp_width, "gate_proj"))
        return _linear(c, gate * _linear(c, x, c.mlp_width, "up_proj"), c.width, "down_proj")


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


class Llama(nn.Module):
    """Maps token ids `(batch, length)` to logits, or with `head=False` to the last activations.

    With a `cache`, the ids start at `position`, and it returns the result for the last of them and
    the new cache.
    """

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
            x, cached = TransformerBlock(c.block(index), window, name=f"layers.{index}")(
                x, rotation, past
            )
            new_cache.append(cached)
        x = nn.RMSNorm(c.epsilon, name="norm")(x if cache is None else x[:, -1])
        if head:
            x = words.attend(x) if c.tied else _linear(c, x, c.vocab, "lm_head")
        return x if cache is None else (x, tuple(new_cache))
