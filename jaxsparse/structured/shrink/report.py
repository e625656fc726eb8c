"""What `shrink` removed, and what kept it from removing more."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from jaxsparse.core.layout import Shape, other_axes
from jaxsparse.core.messages import listing
from jaxsparse.ir.coupling.scanned_layers import ScannedLayers
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.obstacles import Obstacle, obstacle_at
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Axis, IndexKind
from jaxsparse.ir.trace import Traced
from jaxsparse.structured.shrink.liveness import Liveness
from jaxsparse.structured.shrink.parts import Part, count_missing, is_whole, shape_of, whole

_WHOLE_GROUPS = "can lose only whole groups of channels, or the same ones in every group"


@dataclasses.dataclass(frozen=True, repr=False)
class ShrinkReport:
    """The outcome of `shrink`. Print it for a summary.

    Attributes:
        shapes: Each leaf's shape before and after.
        obstacles: What keeps channels in the program that some consumer has no use for.

    Example:
        >>> fn = lambda p, x: jnp.tanh(x @ p["up"]) @ p["down"]
        >>> params = {"up": jnp.ones((2, 3)), "down": jnp.ones((3, 1))}
        >>> masks = {"down": jnp.array([[True], [False], [True]])}
        >>> small_fn, small = js.shrink(fn, params, masks, jnp.ones((5, 2)))
        >>> small_fn.report
        6 of 9 parameters remain.
        - down: (3, 1) -> (2, 1)
        - up: (2, 3) -> (2, 2)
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
        changes = []
        for path, (before, after) in self.shapes.items():
            if before != after:
                changes.append(f"{path}: {before} -> {after}")
        text = f"{self.size_after:,} of {self.size_before:,} parameters remain."
        text += listing(changes, None)
        if self.obstacles:
            text += f"\nIn the way:{listing(self.obstacles, None)}"
        return text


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
    for step in sorted(live.live_steps, key=lambda step: step.number, reverse=True):
        if step in dense.live_steps and not varying.isdisjoint(step.results):
            found += _computed_but_unread(step, dense, live)
            found += _read_by_others(step, dense, live, varying)
    return tuple(dict.fromkeys(found))


def _masked_but_stored(
    traced: Traced, live: Liveness, kept: Mapping[str, Part]
) -> Iterator[Obstacle]:
    for path, value in traced.params.items():
        small_shape = shape_of(kept[path], value.shape)
        for axis, zeros in enumerate(live.zeros.slices.get(value, ())):
            if zeros is None or small_shape[axis] <= 1:
                continue
            count = count_missing(kept[path][axis], ~zeros)
            if count:
                cause = _end_of_zeros(live, value, axis)
                yield Obstacle(path, f"keeps {count} masked channels on axis {axis}, as {cause}")


def _end_of_zeros(live: Liveness, value: Value, axis: int) -> Obstacle:
    """Follows zero slices that are computed nonetheless, to the step that needs them."""
    while True:
        reader = _reader_of_zeros(live, value, axis)
        if reader is None:
            break
        step, position = reader
        subscript = step.signature.operands[position][axis]
        onward = [
            (result, result_axis)
            for result, result_axis in _result_axes(step, subscript)
            if _includes_zeros(live, result, result_axis, live.needed.get(result))
        ]
        if step.is_loop_state or not onward:
            return Obstacle(step.op.place, _why_zeros_end(step, subscript))
        value, axis = onward[0]

    if value in live.flow.program.outputs:
        return Obstacle("fn", "returns them")
    if value in live.flow.writers:
        return Obstacle(live.flow.writers[value].op.place, _WHOLE_GROUPS)
    return Obstacle("this call", "does not read them, and one with other shapes may")


def _reader_of_zeros(live: Liveness, value: Value, axis: int) -> tuple[Step, int] | None:
    for step, position, part in _live_readers(live, value):
        if _includes_zeros(live, value, axis, part):
            return step, position
    return None


def _includes_zeros(live: Liveness, value: Value, axis: int, part: Part | None) -> bool:
    """Whether a part of a value has some of its zero slices along an axis."""
    zeros = live.zeros.slices.get(value, whole(value))[axis]
    return part is not None and zeros is not None and count_missing(part[axis], ~zeros) > 0


def _why_zeros_end(step: Step, subscript: Axis) -> str:
    for index in subscript.indices:
        if index.kind in (IndexKind.FIXED, IndexKind.POOLED):
            return obstacle_at(step, index).reason
    if not (subscript.is_plain or subscript.joined):
        return _WHOLE_GROUPS
    if step.kind == "elementwise":
        return "may make them non-zero, as a bias or an activation does, and later layers read them"
    return "is not known to keep them zero, and later layers read them"


