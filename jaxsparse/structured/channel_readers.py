"""The layers that read the channels: what each channel is worth to them, and refitting them."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.core.progress import Advance
from jaxsparse.ir.positions import numbering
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


class Ranking(NamedTuple):
    """The order in which a group's channels go.

    Attributes:
        order: The channels, with a row for each layer that ranks its own.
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
    """A group, the row of its ranking that a layer follows, and each channel's rows in it."""

    group: int
    layer: int
    rows: np.ndarray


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
        self.views = {p: v for g in groups for p, v in reader_views(batches[0].uses, g).items()}
        self._biases = find_biases(batches[0].traced, self.views)
        self._readings: dict[Layer, list[_Reading]] = collections.defaultdict(list)
        for number, group in enumerate(groups):
            for path, axis in group.weights:
                if path in self.views and axis in self.views[path].axes.inputs:
                    self._add(number, path, axis)
        self.caveats: dict[str, str] = {}
        self.counts: list[tuple[str, int, int]] = []

    def _add(self, number: int, path: str, axis: int) -> None:
        group, view = self._groups[number], self.views[path]
        numbers = np.moveaxis(numbering(view.shape, view.axes.window + view.axes.inputs), axis, 0)
        rows = numbers[group.weights[path, axis]].reshape(group.size, -1)
        for index, corner in enumerate(np.ndindex(view.stack)):
            layer = dict(zip(view.axes.stack, corner, strict=True)).get(
                group.stacks.get(path, -1), 0
            )
            self._readings[Layer(path, index)].append(_Reading(number, layer, rows))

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
    ) -> list[Ranking]:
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
                for number, row, rows in self._readings[layer]:
                    held[number, row] += [surgeon.grouped(rows) for surgeon in surgeons]
                    waiting[number, row] -= 1
                    if not waiting[number, row]:
                        done[number][row] = removal_order(held.pop((number, row)), len(rows))
                advance()
        rankings = (zip(*(own[row] for row in sorted(own)), strict=True) for own in done)
        return [Ranking(np.array(orders), np.sum(damages, 0)) for orders, damages in rankings]

    def _surgeons(
        self, layer: Layer, parts: Parts | None, gradients: Gradients, refit: bool
    ) -> list[Surgeon]:
        """One for each set of the layer's outputs that has inputs of its own."""
        weight = self._matrix(self._leaves, layer)
        samples = [self._matrix(sample, layer) for sample in gradients]
        if parts is None:
            return [Surgeon.of(weight, np.eye(len(weight), dtype=np.float32), 1, None, samples)]
        surgeons = []
        for key, each in jax.device_get(with_inputs(layer.path, parts)).items():
            columns: Any = slice(None) if len(key) == weight.shape[1] else list(key)
            own = [sample[:, columns] for sample in samples]
            tokens, gram = int(each.tokens), each.gram
            means = np.float64(each.sums[0]) / tokens if layer.path in self._biases else None
            if not (refit and self._can_be_refitted(layer.path)):  # Nothing will make up for a row.
                gram, means = np.diag(gram.diagonal()), None
            surgeons.append(Surgeon.of(weight[:, columns], gram, tokens, means, own))
        return surgeons

    def _matrix(self, arrays: Mapping[str, Any], layer: Layer) -> np.ndarray:
        view = self.views[layer.path]
        ordered = np.asarray(arrays[layer.path]).transpose(view.axes.order)
        return ordered[np.unravel_index(layer.number, view.stack or 1)[: len(view.stack)]].reshape(
            view.matrix_shape
        )

    def _can_be_refitted(self, path: str) -> bool:
        """A table whose rows are looked up too would change what the model starts from."""
        return all(stop.kind != "lookup" for stop in self._batches[0].uses.usages[path].stops)

    def refit(
        self, removed: Sequence[np.ndarray], mask: Callable[[str], Any], advance: Advance
    ) -> dict[str, Any]:
        """The leaves once each layer in turn is fitted to the dense model, without those channels.

        Args:
            removed: For each group, the channels that go, with the rows of its ranking.
            mask: Gives the mask of a weight, for those that cannot be refitted.
            advance: Reports progress.
        """
        calibration = self.calibration(correct_drift=True)
        state = PruningState(self._leaves, {}, self.views)
        tables = [path for path in self.views if not self._can_be_refitted(path)]
        self.caveats |= dict.fromkeys(tables, "not refitted, as its rows are looked up too")
        fixed = {*tables, *calibration.problems()}
        for path in fixed:
            state.set(path, self._leaves[path], mask(path))
        for stage in calibration.stages():
            advance(0, note=f"refitting {stage[0].path}")
            statistics = calibration.collect(stage, state.weights, self._leaves)
            for layer in stage:
                if layer.path not in fixed:
                    self._refit_layer(state, layer, statistics.pop(layer), removed)
                advance()
        return state.weights

    def _refit_layer(
        self, state: PruningState, layer: Layer, parts: Parts, removed: Sequence[np.ndarray]
    ) -> None:
        weight, bias = self._matrix(self._leaves, layer), self._biases.get(layer.path)
        kept = np.ones(len(weight), bool)
        for number, row, rows in self._readings[layer]:
            kept[rows[removed[number][row]]] = False
        new, shift = refit_rows(layer.path, weight, parts, kept, has_bias=bias is not None)
        state.put(layer, new, np.broadcast_to(kept[:, None], new.shape))
        if bias:
            state.weights[bias.path] = bias.shifted(state.weights[bias.path], layer.number, shift)
        self.counts += [(layer.path, int(each.tokens), int(kept.sum())) for each in parts.values()]
