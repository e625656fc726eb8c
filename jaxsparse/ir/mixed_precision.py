"""Running a program's matrix products on rounded operands, forwards and backwards."""

import dataclasses
import string
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse.ir.program import Call, Op, Program


def round_products(program: Program, dtype: Any) -> Program:
    """The program with float32 products that multiply in `dtype`, and sum in float32."""

    def rewritten(op: Op) -> Op:
        if isinstance(op, Call) and not op.has_custom_derivative:
            return op.edit(bodies=tuple(round_products(body, dtype) for body in op.bodies))
        values = (*op.inputs, *op.outputs)
        if op.name != "dot_general" or any(value.dtype != jnp.float32 for value in values):
            return op
        product = _product(op, dtype)
        return op.replaced(lambda a, b: [product(a, b)])

    return dataclasses.replace(program, ops=tuple(map(rewritten, program.ops)))


def _product(op: Op, dtype: Any) -> Any:
    """Left to autodiff, the cotangent would stay float32, and so would two products of three."""
    left, right, out = _subscripts(op)

    def einsum(formula: str, like: int, *operands: jax.Array) -> jax.Array:
        sharding = (*op.inputs, *op.outputs)[like].aval.sharding
        return jnp.einsum(
            formula,
            *operands,
            preferred_element_type=jnp.float32,
            out_sharding=sharding if sharding.mesh.explicit_axes else None,
        )

    def forward(a: jax.Array, b: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        a, b = jnp.asarray(a, dtype), jnp.asarray(b, dtype)
        return einsum(f"{left},{right}->{out}", 2, a, b), (a, b)

    def backward(operands: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[Any, Any]:
        (a, b), g = operands, cotangent.astype(dtype)
        return einsum(f"{out},{right}->{left}", 0, g, b), einsum(f"{left},{out}->{right}", 1, a, g)

    product = jax.custom_vjp(lambda a, b: forward(a, b)[0])
    product.defvjp(forward, backward)
    return product


def _subscripts(op: Op) -> tuple[str, str, str]:
    """A `dot_general` as an einsum."""
    contracted, batch = op.params["dimension_numbers"]
    letters = iter(string.ascii_letters)
    left, right = ([next(letters) for _ in value.shape] for value in op.inputs)
    for axes in (contracted, batch):
        for left_axis, right_axis in zip(*axes, strict=True):
            right[right_axis] = left[left_axis]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    return "".join(left), "".join(right), "".join([*(left[axis] for axis in batch[0]), *free])
