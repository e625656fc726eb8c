"""Keeping results on the devices of the weight that they belong to."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec


def is_traced(tree: Any) -> bool:
    """Whether any leaf is being traced, and so has no value yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_mesh(tree: Any) -> bool:
    """Whether any leaf may be spread over several devices."""
    return any(_devices(mesh, mesh.auto_axes + mesh.explicit_axes) > 1 for mesh in _meshes(tree))


def sharding_is_hidden(tree: Any) -> bool:
    """Whether the compiler decides how some leaf is split (Auto axes), so that we cannot see it."""
    return any(_devices(mesh, mesh.auto_axes) > 1 for mesh in _meshes(tree))


def place_like(array: Any, like: Any) -> Any:
    """Gives `array` the sharding of `like`, an array of the same shape, inside or outside jit."""
    if not isinstance(like, jax.Array):
        return array
    if not is_traced((array, like)):
        return jax.device_put(array, like.sharding) if like.committed else array
    sharding = jax.typeof(like).sharding
    if sharding.mesh.explicit_axes and jax.typeof(array).sharding != sharding:
        array = jax.sharding.reshard(array, sharding)
    if on_mesh(like):
        # Auto shardings spread along elementwise operations; the compiler then drops this one.
        return jnp.where(like != like, array, array)
    return array


def replicated(array: jax.Array) -> jax.Array:
    """A small traced array, whole on every device of its Auto mesh, so any process can read it."""
    if not sharding_is_hidden(array):
        return array
    whole = NamedSharding(jax.typeof(array).sharding.mesh, PartitionSpec())
    return jax.lax.with_sharding_constraint(array, whole)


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


def fitting_spec(sharding: NamedSharding, shape: tuple[int, ...]) -> PartitionSpec:
    """The spec of `sharding`, less the axes along which `shape` does not split evenly."""

    def fits(names: Any, size: int) -> bool:
        return size % _devices(sharding.mesh, names if isinstance(names, tuple) else (names,)) == 0

    pairs = zip(sharding.spec, shape, strict=False)
    return PartitionSpec(*(names if names and fits(names, size) else None for names, size in pairs))


def _meshes(tree: Any) -> list[Any]:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return [
        *(jax.typeof(array).sharding.mesh for array in arrays),
        jax.sharding.get_abstract_mesh(),
    ]


def _devices(mesh: Any, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
