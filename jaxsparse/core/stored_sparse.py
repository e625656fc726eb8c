"""What the lower layers know of a weight that stores only its kept values."""

import abc
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.core.layout import Axes, Shape


class StoredSparse(abc.ABC):
    """A pytree of arrays that stands for one dense weight.

    Its arrays are not weights, so `core.paths` refuses to look inside it. A function that can read
    one passes `is_stored_sparse` as `is_leaf`.
    """

    values: Any

    @property
    def dtype(self) -> np.dtype:
        """What the kept values are stored in."""
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        """The bytes of all its arrays."""
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(self))

    @property
    def density(self) -> float:
        """The share of the weights that is kept. It is not known under `jit`."""
        return count_kept(self) / math.prod(self.shape)

    @property
    @abc.abstractmethod
    def shape(self) -> Shape:
        """The shape of the dense array."""

    @abc.abstractmethod
    def kept_counts(self) -> Any:
        """An integer, or a small array of them, whose sum is the number of kept weights.

        It may be traced. There may be several, since the sum may not fit 32 bits.
        """

    @abc.abstractmethod
    def todense(self) -> jax.Array:
        """The dense array, with zeros where it is pruned."""


class DenseAxes(NamedTuple):
    """The shape and the axes of a dense weight, in a form that holds for any part of its stack.

    Attributes:
        layer_shape: The shape without the stack axes.
        layer_axes: The axes of that shape.
        stack_axes: Where the stack axes were in the dense array.
    """

    layer_shape: Shape
    layer_axes: Axes
    stack_axes: tuple[int, ...]

    @classmethod
    def of(cls, shape: Shape, axes: Axes) -> "DenseAxes":
        """From the whole dense array's."""
        rest = [axis for axis in range(len(shape)) if axis not in axes.stack]
        groups = [tuple(map(rest.index, group)) for group in axes[1:]]
        return cls(tuple(shape[axis] for axis in rest), Axes((), *groups), axes.stack)

    @classmethod
    def from_lists(cls, layer_shape: Any, layer_axes: Any, stack_axes: Any) -> "DenseAxes":
        """From its fields as JSON gives them back."""
        return cls(tuple(layer_shape), Axes(*map(tuple, layer_axes)), tuple(stack_axes))

    def resolve(self, stack_rank: int) -> Axes:
        """The dense array's axes. Mapping takes the first stack axis away; stacking adds one."""
        added = stack_rank - len(self.stack_axes)
        remaining = self.stack_axes[max(-added, 0) :]
        stack = (*range(added), *(axis + added for axis in remaining))
        rest = [axis for axis in range(len(stack) + len(self.layer_shape)) if axis not in stack]
        groups = [tuple(rest[axis] for axis in group) for group in self.layer_axes[1:]]
        return Axes(stack, *groups)

    def shape(self, stack: Shape) -> Shape:
        """The dense array's shape, given the sizes of its stack axes."""
        sizes = stack + tuple(self.layer_shape[axis] for axis in self.layer_axes.order)
        return tuple(sizes[number] for number in np.argsort(self.resolve(len(stack)).order))


def is_stored_sparse(node: Any) -> bool:
    """Whether a node of a tree is a weight that is stored sparse."""
    return isinstance(node, StoredSparse)


def count_kept(weight: StoredSparse) -> int:
    """The exact number of kept weights, outside jit."""
    return int(np.sum(jax.device_get(weight.kept_counts()), dtype=np.int64))
