"""The statistics of a layer's inputs: measuring a batch, and summing the results."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.calibration.linalg import working_dtype
from jaxsparse.calibration.rows import RowReader
from jaxsparse.core.sharding import freely_sharded

_NARROWEST_BAND = 192
_MOST_BANDS = 6
_WIDEST_EXACT = 1024
_SKETCH_RATIO = 8


class Statistics(NamedTuple):
    """Sums over tokens. X is a layer's input, R its residual stream, and Δ is dense − pruned.

    What was not asked for, or does not exist, is None. As `measure` gives them, all have a leading
    axis of groups or experts, and `gram` is a list of bands of rows that start at the diagonal.
    `for_layer` makes plain matrices of those.

    Attributes:
        tokens: The rows of X.
        gram: XᵀX.
        drift: XᵀΔX.
        residual: XᵀΔR.
        input_sums: The column sums of X, which a bias is fitted to.
        drift_sums: Those of ΔX.
        residual_sums: Those of ΔR.
        total_weight: The sum of the tokens' weights, until `with_mean_weight_one` divides it out.
    """

    tokens: Any
    gram: Any
    drift: Any = None
    residual: Any = None
    input_sums: Any = None
    drift_sums: Any = None
    residual_sums: Any = None
    total_weight: Any = None


Columns = tuple[int, ...]
LayerStatistics = dict[Columns, Statistics]
"""A layer's statistics, by the outputs that they are for. Only a grouped layer has several."""


class Sample(NamedTuple):
    """The arrays of a layer input, for one batch."""

    activation: jax.Array
    route: jax.Array | None = None
    residual: jax.Array | None = None


class Measurement(NamedTuple):
    """What to measure, of which kind of input.

    Attributes:
        reader: Turns the input into rows.
        diagonal_only: Whether the rest of a wide layer's Gram matrix may be an estimate.
        sums: Whether to take the column sums too.
    """

    reader: RowReader
    diagonal_only: bool
    sums: bool


@jax.jit(static_argnums=0)
def measure(
    what: Measurement, pruned: Sample, dense: Sample | None, real: Any, weights: Any
) -> Statistics:
    """The statistics of one batch.

    Args:
        what: What to measure.
        pruned: The pruned model's arrays.
        dense: The dense model's, if drift is corrected.
        real: Flags for the entries of the activation that are not padding, or None for all.
        weights: The weight of each entry's token, or None. Both broadcast to the activation.
    """
    with jax.default_matmul_precision("highest"):
        return freely_sharded(functools.partial(_measure, what), pruned, dense, real, weights)


def _measure(
    what: Measurement, pruned: Sample, dense: Sample | None, real: Any, weights: Any
) -> Statistics:
    reader = what.reader
    dtype = working_dtype(pruned.activation.dtype)

    def rows(array: jax.Array) -> jax.Array:
        return reader.read(jnp.broadcast_to(array, pruned.activation.shape).astype(dtype))

    def real_rows(activation: jax.Array) -> jax.Array:
        return rows(activation if real is None else jnp.where(real, activation, 0))

    x = real_rows(pruned.activation)
    counted = jnp.ones(x.shape[:2], bool)
    if real is not None:
        counted = ~rows(~real).any(-1)  # A patch that overlaps the padding goes too.
    if weights is not None:
        weights = rows(weights).max(-1)
    if reader.routing is not None:
        return _by_expert(what, x, counted, weights, pruned.route)
    if dense is None:
        return _sum_over_tokens(what, x, counted, weights)

    drift = real_rows(dense.activation) - x
    residual = None
    if dense.residual is not None and pruned.residual is not None:
        change = dense.residual.astype(dtype) - pruned.residual.astype(dtype)
        change = jnp.where(jnp.isfinite(change), change, 0)  # Masked logits are −∞ in both models.
        residual = jnp.where(counted[..., None], reader.read_residual(change), 0)
    exact = what._replace(diagonal_only=False)
    return _sum_over_tokens(exact, x, counted, weights, drift, residual)


def _by_expert(
    what: Measurement, x: jax.Array, counted: jax.Array, weights: Any, route: Any
) -> Statistics:
    routing = what.reader.routing
    assert routing is not None
    routes = what.reader.steps(route)
    tokens_per_step = x.shape[1] // len(routes)
    choices = jax.vmap(lambda route: routing(route, len(x), tokens_per_step), out_axes=1)(routes)
    choices = choices.reshape(counted.size, -1)
    exact = what._replace(diagonal_only=False)
    weights = None if weights is None else weights.ravel()

    def of_expert(expert: jax.Array) -> Statistics:
        sent = (choices == expert).any(1) & counted.ravel()
        return _sum_over_tokens(exact, lax.collapse(x, 0, 2), sent, weights)

    return lax.map(of_expert, jnp.arange(routing.experts))


