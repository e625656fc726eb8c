"""Patterns whose units are whole tiles or channels, and the tiling of a weight."""

import abc
import dataclasses
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_integer
from jaxsparse.core.host import namespace
from jaxsparse.core.layout import Layout, Shape, extent, other_axes
from jaxsparse.core.sharding import freely_sharded
from jaxsparse.patterns.ranked import RankedPattern
from jaxsparse.patterns.topk.selection import Ranking


class _Structured(RankedPattern):
    """Pools the scores of each unit into an array whose leading axes are the stack."""

    @abc.abstractmethod
    def _pool(self, scores: jax.Array, layout: Layout) -> jax.Array:
        """The score of each unit."""

    @abc.abstractmethod
    def _any(self, flags: jax.Array, layout: Layout) -> jax.Array:
        """Whether each unit has a True entry."""

    @abc.abstractmethod
    def _broadcast(self, kept: Any, shape: Shape, layout: Layout) -> jax.Array:
        """Each unit's flag at all of its entries."""

    def _stack(self, shape: Shape, layout: Layout) -> tuple[int, ...]:
        """The axes of the pooled array whose slices are ranked on their own."""
        return tuple(range(len(layout.resolve(len(shape)).stack)))

    def ranking(self, scores: Any, layout: Layout, prior: Any) -> Ranking:
        return _ranking(Ranking(scores, prior=prior), self, layout)

    def any_in_unit(self, flags: Any, layout: Layout) -> tuple[Any, tuple[int, ...]]:
        return self._any(flags, layout), self._stack(flags.shape, layout)

    def expand(self, kept: Any, like: Any, layout: Layout) -> Any:
        if isinstance(kept, np.ndarray):
            return self._broadcast(kept, like.shape, layout)
        return _expand(kept, like, self, layout)


@jax.jit(static_argnums=(1, 2))
def _ranking(entries: Ranking, pattern: _Structured, layout: Layout) -> Ranking:
    def pooled(entries: Ranking) -> Ranking:
        scores, prior = entries.values(), entries.prior
        scores = scores.astype(jnp.float64 if scores.dtype == jnp.float64 else jnp.float32)
        stack = pattern._stack(scores.shape, layout)
        if prior is None:
            return Ranking(pattern._pool(scores, layout), stack=stack)
        units = pattern._pool(jnp.where(prior, scores, 0), layout)
        return Ranking(units, stack=stack, prior=pattern._any(prior, layout))

    return freely_sharded(pooled, entries)


@jax.jit(static_argnums=(2, 3))
def _expand(kept: jax.Array, like: jax.Array, pattern: _Structured, layout: Layout) -> jax.Array:
    return freely_sharded(
        lambda kept: pattern._broadcast(kept, like.shape, layout), kept, like=like
    )


