"""An encoder's examples, from a file."""

import dataclasses
import warnings
from typing import Any

from jaxsparse.core.messages import counted, printable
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
    examples = []
    without_text = []
    for record in file.records():
        example = _example(file, record)
        if example.text:
            examples.append(example)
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
        _warn(file, without_pair, "no text_pair, unlike the others, and will be read as one text")
    return examples


def _example(file: TextFile, record: Record) -> Example:
    text = file.text(record).strip()
    pair = None
    if record.get("text_pair") is not None and file.column != "text_pair":
        pair = file.text(record, "text_pair").strip() or None
    return Example(text, pair, record.get("label"), record.get("score"), record.line)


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
