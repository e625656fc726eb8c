"""Progress, and words that are safe to print."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator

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


def printable(text: str) -> str:
    """Escapes what would act on a terminal: a tensor's name can be any string."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(line: str) -> None:
    """Prints one line of a result."""
    print(printable(line))


def some(names: Iterable[str], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def counted(count: int, noun: str) -> str:
    """`1 tensor`, `2 tensors`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
