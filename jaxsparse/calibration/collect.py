"""Taking the batches of one shape through the model, and measuring layers' inputs on the way."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.calibration import statistics
from jaxsparse.calibration.batches import Batch, TokenArrays, TracedBatches
from jaxsparse.calibration.matrix_view import Layer, MatrixView
from jaxsparse.calibration.padding import TokenPlaces, Tokens
from jaxsparse.calibration.plan import LayerUse, plan_calibration
from jaxsparse.calibration.rows import LayerInput
from jaxsparse.calibration.schedule import Activations, Compiled, Schedule
from jaxsparse.calibration.statistics import LayerStatistics, Measurement, Sample, Statistics
from jaxsparse.ir.program import Value
from jaxsparse.ir.trace import Skeleton

Weights = Mapping[str, Any]


class Options(NamedTuple):
    """How to calibrate.

    Attributes:
        correct_drift: Whether the dense model runs alongside the pruned one.
        diagonal_only: Whether only the diagonal of a Gram matrix has to be exact.
        sums: Whether the statistics have the column sums, which a bias is fitted to.
        offload: Whether activations wait in host memory.
    """

    correct_drift: bool = False
    diagonal_only: bool = False
    sums: bool = False
    offload: bool = False


class _Run(NamedTuple):
    """A batch, and how far it has come in each model."""

    batch: Batch
    pruned: Activations
    dense: Activations | None


class Collector:
    """The batches of one shape, on their way through the program that they share.

    Attributes:
        plan: Where each layer's inputs are in that program.
    """

    def __init__(
        self,
        group: TracedBatches,
        views: Mapping[str, MatrixView],
        compiled: Compiled,
        options: Options,
    ) -> None:
        self.plan = plan_calibration(group.model, views, residuals=options.correct_drift)
        self._views = views
        self._options = options
        self._schedule = Schedule(self.plan, compiled)
        self._runs = [self._start(batch) for batch in group.batches]
        self._tokens: Tokens | None = None
        self._caveats = dict(self.plan.caveats)
        if group.batches[0].valid:  # So that masks of a wrong shape are refused at once.
            self._follow(group.batches[0].valid)

    def _start(self, batch: Batch) -> _Run:
        arrays, _ = Skeleton.split(batch.data)
        inputs = dict(zip(self.plan.traced.args, arrays, strict=True))
        offload = self._options.offload
        dense = Activations(inputs, offload=offload) if self._options.correct_drift else None
        return _Run(batch, Activations(inputs, offload=offload), dense)

    def unaligned_sequences(self) -> list[set[str]]:
        """The unrelated sequences of tokens in a batch, if it has one mask for several."""
        valid = self._runs[0].batch.valid
        if None not in valid:
            return []
        sequences = self._follow(valid).sequences(self.plan.inputs(self.plan.uses))
        return sequences if len(sequences) > 1 else []

    def caveat(self, layer: Layer) -> str | None:
        """What the statistics of a collected layer count that they should not, or leave out."""
        return self._caveats.get(layer)

    def dense_paths_needed(self) -> set[str]:
        """The weights of the dense model that later stages will read."""
        return self._schedule.paths_needed() if self._options.correct_drift else set()

    def collect(
        self,
        layers: list[Layer],
        pruned: Weights,
        dense: Weights,
        token_weights: Callable[[Batch], Any],
    ) -> dict[Layer, LayerStatistics]:
        """Moves every batch on to these layers, and gives their statistics."""
        segment = self._schedule.advance(layers)
        pruned = segment.fetch(pruned)
        dense = segment.fetch(dense) if self._options.correct_drift else {}
        inputs = self.plan.inputs(layers)
        totals: dict[LayerInput, Statistics] = {}
        for run in self._runs:
            arrays = segment.run(run.pruned, pruned)
            dense_arrays = segment.run(run.dense, dense) if run.dense else None
            weights = token_weights(run.batch)
            # Waiting here keeps the work in flight, and its memory, to about one batch.
            jax.block_until_ready(list(totals.values()))
            for each in inputs:
                measured = self._measure(each, arrays, dense_arrays, run.batch.valid, weights)
                if each in totals:
                    measured = statistics.add(totals[each], measured)
                totals[each] = measured

        result = {}
        for layer in layers:
            shape = self._views[layer.path].matrix_shape
            result[layer] = _layer_statistics(self.plan.uses.get(layer, []), totals, shape)
        return result

    def skip(self, layers: list[Layer], pruned: Weights, dense: Weights) -> None:
        """Moves every batch on to these layers, and measures nothing."""
        segment = self._schedule.advance(layers)
        pruned = segment.fetch(pruned)
        dense = segment.fetch(dense) if self._options.correct_drift else {}
        for run in self._runs:
            jax.block_until_ready(list(segment.run(run.pruned, pruned).values()))
            if run.dense:
                jax.block_until_ready(list(segment.run(run.dense, dense).values()))

    def _measure(
        self,
        layer_input: LayerInput,
        arrays: Mapping[Value, Any],
        dense_arrays: Mapping[Value, Any] | None,
        valid: TokenArrays,
        weights: Any,
    ) -> Statistics:
        what = Measurement(layer_input.reader, self._options.diagonal_only, self._options.sums)
        dense = None
        if dense_arrays is not None and layer_input.comparable:
            dense = _sample(layer_input, dense_arrays)
        real = None
        if valid:
            places = self._follow(valid).places(layer_input)
            self._note_if_lost(layer_input, places)
            real = places.gather(valid)
        return statistics.measure(what, _sample(layer_input, arrays), dense, real, weights)

    def _follow(self, valid: TokenArrays) -> Tokens:
        """Where the tokens go that `valid` has a flag for. Its shapes are those of every batch."""
        if self._tokens is None:
            shapes = {key: array.shape for key, array in valid.items()}
            data = self._runs[0].batch.data
            self._tokens = Tokens(self.plan.flow, self.plan.traced.args, data, shapes)
        return self._tokens

    def _note_if_lost(self, layer_input: LayerInput, places: TokenPlaces) -> None:
        if places.lost_at is None:
            return
        op = places.lost_at.op
        for layer in self.plan.uses:
            if layer_input in self.plan.inputs([layer]):
                self._caveats[layer] = (
                    "padding may be counted: its tokens cannot be matched to those of valid after "
                    f"the {op.name} at {op.source}"
                )


def _sample(layer_input: LayerInput, arrays: Mapping[Any, Any]) -> Sample:
    return Sample(
        arrays[layer_input.activation],
        arrays.get(layer_input.route),
        arrays.get(layer_input.residual),
    )


def _layer_statistics(
    uses: Sequence[LayerUse], measured: Mapping[LayerInput, Statistics], shape: tuple[int, int]
) -> LayerStatistics:
    """Sums a layer's uses, for each set of its outputs that has the same ones."""
    if not uses:
        return {}
    distinct, feeds = _distinct_inputs(uses, shape[1])
    patterns, pattern_of_column = np.unique(feeds, axis=1, return_inverse=True)
    result = {}
    for index, pattern in enumerate(patterns.T):
        if not pattern.any():
            continue
        own = (_of_use(distinct[number], measured, shape) for number in np.flatnonzero(pattern))
        total = functools.reduce(statistics.add, own)
        columns = tuple(np.flatnonzero(pattern_of_column == index).tolist())
        if len(columns) < shape[1]:
            total = statistics.for_columns(total, columns)
        result[columns] = total
    return result


