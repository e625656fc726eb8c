"""The results of a long run's steps, kept on disk so that the same run can go on from them.

Within `saving_steps(folder)`, each `next_step(name).result(compute)` is computed once, in whichever
run first gets that far. Elsewhere it just computes. Steps are known by their order, so a run must
ask for the same ones every time, and give all that decides them to `check_same` beforehand.
"""

import contextlib
import contextvars
import dataclasses
import hashlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import printable, some
from jaxsparse.storage.atomic import is_draft, status_of
from jaxsparse.storage.errors import FileFormatError, PathLike
from jaxsparse.storage.step_files import read_step, write_step
from jaxsparse.storage.streams import raw_bytes

INTERIM_SECONDS = 120.0
"""The least time between two saves of an unfinished step."""

_WORK_PER_SAVE = 20
"""The work between two such saves takes at least this many times as long as saving."""

_OWN_NAMES = ("[0-9]*.step", "[0-9]*.interim", ".[0-9]*.partial")
_Result = TypeVar("_Result")
_log = logging.getLogger("jaxsparse.progress")


@dataclasses.dataclass
class _Run:
    """The folder, the digests of what decides the results, and how many steps were asked for."""

    folder: Path
    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    steps: int = 0

    def path(self, number: int) -> Path:
        return self.folder / f"{number:05}.step"


_run = contextvars.ContextVar[_Run | None]("saved_steps", default=None)


@contextlib.contextmanager
def saving_steps(folder: PathLike | None) -> Iterator[None]:
    """Within this block, steps are saved in `folder`, which is made for the first. None saves none.

    >>> for attempt in (1, 2):
    ...     with saving_steps("run.partial"):
    ...         print(next_step("first").result(lambda: attempt))
    1
    1
    >>> remove_steps("run.partial")
    """
    run = None if folder is None else _Run(Path(folder))
    earlier = [] if run is None else _own_files(run.folder)
    for path in filter(is_draft, earlier):  # A kill left them.
        path.unlink()
    token = _run.set(run)
    try:
        yield
    except InputError as error:
        # The same run would be refused again, and its steps would stand in a corrected one's way.
        if run is not None and not earlier and not isinstance(error, FileFormatError):
            remove_steps(run.folder)
        raise
    finally:
        _run.reset(token)


def remove_steps(folder: PathLike) -> None:
    """Removes the folder of `saving_steps`, once the run's result is safe."""
    folder = Path(folder)
    for path in reversed(_own_files(folder)):
        path.unlink()
    if folder.is_dir() and not folder.is_symlink():
        folder.rmdir()


def check_same(what: str, value: Any) -> None:
    """Makes the later steps refuse what was saved with another value.

    Args:
        what: Its name, for the message.
        value: A tree. Arrays count by their bytes, and other leaves by their `repr`.
    """
    run = _run.get()
    if run is None:
        return
    digest = hashlib.sha256(run.digests.get(what, "").encode())
    for path, leaf in jax.tree.leaves_with_path(value):
        digest.update(jax.tree_util.keystr(path).encode())
        if isinstance(leaf, np.ndarray | jax.Array):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode())
            digest.update(raw_bytes(np.asarray(leaf)).data)
        else:
            digest.update(repr(leaf).encode())
    run.digests[what] = digest.hexdigest()


def steps_saved() -> int:
    """How many of the coming steps are saved, so that a loop need not prepare for them."""
    run = _run.get()
    count = 0
    while run is not None and run.path(run.steps + count).exists():
        count += 1
    return count


def next_step(name: str) -> "Step":
    """The run's next step."""
    run = _run.get()
    if run is None:
        return Step(None, {})
    run.steps += 1
    return Step(run.path(run.steps - 1), run.digests | {"order of steps": name})


class Step:
    """One step of a run. With no path, nothing is saved.

    Its values are trees of dicts, lists, arrays, numbers, strings and None. Read back, they have
    NumPy arrays, and lists for tuples.

    Attributes:
        is_saved: Whether an earlier run finished it.
    """

    def __init__(self, path: Path | None, digests: dict[str, str]) -> None:
        self.is_saved = path is not None and path.exists()
        self._path = path
        self._digests = digests
        self._next_save = time.monotonic() + INTERIM_SECONDS

    def result(self, compute: Callable[[], _Result]) -> _Result:
        """The saved result, or else that of `compute`, within which no other step is saved."""
        if self._path is None:
            return compute()
        if self.is_saved:
            return self._read(self._path)
        with saving_steps(None):
            value = compute()
        self._write(self._path, value)
        _interim(self._path).unlink(missing_ok=True)
        return value

    def interim(self) -> Any:
        """The latest value of `save_interim` in an earlier run, or None."""
        if self._path is None or not _interim(self._path).exists():
            return None
        return self._read(_interim(self._path))

    def save_interim(self, value: Any) -> None:
        """Saves how far a long step has come, if the last time was long enough ago."""
        start = time.monotonic()
        if self._path is None or start < self._next_save:
            return
        self._write(_interim(self._path), value)
        end = time.monotonic()
        self._next_save = end + max(INTERIM_SECONDS, _WORK_PER_SAVE * (end - start))

    def _write(self, path: Path, value: Any) -> None:
        # It holds weights and the user's text, so it is its maker's alone.
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_step(path, {"digests": self._digests, "value": value})

    def _read(self, path: Path) -> Any:
        folder = path.parent
        try:
            saved = read_step(path)
        except FileFormatError as error:
            raise FileFormatError(path, f"{error.cause}. Remove {folder} to start anew.") from None
        for what in self._digests | saved["digests"]:
            if saved["digests"].get(what) != self._digests.get(what):
                raise FileFormatError(
                    folder,
                    f"it holds the progress of a run that differs in its {what}. Repeat that run "
                    "to go on with it, or remove the folder to start anew.",
                )
        if int(path.stem) == 0:
            _log.info("Going on from the progress in %s", printable(str(folder)))
        return saved["value"]


def _interim(path: Path) -> Path:
    return path.with_suffix(".interim")


def _own_files(folder: Path) -> list[Path]:
    """The folder's files. One that holds anything else is refused, since it would be removed."""
    if not status_of(folder):
        return []
    paths = sorted(folder.iterdir()) if folder.is_dir() else [folder]
    foreign = [path.name for path in paths if not any(map(path.match, _OWN_NAMES))]
    if foreign or not folder.is_dir():
        message = f"{folder} is the place for saved progress, but {some(foreign)} is not that."
        raise InputError(printable(f"{message} Move it away, or choose another name."))
    return paths
