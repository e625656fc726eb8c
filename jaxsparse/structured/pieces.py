"""Arrays that hold only a part of the value that they stand for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.ir.signatures import Flags
from jaxsparse.structured.liveness import Part

Parts = Sequence[Part | None]
"""A part of each of some values, None for those that are dead."""


class Piece(NamedTuple):
    """An array, and which part of a value it is."""

    array: Any
    part: Part

    def take(self, wanted: Part | None) -> Any:
        """The wanted part, with zeros for what is not held; None if nothing is wanted."""
        if wanted is None:
            return None
        array = self.array
        for axis, (held, flags) in enumerate(zip(self.part, wanted, strict=True)):
            if held is not None or flags is not None:
                array = _take_along(array, axis, held, flags)
        return array


def pieces(arrays: Sequence[Any], parts: Parts) -> list[Piece | None]:
    """Each array as that part of its value."""
    pairs = zip(arrays, parts, strict=True)
    return [None if part is None else Piece(array, part) for array, part in pairs]


def take(held: Sequence[Piece | None], parts: Parts) -> list[Any]:
    """That part of each piece."""
    return [piece and piece.take(part) for piece, part in zip(held, parts, strict=True)]


def _take_along(array: Any, axis: int, held: Flags, wanted: Flags) -> Any:
    size = array.shape[axis]
    places = np.arange(size) if held is None else np.where(held, held.cumsum() - 1, size)
    places = places if wanted is None else places[wanted]
    if (places == size).any():
        array = jnp.pad(array, [(0, int(k == axis)) for k in range(array.ndim)])
    start, stop = int(places[0]), int(places[-1]) + 1
    if np.array_equal(places, np.arange(start, stop)):
        is_all = stop - start == array.shape[axis]
        return array if is_all else lax.slice_in_dim(array, start, stop, axis=axis)
    return _gather(jnp.asarray(array), axis, places)


def _gather(array: jax.Array, axis: int, places: np.ndarray) -> jax.Array:
    sharding = jax.typeof(array).sharding
    explicit = {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}
    key = (slice(None),) * axis + (places.astype(np.int32),)
    return array.at[key].get(mode="promise_in_bounds", **explicit)
