"""What the three kinds of file share."""

import collections
import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxsparse.core.host import aligned_empty
from jaxsparse.storage.errors import corrupted, truncated
from jaxsparse.storage.streams import BYTE, LazyArray

RESERVED = "jaxsparse."
"""The start of every key, of an array or of metadata, that jaxsparse adds to a file."""

JSON_STARTS = (b"{", b" ", b"\t", b"\n", b"\r")

_BATCH = 2**24
_QUEUE = 6

_SIGNATURES = {
    b"SQLite format 3\0": "sqlite",
    b"PK\x03\x04": "npz",
    b"PK\x05\x06": "npz",
    **{bytes([0x80, protocol]): "a pickle, which is never opened" for protocol in range(2, 6)},
}


@dataclasses.dataclass(frozen=True)
class Container:
    """An open file."""

    path: Path
    arrays: dict[str, LazyArray]
    metadata: dict[str, str]


def recognise(start: bytes) -> str | None:
    """The kind of a file, or a description of a foreign one, from its first bytes."""
    # A safetensors file opens with its header's length, which can look like any short signature.
    if start[4:8] == b"\0\0\0\0" and start[8:9] in JSON_STARTS:
        return "safetensors"
    for signature, what in _SIGNATURES.items():
        if start.startswith(signature):
            return what
    return None


def size_of(file: BinaryIO) -> int:
    """The length of an open file."""
    return os.fstat(file.fileno()).st_size


def bytes_at(path: Path, file: BinaryIO, offset: int) -> Callable[[int, int], np.ndarray]:
    """A reader of byte ranges, counted from `offset`."""

    # Not a memory map: that kills the process if the file shrinks, and is charged to it in full.
    def read(start: int, stop: int) -> np.ndarray:
        data = aligned_empty((stop - start,), BYTE)
        file.seek(offset + start)
        if file.readinto(data) != data.size:  # type: ignore[attr-defined]
            raise truncated(path, size_of(file), offset + stop)
        return data

    return read


def write_behind(file: BinaryIO, chunks: Iterable[np.ndarray]) -> None:
    """Writes chunks on a thread, so that the disk works while the next ones are made."""
    sent = file.tell()

    def write(chunk: np.ndarray) -> None:
        nonlocal sent
        file.write(chunk.data)
        if sys.platform == "linux" and file.tell() - sent >= _BATCH:
            # This starts the transfer, all of which would otherwise wait for the final sync.
            with contextlib.suppress(OSError):
                os.posix_fadvise(file.fileno(), sent, file.tell() - sent, os.POSIX_FADV_DONTNEED)
            sent = file.tell()

    pending: collections.deque[Future[None]] = collections.deque()
    with ThreadPoolExecutor(1) as thread:
        for chunk in chunks:
            pending.append(thread.submit(write, chunk))
            if len(pending) > _QUEUE:
                pending.popleft().result()
        for future in pending:
            future.result()


def parse_metadata(path: Path, value: Any) -> dict[str, str]:
    """Metadata from a header, checked."""
    if not isinstance(value, dict) or not all(
        isinstance(text, str) for item in value.items() for text in item
    ):
        raise corrupted(path, "its metadata is not a table of strings")
    return value
