"""What each axis of a weight is for."""

import dataclasses
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

Shape = tuple[int, ...]


class Axes(NamedTuple):
    """A layout worked out for one rank: every axis once, counted from 0."""

    stack: tuple[int, ...]
    window: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return self.stack + self.window + self.inputs + self.outputs

    def to_matrices(self, array: jax.Array) -> jax.Array:
        """Views a weight as `(*stack, *window, inputs, outputs)`."""
        moved = array.transpose(self.order)
        leading = moved.shape[: len(self.stack + self.window)]
        sides = extent(array.shape, self.inputs), extent(array.shape, self.outputs)
        return moved.reshape(leading + sides)

    def from_matrices(self, matrices: jax.Array, shape: Shape) -> jax.Array:
        """Undoes `to_matrices`."""
        moved = matrices.reshape([shape[axis] for axis in self.order])
        return moved.transpose(np.argsort(self.order).tolist())


@dataclasses.dataclass(frozen=True)
class Layout:
    """Names the axes of a weight. Those not named are a convolution's window.

    Attributes:
        inputs: The contracted axis or axes. N:M groups run along them, flattened in this order.
        outputs: The axis or axes of the output units.
        stack: Axes that hold independent layers (scan, experts, ensembles). Each slice is pruned
            as a layer of its own.

    >>> js.Layout(inputs=1, outputs=(2, 3), stack=0).resolve(4)
    Axes(stack=(0,), window=(), inputs=(1,), outputs=(2, 3))
    """

    inputs: int | tuple[int, ...] = -2
    outputs: int | tuple[int, ...] = -1
    stack: int | tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("inputs", "outputs", "stack"):
            value = getattr(self, name)
            try:
                several = isinstance(value, Iterable)
                axes = tuple(map(operator.index, value)) if several else operator.index(value)
            except TypeError:
                raise TypeError(
                    f"Layout({name}={value!r}): give an axis number or a tuple of them."
                ) from None
            object.__setattr__(self, name, axes)

    def resolve(self, ndim: int) -> Axes:
        """The axes of an array of this rank."""
        stack, inputs, outputs = self._resolve(ndim, self.stack, self.inputs, self.outputs)
        window = tuple(axis for axis in range(ndim) if axis not in stack + inputs + outputs)
        return Axes(tuple(sorted(stack)), window, inputs, outputs)

    def stack_axes(self, ndim: int) -> tuple[int, ...]:
        """The stack axes alone, for work that needs no others and so takes vectors too."""
        return tuple(sorted(self._resolve(ndim, self.stack)[0]))

    def _resolve(self, ndim: int, *fields: int | tuple[int, ...]) -> list[tuple[int, ...]]:
        groups = [field if isinstance(field, tuple) else (field,) for field in fields]
        named = [axis for group in groups for axis in group]
        if not all(-ndim <= axis < ndim for axis in named):
            raise ValueError(
                f"{self} names an axis that an array of rank {ndim} lacks. "
                "Give a layout that fits the array, or reshape it to (inputs, outputs)."
            )
        if len({axis % ndim for axis in named}) < len(named):
            raise ValueError(
                f"{self} names an axis of a rank-{ndim} array twice. Give each axis one role."
            )
        return [tuple(axis % ndim for axis in group) for group in groups]


def extent(shape: Sequence[int], axes: Iterable[int]) -> int:
    """The number of entries along some axes together."""
    return math.prod(shape[axis] for axis in axes)


def other_axes(ndim: int, axes: Sequence[int]) -> tuple[int, ...]:
    """The axes not among `axes`, in order."""
    return tuple(axis for axis in range(ndim) if axis not in axes)
