"""A language model's perplexity."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jaxsparse.core.paths import PyTree
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.models.checks import as_windows, check_ids, not_finite
from jaxsparse.models.encoder import refuse_encoder


def perplexity(
    logits: Callable[[Any, jax.Array], jax.Array],
    params: PyTree,
    windows: Any,
    *,
    offload: bool = False,
    progress: bool = True,
) -> float:
    """The exponential of the mean loss of predicting each token but a window's first.

    Args:
        logits: `logits(params, ids)` maps `(batch, length)` to `(batch, length, vocab)`.
        params: Its params.
        windows: Token ids, as `(count, length)`. They run one at a time.
        offload: Whether NumPy params visit the device one at a time. The model is not compiled.
        progress: Whether to show a progress bar, in a terminal or a notebook.

    Raises:
        ValueError: If an id is outside the vocabulary, or the model gives NaN.

    Example:
        >>> uniform = lambda params, ids: jnp.zeros((*ids.shape, 8))
        >>> round(js.models.perplexity(uniform, {}, [[1, 2, 3]]), 3)
        8.0
    """
    refuse_encoder(logits, "Perplexity")
    windows = as_windows("windows", windows)

    def loss(params: PyTree, ids: jax.Array) -> jax.Array:
        predictions = logits(params, ids[:, :-1]).astype(np.float32)
        check_ids(windows, vocab=predictions.shape[-1])
        return optax.softmax_cross_entropy_with_integer_labels(predictions, ids[:, 1:]).mean()

    run = loss if offload else jax.jit(loss)
    if not offload:
        params = jax.device_put(params)
    losses = []
    with progress_bar("Evaluating", len(windows), not progress) as advance:
        for window in windows:
            losses.append(float(run(params, window[None])))
            if np.isnan(losses[-1]):
                raise not_finite(params)
            advance()
    with np.errstate(over="ignore"):
        return float(np.exp(np.mean(losses)))
