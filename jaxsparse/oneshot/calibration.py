"""Taking the batches through the model, and collecting each layer's statistics on the way."""

import functools
import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.ir.loading import ALL_CALLS
from jaxsparse.ir.program import Program
from jaxsparse.ir.tracing import Skeleton, is_array, trace
from jaxsparse.oneshot import taps
from jaxsparse.oneshot.frontier import Compiled, Frontier, Schedule
from jaxsparse.oneshot.padding import find_tokens
from jaxsparse.oneshot.solvers.matrix_view import MatrixView
from jaxsparse.oneshot.taps import Moments, Sample, Tap
from jaxsparse.oneshot.wiring import Feed, Layer, Wiring, wire

Weights = Mapping[str, Any]


class Batch(NamedTuple):
    """One batch, and which of its tokens are real."""

    data: Any
    valid: np.ndarray | None


class Options(NamedTuple):
    """How to calibrate.

    Attributes:
        correct_drift: Whether the dense model runs alongside.
        sketch: Whether only the diagonal of a Gram matrix has to be exact.
        offload: Whether activations wait in host memory.
    """

    correct_drift: bool
    sketch: bool
    offload: bool


class Statistics(NamedTuple):
    """`Moments` of a layer's own rows, over all its uses and all the batches."""

    tokens: jax.Array
    gram: jax.Array
    cross: jax.Array | None
    residual: Any


Parts = dict[tuple[int, ...], Statistics]
"""A layer's statistics, by the columns that they are for. Only grouped layers have several."""


def read_batches(batches: Iterable[Any], valid: Callable[[Any], Any] | None) -> list[Batch]:
    """Goes through the batches once."""
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches is a {type(batches).__name__}, but it must be a list or an iterator of "
            "batches. For a single one, give [batch]."
        )
    if valid is not None and not callable(valid):
        raise TypeError(
            f"valid is a {type(valid).__name__}, but it must be a function from a batch to a bool "
            "array, such as `lambda ids: ids != pad`."
        )
    result = []
    for data in batches:
        data = _checked_batch(jax.tree.map(_own_copy, data))
        result.append(Batch(data, None if valid is None else _checked_valid(valid(data))))
    if not result:
        raise ValueError(
            "batches is empty, so there is nothing to calibrate on. If it is a generator, it may "
            "have been used up: make a new one."
        )
    if all(batch.valid is not None and not batch.valid.any() for batch in result):
        raise ValueError("valid marks no token of any batch. It must be True at the real tokens.")
    return result


def _own_copy(leaf: Any) -> Any:
    """A loader may fill the same buffer again, and give another library's tensors."""
    is_foreign = hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array)
    return np.asarray(leaf).copy() if is_foreign else leaf


def _checked_batch(data: Any) -> Any:
    arrays, skeleton = Skeleton.split(data)
    for _, _, leaf in skeleton.settings:
        if not isinstance(leaf, Hashable):
            what = "an array of text or objects" if isinstance(leaf, np.ndarray) else type(leaf)
            raise TypeError(
                f"A batch holds {what}, which JAX cannot trace. Give only what fn reads, as arrays "
                "in plain dicts, tuples or lists."
            )
    if not any(map(is_array, arrays)):
        raise TypeError(
            f"A batch holds no array: {reprlib.repr(data)}. Tokenise any text, and turn lists of "
            "numbers into arrays with np.asarray."
        )
    return data


def _checked_valid(valid: Any) -> np.ndarray:
    valid = np.asarray(valid)
    if valid.dtype != bool and not (valid.dtype.kind in "iuf" and np.isin(valid, (0, 1)).all()):
        raise TypeError(
            f"valid(batch) gave {valid.dtype} values that are not all 0 or 1. Return a bool array "
            "that is True at the real tokens, such as `ids != pad`."
        )
    return valid.astype(bool)


class Calibration:
    """All the batches, on their way through the pruned model and perhaps the dense one too."""

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        params: Any,
        batches: Sequence[Batch],
        views: Mapping[str, MatrixView],
        options: Options,
    ) -> None:
        alike: dict[Hashable, list[Batch]] = {}
        for batch in batches:
            alike.setdefault(_signature(batch), []).append(batch)
        compiled: Compiled = {}
        self._views = views
        self._streams = []
        for group in alike.values():
            traced = trace(fn, params, group[0].data, inline=ALL_CALLS)
            wiring = wire(traced, views, residuals=options.correct_drift)
            self._streams.append(_Stream(wiring, group, compiled, options))

    @property
    def program(self) -> Program:
        """The model, as traced for the first batch."""
        return self._streams[0].wiring.traced.program

    def problems(self) -> dict[str, str]:
        """The weights that cannot be calibrated, and why."""
        return {p: why for stream in self._streams for p, why in stream.wiring.problems.items()}

    def counts_padding(self, layer: Layer) -> bool:
        """Whether `valid` could not be followed to some input of this layer."""
        return any(stream.counts_padding(layer) for stream in self._streams)

    def stages(self) -> list[list[Layer]]:
        """Every layer, in the order to prune them. Those that fn never uses come last."""
        stages = self._streams[0].wiring.stages()
        used = {layer for stage in stages for layer in stage}
        every = (Layer(p, i) for p, each in self._views.items() for i in range(each.num_slices))
        return stages + [[layer] for layer in every if layer not in used]

    def collect(self, stage: list[Layer], pruned: Weights, dense: Weights) -> dict[Layer, Parts]:
        """Moves every batch on to these layers. Call it for each stage in turn."""
        totals: dict[Layer, Parts] = {layer: {} for layer in stage}
        for stream in self._streams:
            moments = stream.collect(stage, pruned, dense)
            for layer in stage:
                feeds = stream.wiring.feeds.get(layer, [])
                parts = _parts(feeds, moments, self._views[layer.path].matrix_shape)
                totals[layer] = _joined(layer, totals[layer], parts)
        return totals


