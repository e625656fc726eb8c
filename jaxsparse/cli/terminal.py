"""Progress, and words that are safe to print."""

from jaxsparse.core.messages import printable


def say(line: str) -> None:
    """Prints one line of a result."""
    print(printable(line))
