"""Where the pruned model's activations can be compared with the dense model's, to correct drift.

`refit.py` has the correction itself.
"""

from collections.abc import Iterable

import jax.numpy as jnp

from jaxsparse.calibration.submatrices import MatmulView
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.primitives import SORTS, SUMS
from jaxsparse.ir.program import Value
from jaxsparse.ir.residual import ResidualBranch


def rerouted_values(model: AnalysedModel, weights: Iterable[Value]) -> set[Value]:
    """The values whose rows may be other tokens once the weights change.

    A router's `top_k` puts other tokens in an expert's slots, so the dense model's rows say nothing
    about the pruned model's. The residual connection that follows has them in order again.
    """
    affected = model.flow.descendants(weights) & model.activations
    orders: list[Value] = []
    for step in model.flow.steps:
        if _makes_indices(step) and not affected.isdisjoint(step.operands):
            orders += step.results

    def rule(step: Step, rerouted: list[bool | None]) -> list[bool]:
        if step.op.name in SUMS:
            for value, is_rerouted in zip(step.operands, rerouted, strict=True):
                is_stream = value in model.activations and value.shape == step.results[0].shape
                if is_stream and value.is_inexact and not is_rerouted:
                    return []
        return [True] * len(step.results)

    return set(model.flow.forward(dict.fromkeys(orders, True), rule))


def _makes_indices(step: Step) -> bool:
    """Whether it makes indices or an order out of numbers."""

    def is_index(value: Value) -> bool:
        return value.dtype is not None and jnp.issubdtype(value.dtype, jnp.integer)

    from_numbers = any(map(is_index, step.results)) and not any(map(is_index, step.operands))
    return from_numbers or step.op.name in SORTS


def correctable_branch(
    model: AnalysedModel, matmul: LinearLayer, view: MatmulView
) -> ResidualBranch | None:
    """The branch that a matmul ends, if its weight alone could cancel the stream's error.

    That takes a plain matmul outside any loop, by the weight's own values and nothing else.
    """
    if matmul.kind != "dense" or matmul.step.scopes or matmul.change or matmul.weight_axes.stack:
        return None
    if view.routing or len(view.submatrices) != 1:
        return None
    (submatrix,) = view.submatrices
    if submatrix.rows.min() < 0 or submatrix.columns.min() < 0:
        return None
    return model.branch_of(matmul)
