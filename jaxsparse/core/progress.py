"""The progress bar of everything that takes a while."""

import contextlib
import contextvars
import datetime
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

_logged = contextvars.ContextVar("logged", default=False)


class Advance(Protocol):
    """Reports that `count` more is done, and with a `note`, what is being worked on now."""

    def __call__(self, count: int = 1, note: str | None = None) -> None: ...


@contextlib.contextmanager
def logged_progress() -> Iterator[None]:
    """Within this block, all progress is as with `log=True`. A library alone stays out of logs."""
    token = _logged.set(True)
    try:
        yield
    finally:
        _logged.reset(token)


@contextlib.contextmanager
def progress(
    title: str, total: int, quiet: bool = False, *, log: bool = False, in_bytes: bool = False
) -> Iterator[Advance]:
    """Draws a bar on standard error, in a terminal or a notebook. Yields the function to report to.

    Args:
        title: What is being done.
        total: How much there is to do.
        quiet: Whether to show nothing.
        log: Whether to print a line now and then where no bar can be drawn.
        in_bytes: Whether the counts are bytes.
    """
    console = rich.console.Console(stderr=True)
    if quiet or not (console.is_interactive or console.is_jupyter):
        yield _logger(printable(title), total, silent=quiet or not (log or _logged.get()))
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


def _logger(title: str, total: int, silent: bool) -> Advance:
    done, start = 0, time.monotonic()
    last = start

    def advance(count: int = 1, note: str | None = None) -> None:
        nonlocal done, last
        done += count
        if not silent and time.monotonic() - last >= LOG_SECONDS:
            last = time.monotonic()
            left = round((last - start) * max(total - done, 0) / max(done, 1))
            estimate = f", {datetime.timedelta(seconds=left)} left" if done else ""
            line = f"{title}: {done / max(total, 1):.0%}{estimate} {printable(note or '')}"
            print(line.rstrip(), file=sys.stderr, flush=True)

    return advance
