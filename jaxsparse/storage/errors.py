"""What readers raise, and the limits that they hold files to."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import printable

PathLike = str | os.PathLike[str]

MAX_BYTES = 64 * 2**30
"""The most that one call loads, unless its `max_bytes` says otherwise."""

MAX_HEADER_BYTES = 100_000_000
"""The longest header, which is also the limit of the safetensors format."""

MAX_AXES = 64
"""NumPy's own limit, so that whatever can be saved can be loaded."""


class FileFormatError(InputError):
    """A file is truncated, corrupted, foreign, too large or from a newer release.

    Attributes:
        path: The file.
        cause: What is wrong with it.

    Example:
        >>> try:
        ...     js.load_masks("masks.txt")
        ... except js.FileFormatError as error:
        ...     print(error.path)
        masks.txt
    """

    def __init__(self, path: PathLike, cause: str) -> None:
        super().__init__(path, cause)
        self.path = Path(path)
        self.cause = cause

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.cause}")


def corrupted(path: Path, detail: str) -> FileFormatError:
    """The error for a file that contradicts itself."""
    return FileFormatError(path, f"the file is corrupted: {detail}")


@contextlib.contextmanager
def as_corruption(path: Path, detail: str) -> Iterator[None]:
    """Names the file in what another library raises for bad bytes, which may be anything."""
    try:
        yield
    except (FileFormatError, MemoryError):
        raise
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise corrupted(path, f"{detail} ({cause:.200})") from error


def truncated(path: Path, size: int, promised: int) -> FileFormatError:
    """The error for a file that ends early."""
    return FileFormatError(
        path, f"the file is truncated: it has {size:,} bytes, and its header needs {promised:,}"
    )


def refuse_lfs_pointer(path: PathLike, start: bytes) -> None:
    """Refuses what a `git clone` without LFS leaves in place of a large file."""
    if start.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer; fetch the real file with `git lfs pull`"
        raise FileFormatError(path, cause)


def check_limit(path: Path, what: str, needed: int, max_bytes: int) -> None:
    """Refuses to load more than the caller allowed."""
    if needed > max_bytes:
        raise FileFormatError(
            path,
            f"{what} would take {needed:,} bytes, over the limit of {max_bytes:,}. "
            "If you trust the file and have the memory, raise max_bytes.",
        )


def is_count(value: Any) -> bool:
    """Whether a value from a header is a whole number that NumPy can index with."""
    return type(value) is int and 0 <= value < 2**58


def parse_shape(path: Path, name: str, value: Any) -> tuple[int, ...]:
    """A shape from a header, checked."""
    if (
        not isinstance(value, list | tuple)
        or len(value) > MAX_AXES
        or not all(map(is_count, value))
        # An axis of length 0 must not hide absurd ones beside it.
        or not is_count(math.prod(max(length, 1) for length in value))
    ):
        raise corrupted(path, f"{name!r} has the impossible shape {value!r:.80}")
    return tuple(value)


def parse_object(path: Path, what: str, text: str | bytes) -> dict[str, Any]:
    """A JSON object from a header, checked."""
    try:
        value = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise corrupted(path, f"{what} is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise corrupted(path, f"{what} is not a JSON object")
    return value


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a key with two values, of which `json` keeps the last."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise InputError(f"the key {key!r} has two different values")
    return result