@dataclasses.dataclass(frozen=True)
class Block(_Structured):
    """Prunes whole tiles over inputs × outputs, those of the lowest mean score first.

    Each position of a convolution's window has its own tiles. Where the shape does not divide the
    weight, the tiles at the edge are smaller.

    Attributes:
        sparsity: The fraction of the tiles to prune.
        shape: The inputs and outputs of a tile.
        per_output: Whether each block of outputs is ranked on its own, so that all keep equally
            many tiles. Such a weight is multiplied without padding, and shards along its outputs.

    >>> js.Block(0.5, shape=(2, 2)).mask(jnp.arange(8.0).reshape(2, 4)).astype(int).tolist()
    [[0, 0, 1, 1], [0, 0, 1, 1]]
    """

    shape: tuple[int, int]
    per_output: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.shape, tuple | list) or len(self.shape) != 2:
            raise TypeError(
                f"Block got shape={self.shape!r}. Give (inputs, outputs), as in (4, 4)."
            )
        sides = tuple(check_integer("A block's side", side) for side in self.shape)
        object.__setattr__(self, "shape", sides)

    def units(self, shape: Shape, layout: Layout) -> tuple[Shape, int]:
        depth = len(layout.resolve(len(shape)).stack)
        grid = Tiling(shape, layout, self.shape).grid
        if self.per_output:
            return (*grid[:depth], grid[-1]), math.prod(grid[depth:-1])
        return grid[:depth], math.prod(grid[depth:])

    def _stack(self, shape: Shape, layout: Layout) -> tuple[int, ...]:
        stack = super()._stack(shape, layout)
        if self.per_output:
            return (*stack, Tiling(shape, layout, self.shape).flat_output_axis)
        return stack

    def _pool(self, scores: jax.Array, layout: Layout) -> jax.Array:
        tiling = Tiling(scores.shape, layout, self.shape)
        # A power of two rounds nothing, and keeps the sums from overflowing.
        size = math.prod(self.shape)
        sums = tiling.split(scores * 2.0 ** -size.bit_length(), 0).sum((-2, -1))
        # Scaling up only the edge's sums leaves those of whole tiles unrounded.
        scale = (size / tiling.sizes).astype(scores.dtype)
        return tiling.to_flat_order(sums * jnp.broadcast_to(scale, sums.shape))

    def _any(self, flags: jax.Array, layout: Layout) -> jax.Array:
        tiling = Tiling(flags.shape, layout, self.shape)
        return tiling.to_flat_order(tiling.split(flags, False).any((-2, -1)))

    def _broadcast(self, kept: Any, shape: Shape, layout: Layout) -> jax.Array:
        tiling = Tiling(shape, layout, self.shape)
        grid = tiling.from_flat_order(kept)
        return tiling.join(
            namespace(grid).broadcast_to(grid[..., None, None], grid.shape + self.shape)
        )


@dataclasses.dataclass(frozen=True)
class Channel(_Structured):
    """Prunes whole output or input channels, those whose scores have the lowest norm first.

    It looks at one weight at a time. `channel_masks` keeps coupled layers in step.

    Attributes:
        sparsity: The fraction of the channels to prune.
        side: `"output"` or `"input"`.
        norm: The order of the norm: a positive number, or `math.inf`.

    >>> js.Channel(0.5).mask(jnp.array([[3.0, 5.0], [3.0, 0.0]])).astype(int).tolist()
    [[0, 1], [0, 1]]
    """

    side: Literal["output", "input"] = "output"
    norm: float = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.side not in ("output", "input"):
            raise ValueError(f"Channel got side={self.side!r}. Give 'output' or 'input'.")
        if not isinstance(self.norm, numbers.Real) or not self.norm > 0:
            raise ValueError(
                f"Channel got norm={self.norm!r}. Give a positive number, or math.inf."
            )

    def units(self, shape: Shape, layout: Layout) -> tuple[Shape, int]:
        stack, channels, _ = self._axes(len(shape), layout)
        return tuple(shape[axis] for axis in stack), extent(shape, channels)

    def _axes(self, ndim: int, layout: Layout) -> tuple[tuple[int, ...], ...]:
        """The axes of the stack, of the channels, and inside a channel."""
        axes = layout.resolve(ndim)
        channels = tuple(sorted(axes.outputs if self.side == "output" else axes.inputs))
        return axes.stack, channels, other_axes(ndim, axes.stack + channels)

    def _by_channel(self, array: jax.Array, layout: Layout) -> tuple[jax.Array, tuple[int, ...]]:
        """The array with the axes inside a channel last, and where those now are."""
        stack, channels, inside = self._axes(array.ndim, layout)
        return array.transpose(stack + channels + inside), tuple(range(-len(inside), 0))

    def _pool(self, scores: jax.Array, layout: Layout) -> jax.Array:
        sizes, inside = self._by_channel(jnp.abs(scores), layout)
        largest = sizes.max(inside, keepdims=True, initial=0)
        if self.norm == math.inf:
            return largest.squeeze(inside)
        # The score is a root of the norm, which itself may not fit the dtype. Dividing by a power
        # of four rounds nothing, and keeps the powers in range unless they are high.
        unit = jnp.ldexp(jnp.ones_like(largest), jnp.clip(jnp.frexp(largest)[1] & -2, -120, 120))
        scaled = sizes / unit
        if self.norm > 8:
            # In two steps, since XLA may multiply by the reciprocal, which could be subnormal.
            rest = jnp.where(jnp.isfinite(largest) & (largest > 0), largest / unit, 1)
            scaled, unit = sizes * (1 / unit) / rest, unit * rest
        total, unit = (scaled**self.norm).sum(inside), unit.squeeze(inside)
        if self.norm < 1:
            return jnp.sqrt(total) * jnp.sqrt(unit) ** self.norm
        return jnp.sqrt(total ** (1 / self.norm)) * jnp.sqrt(unit)

    def _any(self, flags: jax.Array, layout: Layout) -> jax.Array:
        return namespace(flags).any(*self._by_channel(flags, layout))

    def _broadcast(self, kept: Any, shape: Shape, layout: Layout) -> jax.Array:
        stack, channels, inside = self._axes(len(shape), layout)
        in_order = kept.transpose(np.argsort(stack + channels).tolist())
        xp = namespace(kept)
        return xp.broadcast_to(xp.expand_dims(in_order, inside), shape)


