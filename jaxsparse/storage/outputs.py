"""A command's output files, which appear together or not at all.

They are written into a hidden draft folder. A new folder is then one rename. Into a folder that
exists, or beside a file elsewhere, they move one by one, which needs a lock and a way back.
"""

import contextlib
import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import some
from jaxsparse.storage.atomic import draft_beside, is_draft, status_of, sync_folder

_LOCK_SECONDS = 30


class Outputs:
    """Files that appear together, and replace nothing unasked, nor what was written meanwhile.

    Args:
        files: What may be written. Those that make the rest loadable come last.
        inputs: What is never replaced.
        force: Whether other files may be.
        folder: A folder among whose files some lie. If it is new, it appears whole.
        permitted: For some of the files, and for a new folder, the most permission bits they get.
    """

    def __init__(
        self,
        files: Sequence[Path],
        inputs: Iterable[Path],
        force: bool,
        folder: Path | None = None,
        permitted: Mapping[Path, int] = {},
    ) -> None:
        self._places = {file: _absolute(file) for file in files}
        self._versions = {file: _version(file) for file in files}
        self._permitted = permitted
        self._permitted_folder = permitted.get(folder, 0o777) if folder else 0o777
        self._folder = Path(os.path.realpath(folder)) if folder else None
        self._is_new_folder = folder is not None and not status_of(folder)
        _check_free(files, inputs, force)
        if folder is None or force or self._is_new_folder:
            return
        if not all(map(is_draft, folder.iterdir())):
            raise InputError(f"{folder} is not empty. To write into it all the same, add --force.")

    def check_writable(self) -> None:
        """Makes and removes a draft wherever one will be needed."""
        for folder in {_nearest_folder(place) for place in self._places.values()}:
            draft = draft_beside(folder / "_")
            try:
                draft.mkdir()
            except OSError as error:
                error.filename = str(folder)
                raise
            draft.rmdir()

    @contextlib.contextmanager
    def drafts(self) -> Iterator[dict[Path, Path]]:
        """Yields a hidden place for each file, and moves them all if the block succeeds.

        A file that the block does not write is no part of the output, and its old version goes.
        """
        hidden: dict[Path, Path] = {}  # A private folder for each root.
        drafts: dict[Path, Path] = {}
        moves: dict[Path, Path] = {}
        try:
            for file, place in self._places.items():
                root = self._root(place)
                if root not in hidden:  # On the disk where it will be.
                    hidden[root] = draft_beside(_nearest_folder(root) / (root.name or "_"))
                    hidden[root].mkdir(0o700)
                drafts[file] = hidden[root] / "new" / root.name / place.relative_to(root)
                drafts[file].parent.mkdir(parents=True, exist_ok=True)
                if self._is_new_folder and root == self._folder:
                    moves[hidden[root] / "new" / root.name] = root
                else:
                    moves[drafts[file]] = place
            yield drafts
            self._limit_modes(drafts, moves)
            self._commit(moves, folders={root.parent for root in hidden})
        except OSError as error:  # The caller has never heard of the drafts.
            for name, draft in (drafts | hidden).items():
                if error.filename == str(draft):
                    error.filename = str(name)
            raise
        finally:
            for folder in hidden.values():
                shutil.rmtree(folder, ignore_errors=True)

    def _root(self, place: Path) -> Path:
        """The output folder for a file within it, and otherwise the file itself."""
        if self._folder and self._folder in place.parents:
            return self._folder
        return place

    def _limit_modes(self, drafts: dict[Path, Path], moves: dict[Path, Path]) -> None:
        for file, draft in drafts.items():
            if draft.exists():
                _set_mode(draft, self._places[file], self._permitted.get(file, 0o777))
        for draft, target in moves.items():
            if target == self._folder:
                _set_mode(draft, target, self._permitted_folder)

    def _commit(self, moves: dict[Path, Path], folders: set[Path]) -> None:
        for target in moves.values():
            target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as locks:
            for folder in sorted(folders):
                locks.enter_context(_locked(folder))
            taken = [str(file) for file, old in self._versions.items() if _version(file) != old]
            if taken:
                raise InputError(
                    f"Another program wrote {some(taken, 1)} while this command ran, and that was "
                    "left as it is. Give each command its own output."
                )
            _replace_together(moves)


def _set_mode(draft: Path, target: Path, permitted: int) -> None:
    """Gives a draft the permissions of the file that it replaces, but no more than `permitted`."""
    replaces_a_file = target.is_file() and not target.is_symlink()
    mode = stat.S_IMODE((target if replaces_a_file else draft).stat().st_mode)
    mode &= permitted | stat.S_ISGID  # A shared folder hands that bit down.
    if mode != stat.S_IMODE(draft.stat().st_mode):  # Some file systems refuse every chmod.
        draft.chmod(mode)


def _replace_together(moves: dict[Path, Path]) -> None:
    """Renames drafts so that old and new files are never in place at once, or renames none."""
    aside = {}
    if len(moves) > 1:  # One rename replaces a lone file.
        for target in reversed(moves.values()):
            if _version(target):
                aside[target] = draft_beside(target)
    written = {draft: target for draft, target in moves.items() if draft.exists()}
    with contextlib.ExitStack() as undo:
        for source, target in (aside | written).items():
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
    protected = {(status.st_dev, status.st_ino) for status in map(os.stat, inputs)}
    seen = set()
    for file in files:
        real = os.path.realpath(file)
        if real in seen:
            raise InputError(f"{file} would be written twice. Give each output its own name.")
        seen.add(real)
        status = status_of(file)
        if status and (status.st_dev, status.st_ino) in protected:
            raise InputError(f"{file} is part of the input, which is never overwritten.")
        if status and not stat.S_ISREG(status.st_mode):
            raise InputError(f"{file} exists and is not a file. Name a file.")
        home = next(each for each in (*file.parents, Path.cwd()) if status_of(each))
        if not home.is_dir():
            raise InputError(f"{home} is a file, but a folder is needed.")
    taken = [str(file) for file in files if _version(file)]
    if taken and not force:
        raise InputError(f"{some(taken, 1)} would be overwritten. To allow that, add --force.")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps other commands' renames out of a folder, on systems that can. A kill releases it."""
    if sys.platform == "win32" or not os.access(folder, os.R_OK):
        yield
        return
    deadline = time.monotonic() + _LOCK_SECONDS
    descriptor = os.open(folder, os.O_RDONLY)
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


def _version(path: Path) -> tuple[int, int] | None:
    """What changes when a file or a link is written or replaced."""
    return (path.lstat().st_ino, path.lstat().st_mtime_ns) if os.path.lexists(path) else None


def _absolute(file: Path) -> Path:
    """Resolves the folders, but not a link to a file: that is replaced, and not written through."""
    return Path(os.path.realpath(file.parent), file.name)


def _nearest_folder(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.is_dir())
