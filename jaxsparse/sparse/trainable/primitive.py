"""The sparse matmul as a JAX primitive, which can be differentiated, transposed and mapped.

y = x W is linear in x and in the values of W, and each transpose is one of two more matmuls: the
transposed one gives x from the values and y, and the sampled one the values from x and y. So one
primitive computes any of the three from the other two, and is its own derivative of every order.
"""

import functools
from typing import Any, Literal

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsparse.core.sharding import varying_like
from jaxsparse.sparse.cpu import library
from jaxsparse.sparse.trainable import xla
from jaxsparse.training.sparse_form.csr import CSRPattern
from jaxsparse.training.sparse_form.weights import Grid

Role = Literal["x", "values", "y"]
_ROLES: tuple[Role, ...] = ("x", "values", "y")

_matmul = Primitive("trainable_sparse_matmul")


def matmul(
    x: jax.Array, values: jax.Array, pattern: CSRPattern, grid: Grid, native: bool
) -> jax.Array:
    """Multiplies x (..., inputs) by one layer. With `native`, a CPU runs the kernels."""
    operands = x, values, *pattern
    operands = varying_like(operands, operands)
    return _matmul.bind(*operands, result="y", dtype=x.dtype, grid=grid, native=native)


def _operand_roles(result: Role) -> list[Role]:
    return [role for role in _ROLES if role != result]


@_matmul.def_abstract_eval
def _result_type(
    first: Any, second: Any, indices: Any, *_: Any, result: Role, dtype: Any, grid: Grid, **__: Any
) -> Any:
    shape: tuple[int, ...]
    if result == "values":
        shape = (indices.shape[0] * grid.area,)
    elif result == "x":
        shape = (*second.shape[:-1], grid.inputs)
    else:
        shape = (*first.shape[:-1], grid.outputs)
    sharding = first.sharding.update(spec=jax.P())
    return first.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


@_matmul.def_impl
def _run(*operands: Any, **params: Any) -> jax.Array:
    return _compiled(**params)(*operands)


@functools.cache
def _compiled(**params: Any) -> Any:
    def run(*operands: jax.Array) -> jax.Array:
        with jax.disable_jit(False):
            return _matmul.bind(*operands, **params)

    return jax.disable_jit(False)(jax.jit(run))


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    first, second, *pattern = primals
    first_dot, second_dot, *_ = tangents
    terms = []
    if not isinstance(first_dot, ad.Zero):
        terms.append(_matmul.bind(first_dot, second, *pattern, **params))
    if not isinstance(second_dot, ad.Zero):
        terms.append(_matmul.bind(first, second_dot, *pattern, **params))
    return _matmul.bind(*primals, **params), functools.reduce(jax.lax.add, terms)


def _transpose(cotangent: Any, first: Any, second: Any, *pattern: Any, **params: Any) -> list[Any]:
    linear = 0 if ad.is_undefined_primal(first) else 1
    cotangents: list[Any] = [None] * (2 + len(pattern))
    if isinstance(cotangent, ad.Zero):
        return cotangents
    roles = _operand_roles(params["result"])
    known = dict(zip(roles, (first, second), strict=True))
    known[params["result"]] = cotangent
    wanted = known.pop(roles[linear])
    operands = [known[role] for role in _operand_roles(roles[linear])]
    changes = {"result": roles[linear], "dtype": wanted.aval.dtype}
    cotangents[linear] = _matmul.bind(*operands, *pattern, **params | changes)
    return cotangents


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
    mapped = {}
    for position, (operand, axis) in enumerate(zip(operands, axes, strict=True)):
        if axis is not None:
            mapped[position] = jax.numpy.moveaxis(operand, axis, 0)

    def bind(some: dict[int, jax.Array]) -> jax.Array:
        chosen = [some.get(position, operand) for position, operand in enumerate(operands)]
        return _matmul.bind(*chosen, **params)

    activation = {"y": 0, "x": 1}.get(params["result"])
    if list(mapped) == [activation]:  # A batch of it alone is just more rows.
        return bind(mapped), 0
    return jax.lax.map(bind, mapped), 0


def _in_plain_jax(first: Any, second: Any, *pattern: Any, **params: Any) -> jax.Array:
    compute = {"x": xla.transposed, "values": xla.sampled, "y": xla.forward}[params["result"]]
    return compute(params["grid"], CSRPattern(*pattern), first, second).astype(params["dtype"])


def _on_cpu(first: Any, second: Any, *pattern: Any, **params: Any) -> jax.Array:
    if not params["native"]:
        return _in_plain_jax(first, second, *pattern, **params)
    shape = _result_type(*map(jax.typeof, (first, second, *pattern)), **params).shape
    call = jax.ffi.ffi_call(library.TRAINING_TARGET, jax.ShapeDtypeStruct(shape, np.float32))
    block_inputs, block_outputs = params["grid"].block
    result = call(
        first.astype(np.float32),
        second.astype(np.float32),
        *pattern,
        result=params["result"],
        block_inputs=np.int64(block_inputs),
        block_outputs=np.int64(block_outputs),
    )
    return result.astype(params["dtype"])


ad.primitive_jvps[_matmul] = _jvp
ad.primitive_transposes[_matmul] = _transpose
batching.primitive_batchers[_matmul] = _batch
mlir.register_lowering(_matmul, mlir.lower_fun(_in_plain_jax, multiple_results=False))
mlir.register_lowering(_matmul, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
