"""The library's warning, and the wording that its messages and tables share."""

from collections.abc import Iterable


class PruningWarning(UserWarning):
    """Pruning did less than was asked, or rests on a guess. The message says where, and why."""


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
    return printable(", ".join(listed[:most])) + more


def counted(count: int, noun: str) -> str:
    """`1 tensor`, `2 tensors`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


_MOST_LISTED = 8


def listing(items: Iterable[object], limit: int | None = _MOST_LISTED) -> str:
    """The distinct items as bullet points, each on a new line."""
    lines = [f"\n- {printable(line)}" for line in dict.fromkeys(map(str, items))]
    if limit is not None and len(lines) > limit:
        lines[limit:] = [f"\n- and {len(lines) - limit} more"]
    return "".join(lines)
