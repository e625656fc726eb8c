"""What stays of each parameter once the channels that masks have made dead are gone."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.sharding import place_like, with_shape
from jaxsparse.ir.dataflow import Flow
from jaxsparse.ir.program import Value
from jaxsparse.ir.signatures import Flags, Index, Role, is_known
from jaxsparse.ir.tracing import Traced
from jaxsparse.ir.updates import count_results, new_versions
from jaxsparse.structured.leaves import require_concrete
from jaxsparse.structured.liveness import (
    Liveness,
    Part,
    count_missing,
    is_whole,
    shape_of,
    simplified,
    whole,
)
from jaxsparse.structured.shrink_report import ShrinkReport, find_obstacles, last_reader
from jaxsparse.structured.stacks import LineUp
from jaxsparse.structured.zeros import Slices, masked_slices


class Remains:
    """The outcome of following some masks through one call of a model, traced `with_updates`.

    Attributes:
        kept: The part of each leaf that stays.
        zeros: The slices of each masked leaf that are zero.
        masks: The masks of the leaves in which pruned entries stay, cut like them.
        report: The same for users.
    """

    def __init__(self, traced: Traced, masks: Mapping[str, np.ndarray]) -> None:
        flow, versions = Flow(traced.program), new_versions(traced)
        # Updates keep nothing alive: they are cut to fit the leaves that they replace.
        results = flow.program.outputs[: count_results(traced)]
        dense = Liveness(flow, {}, list(map(whole, results)))
        self._line_up = LineUp(traced, flow, masks, versions)
        masks = {path: self._line_up.reorder(path, mask) for path, mask in masks.items()}
        live, self.kept, self.zeros = _settle(traced, dense, masks)
        if unread := {k: p for k, p in versions.items() if traced.params[p] not in dense.needed}:
            left = _follow_cuts(flow, {traced.params[p]: self.kept[p] for p in self.kept})
            self.kept |= {path: left[flow.program.outputs[k]] for k, path in unread.items()}
        cut = {path: _select(mask, self.kept[path]) for path, mask in masks.items()}
        self.masks = {path: mask for path, mask in cut.items() if not mask.all()}
        self.report = ShrinkReport(
            {p: (v.shape, shape_of(self.kept[p], v.shape)) for p, v in traced.params.items()},
            find_obstacles(traced, dense, live, self.kept),
        )

    def cut(self, path: str, leaf: Any) -> Any:
        """What stays of a leaf, or of an array of its shape."""
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return with_shape(leaf, shape_of(self.kept[path], leaf.shape))
        if is_whole(self.kept[path]) and not (path in self.masks or self._line_up.moves(path)):
            return leaf
        require_concrete({path: leaf}, "params", "shrink")
        array = _select(self._line_up.reorder(path, np.asarray(leaf)), self.kept[path])
        if path in self.masks:
            array = np.where(self.masks[path], array, np.zeros((), array.dtype))
        return place_like(array, leaf)

    def check(self, traced: Traced, live: Liveness, versions: Mapping[int, str]) -> None:
        """Refuses another call of the model unless what stays is enough for it."""
        self._line_up.check(traced, live.flow, versions)
        for path, value in traced.params.items():
            missing = list(map(count_missing, live.needed.get(value, ()), self.kept[path]))
            if any(missing):
                axis = missing.index(max(missing))
                raise ValueError(
                    f"This call needs entries of {path!r} that shrink removed, as the call that it "
                    f"was shown did not use them: {last_reader(live, value, axis)}. "
                    f"Shrink a function that makes both calls. {_hint(traced)}"
                )


def _hint(traced: Traced) -> str:
    if not all(is_known(*value.shape) for value in traced.args):
        return "If this one merges a symbolic size and the channels into one axis, fix that size."
    return (
        "If this one returns new state, such as batch statistics, use small_fn.adapt(fn), and "
        "return it under the paths that it has in the params."
    )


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
        kept = {path: _kept(value, dense, live) for path, value in traced.params.items()}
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


def _follow_cuts(flow: Flow, kept: Mapping[Value, Part]) -> Mapping[Value, Part]:
    """The part of each value that lies along channels which the leaves keep.

    Running statistics are cut by this in training mode, where no result depends on them.
    """
    parts = {value: whole(value) for value in flow.program.outputs} | dict(kept)
    for step in flow.steps:
        stays: dict[Index, Flags] = {}
        for value, axes in step.reads():
            for axis, flags in zip(axes, parts.get(value, ()), strict=False):
                for index, held in () if flags is None else axis.split(flags, np.any):
                    if index.role is Role.FREE and (held & stays.get(index, True)).any():
                        stays[index] = held & stays.get(index, True)
        for value, axes in step.writes():
            parts[value] = tuple(simplified(axis.join(stays, default=True)) for axis in axes)
    return parts


def _kept(value: Value, dense: Liveness, live: Liveness) -> Part:
    """What stays of a leaf: all but the entries that the masks, and not the example, made dead.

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


def _select(array: np.ndarray, part: Part) -> np.ndarray:
    for axis, flags in enumerate(part):
        array = array if flags is None else array.compress(flags, axis)
    return array
