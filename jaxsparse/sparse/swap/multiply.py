"""What runs in the place of the matmuls that were swapped."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.ir.linear import LinearLayer
from jaxsparse.sparse.implementation import Implementation
from jaxsparse.sparse.matmul import sparse_matmuls
from jaxsparse.sparse.swap.layers import SparseLayer, is_frozen


def multiply(
    layers: Sequence[SparseLayer], implementation: Implementation, x: Any, index: Any, *weights: Any
) -> list[jax.Array]:
    """The outputs of layers that share their input. `index` says which slice of a stack to take."""
    first = layers[0]
    x = _as_rows(first.linear, jnp.asarray(x))
    leading = x.shape[:-1]
    x = _take(x, np.argsort(first.rows))
    if first.slices is None:
        index = None
        if first.stack:
            groups = len(first.linear.weight_axes.stack)
            x = x.reshape(*first.stack, *x.shape[groups:])
    elif first.index is not None:
        index = jnp.asarray(first.slices)[jnp.clip(index, 0, len(first.slices) - 1)]

    # A weight that is cut into queries, keys and values is multiplied once.
    keys = []
    distinct = {}
    for layer, weight in zip(layers, weights, strict=True):
        frozen = is_frozen(layer.linear.lineage)
        key = (layer.linear.path, frozen)
        keys.append(key)
        distinct[key] = lax.stop_gradient(weight) if frozen else weight
    results = sparse_matmuls(x, list(distinct.values()), layer=index, implementation=implementation)
    by_key = dict(zip(distinct, results, strict=True))

    outputs = []
    for layer, key in zip(layers, keys, strict=True):
        y = _take(by_key[key], layer.columns)
        outputs.append(_as_output(layer.linear, y, leading))
    return outputs


def _take(x: jax.Array, positions: np.ndarray) -> jax.Array:
    """`x[..., positions]`, as a slice where they are a run."""
    start = int(positions[0])
    stop = start + len(positions)
    if np.array_equal(positions, range(start, stop)):
        return x[..., start:stop]
    return x[..., positions]


def _as_rows(linear: LinearLayer, x: jax.Array) -> jax.Array:
    """A layer's input with its summed axes last and flat, in a dtype as wide as the output's."""
    if x.dtype != linear.output.dtype:
        x = x.astype(jnp.float32)
    if linear.kind == "dense":
        groups, _, inputs, tokens = linear.activation_axes
        x = x.transpose(groups + tokens + inputs)
        leading = len(groups + tokens)
        return x.reshape(*x.shape[:leading], math.prod(x.shape[leading:]))

    # A convolution without a window only pads, dilates and strides its input.
    options = linear.op.params
    batch, features, *spatial = options["dimension_numbers"].lhs_spec
    x = x.transpose(batch, *spatial, features)
    padding = [(0, 0, 0)]
    for (low, high), dilation in zip(options["padding"], options["lhs_dilation"], strict=True):
        padding.append((low, high, dilation - 1))
    padding.append((0, 0, 0))
    x = lax.pad(x, jnp.zeros((), x.dtype), padding)
    return lax.slice(x, (0,) * x.ndim, x.shape, (1, *options["window_strides"], 1))


def _as_output(linear: LinearLayer, y: jax.Array, leading: tuple[int, ...]) -> jax.Array:
    """Undoes `_as_rows`."""
    groups, _, _, outputs = linear.weight_axes
    sizes = [linear.weight.shape[axis] for axis in outputs]
    y = y.reshape(*leading, *sizes).astype(linear.output.dtype)
    if linear.kind == "convolution":
        batch, features, *spatial = linear.op.params["dimension_numbers"].out_spec
        y = y.transpose(np.argsort([batch, *spatial, features]).tolist())
    elif linear.operand == 0:
        after_groups = range(len(groups), len(groups + outputs))
        y = jnp.moveaxis(y, range(len(leading), y.ndim), after_groups)
    sharding = linear.output.aval.sharding
    return jax.sharding.reshard(y, sharding) if sharding.mesh.explicit_axes else y