def _signature(batch: Batch) -> Hashable:
    arrays, skeleton = Skeleton.split(batch.data)
    valid_shape = None if batch.valid is None else batch.valid.shape
    return skeleton, tuple(map(jax.typeof, arrays)), valid_shape


class _Stream:
    """The batches of one shape, which share a program."""

    def __init__(
        self, wiring: Wiring, batches: list[Batch], compiled: Compiled, options: Options
    ) -> None:
        self.wiring, self._sketch = wiring, options.sketch
        self._schedule = Schedule(wiring, compiled)
        self._valid = [batch.valid for batch in batches]
        self._places = {}
        if batches[0].valid is not None:
            every = self._schedule.taps(wiring.feeds)
            self._places = find_tokens(wiring.traced, every, batches[0].valid.shape)

        def start(batch: Batch) -> Frontier:
            arrays = zip(wiring.traced.args, Skeleton.split(batch.data)[0], strict=True)
            return Frontier(dict(arrays), offload=options.offload)

        dense = options.correct_drift
        self._frontiers = [(start(batch), start(batch) if dense else None) for batch in batches]

    def counts_padding(self, layer: Layer) -> bool:
        return bool(self._places) and any(
            self._places[t].lost for t in self._schedule.taps([layer])
        )

    def collect(self, stage: list[Layer], pruned: Weights, dense: Weights) -> dict[Tap, Moments]:
        stretch, stage_taps = self._schedule.advance(stage), self._schedule.taps(stage)
        totals: dict[Tap, Moments] = {}
        for (ours, theirs), valid in zip(self._frontiers, self._valid, strict=True):
            arrays = stretch.run(ours, pruned)
            dense_arrays = stretch.run(theirs, dense) if theirs else None
            # Waiting here keeps the work in flight, and its memory, to about one batch.
            jax.block_until_ready(list(totals.values()))
            for tap in stage_taps:
                real = None if valid is None else self._places[tap].real(valid)
                reference = _sample(tap, dense_arrays) if dense_arrays and tap.comparable else None
                moments = taps.measure(
                    tap.reader, self._sketch, _sample(tap, arrays), reference, real
                )
                totals[tap] = taps.add(totals[tap], moments) if tap in totals else moments
        return totals


def _sample(tap: Tap, arrays: Mapping[Any, Any]) -> Sample:
    return Sample(arrays[tap.activation], arrays.get(tap.route), arrays.get(tap.residual))


def _parts(feeds: Sequence[Feed], moments: Mapping[Tap, Moments], shape: tuple[int, int]) -> Parts:
    """Sums the feeds of each set of columns that has the same ones."""
    sources: dict[Hashable, tuple[Feed, np.ndarray]] = {}
    for feed in feeds:
        _, fed = sources.setdefault(
            (feed.tap, feed.block.group, feed.block.rows.tobytes()),
            (feed, np.zeros(shape[1], bool)),
        )
        fed[feed.block.columns[feed.block.columns >= 0]] = True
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


def _of_layer(feed: Feed, moments: Mapping[Tap, Moments], shape: tuple[int, int]) -> Statistics:
    rows, columns = (
        None if np.array_equal(places, np.arange(size)) else np.where(places < 0, size, places)
        for places, size in zip(feed.block[2:], shape, strict=True)
    )
    has_residual = moments[feed.tap].residual is not None
    return _arranged(
        moments[feed.tap], feed.block.group, rows, columns if has_residual else None, shape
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
    return Statistics(own.tokens, gram, cross, moved(own.residual, columns, shape[1]))


@jax.jit
def _sum(first: Statistics, second: Statistics) -> Statistics:
    def add(a: Any, b: Any) -> Any:
        return b if a is None else a if b is None else a + b

    return Statistics(*map(add, first, second))


def _joined(layer: Layer, total: Parts, more: Parts) -> Parts:
    if not total or not more:
        return total or more
    if total.keys() != more.keys():
        raise ValueError(
            f"fn groups the outputs of {layer.path!r} in another way for batches of another shape, "
            "so their statistics cannot be summed. Give batches of one shape."
        )
    return {columns: _sum(total[columns], more[columns]) for columns in total}
