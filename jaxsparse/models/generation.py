"""Generating tokens with a KV cache."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_integer, check_key, check_number
from jaxsparse.core.paths import PyTree
from jaxsparse.models.layers import Cache

Decode = Callable[[Any, jax.Array, Cache, jax.Array], tuple[jax.Array, Cache]]


def generate(
    decode: Decode,
    params: PyTree,
    prompt: Any,
    cache: Cache,
    tokens: int,
    *,
    temperature: float = 0.0,
    key: jax.Array | None = None,
    offload: bool = False,
) -> np.ndarray:
    """The `tokens` ids that follow each prompt, as `(batch, tokens)`.

    Args:
        decode: A model's `decode`, or a rewrite of it. It is compiled once for the prompt's shape
            and once for single tokens, and later calls reuse both.
        params: Its params.
        prompt: Token ids, as `(batch, length)`.
        cache: From the model's `empty_cache`, with room for the prompt and the new tokens. It is
            left as it is.
        tokens: How many to generate. An end-of-text token does not stop it.
        temperature: 0 takes the likeliest token. Above 0, tokens are sampled.
        key: A PRNG key, for sampling.
        offload: Whether NumPy params visit the device one at a time, in every step. It is slow.
    """
    steps = stream(
        decode, params, prompt, cache, tokens, temperature=temperature, key=key, offload=offload
    )
    return np.stack(list(steps), axis=1)


def stream(
    decode: Decode,
    params: PyTree,
    prompt: Any,
    cache: Cache,
    tokens: int,
    *,
    temperature: float = 0.0,
    key: jax.Array | None = None,
    offload: bool = False,
) -> Iterator[np.ndarray]:
    """As `generate`, but yields the ids of each step, as `(batch,)`, as soon as they are known."""
    check_integer("tokens", tokens)
    check_number("temperature", temperature)
    check_key(key, "Sampling at a temperature above 0" if temperature else None)
    ids = np.asarray(prompt)
    if ids.ndim != 2 or ids.size == 0 or ids.dtype.kind not in "iu":
        raise ValueError(
            f"prompt is {ids.dtype} of shape {ids.shape}. Give token ids as (batch, length), with "
            "at least one token."
        )
    batch, _, room, _ = jax.tree.leaves(cache)[0].shape
    if batch != len(ids) or room < ids.shape[1] + tokens - 1:
        raise ValueError(
            f"The cache holds {batch} × {room} tokens, too few or in another batch size. Use "
            f"empty_cache({len(ids)}, {ids.shape[1] + tokens})."
        )
    sampling = (key, np.float32(temperature)) if temperature else None
    run, params = (_step, params) if offload else (_compiled_step, jax.device_put(params))
    step = functools.partial(run, decode, params, sampling)
    return _steps(step, ids.astype(np.int32), cache, tokens)


def _steps(step: Callable[..., Any], ids: Any, cache: Cache, tokens: int) -> Iterator[np.ndarray]:
    cache, position = jax.tree.map(jnp.copy, cache), np.int32(0)
    ids, cache, position = step(ids, cache, position)
    for _ in range(tokens - 1):
        # The next step is under way while the caller looks at this one.
        last = ids
        ids, cache, position = step(ids, cache, position)
        yield np.asarray(last)[:, 0]
    yield np.asarray(ids)[:, 0]


def _step(
    decode: Decode, params: PyTree, sampling: Any, ids: jax.Array, cache: Cache, position: jax.Array
) -> tuple[jax.Array, Cache, jax.Array]:
    logits, cache = decode(params, ids, cache, position)
    if sampling is None:
        chosen = jnp.argmax(logits, axis=-1)
    else:
        key, temperature = sampling
        chosen = _sample(jax.random.fold_in(key, position), logits / temperature)
    return chosen[:, None].astype(jnp.int32), cache, position + ids.shape[1]


_compiled_step = jax.jit(_step, static_argnums=0, donate_argnums=4)


def _sample(key: jax.Array, logits: jax.Array) -> jax.Array:
    """One random number for each row, where `random.categorical` draws one for each logit."""

    def row(key: jax.Array, chances: jax.Array) -> jax.Array:
        return jax.random.choice(key, len(chances), p=chances)

    return jax.vmap(row)(jax.random.split(key, len(logits)), jax.nn.softmax(logits))
