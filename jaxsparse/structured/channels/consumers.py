"""The layers that consume the channels: each channel's saliency to them, and refitting them."""

import collections
import functools
import math
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.calibration.batches import TracedBatches
from jaxsparse.calibration.biases import find_biases
from jaxsparse.calibration.collect import Options
from jaxsparse.calibration.curvature import (
    Gradients,
    NamedLoss,
    NoGradient,
    Probes,
    num_probes,
    probe,
)
from jaxsparse.calibration.linalg import channel_ridge
from jaxsparse.calibration.matrix_view import Layer, MatrixView
from jaxsparse.calibration.mistakes import TokenCount, warn_of_mistakes
from jaxsparse.calibration.refit import refit
from jaxsparse.calibration.stages import Calibration, Stage
from jaxsparse.calibration.state import PruningState
from jaxsparse.calibration.statistics import Columns, LayerStatistics
from jaxsparse.calibration.token_weights import GradientWeights
from jaxsparse.core.checks import is_finite
from jaxsparse.core.progress import Advance, layers_per_block
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.ir.uses import ParameterUses
from jaxsparse.masks.apply import Masks
from jaxsparse.storage.saved_steps import next_step, steps_saved
from jaxsparse.structured.channels.channel_rows import ChannelRows, find_channel_rows
from jaxsparse.structured.channels.groups import ChannelGroup
from jaxsparse.structured.channels.obs import OBSState, removal_order

_ROWS_SAMPLED = 256
_MOST_SAMPLES = 8
_NOT_WEIGHTED = (
    "its tokens count alike, as it is shared, in a loop or a remat, or without a gradient"
)


class RemovalOrder(NamedTuple):
    """The order in which a group's channels go.

    Attributes:
        order: The channels, with a row for each copy: a layer, expert or group that ranks its own.
        saliency: The loss that each column of `order` adds in its turn.
    """

    order: np.ndarray
    saliency: np.ndarray


def consumer_views(uses: ParameterUses, group: ChannelGroup) -> dict[str, MatrixView]:
    """The weights that sum over a group's channels. Empty if one of its weights is no matrix."""
    views: dict[str, MatrixView] = {}
    for path, axis in group.weights:
        for matmul in uses.layers_of(path):
            if matmul.axes is None:
                return {}
            if axis in matmul.axes.inputs:
                views.setdefault(path, MatrixView(uses.params[path].shape, matmul.axes))
    return views


def _producer_views(uses: ParameterUses, group: ChannelGroup) -> dict[str, MatrixView]:
    """The matrices that create a group's channels."""
    views: dict[str, MatrixView] = {}
    for path in group.producers:
        for matmul in uses.layers_of(path):
            if matmul.axes is not None:
                views.setdefault(path, MatrixView(uses.params[path].shape, matmul.axes))
    return views


