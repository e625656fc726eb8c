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

from jaxsparse.ir.coupling.channels import CoupledChannels
from jaxsparse.ir.coupling.graph import Place
from jaxsparse.ir.coupling.routing import choose_alike, routing_of
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.positions import NONE
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Axis, Index, IndexKind, Subscripts, indices_of

Blocks = Mapping[Place, np.ndarray]
"""For some axes and indices, the block at each position, or `NONE`."""

_Arrays = Sequence[tuple[Value, Subscripts]]
"""Some operands and results of one step, with their axes."""


def find_blocks(flow: Dataflow, coupled: CoupledChannels) -> Blocks | None:
    """Blocks that may each reorder these channels in their own way, if there are any."""
    holders = set()
    for (value, _), positions in coupled.value_axes.items():
        if value.ndim == 1 and positions.shape[1] == 1:  # A bias that all blocks would share.
            return None
        holders.add(value)
    arrays = _arrays_by_step(flow, holders)

    tried: set[Place] = set()
    for index in _candidates(arrays, coupled):
        if index not in tried:
            blocks = _spread([index], arrays.values())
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


def _arrays_by_step(flow: Dataflow, values: Collection[Value]) -> dict[Step, _Arrays]:
    """The steps that read or write these values, in order, each with those of the values."""
    steps: set[Step] = set()
    for value in values:
        steps.update(step for step, _ in flow.readers.get(value, ()))
        if value in flow.writers:
            steps.add(flow.writers[value])
    arrays = {}
    for step in sorted(steps, key=lambda step: step.number):
        arrays[step] = _among([*step.reads(), *step.writes()], values)
    return arrays


def _among(arrays: _Arrays, values: Collection[Value]) -> _Arrays:
    return [(value, axes) for value, axes in arrays if value in values]


def _candidates(arrays: Mapping[Step, _Arrays], coupled: CoupledChannels) -> Iterator[Index]:
    """The indices that the channels are nested in, and those that a matmul's operands share."""
    for step, own in arrays.items():
        found = []
        for _, axes in own:
            for axis in axes:
                if not axis.joined:
                    pairs = itertools.pairwise(axis.indices)
                    found += [outer for outer, inner in pairs if inner in coupled.places]
        if step.kind == "matmul":
            left, right = map(indices_of, step.signature.operands[:2])
            found += [i for i in left if i in right and i.kind is not IndexKind.FIXED]
        for index in found:
            if index.size > 1 and index not in coupled.places:
                yield index


def _routed_experts(
    flow: Dataflow, arrays: Mapping[Step, _Arrays], coupled: CoupledChannels
) -> Blocks | None:
    """The experts, if a token's channels stay with it, and meet no expert but the one it chose."""
    routings = {}
    for step in arrays:
        routing = routing_of(step)
        if routing is not None:
            routings[step] = routing
    if not routings or not choose_alike(flow, list(routings)):
        return None

    routed = flow.descendants(step.results[0] for step in routings)
    weights: set[Value] = set()
    for step, own in arrays.items():
        held = {value for value, _ in own}
        unrouted = held - routed
        weights |= unrouted
        # Only at a routing do weights meet what tokens carry.
        allowed = [{routings[step].weights}] if step in routings else [held, set()]
        if unrouted not in allowed or step.is_loop_state:  # The next turn may choose anew.
            return None

    def blocks_among(values: Collection[Value], starts: Sequence[Index]) -> Blocks | None:
        selected = [_among(own, values) for own in arrays.values()]
        blocks = _spread(starts, selected)
        return blocks if all(_keeps_apart(own, coupled, blocks) for own in selected) else None

    for tokens in zip(*(routing.tokens for routing in routings.values()), strict=True):
        if tokens[0].size > 1 and not blocks_among(routed, tokens):
            return None
    return blocks_among(weights, [routing.experts for routing in routings.values()])


def _spread(starts: Sequence[Index], steps: Collection[_Arrays]) -> Blocks:
    """Numbers the positions of some indices, and passes the numbers on among these arrays."""
    blocks: dict[Place, np.ndarray] = {start: np.arange(start.size) for start in starts}
    axes = []
    for value, subscripts in itertools.chain(*steps):
        axes += [((value, k), axis) for k, axis in enumerate(subscripts)]

    has_changed = True
    while has_changed:
        has_changed = False
        for place, axis in axes:
            if place in blocks or not blocks.keys().isdisjoint(axis.indices):
                has_changed |= _exchange(blocks, place, axis)
        axes.reverse()
    return blocks


def _exchange(blocks: dict[Place, np.ndarray], place: tuple[Value, int], axis: Axis) -> bool:
    """Passes numbers between an axis of a value and its indices. Says whether any was new."""
    value, k = place
    has_changed = False
    for index, positions in axis.positions():
        if index in blocks:
            numbers = np.full(value.shape[k], NONE)
            numbers[positions] = blocks[index][:, None]
            has_changed |= _fill_in(blocks, place, numbers)
        if place in blocks and positions.size:
            rows = blocks[place][positions]
            is_constant = (rows == rows[:, :1]).all(1)
            has_changed |= _fill_in(blocks, index, np.where(is_constant, rows[:, 0], NONE))
    return has_changed


def _fill_in(blocks: dict[Place, np.ndarray], place: Place, new: np.ndarray) -> bool:
    """Numbers the positions that have no number yet. Says whether there were any."""
    old = blocks.get(place, np.full(len(new), NONE))
    if not ((old == NONE) & (new != NONE)).any():
        return False
    blocks[place] = np.where(old == NONE, new, old)
    return True


def _keeps_apart(arrays: _Arrays, coupled: CoupledChannels, blocks: Blocks) -> bool:
    """Whether one step pairs the channels with the same index of blocks in all its arrays."""
    partners: dict[Index, Index] = {}
    for value, axes in arrays:
        for k in range(value.ndim):
            if (value, k) not in coupled.places:
                continue
            pairs = _block_indices(value, axes, k, coupled, blocks)
            if pairs is None:
                return False
            for index, partner in pairs.items():
                if partners.setdefault(index, partner) is not partner:
                    return False
    return True


def _block_indices(
    value: Value, axes: Subscripts, k: int, coupled: CoupledChannels, blocks: Blocks
) -> dict[Index, Index] | None:
    """For the indices of the channels along axis `k`, the one index that numbers their blocks."""
    place = block_axis(blocks, value, k)
    if place is None:
        return None
    numbers = blocks[value, place]
    rows = numbers[coupled.places[value, k]] if place == k else numbers[None]
    if (rows == NONE).any() or (rows != rows[0]).any():
        return None

    axis = axes[place]
    numbered = [] if axis.joined else [index for index in axis.indices if index in blocks]
    pairs = {}
    for index in axes[k].indices:
        if index not in coupled.places:
            continue
        found = [index] if index in blocks and place == k else numbered
        if len(found) != 1:
            return None
        positions = dict(axis.positions())[found[0]]
        if (blocks[found[0]] != numbers[positions].T).any():
            return None
        pairs[index] = found[0]
    return pairs
