"""The layers that read the channels: what each channel is worth to them, and refitting them."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.core.progress import Advance
from jaxsparse.ir.positions import NONE
from jaxsparse.ir.uses import ParameterUses
from jaxsparse.oneshot.biases import find_biases
from jaxsparse.oneshot.calibration.collect import Calibration, Options, Parts, TracedBatches
from jaxsparse.oneshot.calibration.layer_inputs import Layer
from jaxsparse.oneshot.curvature import Gradients
from jaxsparse.oneshot.fitting import refit_rows, with_inputs
from jaxsparse.oneshot.solvers.matrix_view import MatrixView
from jaxsparse.oneshot.solvers.obs import Surgeon, removal_order
from jaxsparse.oneshot.state import PruningState
from jaxsparse.structured.groups import ChannelGroup

_ROWS_SAMPLED = 256
_MOST_SAMPLES = 8

_Columns = tuple[int, ...]


class RemovalOrder(NamedTuple):
    """The order in which a group's channels go.

    Attributes:
        order: The channels, with a row for each copy: a layer, expert or group that ranks its own.
        damages: The loss that each column of `order` adds in its turn.
    """

    order: np.ndarray
    damages: np.ndarray


def reader_views(uses: ParameterUses, group: ChannelGroup) -> dict[str, MatrixView]:
    """The weights that sum over a group's channels. Empty if one of its weights is no matrix."""
    views: dict[str, MatrixView] = {}
    for path, axis in group.weights:
        for use in uses.usages[path].uses if path in uses.usages else ():
            if use.axes is None:
                return {}
            if axis in use.axes.inputs:
                views.setdefault(path, MatrixView(uses.params[path].shape, use.axes))
    return views


class _Reading(NamedTuple):
    """Where a layer reads one copy of a group: each channel's rows, and flags for the columns."""

    group: int
    copy: int
    rows: np.ndarray
    columns: np.ndarray


