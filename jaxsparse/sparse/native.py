"""The call of the CPU kernels, with its rules for `vmap` and for sharding."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jaxsparse.sparse.cpu import library
from jaxsparse.sparse.formats import Arrays

_OPERANDS = len(Arrays._fields)


def products(
    outputs: tuple[int, ...], x: jax.Array, layer: jax.Array, weights: Sequence[Arrays]
) -> list[jax.Array]:
    """Multiplies x (..., inputs) by one layer of each weight: (..., shards, outputs) in float32."""
    operands: list[jax.Array] = []
    for arrays in weights:
        operands += arrays._replace(scales=arrays.offsets) if arrays.scales is None else arrays
    results = _mappable(outputs)(x.astype(np.float32), layer, *operands)
    # Under shard_map, JAX takes the result of a foreign call to be the same on every device.
    return [
        jax.lax.pcast(y, tuple(_varying(x, layer, *arrays[:3]) - _varying(y)), to="varying")
        for y, arrays in zip(results, weights, strict=True)
    ]


def _varying(*arrays: jax.Array) -> set[str]:
    return {axis for array in arrays for axis in jax.typeof(array).manual_axis_type.varying}


@functools.cache
def _mappable(outputs: tuple[int, ...]) -> Any:
    call = jax.custom_batching.custom_vmap(functools.partial(_sharded_call, outputs))

    @call.def_vmap
    def _(size: int, mapped: list[bool], *args: jax.Array) -> tuple[Any, list[bool]]:
        def one(index: jax.Array) -> list[jax.Array]:
            return call(*(arg[index] if m else arg for arg, m in zip(args, mapped, strict=True)))

        # A batch of x alone is just more rows.
        results = jax.lax.map(one, np.arange(size)) if any(mapped[1:]) else call(*args)
        return results, [True] * len(outputs)

    return call


def _call(outputs: tuple[int, ...], x: jax.Array, layer: jax.Array, *operands: jax.Array) -> Any:
    shapes = [
        (*x.shape[:-1], values.shape[-2], size)
        for values, size in zip(operands[::_OPERANDS], outputs, strict=True)
    ]
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return list(jax.ffi.ffi_call(library.TARGET, types)(x, layer, *operands))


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
    left, right = [rows + unsplit(1), []], []
    weights = _by_weight(operands[2:])
    for number, (stack, group) in enumerate(weights):
        for operand in group:
            after = len(operand.shape) - stack - 1
            left.append([*unsplit(stack), f"shard{number}", *unsplit(after)])
    for number in range(len(weights)):
        right.append([*rows, f"shard{number}", *unsplit(1)])
    rule = " -> ".join(", ".join(map(" ".join, side)) for side in (left, right))
    return rule, {"need_replication_factors": tuple(whole)}


def _partition(outputs: tuple[int, ...], mesh: Any, operands: Any, results: Any) -> Any:
    """Each device multiplies its own rows by its own shards."""

    def spec(operand: Any) -> tuple[Any, ...]:
        return (*getattr(operand.sharding, "spec", ()), *[None] * operand.ndim)[: operand.ndim]

    def names(entries: Sequence[Any]) -> set[str]:
        return set(jax.tree.leaves(entries))

    def sharding(*entries: Any) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*entries))

    rows = spec(operands[0])[:-1]
    ins, outs = [sharding(*rows), sharding()], []
    for stack, group in _by_weight(operands[2:]):
        shards = spec(group[0])[stack]
        shards = None if names([shards]) & names(rows) else shards
        ins += [sharding(*[None] * stack, shards)] * _OPERANDS
        outs.append(sharding(*rows, shards))
    return mesh, functools.partial(_call, outputs), outs, tuple(ins)


_sharded_call = custom_partitioning(_call, static_argnums=(0,))
_sharded_call.def_partition(_partition, sharding_rule=_sharding_rule)
