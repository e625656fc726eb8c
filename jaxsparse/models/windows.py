"""A file's text as windows of token ids."""

import contextlib

import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import printable
from jaxsparse.models.text import TextFile
from jaxsparse.models.tokenizer import Tokenizer

_MARGIN = 1024
"""Tokens to read beyond those that are needed. The last few may change with what follows them."""


class TextWindows:
    """The first `most` windows of a file, or as many as it has. Each starts as a prompt does.

    Attributes:
        ids: The windows, as `(count, length)`.
    """

    def __init__(self, file: TextFile, tokenizer: Tokenizer, length: int, most: int | None) -> None:
        prefix = tokenizer.prefix()
        self._file = file
        self._stride = length - len(prefix)
        if self._stride < 1:
            raise InputError(f"A window of {length} has no room beside {len(prefix)} start tokens.")
        if most is None:
            tokens = tokenizer.encode("".join(file.pieces()))
        else:
            tokens = _first_tokens(file, tokenizer, most * self._stride + len(prefix))
        if tuple(tokens[: len(prefix)]) == prefix:  # A chat template writes the start token too.
            tokens = tokens[len(prefix) :]
        self._tokens = len(tokens)
        count = len(tokens) // self._stride
        if most is not None:
            count = min(count, most)
        text = np.array(tokens[: count * self._stride], np.int32).reshape(count, self._stride)
        self.ids = after_prefix(prefix, text)

    def require(self, count: int) -> None:
        """Refuses a file with fewer windows, and says how much is missing."""
        if len(self.ids) >= count:
            return
        length = self.ids.shape[1]
        need = f"a window of {length} needs" if count == 1 else f"{count} windows of {length} need"
        raise InputError(
            f"{printable(str(self._file.path))} has {self._tokens:,} tokens, but {need} "
            f"{count * self._stride:,}. Give more text, or ask for fewer or shorter windows."
        )


def after_prefix(prefix: tuple[int, ...], windows: np.ndarray) -> np.ndarray:
    """The windows, each with these ids before it."""
    start = np.tile(np.array(prefix, np.int32), (len(windows), 1))
    return np.concatenate([start, windows], axis=1)


def _first_tokens(file: TextFile, tokenizer: Tokenizer, count: int) -> list[int]:
    """The first `count` ids of the whole text, from ever longer starts of it."""
    read = []
    characters = 0
    wanted = 5 * (count + _MARGIN)  # A token is about four characters of English.
    with contextlib.closing(file.pieces()) as pieces:
        for piece in pieces:
            read.append(piece)
            characters += len(piece)
            while characters >= wanted:
                tokens = tokenizer.encode("".join(read)[:wanted])
                if len(tokens) >= count + _MARGIN:
                    return tokens[:count]
                wanted *= 2
    return tokenizer.encode("".join(read))[:count]
