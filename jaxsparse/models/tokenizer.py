"""A model's tokenizer."""

from pathlib import Path
from typing import Any

from jaxsparse.core.errors import InputError
from jaxsparse.models.extra import require
from jaxsparse.models.text import read_text
from jaxsparse.storage.errors import FileFormatError


class Tokenizer:
    """A model's `tokenizer.json`, which never truncates or pads, or a `description` like one."""

    def __init__(self, path: Path, vocab: int, description: str | None = None) -> None:
        if description is None and not path.is_file():
            raise FileFormatError(path, "it is missing. Save the model's fast tokenizer there.")
        tokenizers = require("tokenizers", "Reading text")
        text = description or read_text(path)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
            self._is_compiled = hasattr(tokenizer, "compile")
            self._tokenizer = _ready(tokenizer, keep_limits=description is not None)
        except Exception as error:  # The package raises nothing narrower.
            raise FileFormatError(path, f"it is not a tokenizer ({error})") from None
        self._path = path
        self._vocab = vocab

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        """The ids of a text. With `special_tokens`, it starts as the model's prompts do."""
        return list(self.encoding(text, special_tokens=special_tokens).ids)

    def encoding(self, text: str, pair: str | None = None, special_tokens: bool = True) -> Any:
        """The `ids` and the `type_ids` of a text, or of a pair."""
        texts: list[Any] = [text] if pair is None else [text, pair]
        for each in texts:
            _require_unicode(each)
        if pair is not None and self._is_compiled:
            texts = [(text, pair)]
        try:
            encoding = self._tokenizer.encode(*texts, add_special_tokens=special_tokens)
        except MemoryError:
            raise
        except Exception as error:
            raise FileFormatError(self._path, f"it cannot tokenize this text ({error})") from None
        largest = max(encoding.ids, default=0)
        if largest >= self._vocab:
            raise FileFormatError(
                self._path,
                f"it gives the id {largest}, but the model has only {self._vocab} tokens. Put the "
                "model's own tokenizer.json in its folder.",
            )
        return encoding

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


def _ready(tokenizer: Any, keep_limits: bool) -> Any:
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0; `transformers` still pins 0.x
        if not keep_limits:
            tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    if not keep_limits:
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
