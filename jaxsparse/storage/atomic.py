"""Writing a file so that it appears whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxsparse.storage.errors import PathLike


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place once the block has succeeded.

    As with `open(path, "w")`, a symbolic link is followed and the old file's permissions stay.
    """
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder; name a file", os.fspath(path))
    if status_of(path) and not target.is_file():
        raise OSError(errno.EINVAL, "Only an ordinary file can be replaced", os.fspath(path))
    draft = draft_beside(target)
    try:
        # The new content of a private file is private too, even in a draft that a kill leaves.
        mode = (target.stat().st_mode & 0o666) | 0o600 if target.exists() else 0o666
        draft.touch(mode, exist_ok=False)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = os.fspath(path)  # The caller has never heard of the draft.
        raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    sync_folder(target.parent)


def status_of(path: PathLike) -> os.stat_result | None:
    """None if nothing is there. Unlike `exists`, it does not take a loop of links for nothing."""
    try:
        return Path(path).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_draft(path: Path) -> bool:
    """Whether a name is that of something that a killed writer may have left."""
    return path.match(".*.partial")


def draft_beside(target: Path) -> Path:
    """An unused name in the folder of `target`, since a rename is atomic only within a disk."""
    return target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.partial")


def sync_folder(folder: Path) -> None:
    """Makes a rename in `folder` outlive a power cut, on systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
