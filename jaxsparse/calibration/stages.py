"""The generator of stages, over which `one_shot` and `prune_channels` loop."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxsparse.calibration import statistics
from jaxsparse.calibration.batches import Batch, TracedBatches
from jaxsparse.calibration.collect import Collector, Options
from jaxsparse.calibration.matrix_view import Layer, MatrixView
from jaxsparse.calibration.schedule import Compiled
from jaxsparse.calibration.state import PruningState
from jaxsparse.calibration.statistics import LayerStatistics
from jaxsparse.core.errors import InputError
from jaxsparse.core.progress import Advance, no_progress

TokenWeights = Callable[[list[Layer], Batch], Any]
"""Gives a weight for each token of a batch, as it reaches a stage's layers, or None for none."""


@dataclasses.dataclass(frozen=True)
class Stage:
    """The layers that read the same input, and their statistics.

    Attributes:
        layers: The layers.
        statistics: Theirs, over all the batches. Outputs that got nothing but zeros have none.
            It is emptied when the next stage is asked for, to free the memory.
        caveats: What a layer's statistics count that they should not, or leave out.
        seconds: How long they took to collect.
    """

    layers: list[Layer]
    statistics: dict[Layer, LayerStatistics]
    caveats: dict[Layer, str]
    seconds: float


