"""Channels that are repeated in independent blocks: a convolution's groups, or experts.

A program treats position 0 of every group alike, so they are one coupled channel. But if nothing
ever combines position 0 of one group with position 0 of another, each group may have its own order.
That is so when every array that holds the channels also has an axis, or a factor of one, that
tells the blocks apart, and every step keeps the two together. Between the layers of routed experts,
the tokens tell them apart.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.positions import NONE
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Index, IndexKind, Subscripts, indices_of
from jaxsparse.structured.coupling import CoupledChannels, Place
from jaxsparse.structured.routing import choose_alike, routing_of

Blocks = Mapping[Place, np.ndarray]
"""For some axes and indices, the block at each position, or `NONE`."""

_Arrays = Sequence[tuple[Value, Subscripts]]


def find_blocks(flow: Dataflow, coupled: CoupledChannels) -> Blocks | None:
    """Blocks that may each reorder these channels in their own way, if there are any."""
    axes = {place: at for place, at in coupled.places.items() if not isinstance(place, Index)}
    held = {value for value, _ in axes}
    if any(value.ndim == at.shape[1] == 1 for (value, _), at in axes.items()):  # A shared bias.
        return None
    readers = (step for value in held for step, _ in flow.readers.get(value, ()))
    steps = {*readers, *(flow.writers[value] for value in held if value in flow.writers)}
    arrays = {
        step: [pair for pair in itertools.chain(step.reads(), step.writes()) if pair[0] in held]
        for step in sorted(steps, key=lambda step: step.number)
    }
    tried: set[Place] = set()
    for index in _candidates(arrays, coupled):
        if index not in tried:
            blocks = _spread([index], list(itertools.chain(*arrays.values())))
            if all(_keeps_apart(own, coupled, blocks) for own in arrays.values()):
                return blocks
            tried.update(blocks)
    return _routed_experts(flow, arrays, coupled)


def block_axis(blocks: Blocks, value: Value, axis: int) -> int | None:
    """The axis that tells the blocks apart, for the channels that lie along an axis of a value."""
    if (value, axis) in blocks:
        return axis
    others = [k for k in range(value.ndim) if (value, k) in blocks]
    return others[0] if len(others) == 1 else None


def _candidates(arrays: Mapping[Step, _Arrays], coupled: CoupledChannels) -> Iterator[Index]:
    """The indices that the channels are nested in, and those that a product's operands share."""
    for step, own in arrays.items():
        found = [
            outer
            for _, axes in own
            for axis in axes
            for outer, inner in itertools.pairwise(axis.indices)
            if inner in coupled.places and not axis.joined
        ]
        if step.kind == "product":
            left, right = map(indices_of, step.signature.operands[:2])
            found += [i for i in left if i in right and i.kind is not IndexKind.FIXED]
        yield from (index for index in found if index.size > 1 and index not in coupled.places)


def _routed_experts(
    flow: Dataflow, arrays: Mapping[Step, _Arrays], coupled: CoupledChannels
) -> Blocks | None:
    """The experts, if a token's channels stay with it, and meet no expert but the one it chose."""
    routings = {step: routing for step in arrays if (routing := routing_of(step))}
    if not routings or not choose_alike(flow, list(routings)):
        return None

    def blocks_among(values: Collection[Value], starts: Sequence[Index]) -> Blocks | None:
        own = [[pair for pair in pairs if pair[0] in values] for pairs in arrays.values()]
        blocks = _spread(starts, list(itertools.chain(*own)))
        return blocks if all(_keeps_apart(each, coupled, blocks) for each in own) else None

    routed = flow.descendants(step.results[0] for step in routings)
    weights = {value for pairs in arrays.values() for value, _ in pairs} - routed
    for step, pairs in arrays.items():  # Only at a routing do weights meet what tokens carry.
        held = {value for value, _ in pairs}
        allowed = [{routings[step].weights}] if step in routings else [held, set()]
        if held & weights not in allowed or step.is_loop_state:  # The next turn may choose anew.
            return None
    for tokens in zip(*(routing.tokens for routing in routings.values()), strict=True):
        if tokens[0].size > 1 and not blocks_among(routed, tokens):
            return None
    return blocks_among(weights, [routing.experts for routing in routings.values()])


def _spread(starts: Sequence[Index], arrays: _Arrays) -> Blocks:
    """Numbers the positions of some indices, and passes the numbers on among these arrays."""
    blocks: dict[Place, np.ndarray] = {start: np.arange(start.size) for start in starts}

    def learn(place: Place, new: np.ndarray) -> bool:
        old = blocks.get(place, np.full(len(new), NONE))
        if is_new := bool(((old == NONE) & (new != NONE)).any()):
            blocks[place] = np.where(old == NONE, new, old)
        return is_new

    axes = [((value, k), axis) for value, own in arrays for k, axis in enumerate(own)]
    has_changed = True
    while has_changed:
        has_changed = False
        for place, axis in axes:
            if place not in blocks and blocks.keys().isdisjoint(axis.indices):
                continue
            for index, positions in axis.positions():
                if index in blocks:
                    numbers = np.full(place[0].shape[place[1]], NONE)
                    numbers[positions] = blocks[index][:, None]
                    has_changed |= learn(place, numbers)
                if place in blocks and positions.size:
                    rows = blocks[place][positions]
                    is_constant = (rows == rows[:, :1]).all(1)
                    has_changed |= learn(index, np.where(is_constant, rows[:, 0], NONE))
        axes.reverse()
    return blocks


def _keeps_apart(arrays: _Arrays, coupled: CoupledChannels, blocks: Blocks) -> bool:
    """Whether one step pairs the channels with the same index of blocks in all its arrays."""
    partners: dict[Index, Index] = {}
    for value, axes in arrays:
        for k in (k for k in range(value.ndim) if (value, k) in coupled.places):
            if (place := block_axis(blocks, value, k)) is None:
                return False
            numbers, axis = blocks[value, place], axes[place]
            rows = numbers[coupled.places[value, k]] if place == k else numbers[None]
            if (rows == NONE).any() or (rows != rows[0]).any():
                return False
            for index in filter(coupled.places.__contains__, axes[k].indices):
                others = [i for i in axis.indices if i in blocks and not axis.joined]
                found = [index] if index in blocks and place == k else others
                if len(found) != 1 or partners.setdefault(index, found[0]) is not found[0]:
                    return False
                if (blocks[found[0]] != numbers[dict(axis.positions())[found[0]]].T).any():
                    return False
    return True
