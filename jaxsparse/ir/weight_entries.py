"""Which slice, row and column of a weight each entry of a derived value holds."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxsparse.core.layout import Axes, extent
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.lineage import Lineage
from jaxsparse.ir.positions import NONE, numbering
from jaxsparse.ir.primitives import SUMS
from jaxsparse.ir.program import Value


class NotAMatrix(Exception):
    """A value is not a rearranged part of a weight. The message says why, of the weight as "it"."""


@dataclasses.dataclass(frozen=True, eq=False)
class SliceChoice:
    """A `stack[index]` whose index is only known as the program runs: an expert, or a layer.

    Attributes:
        step: The indexing.
        slices: The slice of the weight's stack that each value of the index stands for.
    """

    step: Step
    slices: np.ndarray

    @property
    def index(self) -> Value:
        return self.step.operands[1]

    @property
    def is_scalar(self) -> bool:
        """Whether one slice is chosen for all the tokens."""
        return self.step.op.name == "dynamic_slice"


class WeightEntries(NamedTuple):
    """Labels for the entries of a value, with a leading axis for each scan round it.

    They have length 1 along the axes that they do not vary on. An entry that comes from another
    array, as after a concatenation, has `NONE` in all three.

    Attributes:
        slices: The flat index over the weight's stack axes. With a `choice`, it is the flat
            position in `choice.index` of the index that picks the slice.
        rows: The flat index over its window and input axes.
        columns: The flat index over its output axes.
        choice: The indexing that picks slices as the program runs, if there is one.
    """

    slices: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    choice: SliceChoice | None = None


def follow_entries(lineage: Lineage, axes: Axes) -> WeightEntries:
    """Numbers a weight's entries by these axes, and carries the numbers along to a value.

    The value may have an offset, or a factor for each output: see `lineage.first_change`.

    Raises:
        NotAMatrix: The entries are changed in any other way, or cannot be told apart.
    """
    first, *later = lineage.history()
    shape = first.value.shape
    slices = {first: numbering(shape, axes.stack)}
    rows = {first: numbering(shape, axes.window + axes.inputs)}
    columns = {first: numbering(shape, axes.outputs)}
    # Chosen slices are numbered after the fixed ones, so that a mix of the two shows.
    first_chosen = extent(shape, axes.stack)
    choice = None

    for each in later:
        step = each.step
        assert step is not None
        parent = next(iter(each.parents.values()))
        if step.crossing:
            _check_crossing(each, step, (slices, rows, columns))
        elif not step.preserves_values:
            _check_affine(each, step, rows[parent], follows_choice=choice is not None)

        new_slices = each.labels_from(slices)
        new_rows = each.labels_from(rows)
        new_columns = each.labels_from(columns)
        if new_slices is None and choice is None and _takes_whole_slices(step, slices[parent]):
            choice = SliceChoice(step, slices[parent].ravel())
            new_slices = first_chosen + _index_positions(step, slices[parent].ndim)
        if new_slices is None or new_rows is None or new_columns is None:
            raise _not_followed(step)
        slices[each] = new_slices
        rows[each] = new_rows
        columns[each] = new_columns

    final = slices[lineage]
    if choice is not None:
        is_own = final != NONE
        if (final[is_own] < first_chosen).any():
            raise NotAMatrix(f"the slice that the {choice.step.op.place} picks meets a fixed one")
        final = np.where(is_own, final - first_chosen, NONE)
    return WeightEntries(final, rows[lineage], columns[lineage], choice)


def _not_followed(step: Step) -> NotAMatrix:
    op = step.op
    if op.name in ("gather", "dynamic_slice"):
        return NotAMatrix(f"the {op.name} at {op.source} takes other parts than whole experts")
    return NotAMatrix(f"it cannot be followed through the {op.name} at {op.source}")


def _check_crossing(
    lineage: Lineage, step: Step, labelings: tuple[dict[Lineage, np.ndarray], ...]
) -> None:
    """Refuses a `cond` whose branches give different weights, and a device's shard of one."""
    op = step.op
    first, *others = lineage.parents.values()
    is_same = len(lineage.parents) == len(step.operands) - step.control
    for labels in labelings:
        is_same &= all(np.array_equal(labels[first], labels[other]) for other in others)
    if not is_same:
        raise NotAMatrix(f"the {op.name} at {op.source} chooses between it and another")
    if step.crossing != "slice" and step.kind != "copy":
        raise NotAMatrix(f"it is split among devices by the {op.name} at {op.source}")


def _check_affine(lineage: Lineage, step: Step, rows: np.ndarray, *, follows_choice: bool) -> None:
    """Refuses what changes a weight by more than an offset, or a factor for each output."""
    op = step.op
    position, *other_positions = lineage.parents
    if not other_positions:
        # `jnp.take` fills in for indices that are out of range with a `select_n`.
        if op.name in SUMS or (op.name == "select_n" and follows_choice):
            return
        is_scaling = op.name in ("mul", "neg", "select_n") or (op.name == "div" and position == 0)
        factors = [value for k, value in enumerate(step.operands) if k != position]
        if is_scaling and not any(_varies_with(factor, rows) for factor in factors):
            return
    raise NotAMatrix(f"the {op.name} at {op.source} changes it entry by entry")


def _varies_with(value: Value, labels: np.ndarray) -> bool:
    """Whether a value is longer than 1 along some axis on which the labels vary."""
    pairs = zip(reversed(value.shape), reversed(labels.shape), strict=False)
    return any(size != 1 and labelled > 1 for size, labelled in pairs)


def _takes_whole_slices(step: Step, slices: np.ndarray) -> bool:
    """Whether it is `stack[index]`, where only the first axis tells the slices apart."""
    op = step.op
    if op.name not in ("gather", "dynamic_slice"):
        return False
    if op.name == "gather" and op.params["dimension_numbers"].operand_batching_dims:
        return False
    length, *rest = step.operands[0].shape
    is_one_each = slices.size == slices.shape[-1 - len(rest)] == length
    return is_one_each and tuple(op.params["slice_sizes"]) == (1, *rest)


def _index_positions(step: Step, labels_ndim: int) -> np.ndarray:
    """For each entry of `stack[index]`, the flat position in `index` that picked it."""
    if step.op.name == "dynamic_slice":
        return np.zeros((1,) * labels_ndim, np.int32)
    numbers = step.op.params["dimension_numbers"]
    shape = step.operands[1].shape
    positions = np.arange(math.prod(shape)).reshape(shape)
    positions = positions[..., numbers.start_index_map.index(0)]
    positions = np.expand_dims(positions, numbers.offset_dims)
    loops = labels_ndim - step.operands[0].ndim
    return np.expand_dims(positions, tuple(range(loops)))
