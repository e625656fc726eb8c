"""Taking the batches through the model, and collecting each layer's statistics on the way."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.ir.load import ALL_CALLS
from jaxsparse.ir.trace import Skeleton, Traced, trace
from jaxsparse.ir.uses import ParameterUses
from jaxsparse.oneshot.calibration import statistics
from jaxsparse.oneshot.calibration.batches import Batch
from jaxsparse.oneshot.calibration.layer_inputs import (
    Layer,
    LayerUse,
    plan_calibration,
)
from jaxsparse.oneshot.calibration.padding import Tokens
from jaxsparse.oneshot.calibration.schedule import Activations, Compiled, Schedule
from jaxsparse.oneshot.calibration.statistics import LayerInput, Moments, Sample
from jaxsparse.oneshot.solvers.matrix_view import MatrixView

Weights = Mapping[str, Any]


class Options(NamedTuple):
    """How to calibrate.

    Attributes:
        correct_drift: Whether the dense model runs alongside.
        sketch: Whether only the diagonal of a Gram matrix has to be exact.
        offload: Whether activations wait in host memory.
        sums: Whether the statistics have the column sums, which a bias is fitted to.
    """

    correct_drift: bool
    sketch: bool
    offload: bool
    sums: bool = False


class Statistics(NamedTuple):
    """`Moments` of a layer's own rows, over all its uses and all the batches."""

    tokens: jax.Array
    gram: jax.Array
    cross: jax.Array | None
    residual: Any
    sums: tuple[Any, Any, Any] = (None, None, None)


Parts = dict[tuple[int, ...], Statistics]
"""A layer's statistics, by the columns that they are for. Only grouped layers have several."""


class TracedBatches(NamedTuple):
    """Batches of one shape, and the program that they share."""

    batches: list[Batch]
    traced: Traced
    uses: ParameterUses


def trace_batches(
    fn: Callable[..., Any], params: Any, batches: Iterable[Batch]
) -> list[TracedBatches]:
    """Traces the model once for each shape of batch."""
    alike: dict[Hashable, list[Batch]] = {}
    for batch in batches:
        alike.setdefault(batch.signature(), []).append(batch)
    traces = [(own, trace(fn, params, own[0].data, inline=ALL_CALLS)) for own in alike.values()]
    return [TracedBatches(own, traced, ParameterUses(traced)) for own, traced in traces]


class Calibration:
    """All the batches, on their way through the pruned model and perhaps the dense one too."""

    def __init__(
        self, groups: Sequence[TracedBatches], views: Mapping[str, MatrixView], options: Options
    ) -> None:
        compiled: Compiled = {}
        self._views = views
        self._groups = [_BatchGroup(group, views, compiled, options) for group in groups]

    def problems(self) -> dict[str, str]:
        """The weights that cannot be calibrated, and why."""
        return {p: why for group in self._groups for p, why in group.plan.problems.items()}

    def caveat(self, layer: Layer) -> str | None:
        """What the statistics of a layer count that they should not, or leave out."""
        return next(filter(None, (group.caveat(layer) for group in self._groups)), None)

    def streams(self) -> list[set[str]]:
        """The unrelated sequences of tokens in a batch, if it has one mask for several."""
        return next((group.streams for group in self._groups if len(group.streams) > 1), [])

    def dense_paths_needed(self) -> set[str]:
        """The weights of the dense model that later stages will read."""
        return {path for group in self._groups for path in group.dense_paths_needed()}

    def stages(self) -> list[list[Layer]]:
        """Every layer, in the order to prune them. Those that fn never uses come last."""
        stages = self._groups[0].plan.stages()
        used = {layer for stage in stages for layer in stage}
        every = (Layer(p, i) for p, each in self._views.items() for i in range(each.num_slices))
        return stages + [[layer] for layer in every if layer not in used]

    def collect(self, stage: list[Layer], pruned: Weights, dense: Weights) -> dict[Layer, Parts]:
        """Moves every batch on to these layers. Call it for each stage in turn."""
        totals: dict[Layer, Parts] = {layer: {} for layer in stage}
        for group in self._groups:
            moments = group.collect(stage, pruned, dense)
            for layer in stage:
                uses = group.plan.uses.get(layer, [])
                parts = _parts(uses, moments, self._views[layer.path].matrix_shape)
                totals[layer] = _joined(layer, totals[layer], parts)
        return totals