def _sum_over_tokens(
    what: Measurement,
    x: jax.Array,
    counted: jax.Array,
    weights: jax.Array | None,
    drift: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> Statistics:
    def column_sums(rows: jax.Array | None) -> jax.Array | None:
        if rows is None or not what.sums:
            return None
        if weights is not None:
            rows = rows * weights[..., None]
        return jnp.where(counted[..., None], rows, 0).sum(-2)

    x = jnp.where(counted[..., None], x, 0)
    sums = column_sums(x), column_sums(drift), column_sums(residual)
    total_weight = None
    if weights is not None:
        total_weight = jnp.where(counted, weights, 0).sum(-1)
        root = jnp.sqrt(weights)[..., None]
        x, drift, residual = jax.tree.map(lambda rows: rows * root, (x, drift, residual))

    tokens, width = x.shape[-2:]
    if what.diagonal_only and width > _WIDEST_EXACT and tokens >= _SKETCH_RATIO**2:
        x = _sketched(x)
    return Statistics(
        counted.sum(-1, dtype=jnp.int32),
        _gram_bands(x),
        None if drift is None else x.mT @ drift,
        None if residual is None else x.mT @ residual,
        *sums,
        total_weight,
    )


def _gram_bands(x: jax.Array) -> list[jax.Array]:
    """XᵀX is symmetric, so bands that start at the diagonal spare almost half of the work."""
    width = x.shape[-1]
    count = min(max(width // _NARROWEST_BAND, 1), _MOST_BANDS)
    edges = [width * index // count for index in range(count + 1)]
    return [x[..., start:stop].mT @ x[..., start:] for start, stop in itertools.pairwise(edges)]


def _gram_from_bands(bands: list[jax.Array]) -> jax.Array:
    width = bands[0].shape[-1]
    gram = jnp.zeros_like(bands[0], shape=(width, width))
    # Copies only. Where a select is fused with a transpose and the width is a power of two, the
    # CPU compiler of JAX 0.10 emits code for each entry, and crashes from 1,024 on.
    for band in bands:
        start = width - band.shape[1]
        gram = lax.dynamic_update_slice(gram, band.T, (start, start))
        gram = lax.dynamic_update_slice(gram, band, (start, start))
    return gram


def _sketched(x: jax.Array) -> jax.Array:
    """Fewer rows with about the same Gram matrix, and the very same column norms.

    Each is a sum of rows with random signs, so unlike in a sample no outlier is missed.
    """
    groups, tokens, width = x.shape
    runs = jnp.pad(x, [(0, 0), (0, -tokens % _SKETCH_RATIO), (0, 0)])
    runs = runs.reshape(groups, -1, _SKETCH_RATIO, width)
    signs = np.random.default_rng(0).choice([-1, 1], (_SKETCH_RATIO, 1, runs.shape[1], 1))
    sketch = sum(sign.astype(x.dtype) * runs[:, :, index] for index, sign in enumerate(signs))
    sketch = jnp.where(jnp.any(sketch, 1, keepdims=True), sketch, 1)  # A column may cancel out.
    energies = jnp.sum(x * x, 1, keepdims=True)
    return sketch * jnp.sqrt(energies / jnp.sum(sketch**2, 1, keepdims=True))


@jax.jit(static_argnums=4)
def for_layer(
    measured: Statistics,
    group: int,
    rows: Any,
    columns: Any,
    shape: tuple[int, int],
    residual_scale: float,
) -> Statistics:
    """One group of what was measured, as the statistics of a layer's matrix.

    Args:
        measured: The sum of what `measure` gave.
        group: The group or the expert.
        rows: The matrix's row for each input of the matmul. One that is out of range is dropped,
            and None leaves all where they are.
        columns: The same for its outputs.
        shape: The matrix's shape.
        residual_scale: What the outputs are multiplied by before they join the residual stream.
    """

    def moved(array: Any, *axes: tuple[Any, int]) -> Any:
        for axis, (places, size) in enumerate(axes):
            if array is not None and places is not None:
                source = jnp.moveaxis(array, axis, 0)
                target = jnp.zeros((size, *source.shape[1:]), source.dtype)
                array = jnp.moveaxis(target.at[places].add(source, mode="drop"), 0, axis)
        return array

    def unscaled(array: Any) -> Any:
        return None if array is None else array / residual_scale

    own = jax.tree.map(lambda array: array[group], measured)
    inputs = rows, shape[0]
    outputs = columns, shape[1]
    return own._replace(
        gram=moved(_gram_from_bands(own.gram), inputs, inputs),
        drift=moved(own.drift, inputs, inputs),
        residual=moved(unscaled(own.residual), inputs, outputs),
        input_sums=moved(own.input_sums, inputs),
        drift_sums=moved(own.drift_sums, inputs),
        residual_sums=moved(unscaled(own.residual_sums), outputs),
    )


@jax.jit(donate_argnums=0)
def add(total: Statistics, more: Statistics) -> Statistics:
    """The sum of both, in the memory of the first. What only one of them has is kept."""
    fields = []
    for first, second in zip(total, more, strict=True):
        if first is None:
            fields.append(second)
        elif second is None:
            fields.append(first)
        else:
            fields.append(jax.tree.map(jnp.add, first, second))
    return Statistics(*fields)


def for_columns(statistics: Statistics, columns: Columns) -> Statistics:
    """A layer's statistics for only some of its outputs."""
    if statistics.residual is not None:
        statistics = statistics._replace(residual=np.asarray(statistics.residual)[:, columns])
    if statistics.residual_sums is not None:
        sums = np.take(np.asarray(statistics.residual_sums), columns)
        statistics = statistics._replace(residual_sums=sums)
    return statistics


@jax.jit
def with_mean_weight_one(statistics: Statistics) -> Statistics:
    """Scales weighted sums so that `tokens` is their total weight, as it is without weights."""
    total = statistics.total_weight
    scale = statistics.tokens.astype(total.dtype) / jnp.where(total > 0, total, 1)
    sums = statistics._replace(tokens=None, total_weight=None)
    return jax.tree.map(lambda array: scale * array, sums)._replace(tokens=statistics.tokens)


@jax.jit
def input_energies(gram: jax.Array) -> jax.Array:
    """The diagonal of the Gram matrix: each input's sum of squares."""
    return jnp.diagonal(gram)
