"""Arrays in the host's memory, which NumPy can work on without a copy and without compiling."""

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

CHUNK = 2**17
"""How many entries NumPy works on at a time, so that its temporaries stay in the cache."""


def on_host(tree: Any) -> bool:
    """Whether every leaf is a NumPy array, or a concrete JAX array on one CPU device."""
    return all(map(_is_on_host, jax.tree.leaves(tree)))


def namespace(array: Any) -> ModuleType:
    """`numpy` for a NumPy array, and `jax.numpy` for any other."""
    return np if isinstance(array, np.ndarray) else jnp


def chunks(size: int, step: int | None = None) -> list[slice]:
    """`range(size)` in slices of `step`, by default of `CHUNK`."""
    step = step or CHUNK
    return [slice(start, start + step) for start in range(0, size, step)]


def as_unsigned(array: np.ndarray) -> np.ndarray:
    """The same bits as integers, for which NumPy is quick and keeps every NaN as it is."""
    return array.view(f"u{array.itemsize}") if array.itemsize <= 8 else array


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty` on a 64-byte boundary, where JAX on a CPU can use the memory without a copy."""
    count = math.prod(shape) * dtype.itemsize
    room = np.empty(count + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:count].view(dtype).reshape(shape)


def _is_on_host(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array):
        return isinstance(leaf, np.ndarray | np.generic)
    if isinstance(leaf, jax.core.Tracer) or not leaf.is_fully_addressable:
        return False
    devices: set[Any] = leaf.sharding.device_set
    return [device.platform for device in devices] == ["cpu"]
