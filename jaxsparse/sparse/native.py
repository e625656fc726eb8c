"""The call of the CPU kernels, with its rules for `vmap` and for sharding."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxsparse.core.sharding import varying_like
from jaxsparse.sparse.cpu import library
from jaxsparse.sparse.formats import Arrays

_OPERANDS = len(Arrays._fields)


def matmuls(
    outputs: tuple[int, ...], x: jax.Array, layer: jax.Array, weights: Sequence[Arrays]
) -> list[jax.Array]:
    """Multiplies x (..., inputs) by one layer of each weight: (..., shards, outputs) in float32."""
    operands: list[jax.Array] = []
    for arrays in weights:
        if arrays.scales is None:
            arrays = arrays._replace(scales=arrays.offsets)  # The kernels take four arrays.
        operands += arrays
    results = _bind(outputs, x.astype(np.float32), layer, *operands)

    # Under shard_map, JAX takes the result of a foreign call to be the same on every device.
    pairs = zip(results, weights, strict=True)
    return [varying_like(y, (x, layer, arrays)) for y, arrays in pairs]


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh that some arrays are on. It is empty if they are on none."""
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(tree)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _bind(outputs: tuple[int, ...], *args: jax.Array) -> list[jax.Array]:
    # JAX gives `custom_partitioning` the devices only if it sees it before lowering.
    call = jax.make_jaxpr(functools.partial(_partitioned_call, outputs))(*args)
    return _primitive.bind(*args, outputs=outputs, call=call)


def _batch(
    args: Sequence[Any], axes: Sequence[int | None], *, outputs: tuple[int, ...], call: Any
) -> tuple[list[jax.Array], list[int]]:
    mapped = {}
    for number, axis in enumerate(axes):
        if axis is not None:
            mapped[number] = jnp.moveaxis(args[number], axis, 0)

    def with_these(new: dict[int, jax.Array]) -> list[jax.Array]:
        return _bind(outputs, *(new.get(number, arg) for number, arg in enumerate(args)))

    # A batch of x alone is just more rows.
    results = with_these(mapped) if mapped.keys() == {0} else jax.lax.map(with_these, mapped)
    return results, [0] * len(outputs)


def _call(outputs: tuple[int, ...], x: jax.Array, layer: jax.Array, *operands: jax.Array) -> Any:
    types = []
    for values, size in zip(operands[::_OPERANDS], outputs, strict=True):
        shards = values.shape[-2]
        types.append(jax.ShapeDtypeStruct((*x.shape[:-1], shards, size), np.float32))
    return list(jax.ffi.ffi_call(library.TARGET, types)(x, layer, *operands))


def _sharded_call(
    x: jax.Array, layer: jax.Array, *operands: jax.Array, outputs: tuple[int, ...], call: Any
) -> list[jax.Array]:
    """The call on Auto axes, where no type says how the operands are split.

    With one such axis there is only one good way. Otherwise the compiler has to say, through
    `custom_partitioning`, whose programs JAX's persistent cache never finds again.
    """
    mesh = mesh_of((x, operands))
    axes = [axis for axis in mesh.auto_axes if mesh.shape[axis] > 1]
    if len(axes) != 1:
        return core.jaxpr_as_fun(call)(x, layer, *operands)
    (axis,) = axes
    weights = _by_weight(operands)
    is_split = [group[0].shape[stack] % mesh.shape[axis] == 0 for stack, group in weights]
    rows: list[str | None] = [None] * (x.ndim - 1)
    even = [number for number, size in enumerate(x.shape[:-1]) if size % mesh.shape[axis] == 0]
    if even and not any(is_split):
        rows[even[0]] = axis
    in_specs = [PartitionSpec(*rows), PartitionSpec()]
    out_specs = []
    for (stack, _), split in zip(weights, is_split, strict=True):
        shards = axis if split else None
        in_specs += [PartitionSpec(*[None] * stack, shards)] * _OPERANDS
        out_specs.append(PartitionSpec(*rows, shards))
    with jax.sharding.use_abstract_mesh(mesh):
        on_each = jax.shard_map(
            functools.partial(_call, outputs),
            in_specs=tuple(in_specs),
            out_specs=out_specs,
            axis_names=set(mesh.auto_axes),
            check_vma=False,
        )
        return on_each(x, layer, *operands)


def _by_weight(operands: Sequence[Any]) -> list[tuple[int, Sequence[Any]]]:
    """The number of stack axes of each weight, and its operands."""
    groups = [operands[i : i + _OPERANDS] for i in range(0, len(operands), _OPERANDS)]
    return [(len(group[0].shape) - 2, group) for group in groups]


def _sharding_rule(outputs: Any, mesh: Any, operands: Any, results: Any) -> tuple[str, Any]:
    """Tells the compiler that the rows and the shards may be split, and nothing else."""
    whole: list[str] = []

    def unsplit(count: int) -> list[str]:
        names = [f"whole{len(whole) + i}" for i in range(count)]
        whole.extend(names)
        return names

    rows = [f"row{i}" for i in range(len(operands[0].shape) - 1)]
    of_operands = [rows + unsplit(1), []]
    of_results = []
    for number, (stack, group) in enumerate(_by_weight(operands[2:])):
        for operand in group:
            after = len(operand.shape) - stack - 1
            of_operands.append([*unsplit(stack), f"shard{number}", *unsplit(after)])
    for number in range(len(outputs)):
        of_results.append([*rows, f"shard{number}", *unsplit(1)])
    left = ", ".join(" ".join(factors) for factors in of_operands)
    right = ", ".join(" ".join(factors) for factors in of_results)
    rule = f"{left} -> {right}"
    return rule, {"need_replication_factors": tuple(whole)}


def _partition(outputs: tuple[int, ...], mesh: Any, operands: Any, results: Any) -> Any:
    """Each device multiplies its own rows by its own shards."""

    def spec(operand: Any) -> tuple[Any, ...]:
        given = tuple(getattr(operand.sharding, "spec", ()))
        return given + (None,) * (operand.ndim - len(given))

    def names(entries: Sequence[Any]) -> set[str]:
        return set(jax.tree.leaves(entries))

    def sharding(*entries: Any) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*entries))

    rows = spec(operands[0])[:-1]
    ins = [sharding(*rows), sharding()]
    outs = []
    for stack, group in _by_weight(operands[2:]):
        shards = spec(group[0])[stack]
        if names([shards]) & names(rows):
            shards = None
        ins += [sharding(*[None] * stack, shards)] * _OPERANDS
        outs.append(sharding(*rows, shards))
    return mesh, functools.partial(_call, outputs), outs, tuple(ins)


_partitioned_call = custom_partitioning(_call, static_argnums=(0,))
_partitioned_call.def_partition(_partition, sharding_rule=_sharding_rule)

# As a primitive, the call is split over devices only after `vmap` has added all its rows.
_primitive = core.Primitive("sparse_kernels")
_primitive.multiple_results = True
_primitive.def_impl(_sharded_call)
_primitive.def_abstract_eval(lambda *_, outputs, call: list(call.out_avals))
mlir.register_lowering(_primitive, mlir.lower_fun(_sharded_call, multiple_results=True))
batching.primitive_batchers[_primitive] = _batch