class Readers:
    """The layers that read some groups, and the two passes of the batches through them.

    Attributes:
        views: Their weights as matrices.
        caveats: What could not be calibrated or refitted in full.
        counts: The path, the tokens and the inputs of each layer that was refitted.
    """

    def __init__(
        self,
        batches: Sequence[TracedBatches],
        groups: Sequence[ChannelGroup],
        leaves: Mapping[str, Any],
        offload: bool,
    ) -> None:
        self._batches, self._groups, self._leaves, self._offload = batches, groups, leaves, offload
        uses = self._uses = batches[0].uses
        self.views = {p: v for group in groups for p, v in reader_views(uses, group).items()}
        self._biases = find_biases(batches[0].traced, self.views)
        self._readings: dict[Layer, list[_Reading]] = collections.defaultdict(list)
        for number, group in enumerate(groups):
            for (path, axis), labels in group.labels.items():
                if path in self.views and axis in self.views[path].axes.inputs:
                    for index in range(self.views[path].num_slices):
                        found = _find_readings(labels, group.size, self.views[path], index)
                        self._readings[Layer(path, index)] += [_Reading(number, *f) for f in found]
        self.caveats: dict[str, str] = {}
        self.counts: list[tuple[str, int, int]] = []

    @property
    def num_layers(self) -> int:
        return len(self._readings)

    @property
    def num_samples(self) -> int:
        """How many gradients it takes to see the curvature of the narrowest layer."""
        narrowest = min(view.matrix_shape[0] for view in self.views.values())
        return min(math.ceil(_ROWS_SAMPLED / narrowest), _MOST_SAMPLES)

    def calibration(self, *, correct_drift: bool) -> Calibration:
        options = Options(correct_drift, sketch=False, offload=self._offload, sums=True)
        return Calibration(self._batches, self.views, options)

    def rank(
        self, calibration: Calibration, gradients: Gradients, refit: bool, advance: Advance
    ) -> list[RemovalOrder]:
        """Runs the dense model, and ranks each group as soon as all its readers are measured."""
        problems = calibration.problems()
        self.caveats |= {p: f"ranked without its inputs, as {why}" for p, why in problems.items()}
        waiting = collections.Counter(r[:2] for own in self._readings.values() for r in own)
        held: dict[tuple[int, int], list[Surgeon]] = collections.defaultdict(list)
        done: list[dict[int, tuple[np.ndarray, np.ndarray]]] = [{} for _ in self._groups]
        for stage in calibration.stages():
            advance(0, note=f"measuring {stage[0].path}")
            statistics = calibration.collect(stage, self._leaves, self._leaves)
            for layer in stage:
                if caveat := calibration.caveat(layer):
                    self.caveats.setdefault(layer.path, caveat)
                parts = None if layer.path in problems else statistics.pop(layer)
                surgeons = self._surgeons(layer, parts, gradients, refit)
                for number, copy, rows, columns in self._readings[layer]:
                    own = (each for key, each in surgeons.items() if columns.take(key).any())
                    held[number, copy] += [surgeon.grouped(rows) for surgeon in own]
                    waiting[number, copy] -= 1
                    if not waiting[number, copy]:
                        done[number][copy] = removal_order(held.pop((number, copy)), len(rows))
                advance()
        rankings = (zip(*(own[copy] for copy in sorted(own)), strict=True) for own in done)
        return [RemovalOrder(np.array(orders), np.sum(damages, 0)) for orders, damages in rankings]

    def _surgeons(
        self, layer: Layer, parts: Parts | None, gradients: Gradients, refit: bool
    ) -> dict[_Columns, Surgeon]:
        """One for each set of the layer's outputs that has inputs of its own."""
        weight = self._matrix(self._leaves, layer)
        samples = [self._matrix(sample, layer) for sample in gradients]
        if parts is None:
            gram = np.eye(len(weight), dtype=np.float32)
            return {tuple(range(weight.shape[1])): Surgeon.of(weight, gram, 1, None, samples)}
        surgeons = {}
        for key, each in jax.device_get(with_inputs(layer.path, parts)).items():
            own = [sample.take(key, 1) for sample in samples]
            tokens, gram = int(each.tokens), each.gram
            means = np.float64(each.sums[0]) / tokens if layer.path in self._biases else None
            if not (refit and self._can_be_refitted(layer.path)):  # Nothing will make up for a row.
                gram, means = np.diag(gram.diagonal()), None
            surgeons[key] = Surgeon.of(weight.take(key, 1), gram, tokens, means, own)
        return surgeons

    def _matrix(self, arrays: Mapping[str, Any], layer: Layer) -> np.ndarray:
        return _matrix(arrays[layer.path], self.views[layer.path], layer.number)

    def _can_be_refitted(self, path: str) -> bool:
        """A table whose rows are looked up too would change what the model starts from."""
        return all(stop.kind != "lookup" for stop in self._uses.usages[path].stops)

    def refit(self, removed: Sequence[np.ndarray], advance: Advance) -> dict[str, Any]:
        """The leaves once each layer in turn is fitted to the dense model, without those channels.

        Args:
            removed: For each group, the channels that go, with a row for each copy.
            advance: Reports progress.
        """
        calibration = self.calibration(correct_drift=True)
        state = PruningState(self._leaves, {}, self.views)
        tables = [path for path in self.views if not self._can_be_refitted(path)]
        self.caveats |= dict.fromkeys(tables, "not refitted, as its rows are looked up too")
        fixed = {*tables, *calibration.problems()}
        for layer in [layer for layer in self._readings if layer.path in fixed]:
            weight, kept = self._matrix(self._leaves, layer), self._kept(layer, removed)
            state.put(layer, np.where(kept, weight, np.zeros((), weight.dtype)), kept)
        for stage in calibration.stages():
            advance(0, note=f"refitting {stage[0].path}")
            statistics = calibration.collect(stage, state.weights, self._leaves)
            for layer in stage:
                if layer.path not in fixed:
                    self._refit_layer(
                        state, layer, statistics.pop(layer), self._kept(layer, removed)
                    )
                advance()
        return state.weights

    def _kept(self, layer: Layer, removed: Sequence[np.ndarray]) -> np.ndarray:
        kept = np.ones(self.views[layer.path].matrix_shape, bool)
        for number, copy, rows, columns in self._readings[layer]:
            kept[rows[removed[number][copy]].ravel()] &= ~columns
        return kept

    def _refit_layer(
        self, state: PruningState, layer: Layer, parts: Parts, kept: np.ndarray
    ) -> None:
        weight, bias = self._matrix(self._leaves, layer), self._biases.get(layer.path)
        new, shift = refit_rows(layer.path, weight, parts, kept, has_bias=bias is not None)
        state.put(layer, new, kept)
        if bias:
            state.weights[bias.path] = bias.shifted(state.weights[bias.path], layer.number, shift)
        for key, each in parts.items():
            self.counts.append((layer.path, int(each.tokens), int(kept[:, key[0]].sum())))


def _matrix(array: Any, view: MatrixView, index: int) -> np.ndarray:
    """`view.take` on the host."""
    corner = np.unravel_index(index, view.stack or 1)[: len(view.stack)]
    return np.asarray(array).transpose(view.axes.order)[corner].reshape(view.matrix_shape)


def _find_readings(
    labels: np.ndarray, size: int, view: MatrixView, index: int
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The copies of a group that one slice of a weight reads, with their rows and columns."""
    outputs = view.matrix_shape[1]
    if all(labels.shape[axis] == 1 for axis in view.axes.outputs):  # One column stands for all.
        shape = (1 if axis in view.axes.outputs else n for axis, n in enumerate(view.shape))
        view = MatrixView(tuple(shape), view.axes)
    matrix = _matrix(np.broadcast_to(labels, view.shape), view, index)
    kinds, kind_of_column = np.unique(matrix, axis=1, return_inverse=True)
    for kind, column in enumerate(kinds.T):
        order, columns = np.argsort(column, kind="stable"), kind_of_column.ravel() == kind
        for copy in np.unique(column[column != NONE] // size).tolist():
            rows = order[column[order] // size == copy].reshape(size, -1)
            yield copy, rows, np.broadcast_to(columns, outputs)
