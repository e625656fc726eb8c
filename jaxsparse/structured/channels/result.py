"""What `prune_channels` returns, and how it prints."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxsparse.core.messages import listing, some
from jaxsparse.core.tables import table_lines
from jaxsparse.graph.cost import Cost
from jaxsparse.masks.apply import Masks
from jaxsparse.structured.channels.groups import ChannelGroup
from jaxsparse.structured.shrink.shrunk import Shrunk


class GroupSize(NamedTuple):
    """A group of channels, and how many of its `group.size` it keeps."""

    group: ChannelGroup
    kept: int


@dataclasses.dataclass(frozen=True, repr=False)
class PruneChannelsResult:
    """The small model, as `result.fn(result.params, batch)`. It prints as a table of its groups.

    Attributes:
        fn: The shrunk function, as `shrink` returns it.
        params: Its params.
        masks: The masks over the full model, with the zeros that it had before.
        full_params: The refitted params at their full size, masked. They run in the original `fn`.
        groups: Every group of channels, with the number that it keeps.
        cost_before: The dense model's cost, for the typical batch.
        cost_after: The small model's.
        notes: All that was warned of: why it is far under its budget, and what was not calibrated.
    """

    fn: Shrunk
    params: Any
    masks: Masks
    full_params: Any
    groups: tuple[GroupSize, ...]
    cost_before: Cost
    cost_after: Cost
    notes: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Any]:
        """It unpacks as `small_fn, small`, like the result of `shrink`."""
        return iter((self.fn, self.params))

    def __repr__(self) -> str:
        rows = [_row(group, kept) for group, kept in self.groups]
        lines = table_lines(("channels of", "before", "after", "note"), rows)
        before = self.cost_before
        after = self.cost_after
        lines.append(_total("FLOPs", before.flops, after.flops))
        lines.append(_total("Parameters", before.parameters, after.parameters))
        return "\n".join(lines) + listing(self.notes, None)


def _row(group: ChannelGroup, kept: int) -> tuple[str, ...]:
    if kept == 0:
        note = "the branch is gone"
    elif group.obstacles:
        note = f"left whole, as {group.obstacles[0]}"
    elif group.within:
        note = "in each group of the layer"
    else:
        note = ""
    times = f" × {group.width}" if group.width > 1 else ""
    return some(group.producers, 1), f"{group.size}{times}", f"{kept}{times}", note


def _total(name: str, before: int, after: int) -> str:
    return f"{name}: {after:,} of {before:,} remain ({after / before:.1%})"
