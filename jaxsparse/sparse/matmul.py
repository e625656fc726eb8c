"""`sparse_matmul`: its checks, and its choice of implementation."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxsparse.core.sharding import freely_sharded
from jaxsparse.sparse import native, xla
from jaxsparse.sparse.block_format import Blocks
from jaxsparse.sparse.cpu import library
from jaxsparse.sparse.format_choice import Format
from jaxsparse.sparse.formats import Arrays
from jaxsparse.sparse.implementation import Implementation, check_implementation
from jaxsparse.sparse.linear import Linear, linear_call
from jaxsparse.sparse.trainable.matmul import take_trainable_outputs, trainable_matmul
from jaxsparse.sparse.weight import FLOAT_DTYPES, SparseWeight, checked_arrays
from jaxsparse.training.sparse_form.weights import TrainableWeight


def sparse_matmul(
    x: ArrayLike, weight: SparseWeight | TrainableWeight, *, implementation: Implementation = None
) -> jax.Array:
    """Multiplies x by a sparse weight: `(..., inputs)` gives `(..., outputs)`, in the dtype of x.

    Sums run in float32. Several input or output axes of the weight count as one, in the order of
    its layout. A NaN or an infinity in x reaches the outputs that keep a weight for that input,
    and never another row. With "xla" and more than four rows or blocks, it may reach its whole row.
    JAX can transpose it with respect to x, so it can be the operator of `jax.scipy.sparse.linalg`.

    Args:
        x: Float32, bfloat16 or float16. For a stacked weight it starts with the stack's axes, and
            each layer multiplies its own rows.
        weight: From `js.to_sparse`, or a `TrainableWeight`.
        implementation: "native" for the CPU kernels, "xla" for plain JAX on any device, or None
            for the best there is.

    >>> weight = js.to_sparse(jnp.array([[1.0, 0.0], [0.0, 0.0], [2.0, 3.0]]))
    >>> js.sparse_matmul(jnp.ones(3), weight)
    Array([3., 3.], dtype=float32)
    """
    return sparse_matmuls(x, [weight], implementation=implementation)[0]


def sparse_matmuls(
    x: ArrayLike,
    weights: Sequence[Any],
    *,
    layer: ArrayLike | None = None,
    implementation: Implementation = None,
) -> list[jax.Array]:
    """`sparse_matmul` of one x with several weights, in one call of the kernels.

    With `layer`, a row-major index into the weights' stack that is clipped to it, x meets that
    layer alone. The kernels read it in place, where `scan` would copy its arrays.
    """
    x = jnp.asarray(x)
    for weight in weights:
        _check_operands(x, weight)
    stacks = {weight.stack for weight in weights}
    if len(stacks) != 1:
        raise ValueError(f"The weights' stacks are {sorted(stacks)}, but they must be one shape.")
    stack = weights[0].stack if layer is None else ()
    if x.shape[:-1][: len(stack)] != stack:
        raise ValueError(
            f"The weight is a stack of {stack} layers, so x must start with those axes, but its "
            f"shape is {x.shape}. To take the layers in turn, scan over the weight."
        )
    implementation = _choose(implementation, weights)
    if all(isinstance(weight, TrainableWeight) for weight in weights):
        return [trainable_matmul(x, weight, layer, implementation) for weight in weights]
    return _matmuls(x, list(weights), layer, implementation)


def take_outputs(
    weight: SparseWeight | TrainableWeight,
    indices: ArrayLike,
    implementation: Implementation = None,
) -> jax.Array:
    """The weights of some outputs as `(*indices.shape, inputs)` in float32, as a tied table needs.

    Only those outputs are unpacked. Indices are clipped to the outputs.
    """
    if isinstance(weight, TrainableWeight):
        implementation = _choose(implementation, [weight])
        return take_trainable_outputs(weight, jnp.asarray(indices), implementation)
    checked_arrays(weight)
    if weight.stack:
        raise ValueError(f"The weight is a stack of {weight.stack} layers. Take one of them first.")
    return _take_outputs(weight, jnp.asarray(indices))


def _check_operands(x: jax.Array, weight: SparseWeight | TrainableWeight) -> None:
    if not isinstance(weight, TrainableWeight):
        checked_arrays(weight)
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"x is {x.dtype}, but sparse matmuls take float32, bfloat16 or float16, and sum in "
            "float32. Cast it with .astype."
        )
    if x.shape[-1:] != (weight.inputs,):
        raise ValueError(
            f"x has shape {x.shape}, but its last axis must be the {weight.inputs} inputs of the "
            f"weight of shape {weight.shape}. Reshape x, or give js.to_sparse another layout."
        )


def _choose(implementation: Implementation, weights: Sequence[Any]) -> Implementation:
    """The implementation to use, or None if that depends on the platform that is compiled for."""
    check_implementation(implementation)
    formats = [weight.packing.format for weight in weights if isinstance(weight, SparseWeight)]
    if any(isinstance(format, Blocks) for format in formats):
        if implementation == "native":
            raise ValueError(
                "The weight was packed as blocks for plain JAX, which the CPU kernels cannot read. "
                "Give implementation='native' to js.to_sparse too."
            )
        return "xla"
    if implementation is None and library.problem():
        if jax.default_backend() == "cpu":
            _warn_of_fallback()
        return "xla"
    return implementation


@functools.cache
def _warn_of_fallback() -> None:
    warnings.warn(
        f"jaxsparse's CPU kernels {library.problem()}, so sparse matmuls run in plain JAX, which "
        f"is slower than dense on a CPU. {library.REMEDY}",
        RuntimeWarning,
        stacklevel=5,
    )


@functools.partial(jax.jit, static_argnums=3)
def _matmuls(
    x: jax.Array, weights: list[SparseWeight], layer: Any, implementation: Implementation
) -> list[jax.Array]:
    formats = tuple(weight.packing.format for weight in weights)
    stack = weights[0].stack if layer is None else ()

    multiply: Any = functools.partial(_layer_matmuls, formats, implementation)
    for _ in stack:
        multiply = jax.vmap(multiply, (0, 0, None))
    arrays = list(map(checked_arrays, weights))
    index = jnp.asarray(0 if layer is None else layer, np.int32)
    mesh = native.mesh_of((x, arrays))
    if not mesh.explicit_axes:
        return multiply(x, arrays, index)
    shardings = [NamedSharding(mesh, _result_spec(x, weight)) for weight in weights]
    with jax.sharding.use_abstract_mesh(mesh):
        on_auto = jax.sharding.auto_axes(multiply, axes=mesh.explicit_axes, out_sharding=shardings)
        return on_auto(x, arrays, index)


def _result_spec(x: jax.Array, weight: SparseWeight) -> PartitionSpec:
    """On Explicit axes, the rows stay split as they are, and the outputs as the weight's are."""
    rows = tuple(jax.typeof(x).sharding.spec)[:-1]
    shards = tuple(jax.typeof(weight.values).sharding.spec)[-2]
    taken = set(jax.tree.leaves(rows)) & set(jax.tree.leaves(shards))
    return PartitionSpec(*rows, None if taken else shards)


