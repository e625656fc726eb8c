"""What stays of each leaf of a model, once some masks have been followed through its program."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.layout import Shape
from jaxsparse.core.sharding import is_traced, place_like, with_shape
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.program import Value
from jaxsparse.ir.rewritten import count_results, new_versions
from jaxsparse.ir.signature import Flags, Index, IndexKind
from jaxsparse.ir.trace import Traced
from jaxsparse.structured.liveness import (
    Liveness,
    Part,
    Slices,
    Zeros,
    count_missing,
    is_whole,
    masked_slices,
    shape_of,
    simplified,
    whole,
)
from jaxsparse.structured.obstacles import require_concrete
from jaxsparse.structured.orders import ChannelOrder, Reorderings
from jaxsparse.structured.shrink_report import ShrinkReport, find_obstacles
from jaxsparse.structured.slices import channel_flow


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

        def of_axis(axis: int) -> np.ndarray:
            if not self.order or axis not in self.order.positions:
                return _select(np.arange(self.shape[axis]), self.kept[axis : axis + 1])
            old = self.order.positions[axis]
            part = tuple(f if n > 1 else None for f, n in zip(self.kept, old.shape, strict=True))
            rows = np.moveaxis(_select(old, part), axis, -1)
            return rows.squeeze(tuple(np.flatnonzero(np.delete(old.shape, axis) == 1)))

        return tuple(map(of_axis, range(len(self.shape))))

    def apply(self, leaf: Any, mask: np.ndarray | None = None) -> Any:
        """What stays of an array of the full shape, with zeros where a small mask prunes."""
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return with_shape(leaf, self.small_shape)
        if is_whole(self.kept) and mask is None and self.order is None:
            return leaf
        array = leaf if is_traced(leaf) else np.asarray(leaf)
        array = _select(self.order.apply(array) if self.order else array, self.kept)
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
        cuts: Mapping[str, LeafCut],
        masks: Mapping[str, np.ndarray],
        dense: Liveness | None = None,
    ) -> "ShrinkPlan":
        """The plan that makes these cuts, given what is then live in a call."""
        kept = {path: cut.kept for path, cut in cuts.items()}
        report = ShrinkReport(
            {path: (cut.shape, cut.small_shape) for path, cut in cuts.items()},
            find_obstacles(
                traced, dense or Liveness(live.flow, {}, live.wanted), live, kept, masks
            ),
        )
        return cls(cuts, masks, leaves_read(traced, live.flow), report)

    def cut(self, path: str, leaf: Any) -> Any:
        """What stays of a leaf, or of an array of its shape."""
        if path in self.masks and not isinstance(leaf, jax.ShapeDtypeStruct):
            require_concrete({path: leaf}, "params", "shrink")
        return self.cuts[path].apply(leaf, self.masks.get(path))


def make_plan(traced: Traced, masks: Mapping[str, np.ndarray]) -> tuple[ShrinkPlan, Liveness]:
    """Follows masks through a model traced `with_updates`. Also returns what is live in it."""
    flow, versions = channel_flow(traced.program), new_versions(traced)
    # State updates are not liveness roots: they are cut to fit the leaves that they replace.
    results = flow.program.outputs[: count_results(traced)]
    dense = Liveness(flow, {}, list(map(whole, results)))
    orders = Reorderings(traced, flow, masks, versions).masked_last(masks)
    masks = {p: orders[p].apply(mask) if p in orders else mask for p, mask in masks.items()}
    live, kept, zeros = _settle(traced, dense, masks)
    if unread := {k: p for k, p in versions.items() if traced.params[p] not in dense.needed}:
        left = follow_cuts(flow, {traced.params[path]: kept[path] for path in kept})
        kept |= {path: left[flow.program.outputs[k]] for k, path in unread.items()}
    cuts = {
        path: LeafCut(value.shape, kept[path], zeros.get(path, ()), orders.get(path))
        for path, value in traced.params.items()
    }
    small_masks = {path: _select(mask, kept[path]) for path, mask in masks.items()}
    small_masks = {path: mask for path, mask in small_masks.items() if not mask.all()}
    return ShrinkPlan.of(traced, live, cuts, small_masks, dense), live


def leaves_read(traced: Traced, flow: Dataflow) -> frozenset[str]:
    """The paths of the leaves that some step reads."""
    return frozenset(path for path, value in traced.params.items() if value in flow.readers)


def _settle(
    traced: Traced, dense: Liveness, masks: Mapping[str, np.ndarray]
) -> tuple[Liveness, dict[str, Part], dict[str, Slices]]:
    """What is live, what stays of each leaf, and the zero slices that this was found with.

    Once columns are cut, a row may have no unmasked entry left, and then more can go. The columns
    do not count as zero themselves: another call that reads them has to be refused.
    """
    zeros = {path: masked_slices(mask) for path, mask in masks.items()}
    while True:
        live = Liveness(dense.flow, {traced.params[p]: zeros[p] for p in masks}, dense.wanted)
        kept = {path: kept_part(value, dense, live) for path, value in traced.params.items()}
        emptied = {path: _emptied(mask, kept[path], zeros[path]) for path, mask in masks.items()}
        if all(flags is None for slices in emptied.values() for flags in slices):
            return live, kept, zeros
        zeros = {path: tuple(map(_either, zeros[path], emptied[path])) for path in masks}


def _emptied(mask: np.ndarray, kept: Part, zeros: Slices) -> Slices:
    """The slices that stay and are not known to be zero, though all that stays of them is."""
    found = []
    for empty, stays, known in zip(masked_slices(mask & _as_mask(kept)), kept, zeros, strict=True):
        if empty is not None:
            empty = empty & (True if stays is None else stays) & (True if known is None else ~known)
        found.append(empty if empty is not None and empty.any() else None)
    return tuple(found)


def _either(a: Flags, b: Flags) -> Flags:
    return b if a is None else a if b is None else a | b


def follow_cuts(
    flow: Dataflow, kept: Mapping[Value, Part], zeros: Zeros | None = None
) -> Mapping[Value, Part]:
    """The part of each output that lies along channels which the inputs keep.

    Running statistics, caches and returned activations are cut by this, as no result depends on
    them. With `zeros`, a channel that is known to be zero without being computed stays too.
    """

    def rule(step: Step, operands: list[Part | None]) -> list[Part]:
        stays: dict[Index, Flags] = {}
        zero = zeros.positions.get(step, {}) if zeros else {}
        for axes, part in zip(step.signature.operands, operands, strict=True):
            for axis, flags in zip(axes, part or (), strict=False):
                for index, held in () if flags is None else axis.split(flags, np.any):
                    if index in zero and step.signature.multiplies_along(index):
                        held = held | zero[index]
                    if index.kind is IndexKind.FREE:
                        stays[index] = _narrowed(stays.get(index), held)
        results = step.signature.results
        return [tuple(simplified(a.join(stays, default=True)) for a in axes) for axes in results]

    def join(old: Part, new: Part) -> Part:
        both = tuple(map(_narrowed, old, new))
        return both if any(map(count_missing, old, both)) else old

    # The one entry that stays of a dead leaf says nothing of channels.
    given = {v: part for v, part in kept.items() if set(shape_of(part, v.shape)) != {1}}
    parts = flow.forward(given, rule, join)
    return {v: parts.get(v, kept.get(v, whole(v))) for v in flow.program.outputs}


def _narrowed(old: Flags, new: Flags) -> Flags:
    """The positions that both have, unless that would leave none."""
    both = new if old is None or new is None else old & new
    return both if both is not None and both.any() else old


def kept_part(value: Value, dense: Liveness, live: Liveness) -> Part:
    """What stays of an input: all but the entries that the masks, and not the example, made dead.

    Rows of a position table beyond the example's length must stay, for instance.
    """
    if value not in dense.needed:
        return whole(value)
    if value not in live.needed:  # One entry stays, as checkpoint formats refuse empty arrays.
        return tuple(simplified(np.arange(size) == 0) for size in value.shape)
    return tuple(
        now if now is None or before is None else simplified(now | ~before)
        for now, before in zip(live.needed[value], dense.needed[value], strict=True)
    )


def _as_mask(part: Part) -> np.ndarray:
    """A part as a mask that broadcasts to the array's shape."""
    sides = (np.ones(1, bool) if flags is None else flags for flags in part)
    return functools.reduce(np.logical_and.outer, sides, np.array(True))


def _select(array: Any, part: Part) -> Any:
    for axis, flags in enumerate(part):
        array = array if flags is None else array.take(np.flatnonzero(flags), axis)
    return array