class ConsumerLayers:
    """The layers that consume some groups, and the two passes of the batches through them.

    Attributes:
        views: Their weights as matrices.
        refitted: Those, and with `thorough` the weights that create the channels.
        counts: The tokens and the inputs of each layer that was refitted.
    """

    def __init__(
        self,
        batches: Sequence[TracedBatches],
        groups: Sequence[ChannelGroup],
        leaves: Mapping[str, Any],
        offload: bool,
        thorough: bool,
    ) -> None:
        self._batches = batches
        self._thorough = thorough
        self._num_groups = len(groups)
        self._leaves = leaves
        self._offload = offload
        self._model = batches[0].model
        self.views: dict[str, MatrixView] = {}
        for group in groups:
            self.views |= consumer_views(self._model.uses, group)
        self.refitted = dict(self.views)
        if thorough:
            for group in groups:
                self.refitted = _producer_views(self._model.uses, group) | self.refitted
        self.counts: list[TokenCount] = []
        self._token_weights = GradientWeights({})
        self._biases = find_biases(self._model, self.refitted)
        self._channel_rows = find_channel_rows(groups, self.views)
        self._gradient_notes: list[str] = []
        self._caveats: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        """What could not be ranked, calibrated or refitted in full."""
        caveats = [f"{path}: {caveat}" for path, caveat in self._caveats.items()]
        return self._gradient_notes + caveats

    def rank(self, loss: NamedLoss, will_refit: bool, progress: bool) -> list[RemovalOrder]:
        """Runs the dense model, and ranks the channels of each group."""
        options = Options(sums=True, offload=self._offload)
        calibration = Calibration(self._batches, self.views, options)
        warn_of_mistakes(self._model.program, calibration, stacklevel=4)

        def compute() -> tuple[Any, ...]:
            probes = self._probes(loss, progress)
            layers = self._channel_rows
            with _layer_progress("Ranking channels", layers, calibration, progress) as advance:
                orders = self._rank(calibration, probes, will_refit, advance)
            return orders, list(probes.token_energies.items()), self._gradient_notes, self._caveats

        orders, energies, self._gradient_notes, self._caveats = next_step("rank").result(compute)
        self._token_weights = GradientWeights(dict(energies))
        return [RemovalOrder(*order) for order in orders]

    def _rank(
        self, calibration: Calibration, probes: Probes, will_refit: bool, advance: Advance
    ) -> list[RemovalOrder]:
        gradients, token_energies = probes
        token_weights = GradientWeights(token_energies)
        ranker = _Ranker(self._channel_rows, self._num_groups)

        for layer in self._layers_of(calibration.skipped):
            reason = calibration.skipped[layer.path]
            self._caveats[layer.path] = f"ranked without its inputs, as {reason}"
            ranker.add(layer, self._uncalibrated_states(layer, gradients))
            advance()
        state = PruningState(self._leaves, self.views)
        for stage in calibration.stages(state, advance, token_weights=token_weights):
            for layer, caveat in stage.caveats.items():
                self._caveats.setdefault(layer.path, caveat)
            is_weighted = token_weights.covers(stage.layers)
            for layer in stage.layers:
                if token_energies and self._thorough and not is_weighted:
                    self._caveats.setdefault(layer.path, _NOT_WEIGHTED)
                states = self._obs_states(layer, stage.statistics[layer], gradients, will_refit)
                ranker.add(layer, states)
        return ranker.orders()

    def refit(self, removed: Sequence[np.ndarray], zeros: Masks, progress: bool) -> dict[str, Any]:
        """The leaves once each layer in turn is fitted to the dense model, without those channels.

        Args:
            removed: For each group, the channels that go, with a row for each copy.
            zeros: The masks of the weights that were pruned before, whose zeros stay.
            progress: Whether to show a progress bar.
        """
        options = Options(correct_drift=True, sums=True, offload=self._offload)
        calibration = Calibration(self._batches, self.refitted, options)
        state = PruningState(self._leaves, self.refitted)
        tables = [path for path in self.refitted if self._is_looked_up(path)]
        self._caveats |= dict.fromkeys(tables, "not refitted, as its rows are looked up too")

        for layer in self._layers_of({*tables, *calibration.skipped}):
            kept = self._kept(layer, removed)
            state.put(layer, _masked(self._matrix(self._leaves, layer), kept), kept)
        layers = self._layers_of(self.refitted.keys() - calibration.skipped.keys())
        with _layer_progress("Refitting", layers, calibration, progress) as advance:
            weights = self._token_weights
            saved = steps_saved()
            for stage in calibration.stages(state, advance, token_weights=weights, restored=saved):
                for layer in stage.layers:
                    if layer.path not in tables:
                        self._refit_layer(state, stage, layer, self._kept(layer, removed), zeros)
        return state.weights

    def _num_samples(self) -> int:
        """How many gradients it takes to see the curvature of the narrowest layer."""
        narrowest = min(view.matrix_shape[0] for view in self.views.values())
        return min(math.ceil(_ROWS_SAMPLED / narrowest), _MOST_SAMPLES)

    def _probes(self, loss: NamedLoss, progress: bool) -> Probes:
        samples = self._num_samples()
        weighted = self.refitted if self._thorough else {}
        batches = sum(len(group.batches) for group in self._batches)
        total = num_probes(batches, samples, self._thorough)
        try:
            with progress_bar("Taking gradients", total, not progress) as advance:
                return probe(
                    self._batches, self._leaves, self.views, weighted, loss, samples, advance
                )
        except NoGradient as reason:
            note = f"Layers are compared by their own errors, not by fn's result, as {reason}."
            self._gradient_notes.append(note)
            return Probes([], {})

    def _obs_states(
        self, layer: Layer, statistics: LayerStatistics, gradients: Gradients, will_refit: bool
    ) -> dict[Columns, OBSState]:
        """One for each set of the layer's outputs that has inputs of its own."""
        weight = self._matrix(self._leaves, layer)
        samples = [self._matrix(sample, layer) for sample in gradients]
        states = {}
        for columns, own in jax.device_get(statistics).items():
            tokens = int(own.tokens)
            gram = own.gram
            means = None
            if not will_refit or self._is_looked_up(layer.path):
                gram = np.diag(gram.diagonal())  # Nothing will make up for a removed row.
            elif layer.path in self._biases:
                means = np.float64(own.input_sums) / tokens
            own_samples = [sample.take(columns, 1) for sample in samples]
            states[columns] = OBSState.of(weight.take(columns, 1), gram, tokens, means, own_samples)
        return states

    def _uncalibrated_states(self, layer: Layer, gradients: Gradients) -> dict[Columns, OBSState]:
        """The layer as if its inputs were white noise."""
        weight = self._matrix(self._leaves, layer)
        samples = [self._matrix(sample, layer) for sample in gradients]
        gram = np.eye(len(weight), dtype=np.float32)
        return {tuple(range(weight.shape[1])): OBSState.of(weight, gram, 1, None, samples)}

    def _refit_layer(
        self, state: PruningState, stage: Stage, layer: Layer, kept: np.ndarray, zeros: Masks
    ) -> None:
        solve = functools.partial(self._solve, stage, layer, kept, zeros)
        new, bias_change, counts = next_step(layer.path).result(solve)
        self.counts += [TokenCount(*count) for count in counts]
        state.put(layer, new, kept)
        bias = self._biases.get(layer.path)
        if bias is not None:
            old_bias = state.weights[bias.path]
            state.weights[bias.path] = bias.shifted(old_bias, layer.number, bias_change)

    def _solve(
        self, stage: Stage, layer: Layer, kept: np.ndarray, zeros: Masks
    ) -> tuple[np.ndarray, np.ndarray, list[TokenCount]]:
        """A layer's new matrix, the change of its bias, and what they were fitted on."""
        weight = self._matrix(self._leaves, layer)
        prior = self._matrix(zeros, layer) if layer.path in zeros else None
        # Uneven weights overfit sooner. The square did best on held-out examples.
        damping = self._token_weights.inflation(stage.layers) ** 2
        counts = []
        new = _masked(weight, kept)
        bias_change = np.zeros(weight.shape[1])
        for outputs, own in stage.statistics[layer].items():
            columns: Any = slice(None) if len(outputs) == weight.shape[1] else list(outputs)
            kept_rows = kept[:, outputs[0]]  # Outputs with the same inputs lose the same rows.
            new[:, columns], change = refit(
                weight[:, columns],
                own,
                damping * channel_ridge(own.gram, own.tokens),
                kept_rows=kept_rows,
                prior=None if prior is None else prior[:, columns],
                has_bias=layer.path in self._biases,
            )
            if change is not None:
                bias_change[columns] = change
            counts.append(TokenCount(layer.path, int(own.tokens), int(kept_rows.sum())))
        if not (is_finite(new) and is_finite(bias_change)):
            raise FloatingPointError(
                f"Refitting gave {layer.path!r} weights that are not finite as {weight.dtype}. Run "
                "the model in a wider dtype, or give more batches."
            )
        return new, bias_change, counts

    def _kept(self, layer: Layer, removed: Sequence[np.ndarray]) -> np.ndarray:
        """The mask of a layer's matrix without the removed channels."""
        kept = np.ones(self.refitted[layer.path].matrix_shape, bool)
        for group, copy, rows, columns in self._channel_rows.get(layer, ()):
            removed_rows = rows[removed[group][copy]].ravel()
            kept[removed_rows] &= ~columns
        return kept

    def _layers_of(self, paths: Container[str]) -> list[Layer]:
        layers = []
        for path, view in self.refitted.items():
            if path in paths:
                layers += [Layer(path, number) for number in range(view.num_slices)]
        return layers

    def _matrix(self, arrays: Mapping[str, Any], layer: Layer) -> np.ndarray:
        return self.refitted[layer.path].take_on_host(arrays[layer.path], layer.number)

    def _is_looked_up(self, path: str) -> bool:
        """Refitting such a table would change what the model starts from."""
        return any(stop.kind == "lookup" for stop in self._model.uses.usages[path].stops)


