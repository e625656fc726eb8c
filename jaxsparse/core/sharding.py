"""Where arrays live, and how to keep a result on the devices of the weight that it belongs to."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from jaxsparse.core.dtypes import jax_keeps
from jaxsparse.core.host import on_host

Region = tuple[range, ...]
"""A rectangular part of an array: its indices along each axis."""

ReadRegions = Callable[[Sequence[Region]], list[np.ndarray]]

_BATCH = 64


def is_traced(tree: Any) -> bool:
    """Whether any leaf is being traced, and so has no value yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_mesh(tree: Any) -> bool:
    """Whether any leaf may be spread over several devices."""
    return any(_devices(mesh, mesh.auto_axes + mesh.explicit_axes) > 1 for mesh in _meshes(tree))


def sharding_is_hidden(tree: Any) -> bool:
    """Whether the compiler decides how some leaf is split (Auto axes), so that we cannot see it."""
    return any(_devices(mesh, mesh.auto_axes) > 1 for mesh in _meshes(tree))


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


def device_batches(arrays: Sequence[Any], max_size: float = math.inf) -> list[list[int]]:
    """The indices of arrays, in batches that one compiled call can take.

    Compiling a call for each shape is slow, and so is one call for thousands of arrays. A batch
    has at most `max_size` entries, unless it is one array. An array on the host is alone.
    """
    batches: dict[Any, list[list[int]]] = collections.defaultdict(lambda: [[]])
    for index in sorted(range(len(arrays)), key=lambda index: np.shape(arrays[index])):
        sharding = sharding_of(arrays[index])
        own = batches[index if on_host(arrays[index]) else getattr(sharding, "mesh", sharding)]
        size = sum(np.size(arrays[each]) for each in [*own[-1], index])
        if own[-1] and (len(own[-1]) == _BATCH or size > max_size):
            own.append([])
        own[-1].append(index)
    return [batch for own in batches.values() for batch in own]


def fitting_spec(sharding: NamedSharding, shape: tuple[int, ...]) -> PartitionSpec:
    """The spec of `sharding`, less the axes along which `shape` does not split evenly."""

    def fits(names: Any, size: int) -> bool:
        return size % _devices(sharding.mesh, names if isinstance(names, tuple) else (names,)) == 0

    pairs = zip(sharding.spec, shape, strict=False)
    return PartitionSpec(*(names if names and fits(names, size) else None for names, size in pairs))


def with_shape(leaf: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    """The type of a leaf, but for its shape."""
    aval = jax.typeof(leaf)
    sharding = _fitted(aval.sharding, shape) if aval.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def place_like(array: Any, like: Any) -> Any:
    """Gives `array` the sharding of `like`, or leaves it be if `like` is no JAX array.

    Under jit each axis of `array` has the size of that of `like`, or 1. Outside, `array` is split
    along the axes that divide it.
    """
    if not isinstance(like, jax.Array):
        return array
    if not is_traced((array, like)):
        sharding = sharding_of(like)
        if sharding is None and isinstance(array, jax.Array):
            return array
        if np.shape(array) != like.shape:
            sharding = _fitted(sharding, np.shape(array))
        elif not like.is_fully_addressable and getattr(array, "is_fully_addressable", False):
            array = np.asarray(array)  # Each process then takes its own part from the host.
        return jax.device_put(array, sharding)
    if np.ndim(array) == like.ndim and array.shape != like.shape:
        # Only the sharding of this sum is used, never its value.
        like = like.sum([axis for axis, size in enumerate(array.shape) if size == 1], keepdims=True)
    sharding = jax.typeof(like).sharding
    if sharding.mesh.explicit_axes and jax.typeof(array).sharding != sharding:
        array = jax.sharding.reshard(array, sharding)
    return _tie(array, like) if on_mesh(like) else array


def copy_like(array: Any, like: Any) -> jax.Array:
    """`place_like` for a state: a copy that is safe to donate."""
    placed = jnp.array(place_like(array, like))
    # Shardings given as `jit(in_shardings=...)` leave no trace, so tie the two in any case.
    return _tie(placed, like) if is_traced(like) else placed


def where_like(mask: jax.Array, kept: jax.Array, pruned: Any = 0) -> jax.Array:
    """`jnp.where` in the dtype and sharding of `kept`, which may have more leading axes."""
    mask, pruned = (
        place_like(jnp.broadcast_to(array, kept.shape), kept)
        for array in (mask, jnp.asarray(pruned, kept.dtype))
    )
    return jax.lax.select(mask, kept, pruned)


def varying_like(tree: Any, like: Any) -> Any:
    """Inside `shard_map`, makes arrays vary over the mesh axes that `like` does."""

    def axes(tree: Any) -> set[str]:
        types = map(jax.typeof, jax.tree.leaves(tree))
        return {axis for each in types for axis in each.manual_axis_type.varying}

    wanted = axes(like)
    if not wanted:
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(wanted - axes(x)), to="varying"), tree)


def replicated(array: jax.Array, beside: jax.Array | None = None) -> jax.Array:
    """A small array, whole on every device of the mesh of `beside`, or else of its own."""
    mesh = jax.typeof(array if beside is None else beside).sharding.mesh
    mesh = jax.typeof(array).sharding.mesh if mesh.empty else mesh
    whole = NamedSharding(mesh, PartitionSpec())
    if mesh.explicit_axes:
        array = jax.sharding.reshard(array, whole)
    return jax.lax.with_sharding_constraint(array, whole) if mesh.auto_axes else array


def freely_sharded(fn: Callable[..., Any], *args: Any, like: Any = None) -> Any:
    """`fn(*args)` under jit, with the compiler choosing the shardings inside it.

    Explicit axes refuse many reshapes and mixed shardings, so they are made Auto for the call.
    With `like`, the result is an array of the same rank, and is split as `like` is along each axis
    that divides evenly. Without, it is any tree, and is replicated over Explicit axes.
    """
    mesh = next((mesh for mesh in _meshes((args, like)) if mesh.explicit_axes), None)
    if mesh is None:
        result = fn(*args)
    else:
        with jax.sharding.use_abstract_mesh(mesh):

            def call(spec: PartitionSpec) -> Any:
                out = NamedSharding(mesh, spec)
                return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=out)(*args)

            spec = PartitionSpec()
            if like is not None:
                shape = jax.eval_shape(lambda: call(PartitionSpec())).shape
                spec = fitting_spec(jax.typeof(like).sharding, shape)
            result = call(spec)
    return place_like(result, like) if like is not None and result.shape == like.shape else result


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


def _tie(array: jax.Array, like: jax.Array) -> jax.Array:
    """Auto shardings spread along elementwise operations; the compiler then drops this one."""
    return jnp.where(like != like, array, array)


def _fitted(sharding: Any, shape: tuple[int, ...]) -> Any:
    named = isinstance(sharding, NamedSharding)
    return sharding.update(spec=fitting_spec(sharding, shape)) if named else sharding


def _meshes(tree: Any) -> list[Any]:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return [
        *(jax.typeof(array).sharding.mesh for array in arrays),
        jax.sharding.get_abstract_mesh(),
    ]


def _devices(mesh: Any, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
