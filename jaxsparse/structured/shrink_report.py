"""What `shrink` removed, and what kept it from removing more."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from jaxsparse.core.layout import Shape, other_axes
from jaxsparse.core.messages import listing
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Axis, IndexKind
from jaxsparse.ir.trace import Traced
from jaxsparse.structured.liveness import Liveness, Part, count_missing, is_whole, shape_of, whole
from jaxsparse.structured.obstacles import Obstacle, what_it_does
from jaxsparse.structured.scanned_layers import ScannedLayers

_WHOLE_GROUPS = "can lose only whole groups of channels, or the same ones in every group"


@dataclasses.dataclass(frozen=True, repr=False)
class ShrinkReport:
    """The outcome of `shrink`. Print it for a summary.

    Attributes:
        shapes: Each leaf's shape before and after.
        obstacles: What keeps channels in the program that some consumer has no use for.
    """

    shapes: Mapping[str, tuple[Shape, Shape]]
    obstacles: tuple[Obstacle, ...]

    @property
    def size_before(self) -> int:
        return sum(math.prod(before) for before, _ in self.shapes.values())

    @property
    def size_after(self) -> int:
        return sum(math.prod(after) for _, after in self.shapes.values())

    def __repr__(self) -> str:
        cut = (f"{path}: {a} -> {b}" for path, (a, b) in self.shapes.items() if a != b)
        text = f"{self.size_after:,} of {self.size_before:,} parameters remain.{listing(cut, None)}"
        return f"{text}\nIn the way:{listing(self.obstacles, None)}" if self.obstacles else text


def find_obstacles(
    traced: Traced,
    dense: Liveness,
    live: Liveness,
    kept: Mapping[str, Part],
    small_masks: Mapping[str, np.ndarray],
) -> tuple[Obstacle, ...]:
    """The places where the masked program computes or stores channels that it might have lost."""
    found = [*_masked_but_stored(traced, live, kept), *_uneven_layers(traced, live, small_masks)]
    # What follows from constants alone, such as a head mask of ones, is no loss.
    varying = live.flow.descendants(live.flow.program.inputs)
    for step in sorted(live.live_steps, key=lambda step: -step.number):
        if step in dense.live_steps and not varying.isdisjoint(step.results):
            found += _computed_in_vain(step, dense, live)
            found += _read_by_others(step, dense, live, varying)
    return tuple(dict.fromkeys(found))


def _masked_but_stored(
    traced: Traced, live: Liveness, kept: Mapping[str, Part]
) -> Iterator[Obstacle]:
    for path, value in traced.params.items():
        for axis, zeros in enumerate(live.zeros.slices.get(value, ())):
            count = 0 if zeros is None else count_missing(kept[path][axis], ~zeros)
            if count and shape_of(kept[path], value.shape)[axis] > 1:
                cause = _end_of_zeros(live, value, axis)
                yield Obstacle(path, f"keeps {count} masked channels on axis {axis}, as {cause}")


def _end_of_zeros(live: Liveness, value: Value, place: int) -> Obstacle:
    """Follows zero slices that are computed nonetheless, to the step that needs them."""

    def takes_zeros(value: Value, place: int, part: Part | None) -> bool:
        zeros = live.zeros.slices.get(value, whole(value))[place]
        return part is not None and zeros is not None and count_missing(part[place], ~zeros) > 0

    while reader := next(
        (
            (step, position)
            for step, position in live.flow.readers.get(value, ())
            if step in live.live_steps
            and takes_zeros(value, place, live.live_steps[step].operands[position])
        ),
        None,
    ):
        step, axis = reader[0], reader[0].signature.operands[reader[1]][place]
        onward = [
            (result, k)
            for result, axes in step.writes()
            for k, other in enumerate(axes)
            if _continues(axis, other) and not step.is_loop_state
            if takes_zeros(result, k, live.needed.get(result))
        ]
        if not onward:
            return Obstacle(step.op.place, _why_zeros_end(step, axis))
        value, place = onward[0]
    if value in live.flow.program.outputs:
        return Obstacle("fn", "returns them")
    if value in live.flow.writers:
        return Obstacle(live.flow.writers[value].op.place, _WHOLE_GROUPS)
    return Obstacle("this call", "does not read them, and one with other shapes may")


def _why_zeros_end(step: Step, axis: Axis) -> str:
    if ends := [i for i in axis.indices if i.kind in (IndexKind.FIXED, IndexKind.POOLED)]:
        return what_it_does(step, ends[0])
    if not (axis.is_plain or axis.joined):
        return _WHOLE_GROUPS
    if step.kind == "elementwise":
        return "may make them non-zero, as a bias or an activation does, and later layers read them"
    return "is not known to keep them zero, and later layers read them"


def _uneven_layers(
    traced: Traced, live: Liveness, small_masks: Mapping[str, np.ndarray]
) -> Iterator[Obstacle]:
    """Slices that stay although some layers of a scan, but not all, have them masked."""
    stacks = ScannedLayers(live.flow, {path: traced.params[path] for path in small_masks}).axes
    for path, stack in stacks.items():
        mask = small_masks[path]
        for axis in other_axes(mask.ndim, [stack]) if mask.ndim > 2 else ():
            empty = ~np.any(mask, other_axes(mask.ndim, [stack, axis]), keepdims=True)
            if count := int((np.any(empty, stack) & ~np.all(empty, stack)).sum()):
                yield Obstacle(
                    path,
                    f"keeps {count} channels on axis {axis} that only some of its layers mask, as "
                    "the layers of a scan share one program",
                )


def _computed_in_vain(step: Step, dense: Liveness, live: Liveness) -> Iterator[Obstacle]:
    """The step computes channels that nothing reads, and it did not do so without the masks."""
    for k, (value, axes) in enumerate(step.writes()):
        if value not in live.needed or value not in dense.needed:
            continue
        for axis, computed, needed, before in zip(
            axes,
            live.live_steps[step].results[k] or (),
            live.needed[value],
            dense.needed[value],
            strict=False,
        ):
            if count_missing(computed, needed) and count_missing(before, needed):
                yield Obstacle(step.op.place, f"{_why(step, axis)}, so it computes unread ones")


def _read_by_others(
    step: Step, dense: Liveness, live: Liveness, varying: Collection[Value]
) -> Iterator[Obstacle]:
    """The masks let the step do without channels of an operand, but they are computed anyway."""
    for value, now, before in zip(
        step.operands, live.live_steps[step].operands, dense.live_steps[step].operands, strict=True
    ):
        if now is None or before is None or value not in varying:
            continue
        for k, (wanted, needed) in enumerate(zip(now, live.needed[value], strict=True)):
            if wanted is None:
                continue
            spared = ~wanted if before[k] is None else before[k] & ~wanted
            if count_missing(needed, ~spared):
                yield last_reader(live, value, k)


def last_reader(live: Liveness, value: Value, place: int) -> Obstacle:
    """Follows an axis, by way of whichever step reads the most of it, to where it ends."""
    outputs = zip(live.flow.program.outputs, live.wanted, strict=False)
    seen, returned = set(), {output for output, part in outputs if is_whole(part)}
    while value not in returned:
        seen.add(value)
        readers = [
            (shape_of(part, value.shape)[place], -order, step, position)
            for order, (step, position) in enumerate(live.flow.readers.get(value, ()))
            if step in live.live_steps
            and (part := live.live_steps[step].operands[position]) is not None
        ]
        if not readers:
            if value in live.flow.program.outputs:
                break
            return Obstacle("a custom derivative", "may read every channel of an operand")
        *_, step, position = max(readers)
        axis = step.signature.operands[position][place]
        onward = (
            (result, k)
            for result, axes in step.writes()
            for k, other in enumerate(axes)
            if result in live.needed and result not in seen and _continues(axis, other)
        )
        following = next(onward, None)
        if following is None:
            return Obstacle(step.op.place, f"{_why(step, axis)}, so its input keeps them all")
        value, place = following
    return Obstacle("fn", "returns the channels, so they are all computed")


def _continues(axis: Axis, other: Axis) -> bool:
    ends = any(index.kind is not IndexKind.FREE and index.size != 1 for index in axis.indices)
    return not ends and not set(axis.indices).isdisjoint(other.indices)


def _why(step: Step, axis: Axis) -> str:
    index = next((index for index in axis.indices if index.kind is not IndexKind.FREE), None)
    if index is None:
        return _WHOLE_GROUPS
    if index.kind is IndexKind.SUMMED and len(step.operands) > 1:
        return "has unmasked weights for channels that are masked elsewhere"
    return what_it_does(step, index)
