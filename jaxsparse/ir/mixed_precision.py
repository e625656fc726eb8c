"""Running a program's matmuls on rounded operands, forwards and backwards.

`jax.default_matmul_precision("BF16_BF16_F32")` is no substitute. On a CPU, XLA compiles it to the
float32 matmul again; and it rounds the operands of integer matmuls too.
"""

import dataclasses
import string
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse.ir.primitives import matrix_axes
from jaxsparse.ir.program import Call, Op, Program, Value

_Pair = tuple[jax.Array, jax.Array]


def round_products(program: Program, dtype: Any) -> Program:
    """The program with float32 matmuls that multiply in `dtype`, and sum in float32."""

    def rewritten(op: Op) -> Op:
        if isinstance(op, Call) and not op.has_custom_derivative:
            return op.edit(bodies=tuple(round_products(body, dtype) for body in op.bodies))
        values = (*op.inputs, *op.outputs)
        if op.name != "dot_general" or any(value.dtype != jnp.float32 for value in values):
            return op
        matmul = _rounded_matmul(op, dtype)
        return op.replaced(lambda lhs, rhs: [matmul(lhs, rhs)])

    return dataclasses.replace(program, ops=tuple(map(rewritten, program.ops)))


def _rounded_matmul(op: Op, dtype: Any) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Left to autodiff, the cotangent would stay float32, and so would two matmuls of three."""
    left, right, out = _subscripts(op)

    def forward(lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, _Pair]:
        lhs = jnp.asarray(lhs, dtype)
        rhs = jnp.asarray(rhs, dtype)
        return _einsum(f"{left},{right}->{out}", lhs, rhs, like=op.outputs[0]), (lhs, rhs)

    def backward(operands: _Pair, cotangent: jax.Array) -> _Pair:
        lhs, rhs = operands
        cotangent = cotangent.astype(dtype)
        lhs_grad = _einsum(f"{out},{right}->{left}", cotangent, rhs, like=op.inputs[0])
        rhs_grad = _einsum(f"{left},{out}->{right}", lhs, cotangent, like=op.inputs[1])
        # Where the weight was transposed, XLA would fold that into these matmuls, and on a CPU
        # JAX 0.10 has no bfloat16 kernel for the result.
        return jax.lax.optimization_barrier(lhs_grad), jax.lax.optimization_barrier(rhs_grad)

    matmul = jax.custom_vjp(lambda lhs, rhs: forward(lhs, rhs)[0])
    matmul.defvjp(forward, backward)
    return matmul


def _einsum(formula: str, lhs: jax.Array, rhs: jax.Array, *, like: Value) -> jax.Array:
    sharding = like.aval.sharding
    out_sharding = sharding if sharding.mesh.explicit_axes else None
    return jnp.einsum(
        formula, lhs, rhs, preferred_element_type=jnp.float32, out_sharding=out_sharding
    )


def _subscripts(op: Op) -> tuple[str, str, str]:
    """A `dot_general` as an einsum."""
    lhs = matrix_axes(op, 0)
    rhs = matrix_axes(op, 1)
    left = list(string.ascii_lowercase[: op.inputs[0].ndim])
    right = list(string.ascii_uppercase[: op.inputs[1].ndim])
    for left_axis, right_axis in zip(lhs.stack + lhs.inputs, rhs.stack + rhs.inputs, strict=True):
        right[right_axis] = left[left_axis]
    out = [left[axis] for axis in lhs.stack + lhs.outputs]
    out += [right[axis] for axis in rhs.outputs]
    return "".join(left), "".join(right), "".join(out)
