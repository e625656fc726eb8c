"""`sparse_matmul`: its checks, its choice of implementation, and its derivative."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxsparse.core.sharding import freely_sharded
from jaxsparse.sparse import native, xla
from jaxsparse.sparse.cpu import library
from jaxsparse.sparse.formats import Arrays, Format
from jaxsparse.sparse.weight import DTYPES, SparseWeight, checked_arrays

Implementation = Literal["native", "xla"] | None


def sparse_matmul(
    x: ArrayLike, weight: SparseWeight, *, implementation: Implementation = None
) -> jax.Array:
    """Multiplies x by a sparse weight: `(..., inputs)` gives `(..., outputs)`, in the dtype of x.

    Sums run in float32. Several input or output axes of the weight count as one, in the order of
    its layout. A NaN or an infinity in x reaches the outputs that keep a weight for that input,
    and never another row. With "xla" and more than four rows, it reaches all of its own row.

    Args:
        x: Float32, bfloat16 or float16. For a stacked weight it starts with the stack's axes, and
            each layer multiplies its own rows.
        weight: From `js.to_sparse`.
        implementation: "native" for the CPU kernels, "xla" for plain JAX on any device, or None
            for the best there is.

    >>> weight = js.to_sparse(jnp.array([[1.0, 0.0], [0.0, 0.0], [2.0, 3.0]]))
    >>> js.sparse_matmul(jnp.ones(3), weight)
    Array([3., 3.], dtype=float32)
    """
    return sparse_matmuls(x, [weight], implementation=implementation)[0]


def sparse_matmuls(
    x: ArrayLike,
    weights: Sequence[SparseWeight],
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
    if len(stacks := {weight.stack for weight in weights}) != 1:
        raise ValueError(f"The weights' stacks are {sorted(stacks)}, but they must be one shape.")
    stack = weights[0].stack if layer is None else ()
    if x.shape[:-1][: len(stack)] != stack:
        raise ValueError(
            f"The weight is a stack of {stack} layers, so x must start with those axes, but its "
            f"shape is {x.shape}. To take the layers in turn, scan over the weight."
        )
    return _products(x, list(weights), layer, _choose(implementation))


def take_outputs(weight: SparseWeight, indices: ArrayLike) -> jax.Array:
    """The weights of some outputs as `(*indices.shape, inputs)` in float32, as a tied table needs.

    Only those outputs are unpacked. Indices are clipped to the outputs.
    """
    checked_arrays(weight)
    if weight.stack:
        raise ValueError(f"The weight is a stack of {weight.stack} layers. Take one of them first.")
    return _take_outputs(weight, jnp.asarray(indices))


def _check_operands(x: jax.Array, weight: SparseWeight) -> None:
    checked_arrays(weight)
    if x.dtype not in DTYPES[:3]:
        raise TypeError(
            f"x is {x.dtype}, but sparse products take float32, bfloat16 or float16, and sum in "
            "float32. Cast it with .astype."
        )
    if x.shape[-1:] != (weight.inputs,):
        raise ValueError(
            f"x has shape {x.shape}, but its last axis must be the {weight.inputs} inputs of the "
            f"weight of shape {weight.shape}. Reshape x, or give js.to_sparse another layout."
        )


def check_implementation(implementation: Implementation) -> None:
    """Refuses one that does not exist, or is missing here."""
    if implementation not in (None, "native", "xla"):
        raise ValueError(
            f"implementation is {implementation!r}, but it must be 'native', 'xla' or None."
        )
    if implementation == "native":
        library.require()


def _choose(implementation: Implementation) -> Implementation:
    """The implementation to use, or None if that depends on the platform that is compiled for."""
    check_implementation(implementation)
    if implementation is None and library.problem():
        if jax.default_backend() == "cpu":
            _warn_of_fallback()
        return "xla"
    return implementation


@functools.cache
def _warn_of_fallback() -> None:
    warnings.warn(
        f"jaxsparse's CPU kernels {library.problem()}, so sparse products run in plain JAX, which "
        f"is slower than dense on a CPU. {library.REMEDY}",
        RuntimeWarning,
        stacklevel=5,
    )


@functools.partial(jax.jit, static_argnums=3)
def _products(
    x: jax.Array, weights: list[SparseWeight], layer: Any, implementation: Implementation
) -> list[jax.Array]:
    formats = tuple(weight.packing.format for weight in weights)
    stack = weights[0].stack if layer is None else ()

    def one_layer(x: jax.Array, arrays: list[Arrays], layer: jax.Array) -> list[jax.Array]:
        results = _differentiable(formats, implementation, x, arrays, layer)
        shapes = [(*x.shape[:-1], weight.outputs) for weight in weights]
        return [y.reshape(shape).astype(x.dtype) for y, shape in zip(results, shapes, strict=True)]

    multiply = one_layer
    for _ in stack:
        multiply = jax.vmap(multiply, (0, 0, None))
    args = (
        x,
        list(map(checked_arrays, weights)),
        jnp.asarray(0 if layer is None else layer, "int32"),
    )
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(args)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return multiply(*args)
    shardings = [NamedSharding(mesh, _result_spec(x, weight)) for weight in weights]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(multiply, axes=mesh.explicit_axes, out_sharding=shardings)(
            *args
        )


def _result_spec(x: jax.Array, weight: SparseWeight) -> PartitionSpec:
    """On Explicit axes, the rows stay split as they are, and the outputs as the weight's are."""
    rows = tuple(jax.typeof(x).sharding.spec)[:-1]
    shards = tuple(jax.typeof(weight.values).sharding.spec)[-2]
    taken = set(jax.tree.leaves(rows)) & set(jax.tree.leaves(shards))
    return PartitionSpec(*rows, None if taken else shards)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(
    formats: tuple[Format, ...],
    implementation: Implementation,
    x: jax.Array,
    weights: list[Arrays],
    layer: jax.Array,
) -> list[jax.Array]:
    def with_xla() -> list[jax.Array]:
        pairs = zip(formats, weights, strict=True)
        return [xla.product(format, x, _one_layer(arrays, layer)) for format, arrays in pairs]

    def with_kernels() -> list[jax.Array]:
        return native.products(tuple(format.outputs for format in formats), x, layer, weights)

    if implementation is None:
        return jax.lax.platform_dependent(cpu=with_kernels, default=with_xla)
    return with_kernels() if implementation == "native" else with_xla()


