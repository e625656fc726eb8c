"""A model with its params as constants, traced once, for converters such as jax2onnx.

jax2onnx replaces functions of JAX and layers of Flax by primitives of its own while it traces. A
rewrite cannot see into those, so the model is traced beforehand, and the converter gets a replay.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.core.paths import PyTree
from jaxsparse.ir.load import ALL_CALLS
from jaxsparse.ir.program import Op
from jaxsparse.ir.rewrite import rewrite
from jaxsparse.ir.trace import Skeleton, trace


def freeze(fn: Callable[..., Any], params: PyTree, *args: Any) -> Callable[..., Any]:
    """`lambda *args: fn(params, *args)` for arguments of these shapes, with no more tracing."""
    traced = trace(lambda _, *args: fn(params, *args), {}, *args, inline=ALL_CALLS)
    program = rewrite(traced.program, _converter_form)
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


def _converter_form(op: Op) -> list[Op] | None:
    """Calls by name the functions that jax2onnx converts better than their primitives."""
    if op.name == "dot_general" and _is_plain_matmul(op):
        # The primitive becomes an Einsum or a Gemm, both of which `quantize_dynamic` skips.
        return [op.replaced(functools.partial(_matmul, op))]
    if op.name == "reduce_window_max" and _is_plain_pooling(op):
        # The primitive becomes a MaxPool over all four axes, which ONNX Runtime cannot run.
        return [op.replaced(functools.partial(_max_pool, op))]
    return None


def _is_plain_matmul(op: Op) -> bool:
    _, (batch_axes, _) = op.params["dimension_numbers"]
    dtypes = {value.dtype for value in (*op.inputs, *op.outputs)}
    return not batch_axes and len(dtypes) == 1


def _matmul(op: Op, x: Any, weight: Any) -> list[Any]:
    (x_axes, weight_axes), _ = op.params["dimension_numbers"]
    if op.inputs[1].known_array is not None:
        weight = np.asarray(weight)  # NumPy lays it out now, so the file holds it as a matrix.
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
    return set(ones) == {1}


def _max_pool(op: Op, x: Any) -> list[Any]:
    # jax2onnx's `max_pool` takes a list of paddings for "VALID".
    padding = [(low, high, 0) for low, high in op.params["padding"]]
    if any(map(any, padding)):
        x = jax.lax.pad(x, np.array(-np.inf, x.dtype), padding)
    window = op.params["window_dimensions"][1:-1]
    strides = op.params["window_strides"][1:-1]
    return [nn.max_pool(x, window_shape=window, strides=strides)]
