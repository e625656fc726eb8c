"""Finding the leaf that is added to a layer's outputs: its bias, or a batch norm's running mean."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsparse.calibration.matrix_view import MatrixView
from jaxsparse.core.sharding import place_like
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.positions import move_labels, numbering
from jaxsparse.ir.primitives import SUMS, sign_in_sum
from jaxsparse.ir.uses import ParameterUses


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
        places = self.places[number]
        values.flat[places] = values.flat[places] + self.sign * shift
        return place_like(values, leaf)


class _Addition(NamedTuple):
    """A step that adds a leaf to a matmul's result.

    Attributes:
        pairs: Two rows: the numbers of some of the weight's outputs, and of the leaf's entries.
    """

    step: Step
    path: str
    sign: int
    pairs: np.ndarray


def find_biases(model: AnalysedModel, views: Mapping[str, MatrixView]) -> dict[str, Bias]:
    """The bias of each of these weights that has one which serves nothing else."""
    uses = model.uses_with_vectors
    biases = {}
    lateness = {}
    for path, view in views.items():
        matmuls = uses.layers_of(path)
        found = [_find_addition(uses, matmul, view) for matmul in matmuls]
        additions = [addition for addition in found if addition is not None]
        if not matmuls or len(additions) < len(matmuls):
            continue
        bias = _as_bias(uses, additions, view)
        if bias is not None:
            biases[path] = bias
            lateness[path] = additions[-1].step.number, matmuls[-1].step.number, path

    # Of several matmuls that share a bias, the last makes up for the others.
    owners = {biases[path].path: path for path in sorted(biases, key=lateness.__getitem__)}
    return {path: biases[path] for path in owners.values()}


def _as_bias(uses: ParameterUses, additions: list[_Addition], view: MatrixView) -> Bias | None:
    """The leaf of these additions, if it is one, with an entry for each output and no other use."""
    leaves = {(addition.path, addition.sign) for addition in additions}
    if len(leaves) > 1:
        return None
    path, sign = leaves.pop()
    usage = uses.usages[path]
    ops = {addition.step.op for addition in additions}
    if usage.uses or any(stop.op not in ops for stop in usage.stops):
        return None

    pairs = np.concatenate([addition.pairs for addition in additions], axis=1)
    outputs, entries = np.unique(pairs, axis=1)
    count = view.num_slices * view.matrix_shape[1]
    is_one_each = np.array_equal(outputs, np.arange(count)) and len(set(entries)) == count
    if not is_one_each or entries.min() < 0:
        return None
    return Bias(path, sign, entries.reshape(view.num_slices, -1))


def _find_addition(uses: ParameterUses, matmul: LinearLayer, view: MatrixView) -> _Addition | None:
    """Follows a matmul's result, through moves and sums, until a leaf is added to it."""
    if matmul.change is not None:
        return None
    outputs = matmul.lineage.labels(numbering(view.shape, view.axes.stack + view.axes.outputs))
    if outputs is None:
        return None
    step = matmul.step
    position = matmul.operand
    while True:
        outputs = move_labels(step, position, outputs)
        reader = uses.flow.only_reader(step.results[0])
        if outputs is None or reader is None or len(step.results) > 1:
            return None
        step, position = reader
        if step.crossing:
            return None
        if step.op.name in SUMS:
            if sign_in_sum(step.op, position) < 0:
                return None
            if step.operands[1 - position] not in uses.activations:
                return _leaf_addition(uses, step, 1 - position, outputs)
        elif not step.preserves_values:
            return None


def _leaf_addition(
    uses: ParameterUses, step: Step, position: int, outputs: np.ndarray
) -> _Addition | None:
    """The addition, if this operand of the sum holds the very entries of one leaf."""
    lineages = uses.lineages.get(step.operands[position], [])
    if len(lineages) != 1 or lineages[0].first_change is not None:
        return None
    (lineage,) = lineages
    shape = lineage.parameter.shape
    entries = lineage.labels(numbering(shape, range(len(shape))))
    if entries is None:
        return None
    pairs = np.stack(np.broadcast_arrays(outputs, entries)).reshape(2, -1)
    return _Addition(step, lineage.path, sign_in_sum(step.op, position), pairs)
