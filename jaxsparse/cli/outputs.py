"""Output that appears only when all of it is written, and replaces nothing unasked."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jaxsparse.core.messages import some
from jaxsparse.storage.atomic import draft_beside, replacing, sync_folder

NOT_COPIED = (".git", ".cache")
"""Folders that describe the original files, and so would be wrong about their copies."""


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files under a folder. Links are followed, since the Hub's cache is made of them."""
    if folder.resolve() in above:
        raise ValueError(f"{folder} is a link to a folder that holds it, so it cannot be copied.")
    for path in sorted(folder.iterdir()):
        if path.name in NOT_COPIED or path.match(".*.partial"):
            continue
        if path.is_dir():
            yield from files_in(path, (*above, folder.resolve()))
        elif path.is_file():
            yield path
        else:
            raise ValueError(f"{path} is a broken link or a special file, so it cannot be copied.")


def check_free(targets: Sequence[Path], inputs: Iterable[Path], force: bool) -> None:
    """Refuses to write a file twice, over an input, or, without `force`, over anything."""
    protected, seen = {_identity(path) for path in inputs}, set()
    for target in targets:
        if (real := os.path.realpath(target)) in seen:
            raise ValueError(f"{target} would be written twice. Give each output its own name.")
        seen.add(real)
        if target.exists() and _identity(target) in protected:
            raise ValueError(f"{target} is part of the input, which is never overwritten.")
        if target.exists() and not target.is_file():
            raise ValueError(f"{target} exists and is not a file. Name a file.")
        if not _nearest_existing(target.parent).is_dir():
            raise ValueError(
                f"{_nearest_existing(target.parent)} is a file, but a folder is needed."
            )
    if not force and (taken := [str(target) for target in targets if os.path.lexists(target)]):
        raise ValueError(f"{some(taken, 1)} would be overwritten. To allow that, add --force.")


def check_folder(folder: Path, targets: Sequence[Path], force: bool) -> None:
    """Refuses to mix a checkpoint with what a folder already holds."""
    if folder.is_dir() and not force and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty. To write into it all the same, add --force.")
    weights = [*folder.glob("model*.safetensors"), *folder.glob("*.safetensors.index.json")]
    if stale := sorted(path.name for path in set(weights) - set(targets)):
        raise ValueError(
            f"{folder} holds {some(stale)}, which could be loaded in the place of the new weights. "
            "Remove that first, or choose another folder."
        )


class Drafts:
    """Hidden places for output, beside where it will go."""

    def __init__(self) -> None:
        self.roots: dict[Path, Path] = {}

    def reserve(self, target: Path) -> None:
        """Makes room for a file or a whole folder, on the disk where it will be."""
        target = _absolute(target)
        if not any(target.is_relative_to(root) for root in self.roots):
            home = target if target.is_dir() else _nearest_existing(target.parent)
            self.roots[target] = draft_beside(home / target.name) / (target.name or "root")
            self.roots[target].parent.mkdir()

    def path(self, target: Path) -> Path:
        """Where to write `target`, which is or lies in something reserved."""
        target = _absolute(target)
        root = next(root for root in self.roots if target.is_relative_to(root))
        draft = self.roots[root] / target.relative_to(root)
        draft.parent.mkdir(parents=True, exist_ok=True)
        return draft

    def scratch(self) -> Path:
        """A name for a file that is deleted with the drafts."""
        return draft_beside(next(iter(self.roots.values())))

    def copy(self, source: Path, target: Path) -> None:
        """Copies a file's content. Its permissions stay behind: a cache's files are read-only."""
        with replacing(self.path(target)) as draft:
            shutil.copyfile(source, draft)

    def real_name(self, filename: str) -> str:
        """The place that a draft stands for."""
        for root, draft in self.roots.items():
            if Path(filename).is_relative_to(draft):
                return str(root / Path(filename).relative_to(draft))
            if Path(filename) == draft.parent:
                return str(root)
        return filename


@contextlib.contextmanager
def drafting(*targets: Path | None) -> Iterator[Drafts]:
    """Yields drafts of files and folders, and moves them into place if the block succeeds."""
    drafts = Drafts()
    try:
        for target in filter(None, targets):
            drafts.reserve(target)
        yield drafts
        for target, draft in drafts.roots.items():
            _move(draft, target)
    except OSError as error:
        error.filename = error.filename and drafts.real_name(error.filename)
        raise
    finally:
        for draft in drafts.roots.values():
            shutil.rmtree(draft.parent, ignore_errors=True)


def _move(draft: Path, target: Path) -> None:
    """Renames a draft. A folder that exists keeps its other files."""
    if draft.is_dir() and target.is_dir():
        for child in sorted(draft.iterdir()):
            _move(child, target / child.name)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)
        sync_folder(target.parent)


def _absolute(path: Path) -> Path:
    """Resolves the folders, but not a link to a file: that is replaced, and not written through."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def _identity(path: Path) -> tuple[int, int]:
    """Equal for two names of one file, through links or a case-blind disk."""
    status = path.stat()
    return status.st_dev, status.st_ino
