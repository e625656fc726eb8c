"""Making up for the errors of earlier layers, by aiming each one at the dense model's results.

With X a layer's inputs in the pruned model and Δ for dense − pruned, the weight that best gives the
dense outputs is W + H⁻¹ Xᵀ ΔX W. A layer that adds its result to a residual stream R can undo the
stream's error too, with H⁻¹ Xᵀ ΔR more. Pruning then stays close to that weight instead of W.
"""

import math
from collections.abc import Collection, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.ir.program import Op, Program, Value
from jaxsparse.ir.uses import Use
from jaxsparse.oneshot.sites import UNCHANGED
from jaxsparse.oneshot.solvers.base import cholesky, ridge
from jaxsparse.oneshot.taps import Views


@jax.jit(static_argnums=4)
def retarget(
    weight: jax.Array,
    gram: jax.Array,
    cross: jax.Array,
    residual: jax.Array | None,
    damping: float | None,
) -> jax.Array:
    """The weight that comes closest to the dense model's results, from the pruned one's inputs."""
    with jax.default_matmul_precision("highest"):
        pull = cross @ weight if residual is None else cross @ weight + residual
        factor = cholesky(gram + jnp.diag(ridge(gram, damping)))
        return weight + jax.scipy.linalg.cho_solve((factor, True), pull)


def descendants(program: Program, sources: Iterable[Value]) -> set[Value]:
    """The sources, and every value that is computed from one."""
    found = set(sources)
    for op in program.ops:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def rerouted(program: Program, weights: Iterable[Value], data: Collection[Value]) -> set[Value]:
    """The values whose rows may be other tokens once the weights change.

    A router's `top_k` puts other tokens in an expert's slots, so the dense model's rows say nothing
    about the pruned model's. The residual connection that follows has them in order again.
    """
    affected = descendants(program, weights)
    found: set[Value] = set()
    for op in program.ops:
        moved = [value for value in op.inputs if value in found]
        steady = [value for value in op.inputs if value in data and value not in found]
        rejoins = op.name in ("add", "add_any") and any(
            value.shape == op.outputs[0].shape and value.is_inexact for value in steady
        )
        decides = any(value in affected and value in data for value in op.inputs) and _decides(op)
        if decides or (moved and not rejoins):
            found.update(op.outputs)
    return found


def _decides(op: Op) -> bool:
    """Whether it makes indices or an order out of numbers."""
    if op.bodies:
        return any(_decides(inner) for body in op.bodies for inner in body.ops)

    def is_index(value: Value) -> bool:
        return value.dtype is not None and jnp.issubdtype(value.dtype, jnp.integer)

    return op.name == "sort" or (
        any(map(is_index, op.outputs)) and not any(map(is_index, op.inputs))
    )


def find_residual(
    program: Program, use: Use, data: Collection[Value], order: dict[Op, int]
) -> tuple[Value, Views] | None:
    """The earlier activation that a product's result is added to, if nothing else reads that.

    The views bring it into the form `(tokens, outputs)`.
    """
    value, views = use.op.outputs[0], _as_tokens_by_outputs(use)
    while len(readers := program.consumers.get(value, [])) == 1 and value not in program.outputs:
        (op,) = readers
        others, result = [each for each in op.inputs if each is not value], op.outputs[0]
        if op.name in ("add", "add_any") and others and result.shape == value.shape:
            if others[0] in data:
                maker = program.producers.get(others[0])
                earlier = maker is None or order[maker] < order[use.op]
                return (others[0], views) if earlier and others[0].shape == value.shape else None
        elif op.name == "transpose":
            views = ((result.shape, tuple(np.argsort(op.params["permutation"]).tolist())), *views)
        elif others or not (op.name in UNCHANGED or _keeps_order(op)):
            return None
        value = result
    return None


def _keeps_order(op: Op) -> bool:
    return op.name == "squeeze" or (op.name == "reshape" and op.params["dimensions"] is None)


def _as_tokens_by_outputs(use: Use) -> Views:
    contracted, _ = use.op.params["dimension_numbers"]
    sides = tuple(
        math.prod(size for axis, size in enumerate(value.shape) if axis not in axes)
        for value, axes in zip(use.op.inputs, contracted, strict=True)
    )
    return ((sides, (0, 1) if use.operand else (1, 0)),)
