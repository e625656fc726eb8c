"""A model with its params as constants, traced once, for converters such as jax2onnx.

jax2onnx replaces functions of JAX and layers of Flax by primitives of its own while it traces. A
rewrite cannot see into those, so the model is traced beforehand, and the converter gets a replay.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.core.paths import PyTree
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.load import ALL_CALLS
from jaxsparse.ir.program import Op, Program, Value
from jaxsparse.ir.rewrite import rewrite
from jaxsparse.ir.signature import is_known
from jaxsparse.ir.trace import Skeleton, trace


def freeze(fn: Callable[..., Any], params: PyTree, *args: Any) -> Callable[..., Any]:
    """`lambda *args: fn(params, *args)` for arguments of these shapes, with no more tracing."""
    traced = trace(lambda _, *args: fn(params, *args), {}, *args, inline=ALL_CALLS)
    program = rewrite(traced.program, functools.partial(_converter_form, traced.program))
    program = drop_dead_code(program)
    _, skeleton = Skeleton.split(args)
    expected = [(value.shape, value.dtype) for value in traced.args]

    def frozen(*args: Any) -> Any:
        arrays, given_skeleton = Skeleton.split(args)
        types = [jax.typeof(array) for array in arrays]
        given = [(each.shape, each.dtype) for each in types]
        if given_skeleton != skeleton or given != expected:
            raise ValueError(
                f"This function was frozen for the arrays {list(traced.args)}, and takes only the "
                f"arguments that `freeze` was given, but it got {jax.tree.map(_describe, args)}. "
                "For a symbolic size, give `freeze` and the converter the same "
                "jax.ShapeDtypeStruct, with a shape from jax.export.symbolic_shape."
            )
        return traced.result.fill(program.run(*arrays))

    return frozen


def _describe(leaf: Any) -> Any:
    return jax.typeof(leaf).str_short() if hasattr(leaf, "shape") else leaf


def _converter_form(program: Program, op: Op) -> list[Op] | None:
    """Another way to write an operation whose primitive jax2onnx converts badly."""
    if op.name == "dot_general" and _is_plain_matmul(op):
        # The primitive becomes an Einsum or a Gemm, both of which `quantize_dynamic` skips.
        weight = _stored_array(program, op.inputs[1])
        if weight is None:
            return [op.replaced(functools.partial(_matmul, op))]
        return [op.replaced(functools.partial(_matmul, op, weight=weight), op.inputs[:1])]
    if op.name == "reduce_window_max" and _is_plain_pooling(op):
        # The primitive becomes a MaxPool over all four axes, which ONNX Runtime cannot run.
        return [op.replaced(functools.partial(_max_pool, op))]
    if op.name == "pad" and _is_plain_padding(op):
        # The primitive is refused if any size is symbolic.
        widths = [(low, high) for low, high, _ in op.params["padding_config"]]
        return [op.replaced(lambda x, fill: [_pad(x, fill, widths)])]
    return None


def _stored_array(program: Program, value: Value) -> np.ndarray | None:
    """A constant, perhaps rearranged or cast, in NumPy, so that the file holds it as a matrix."""
    op = program.producers.get(value)
    if op is None or op.name not in ("convert_element_type", "reshape", "squeeze", "transpose"):
        return value.known_array
    operand = _stored_array(program, op.inputs[0])
    return None if operand is None else np.asarray(op.bind(operand)[0])


def _is_plain_matmul(op: Op) -> bool:
    _, (batch_axes, _) = op.params["dimension_numbers"]
    dtypes = {value.dtype for value in (*op.inputs, *op.outputs)}
    return not batch_axes and len(dtypes) == 1


def _matmul(op: Op, x: Any, weight: Any) -> list[Any]:
    (x_axes, weight_axes), _ = op.params["dimension_numbers"]
    x_free = other_axes(x.ndim, x_axes)
    weight_free = other_axes(weight.ndim, weight_axes)
    rows = [x.shape[axis] for axis in x_free]
    inputs = math.prod(x.shape[axis] for axis in x_axes)
    outputs = math.prod(weight.shape[axis] for axis in weight_free)

    x = x.transpose(*x_free, *x_axes).reshape(*rows, inputs)
    weight = weight.transpose(*weight_axes, *weight_free).reshape(inputs, outputs)
    result = jnp.matmul(x, weight, precision=op.params["precision"])
    return [result.reshape(op.outputs[0].shape)]


def _is_plain_pooling(op: Op) -> bool:
    """Whether windows slide along all but the first axis and the last, without dilation."""
    params = op.params
    if op.inputs[0].ndim < 3 or not op.inputs[0].is_inexact:
        return False
    ones = [*params["base_dilation"], *params["window_dilation"]]
    for axis in (0, -1):
        ones += [params["window_dimensions"][axis], params["window_strides"][axis]]
    widths = np.ravel(params["padding"]).tolist()
    return set(ones) == {1} and is_known(*widths) and min(widths) >= 0


def _max_pool(op: Op, x: Any) -> list[Any]:
    # jax2onnx's `max_pool` takes a list of paddings for "VALID".
    x = _pad(x, np.array(-np.inf, x.dtype), op.params["padding"])
    window = op.params["window_dimensions"][1:-1]
    strides = op.params["window_strides"][1:-1]
    return [nn.max_pool(x, window_shape=window, strides=strides)]


def _is_plain_padding(op: Op) -> bool:
    """Whether it only adds entries, in known numbers, at the ends of axes."""
    for low, high, interior in op.params["padding_config"]:
        if not is_known(low, high) or min(low, high) < 0 or interior:
            return False
    return True


def _pad(x: Any, fill: Any, widths: Sequence[tuple[int, int]]) -> Any:
    def border(axis: int, width: int) -> list[Any]:
        shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
        return [jax.lax.broadcast(fill, shape)] if width else []

    for axis, (low, high) in enumerate(widths):
        x = jax.lax.concatenate([*border(axis, low), x, *border(axis, high)], axis)
    return x
