"""GPT-2 (Radford et al., 2019), with the module names of its Hugging Face checkpoints."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsparse.models.layers import Cache, Embed, Past, attend, pasts
from jaxsparse.models.settings import BlockSizes, Settings

DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
    "bos_token_id": 50256,
    "eos_token_id": 50256,
}
ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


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
    tied: bool = True
    blocks: tuple[BlockSizes, ...] = ()
    """The sizes of each block of a shrunk model, in place of those above."""

    def block(self, index: int) -> Self:
        """The config of one block."""
        if not self.blocks:
            return self
        heads, _, mlp_width = self.blocks[index]
        return dataclasses.replace(self, heads=heads, mlp_width=mlp_width, blocks=())

    @property
    def key_heads(self) -> int:
        return self.heads

    @classmethod
    def from_json(cls, given: Mapping[str, Any]) -> Self:
        """Reads the contents of a `config.json`, and refuses variants that differ from GPT-2."""
        aliased = {name: given[alias] for alias, name in ALIASES.items() if alias in given}
        settings = Settings({**given, **aliased}, DEFAULTS)
        settings.choice("activation_function", ("gelu_new", "gelu_pytorch_tanh"))
        settings.choice("scale_attn_weights", (True,))
        settings.choice("scale_attn_by_inverse_layer_idx", (False,))
        width, heads = settings.size("n_embd"), settings.size("n_head")
        return cls(
            vocab=settings.size("vocab_size"),
            positions=settings.size("n_positions"),
            width=width,
            depth=settings.size("n_layer"),
            heads=heads,
            head_size=width // heads,
            mlp_width=settings.size("n_inner", 4 * width),
            epsilon=settings.number("layer_norm_epsilon"),
            tied=settings.flag("tie_word_embeddings"),
            blocks=settings.blocks(settings.size("n_layer")),
        )


class Attention(nn.Module):
    """Self-attention, with one weight for queries, keys and values."""

    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, past: Past | None) -> tuple[jax.Array, Any]:
        c = self.config
        fused = nn.Dense(3 * c.heads * c.head_size, name="c_attn")(x)
        q, k, v = (
            part.reshape(*x.shape[:-1], c.heads, c.head_size) for part in jnp.split(fused, 3, -1)
        )
        mixed, cached = attend(q, k, v, past)
        return nn.Dense(c.width, name="c_proj")(mixed), cached


class MLP(nn.Module):
    """Two layers with a GELU between them."""

    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.gelu(nn.Dense(self.config.mlp_width, name="c_fc")(x))
        return nn.Dense(self.config.width, name="c_proj")(hidden)


class TransformerBlock(nn.Module):
    """Attention and an MLP, each added to the residual stream."""

    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, past: Past | None) -> tuple[jax.Array, Any]:
        c = self.config
        mixed, cached = Attention(c, name="attn")(nn.LayerNorm(c.epsilon, name="ln_1")(x), past)
        x += mixed
        return x + MLP(c, name="mlp")(nn.LayerNorm(c.epsilon, name="ln_2")(x)), cached


class GPT2(nn.Module):
    """Maps token ids `(batch, length)` to logits, or with `head=False` to the last activations.

    With a `cache`, the ids start at `position`, and it returns the result for the last of them and
    the new cache.
    """

    config: Config = Config()

    @nn.compact
    def __call__(
        self, ids: jax.Array, head: bool = True, cache: Cache | None = None, position: Any = 0
    ) -> Any:
        c = self.config
        words = Embed(c.vocab, c.width, name="wte")
        places = position + jnp.arange(ids.shape[-1])
        x = words(ids) + Embed(c.positions, c.width, name="wpe")(places[None])
        new_cache = []
        for index, past in enumerate(pasts(cache, position, c.depth)):
            x, cached = TransformerBlock(c.block(index), name=f"h.{index}")(x, past)
            new_cache.append(cached)
        x = nn.LayerNorm(c.epsilon, name="ln_f")(x if cache is None else x[:, -1])
        if head:
            x = words.attend(x) if c.tied else nn.Dense(c.vocab, False, name="lm_head")(x)
        return x if cache is None else (x, tuple(new_cache))