def _distinct_inputs(uses: Iterable[LayerUse], outputs: int) -> tuple[list[LayerUse], np.ndarray]:
    """One use for each different input, and a row of flags for the columns that it feeds."""
    distinct: dict[Hashable, LayerUse] = {}
    feeds: dict[Hashable, np.ndarray] = {}
    for use in uses:
        key = use.input, use.submatrix.group, use.submatrix.rows.tobytes()
        if key not in distinct:
            distinct[key] = use
            feeds[key] = np.zeros(outputs, bool)
        columns = use.submatrix.columns
        feeds[key][columns[columns >= 0]] = True
    return list(distinct.values()), np.stack(list(feeds.values()))


def _of_use(
    use: LayerUse, measured: Mapping[LayerInput, Statistics], shape: tuple[int, int]
) -> Statistics:
    own = measured[use.input]
    rows = _destinations(use.submatrix.rows, shape[0])
    columns = None if own.residual is None else _destinations(use.submatrix.columns, shape[1])
    scale = use.input.residual_scale
    return statistics.for_layer(own, use.submatrix.group, rows, columns, shape, scale)


def _destinations(places: np.ndarray, size: int) -> np.ndarray | None:
    """None if nothing moves. What has no place goes out of range, where it is dropped."""
    if np.array_equal(places, np.arange(size)):
        return None
    return np.where(places < 0, size, places)
