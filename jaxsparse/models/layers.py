"""What GPT-2 and Llama share: embeddings, and causal attention with or without a KV cache."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

Cache = tuple[tuple[jax.Array, jax.Array], ...]
"""The keys and the values of each block, as `(batch, key_heads, length, head_size)`."""


class Past(NamedTuple):
    """One block's part of the cache, and the position of the first new token."""

    keys: jax.Array
    values: jax.Array
    position: jax.Array | int


class Embed(nn.Embed):
    """Gives float32 rows, so that activations are float32 whatever the weights are stored in."""

    def __call__(self, inputs: jax.Array) -> jax.Array:
        # `dtype=` would convert the whole table.
        return super().__call__(inputs).astype(jnp.float32)

    def attend(self, query: jax.Array) -> jax.Array:
        if query.ndim != 2:
            return super().attend(query)
        # For a decoding step, XLA's CPU product is three times faster with the table on the left.
        return (self.embedding.astype(query.dtype) @ query.T).T


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, past: Past | None, window: int | None = None
) -> tuple[jax.Array, tuple[jax.Array, jax.Array] | None]:
    """Causal attention over `(batch, length, heads, head_size)`, and the block's new cache.

    With a `window`, a token sees that many tokens, itself included.
    """
    batch, length, heads, size = q.shape
    if past is None:
        local = (window - 1, 0) if window and window < length else None
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=local)
        return mixed.reshape(batch, length, -1), None

    # Heads come first in the cache, so that a step reads it in place and transposes none of it.
    keys, values = (
        jax.lax.dynamic_update_slice_in_dim(old, new.swapaxes(1, 2), past.position, axis=2)
        for old, new in [(past.keys, k), (past.values, v)]
    )
    # Fused into its readers, each update would be done twice, on copies of the cache.
    keys, values = map(jax.lax.optimization_barrier, (keys, values))
    age = past.position + jnp.arange(length)[:, None] - jnp.arange(keys.shape[2])[None]
    visible = (age >= 0) & (age < window) if window else age >= 0
    grouped = q.reshape(batch, length, k.shape[2], heads // k.shape[2], size)
    scores = jnp.einsum("btkgh,bksh->bkgts", grouped * size**-0.5, keys)
    weights = jax.nn.softmax(jnp.where(visible[None, None, None], scores, -jnp.inf))
    # `einsum` would put the values on the left, and XLA would then transpose them in every step.
    mixed = jax.lax.dot_general(weights, values, (((4,), (2,)), ((0, 1), (0, 1))))
    return jnp.moveaxis(mixed, 3, 1).reshape(batch, length, -1), (keys, values)


def pasts(cache: Cache | None, position: jax.Array | int, depth: int) -> list[Past | None]:
    """The cache, block by block."""
    return [None] * depth if cache is None else [Past(*pair, position) for pair in cache]
