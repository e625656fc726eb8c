"""Cutting a weight into tiles over inputs × outputs, and joining them again."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import Layout, Shape, extent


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
        padded = jnp.pad(matrices, [(0, 0)] * (matrices.ndim - 2) + edges, constant_values=fill)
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
