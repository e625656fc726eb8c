"""The progress bar of everything that takes a while."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

Advance = Callable[[int], None]

LOG_SECONDS = 5.0
"""The time between two lines of progress, where no bar can be drawn."""


@contextlib.contextmanager
def progress(title: str, total: int, quiet: bool) -> Iterator[Advance]:
    """Shows progress through `total` bytes on standard error. Yields the function to report to."""
    console = rich.console.Console(stderr=True)
    if quiet or not console.is_interactive:
        yield (lambda _: None) if quiet else _logger(title, total)
        return
    with rich.progress.Progress(console=console, transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)


def _logger(title: str, total: int) -> Advance:
    done, last = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last
        done += count
        if time.monotonic() - last >= LOG_SECONDS:
            last = time.monotonic()
            print(f"{title}: {done / max(total, 1):.0%}", file=sys.stderr, flush=True)

    return advance
