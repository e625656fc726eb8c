"""The table of primitives: what each does with values, axes and positions, and its FLOPs.

Nothing is assumed of a primitive that is not in `PRIMITIVES`, at the end of this file.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp

from jaxsparse.core.layout import Axes
from jaxsparse.ir.primitives import entrywise, matmul, reshaping, slicing
from jaxsparse.ir.primitives.common import SignatureRule
from jaxsparse.ir.primitives.entrywise import dropping, elementwise
from jaxsparse.ir.program import Op
from jaxsparse.ir.signature import IndexKind, Signature, fixed

Kind = Literal["copy", "move", "elementwise", "reduction", "matmul", "other"]
"""A copy leaves each entry in its place, and a move cuts, joins, repeats or rearranges them."""

SUMS = frozenset({"add", "add_any", "sub"})
JOINS = frozenset({"concatenate", "stack"})
INDEXING = frozenset({"gather", "dynamic_slice"})
REORDERINGS = frozenset({"reshape", "transpose"})
SORTS = frozenset({"sort"})
RANDOM_DRAWS = frozenset({"random_bits"})
GRADIENT_STOPS = frozenset({"stop_gradient"})
GENERATORS = frozenset({"iota", "random_bits"})
"""These make arrays from nothing."""


class Primitive(NamedTuple):
    """One entry of the table.

    Attributes:
        kind: What it does with the values of its operands.
        signature: How axes and positions pass through it; None for a form that is not understood.
        matrix_axes: For a matmul, an operand's axes by what they do if it is the weight.
        flops: Two for each multiply-add.
    """

    kind: Kind
    signature: SignatureRule
    matrix_axes: Callable[[Op, int], Axes] | None = None
    flops: Callable[[Op], int] = lambda op: 0


def kind_of(op: Op) -> Kind:
    """What an operation does with the values of its operands."""
    return PRIMITIVES.get(op.name, _UNKNOWN).kind


def preserves_values(op: Op) -> bool:
    """Whether it only copies or moves entries. A cast to 16 bits counts, quantizing not."""
    if op.name == "convert_element_type" and op.inputs[0].is_inexact:
        dtype = op.outputs[0].dtype
        return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
    if op.name == "reduce_precision":
        exponent = op.params["exponent_bits"]
        mantissa = op.params["mantissa_bits"]
        halves = jnp.finfo(jnp.bfloat16), jnp.finfo(jnp.float16)
        return any(exponent >= half.nexp and mantissa >= half.nmant for half in halves)
    return kind_of(op) in ("copy", "move")


def sign_in_sum(op: Op, operand: int) -> int:
    """For one of the `SUMS`: −1 if it subtracts this operand, and else 1."""
    return -1 if op.name == "sub" and operand == 1 else 1


def signature_of(op: Op) -> Signature:
    """How axes and positions pass through an operation. If that is not known, all are fixed."""
    is_empty = any(0 in value.shape for value in op.inputs + op.outputs)
    if not is_empty or op.name in ("concatenate", "split"):
        signature = PRIMITIVES.get(op.name, _UNKNOWN).signature(op)
        if signature is not None:
            return signature
    operands = tuple(fixed(value.shape) for value in op.inputs)
    results = tuple(fixed(value.shape) for value in op.outputs)
    return Signature(operands, results, known=False)


def matrix_axes(op: Op, operand: int) -> Axes:
    """The axes of a matmul's operand, taking it as the weight. Summed ones pair up in order."""
    rule = PRIMITIVES[op.name].matrix_axes
    assert rule is not None
    return rule(op, operand)


def flops_of(op: Op) -> int:
    """Two for each multiply-add of a matmul or a convolution, not counting any bodies."""
    return PRIMITIVES.get(op.name, _UNKNOWN).flops(op)


_UNKNOWN = Primitive("other", lambda op: None)

_TABLE = {
    """convert_element_type copy device_put layout_constraint mesh_cast name optimization_barrier
    pbroadcast pvary reduce_precision reshard sharding_constraint stop_gradient xla_metadata_value
    """: Primitive("copy", entrywise.copy),
    "all_gather": Primitive("move", reshaping.all_gather),
    "broadcast_in_dim": Primitive("move", reshaping.broadcast),
    "concatenate": Primitive("move", slicing.concatenate),
    "dynamic_slice": Primitive("move", slicing.dynamic_slice),
    "gather": Primitive("move", slicing.gather),
    "pad": Primitive("move", slicing.pad),
    "reshape": Primitive("move", reshaping.reshape),
    "rev": Primitive("move", reshaping.reverse),
    "slice": Primitive("move", slicing.static_slice),
    "split": Primitive("move", slicing.split),
    "squeeze": Primitive("move", dropping(IndexKind.FIXED, "dimensions")),
    "stack": Primitive("move", slicing.stack),
    "tile": Primitive("move", reshaping.tile),
    "transpose": Primitive("move", reshaping.transpose),
    "unstack": Primitive("move", slicing.unstack),
    """abs asin asinh atan atanh cbrt ceil conj erf erf_inv expm1 floor imag log1p mul neg real
    round sign sin sinh sqrt square tan tanh""": Primitive("elementwise", elementwise("any")),
    "add add_any complex max min sub": Primitive("elementwise", elementwise("all")),
    "div": Primitive("elementwise", elementwise("any", slice(1))),
    "select_n": Primitive("elementwise", elementwise("all", slice(1, None))),
    "integer_pow": Primitive("elementwise", entrywise.integer_pow),
    """acos acosh and atan2 bessel_i0e bessel_i1e bitcast_convert_type clamp clz cos cosh digamma eq
    eq_to erfc exp exp2 fma fmuladd ge gt igamma igammac is_finite le le_to lgamma log log2 logistic
    lt lt_to ne nextafter not one_minus_square or polygamma population_count pow rem rsqrt
    shift_left shift_right_arithmetic shift_right_logical xor zeta
    """: Primitive("elementwise", elementwise("never")),
    "psum psum_invariant reduce_sum": Primitive("reduction", dropping(IndexKind.SUMMED, "axes")),
    "pmax pmin reduce_and reduce_max reduce_min reduce_or reduce_prod": Primitive(
        "reduction", dropping(IndexKind.POOLED, "axes")
    ),
    "argmax argmin": Primitive("reduction", dropping(IndexKind.FIXED, "axes", zero_if="never")),
    "conv_general_dilated": Primitive(
        "matmul", matmul.convolution, matmul.convolution_axes, matmul.convolution_flops
    ),
    "dot_general": Primitive("matmul", matmul.dot, matmul.dot_axes, matmul.dot_flops),
    "ragged_dot_general": Primitive("matmul", matmul.ragged_dot, matmul.dot_axes, matmul.dot_flops),
    "cumlogsumexp cummax cummin cumprod cumsum": Primitive("other", entrywise.cumulative),
    "dynamic_update_slice": Primitive("other", slicing.dynamic_update_slice),
    "iota": Primitive("other", entrywise.iota),
    "reduce_window_max reduce_window_min reduce_window_sum": Primitive("other", entrywise.pool),
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub": Primitive(
        "other", slicing.scatter
    ),
    "sort": Primitive("other", entrywise.sort),
}

PRIMITIVES: dict[str, Primitive] = {}
for _names, _primitive in _TABLE.items():
    PRIMITIVES.update(dict.fromkeys(_names.split(), _primitive))
