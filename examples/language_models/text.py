"""Text files as windows of tokens, and a model's perplexity on them."""

import codecs
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

# UTF-32 comes first: its little-endian mark starts with that of UTF-16.
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text with Unix line ends. It is UTF-8 unless a byte order mark says otherwise."""
    if encoding is None:
        with path.open("rb") as file:
            start = file.read(4)
        marked = (name for name, marks in BYTE_ORDER_MARKS.items() if start.startswith(marks))
        encoding = next(marked, "utf-8")
    advice = "Save it as plain UTF-8 text, or name its encoding, such as --encoding cp1252."
    try:
        text = path.read_text(encoding=encoding)
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{path} is not {encoding} text ({error}). {advice}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not {encoding} text. {advice}")
    return text.removeprefix("\ufeff")


def read_windows(
    path: Path,
    encode: Callable[[str], list[int]],
    count: int,
    length: int = 512,
    encoding: str | None = None,
) -> np.ndarray:
    """The file's first `count` windows of `length` tokens, without overlap or special tokens."""
    ids = encode(read_text(path, encoding))
    if len(ids) < count * length:
        raise ValueError(
            f"{path} has {len(ids):,} tokens, but {count} windows of {length} need "
            f"{count * length:,}. Give more text, or ask for fewer or shorter windows."
        )
    return np.array(ids[: count * length], np.int32).reshape(count, length)


def perplexity(
    logits: Callable[[Any, jax.Array], jax.Array], params: Any, windows: np.ndarray
) -> float:
    """The exponential of the mean loss of predicting each token but a window's first."""

    @jax.jit
    def loss(params: Any, ids: jax.Array) -> jax.Array:
        predictions = logits(params, ids[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(predictions, ids[:, 1:]).mean()

    return float(np.exp(np.mean([float(loss(params, window[None])) for window in windows])))
