"""The text in a file: plain, or a field of each record in JSON Lines, CSV or TSV."""

import csv
import dataclasses
import itertools
import json
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxsparse.core.messages import counted, some
from jaxsparse.storage.errors import FileFormatError, PathLike, refuse_lfs_pointer

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv")
_DELIMITERS = ",;\t"  # Where the comma is the decimal point, spreadsheets write semicolons.
_FIELDS = ("text", "text_pair", "label", "score")
_LONGEST_PIECE = 2**20
_ENCODING_ADVICE = (
    "Save it as plain UTF-8 text, or name its encoding, such as --encoding cp1252 or utf-16."
)


def read_text(path: PathLike, encoding: str = "utf-8") -> str:
    """A file's text, with Unix line ends and no byte order mark."""
    return "".join(_decoded(Path(path), encoding))


class Record(NamedTuple):
    """A line number, and the fields there."""

    line: int
    fields: dict[str, Any]

    def key(self, name: str) -> str | None:
        """This file's spelling of a field's name: a spreadsheet's header may be "Text pair"."""
        if name in self.fields:
            return name
        keys = [key for key in self.fields if _plain_name(key) == _plain_name(name)]
        return keys[0] if len(keys) == 1 else None

    def get(self, name: str) -> Any:
        """The value of a field, or `None`."""
        key = self.key(name)
        return None if key is None else self.fields[key]


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A file of text or of records.

    Attributes:
        path: The file. Its extension tells the format, or else its first line does.
        encoding: Its encoding.
        column: The field of each record that holds the text, if that is not `text`.
        pair_column: The field that holds an encoder's second text, if that is not `text_pair`.
    """

    path: Path
    encoding: str = "utf-8"
    column: str | None = None
    pair_column: str | None = None

    def has_records(self) -> bool:
        """Whether it is JSON Lines, CSV or TSV. False for a pipe, which can be read only once."""
        return self.path.is_file() and self._open()[1] is not None

    def records(self) -> Iterator[Record]:
        """The records, read as they are asked for. In plain text, each line is a `text`."""
        pieces, records = self._open()
        if records is not None:
            return records
        lines = enumerate(_lines(pieces), 1)
        return (Record(number, {"text": line}) for number, line in lines if line.strip())

    def pieces(self) -> Generator[str, None, None]:
        """The text, which is read as it is asked for. Records are joined by blank lines."""
        pieces, records = self._open()
        if records is None:
            yield from pieces
            return
        separator = ""
        for record in records:
            text, next_separator = self._text_and_separator(record)
            if text:
                yield separator + text
                separator = next_separator

    def text(self, record: Record, name: str | None = None) -> str:
        """A record's text, or another of its fields that must be text. A null is empty."""
        name = name or self.column or "text"
        if record.key(name) is None:
            fields = some(map(repr, record.fields), 8) or "none"
            raise FileFormatError(
                self.path,
                f"line {record.line} has no field {name!r}. Its fields are {fields}: name the one "
                "that holds the text with --column, and an encoder's second text with "
                "--pair-column. A table's first row must name its columns.",
            )
        text = record.get(name)
        if not isinstance(text, str | None):
            found = json.dumps(text)[:40]
            raise FileFormatError(self.path, f"{name!r} in line {record.line} is {found}, not text")
        return text or ""

    def _text_and_separator(self, record: Record) -> tuple[str, str]:
        """A record's text, and what comes between it and the next."""
        return self.text(record), "\n\n"

    def _open(self) -> tuple[Iterator[str], Iterator[Record] | None]:
        """The file's pieces, and the records in them unless it is plain text. Read only one."""
        pieces, ahead = itertools.tee(_decoded(self.path, self.encoding))
        first = next((piece for piece in ahead if piece.strip()), "")
        suffix = self.path.suffix.lower()
        if suffix in _JSON_LINES or (suffix not in _TABLES and _is_json_object(first)):
            return pieces, self._json_records(_lines(pieces))
        delimiter = "\t" if suffix == ".tsv" else max(_DELIMITERS, key=first.count)
        if suffix in _TABLES or self._is_header(first.split(delimiter)):
            return pieces, self._table_records(_lines(pieces), delimiter)
        if self.column is not None or self.pair_column is not None:
            cause = (
                "it is plain text, so it has no columns. Name it .jsonl, .csv or .tsv if it has."
            )
            raise FileFormatError(self.path, cause)
        return pieces, None

    def _is_header(self, cells: list[str]) -> bool:
        """Whether a first line names columns. A spreadsheet saves a table with tabs as .txt."""
        names = [_plain_name(cell.strip().strip('"')) for cell in cells]
        known = {*_FIELDS, _plain_name(self.column or "text")}
        is_prose = any(len(cell.split()) > 2 for cell in cells)
        return len(names) > 1 and not is_prose and not known.isdisjoint(names)

    def _json_records(self, lines: Iterable[str]) -> Iterator[Record]:
        advice = "JSON Lines has one object on each line."
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = f"line {number} is not valid JSON ({getattr(error, 'msg', error)})"
                raise FileFormatError(self.path, f"{cause}. {advice}") from None
            if not isinstance(fields, dict):
                raise FileFormatError(self.path, f"line {number} is no JSON object. {advice}")
            yield Record(number, fields)

    def _table_records(self, lines: Iterable[str], delimiter: str) -> Iterator[Record]:
        csv.field_size_limit(2**31 - 1)  # The default is less than a long document.
        is_bare = delimiter == "\t" and self.path.is_file() and self._has_bare_quotes()
        reader = csv.reader(
            lines,
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
            skipinitialspace=True,
            strict=True,
        )
        rows = (row for row in reader if "".join(row).strip())
        try:
            header = [name.strip() for name in next(rows, [])]
            self._refuse_repeats(header)
            for row in rows:
                if len(row) != len(header):
                    raise csv.Error(f"it has {counted(len(row), 'field')}, not {len(header)}")
                yield Record(reader.line_num, dict(zip(header, row, strict=True)))
        except csv.Error as error:
            raise FileFormatError(
                self.path,
                f"line {reader.line_num} is not a row of a table ({error}). Check its quotes, and "
                "that nothing comes before the row that names the columns.",
            ) from None

    def _refuse_repeats(self, header: list[str]) -> None:
        for name in (self.column or "text", self.pair_column or "text_pair", "label", "score"):
            if header.count(name) > 1:
                raise FileFormatError(self.path, f"two columns are named {name!r}. Rename one.")

    def _has_bare_quotes(self) -> bool:
        """Whether a TSV's quotes are part of its text, as in GLUE, and do not enclose fields."""
        lines = _lines(_decoded(self.path, self.encoding))
        reader = csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True)
        rows = (row for row in reader if "".join(row).strip())
        try:
            tabs = len(next(rows, [])) - 1
            for row in rows:
                whole = "".join(row)
                # Two stray quotes would enclose all the tabs of the rows between them.
                has_merged_rows = 0 < whole.count("\t") == tabs * whole.count("\n")
                if has_merged_rows or len(row) != tabs + 1:
                    return True
        except csv.Error:
            return True
        return False


def _plain_name(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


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
