"""A model's tokenizer."""

from pathlib import Path
from typing import Any

from jaxsparse.core.errors import InputError
from jaxsparse.models.extra import require
from jaxsparse.models.text import read_text
from jaxsparse.storage.errors import FileFormatError


class Tokenizer:
    """A model's `tokenizer.json`, which never truncates or pads."""

    def __init__(self, path: Path, vocab: int) -> None:
        if not path.is_file():
            raise FileFormatError(path, "it is missing. Save the model's fast tokenizer there.")
        tokenizers = require("tokenizers", "Reading text")
        text = read_text(path)
        try:
            self._tokenizer = _without_limits(tokenizers.Tokenizer.from_str(text))
        except Exception as error:  # The package raises nothing narrower.
            raise FileFormatError(path, f"it is not a tokenizer ({error})") from None
        self._path = path
        self._vocab = vocab

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        """The ids of a text. With `special_tokens`, it starts as the model's prompts do."""
        _require_unicode(text)
        try:
            ids = list(self._tokenizer.encode(text, add_special_tokens=special_tokens).ids)
        except MemoryError:
            raise
        except Exception as error:
            raise FileFormatError(self._path, f"it cannot tokenize this text ({error})") from None
        if max(ids, default=0) >= self._vocab:
            raise FileFormatError(
                self._path,
                f"it gives the id {max(ids)}, but the model has only {self._vocab} tokens. Put the "
                "model's own tokenizer.json in its folder.",
            )
        return ids

    def decode(self, ids: Any) -> str:
        """The text of some ids, without special tokens."""
        return self._tokenizer.decode([int(each) for each in ids])

    def prefix(self) -> tuple[int, ...]:
        """The special tokens that come before every text, without any that come after it."""
        special = self.encode("", special_tokens=True)
        if not special:
            return ()
        around_a_word = self.encode(self._ordinary_word(), special_tokens=True)
        prefix = []
        for token, other in zip(special, around_a_word, strict=False):
            if token != other:
                break
            prefix.append(token)
        return tuple(prefix)

    def _ordinary_word(self) -> str:
        """Text that this tokenizer surely knows. Special tokens are at the vocabulary's ends."""
        return self.decode([self._tokenizer.get_vocab_size() // 2])


def _without_limits(tokenizer: Any) -> Any:
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0; `transformers` still pins 0.x
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _require_unicode(text: str) -> None:
    """Python keeps undecodable bytes of a command line as lone surrogates, and JSON allows them."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end]
        raise InputError(f"The text is not valid Unicode at {near!a}. Give it in UTF-8.") from None
