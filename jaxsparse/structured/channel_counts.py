"""How many channels each group keeps, for a sparsity that whole channels can only approach."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxsparse.structured.groups import ChannelGroup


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
    for outer in (group for group in groups if not group.within):
        family = [outer, *(group for group in groups if group.within is outer)]
        own = {group: requests.get(group, Request(0.0, group.size)) for group in family}
        chosen = _closest(own, multiple_of)
        counts |= {group: chosen[group] for group in family if group in requests}
        for group in family[1:] or family:
            total, kept = (
                math.prod(sizes[each] for each in {group, outer})
                for sizes in ({each: each.size for each in family}, chosen)
            )
            share = max(own[group].sparsity, own[outer].sparsity)
            if why := _shortfall(total, kept, share, multiple_of):
                blocked = f"; {group.obstacles[0]}" if group.obstacles else ""
                notes.append(f"{group.name}: {why}{blocked}")
    return counts, notes


def _closest(family: Mapping[ChannelGroup, Request], multiple_of: int) -> dict[ChannelGroup, int]:
    """Counts for a group and those within it. If several are as close, whole groups go."""
    (outer, request), *inner = family.items()

    def given(blocks: int) -> dict[ChannelGroup, int]:
        counts = {outer: blocks}
        for group, (sparsity, alive) in inner:
            share = max(1 - (1 - sparsity) * outer.size / blocks, 0)
            counts[group] = min(_nearest(group, share, multiple_of, blocks), alive)
        return counts

    def error(counts: Mapping[ChannelGroup, int]) -> tuple[bool, float]:
        blocks = counts[outer]
        features = [blocks * counts[group] * group.width for group, _ in inner]
        misses = (
            abs(blocks * counts[group] / (outer.size * group.size) - 1 + max(own, request)[0])
            for group, own in inner
        )
        return any(count % multiple_of for count in features), round(sum(misses), 9)

    most = max(request.alive, 1)
    least = min(_nearest(outer, request.sparsity, multiple_of), most)
    step = _step(outer.width, multiple_of)
    larger = [n for n in range(least + 1, most + 1) if inner and (n % step == 0 or n == most)]
    return min(map(given, [least, *larger]), key=error)


def _step(width: int, multiple_of: int) -> int:
    return multiple_of // math.gcd(multiple_of, width)


def _nearest(group: ChannelGroup, sparsity: float, multiple_of: int, blocks: int = 1) -> int:
    kept = group.size - round(sparsity * group.size)
    step = _step(group.width * blocks, multiple_of)
    if kept == group.size or step > group.size:
        return group.size
    return min(max((kept + step // 2) // step, 1), group.size // step) * step


def _shortfall(size: int, kept: int, sparsity: float, multiple_of: int) -> str | None:
    """Why far fewer channels go than was asked. Rounding to a size nearby is no news."""
    wanted = size - round(sparsity * size)
    rounding = f" with multiple_of={multiple_of}" if multiple_of > 1 else ""
    if sparsity and kept == size:
        return f"a sparsity of {sparsity:g} rounds to none of them{rounding}"
    if kept >= 2 * wanted and kept > wanted:
        return f"{kept} of {size} stay, which is the fewest that can{rounding}"
    return None