class Calibration:
    """One pass of the batches through the pruned model, and perhaps the dense one too.

    Attributes:
        skipped: The weights that cannot be calibrated, and why. No stage has them, so prune them
            first: the other layers then adapt to that.

    >>> from jaxsparse.calibration.batches import read_batches, trace_batches
    >>> from jaxsparse.core.layout import Axes
    >>> params = {"up": jnp.ones((2, 2)), "down": jnp.ones((2, 2))}
    >>> fn = lambda p, x: x @ p["up"] @ p["down"]
    >>> groups = trace_batches(fn, params, read_batches([jnp.ones((3, 2))], None))
    >>> views = dict.fromkeys(params, MatrixView((2, 2), Axes((), (), (0,), (1,))))
    >>> state = PruningState(params, views)
    >>> mask = jnp.array([[True, False], [True, False]])  # The next layer loses an input.
    >>> for stage in Calibration(groups, views, Options()).stages(state):
    ...     for layer in stage.layers:
    ...         print(layer.path, stage.statistics[layer][0, 1].gram.tolist())
    ...         state.put(layer, jnp.ones((2, 2)) * mask, mask)
    up [[3.0, 3.0], [3.0, 3.0]]
    down [[12.0, 0.0], [0.0, 0.0]]
    """

    def __init__(
        self, groups: Sequence[TracedBatches], views: Mapping[str, MatrixView], options: Options
    ) -> None:
        compiled: Compiled = {}
        self._views = views
        self._collectors = [Collector(group, views, compiled, options) for group in groups]
        self._has_run = False
        self._is_all_restored = False
        self.skipped: dict[str, str] = {}
        for collector in self._collectors:
            self.skipped |= collector.plan.skipped

    @property
    def num_layers(self) -> int:
        """How many layers the stages have in all."""
        return sum(map(len, self._order()))

    def costs(self) -> list[float]:
        """About how long each layer takes, in their order and in no unit, for the time left."""
        costs: list[float] = []
        for layers in self._order():
            for layer in layers:
                inputs, outputs = self._views[layer.path].matrix_shape
                costs.append(inputs * (inputs + outputs))
        return costs

    def unaligned_sequences(self) -> list[set[str]]:
        """The unrelated sequences of tokens in a batch, if it has one mask for several."""
        for collector in self._collectors:
            sequences = collector.unaligned_sequences()
            if sequences:
                return sequences
        return []

    def dense_paths_needed(self) -> set[str]:
        """The weights of the dense model that later stages will read."""
        paths: set[str] = set()
        if self._is_all_restored:
            return paths
        for collector in self._collectors:
            paths |= collector.dense_paths_needed()
        return paths

    def stages(
        self,
        state: PruningState,
        advance: Advance = no_progress,
        *,
        token_weights: TokenWeights | None = None,
        restored: int = 0,
    ) -> Iterator[Stage]:
        """The stages in the order of execution, each measured with the state's weights by then.

        Args:
            state: The loop puts each stage's new weights there before it asks for the next.
            advance: Reports progress, in layers.
            token_weights: Makes every statistic a weighted sum. Only the ratios matter. They must
                broadcast to the layers' input. A convolution's patch takes the largest.
            restored: How many of the first layers the loop has from an earlier run. A stage with
                only such layers has no statistics.
        """
        if self._has_run:
            raise RuntimeError("The batches have passed through the model. Make a new Calibration.")
        self._has_run = True
        self._is_all_restored = restored >= self.num_layers
        layers_so_far = 0
        for layers in self._order():
            advance(0, note=layers[0].path)
            layers_so_far += len(layers)
            if layers_so_far <= restored:
                self._skip(layers, state)
                yield Stage(layers, {}, {}, 0.0)
                advance(len(layers), restored=True)
                continue
            start = time.perf_counter()
            found = self._collect(layers, state, token_weights)
            seconds = time.perf_counter() - start
            yield Stage(layers, found, self._caveats(layers), seconds)
            found.clear()
            advance(len(layers))

    def _order(self) -> list[list[Layer]]:
        """The layers of each stage. Those that fn never uses come last."""
        plan = self._collectors[0].plan
        stages = list(plan.stages)
        for path, view in self._views.items():
            for number in range(view.num_slices):
                if Layer(path, number) not in plan.uses:
                    stages.append([Layer(path, number)])
        order = []
        for stage in stages:
            layers = [layer for layer in stage if layer.path not in self.skipped]
            if layers:
                order.append(layers)
        return order

    def _collect(
        self, layers: list[Layer], state: PruningState, token_weights: TokenWeights | None
    ) -> dict[Layer, LayerStatistics]:
        weigh = functools.partial(token_weights or _no_weights, layers)
        totals: dict[Layer, LayerStatistics] = {layer: {} for layer in layers}
        for collector in self._collectors:
            found = collector.collect(layers, state.weights, state.dense, weigh)
            for layer in layers:
                totals[layer] = _add(layer, totals[layer], found.pop(layer))
        return {layer: _finished(layer, total) for layer, total in totals.items()}

    def _skip(self, layers: list[Layer], state: PruningState) -> None:
        if self._is_all_restored:  # No later stage needs the batches.
            return
        for collector in self._collectors:
            collector.skip(layers, state.weights, state.dense)

    def _caveats(self, layers: list[Layer]) -> dict[Layer, str]:
        caveats: dict[Layer, str] = {}
        for layer in layers:
            for collector in self._collectors:
                caveat = collector.caveat(layer)
                if caveat:
                    caveats.setdefault(layer, caveat)
        return caveats


def _no_weights(layers: list[Layer], batch: Batch) -> None:
    return None


def _add(layer: Layer, total: LayerStatistics, more: LayerStatistics) -> LayerStatistics:
    if not total or not more:
        return total or more
    if total.keys() != more.keys():
        raise ValueError(
            f"fn groups the outputs of {layer.path!r} in another way for batches of another shape, "
            "so their statistics cannot be summed. Give batches of one shape."
        )
    return {columns: statistics.add(total[columns], more[columns]) for columns in total}


def _finished(layer: Layer, total: LayerStatistics) -> LayerStatistics:
    """Refuses NaN and infinity, and leaves out the outputs that got nothing but zeros."""
    result = {}
    for columns, own in total.items():
        if own.total_weight is not None:
            own = statistics.with_mean_weight_one(own)
        energies = np.asarray(statistics.input_energies(own.gram))
        if not np.isfinite(energies).all():
            raise InputError(
                f"The inputs of {layer.path!r} hold NaN or infinity. Check the batches, and that "
                "fn gives finite results for them. If the padding is at fault, mark it with valid=."
            )
        if energies.any():
            result[columns] = jax.block_until_ready(own)
    return result
