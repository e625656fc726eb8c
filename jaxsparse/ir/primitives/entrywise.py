"""Signatures of copies, elementwise functions and reductions."""

import dataclasses

import numpy as np

from jaxsparse.ir.primitives.common import (
    SignatureRule,
    along,
    free_but,
    resampled,
    sharing,
    without,
)
from jaxsparse.ir.program import Op
from jaxsparse.ir.signature import IndexKind, Signature, ZeroIf, free, is_known, plain


def copy(op: Op) -> Signature:
    """Each result is the operand in its position. A barrier, for one, passes several."""
    axes = tuple(free(value.shape) for value in op.inputs)
    return Signature(axes, axes, "any" if len(axes) == 1 else "holders")


def elementwise(zero_if: ZeroIf, factors: slice = slice(None)) -> SignatureRule:
    """The rule for a function of single entries, which is zero as `Signature.zero_if` says."""

    def rule(op: Op) -> Signature | None:
        if op.outputs[0].ndim != max(value.ndim for value in op.inputs):
            return None  # A bit cast to another width changes the rank.
        axes = free(op.outputs[0].shape)
        operands = tuple(sharing(value, axes) for value in op.inputs)
        return Signature(operands, (axes,), zero_if, range(len(operands))[factors])

    return rule


def integer_pow(op: Op) -> Signature | None:
    """Zero stays zero under a positive power."""
    return elementwise("any" if op.params["y"] > 0 else "never")(op)


def iota(op: Op) -> Signature:
    """Only the axis that it counts along is fixed."""
    axes = free_but(op.outputs[0], op.params["dimension"])
    return Signature((), (axes,), resize=lambda size: {"shape": tuple(map(size, axes))})


def dropping(kind: IndexKind, param: str, zero_if: ZeroIf = "any") -> SignatureRule:
    """The rule for an operation whose results lack the axes that its parameter lists."""

    def rule(op: Op) -> Signature | None:
        if len(op.inputs) > 1:
            return None
        # A collective lists axes of the mesh too, by name.
        places = [int(axis) for axis in op.params[param] if isinstance(axis, int | np.integer)]
        shape = op.inputs[0].shape
        axes = list(free(shape))
        for place in places:
            axes[place] = plain(shape[place], kind)
        return Signature((tuple(axes),), (without(tuple(axes), places),), zero_if)

    return rule


def cumulative(op: Op) -> Signature:
    """Each position stands for the running result up to it."""
    return along(op, [op.params["axis"]], lambda *_: slice(None))


def sort(op: Op) -> Signature:
    """Positions along the sorted axis depend on the data."""
    return along(op, [op.params["dimension"]])


def pool(op: Op) -> Signature:
    """The axes that the window covers are fixed, and the others are a batch."""
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    places = []
    keeps_zeros = True
    for place, settings in enumerate(zip(*(op.params[name] for name in names), strict=True)):
        if settings != (1, 1, (0, 0), 1, 1):
            places.append(place)
        # A window that holds nothing but padding has a maximum of -inf.
        window, _, padding, *dilations = settings
        if not is_known(window, *padding) or max(padding) >= window or dilations != [1, 1]:
            keeps_zeros = False
    old = op.inputs[0].shape
    new = op.outputs[0].shape
    signature = along(op, places, lambda axis, _: resampled(old[axis], new[axis]))
    return dataclasses.replace(signature, zero_if="any") if keeps_zeros else signature
