"""Progress of everything that takes a while: a bar if one can be drawn, and else log lines."""

import contextlib
import datetime
import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Protocol

import rich.console
import rich.progress
import rich.table

from jaxsparse.core.messages import printable

LOG_SECONDS = 5.0
"""The time between two lines of progress, where no bar can be drawn."""

_FEWEST_SECONDS = 1.0

_log = logging.getLogger("jaxsparse.progress")


class Advance(Protocol):
    """Reports that `count` more is done, and with a `note`, what is being worked on now.

    Work that is `restored` from an earlier run says nothing about the time that the rest takes.
    """

    def __call__(self, count: int = 1, note: str | None = None, restored: bool = False) -> None: ...


def no_progress(count: int = 1, note: str | None = None, restored: bool = False) -> None:
    """The `Advance` that reports to nobody."""


@contextlib.contextmanager
def logged_progress() -> Iterator[None]:
    """Within this block, the log lines of progress go to standard error, as a command's do."""
    handler = logging.StreamHandler()
    level = _log.level
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    try:
        yield
    finally:
        _log.setLevel(level)
        _log.removeHandler(handler)


@contextlib.contextmanager
def progress(
    title: str, total: int, quiet: bool = False, *, in_bytes: bool = False, cycle: int = 1
) -> Iterator[Advance]:
    """Draws a bar on standard error, in a terminal or a notebook. Yields the function to report to.

    Elsewhere, it logs a line now and then to `jaxsparse.progress`, at the level `INFO`.

    Args:
        title: What is being done.
        total: How much there is to do.
        quiet: Whether to show nothing.
        in_bytes: Whether the counts are bytes.
        cycle: The count after which steps of unequal cost repeat, such as the layers of a block.
    """
    if quiet:
        yield no_progress
        return
    estimate = _Estimate(total, cycle)
    console = rich.console.Console(stderr=True)
    if not (console.is_interactive or console.is_jupyter):
        yield _log_lines(printable(title), estimate)
        return
    last = rich.table.Column(no_wrap=True, ratio=1)
    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TaskProgressColumn(),
        rich.progress.DownloadColumn() if in_bytes else rich.progress.MofNCompleteColumn(),
        rich.progress.TextColumn("{task.fields[left]}", style="progress.remaining"),
        rich.progress.TextColumn("{task.fields[note]}", markup=False, table_column=last),
        console=console,
        transient=True,
        expand=True,
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),  # Or what is printed meanwhile would miss its file.
    ) as bar:
        task = bar.add_task(printable(title), total=total, note="", left="")

        def advance(count: int = 1, note: str | None = None, restored: bool = False) -> None:
            estimate.add(count, restored)
            bar.update(task, advance=count, left=estimate.time_left())
            if note is not None:
                bar.update(task, note=printable(note))

        yield advance


def layers_per_block(paths: Iterable[str]) -> int:
    """The `cycle` of a pass through these layers. A path's first number is that of its block.

    >>> layers_per_block(["h/0/fc1", "h/0/fc2", "h/1/fc1", "h/1/fc2"])
    2
    """
    return max(len({re.sub(r"\d+", "", path, count=1) for path in paths}), 1)


class _Estimate:
    """The time left, at the pace since the first cycle. That one is spent compiling."""

    def __init__(self, total: int, cycle: int) -> None:
        self.total = total
        self.done = 0
        self._cycle = cycle
        self._start_count = cycle
        self._start_time: float | None = None
        self._seconds = 0.0

    def add(self, count: int, restored: bool) -> None:
        if not count:
            return
        self.done += count
        if restored:
            self._start_count = self.done + self._cycle
            self._start_time = None
        elif self._start_time is not None:
            self._seconds = time.monotonic() - self._start_time
        elif self.done >= self._start_count:
            self._start_count = self.done
            self._start_time = time.monotonic()

    def time_left(self) -> str:
        """Empty until a whole cycle has been timed, for long enough to even out hiccups."""
        timed = self.done - self._start_count
        is_early = self._seconds < _FEWEST_SECONDS and self.done < self.total
        if timed < self._cycle or is_early:
            return ""
        seconds = round(self._seconds * max(self.total - self.done, 0) / timed)
        return f"{datetime.timedelta(seconds=seconds)} left"


def _log_lines(title: str, estimate: _Estimate) -> Advance:
    last_line = time.monotonic()

    def advance(count: int = 1, note: str | None = None, restored: bool = False) -> None:
        nonlocal last_line
        estimate.add(count, restored)
        if time.monotonic() - last_line < LOG_SECONDS:
            return
        last_line = time.monotonic()
        line = f"{title}: {estimate.done / max(estimate.total, 1):.0%}"
        if estimate.time_left():
            line += f", {estimate.time_left()} in this stage"
        if note:
            line += f" ({printable(note)})"
        _log.info("%s", line)

    return advance
