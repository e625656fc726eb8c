"""Generating tokens with a KV cache."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_integer, check_key, check_number
from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import PyTree
from jaxsparse.models.architectures.layers import Cache
from jaxsparse.models.checks import check_ids, not_finite
from jaxsparse.models.encoder import refuse_encoder

Decode = Callable[[Any, jax.Array, Cache, jax.Array], tuple[jax.Array, Cache]]
_State = tuple[Any, Cache, Any]
"""The ids to read next, the cache, and the position of the first of those ids."""

_FAILED = -1
"""What a compiled step, which cannot raise an error, gives in place of an id."""

_TEMPERATURES = (1e-30, 1e30)
"""Within these, float32 holds a temperature and its reciprocal."""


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

    Raises:
        ValueError: If an id is outside the vocabulary, or the model gives NaN.

    Example:
        >>> model, params = js.models.load("distilbert/distilgpt2")
        >>> prompt = model.tokenizer.encode("The model")
        >>> cache = model.empty_cache(1, len(prompt) + 4)
        >>> js.models.generate(model.decode, params, [prompt], cache, 4).shape
        (1, 4)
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
    rewrite: Callable[[np.ndarray], Any] | None = None,
) -> Iterator[np.ndarray]:
    """As `generate`, but yields the ids of each step, as `(batch,)`, while it goes on.

    One compiled loop takes `chunk` steps at a time, since a call from Python costs milliseconds.
    With `rewrite`, they run one by one: it takes each step's ids, and gives those to go on with.

    Example:
        >>> model, params = js.models.load("distilbert/distilgpt2")
        >>> prompt = model.tokenizer.encode("The model")
        >>> cache = model.empty_cache(1, len(prompt) + 4)
        >>> for ids in js.models.stream(model.decode, params, [prompt], cache, 4):
        ...     word = model.tokenizer.decode(ids)
    """
    refuse_encoder(decode, "Generating text")
    check_integer("tokens", tokens)
    check_integer("chunk", chunk)
    check_number("temperature", temperature)
    check_key(key, "Sampling at a temperature above 0" if temperature else None)
    ids = np.asarray(prompt)
    if ids.ndim != 2 or ids.size == 0 or ids.dtype.kind not in "iu":
        raise InputError(
            f"prompt is {ids.dtype} of shape {ids.shape}. Give token ids as (batch, length), with "
            "at least one token."
        )
    batch, _, room, _ = jax.tree.leaves(cache)[0].shape
    if batch != len(ids) or room < ids.shape[1] + tokens - 1:
        raise InputError(
            f"The cache holds {batch} × {room} tokens, too few or in another batch size. Use "
            f"empty_cache({len(ids)}, {ids.shape[1] + tokens})."
        )
    sampling = None
    if temperature:
        sampling = key, np.float32(np.clip(temperature, *_TEMPERATURES))
    # What int32 cannot hold stays out of range.
    narrow = np.clip(ids.astype(np.int64), -1, np.iinfo(np.int32).max).astype(np.int32)
    state = narrow, jax.tree.map(jnp.copy, cache), np.int32(0)
    if offload:
        step = functools.partial(_step, decode, params, sampling)
        steps = _single_steps(step, state, tokens, rewrite)
    elif rewrite is not None:
        step = functools.partial(_compiled_step, decode, jax.device_put(params), sampling)
        steps = _single_steps(step, state, tokens, rewrite)
    else:
        steps = _compiled_steps(decode, jax.device_put(params), sampling, state, tokens, chunk)
    cache_shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), cache)
    return _checked(steps, decode, params, ids, cache_shapes)


def _checked(
    steps: Iterator[np.ndarray], decode: Decode, params: PyTree, prompt: np.ndarray, cache: Cache
) -> Iterator[np.ndarray]:
    """The steps, up to one that failed. Its cause is then raised."""
    for ids in steps:
        if (ids == _FAILED).any():
            token = np.zeros((len(ids), 1), np.int32)
            logits, _ = jax.eval_shape(decode, params, token, cache, np.int32(0))
            check_ids(prompt, vocab=logits.shape[-1])
            raise not_finite(params)
        yield ids


def _single_steps(
    step: Callable[..., _State],
    state: _State,
    tokens: int,
    rewrite: Callable[[np.ndarray], Any] | None,
) -> Iterator[np.ndarray]:
    for _ in range(tokens):
        chosen, cache, position = step(*state)
        ids = np.asarray(chosen)[:, 0]
        if rewrite is not None and _FAILED not in ids:
            ids = np.asarray(rewrite(ids), np.int32)
        state = ids[:, None], cache, position
        yield ids


def _compiled_steps(
    decode: Decode, params: PyTree, sampling: Any, state: _State, tokens: int, chunk: int
) -> Iterator[np.ndarray]:
    state = _compiled_step(decode, params, sampling, *state)
    known = jnp.copy(state[0].T)  # The state is donated.
    count = 1
    for done in range(1, tokens, chunk):
        # The next chunk is under way while the caller looks at this one.
        steps = min(chunk, tokens - done)
        coming, state = _loop(decode, params, sampling, state, steps)
        yield from np.asarray(known)[:count]
        known = coming
        count = steps
    yield from np.asarray(known)[:count]


def _step(
    decode: Decode, params: PyTree, sampling: Any, ids: jax.Array, cache: Cache, position: jax.Array
) -> _State:
    logits, cache = decode(params, ids, cache, position)
    largest = logits.max(axis=-1, keepdims=True)
    if sampling is None:
        chosen = jnp.argmax(logits, axis=-1)
    else:
        key, temperature = sampling
        # With the largest at 0, a tiny temperature cannot overflow to +inf.
        chosen = _sample(jax.random.fold_in(key, position), (logits - largest) / temperature)
    known = ((ids >= 0) & (ids < logits.shape[-1])).all(axis=-1)
    has_nan = jnp.isnan(logits - largest).any(axis=-1)  # It finds an infinite largest too.
    chosen = jnp.where(known & ~has_nan, chosen, _FAILED)
    return chosen[:, None].astype(jnp.int32), cache, position + ids.shape[1]


_compiled_step = jax.jit(_step, static_argnums=0, donate_argnums=4)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _loop(
    decode: Decode, params: PyTree, sampling: Any, state: _State, steps: int
) -> tuple[jax.Array, _State]:
    """The ids of the next `steps` steps, as the first rows of an array, and the state after."""

    def body(index: jax.Array, carry: tuple[jax.Array, _State]) -> tuple[jax.Array, _State]:
        written, state = carry
        ids, cache, position = _step(decode, params, sampling, *state)
        return written.at[index].set(ids[:, 0]), (ids, cache, position)

    batch, _, room, _ = jax.tree.leaves(state[1])[0].shape
    return jax.lax.fori_loop(0, steps, body, (jnp.zeros((room, batch), jnp.int32), state))


def _sample(key: jax.Array, logits: jax.Array) -> jax.Array:
    """One random number for each row, where `random.categorical` draws one for each logit."""

    def row(key: jax.Array, chances: jax.Array) -> jax.Array:
        return jax.random.choice(key, len(chances), p=chances)

    return jax.vmap(row)(jax.random.split(key, len(logits)), jax.nn.softmax(logits))
