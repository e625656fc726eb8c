"""An encoder's examples, from a file."""

import collections
import dataclasses
import warnings
from typing import Any

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, printable, some
from jaxsparse.models.text import Record, TextFile
from jaxsparse.storage.errors import FileFormatError


@dataclasses.dataclass(frozen=True)
class Example:
    """One input of an encoder, and the right answer if that is known.

    Attributes:
        text: The text.
        pair: A second text, as for a cross-encoder.
        label: Its class, by name or index, as the data gives it.
        score: Its score, as the data gives it. Only a comparison reads it and `label`.
        line: Where its file has it, for messages.

    Example:
        >>> js.models.Example("A fine film.", label="positive")
        Example(text='A fine film.', pair=None, label='positive', score=None)
    """

    text: str
    pair: str | None = None
    label: Any = None
    score: Any = None
    line: int | None = dataclasses.field(default=None, repr=False, compare=False)


def read_examples(file: TextFile, most: int | None = None) -> list[Example]:
    """A file's examples, or its first `most`. Plain text has one on each line."""
    if file.pair_column == (file.column or "text"):
        raise InputError("--pair-column names the field of the first text. Name the second's.")
    examples = []
    without_text = []
    other_texts: collections.Counter[str] = collections.Counter()
    for record in file.records():
        example = _example(file, record)
        if example.text:
            examples.append(example)
            other_texts.update(_fields_with_other_text(file, record))
        else:
            without_text.append(record.line)
        if len(examples) == most:
            break
    if not examples:
        raise FileFormatError(file.path, "it holds no text. Give an example on each line or row.")
    _refuse_table_without_header(file, examples)
    _warn(file, without_text, "no text, and will be left out")
    without_pair = [example.line for example in examples if example.pair is None]
    if len(without_pair) < len(examples):
        name = file.pair_column or "text_pair"
        _warn(file, without_pair, f"no {name}, unlike the others, and will be read as one text")
    else:
        _warn_unread(file, [name for name, rows in other_texts.items() if 2 * rows > len(examples)])
    return examples


def _example(file: TextFile, record: Record) -> Example:
    text = file.text(record).strip()
    pair = None
    has_text_pair = record.key("text_pair") is not None and file.column != "text_pair"
    if file.pair_column or has_text_pair:
        pair = file.text(record, file.pair_column or "text_pair").strip() or None
    return Example(text, pair, record.get("label"), record.get("score"), record.line)


def _fields_with_other_text(file: TextFile, record: Record) -> list[str]:
    read = {record.key(name) for name in (file.column or "text", "label", "score")}
    return [name for name, value in record.fields.items() if name not in read and _is_prose(value)]


def _is_prose(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    is_long_without_spaces = len(value) > 8 and not value.isascii()  # As Chinese is.
    return len(value.split()) > 2 or is_long_without_spaces


def _warn_unread(file: TextFile, names: list[str]) -> None:
    if names:
        message = (
            f"{file.path}: the text in {some(map(repr, names))} is not read. If the model takes "
            "pairs, name the second text with --pair-column (in Python, pair_column=)."
        )
        warnings.warn(printable(message), stacklevel=3)


def _refuse_table_without_header(file: TextFile, examples: list[Example]) -> None:
    """Its labels would be read as a part of each text."""
    tabs = {example.text.count("\t") for example in examples}
    if len(examples) > 1 and len(tabs) == 1 and tabs != {0} and not file.has_records():
        raise FileFormatError(
            file.path,
            f"each line has {counted(tabs.pop(), 'tab')}, so it seems to be a table. Name it .tsv, "
            "with a first line that names its columns, such as text and label.",
        )


def _warn(file: TextFile, lines: list[Any], problem: str) -> None:
    if not lines:
        return
    which = f"line {lines[0]} has"
    if len(lines) > 1:
        which = f"line {lines[0]} and {len(lines) - 1:,} more have"
    warnings.warn(printable(f"{file.path}: {which} {problem}."), stacklevel=3)
