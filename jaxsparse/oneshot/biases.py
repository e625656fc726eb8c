"""Finding the leaf that is added to a layer's outputs: its bias, or a batch norm's running mean."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsparse.core.sharding import place_like
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.positions import move_labels, numbering
from jaxsparse.ir.primitives import SUMS
from jaxsparse.ir.trace import Traced
from jaxsparse.ir.uses import ParameterUses, Use
from jaxsparse.oneshot.solvers.matrix_view import MatrixView


class Bias(NamedTuple):
    """A leaf with an entry of its own for each output of a weight.

    Attributes:
        path: The leaf.
        sign: −1 if it is subtracted from the outputs.
        places: Its flat index for each slice and column of the weight.
    """

    path: str
    sign: int
    places: np.ndarray

    def shifted(self, leaf: Any, number: int, shift: np.ndarray) -> Any:
        """The leaf with which the outputs of one slice are larger by `shift`."""
        values = np.array(leaf)
        values.flat[self.places[number]] = values.flat[self.places[number]] + self.sign * shift
        return place_like(values, leaf)


class _Addition(NamedTuple):
    step: Step
    path: str
    sign: int
    pairs: np.ndarray
    """The numbers of some of the weight's outputs, above those of the leaf's entries."""


def find_biases(traced: Traced, views: Mapping[str, MatrixView]) -> dict[str, Bias]:
    """The bias of each of these weights that has one which serves nothing else."""
    uses = ParameterUses(traced, min_ndim=1)
    found = []
    for path, view in views.items():
        own = [_addition(uses, use, view) for use in uses.usages[path].uses]
        additions = [each for each in own if each]
        if own and all(own) and (bias := _as_bias(uses, additions, view)):
            found.append(
                (additions[-1].step.number, uses.usages[path].uses[-1].step.number, path, bias)
            )
    # Of several products that share a bias, the last makes up for the others.
    last = {bias.path: (path, bias) for *_, path, bias in sorted(found)}
    return dict(last.values())


def _as_bias(uses: ParameterUses, additions: list[_Addition], view: MatrixView) -> Bias | None:
    (path, sign), *others = {(each.path, each.sign) for each in additions}
    usage, ops = uses.usages[path], {each.step.op for each in additions}
    outputs, entries = np.unique(np.concatenate([each.pairs for each in additions], 1), axis=1)
    count = view.num_slices * view.matrix_shape[1]
    is_one_each = np.array_equal(outputs, np.arange(count)) and len(set(entries)) == count
    is_private = not usage.uses and all(stop.op in ops for stop in usage.stops)
    if others or not is_one_each or not is_private or entries.min() < 0:
        return None
    return Bias(path, sign, entries.reshape(view.num_slices, -1))


def _addition(uses: ParameterUses, use: Use, view: MatrixView) -> _Addition | None:
    """Follows a product's result, through moves and sums, until a leaf is added to it."""
    if not all(step.preserves_values for step in use.lineage.steps()):
        return None
    labels = use.lineage.labels(numbering(view.shape, view.axes.stack + view.axes.outputs))
    step, position = use.step, use.operand
    while labels is not None and (labels := move_labels(step, position, labels)) is not None:
        if len(step.results) > 1 or not (reader := uses.flow.only_reader(step.results[0])):
            return None
        step, position = reader
        if step.crossing or (step.op.name, position) == ("sub", 1):
            return None
        if step.op.name not in SUMS:
            labels = labels if step.preserves_values else None
        elif step.operands[1 - position] not in uses.data:
            if len(lineages := uses.lineages.get(step.operands[1 - position], [])) != 1:
                return None
            lineage = next(iter(lineages))
            if not all(each.preserves_values for each in lineage.steps()):
                return None
            shape = uses.params[lineage.path].shape
            if (entries := lineage.labels(numbering(shape, range(len(shape))))) is None:
                return None
            pairs = np.stack(np.broadcast_arrays(labels, entries)).reshape(2, -1)
            return _Addition(step, lineage.path, -1 if step.op.name == "sub" else 1, pairs)
    return None
