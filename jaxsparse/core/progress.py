"""Progress of everything that takes a while: a bar if one can be drawn, and else log lines."""

import contextlib
import contextvars
import datetime
import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import rich.console
import rich.progress
import rich.table

from jaxsparse.core.messages import printable

LOG_SECONDS = 5.0
"""The time between two lines of progress, where no bar can be drawn."""

_FEWEST_SECONDS = 1.0

_log = logging.getLogger("jaxsparse.progress")
_title_start = contextvars.ContextVar("title_start", default="")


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
def part(name: str, parts: Sequence[str]) -> Iterator[None]:
    """Within this block, every title starts with the place of `name` among a run's `parts`.

    A part may have any number of bars, so the functions that it calls need not know of it.
    """
    token = _title_start.set(f"Part {parts.index(name) + 1}/{len(parts)}, ")
    try:
        yield
    finally:
        _title_start.reset(token)


@contextlib.contextmanager
def progress(
    title: str,
    total: int,
    quiet: bool = False,
    *,
    in_bytes: bool = False,
    cycle: int = 1,
    costs: Sequence[float] | None = None,
) -> Iterator[Advance]:
    """Draws a bar on standard error, in a terminal or a notebook. Yields the function to report to.

    Elsewhere, it logs a line now and then to `jaxsparse.progress`, at the level `INFO`.

    Args:
        title: What is being done.
        total: How much there is to do.
        quiet: Whether to show nothing.
        in_bytes: Whether the counts are bytes.
        cycle: The count after which steps of unequal cost repeat, such as the layers of a block.
        costs: What each of the `total` steps costs, in any unit, if they differ in other ways.
            Give 0 for one that says nothing about the rest, such as one that compiles.
    """
    if quiet:
        yield no_progress
        return
    title = printable(_title_start.get() + title)
    estimate = _Estimate(total, cycle, costs)
    console = rich.console.Console(stderr=True)
    if not (console.is_interactive or console.is_jupyter):
        yield _log_lines(title, estimate)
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
        task = bar.add_task(title, total=total, note="", left="")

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

    def __init__(self, total: int, cycle: int, costs: Sequence[float] | None) -> None:
        self.total = total
        self.done = 0
        self._cycle = cycle
        self._costs = costs
        self._steps_to_skip = cycle
        self._last_time = time.monotonic()
        self._timed_steps = 0
        self._timed_cost = 0.0
        self._timed_seconds = 0.0

    def add(self, count: int, restored: bool) -> None:
        if not count:
            return
        now = time.monotonic()
        seconds = now - self._last_time
        cost = self._cost(self.done, self.done + count)
        self._last_time = now
        self.done += count
        if restored:
            self._steps_to_skip = self._cycle
        elif cost and self._steps_to_skip > 0:
            self._steps_to_skip -= count
        elif cost:
            self._timed_steps += count
            self._timed_cost += cost
            self._timed_seconds += seconds

    def time_left(self) -> str:
        """Empty until a whole cycle has been timed, for long enough to even out hiccups."""
        is_early = self._timed_seconds < _FEWEST_SECONDS and self.done < self.total
        if self._timed_steps < self._cycle or is_early:
            return ""
        pace = self._timed_seconds / self._timed_cost
        seconds = round(pace * self._cost(self.done, self.total))
        return f"{datetime.timedelta(seconds=seconds)} left"

    def _cost(self, start: int, stop: int) -> float:
        if self._costs is None:
            return max(stop - start, 0)
        return sum(self._costs[start:stop])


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
