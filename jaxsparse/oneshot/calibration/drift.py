"""Making up for the errors of earlier layers, by aiming each one at the dense model's results.

With X a layer's inputs in the pruned model and Δ for dense − pruned, the weight that best gives the
dense outputs is W + H⁻¹ Xᵀ ΔX W. A layer that adds its result to a residual stream R can undo the
stream's error too, with H⁻¹ Xᵀ ΔR more. Pruning then stays close to that weight instead of W.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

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


class Residual(NamedTuple):
    """The earlier activation that a product's result is added to, with its axes by role."""

    stream: Value
    tokens: tuple[int, ...]
    outputs: tuple[int, ...]


def find_residual(uses: ParameterUses, use: Use) -> Residual | Step | None:
    """The stream that a product's result joins, if nothing else reads that result.

    If the result's entries cannot be followed all the way there, it is the step where that ends.
    """
    flow, result = uses.flow, use.op.outputs[0]
    right = tuple(range(len(matrix_axes(use.op, 0).outputs), result.ndim))
    sides = (other_axes(result.ndim, right), right)[:: 1 if use.operand else -1]
    ends: list[Step] = []

    def moved(step: Step, operands: Sequence[Any], index: int) -> list[Any] | Step | None:
        sources = {k: operands[k] for k in step.sources(index) if operands[k]}
        others = (step.operands[k] for k in step.sources(index) if k not in sources)
        if not sources or 0 in step.results[index].shape:
            return None
        is_bias = step.op.name in _ADDITIONS and len(sources) == 1
        is_opaque = step.op.name in ("scan", "scatter")
        if not (is_bias or is_opaque or step.preserves_values) or not uses.data.isdisjoint(others):
            ends.append(step)
            return None
        if lost := [each for each in sources.values() if isinstance(each, Step)]:
            return lost[0]
        if is_opaque:
            return step
        labels = [labels_of(step, {k: v[i] for k, v in sources.items()}, index) for i in (0, 1)]
        return step if any(each is None for each in labels) else labels

    def rule(step: Step, operands: Sequence[Any]) -> list[Any]:
        return [moved(step, operands, index) for index in range(len(step.results))]

    own = [numbering(result.shape, axes) for axes in sides]
    found = flow.forward({result: own}, rule, lambda first, _: first)
    if len(ends) != 1 or ends[0].op.name not in _ADDITIONS or ends[0].scopes:
        return None
    branch, stream = sorted(ends[0].operands, key=lambda value: value not in found)
    if stream in found or found.keys() & flow.program.outputs:
        return None
    is_whole = stream.shape == branch.shape and branch.aval.size == result.aval.size
    if not is_whole or not _is_earlier(uses, stream, use.step):
        return None
    if isinstance(labels := found[branch], Step):
        return labels
    tokens, outputs = (_axes_numbered(each, branch) for each in labels)
    if tokens is None or outputs is None:  # As after a pixel shuffle.
        return None
    return Residual(stream, (*other_axes(branch.ndim, tokens + outputs), *tokens), outputs)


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
    is_move = (
        step.preserves_values or step.crossing in ("slice", "stack") or step.op.name == "scatter"
    )
    return is_move and all(_is_earlier(uses, v, product) for v in step.operands if v in uses.data)
