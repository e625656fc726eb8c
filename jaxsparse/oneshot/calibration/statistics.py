"""Where a layer's inputs appear in a program, and the statistics that are taken of them."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.layout import extent, other_axes
from jaxsparse.core.sharding import freely_sharded
from jaxsparse.ir.program import Op, Value
from jaxsparse.oneshot.solvers.base import working_dtype

_NARROWEST_BAND = 192
_MOST_BANDS = 6
_WIDEST_EXACT = 1024
_SKETCH_RATIO = 8


@dataclasses.dataclass(frozen=True)
class DotRows:
    """Reads the operand of a matrix product as `(groups, tokens, inputs)`."""

    batch: tuple[int, ...]
    features: tuple[int, ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        groups = self.batch, other_axes(x.ndim, self.batch + self.features), self.features
        return x.transpose(sum(groups, ())).reshape([extent(x.shape, axes) for axes in groups])


@dataclasses.dataclass(frozen=True)
class PatchRows:
    """Reads the operand of a convolution as `(groups, positions, window × inputs)`."""

    numbers: lax.ConvDimensionNumbers
    window: tuple[int, ...]
    groups: int
    settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, op: Op) -> "PatchRows":
        numbers = op.params["dimension_numbers"]
        window = tuple(op.inputs[1].shape[axis] for axis in numbers.rhs_spec[2:])
        names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
        settings = tuple((name, op.params[name]) for name in names)
        return cls(numbers, window, op.params["feature_group_count"], settings)

    @property
    def features(self) -> tuple[int, ...]:
        return (self.numbers.lhs_spec[1],)

    def __call__(self, x: jax.Array) -> jax.Array:
        patches = lax.conv_general_dilated_patches(
            x, self.window, dimension_numbers=self.numbers, **dict(self.settings)
        )
        channels = x.shape[self.numbers.lhs_spec[1]] // self.groups
        patches = jnp.moveaxis(patches, self.numbers.out_spec[1], -1)
        patches = patches.reshape(-1, self.groups, channels, math.prod(self.window))
        return patches.transpose(1, 0, 3, 2).reshape(self.groups, len(patches), -1)


@dataclasses.dataclass(frozen=True)
class Routing:
    """Sends each token to one of several experts, whose statistics are kept apart.

    Attributes:
        experts: How many there are.
        picks: For indices that choose the experts: which of them, flattened, serve each group of
            the product. None for the group sizes of a ragged product.
    """

    experts: int
    picks: tuple[tuple[int, ...], ...] | None = None

    def __call__(self, route: jax.Array, groups: int, tokens: int) -> jax.Array:
        """The experts of each row, as `(groups, tokens, choices)`."""
        if self.picks is None:
            return (jnp.arange(tokens)[:, None] >= jnp.cumsum(route)[None]).sum(1)[None, :, None]
        chosen = route.ravel()[np.array(self.picks)]
        return jnp.broadcast_to(chosen[:, None], (groups, tokens, chosen.shape[1]))


@dataclasses.dataclass(frozen=True)
class Reader:
    """Turns the arrays of a layer input into rows. Those with equal readers share compiled code.

    Attributes:
        rows: What to do with one activation.
        loops: The number of leading axes that loops round the product have added.
        routing: How tokens reach experts, if the program decides that as it runs.
        residual_axes: The residual stream's axes of tokens and of outputs, each slowest first.
    """

    rows: DotRows | PatchRows
    loops: int = 0
    routing: Routing | None = None
    residual_axes: tuple[tuple[int, ...], tuple[int, ...]] = (), ()

    @property
    def features(self) -> tuple[int, ...]:
        """The axes of the activation that the product sums over."""
        return tuple(self.loops + axis for axis in self.rows.features)

    def read(self, x: jax.Array) -> jax.Array:
        """`(groups, steps of the loops, tokens, inputs)`."""
        return jax.vmap(self.rows, out_axes=1)(self.steps(x))

    def steps(self, x: jax.Array) -> jax.Array:
        return x.reshape(math.prod(x.shape[: self.loops]), *x.shape[self.loops :])

    def read_residual(self, x: jax.Array) -> jax.Array:
        tokens, outputs = self.residual_axes
        return x.transpose(tokens + outputs).reshape(-1, extent(x.shape, outputs))


@dataclasses.dataclass(frozen=True, eq=False)
class LayerInput:
    """The input of one or more products, among the values of the outermost program.

    Attributes:
        reader: How to read it.
        activation: The input, with a leading axis for each scan that it was brought out of.
        operand: The value that the product itself reads.
        route: What the reader's routing reads.
        residual: What the product's result is added to, if that is all that becomes of it.
        comparable: Whether its rows are the same tokens in the dense model and the pruned one.
    """

    reader: Reader
    activation: Value
    operand: Value
    route: Value | None = None
    residual: Value | None = None
    comparable: bool = True

    @property
    def values(self) -> list[Value]:
        return [v for v in (self.activation, self.route, self.residual) if v is not None]


class Sample(NamedTuple):
    """The arrays of a layer input, for one batch."""

    activation: jax.Array
    route: jax.Array | None = None
    residual: jax.Array | None = None


class Moments(NamedTuple):
    """Sums over the tokens, for each group or expert. X is the input, and Δ is dense − pruned.

    Attributes:
        tokens: Their number.
        bands: XᵀX, as bands of rows that each start at the diagonal.
        cross: XᵀΔX, if drift is corrected.
        residual: XᵀΔR for the residual stream R, if there is one and drift is corrected.
        sums: The column sums of X, ΔX and ΔR, if a bias is to be fitted. None for what is absent.
    """

    tokens: jax.Array
    bands: list[jax.Array]
    cross: jax.Array | None
    residual: jax.Array | None
    sums: tuple[Any, Any, Any] = (None, None, None)

    def gram(self) -> jax.Array:
        """XᵀX of one group."""
        width = self.bands[0].shape[-1]
        upper = jnp.concatenate([jnp.pad(b, [(0, 0), (width - b.shape[1], 0)]) for b in self.bands])
        return jnp.where(jnp.tri(width, dtype=bool), upper.T, upper)


@jax.jit(static_argnums=(0, 1, 2))
def measure(reader: Reader, sketch: bool, sums: bool, *arrays: Any) -> Moments:
    """The moments of one batch.

    Args:
        reader: The layer input's reader.
        sketch: Whether a wide layer's Gram matrix may be an estimate, but for its diagonal.
        sums: Whether to take the column sums too.
        *arrays: The pruned model's `Sample`, the dense one's or None, and a bool array that marks
            what is not padding or None.
    """
    with jax.default_matmul_precision("highest"):
        return freely_sharded(functools.partial(_measure, reader, sketch, sums), *arrays)


@jax.jit(donate_argnums=0)
def add(total: Any, more: Any) -> Any:
    """The sum of two trees, in the memory of the first."""
    return jax.tree.map(jnp.add, total, more)


def _measure(
    reader: Reader, sketch: bool, sums: bool, pruned: Sample, dense: Sample | None, real: Any
) -> Moments:
    dtype = working_dtype(pruned.activation.dtype)

    def rows(activation: jax.Array) -> jax.Array:
        activation = activation if real is None else jnp.where(real, activation, 0)
        return lax.collapse(reader.read(activation.astype(dtype)), 1, 3)

    x, drift, residual = rows(pruned.activation), None, None
    counted = jnp.ones(x.shape[:2], bool)
    if real is not None:  # A patch that overlaps the padding goes too.
        padding = jnp.broadcast_to(~real, pruned.activation.shape).astype(dtype)
        counted = ~lax.collapse(reader.read(padding), 1, 3).any(-1)
    if reader.routing is not None:
        return _by_expert(reader, x, counted, pruned.route, sums)
    if dense is not None:
        drift = rows(dense.activation) - x
    if dense is not None and dense.residual is not None and pruned.residual is not None:
        change = dense.residual.astype(dtype) - pruned.residual.astype(dtype)
        change = jnp.where(jnp.isfinite(change), change, 0)  # Masked logits are −∞ in both models.
        residual = jnp.where(counted[..., None], reader.read_residual(change)[None], 0)
    return _moments(x, counted, drift, residual, sketch=sketch and dense is None, sums=sums)


def _by_expert(reader: Reader, x: jax.Array, counted: jax.Array, route: Any, sums: bool) -> Moments:
    assert reader.routing is not None
    routing, routes = reader.routing, reader.steps(route)
    groups, tokens = len(x), x.shape[1] // len(routes)
    choices = jax.vmap(lambda route: routing(route, groups, tokens), out_axes=1)(routes)
    choices = choices.reshape(counted.size, -1)

    def of_expert(expert: jax.Array) -> Moments:
        sent = (choices == expert).any(1) & counted.ravel()
        return _moments(lax.collapse(x, 0, 2), sent, None, None, sketch=False, sums=sums)

    return lax.map(of_expert, jnp.arange(routing.experts))


def _moments(
    x: jax.Array, counted: jax.Array, drift: Any, residual: Any, *, sketch: bool, sums: bool
) -> Moments:
    x = jnp.where(counted[..., None], x, 0)
    summed = (x, drift, residual) if sums else (None, None, None)
    totals = jax.tree.map(lambda rows: jnp.where(counted[..., None], rows, 0).sum(-2), summed)
    if sketch and x.shape[-1] > _WIDEST_EXACT and x.shape[-2] >= _SKETCH_RATIO**2:
        x = _sketched(x)
    # XᵀX is symmetric, so the bands spare almost half of the work.
    width = x.shape[-1]
    count = min(max(width // _NARROWEST_BAND, 1), _MOST_BANDS)
    edges = itertools.pairwise(width * index // count for index in range(count + 1))
    bands = [x[..., start:stop].mT @ x[..., start:] for start, stop in edges]
    cross, residual = jax.tree.map(lambda change: x.mT @ change, (drift, residual))
    return Moments(counted.sum(-1, dtype=jnp.int32), bands, cross, residual, totals)


def _sketched(x: jax.Array) -> jax.Array:
    """Fewer rows with about the same Gram matrix, and the very same column norms.

    Each is a sum of rows with random signs, so unlike in a sample no outlier is missed.
    """
    groups, _, width = x.shape
    runs = jnp.pad(x, [(0, 0), (0, -x.shape[1] % _SKETCH_RATIO), (0, 0)])
    runs = runs.reshape(groups, -1, _SKETCH_RATIO, width)
    signs = np.random.default_rng(0).choice([-1, 1], (_SKETCH_RATIO, 1, runs.shape[1], 1))
    sums = sum(sign.astype(x.dtype) * runs[:, :, index] for index, sign in enumerate(signs))
    sums = jnp.where(jnp.any(sums, 1, keepdims=True), sums, 1)  # A column may cancel out.
    return sums * jnp.sqrt(jnp.sum(x * x, 1, keepdims=True) / jnp.sum(sums**2, 1, keepdims=True))
