"""The text in a file: plain, or a field of each record in JSON Lines, CSV or TSV."""

import csv
import dataclasses
import itertools
import json
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxsparse.core.messages import counted, some
from jaxsparse.storage.errors import FileFormatError, PathLike, refuse_lfs_pointer

_JSON_LINES = (".jsonl", ".ndjson", ".json")
# Where the comma is the decimal point, spreadsheets write CSV with semicolons.
_DELIMITERS = {".csv": ",;\t", ".tsv": "\t"}
_LONGEST_PIECE = 2**20
_ENCODING_ADVICE = "Save it as plain UTF-8 text, or name its encoding, such as --encoding cp1252."

_Record = tuple[int, dict[str, Any]]
"""A line number, and the fields there."""


def read_text(path: PathLike, encoding: str = "utf-8") -> str:
    """A file's text, with Unix line ends and no byte order mark."""
    return "".join(_decoded(Path(path), encoding))


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A file of text or of records.

    Attributes:
        path: The file. Its extension tells the format, and JSON Lines is also known by its content.
        encoding: Its encoding.
        column: The field of each record that holds the text, if that is not `text`.
    """

    path: Path
    encoding: str = "utf-8"
    column: str | None = None

    def pieces(self) -> Generator[str, None, None]:
        """The text, which is read as it is asked for. Records are joined by blank lines."""
        pieces = _decoded(self.path, self.encoding)
        first = next(pieces, "")
        everything = itertools.chain([first], pieces)
        suffix = self.path.suffix.lower()
        if suffix in _DELIMITERS:
            delimiter = max(_DELIMITERS[suffix], key=first.count)
            yield from self._texts(self._table_records(_lines(everything), delimiter))
        elif suffix in _JSON_LINES or _is_json_object(first):
            yield from self._texts(self._json_records(_lines(everything)))
        elif self.column is not None:
            cause = (
                "it is plain text, so it has no columns. Name it .jsonl, .csv or .tsv if it has."
            )
            raise FileFormatError(self.path, cause)
        else:
            yield from everything

    def _texts(self, records: Iterable[_Record]) -> Iterator[str]:
        column = "text" if self.column is None else self.column
        separator = ""
        for number, record in records:
            # A spreadsheet's header may be "Text".
            names = [name for name in record if name.lower() == column.lower()]
            if column not in record and len(names) != 1:
                fields = some(map(repr, record), 8) or "none"
                raise FileFormatError(
                    self.path,
                    f"line {number} has no field {column!r}. Its fields are {fields}: name the one "
                    "that holds the text with --column.",
                )
            text = record[column if column in record else names[0]]
            if not isinstance(text, str):
                found = json.dumps(text)[:40]
                raise FileFormatError(
                    self.path, f"{column!r} in line {number} is {found}, not text"
                )
            if text:
                yield separator + text
                separator = "\n\n"

    def _json_records(self, lines: Iterable[str]) -> Iterator[_Record]:
        advice = "JSON Lines has one object on each line."
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = f"line {number} is not valid JSON ({getattr(error, 'msg', error)})"
                raise FileFormatError(self.path, f"{cause}. {advice}") from None
            if not isinstance(record, dict):
                raise FileFormatError(self.path, f"line {number} is no JSON object. {advice}")
            yield number, record

    def _table_records(self, lines: Iterable[str], delimiter: str) -> Iterator[_Record]:
        csv.field_size_limit(2**31 - 1)  # The default is less than a long document.
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = (row for row in reader if "".join(row).strip())
        try:
            header = [name.strip() for name in next(rows, [])]
            for row in rows:
                if len(row) != len(header):
                    raise csv.Error(f"it has {counted(len(row), 'field')}, not {len(header)}")
                yield reader.line_num, dict(zip(header, row, strict=True))
        except csv.Error as error:
            cause = f"line {reader.line_num} is not a row of a table ({error}). Check its quotes."
            raise FileFormatError(self.path, cause) from None


def _decoded(path: Path, encoding: str) -> Iterator[str]:
    """A file's lines. A very long one comes in several pieces."""
    try:
        with path.open(encoding=encoding) as file:
            piece = file.readline(_LONGEST_PIECE).removeprefix("\ufeff")
            refuse_lfs_pointer(path, piece[:64].encode(errors="replace"))
            while piece:
                if "\0" in piece:
                    cause = f"it holds NUL bytes, so it is not {encoding} text. {_ENCODING_ADVICE}"
                    raise FileFormatError(path, cause)
                yield piece
                piece = file.readline(_LONGEST_PIECE)
    except (LookupError, UnicodeError) as error:
        reason = getattr(error, "reason", error)  # Its position would count from a buffer's start.
        cause = f"it is not {encoding} text ({reason}). {_ENCODING_ADVICE}"
        raise FileFormatError(path, cause) from None


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    line = ""
    for piece in pieces:
        line += piece
        if line.endswith("\n"):
            yield line
            line = ""
    if line:
        yield line


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
