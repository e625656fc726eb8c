"""What a rewrite left alone, and why."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from jaxsparse.graph.rewrites.flow import Step
from jaxsparse.graph.rewrites.signatures import Index, Role
from jaxsparse.masks.plan import PruningWarning

_MOST_LISTED = 8


class RewriteWarning(PruningWarning):
    """A rewrite did less than was asked of it. Its result is still the same function."""


class Obstacle(NamedTuple):
    """Something that stood in a rewrite's way.

    Attributes:
        place: A parameter's path, or an operation with its line of source.
        reason: What it does, and what follows from that.
    """

    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place} {self.reason}"


def listing(items: Iterable[object], limit: int | None = _MOST_LISTED) -> str:
    """The distinct items as bullet points, each on a new line."""
    lines = [f"\n- {line}" for line in dict.fromkeys(map(str, items))]
    if limit is not None and len(lines) > limit:
        lines[limit:] = [f"\n- and {len(lines) - limit} more"]
    return "".join(lines)


def warn(summary: str, items: Iterable[object]) -> None:
    """Warns on behalf of the public function that calls this."""
    warnings.warn(summary + listing(items), RewriteWarning, stacklevel=3)


def what_it_does(step: Step, index: Index) -> str:
    """Why a step cannot treat the positions along an index one by one."""
    if not step.signature.known:
        return "is an operation whose use of channels is not known"
    if index.role is Role.FIXED:
        return "depends on the position of each channel"
    return "mixes the channels"
