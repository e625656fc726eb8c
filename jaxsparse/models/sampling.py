"""Text that a language model writes itself: plain, or conversations in its chat template."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxsparse.core.checks import check_integer
from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import PyTree
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.models.chat_turns import Conversation, Headers, chat_headers
from jaxsparse.models.encoder import refuse_encoder
from jaxsparse.models.generation import stream
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.windows import after_prefix
from jaxsparse.storage.saved_steps import check_same, next_step

_CACHE_BYTES = 2**30
_TOKENS_TO_TIME = 16
"""Tokens come in bursts, so their pace shows only over several."""


def sample_windows(
    model: LanguageModel,
    params: PyTree,
    count: int,
    length: int | None = None,
    *,
    key: jax.Array,
    texts: int = 1,
    chat: bool | None = None,
    offload: bool = False,
    progress: bool = True,
) -> np.ndarray:
    """Text that the model writes at temperature 1, as `(count, length)` ids.

    It calibrates a model with no data set, and covers all that the model knows. Plain text follows
    the start token, and each window begins with `model.prompt_start`, as a prompt does. With
    `chat`, each text is a conversation in the model's chat template, of which it writes both
    sides. That is the default if the template ends an answer with one of `model.stop_tokens`.
    A window holds that many `texts`, one after another: short ones are quicker to write, since
    attention reads less. `offload` is as for `generate`.

    Example:
        >>> model, params = js.models.load("distilbert/distilgpt2")
        >>> js.models.sample_windows(model, params, 2, 8, key=jax.random.key(0)).shape
        (2, 8)
    """
    refuse_encoder(model, "Sampling text")
    count = check_integer("count", count)
    texts = check_integer("texts", texts)
    length = model.window_length(length)
    headers = chat_headers(model, chat)
    prefix = model.prompt_start if headers is None else headers.opening
    if not prefix and model.start_token is None:
        raise InputError(
            "config.json has no bos_token_id or eos_token_id in the vocabulary, so the model "
            "cannot start a text. Use a file alone: --calibrate TEXT --generated 0."
        )
    text_length = math.ceil(length / texts)
    if texts > 1 and text_length <= max(len(prefix), 1):
        raise InputError(
            f"{texts} texts leave no room in a window of {length} tokens. Give fewer texts."
        )
    options: dict[str, Any] = {"key": key, "offload": offload, "progress": progress}
    written = _write(model, params, count * texts, text_length, prefix, headers, **options)
    if not prefix and model.start_token is not None:
        # A prefix marks where each later text begins. Without one, the start token does.
        later = np.arange(len(written)) % texts > 0
        written[later] = np.insert(written[later, :-1], 0, model.start_token, axis=1)
    return written.reshape(count, -1)[:, :length]


def _write(
    model: LanguageModel,
    params: PyTree,
    count: int,
    length: int,
    prefix: tuple[int, ...],
    headers: Headers | None,
    *,
    key: jax.Array,
    offload: bool,
    progress: bool,
) -> np.ndarray:
    """That many texts of that length, the prefix included, in as few batches as memory allows."""
    longest_question = 0 if headers is None else headers.longest_question(length)
    check_same("special tokens", (prefix, headers, model.start_token, model.stop_tokens))
    c = model.config
    text_bytes = 2 * 4 * c.depth * c.key_heads * c.head_size * length
    most_at_once = max(_CACHE_BYTES // text_bytes, 1)
    rounds = math.ceil(count / most_at_once)
    batch = math.ceil(count / rounds)
    prompt = np.tile(np.array(prefix or [model.start_token]), (batch, 1))
    tokens = length - len(prefix)

    def write(key: jax.Array) -> np.ndarray:
        options: dict[str, Any] = {"temperature": 1.0, "key": key, "offload": offload}
        if headers is not None:
            options["rewrite"] = _with_headers(model, headers, longest_question, batch)
        steps = []
        # Not held in a name, so that only the copy that the steps update stays in memory.
        for ids in stream(
            model.decode, params, prompt, model.empty_cache(batch, length), tokens, **options
        ):
            steps.append(ids)
            advance()
        return np.stack(steps, axis=1)

    written = []
    title = "Writing text" if headers is None else "Writing chats"
    with progress_bar(title, rounds * tokens, not progress, cycle=_TOKENS_TO_TIME) as advance:
        for each in jax.random.split(key, rounds):
            step = next_step("text")
            if step.is_saved:
                advance(tokens, restored=True)
            written.append(step.result(functools.partial(write, each)))
    return after_prefix(prefix, np.concatenate(written)[:count])


def _with_headers(model: LanguageModel, headers: Headers, longest_question: int, batch: int) -> Any:
    """The `rewrite` of `stream` that makes each row a conversation."""
    rows = [Conversation(headers, model.stop_tokens, longest_question) for _ in range(batch)]

    def rewrite(ids: np.ndarray) -> list[int]:
        return [row.next_token(token) for row, token in zip(rows, ids.tolist(), strict=True)]

    return rewrite