def _uneven_layers(
    traced: Traced, live: Liveness, small_masks: Mapping[str, np.ndarray]
) -> Iterator[Obstacle]:
    """Slices that stay although some layers of a scan, but not all, have them masked."""
    masked = {path: traced.params[path] for path in small_masks}
    for path, layer_axis in ScannedLayers(live.flow, masked).axes.items():
        mask = small_masks[path]
        if mask.ndim <= 2:
            continue
        for axis in other_axes(mask.ndim, [layer_axis]):
            is_empty = ~np.any(mask, other_axes(mask.ndim, [layer_axis, axis]), keepdims=True)
            is_uneven = np.any(is_empty, layer_axis) & ~np.all(is_empty, layer_axis)
            if is_uneven.any():
                yield Obstacle(
                    path,
                    f"keeps {is_uneven.sum()} channels on axis {axis} that only some of its layers "
                    "mask, as the layers of a scan share one program",
                )


def _computed_but_unread(step: Step, dense: Liveness, live: Liveness) -> Iterator[Obstacle]:
    """The step computes channels that nothing reads, and it did not do so without the masks."""
    parts = live.live_steps[step].results
    for (value, subscripts), computed in zip(step.writes(), parts, strict=True):
        if computed is None or value not in live.needed or value not in dense.needed:
            continue
        for axis, subscript in enumerate(subscripts):
            needed = live.needed[value][axis]
            needed_before = dense.needed[value][axis]
            if count_missing(computed[axis], needed) and count_missing(needed_before, needed):
                reason = _why_all_are_read(step, subscript)
                yield Obstacle(step.op.place, f"{reason}, so it computes unread ones")


def _read_by_others(
    step: Step, dense: Liveness, live: Liveness, varying: Collection[Value]
) -> Iterator[Obstacle]:
    """The masks let the step do without channels of an operand, but they are computed anyway."""
    for position, value in enumerate(step.operands):
        read = live.live_steps[step].operands[position]
        read_before = dense.live_steps[step].operands[position]
        if read is None or read_before is None or value not in varying:
            continue
        for axis, (flags, flags_before) in enumerate(zip(read, read_before, strict=True)):
            if flags is None:
                continue
            spared = ~flags if flags_before is None else flags_before & ~flags
            if count_missing(live.needed[value][axis], ~spared):
                yield last_reader(live, value, axis)


def last_reader(live: Liveness, value: Value, axis: int) -> Obstacle:
    """Follows an axis, by way of whichever step reads the most of it, to where it ends."""
    outputs = zip(live.flow.program.outputs, live.wanted, strict=False)
    returned = {output for output, part in outputs if is_whole(part)}
    seen = set()
    while value not in returned:
        seen.add(value)
        reader = _widest_reader(live, value, axis)
        if reader is None and value in live.flow.program.outputs:
            break
        if reader is None:
            return Obstacle("a custom derivative", "may read every channel of an operand")
        step, position = reader
        subscript = step.signature.operands[position][axis]
        onward = [
            (result, result_axis)
            for result, result_axis in _result_axes(step, subscript)
            if result in live.needed and result not in seen
        ]
        if not onward:
            reason = _why_all_are_read(step, subscript)
            return Obstacle(step.op.place, f"{reason}, so its input keeps them all")
        value, axis = onward[0]
    return Obstacle("fn", "returns the channels, so they are all computed")


def _live_readers(live: Liveness, value: Value) -> Iterator[tuple[Step, int, Part]]:
    """Each step that still reads a value, with the operand's position and the part that is read."""
    for step, position in live.flow.readers.get(value, ()):
        if step in live.live_steps:
            part = live.live_steps[step].operands[position]
            if part is not None:
                yield step, position, part


def _widest_reader(live: Liveness, value: Value, axis: int) -> tuple[Step, int] | None:
    widths = {}
    for step, position, part in _live_readers(live, value):
        widths[step, position] = shape_of(part, value.shape)[axis]
    return max(widths, key=lambda reader: widths[reader], default=None)


def _result_axes(step: Step, subscript: Axis) -> Iterator[tuple[Value, int]]:
    """The axes of a step's results that an axis of an operand goes on as, channel by channel."""
    if any(index.kind is not IndexKind.FREE and index.size != 1 for index in subscript.indices):
        return
    for result, subscripts in step.writes():
        for axis, other in enumerate(subscripts):
            if not set(subscript.indices).isdisjoint(other.indices):
                yield result, axis


def _why_all_are_read(step: Step, subscript: Axis) -> str:
    for index in subscript.indices:
        if index.kind is IndexKind.SUMMED and len(step.operands) > 1:
            return "has unmasked weights for channels that are masked elsewhere"
        if index.kind is not IndexKind.FREE:
            return obstacle_at(step, index).reason
    return _WHOLE_GROUPS
