"""Text files and tokenizers."""

from pathlib import Path
from typing import Any

from jaxsparse.models.extra import require
from jaxsparse.storage.errors import FileFormatError, PathLike
from jaxsparse.storage.huggingface import refuse_lfs_pointer


def read_text(path: PathLike, encoding: str = "utf-8") -> str:
    """A file's text, with Unix line ends and no byte order mark."""
    advice = "Save it as plain UTF-8 text, or name its encoding, such as --encoding cp1252."
    try:
        text = Path(path).read_text(encoding=encoding)
    except (LookupError, UnicodeError) as error:
        raise FileFormatError(path, f"it is not {encoding} text ({error}). {advice}") from None
    if "\0" in text:
        raise FileFormatError(path, f"it holds NUL bytes, so it is not {encoding} text. {advice}")
    refuse_lfs_pointer(path, text)
    return text.removeprefix("\ufeff")


class Tokenizer:
    """A model's `tokenizer.json`, which never truncates or pads."""

    def __init__(self, path: Path, vocab: int) -> None:
        if not path.is_file():
            raise FileFormatError(path, "it is missing. Save the model's fast tokenizer there.")
        tokenizers, text = require("tokenizers", "Reading text"), read_text(path)
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The package raises nothing narrower.
            raise FileFormatError(path, f"it is not a tokenizer ({error})") from None
        if hasattr(tokenizer, "compile"):  # tokenizers 1.0; `transformers` still pins 0.x
            tokenizer.truncation = tokenizer.padding = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_truncation()
            tokenizer.no_padding()
        self._tokenizer, self._path, self._vocab = tokenizer, path, vocab

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        """The ids of a text. With `special_tokens`, it starts as the model's prompts do."""
        ids = list(self._tokenizer.encode(text, add_special_tokens=special_tokens).ids)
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