class _Ranker:
    """Ranks each copy of a group as soon as all its consumers are in, and lets go of them."""

    def __init__(self, channel_rows: Mapping[Layer, list[ChannelRows]], num_groups: int) -> None:
        self._channel_rows = channel_rows
        self._waiting = collections.Counter[tuple[int, int]]()
        for own in channel_rows.values():
            self._waiting.update((each.group, each.copy) for each in own)
        self._states: dict[tuple[int, int], list[OBSState]] = collections.defaultdict(list)
        self._by_copy: list[dict[int, RemovalOrder]] = [{} for _ in range(num_groups)]

    def add(self, layer: Layer, states: Mapping[Columns, OBSState]) -> None:
        for group, copy, rows, columns in self._channel_rows[layer]:
            for outputs, state in states.items():
                if columns.take(outputs).any():
                    self._states[group, copy].append(state.grouped(rows))
            self._waiting[group, copy] -= 1
            if not self._waiting[group, copy]:
                order, saliency = removal_order(self._states.pop((group, copy), []), len(rows))
                self._by_copy[group][copy] = RemovalOrder(order, saliency)

    def orders(self) -> list[RemovalOrder]:
        """For each group, the orders of its copies and the sum of their saliencies."""
        orders = []
        for by_copy in self._by_copy:
            copies = [by_copy[copy] for copy in sorted(by_copy)]
            order = np.array([each.order for each in copies])
            saliency = np.sum([each.saliency for each in copies], axis=0)
            orders.append(RemovalOrder(order, saliency))
        return orders


def _layer_progress(
    title: str, layers: Collection[Layer], calibration: Calibration, progress: bool
) -> Any:
    """Those of the layers that the calibration lacks come first, and take no time."""
    cycle = layers_per_block(layer.path for layer in layers)
    costs = calibration.costs()
    costs = [0.0] * (len(layers) - len(costs)) + costs
    return progress_bar(title, len(costs), not progress, cycle=cycle, costs=costs)


def _masked(weight: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.where(mask, weight, np.zeros((), weight.dtype))
