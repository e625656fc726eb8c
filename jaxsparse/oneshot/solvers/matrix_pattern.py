"""A pattern for a weight of any layout, as a pattern for the matrix that a solver takes."""

import dataclasses
from typing import Any

import jax

from jaxsparse.calibration.matrix_view import MatrixView
from jaxsparse.core.layout import Axes, Layout, extent
from jaxsparse.patterns.base import Pattern


@jax.tree_util.register_static
class Static:
    """Any object, as it is now, as a static argument. One with no hash equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value
        # Code that was compiled for an object must not serve it once an attribute is set anew.
        self._attributes = dict(getattr(value, "__dict__", {}))
        self._key = _key(value), tuple(map(_key, self._attributes.values()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def _key(value: Any) -> object:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value  # Named tuples of two classes may be equal.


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
    if one.axes == Axes(stack=(), window=(), inputs=(0,), outputs=(1,)):
        return pattern
    return MatrixPattern(Static(pattern), one)


def unwrap(pattern: Pattern) -> Pattern:
    """The pattern that the user gave."""
    return pattern.inner.value if isinstance(pattern, MatrixPattern) else pattern


def window_size(pattern: Pattern) -> int:
    """The number of runs that a matrix's rows come in. No N:M group may span two."""
    if isinstance(pattern, MatrixPattern):
        return extent(pattern.view.shape, pattern.view.axes.window)
    return 1
