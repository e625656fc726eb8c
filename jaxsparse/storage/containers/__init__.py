"""The kinds of file that hold named arrays and some text: safetensors, npz and SQLite."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from jaxsparse.core.errors import InputError
from jaxsparse.storage.atomic import replacing
from jaxsparse.storage.containers import npz_file, safetensors_file, sqlite_file
from jaxsparse.storage.containers.common import Container, recognise
from jaxsparse.storage.errors import MAX_HEADER_BYTES, FileFormatError, PathLike, refuse_lfs_pointer
from jaxsparse.storage.streams import ChunkedArray

__all__ = ["Container", "check_kind", "kind_of", "open_container", "write_container"]

_MODULES = {"safetensors": safetensors_file, "npz": npz_file, "sqlite": sqlite_file}
_ALIASES = {"sqlite3": "sqlite", "db": "sqlite"}


def kind_of(path: PathLike, kind: str | None = None) -> str:
    """The kind of file that `kind` names, or else the extension of `path`."""
    name = str(Path(path).suffix if kind is None else kind).lower().removeprefix(".")
    name = _ALIASES.get(name, name)
    if name in _MODULES:
        return name
    if kind is not None:
        raise InputError(f"kind={kind!r} is unknown. Use 'safetensors', 'npz' or 'sqlite'.")
    raise FileFormatError(
        path,
        "the extension does not tell the kind of file. Use .safetensors, .npz or .sqlite, or "
        "pass kind='safetensors', 'npz' or 'sqlite'.",
    )


@contextlib.contextmanager
def open_container(path: PathLike, kind: str) -> Iterator[Container]:
    """Reads and checks a file's header. Its arrays can be read until the block ends."""
    path = Path(path)
    # A larger buffer would read far past each of the short runs that make up a shard.
    with path.open("rb", buffering=512) as file:
        check_kind(path, file.read(64), kind)
        with _MODULES[kind].read(path, file) as container:
            yield container


def check_kind(path: Path, start: bytes, kind: str) -> None:
    """Refuses a file whose first bytes show that it is something else."""
    if not start:
        raise FileFormatError(path, "the file is empty")
    refuse_lfs_pointer(path, start)
    found = recognise(start)
    if found not in (kind, None):
        what = f"a file of the kind {found!r}" if found in _MODULES else found
        raise FileFormatError(path, f"expected a file of the kind {kind!r}, but this is {what}")


def write_container(
    path: PathLike,
    kind: str,
    arrays: Mapping[str, ChunkedArray],
    metadata: Callable[[], Mapping[str, str]] = dict,
) -> None:
    """Writes a file atomically, one array at a time.

    `metadata` is asked again after the arrays, so that it can hold their checksums. Its length
    must not change.
    """
    length = len(json.dumps(dict(metadata())))
    if length > MAX_HEADER_BYTES:
        raise InputError(
            f"The metadata would take {length:,} bytes, over the {MAX_HEADER_BYTES:,} that a "
            "reader accepts. Save the arrays in several files."
        )
    if kind == "sqlite":
        sqlite_file.refuse_to_replace_foreign(Path(path))
    with replacing(path) as draft:
        _MODULES[kind].write(draft, arrays, metadata)
