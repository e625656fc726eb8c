"""A weight of any layout as the plain matrices that solvers take."""

import dataclasses
import math
from typing import Any

import jax

from jaxsparse.core.layout import Axes, Layout, Shape, extent, other_axes
from jaxsparse.oneshot.solvers.base import Static
from jaxsparse.patterns.base import Pattern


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
        _, *groups = self.axes
        axes = Axes((), *(tuple(map(kept.index, group)) for group in groups))
        return MatrixView(tuple(self.shape[axis] for axis in kept), axes)

    @property
    def layout(self) -> Layout:
        stack, _, inputs, outputs = (each[0] if len(each) == 1 else each for each in self.axes)
        return Layout(inputs, outputs, stack)

    def take(self, array: jax.Array, index: Any) -> jax.Array:
        """The matrix of one slice, by its flat index, which may be traced."""
        sizes = [1 if axis in self.axes.stack else size for axis, size in enumerate(self.shape)]
        piece = jax.lax.dynamic_slice(array, self._corner(index), sizes)
        return self.fold(piece)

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
        corner = [0 * index] * len(self.shape)
        for axis in reversed(self.axes.stack):
            index, corner[axis] = divmod(index, self.shape[axis])
        return corner


@dataclasses.dataclass(frozen=True)
class MatrixPattern:
    """A pattern for a weight's own shape and layout, as one for its matrix."""

    inner: Static
    view: MatrixView

    def mask(self, scores: Any, layout: Layout = Layout(), *, prior: Any = None) -> jax.Array:
        scores, prior = jax.tree.map(self.view.unfold, (scores, prior))
        return self.view.fold(self.inner.value.mask(scores, self.view.layout, prior=prior))

    def __repr__(self) -> str:
        return repr(self.inner.value)

    def check(self, array: Any, layout: Layout = Layout()) -> Any:
        return self.inner.value.check(self.view.unfold(array), self.view.layout)


def for_matrix(pattern: Pattern, view: MatrixView) -> Pattern:
    """The pattern for the matrix of one slice: itself, if that slice is `(in, out)` already."""
    one = view.one_slice
    return pattern if one.axes == Axes((), (), (0,), (1,)) else MatrixPattern(Static(pattern), one)


def unwrap(pattern: Pattern) -> Pattern:
    """The pattern that the user gave."""
    return pattern.inner.value if isinstance(pattern, MatrixPattern) else pattern


def window_size(pattern: Pattern) -> int:
    """The number of runs that a matrix's rows come in. No N:M group may span two."""
    if isinstance(pattern, MatrixPattern):
        return extent(pattern.view.shape, pattern.view.axes.window)
    return 1
