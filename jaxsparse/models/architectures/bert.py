"""The encoder of BERT (Devlin et al., 2019), which DistilBERT, RoBERTa and XLM-R share.

The families differ in the names of their layers and settings, which `bert_families.py` lists.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsparse.models.architectures import base
from jaxsparse.models.architectures.layers import Embed

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
    "relu": nn.relu,
    "tanh": jnp.tanh,
    "identity": lambda x: x,
}

WORDS = "embeddings.word_embeddings"
POSITIONS = "embeddings.position_embeddings"
TOKEN_TYPES = "embeddings.token_type_embeddings"
EMBEDDING_NORM = "embeddings.LayerNorm"

# Not -inf, so that a row of nothing but padding stays finite.
_MASKED = -1e9


class Names(NamedTuple):
    """What a family's checkpoints call a block, with `{}` for its index, and the layers in it."""

    block: str
    query: str
    key: str
    value: str
    attention_output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


class HeadLayer(NamedTuple):
    """A linear layer after the pooling, and the key of its activation in `ACTIVATIONS`."""

    name: str
    features: int
    activation: str = "identity"
    bias: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(base.Config):
    """The sizes of an encoder, and what follows its last block.

    Attributes:
        activation: The MLP's, as a key of `ACTIVATIONS`.
        token_types: The rows of the token type embedding. DistilBERT has none.
        pad_token: The id that padding has.
        first_position: The first token's row in the position embedding. Where it is not 0, as in
            RoBERTa, padding takes the row before it and is not counted.
        task: "classification", "tokens" or "embedding".
        pooling: The ways in which the tokens become one vector, whose results are concatenated:
            "cls", "max", "mean" or "mean_sqrt_len_tokens". A token classifier has none.
        head: The layers after the pooling.
        normalize: Whether the output is then scaled to length 1.
    """

    activation: str = "gelu"
    token_types: int = 0
    pad_token: int = 0
    first_position: int = 0
    task: str = "embedding"
    pooling: tuple[str, ...] = ("mean",)
    head: tuple[HeadLayer, ...] = ()
    normalize: bool = False

    @property
    def reads_first_token(self) -> bool:
        """Whether the last block's result is needed for the first token only."""
        return self.pooling == ("cls",)

    def first_token_only(self, index: int) -> bool:
        """Whether that holds for this block's result too, as no later block has any head."""
        later = range(index + 1, self.depth)
        return self.reads_first_token and not any(self.block(each).heads for each in later)


def _linear(x: jax.Array, features: int, name: str, bias: bool = True) -> jax.Array:
    # Flax's default initializer divides by the number of inputs, which may be 0 here.
    kernel_init = nn.initializers.normal(0.02)
    return nn.Dense(features, use_bias=bias, kernel_init=kernel_init, name=name)(x)


def _norm(c: Config, x: jax.Array, name: str) -> jax.Array:
    return nn.LayerNorm(c.epsilon, use_fast_variance=False, name=name)(x)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, is_token: jax.Array) -> jax.Array:
    """Attention over `(batch, length, heads, head_size)`, in which no token sees the padding."""
    scores = jnp.einsum("bthd,bshd->bhts", q * q.shape[-1] ** -0.5, k)
    weights = jax.nn.softmax(jnp.where(is_token[:, None, None, :], scores, _MASKED))
    return jnp.einsum("bhts,bshd->bthd", weights, v)


class EncoderBlock(nn.Module):
    """Attention and an MLP, each added to the residual stream, which is then normalized."""

    config: Config
    names: Names
    first_token_only: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, is_token: jax.Array) -> jax.Array:
        c = self.config
        names = self.names
        features = c.heads * c.head_size

        def project(inputs: jax.Array, name: str) -> jax.Array:
            flat = _linear(inputs, features, name)
            return flat.reshape(*inputs.shape[:-1], c.heads, c.head_size)

        k = project(x, names.key)
        v = project(x, names.value)
        if self.first_token_only:
            x = x[:, :1]
        q = project(x, names.query)
        mixed = _attend(q, k, v, is_token) if c.heads else q
        mixed = mixed.reshape(*x.shape[:-1], features)
        x = _norm(c, x + _linear(mixed, c.width, names.attention_output), names.attention_norm)

        hidden = ACTIVATIONS[c.activation](_linear(x, c.mlp_width, names.up))
        return _norm(c, x + _linear(hidden, c.width, names.down), names.mlp_norm)


class EncoderModule(base.Transformer):
    """Embeddings, post-norm blocks, pooling and a head. Each family is a subclass with `names`."""

    config: Config
    names: ClassVar[Names]
    classifier: ClassVar[tuple[str, str, str]]
    """A sequence classifier's hidden layer, that layer's activation, and its output layer."""

    @nn.compact
    def __call__(
        self, ids: jax.Array, mask: jax.Array | None = None, types: jax.Array | None = None
    ) -> jax.Array:
        c = self.config
        is_token = jnp.ones(ids.shape, bool) if mask is None else mask != 0
        x = Embed(c.vocab, c.width, name=WORDS)(ids)
        if c.token_types:
            types = jnp.zeros_like(ids) if types is None else types
            x += Embed(c.token_types, c.width, name=TOKEN_TYPES)(types)
        x += Embed(c.first_position + c.positions, c.width, name=POSITIONS)(_positions(c, ids))
        x = _norm(c, x, EMBEDDING_NORM)

        for index in range(c.depth):
            name = self.names.block.format(index)
            block = EncoderBlock(c.block(index), self.names, c.first_token_only(index), name=name)
            x = block(x, is_token)

        if c.pooling:
            x = jnp.concatenate([_pool(mode, x, is_token) for mode in c.pooling], axis=-1)
        for layer in c.head:
            x = ACTIVATIONS[layer.activation](_linear(x, layer.features, layer.name, layer.bias))
        if c.normalize:
            squared_length = jnp.sum(x * x, axis=-1, keepdims=True)
            x *= jax.lax.rsqrt(jnp.maximum(squared_length, 1e-24))
        return x


def _positions(c: Config, ids: jax.Array) -> jax.Array:
    """Each token's row in the position embedding."""
    if not c.first_position:
        return jnp.arange(ids.shape[-1])[None]
    counts = ids != c.pad_token
    return c.pad_token + jnp.where(counts, jnp.cumsum(counts, axis=-1), 0)


def _pool(mode: str, x: jax.Array, is_token: jax.Array) -> jax.Array:
    """From `(batch, length, width)` to `(batch, width)`."""
    if mode == "cls":
        return x[:, 0]
    is_token = is_token[:, :, None]
    if mode == "max":
        # The gradient of `max` is NaN if XLA computes x twice, and rounds it differently.
        x = jnp.where(is_token, x, _MASKED)
        is_largest = jax.nn.one_hot(x.argmax(axis=1), x.shape[1], dtype=bool, axis=1)
        return jnp.where(is_largest, x, 0).sum(axis=1)
    total = jnp.where(is_token, x, 0).sum(axis=1)
    count = jnp.maximum(is_token.sum(axis=1, dtype=x.dtype), 1)
    return total / (count if mode == "mean" else jnp.sqrt(count))