class Tiling:
    """The tiles of one weight. `grid` is `(*stack, *window, tiles down, tiles across)`."""

    def __init__(self, shape: Shape, layout: Layout, tile: tuple[int, int]) -> None:
        self._shape, self._tile = shape, tile
        self._axes = axes = layout.resolve(len(shape))
        self._sides = extent(shape, axes.inputs), extent(shape, axes.outputs)
        counts = [-(-side // size) for side, size in zip(self._sides, tile, strict=True)]
        self.grid = (*(shape[axis] for axis in axes.stack + axes.window), *counts)
        # Where each axis of the grid lies in the weight, with the stack in front.
        places = [*axes.window, min(axes.inputs, default=0), min(axes.outputs, default=0)]
        self._flat_order = np.argsort([-1] * len(axes.stack) + places, stable=True).tolist()

    @property
    def outputs_first(self) -> bool:
        """Whether the weight is stored with its outputs before its inputs."""
        return min(self._axes.outputs, default=0) < min(self._axes.inputs, default=0)

    @property
    def flat_output_axis(self) -> int:
        """The axis of `to_flat_order`'s result that runs across the outputs."""
        return self._flat_order.index(len(self.grid) - 1)

    @property
    def sizes(self) -> np.ndarray:
        """The number of weights in each tile of one matrix."""
        pairs = zip(self._sides, self._tile, strict=True)
        return np.outer(
            *(np.minimum(side - np.arange(0, side, size), size) for side, size in pairs)
        )

    def split(self, array: jax.Array, fill: Any) -> jax.Array:
        """As `(*grid, *tile)`, with the tiles at the edge filled up."""
        matrices = self._axes.to_matrices(array)
        edges = [(0, -side % size) for side, size in zip(self._sides, self._tile, strict=True)]
        widths = [(0, 0)] * (matrices.ndim - 2) + edges
        padded = namespace(array).pad(matrices, widths, constant_values=fill)
        *leading, down, across = self.grid
        return padded.reshape(*leading, down, self._tile[0], across, self._tile[1]).swapaxes(-3, -2)

    def join(self, tiles: jax.Array) -> jax.Array:
        """Undoes `split`."""
        *leading, down, across = self.grid
        padded = tiles.swapaxes(-3, -2).reshape(
            *leading, down * self._tile[0], across * self._tile[1]
        )
        return self._axes.from_matrices(
            padded[..., : self._sides[0], : self._sides[1]], self._shape
        )

    def to_flat_order(self, grid: jax.Array) -> jax.Array:
        """One value a tile, with the axes in the weight's own order, by which ties are broken."""
        return grid.transpose(self._flat_order)

    def from_flat_order(self, grid: jax.Array) -> jax.Array:
        """Undoes `to_flat_order`."""
        return grid.transpose(np.argsort(self._flat_order).tolist())
