"""GPT-2 (Radford et al., 2019), with the module names of its Hugging Face checkpoints."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes of a GPT-2. The defaults are distilgpt2's."""

    vocab: int = 50257
    positions: int = 1024
    width: int = 768
    depth: int = 6
    heads: int = 12
    head_size: int = 64
    mlp_width: int = 3072
    epsilon: float = 1e-5

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        """Reads the contents of a `config.json`, and refuses variants that differ from GPT-2."""
        supported = {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "tie_word_embeddings": (True,),
        }
        for key, values in supported.items():
            if settings.get(key, values[0]) not in values:
                raise ValueError(f"{key} is {settings[key]!r}; this GPT-2 supports only {values}.")
        return cls(
            vocab=settings["vocab_size"],
            positions=settings["n_positions"],
            width=settings["n_embd"],
            depth=settings["n_layer"],
            heads=settings["n_head"],
            head_size=settings["n_embd"] // settings["n_head"],
            mlp_width=settings.get("n_inner") or 4 * settings["n_embd"],
            epsilon=settings["layer_norm_epsilon"],
        )


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        fused = nn.Dense(3 * c.heads * c.head_size, name="c_attn")(x)
        q, k, v = (
            part.reshape(*x.shape[:-1], c.heads, c.head_size) for part in jnp.split(fused, 3, -1)
        )
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return nn.Dense(c.width, name="c_proj")(mixed.reshape(*x.shape[:-1], -1))


class MLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.gelu(nn.Dense(self.config.mlp_width, name="c_fc")(x))
        return nn.Dense(self.config.width, name="c_proj")(hidden)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        x += Attention(c, name="attn")(nn.LayerNorm(c.epsilon, name="ln_1")(x))
        return x + MLP(c, name="mlp")(nn.LayerNorm(c.epsilon, name="ln_2")(x))


class GPT2(nn.Module):
    """Maps token ids `(batch, length)` to logits, or with `head=False` to the last activations."""

    config: Config = Config()

    @nn.compact
    def __call__(self, ids: jax.Array, head: bool = True) -> jax.Array:
        c = self.config
        words = nn.Embed(c.vocab, c.width, name="wte")
        x = words(ids) + nn.Embed(c.positions, c.width, name="wpe")(jnp.arange(ids.shape[-1]))
        for index in range(c.depth):
            x = Block(c, name=f"h.{index}")(x)
        x = nn.LayerNorm(c.epsilon, name="ln_f")(x)
        return words.attend(x) if head else x
