"""Matmuls and lookups of a `TrainableWeight`: its stack, its implementation and its mesh."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxsparse.sparse.implementation import Implementation
from jaxsparse.sparse.trainable import primitive
from jaxsparse.training.sparse_form.weights import TrainableWeight, nan_unless, over_stack

_LARGE_BLOCK = 128  # From here on, XLA's batched matmul beats the kernels on a CPU.


@functools.partial(jax.jit, static_argnums=3)
def trainable_matmul(
    x: jax.Array, weight: TrainableWeight, layer: Any, implementation: Implementation
) -> jax.Array:
    """`sparse_matmul`. With `layer`, a row-major index into the stack, x meets that layer alone."""
    if layer is not None and weight.stack:
        weight = take_layers(weight, jnp.clip(layer, 0, math.prod(weight.stack) - 1))
    native = implementation == "native"
    if implementation is None:
        native = min(weight.grid.block) < _LARGE_BLOCK

    def one_layer(x: jax.Array, weight: TrainableWeight) -> jax.Array:
        y = primitive.matmul(x, weight.values, weight.pattern, weight.grid, native)
        return nan_unless(weight.header_fits(), y)

    multiply = over_stack(one_layer, weight.stack)
    meshes = [jax.typeof(array).sharding.mesh for array in (x, weight.values)]
    mesh = next((mesh for mesh in meshes if mesh.auto_axes or mesh.explicit_axes), None)
    if mesh is None:
        return multiply(x, weight)
    with jax.sharding.use_abstract_mesh(mesh):
        if native and jax.default_backend() == "cpu":
            return _by_rows(multiply, mesh, x, weight)
        if not mesh.explicit_axes:
            return multiply(x, weight)
        result = NamedSharding(mesh, _result_spec(x, weight))
        return jax.sharding.auto_axes(multiply, axes=mesh.explicit_axes, out_sharding=result)(
            x, weight
        )


def take_layers(weight: TrainableWeight, layers: Any) -> TrainableWeight:
    """The layers at some row-major indices into the stack, as a stack of the indices' shape."""
    rank = len(weight.stack)
    in_order = isinstance(layers, np.ndarray) and np.array_equal(
        layers.ravel(), range(math.prod(weight.stack))
    )

    def take(array: jax.Array) -> jax.Array:
        if in_order:
            return array.reshape(*layers.shape, array.shape[rank])
        return array.reshape(-1, array.shape[rank])[layers]

    return jax.tree.map(take, weight)


def take_trainable_outputs(
    weight: TrainableWeight, indices: jax.Array, implementation: Implementation
) -> jax.Array:
    """The weights of some outputs, as the transposed matmul of one-hot rows.

    That costs as much again as the output layer that shares the table.
    """
    one_hot = jax.nn.one_hot(indices.clip(0, weight.outputs - 1), weight.outputs, dtype=np.float32)
    like = jnp.zeros_like(one_hot, shape=(*indices.shape, weight.inputs))
    matmul = functools.partial(
        trainable_matmul, weight=weight, layer=None, implementation=implementation
    )
    return jax.linear_transpose(matmul, like)(one_hot)[0]


def _by_rows(multiply: Any, mesh: Any, x: jax.Array, weight: TrainableWeight) -> jax.Array:
    """Each device runs the kernels on its own rows. Transposing this sums the values' gradient."""
    rows = list(jax.typeof(x).sharding.spec)[:-1]
    # No type says how x is split over Auto axes, so each takes the first axis that it divides.
    for name in mesh.auto_axes:
        for axis, size in enumerate(x.shape[:-1]):
            names = (*jax.tree.leaves(rows[axis]), name)
            if size % math.prod(mesh.shape[each] for each in names) == 0:
                rows[axis] = names
                break
    of_rows = PartitionSpec(*rows)
    of_stack = PartitionSpec(*rows[: len(weight.stack)])
    if mesh.explicit_axes:
        explicit = list(jax.typeof(x).sharding.spec)[:-1]
        x = jax.sharding.reshard(x, PartitionSpec(*explicit))
        weight = jax.sharding.reshard(weight, PartitionSpec(*explicit[: len(weight.stack)]))
    axes = {*mesh.auto_axes, *mesh.explicit_axes}
    mapped = jax.shard_map(
        multiply, in_specs=(of_rows, of_stack), out_specs=of_rows, axis_names=axes
    )
    return mapped(x, weight)


def _result_spec(x: jax.Array, weight: TrainableWeight) -> PartitionSpec:
    """On Explicit axes, the rows stay split as they are, and the outputs as the values are."""
    rows = tuple(jax.typeof(x).sharding.spec)[:-1]
    outputs = tuple(jax.typeof(weight.values).sharding.spec)[-1]
    taken = set(jax.tree.leaves(rows)) & set(jax.tree.leaves(outputs))
    return PartitionSpec(*rows, None if taken else outputs)
