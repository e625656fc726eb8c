"""What a rewrite left alone, and why."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from jaxsparse.core.messages import PruningWarning, listing
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.signatures import Index, Role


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
