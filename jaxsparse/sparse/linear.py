"""A primitive for a function that is linear in x, but that JAX cannot see into or transpose."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Linear = Callable[..., list[jax.Array]]
"""`f(x, *operands)`, which is linear in x and gives a list of arrays."""

_primitive = core.Primitive("sparse_matmul")
_primitive.multiple_results = True


def linear_call(fast: Linear, plain: Linear, x: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    """Returns `fast(x, *operands)`, in a form that JAX can map, differentiate and transpose.

    Args:
        fast: What runs, for x and for its tangents. It only has to work under `vmap`.
        plain: The same function in ordinary JAX, for the transpose and the other derivatives.
        x: The argument that both are linear in.
        *operands: All the other arrays that they read.
    """
    return _primitive.bind(x, *operands, fast=jax.make_jaxpr(fast)(x, *operands), plain=plain)


def _run(*args: jax.Array, fast: Any, plain: Linear) -> list[jax.Array]:
    return core.jaxpr_as_fun(fast)(*args)


def _result_types(*_: Any, fast: Any, plain: Linear) -> list[Any]:
    return list(fast.out_avals)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, fast: Any, plain: Linear
) -> tuple[list[jax.Array], list[jax.Array]]:
    results = _primitive.bind(*primals, fast=fast, plain=plain)
    varied = [number for number, dot in enumerate(tangents) if not isinstance(dot, ad.Zero)]
    terms = []
    if 0 in varied:
        varied.remove(0)
        terms.append(_primitive.bind(tangents[0], *primals[1:], fast=fast, plain=plain))

    def of_varied(*arrays: jax.Array) -> list[jax.Array]:
        new = dict(zip(varied, arrays, strict=True))
        return plain(*(new.get(number, primal) for number, primal in enumerate(primals)))

    if varied:
        points = [primals[number] for number in varied]
        directions = [tangents[number] for number in varied]
        terms.append(jax.jvp(of_varied, points, directions)[1])
    return results, [functools.reduce(jnp.add, each) for each in zip(*terms, strict=True)]


def _transpose(
    cotangents: Sequence[Any], x: Any, *operands: Any, fast: Any, plain: Linear
) -> list[Any]:
    if any(map(ad.is_undefined_primal, operands)):
        raise NotImplementedError(
            "A sparse matmul can be transposed with respect to x, but not its weight. "
            "For the gradient of the weight's values, use jax.vjp or jax.grad."
        )
    _, pull_back = jax.vjp(lambda x: plain(x, *operands), ad.zeros_like_aval(x.aval))
    (x_cotangent,) = pull_back([ad.instantiate_zeros(each) for each in cotangents])
    return [x_cotangent, *[None] * len(operands)]


def _batch(
    args: Sequence[Any], axes: Sequence[int | None], *, fast: Any, plain: Linear
) -> tuple[list[jax.Array], list[int]]:
    mapped_fast = jax.vmap(core.jaxpr_as_fun(fast), tuple(axes))
    results = linear_call(mapped_fast, jax.vmap(plain, tuple(axes)), *args)
    return results, [0] * len(results)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(_result_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