class _BatchGroup:
    """The batches of one shape, which share a program."""

    def __init__(
        self,
        group: TracedBatches,
        views: Mapping[str, MatrixView],
        compiled: Compiled,
        options: Options,
    ) -> None:
        batches, traced, uses = group
        plan = self.plan = plan_calibration(traced, uses, views, residuals=options.correct_drift)
        self._schedule, self._options = Schedule(plan, compiled), options
        self._valid = [batch.valid for batch in batches]
        self._places, self.streams = {}, []
        if batches[0].valid:
            tokens, inputs = Tokens(plan.flow, plan.traced.args, batches[0]), plan.inputs(plan.uses)
            self._places = {each: tokens.places(each) for each in inputs}
            self.streams = tokens.streams(inputs) if None in batches[0].valid else []

        def start(batch: Batch) -> Activations:
            arrays = zip(plan.traced.args, Skeleton.split(batch.data)[0], strict=True)
            return Activations(dict(arrays), offload=options.offload)

        dense = self._runs_dense = options.correct_drift
        self._activations = [(start(batch), start(batch) if dense else None) for batch in batches]

    def caveat(self, layer: Layer) -> str | None:
        for each in self.plan.inputs([layer]) if self._places else ():
            if step := self._places[each].lost_at:
                return (
                    "padding may be counted: its tokens cannot be matched to those of valid after "
                    f"the {step.op.name} at {step.op.source}"
                )
        return self.plan.caveats.get(layer)

    def dense_paths_needed(self) -> set[str]:
        return self._schedule.paths_needed() if self._runs_dense else set()

    def collect(
        self, stage: list[Layer], pruned: Weights, dense: Weights
    ) -> dict[LayerInput, Moments]:
        segment, stage_inputs = self._schedule.advance(stage), self.plan.inputs(stage)
        pruned, dense = segment.fetch(pruned), segment.fetch(dense) if self._runs_dense else {}
        totals: dict[LayerInput, Moments] = {}
        wanted = self._options.sketch, self._options.sums
        for (ours, theirs), valid in zip(self._activations, self._valid, strict=True):
            arrays = segment.run(ours, pruned)
            dense_arrays = segment.run(theirs, dense) if theirs else None
            # Waiting here keeps the work in flight, and its memory, to about one batch.
            jax.block_until_ready(list(totals.values()))
            for each in stage_inputs:
                real = self._places[each].real(valid) if valid else None
                reference = (
                    _sample(each, dense_arrays) if dense_arrays and each.comparable else None
                )
                moments = statistics.measure(
                    each.reader, *wanted, _sample(each, arrays), reference, real
                )
                totals[each] = statistics.add(totals[each], moments) if each in totals else moments
        return totals


def _sample(layer_input: LayerInput, arrays: Mapping[Any, Any]) -> Sample:
    return Sample(
        arrays[layer_input.activation],
        arrays.get(layer_input.route),
        arrays.get(layer_input.residual),
    )


def _parts(
    uses: Sequence[LayerUse], moments: Mapping[LayerInput, Moments], shape: tuple[int, int]
) -> Parts:
    """Sums the uses of each set of columns that has the same ones."""
    sources: dict[Hashable, tuple[LayerUse, np.ndarray]] = {}
    for use in uses:
        _, fed = sources.setdefault(
            (use.input, use.submatrix.group, use.submatrix.rows.tobytes()),
            (use, np.zeros(shape[1], bool)),
        )
        fed[use.submatrix.columns[use.submatrix.columns >= 0]] = True
    if not sources:
        return {}
    distinct, table = zip(*sources.values(), strict=True)
    kinds, kind_of_column = np.unique(table, axis=1, return_inverse=True)
    parts = {}
    for index, kind in enumerate(kinds.T):
        if kind.any():
            own = (_of_layer(distinct[i], moments, shape) for i in np.flatnonzero(kind))
            parts[tuple(np.flatnonzero(kind_of_column == index).tolist())] = functools.reduce(
                _sum, own
            )
    return parts


def _of_layer(
    use: LayerUse, moments: Mapping[LayerInput, Moments], shape: tuple[int, int]
) -> Statistics:
    rows, columns = (
        None if np.array_equal(places, np.arange(size)) else np.where(places < 0, size, places)
        for places, size in zip(use.submatrix[2:], shape, strict=True)
    )
    has_residual = moments[use.input].residual is not None
    return _arranged(
        moments[use.input],
        use.submatrix.group,
        rows,
        columns if has_residual else None,
        shape,
    )


@jax.jit(static_argnums=4)
def _arranged(
    moments: Moments, group: int, rows: Any, columns: Any, shape: tuple[int, int]
) -> Statistics:
    """One group's moments, moved to these rows and columns. None leaves them where they are."""

    def scatter(matrix: Any, places: Any, size: int) -> Any:
        if places is None:
            return matrix
        return jnp.zeros((size, matrix.shape[1]), matrix.dtype).at[places].add(matrix, mode="drop")

    def moved(matrix: Any, columns: Any, width: int) -> Any:
        return (
            None if matrix is None else scatter(scatter(matrix, rows, shape[0]).T, columns, width).T
        )

    own = jax.tree.map(lambda array: array[group], moments)
    gram, cross = (moved(matrix, rows, shape[0]) for matrix in (own.gram(), own.cross))
    sides = zip(own.sums, (rows, rows, columns), (shape[0], *shape), strict=True)
    sums: Any = tuple(v if v is None else scatter(v[:, None], at, n)[:, 0] for v, at, n in sides)
    return Statistics(own.tokens, gram, cross, moved(own.residual, columns, shape[1]), sums)


@jax.jit
def _sum(first: Statistics, second: Statistics) -> Statistics:
    def add(a: Any, b: Any) -> Any:
        return b if a is None else a if b is None else a + b

    return jax.tree.map(add, first, second, is_leaf=lambda each: each is None)


def _joined(layer: Layer, total: Parts, more: Parts) -> Parts:
    if not total or not more:
        return total or more
    if total.keys() != more.keys():
        raise ValueError(
            f"fn groups the outputs of {layer.path!r} in another way for batches of another shape, "
            "so their statistics cannot be summed. Give batches of one shape."
        )
    return {columns: _sum(total[columns], more[columns]) for columns in total}
