"""The operations that scale or shift one operand by the other, and the moves between them."""

import numpy as np

from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.program import Op, Value
from jaxsparse.ir.signature import indices_of


def is_scaling(op: Op) -> bool:
    """Whether it multiplies or divides, entry by entry."""
    return op.name in ("mul", "div")


def is_shift(op: Op) -> bool:
    """Whether it adds or subtracts."""
    return op.name in ("add", "sub")


def is_square_root(op: Op) -> bool:
    """Whether it is a square root, or the reciprocal of one."""
    return op.name in ("rsqrt", "sqrt")


def is_affine_in(op: Op, position: int) -> bool:
    """Whether the result is `scale * x + shift`, where x is the operand at this position."""
    if op.name == "div":
        return position == 0
    return is_scaling(op) or is_shift(op)


def compose_affine(
    op: Op, position: int, other: np.ndarray, scale: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the shift of the result, if the operand at `position` is `scale * x + shift`.

    `other` is the other operand.
    """
    if op.name == "add":
        return scale, shift + other
    if op.name == "sub" and position == 0:
        return scale, shift - other
    if op.name == "sub":
        return -scale, other - shift
    factor = other if op.name == "mul" else 1 / other
    return scale * factor, shift * factor


def varying_axes(flow: Dataflow, value: Value) -> set[int]:
    """The axes along which a value may differ. Haiku broadcasts a bias to the full shape."""
    step = flow.writers.get(value)
    if step is not None and step.op.name == "broadcast_in_dim":
        places = step.op.params["broadcast_dimensions"]
        return {places[axis] for axis in varying_axes(flow, step.operands[0])}
    return {axis for axis, size in enumerate(value.shape) if size != 1}


def keeps_every_entry(step: Step) -> bool:
    """Whether it only copies, rearranges or repeats one operand for each result."""
    if not step.preserves_values or len(step.sources(0)) > 1:
        return False
    if step.op.name == "rev":
        return True
    result_indices = indices_of(step.signature.results[0])
    operand_indices = indices_of(step.signature.operands[0])
    return all(index.size == 1 or index in result_indices for index in operand_indices)
