"""What stays of each leaf of a model, once some masks have been followed through its program."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.layout import Shape, other_axes
from jaxsparse.core.sharding import is_traced, place_like, with_shape
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.program import Value
from jaxsparse.ir.rewritten import count_results, new_versions
from jaxsparse.ir.signature import Flags, Index, IndexKind
from jaxsparse.ir.trace import Traced
from jaxsparse.structured.obstacles import require_concrete
from jaxsparse.structured.orders import ChannelOrder, Reorderings
from jaxsparse.structured.shrink.liveness import Liveness, Zeros
from jaxsparse.structured.shrink.parts import (
    Part,
    Slices,
    count_missing,
    first_only,
    is_whole,
    masked_slices,
    select,
    shape_of,
    simplified,
    whole,
)
from jaxsparse.structured.shrink.report import ShrinkReport, find_obstacles


@dataclasses.dataclass(frozen=True, eq=False)
class LeafCut:
    """How an array becomes small: it is reordered, and then a part of it is kept.

    Attributes:
        shape: Its full shape.
        kept: The part that stays, in the new order.
        zeros: The slices that masks have made zero, in the new order; empty if it has no mask.
        order: The new order of its channels, if any moves.
    """

    shape: Shape
    kept: Part
    zeros: Slices = ()
    order: ChannelOrder | None = None

    @property
    def small_shape(self) -> Shape:
        return shape_of(self.kept, self.shape)

    def indices(self) -> tuple[np.ndarray, ...]:
        """The old positions that stay along each axis, in several rows where they differ."""
        return tuple(self._indices_along(axis) for axis in range(len(self.shape)))

    def _indices_along(self, axis: int) -> np.ndarray:
        if self.order is None or axis not in self.order.positions:
            return select(np.arange(self.shape[axis]), (self.kept[axis],))
        old = self.order.positions[axis]  # It has size 1 along the axes that it is the same along.
        axes = zip(self.kept, old.shape, strict=True)
        part = tuple(flags if size > 1 else None for flags, size in axes)
        rows = np.moveaxis(select(old, part), axis, -1)
        other_sizes = np.delete(old.shape, axis)
        return rows.squeeze(tuple(np.flatnonzero(other_sizes == 1)))

    def apply(self, leaf: Any, mask: np.ndarray | None = None) -> Any:
        """What stays of an array of the full shape, with zeros where a small mask prunes."""
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return with_shape(leaf, self.small_shape)
        if is_whole(self.kept) and mask is None and self.order is None:
            return leaf
        array = leaf if is_traced(leaf) else np.asarray(leaf)
        if self.order is not None:
            array = self.order.apply(array)
        array = select(array, self.kept)
        if mask is not None:
            array = np.where(mask, array, np.zeros((), array.dtype))
        return array if is_traced(leaf) else place_like(array, leaf)


@dataclasses.dataclass(frozen=True, eq=False)
class ShrinkPlan:
    """The outcome of following some masks through one call of a model.

    Attributes:
        cuts: How each leaf is cut.
        masks: The masks of the leaves in which pruned entries stay, cut like them.
        used: The leaves that the call reads.
        report: The same for users.
    """

    cuts: Mapping[str, LeafCut]
    masks: Mapping[str, np.ndarray]
    used: frozenset[str]
    report: ShrinkReport

    @classmethod
    def of(
        cls,
        traced: Traced,
        live: Liveness,
        dense: Liveness,
        cuts: Mapping[str, LeafCut],
        masks: Mapping[str, np.ndarray],
    ) -> "ShrinkPlan":
        """The plan that makes these cuts, given what is live in a call with masks and without."""
        kept = {path: cut.kept for path, cut in cuts.items()}
        shapes = {path: (cut.shape, cut.small_shape) for path, cut in cuts.items()}
        report = ShrinkReport(shapes, find_obstacles(traced, dense, live, kept, masks))
        return cls(cuts, masks, leaves_read(traced, live.flow), report)

    def cut(self, path: str, leaf: Any) -> Any:
        """What stays of a leaf, or of an array of its shape."""
        if path in self.masks and not isinstance(leaf, jax.ShapeDtypeStruct):
            require_concrete({path: leaf}, "params", "shrink")
        return self.cuts[path].apply(leaf, self.masks.get(path))


def make_plan(model: AnalysedModel, masks: Mapping[str, np.ndarray]) -> tuple[ShrinkPlan, Liveness]:
    """Follows masks through a model traced `with_updates`. Also returns what is live in it."""
    traced = model.traced
    flow = model.channels.flow
    updates = new_versions(traced)
    # Updates of state keep nothing alive: they are cut to fit the leaves that they replace.
    results = flow.program.outputs[: count_results(traced)]
    dense = Liveness(flow, {}, [whole(value) for value in results])

    orders = Reorderings(traced, flow, masks, updates).masked_last(masks)
    masks = dict(masks)
    for path in masks.keys() & orders.keys():
        masks[path] = orders[path].apply(masks[path])
    live, kept, zeros = _remove_until_stable(traced, dense, masks)
    kept |= _parts_of_unread_state(traced, dense, updates, kept)

    cuts = {}
    for path, value in traced.params.items():
        cuts[path] = LeafCut(value.shape, kept[path], zeros.get(path, ()), orders.get(path))
    small_masks = {}
    for path, mask in masks.items():
        small_mask = select(mask, kept[path])
        if not small_mask.all():
            small_masks[path] = small_mask
    return ShrinkPlan.of(traced, live, dense, cuts, small_masks), live


def leaves_read(traced: Traced, flow: Dataflow) -> frozenset[str]:
    """The paths of the leaves that some step reads."""
    return frozenset(path for path, value in traced.params.items() if value in flow.readers)


def kept_part(value: Value, dense: Liveness, live: Liveness) -> Part:
    """What stays of an input: all but the entries that the masks, and not the example, made dead.

    Rows of a position table beyond the example's length must stay, for instance.
    """
    if value not in dense.needed:
        return whole(value)
    if value not in live.needed:  # One entry stays, as checkpoint formats refuse empty arrays.
        return tuple(first_only(size) for size in value.shape)
    part = []
    for masked, unmasked in zip(live.needed[value], dense.needed[value], strict=True):
        if masked is None or unmasked is None:
            part.append(masked)
        else:
            part.append(simplified(masked | ~unmasked))
    return tuple(part)


def _remove_until_stable(
    traced: Traced, dense: Liveness, masks: Mapping[str, np.ndarray]
) -> tuple[Liveness, dict[str, Part], dict[str, Slices]]:
    """What is live, what stays of each leaf, and the zero slices that this was found with.

    Once columns are cut, a row may have no unmasked entry left, and then more can go. The columns
    do not count as zero themselves: another call that reads them has to be refused.
    """
    zeros = {path: masked_slices(mask) for path, mask in masks.items()}
    while True:
        zeros_by_value = {traced.params[path]: slices for path, slices in zeros.items()}
        live = Liveness(dense.flow, zeros_by_value, dense.wanted)
        kept = {path: kept_part(value, dense, live) for path, value in traced.params.items()}
        is_stable = True
        for path, mask in masks.items():
            more = _with_emptied_slices(zeros[path], mask, kept[path])
            if more is not None:
                zeros[path] = more
                is_stable = False
        if is_stable:
            return live, kept, zeros


def _with_emptied_slices(zeros: Slices, mask: np.ndarray, kept: Part) -> Slices | None:
    """`zeros`, and the slices of which only masked entries stay. None if that adds nothing."""
    for axis, flags in enumerate(kept):
        if flags is not None:
            mask = mask & np.expand_dims(flags, other_axes(mask.ndim, [axis]))
    slices = list(zeros)
    has_grown = False
    for axis, emptied in enumerate(masked_slices(mask)):
        if emptied is None:
            continue
        stays = kept[axis]
        known = zeros[axis]
        if stays is not None:
            emptied = emptied & stays
        if known is not None:
            emptied = emptied & ~known
        if emptied.any():
            slices[axis] = emptied if known is None else emptied | known
            has_grown = True
    return tuple(slices) if has_grown else None


def _parts_of_unread_state(
    traced: Traced, dense: Liveness, updates: Mapping[int, str], kept: Mapping[str, Part]
) -> dict[str, Part]:
    """What stays of the leaves that the call updates, but that no result depends on."""
    unread = {k: path for k, path in updates.items() if traced.params[path] not in dense.needed}
    if not unread:
        return {}
    remaining = follow_cuts(dense.flow, {traced.params[path]: part for path, part in kept.items()})
    outputs = dense.flow.program.outputs
    return {path: remaining[outputs[position]] for position, path in unread.items()}


def follow_cuts(
    flow: Dataflow, kept: Mapping[Value, Part], zeros: Zeros | None = None
) -> Mapping[Value, Part]:
    """The part of each output that lies along channels which the inputs keep.

    Running statistics, caches and returned activations are cut by this, as no result depends on
    them. With `zeros`, a channel that is known to be zero without being computed stays too.
    """

    def rule(step: Step, operands: list[Part | None]) -> list[Part]:
        zero = zeros.positions.get(step, {}) if zeros else {}
        stays = _positions_that_stay(step, operands, zero)
        results = []
        for axes in step.signature.results:
            results.append(tuple(simplified(axis.join(stays, default=True)) for axis in axes))
        return results

    def join(old: Part, new: Part) -> Part:
        both = tuple(map(_intersection, old, new))
        return both if any(map(count_missing, old, both)) else old

    given = {}
    for value, part in kept.items():
        is_one_entry = set(shape_of(part, value.shape)) == {1}
        if not is_one_entry:  # The one entry that stays of a dead leaf says nothing of channels.
            given[value] = part
    parts = {**kept, **flow.forward(given, rule, join)}
    return {value: parts.get(value, whole(value)) for value in flow.program.outputs}


def _positions_that_stay(
    step: Step, operands: list[Part | None], zero: Mapping[Index, np.ndarray]
) -> dict[Index, Flags]:
    """The positions along a step's free indices that all these parts of its operands have."""
    stays: dict[Index, Flags] = {}
    for axes, part in zip(step.signature.operands, operands, strict=True):
        for axis, flags in zip(axes, part or (), strict=False):
            if flags is None:
                continue
            for index, held in axis.split(flags, np.any):
                if index.kind is not IndexKind.FREE:
                    continue
                if index in zero and step.signature.multiplies_along(index):
                    held = held | zero[index]
                stays[index] = _intersection(stays.get(index), held)
    return stays


def _intersection(old: Flags, new: Flags) -> Flags:
    """The positions that both have, or the old ones if that would leave none."""
    if new is None:
        return old
    both = new if old is None else old & new
    return both if both.any() else old