def _tangents(
    formats: tuple[Format, ...], implementation: Implementation, primals: Any, tangents: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The product is linear in each of x, the values and the scales."""
    (x, weights, layer), (x_dot, weights_dot, _) = primals, tangents
    results = _differentiable(formats, implementation, *primals)
    results_dot = []
    for format, arrays, dot, y in zip(formats, weights, weights_dot, results, strict=True):
        changes = [(x_dot, arrays)] if _varies(x_dot) else []
        for name in ("values", "scales"):
            if _varies(getattr(dot, name)):
                changes.append((x, arrays._replace(**{name: getattr(dot, name)})))
        terms = [
            xla.dense_product(format, left, _one_layer(right, layer)) for left, right in changes
        ]
        results_dot.append(sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y))
    return results, results_dot


_differentiable.defjvp(_tangents, symbolic_zeros=True)


def _varies(tangent: Any) -> bool:
    return not (tangent is None or isinstance(tangent, SymbolicZero) or tangent.dtype == jax.float0)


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
        shard, output = jnp.divmod(
            indices.astype(np.int32).clip(0, weight.outputs - 1), format.outputs
        )
        # Every shard looks up every index, so that a sharded weight stays where it is.
        each = jax.vmap(jax.vmap(format.take, (None, 0)), (0, None))(arrays, output.ravel())
        own = shard.reshape(1, -1, 1) == np.arange(len(each)).reshape(-1, 1, 1)
        return jnp.where(own, each, 0).sum(0).reshape(*indices.shape, format.inputs)

    like = jnp.broadcast_to(indices[..., None], (*indices.shape, format.inputs))
    return freely_sharded(take, checked_arrays(weight), indices, like=like)
