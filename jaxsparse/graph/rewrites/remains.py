"""What stays of each parameter once the channels that masks have made dead are gone."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.graph.program import Value
from jaxsparse.graph.rewrites.flow import Flow
from jaxsparse.graph.rewrites.leaves import put_like, require_concrete, with_shape
from jaxsparse.graph.rewrites.liveness import (
    Liveness,
    Part,
    count_missing,
    is_whole,
    shape_of,
    simplified,
    whole,
)
from jaxsparse.graph.rewrites.shrink_report import ShrinkReport, find_obstacles
from jaxsparse.graph.rewrites.signatures import Flags
from jaxsparse.graph.rewrites.stacks import LineUp
from jaxsparse.graph.rewrites.zeros import Slices, masked_slices
from jaxsparse.graph.tracing import Traced


class Remains:
    """The outcome of following some masks through one traced call of a model.

    Attributes:
        kept: The part of each leaf that stays.
        zeros: The slices of each masked leaf that are zero.
        masks: The masks of the leaves in which pruned entries stay, cut like them.
        report: The same for users.
    """

    def __init__(self, traced: Traced, masks: Mapping[str, np.ndarray]) -> None:
        dense = Liveness(Flow(traced.program), {})
        self._line_up = LineUp(traced, dense.flow, masks)
        masks = {path: self._line_up.reorder(path, mask) for path, mask in masks.items()}
        live, self.kept, masks = _settle(traced, dense, masks)
        self.zeros = {path: live.zeros.slices[traced.params[path]] for path in masks}
        left = {path: _select(mask, self.kept[path]) for path, mask in masks.items()}
        self.masks = {path: mask for path, mask in left.items() if not mask.all()}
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
        return put_like(array, leaf)

    def check(self, traced: Traced, live: Liveness) -> None:
        """Refuses another call of the model unless what stays is enough for it."""
        self._line_up.check(traced, live.flow)
        for path, value in traced.params.items():
            if any(map(count_missing, live.needed.get(value, ()), self.kept[path])):
                raise ValueError(
                    f"This call needs entries of {path!r} that shrink removed, as the call that it "
                    "was shown did not use them. Shrink a function that makes both calls. If this "
                    "one returns new batch statistics, use small_fn.adapt(fn), and return them "
                    "under the paths that they have in the params. If it merges a symbolic size "
                    "and the heads into one axis, export it with a fixed size."
                )


def _settle(
    traced: Traced, dense: Liveness, masks: Mapping[str, np.ndarray]
) -> tuple[Liveness, dict[str, Part], Mapping[str, np.ndarray]]:
    """What is live, what stays of each leaf, and the masks that this was found with.

    Once columns are cut, a row may have no unmasked entry left, and then more can go.
    """
    zeros = {path: masked_slices(mask) for path, mask in masks.items()}
    while True:
        live = Liveness(dense.flow, {traced.params[path]: zeros[path] for path in masks})
        kept = {path: _kept(value, dense, live) for path, value in traced.params.items()}
        narrower = {path: mask & _as_mask(kept[path]) for path, mask in masks.items()}
        found = {path: masked_slices(mask) for path, mask in narrower.items()}
        if all(_count(found[p], kept[p]) == _count(zeros[p], kept[p]) for p in masks):
            return live, kept, masks
        zeros, masks = found, narrower


def _count(zeros: Slices, kept: Part) -> int:
    """How many zero slices stay."""

    def along(zero: Flags, flags: Flags) -> int:
        return 0 if zero is None else count_missing(flags, ~zero)

    return sum(map(along, zeros, kept))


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
