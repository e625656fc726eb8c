"""SQLite databases of byte arrays, cut into rows so that none meets the limit on a blob."""

import contextlib
import errno
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxsparse.storage.containers.common import Container, parse_metadata, recognise, size_of
from jaxsparse.storage.errors import (
    MAX_HEADER_BYTES,
    FileFormatError,
    corrupted,
    is_count,
    truncated,
)
from jaxsparse.storage.streams import BYTE, ChunkedArray, LazyArray, in_multiples, spans

APPLICATION_ID = b"JXSP"
CHUNK = 2**18

_TABLES = (
    "CREATE TABLE metadata (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE arrays (key TEXT PRIMARY KEY, size INTEGER NOT NULL)",
    "CREATE TABLE chunks (key TEXT, number INTEGER, data BLOB NOT NULL, PRIMARY KEY (key, number))",
)


@contextlib.contextmanager
def read(path: Path, file: BinaryIO) -> Iterator[Container]:
    """Checks the database's header, tables and sizes against the file."""
    _check_header(path, file)
    # Stores are replaced and never edited, so no lock or journal is needed, nor a writable folder.
    address = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
    with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_HEADER_BYTES)

        def query(statement: str, *values: Any) -> list[Any]:
            with _as_corruption(path):
                return database.execute(statement, values).fetchall()

        # A view in place of a table would run the file's own SQL.
        if not {(table,) for table in _TABLES} <= set(query("SELECT sql FROM sqlite_master")):
            raise FileFormatError(
                path, "its tables are corrupted, or it is from a newer release of jaxsparse"
            )
        sizes = dict(query("SELECT key, size FROM arrays"))
        if not all(isinstance(key, str) and is_count(size) for key, size in sizes.items()):
            raise corrupted(path, "its list of arrays cannot be read")
        if sum(sizes.values()) > size_of(file):
            raise corrupted(path, f"it claims {sum(sizes.values()):,} bytes, more than it holds")
        metadata = parse_metadata(path, dict(query("SELECT key, value FROM metadata")))
        if not metadata:
            raise corrupted(path, "its metadata is gone")
        arrays = {key: _chunked(path, database, key, size) for key, size in sizes.items()}
        yield Container(path, arrays, metadata)


@contextlib.contextmanager
def _as_corruption(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
        raise corrupted(path, f"SQLite cannot read it ({error!s:.200})") from error


def _check_header(path: Path, file: BinaryIO) -> None:
    file.seek(0)
    header = file.read(100)
    size = size_of(file)
    if recognise(header) != "sqlite":
        raise FileFormatError(path, "this is not an SQLite database, or its start is corrupted")
    if len(header) < 100:
        raise truncated(path, size, 100)
    if header[68:72] != APPLICATION_ID:
        raise FileFormatError(path, "this SQLite database is not a jaxsparse mask store")
    page = int.from_bytes(header[16:18])
    promised = (65536 if page == 1 else page) * int.from_bytes(header[28:32])
    if size < promised:
        raise truncated(path, size, promised)


def _chunked(path: Path, database: sqlite3.Connection, key: str, size: int) -> LazyArray:
    def part(number: int, start: int, stop: int) -> bytes:
        find = "SELECT rowid FROM chunks WHERE key = ? AND number = ?"
        match database.execute(find, (key, number)).fetchall():
            case [(int(row),)]:
                # Unlike a query, this fetches only the pages that hold the part.
                with database.blobopen("chunks", "data", row, readonly=True) as blob:
                    if len(blob) == min(CHUNK, size - number * CHUNK):
                        blob.seek(max(start, 0))
                        return blob.read(stop - max(start, 0))
        raise corrupted(path, f"chunk {number} of {key!r} is missing or has the wrong length")

    def read(start: int, stop: int) -> np.ndarray:
        numbers = range(start // CHUNK, -(-stop // CHUNK)) if start < stop else ()
        with _as_corruption(path):
            parts = [part(n, start - n * CHUNK, stop - n * CHUNK) for n in numbers]
        return np.frombuffer(b"".join(parts), BYTE)

    return LazyArray((size,), BYTE, read)


def refuse_to_replace_foreign(path: Path) -> None:
    """Protects another program's database from a caller who meant to add masks to it."""
    if path.is_file():
        with path.open("rb") as file:
            header = file.read(100)
        if recognise(header) == "sqlite" and header[68:72] != APPLICATION_ID:
            raise FileFormatError(
                path,
                "this SQLite database is not a jaxsparse mask store, and saving would replace all "
                "of it. Choose another file.",
            )


def write(
    path: Path, arrays: Mapping[str, ChunkedArray], metadata: Callable[[], Mapping[str, str]]
) -> None:
    """Fills an empty database."""
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            # The file is a draft until it is whole, and is synced then.
            database.execute("PRAGMA journal_mode = OFF")
            database.execute("PRAGMA synchronous = OFF")
            # This adds a map of the pages, without which a seek in a blob reads all before it.
            database.execute("PRAGMA auto_vacuum = FULL")
            database.execute(f"PRAGMA application_id = {int.from_bytes(APPLICATION_ID)}")
            for table in _TABLES:
                database.execute(table)
            for key, array in arrays.items():
                database.execute("INSERT INTO arrays VALUES (?, ?)", (key, array.nbytes))
                database.executemany("INSERT INTO chunks VALUES (?, ?, ?)", _rows(key, array))
            database.executemany("INSERT INTO metadata VALUES (?, ?)", metadata().items())
            database.commit()
    except sqlite3.OperationalError as error:
        full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
        raise OSError(errno.ENOSPC if full else errno.EIO, f"SQLite: {error}") from error


def _rows(key: str, array: ChunkedArray) -> Iterator[tuple[str, int, memoryview]]:
    pieces = in_multiples(array.as_bytes(), CHUNK)
    chunks = (piece.data[i:j] for piece in pieces for i, j in spans(0, piece.size, CHUNK))
    return ((key, number, chunk) for number, chunk in enumerate(chunks))