def _layer_matmuls(
    formats: tuple[Format, ...],
    implementation: Implementation,
    x: jax.Array,
    weights: list[Arrays],
    layer: jax.Array,
) -> list[jax.Array]:
    """Multiplies x by one layer of each weight."""
    leaves, structure = jax.tree.flatten(weights)

    def in_jax(matmul: Any, x: jax.Array, layer: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        pairs = zip(formats, jax.tree.unflatten(structure, leaves), strict=True)
        return [matmul(format, x, _one_layer(arrays, layer)) for format, arrays in pairs]

    def in_kernels(x: jax.Array, layer: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        outputs = tuple(format.outputs for format in formats)
        return native.matmuls(outputs, x, layer, jax.tree.unflatten(structure, leaves))

    in_xla = functools.partial(in_jax, xla.matmul)
    by_platform = functools.partial(jax.lax.platform_dependent, cpu=in_kernels, default=in_xla)
    choices: dict[Implementation, Linear] = {"native": in_kernels, "xla": in_xla, None: by_platform}
    plain = functools.partial(in_jax, xla.differentiable_matmul)
    results = linear_call(choices[implementation], plain, x, layer, *leaves)
    return [jax.lax.collapse(y, -2).astype(x.dtype) for y in results]


def _one_layer(arrays: Arrays, layer: jax.Array) -> Arrays:
    stack = arrays.values.shape[:-2]
    if not stack:
        return arrays
    index = jnp.clip(layer, 0, math.prod(stack) - 1)
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[len(stack) :])[index], arrays)


@jax.jit
def _take_outputs(weight: SparseWeight, indices: jax.Array) -> jax.Array:
    format = weight.packing.format

    def take(arrays: Arrays, indices: jax.Array) -> jax.Array:
        clipped = indices.astype(np.int32).clip(0, weight.outputs - 1)
        shard, output = jnp.divmod(clipped, format.outputs)
        # Every shard looks up every index, so that a sharded weight stays where it is.
        take_from_shard = jax.vmap(format.take, (None, 0))
        each = jax.vmap(take_from_shard, (0, None))(arrays, output.ravel())
        own = shard.reshape(1, -1, 1) == np.arange(len(each)).reshape(-1, 1, 1)
        return jnp.where(own, each, 0).sum(0).reshape(*indices.shape, format.inputs)

    like = jnp.broadcast_to(indices[..., None], (*indices.shape, format.inputs))
    return freely_sharded(take, checked_arrays(weight), indices, like=like)
