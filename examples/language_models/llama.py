"""Llama (Touvron et al., 2023), with the module names of its Hugging Face checkpoints."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes of a Llama."""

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

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        """Reads the contents of a `config.json`, and refuses variants that differ from Llama."""
        for key, value in {
            "hidden_act": "silu",
            "attention_bias": False,
            "mlp_bias": False,
        }.items():
            if settings.get(key, value) != value:
                raise ValueError(f"{key} is {settings[key]!r}; this Llama supports only {value!r}.")
        heads = settings["num_attention_heads"]
        head_size = settings.get("head_dim") or settings["hidden_size"] // heads
        return cls(
            vocab=settings["vocab_size"],
            positions=settings["max_position_embeddings"],
            width=settings["hidden_size"],
            depth=settings["num_hidden_layers"],
            heads=heads,
            key_heads=settings.get("num_key_value_heads") or heads,
            head_size=head_size,
            mlp_width=settings["intermediate_size"],
            frequencies=tuple(rotary_frequencies(settings, head_size).tolist()),
            epsilon=settings["rms_norm_eps"],
            tied=settings.get("tie_word_embeddings", False),
        )


def rotary_frequencies(settings: Mapping[str, Any], head_size: int) -> np.ndarray:
    """The plain frequencies, or those of Llama 3, which slows the long waves down."""
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    base = rope.get("rope_theta", settings.get("rope_theta", 10_000))
    plain = base ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain
    if kind != "llama3":
        raise ValueError(f"rope_type is {kind!r}; this Llama supports only 'default' and 'llama3'.")
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    bounds = [rope["low_freq_factor"], rope["high_freq_factor"]]
    return plain * np.interp(turns, bounds, [1 / rope["factor"], 1])


def rotate(x: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    """Rotary position embedding of `(..., length, heads, head_size)`."""
    angles = np.arange(x.shape[-3])[:, None, None] * np.array(frequencies)
    cos, sin = np.cos(angles).astype(x.dtype)[None], np.sin(angles).astype(x.dtype)[None]
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def linear(x: jax.Array, features: int, name: str) -> jax.Array:
    return nn.Dense(features, use_bias=False, name=name)(x)


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        q, k, v = (
            linear(x, heads * c.head_size, name).reshape(*x.shape[:-1], heads, c.head_size)
            for name, heads in {
                "q_proj": c.heads,
                "k_proj": c.key_heads,
                "v_proj": c.key_heads,
            }.items()
        )
        q, k = rotate(q, c.frequencies), rotate(k, c.frequencies)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return linear(mixed.reshape(*x.shape[:-1], -1), c.width, "o_proj")


class MLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        hidden = nn.silu(linear(x, c.mlp_width, "gate_proj")) * linear(x, c.mlp_width, "up_proj")
        return linear(hidden, c.width, "down_proj")


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        x += Attention(c, name="self_attn")(nn.RMSNorm(c.epsilon, name="input_layernorm")(x))
        return x + MLP(c, name="mlp")(nn.RMSNorm(c.epsilon, name="post_attention_layernorm")(x))


class Llama(nn.Module):
    """Maps token ids `(batch, length)` to logits, or with `head=False` to the last activations."""

    config: Config

    @nn.compact
    def __call__(self, ids: jax.Array, head: bool = True) -> jax.Array:
        c = self.config
        words = nn.Embed(c.vocab, c.width, name="embed_tokens")
        x = words(ids)
        for index in range(c.depth):
            x = Block(c, name=f"layers.{index}")(x)
        x = nn.RMSNorm(c.epsilon, name="norm")(x)
        if not head:
            return x
        return words.attend(x) if c.tied else linear(x, c.vocab, "lm_head")
