"""Making up for the errors of earlier layers, by aiming each one at the dense model's results.

With X a layer's inputs in the pruned model and Δ for dense − pruned, the weight that best gives the
dense outputs is W + H⁻¹ Xᵀ ΔX W. A layer that adds its result to a residual stream R can undo the
stream's error too, with H⁻¹ Xᵀ ΔR more. Pruning then stays close to that weight instead of W.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.positions import compact, labels_of, numbering
from jaxsparse.ir.primitives import matrix_axes
from jaxsparse.ir.program import Value
from jaxsparse.ir.uses import ParameterUses, Use

_ADDITIONS = ("add", "add_any")


def rerouted(uses: ParameterUses, weights: Iterable[Value]) -> set[Value]:
    """The values whose rows may be other tokens once the weights change.

    A router's `top_k` puts other tokens in an expert's slots, so the dense model's rows say nothing
    about the pruned model's. The residual connection that follows has them in order again.
    """
    affected = uses.flow.descendants(weights) & uses.data
    choosing = (
        s for s in uses.flow.steps if _makes_indices(s) and affected.intersection(s.operands)
    )

    def rule(step: Step, moved: list[bool | None]) -> list[bool]:
        rejoins = step.op.name in _ADDITIONS and any(
            not is_moved and v in uses.data and v.is_inexact and v.shape == step.results[0].shape
            for v, is_moved in zip(step.operands, moved, strict=True)
        )
        return [] if rejoins else [True] * len(step.results)

    return set(uses.flow.forward({v: True for step in choosing for v in step.results}, rule))


def _makes_indices(step: Step) -> bool:
    """Whether it makes indices or an order out of numbers."""

    def is_index(value: Value) -> bool:
        return value.dtype is not None and jnp.issubdtype(value.dtype, jnp.integer)

    from_numbers = any(map(is_index, step.results)) and not any(map(is_index, step.operands))
    return from_numbers or step.op.name == "sort"


def find_residual(uses: ParameterUses, use: Use) -> tuple[Value, Any] | None:
    """The earlier activation that a product's result is added to, if nothing else reads that.

    With it come its axes of tokens and of outputs.
    """
    flow, result = uses.flow, use.op.outputs[0]
    right = tuple(range(len(matrix_axes(use.op, 0).outputs), result.ndim))
    sides = (other_axes(result.ndim, right), right)[:: 1 if use.operand else -1]
    own = [numbering(result.shape, axes) for axes in sides]
    ends: list[Step] = []

    def moved(step: Step, operands: Sequence[Any], index: int) -> list[Any] | None:
        sources = [k for k in step.sources(index) if operands[k]]
        others = (step.operands[k] for k in step.sources(index) if k not in sources)
        is_bias = step.op.name in _ADDITIONS and len(sources) == 1
        if not sources or 0 in step.results[index].shape:
            return None
        if (is_bias or step.preserves_values) and uses.data.isdisjoint(others):
            labels = [labels_of(step, {k: operands[k][i] for k in sources}, index) for i in (0, 1)]
            if all(each is not None for each in labels) and step.op.name != "scan":
                return labels
        ends.append(step)
        return None

    def rule(step: Step, operands: Sequence[Any]) -> list[list[Any] | None]:
        return [moved(step, operands, index) for index in range(len(step.results))]

    found = flow.forward({result: own}, rule)
    if len(ends) != 1 or ends[0].op.name not in _ADDITIONS or ends[0].scopes:
        return None
    branch, stream = sorted(ends[0].operands, key=lambda value: value not in found)
    if stream in found or stream.shape != branch.shape or found.keys() & flow.program.outputs:
        return None
    tokens, outputs = (_axes_numbered(labels, branch) for labels in found[branch])
    if tokens is None or outputs is None or branch.aval.size != result.aval.size:
        return None
    axes = (*other_axes(branch.ndim, tokens + outputs), *tokens), outputs
    return (stream, axes) if _is_earlier(uses, stream, use.step) else None


def _axes_numbered(labels: np.ndarray, value: Value) -> tuple[int, ...] | None:
    """The axes, slowest first, over which the labels are the flat index, if they are one."""
    labels = compact(labels)
    varying = (axis for axis, size in enumerate(labels.shape) if size > 1)
    axes = tuple(sorted(varying, key=lambda axis: -labels.take(1, axis).flat[0]))
    return axes if np.array_equal(labels, numbering(value.shape, axes)) else None


def _is_earlier(uses: ParameterUses, value: Value, product: Step) -> bool:
    """Whether a value is there before the product, but for copies and moves."""
    step = uses.flow.writers.get(value)
    if step is None or step.number < product.number:
        return True
    return step.preserves_values and all(_is_earlier(uses, v, product) for v in step.operands)
