"""What the families share: embeddings, and causal attention with or without a KV cache."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

Cache = tuple[tuple[jax.Array, jax.Array], ...]
"""The keys and the values of each block, as `(batch, key_heads, length, head_size)`."""

_MOST_SCORES = 2048 * 2048
"""How many attention scores a head may hold at once. Beyond that, queries go in blocks."""

_BLOCK = 128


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
        # For a decoding step, XLA's CPU matmul is three times faster with the table on the left.
        return (self.embedding.astype(query.dtype) @ query.T).T


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, past: Past | None, window: int | None = None
) -> tuple[jax.Array, tuple[jax.Array, jax.Array] | None]:
    """Causal attention over `(batch, length, heads, head_size)`, and the block's new cache.

    With a `window`, a token sees that many tokens, itself included.
    """
    batch, length, _, _ = q.shape
    if past is None and length * length <= _MOST_SCORES:
        local = (window - 1, 0) if window and window < length else None
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=local)
        return mixed.reshape(batch, length, -1), None

    # Heads come first in the cache, so that a step reads it in place and transposes none of it.
    keys = k.swapaxes(1, 2)
    values = v.swapaxes(1, 2)
    if past is None:
        return _attend_in_blocks(q, Past(keys, values, 0), window), None

    keys = jax.lax.dynamic_update_slice_in_dim(past.keys, keys, past.position, axis=2)
    values = jax.lax.dynamic_update_slice_in_dim(past.values, values, past.position, axis=2)
    # Fused into its readers, each update would be done twice, on copies of the cache.
    keys, values = map(jax.lax.optimization_barrier, (keys, values))
    seen = Past(keys, values, past.position)
    if length * keys.shape[2] <= _MOST_SCORES:
        return _attend_at_once(q, seen, window), (keys, values)
    return _attend_in_blocks(q, seen, window), (keys, values)


def _attend_at_once(q: jax.Array, seen: Past, window: int | None) -> jax.Array:
    """Attention of queries that start at `seen.position`, and whose own keys are in `seen`."""
    batch, length, heads, size = q.shape
    _, key_heads, room, _ = seen.keys.shape
    age = seen.position + jnp.arange(length)[:, None] - jnp.arange(room)[None]
    visible = (age >= 0) & (age < window) if window else age >= 0
    grouped = q.reshape(batch, length, key_heads, heads // key_heads, size)
    scores = jnp.einsum("btkgh,bksh->bkgts", grouped * size**-0.5, seen.keys)
    weights = jax.nn.softmax(jnp.where(visible[None, None, None], scores, -jnp.inf))
    # `einsum` would put the values on the left, and XLA would then transpose them in every step.
    mixed = jax.lax.dot_general(weights, seen.values, (((4,), (2,)), ((0, 1), (0, 1))))
    return jnp.moveaxis(mixed, 3, 1).reshape(batch, length, -1)


def _attend_in_blocks(q: jax.Array, seen: Past, window: int | None) -> jax.Array:
    """The same, for `_BLOCK` queries at a time, so that memory is linear in the length."""

    @jax.checkpoint  # Or a gradient would keep the scores of every block.
    def attend_one(token: tuple[jax.Array, jax.Array]) -> jax.Array:
        query, position = token
        return _attend_at_once(query[:, None], seen._replace(position=position), window)[:, 0]

    positions = seen.position + jnp.arange(q.shape[1])
    mixed = jax.lax.map(attend_one, (q.swapaxes(0, 1), positions), batch_size=_BLOCK)
    return mixed.swapaxes(0, 1)


def pasts(cache: Cache | None, position: jax.Array | int, depth: int) -> list[Past | None]:
    """The cache, block by block."""
    return [None] * depth if cache is None else [Past(*pair, position) for pair in cache]
