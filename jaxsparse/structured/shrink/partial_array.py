"""An array that holds only a part of the value that it stands for."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.ir.signature import Flags
from jaxsparse.structured.shrink.parts import Part
from jaxsparse.structured.shrink.shardings import with_whole_axis

Parts = Sequence[Part | None]
"""A part of each of some values, None for those that are dead."""


class PartialArray(NamedTuple):
    """An array, and which part of a value it is."""

    array: Any
    part: Part

    def take(self, wanted: Part) -> Any:
        """The wanted part, with zeros for what is not held."""
        array = self.array
        for axis, (held, flags) in enumerate(zip(self.part, wanted, strict=True)):
            if held is not None or flags is not None:
                take = functools.partial(_take_along, axis=axis, held=held, wanted=flags)
                array = with_whole_axis(take, array, axis)
        return array


def partial_arrays(arrays: Sequence[Any], parts: Parts) -> list[PartialArray | None]:
    """Each array as that part of its value."""
    pairs = zip(arrays, parts, strict=True)
    return [None if part is None else PartialArray(array, part) for array, part in pairs]


def take_parts(arrays: Sequence[PartialArray | None], parts: Parts) -> list[Any]:
    """That part of each array, or None for a dead one."""
    taken: list[Any] = []
    for array, part in zip(arrays, parts, strict=True):
        if array is None or part is None:
            taken.append(None)
        else:
            taken.append(array.take(part))
    return taken


def _take_along(array: Any, axis: int, held: Flags, wanted: Flags) -> Any:
    # Where each position of the full axis is in the array. Those that are not held are one past it.
    size = array.shape[axis]
    positions = np.arange(size) if held is None else np.where(held, held.cumsum() - 1, size)
    if wanted is not None:
        positions = positions[wanted]
    if (positions == size).any():
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, 1)
        array = jnp.pad(array, padding)

    start = int(positions[0])
    stop = int(positions[-1]) + 1
    if not np.array_equal(positions, np.arange(start, stop)):
        return _gather(jnp.asarray(array), axis, positions)
    if stop - start == array.shape[axis]:
        return array
    return lax.slice_in_dim(array, start, stop, axis=axis)


def _gather(array: jax.Array, axis: int, positions: np.ndarray) -> jax.Array:
    sharding = jax.typeof(array).sharding
    options = {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}
    key = (slice(None),) * axis + (positions.astype(np.int32),)
    return array.at[key].get(mode="promise_in_bounds", **options)
