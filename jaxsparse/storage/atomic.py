"""Writing files so that they appear whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxsparse.core.messages import some
from jaxsparse.storage.errors import PathLike

_LOCK_SECONDS = 30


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
        draft.touch(target.stat().st_mode & 0o666 | 0o600 if target.exists() else 0o666, False)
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


class Outputs:
    """Files that appear together, and replace nothing unasked, nor what was written meanwhile.

    Args:
        files: What will be written. Those that make the rest loadable come last.
        inputs: What is never replaced.
        force: Whether other files may be.
        folder: A folder among whose files some lie. If it is new, it appears whole.
    """

    def __init__(
        self, files: Sequence[Path], inputs: Iterable[Path], force: bool, folder: Path | None = None
    ) -> None:
        self._files = {file: _absolute(file) for file in files}
        self._versions = {file: _version(file) for file in files}
        self._folder = folder and Path(os.path.realpath(folder))
        self._new_folder = folder is not None and not status_of(folder)
        _check_free(files, inputs, force)
        if (
            folder
            and not force
            and not self._new_folder
            and not all(map(is_draft, folder.iterdir()))
        ):
            raise ValueError(f"{folder} is not empty. To write into it all the same, add --force.")

    def check_writable(self) -> None:
        """Makes and removes a draft wherever one will be needed."""
        for folder in {_nearest_folder(place) for place in self._files.values()}:
            draft = draft_beside(folder / "_")
            try:
                draft.mkdir()
            except OSError as error:
                error.filename = str(folder)
                raise
            draft.rmdir()

    @contextlib.contextmanager
    def drafts(self) -> Iterator[dict[Path, Path]]:
        """Yields a hidden place for each file, and moves them all if the block succeeds."""
        roots: dict[Path, Path] = {}  # The draft of the folder, and of each file outside it.
        drafts: dict[Path, Path] = {}
        moves: dict[Path, Path] = {}
        try:
            for file, place in self._files.items():
                root = self._folder if self._folder and self._folder in place.parents else place
                if root not in roots:  # On the disk where it will be, and for no one else to read.
                    roots[root] = draft_beside(_nearest_folder(root) / (root.name or "_")) / "new"
                    roots[root].parent.mkdir(0o700)
                    roots[root] /= root.name
                drafts[file] = roots[root] / place.relative_to(root)
                drafts[file].parent.mkdir(parents=True, exist_ok=True)
                moves |= {roots[root]: root} if self._new_folder else {drafts[file]: place}
            yield drafts
            self._commit(moves, {root.parent for root in roots})
        except OSError as error:  # The caller has never heard of the drafts.
            names = {str(draft): str(file) for file, draft in drafts.items()}
            hidden = {str(draft.parents[1]): str(root) for root, draft in roots.items()}
            error.filename = (names | hidden).get(error.filename, error.filename)
            raise
        finally:
            for draft in roots.values():
                shutil.rmtree(draft.parents[1], ignore_errors=True)

    def _commit(self, moves: dict[Path, Path], folders: set[Path]) -> None:
        for target in moves.values():
            target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as locks:
            for folder in sorted(folders):
                locks.enter_context(_locked(folder))
            if taken := [
                str(file) for file, old in self._versions.items() if _version(file) != old
            ]:
                raise ValueError(
                    f"Another program wrote {some(taken, 1)} while this command ran, and that was "
                    "left as it is. Give each command its own output."
                )
            _replace_together(moves)


def _replace_together(moves: dict[Path, Path]) -> None:
    """Renames drafts so that old and new files are never in place at once, or renames none."""
    for draft, target in moves.items():
        if target.is_file() and not target.is_symlink():
            shutil.copymode(target, draft)
    old = [target for target in reversed(moves.values()) if len(moves) > 1 and _version(target)]
    aside = {target: draft_beside(target) for target in old}
    with contextlib.ExitStack() as undo:
        for source, target in [*aside.items(), *moves.items()]:
            if len(moves) > 1:
                undo.callback(_move_back, source, target)
            source.replace(target)
        undo.pop_all()
    for folder in {target.parent for target in moves.values()}:
        sync_folder(folder)
    for path in aside.values():
        path.unlink()


def _move_back(source: Path, target: Path) -> None:
    if not os.path.lexists(source):
        target.replace(source)


def _check_free(files: Sequence[Path], inputs: Iterable[Path], force: bool) -> None:
    """Refuses to write a file twice, over an input, or, without `force`, over anything."""
    protected, seen = {(s.st_dev, s.st_ino) for s in map(os.stat, inputs)}, set()
    for file in files:
        if (real := os.path.realpath(file)) in seen:
            raise ValueError(f"{file} would be written twice. Give each output its own name.")
        seen.add(real)
        if (status := status_of(file)) and (status.st_dev, status.st_ino) in protected:
            raise ValueError(f"{file} is part of the input, which is never overwritten.")
        if status and not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{file} exists and is not a file. Name a file.")
        if not (home := next(filter(status_of, (*file.parents, Path.cwd())))).is_dir():
            raise ValueError(f"{home} is a file, but a folder is needed.")
    if not force and (taken := [str(file) for file in files if _version(file)]):
        raise ValueError(f"{some(taken, 1)} would be overwritten. To allow that, add --force.")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps other commands' renames out of a folder, on systems that can. A kill releases it."""
    if sys.platform == "win32" or not os.access(folder, os.R_OK):
        yield
        return
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _LOCK_SECONDS
    try:
        while _is_locked(descriptor):
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "Another program has locked it", str(folder))
            time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)


def _is_locked(descriptor: int) -> bool:
    """Takes the lock, unless another has it. NFS locks no folder, for anybody."""
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def status_of(path: PathLike) -> os.stat_result | None:
    """None if nothing is there. Unlike `exists`, it does not take a loop of links for nothing."""
    try:
        return Path(path).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _version(path: Path) -> tuple[int, int] | None:
    """What changes when a file or a link is written or replaced."""
    return (path.lstat().st_ino, path.lstat().st_mtime_ns) if os.path.lexists(path) else None


def _absolute(file: Path) -> Path:
    """Resolves the folders, but not a link to a file: that is replaced, and not written through."""
    return Path(os.path.realpath(file.parent), file.name)


def _nearest_folder(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.is_dir())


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
