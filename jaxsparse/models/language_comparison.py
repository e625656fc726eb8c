"""Language models side by side: their bytes, latency, perplexity and KL divergence."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, printable
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.models import checkpoints
from jaxsparse.models.architectures.base import HEAD
from jaxsparse.models.checks import not_finite
from jaxsparse.models.comparison_table import Comparison
from jaxsparse.models.completion import Decoder, accelerated
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.latency import device_name, time_in_turn
from jaxsparse.models.model import in_float32
from jaxsparse.storage.model_files import ModelFiles

_TIMED_TOKENS = 16


def compare_language_models(
    models: Mapping[str, tuple[LanguageModel, ModelFiles]],
    windows: np.ndarray,
    *,
    dtype: str | None = None,
    offload: bool | None = None,
    progress: bool = True,
) -> Comparison:
    """The table of `jaxsparse eval`. The models are read and scored one at a time.

    Args:
        models: Each model and its open files, by name. The first is the reference.
        windows: Token ids that all of them understand, as `(count, length)`.
        dtype: What `jaxsparse generate --dtype` would store the weights in.
        offload: Whether the weights stay on the host. By default, those of a large model do.
        progress: Whether to show progress.
    """
    count, length = windows.shape
    table = Comparison({}, [f"On {counted(count, 'window')} of {length} tokens."])
    fit_together = not checkpoints.is_large(*(files for _, files in models.values()))
    to_time: dict[str, list[Callable[[], Any]]] = {}
    with tempfile.TemporaryFile() as file:
        reference = _Reference(file)
        for name, (model, files) in models.items():
            on_host = checkpoints.is_large(files) if offload is None else offload
            measures = {"latency_ms": None, "windows": count, "length": length}
            table.models[name] = measures
            params = checkpoints.read_params(model, files, host=True)
            if dtype or not on_host:
                decoder = accelerated(model, params, dtype)
                to_time[name] = _decoding_steps(model, decoder, windows[0])
                if dtype or decoder.sparse:
                    table.notes.append(f"{name} runs with {decoder.weights_in_words(dtype)}.")
                if dtype:
                    params = decoder.dense_params()
                del decoder
            else:
                table.notes.append(f"No latency for {name}: its weights are offloaded.")
            if not fit_together:
                _add_latencies(table, to_time)

            with progress_bar(f"Evaluating {name}", count, not progress) as advance:
                measures |= reference.score(name, model, params, windows, on_host, advance)
            if measures["kl_divergence"] is None:
                table.notes.append(f"No KL divergence for {name}: its vocabulary has another size.")
            del params  # Before the next model's are read.
    _add_latencies(table, to_time)
    if any(measures["latency_ms"] for measures in table.models.values()):
        note = f"Latency is for one token of `jaxsparse generate`, in JAX on {device_name()}."
        table.notes.insert(1, note)
    return table


def checked_perplexity(name: str, perplexity: float) -> float:
    """Refuses one that is infinite."""
    if not np.isfinite(perplexity):
        message = f"The perplexity of {name} overflows. Look for huge weights in it."
        raise InputError(printable(message))
    return perplexity


@dataclasses.dataclass
class _Reference:
    """The first model's predictions, as its output layer and a file of that layer's inputs.

    Its logits would take a hundred times the room, and its params would have to stay in memory.
    """

    file: IO[bytes]
    head: np.ndarray | None = None

    def score(
        self,
        name: str,
        model: LanguageModel,
        params: PyTree,
        windows: np.ndarray,
        on_host: bool,
        advance: Callable[[], None],
    ) -> dict[str, Any]:
        """A model's perplexity and KL divergence. The first to be scored is the reference."""
        own_head = _head(model, params)
        is_first = self.head is None
        if self.head is None:
            self.head = own_head
        has_divergence = not is_first and self.head.shape[1] == own_head.shape[1]
        first_head = jnp.asarray(self.head) if has_divergence else None
        head = jnp.asarray(own_head)
        hidden_of = model.hidden if on_host else jax.jit(model.hidden)
        if not on_host:
            params = in_float32(params)

        self.file.seek(0)
        losses = []
        divergences = []
        for window in windows:
            hidden = hidden_of(params, window[None, :-1])[0]
            logits = _logits(hidden, head)
            losses.append(float(_loss(logits, window[1:])))
            if np.isnan(losses[-1]):
                raise not_finite(params)
            if is_first:
                np.save(self.file, np.asarray(hidden))
            if has_divergence:
                first_logits = _logits(np.load(self.file), first_head)
                divergences.append(float(_divergence(first_logits, logits)))
            advance()

        with np.errstate(over="ignore"):
            perplexity = checked_perplexity(name, float(np.exp(np.mean(losses))))
        divergence = 0.0 if is_first else None
        if has_divergence:
            divergence = max(float(np.mean(divergences)), 0.0)  # Rounding may leave it below.
        return {"perplexity": perplexity, "kl_divergence": divergence}


def _head(model: LanguageModel, params: PyTree) -> np.ndarray:
    """The output layer's matrix, as `(width, vocab)`."""
    leaves = flatten(params)
    if model.config.tied:
        return leaves[f"{model.architecture.embedding}/embedding"].T
    return leaves[f"{HEAD}/kernel"]


@jax.jit
def _logits(hidden: jax.Array, head: jax.Array) -> jax.Array:
    return hidden @ head.astype(jnp.float32)


@jax.jit
def _loss(logits: jax.Array, ids: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean()


@jax.jit
def _divergence(first_logits: jax.Array, logits: jax.Array) -> jax.Array:
    first = jax.nn.log_softmax(first_logits)
    return optax.losses.kl_divergence_with_log_targets(jax.nn.log_softmax(logits), first).mean()


def _decoding_steps(
    model: LanguageModel, decoder: Decoder, window: np.ndarray
) -> list[Callable[[], Any]]:
    """A compiled step of decoding for each of a window's first tokens."""
    tokens = window[:_TIMED_TOKENS]
    cache = model.empty_cache(1, len(tokens))
    decode = jax.jit(decoder.decode, donate_argnums=2)

    def step(position: int) -> jax.Array:
        nonlocal cache
        ids = tokens[None, position : position + 1]
        logits, cache = decode(decoder.params, ids, cache, np.int32(position))
        return logits

    step(0).block_until_ready()
    return [functools.partial(step, position) for position in range(len(tokens))]


def _add_latencies(table: Comparison, to_time: dict[str, list[Callable[[], Any]]]) -> None:
    """Times these models, and lets go of them."""
    if to_time:
        for name, timed in time_in_turn(to_time).items():
            table.models[name]["latency_ms"] = 1000 * timed.seconds / len(timed.results)
    to_time.clear()
