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
_State = tuple[Any, Cache, Any]
"""The ids to read next, the cache, and the position of the first of those ids."""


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
    options: dict[str, Any] = {"temperature": temperature, "key": key, "offload": offload}
    steps = stream(decode, params, prompt, cache, tokens, chunk=tokens, **options)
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
    chunk: int = 8,
) -> Iterator[np.ndarray]:
    """As `generate`, but yields the ids of each step, as `(batch,)`, while it goes on.

    One compiled loop takes `chunk` steps at a time, since a call from Python costs milliseconds.
    """
    check_integer("tokens", tokens)
    check_integer("chunk", chunk)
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
    state = ids.astype(np.int32), jax.tree.map(jnp.copy, cache), np.int32(0)
    if offload:
        return _eager_steps(decode, params, sampling, state, tokens)
    return _compiled_steps(decode, jax.device_put(params), sampling, state, tokens, chunk)


def _eager_steps(
    decode: Decode, params: PyTree, sampling: Any, state: _State, tokens: int
) -> Iterator[np.ndarray]:
    for _ in range(tokens):
        state = _step(decode, params, sampling, *state)
        yield np.asarray(state[0])[:, 0]


def _compiled_steps(
    decode: Decode, params: PyTree, sampling: Any, state: _State, tokens: int, chunk: int
) -> Iterator[np.ndarray]:
    state = _compiled_step(decode, params, sampling, *state)
    known, count = jnp.copy(state[0].T), 1  # The state is donated.
    for done in range(1, tokens, chunk):
        # The next chunk is under way while the caller looks at this one.
        steps = min(chunk, tokens - done)
        coming, state = _loop(decode, params, sampling, state, steps)
        yield from np.asarray(known)[:count]
        known, count = coming, steps
    yield from np.asarray(known)[:count]


def _step(
    decode: Decode, params: PyTree, sampling: Any, ids: jax.Array, cache: Cache, position: jax.Array
) -> _State:
    logits, cache = decode(params, ids, cache, position)
    if sampling is None:
        chosen = jnp.argmax(logits, axis=-1)
    else:
        key, temperature = sampling
        chosen = _sample(jax.random.fold_in(key, position), logits / temperature)
    return chosen[:, None].astype(jnp.int32), cache, position + ids.shape[1]


_compiled_step = jax.jit(_step, static_argnums=0, donate_argnums=4)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _loop(
    decode: Decode, params: PyTree, sampling: Any, state: _State, steps: int
) -> tuple[jax.Array, _State]:
    """The ids of the next `steps` steps, as the first rows of an array, and the state after."""

    def body(index: jax.Array, carry: tuple[jax.Array, _State]) -> tuple[jax.Array, _State]:
        state = _step(decode, params, sampling, *carry[1])
        return carry[0].at[index].set(state[0][:, 0]), state

    batch, _, room, _ = jax.tree.leaves(state[1])[0].shape
    return jax.lax.fori_loop(0, steps, body, (jnp.zeros((room, batch), jnp.int32), state))


def _sample(key: jax.Array, logits: jax.Array) -> jax.Array:
    """One random number for each row, where `random.categorical` draws one for each logit."""

    def row(key: jax.Array, chances: jax.Array) -> jax.Array:
        return jax.random.choice(key, len(chances), p=chances)

    return jax.vmap(row)(jax.random.split(key, len(logits)), jax.nn.softmax(logits))
