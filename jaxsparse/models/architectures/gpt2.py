"""GPT-2 (Radford et al., 2019), with the module names of its Hugging Face checkpoints."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsparse.core.layout import Shape
from jaxsparse.models.architectures.base import HEAD, Architecture, Config, Transformer
from jaxsparse.models.architectures.layers import Cache, Embed, Past, attend, pasts
from jaxsparse.models.architectures.settings import MOST_BLOCKS, BlockSizes, Settings

_DEFAULTS = {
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
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def _read_config(settings: Settings) -> Config:
    for alias, name in _ALIASES.items():
        if alias in settings.values:
            settings.values[name] = settings.get(alias)
    settings.choice("activation_function", ("gelu_new", "gelu_pytorch_tanh"))
    settings.choice("scale_attn_weights", (True,))
    settings.choice("scale_attn_by_inverse_layer_idx", (False,))
    settings.choice("add_cross_attention", (False, None))
    width = settings.size("n_embd")
    heads = settings.divisor("n_head", width, "features of n_embd")
    depth = settings.size("n_layer", most=MOST_BLOCKS)
    return Config(
        vocab=settings.size("vocab_size"),
        positions=settings.size("n_positions"),
        width=width,
        depth=depth,
        heads=heads,
        key_heads=heads,
        head_size=width // heads,
        mlp_width=settings.size("n_inner", 4 * width),
        epsilon=settings.number("layer_norm_epsilon"),
        tied=settings.flag("tie_word_embeddings"),
        blocks=settings.blocks(depth),
    )


def _write_config(c: Config, settings: dict[str, Any]) -> dict[str, Any] | None:
    block = c.block(0)
    # transformers takes the size of a head to be the width over their number, so all must stay.
    if len(set(c.blocks)) > 1 or block.heads != c.heads:
        return None
    return settings | {"n_inner": block.mlp_width}


def _block_sizes(shapes: Mapping[str, Shape], head_size: int) -> BlockSizes:
    heads = shapes["attn/c_proj/kernel"][0] // head_size
    return BlockSizes(heads, key_heads=heads, mlp_width=shapes["mlp/c_fc/kernel"][1])


class Attention(nn.Module):
    """Self-attention, with one weight for queries, keys and values."""

    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, past: Past | None) -> tuple[jax.Array, Any]:
        c = self.config
        fused = nn.Dense(3 * c.heads * c.head_size, name="c_attn")(x)
        by_head = (*x.shape[:-1], c.heads, c.head_size)
        q, k, v = (part.reshape(by_head) for part in jnp.split(fused, 3, axis=-1))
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
        normed = nn.LayerNorm(c.epsilon, name="ln_1")(x)
        mixed, cached = Attention(c, name="attn")(normed, past)
        x += mixed
        normed = nn.LayerNorm(c.epsilon, name="ln_2")(x)
        return x + MLP(c, name="mlp")(normed), cached


class GPT2(Transformer):
    """Learned positions, then pre-norm blocks."""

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
        if cache is not None:
            x = x[:, -1]
        x = nn.LayerNorm(c.epsilon, name="ln_f")(x)
        if head:
            x = words.attend(x) if c.tied else nn.Dense(c.vocab, use_bias=False, name=HEAD)(x)
        return x if cache is None else (x, tuple(new_cache))


ARCHITECTURE = Architecture(
    module=GPT2,
    defaults={"gpt2": _DEFAULTS},
    read_config=_read_config,
    depth_key="n_layer",
    write_config=_write_config,
    block_sizes=_block_sizes,
    embedding="wte",
    block="h.{}",
    values="attn/c_attn",
    attention_output="attn/c_proj",
    mlp_output="mlp/c_proj",
    prefix="transformer.",
    buffers=(".attn.bias", ".attn.masked_bias"),
    stores_in_out=True,
)
