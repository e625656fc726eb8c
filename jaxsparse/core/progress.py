"""Progress of everything that takes a while: a bar if one can be drawn, and else log lines."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Iterator
from typing import Protocol

import rich.console
import rich.progress
import rich.table

from jaxsparse.core.messages import printable

LOG_SECONDS = 5.0
"""The time between two lines of progress, where no bar can be drawn."""

_log = logging.getLogger("jaxsparse.progress")


class Advance(Protocol):
    """Reports that `count` more is done, and with a `note`, what is being worked on now."""

    def __call__(self, count: int = 1, note: str | None = None) -> None: ...


def no_progress(count: int = 1, note: str | None = None) -> None:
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
    title: str, total: int, quiet: bool = False, *, in_bytes: bool = False
) -> Iterator[Advance]:
    """Draws a bar on standard error, in a terminal or a notebook. Yields the function to report to.

    Elsewhere, it logs a line now and then to `jaxsparse.progress`, at the level `INFO`.

    Args:
        title: What is being done.
        total: How much there is to do.
        quiet: Whether to show nothing.
        in_bytes: Whether the counts are bytes.
    """
    if quiet:
        yield no_progress
        return
    console = rich.console.Console(stderr=True)
    if not (console.is_interactive or console.is_jupyter):
        yield _log_lines(printable(title), total)
        return
    last = rich.table.Column(no_wrap=True, ratio=1)
    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TaskProgressColumn(),
        rich.progress.DownloadColumn() if in_bytes else rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        rich.progress.TextColumn("{task.fields[note]}", markup=False, table_column=last),
        console=console,
        transient=True,
        expand=True,
        refresh_per_second=2,
        speed_estimate_period=3600,  # One layer can take minutes.
        redirect_stdout=sys.stdout.isatty(),  # Or what is printed meanwhile would miss its file.
    ) as bar:
        task = bar.add_task(printable(title), total=total, note="")
        bar.advance(task, 0)  # The estimate needs two samples.

        def advance(count: int = 1, note: str | None = None) -> None:
            bar.advance(task, count)
            if note is not None:
                bar.update(task, note=printable(note))

        yield advance


def _log_lines(title: str, total: int) -> Advance:
    done = 0
    start = time.monotonic()
    last_line = start

    def advance(count: int = 1, note: str | None = None) -> None:
        nonlocal done, last_line
        done += count
        if time.monotonic() - last_line < LOG_SECONDS:
            return
        last_line = time.monotonic()
        line = f"{title}: {done / max(total, 1):.0%}"
        if done:
            seconds_left = round((last_line - start) * max(total - done, 0) / done)
            line += f", {datetime.timedelta(seconds=seconds_left)} left"
        if note:
            line += f" {printable(note)}"
        _log.info("%s", line)

    return advance
