"""How many channels each group keeps, for a sparsity that whole channels can only approach."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxsparse.structured.channels.groups import ChannelGroup


class Request(NamedTuple):
    """The share of a group to prune, and how many channels earlier masks have left it."""

    sparsity: float
    alive: int


def kept_counts(
    groups: Sequence[ChannelGroup], requests: Mapping[ChannelGroup, Request], multiple_of: int
) -> tuple[dict[ChannelGroup, int], list[str]]:
    """The count for each group that has a request, and a note wherever that falls short of it."""
    counts: dict[ChannelGroup, int] = {}
    notes = []
    for outer in groups:
        if outer.within:
            continue
        inner = [group for group in groups if group.within is outer]
        family = {group: requests.get(group, Request(0.0, group.size)) for group in [outer, *inner]}
        chosen = _closest(family, multiple_of)
        counts |= {group: chosen[group] for group in family if group in requests}
        for group in inner or [outer]:
            levels = {group, outer}
            total = math.prod(level.size for level in levels)
            kept = math.prod(chosen[level] for level in levels)
            sparsity = max(family[level].sparsity for level in levels)
            why = _shortfall(total, kept, sparsity, multiple_of)
            if why is not None:
                blocked = f"; {group.obstacles[0]}" if group.obstacles else ""
                notes.append(f"{group.name}: {why}{blocked}")
    return counts, notes


def size_step(width: int, multiple_of: int) -> int:
    """What a count of channels of this width has to be a multiple of."""
    return multiple_of // math.gcd(multiple_of, width)


def _closest(family: Mapping[ChannelGroup, Request], multiple_of: int) -> dict[ChannelGroup, int]:
    """Counts for a group and those within it. If several are as close, whole groups go."""
    outer, *inner = family
    request = family[outer]

    def counts_given(blocks: int) -> dict[ChannelGroup, int]:
        counts = {outer: blocks}
        for group in inner:
            sparsity, alive = family[group]
            sparsity_left = max(1 - (1 - sparsity) * outer.size / blocks, 0)
            counts[group] = min(_nearest(group, sparsity_left, multiple_of, blocks), alive)
        return counts

    def error(counts: Mapping[ChannelGroup, int]) -> tuple[bool, float]:
        """Whether they break `multiple_of`, and then how far they miss the sparsities."""
        is_uneven = False
        miss = 0.0
        for group in inner:
            kept = counts[outer] * counts[group]
            is_uneven |= kept * group.width % multiple_of != 0
            sparsity = 1 - kept / (outer.size * group.size)
            miss += abs(sparsity - max(family[group].sparsity, request.sparsity))
        return is_uneven, round(miss, 9)

    most = max(request.alive, 1)
    least = min(_nearest(outer, request.sparsity, multiple_of), most)
    candidates = [least]
    if inner:
        step = size_step(outer.width, multiple_of)
        candidates += [n for n in range(least + 1, most + 1) if n % step == 0 or n == most]
    return min(map(counts_given, candidates), key=error)


def _nearest(group: ChannelGroup, sparsity: float, multiple_of: int, blocks: int = 1) -> int:
    kept = group.size - round(sparsity * group.size)
    step = size_step(group.width * blocks, multiple_of)
    if kept == group.size or step > group.size:
        return group.size
    steps = max((kept + step // 2) // step, 1)
    return min(steps, group.size // step) * step


def _shortfall(size: int, kept: int, sparsity: float, multiple_of: int) -> str | None:
    """Why far fewer channels go than was asked. Rounding to a size nearby is no news."""
    wanted = size - round(sparsity * size)
    rounding = f" with multiple_of={multiple_of}" if multiple_of > 1 else ""
    if sparsity and kept == size:
        return f"a sparsity of {sparsity:g} rounds to none of them{rounding}"
    if kept >= 2 * wanted and kept > wanted:
        return f"{kept} of {size} stay, which is the fewest that can{rounding}"
    return None
