"""Putting data from the host where a given array lives, each device getting only its part."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jaxsparse.tree.dtypes import jax_keeps

Region = tuple[range, ...]
"""A rectangular part of an array: its indices along each axis."""

ReadRegions = Callable[[Sequence[Region]], list[np.ndarray]]


def sharding_of(like: Any) -> Sharding | None:
    """Where `like` is bound to live, or None if JAX is free to move it."""
    if isinstance(like, jax.core.Tracer) or (isinstance(like, jax.Array) and not like.committed):
        return None
    sharding = getattr(like, "sharding", None)
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)):
        return sharding
    # `jax.eval_shape` remembers how a result is split, but not over which devices.
    mesh = jax.sharding.get_mesh()
    if mesh.shape == sharding.mesh.shape and not mesh.empty:
        return NamedSharding(mesh, sharding.spec)
    if any(sharding.spec):
        raise ValueError(
            f"`like` is split as {sharding.spec} over a mesh that has no devices. "
            "Load inside `with jax.set_mesh(mesh):`."
        )
    return None


def assemble(shape: tuple[int, ...], sharding: Sharding | None, read: ReadRegions) -> Any:
    """An array with `sharding`, for which `read` is asked just the parts on this process.

    Without a sharding the array goes to the default device, unless JAX would narrow its 64-bit
    dtype: then it stays in NumPy.
    """
    if sharding is None:
        whole = read_whole(shape, read)
        return jax.device_put(whole) if jax_keeps(whole.dtype) else whole

    def region(index: tuple[slice, ...] | None) -> Region:
        return tuple(range(n)[part] for n, part in zip(shape, index or (), strict=True))

    indices = sharding.addressable_devices_indices_map(shape).values()
    regions = list(dict.fromkeys(map(region, indices)))
    parts = dict(zip(regions, read(regions), strict=True))
    for part in parts.values():
        if not jax_keeps(part.dtype):
            raise ValueError(f"JAX would narrow {part.dtype}. Turn on `jax_enable_x64`, or cast.")
    return jax.make_array_from_callback(shape, sharding, lambda index: parts[region(index)])


def read_whole(shape: tuple[int, ...], read: ReadRegions) -> np.ndarray:
    """All of an array, on the host."""
    return read([tuple(map(range, shape))])[0]
