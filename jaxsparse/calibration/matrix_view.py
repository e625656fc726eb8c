"""A weight of any layout as a stack of plain `(in, out)` matrices."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.core.layout import Axes, Layout, Shape, extent, other_axes


class Layer(NamedTuple):
    """One matrix of a weight: a slice of its stack, which is all of it if it has none."""

    path: str
    number: int


@dataclasses.dataclass(frozen=True)
class MatrixView:
    """How a weight is a stack of matrices, each with a row per window position and input."""

    shape: Shape
    axes: Axes

    @property
    def stack(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes.stack)

    @property
    def num_slices(self) -> int:
        return math.prod(self.stack)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows = extent(self.shape, self.axes.window + self.axes.inputs)
        return rows, extent(self.shape, self.axes.outputs)

    @property
    def one_slice(self) -> "MatrixView":
        """The view of a slice, which has no stack axes."""
        kept = other_axes(len(self.shape), self.axes.stack)

        def renumbered(axes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(kept.index(axis) for axis in axes)

        _, window, inputs, outputs = self.axes
        axes = Axes((), renumbered(window), renumbered(inputs), renumbered(outputs))
        return MatrixView(tuple(self.shape[axis] for axis in kept), axes)

    @property
    def layout(self) -> Layout:
        def plain(axes: tuple[int, ...]) -> int | tuple[int, ...]:
            return axes[0] if len(axes) == 1 else axes

        return Layout(plain(self.axes.inputs), plain(self.axes.outputs), plain(self.axes.stack))

    def take(self, array: jax.Array, index: Any) -> jax.Array:
        """The matrix of one slice, by its flat index, which may be traced."""
        sizes = [1 if axis in self.axes.stack else size for axis, size in enumerate(self.shape)]
        piece = jax.lax.dynamic_slice(array, self._corner(index), sizes)
        return self.fold(piece)

    def take_on_host(self, array: Any, index: int) -> np.ndarray:
        """The same in NumPy."""
        corner = np.unravel_index(index, self.stack) if self.stack else ()
        return np.asarray(array).transpose(self.axes.order)[corner].reshape(self.matrix_shape)

    def put(self, array: jax.Array, index: Any, matrix: jax.Array) -> jax.Array:
        """The array with this matrix in place of one slice."""
        piece = jax.lax.expand_dims(self.one_slice.unfold(matrix), self.axes.stack)
        return jax.lax.dynamic_update_slice(array, piece, self._corner(index))

    def fold(self, array: jax.Array) -> jax.Array:
        """A weight without stack axes, or one slice of a stack, as its matrix."""
        return array.transpose(self.axes.order).reshape(self.matrix_shape)

    def unfold(self, matrix: jax.Array) -> jax.Array:
        """Undoes `fold`."""
        return self.axes.from_matrices(matrix, self.shape)

    def _corner(self, index: Any) -> list[Any]:
        zero = 0 * index  # `dynamic_slice` wants indices of one dtype.
        corner = [zero] * len(self.shape)
        for axis in reversed(self.axes.stack):
            index, corner[axis] = divmod(index, self.shape[axis])
        return corner
