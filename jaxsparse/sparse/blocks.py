"""Block-sparse matmuls in plain JAX, which save FLOPs on any device."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import Axes, extent


def by_output(array: np.ndarray, axes: Axes) -> np.ndarray:
    """A weight or its mask as (layers, outputs, inputs)."""
    moved = array.transpose(axes.stack + axes.window + axes.outputs + axes.inputs)
    return moved.reshape(-1, extent(array.shape, axes.outputs), extent(array.shape, axes.inputs))


def block_shape(masks: np.ndarray) -> tuple[int, int]:
    """The inputs and outputs of the largest block that masks of (..., outputs, inputs) are made of.

    Its sides divide the masks'. Whole channels, and a mask that never changes, are not blocks.
    """
    outputs, inputs = masks.shape[-2:]
    block_outputs = _run_length(masks)
    block_inputs = _run_length(masks[..., ::block_outputs, :].swapaxes(-2, -1))
    if (block_inputs, block_outputs) in ((inputs, 1), (1, outputs), (inputs, outputs)):
        return 1, 1
    return block_inputs, block_outputs


def _run_length(masks: np.ndarray) -> int:
    """The largest divisor of the number of rows, such that each run of so many rows is alike."""
    length = masks.shape[-2]
    for row in range(1, masks.shape[-2]):
        if length == 1:
            break
        if row % length and not np.array_equal(masks[..., row, :], masks[..., row - 1, :]):
            length = math.gcd(length, row)
    return length


def block_matmul(x: jax.Array, blocks: jax.Array, columns: jax.Array) -> jax.Array:
    """Multiplies x by a weight that keeps equally many blocks for each block of outputs.

    Args:
        x: `(..., inputs)`.
        blocks: `(blocks of outputs, kept, block's inputs, block's outputs)`, in the dtype of x.
        columns: `(blocks of outputs, kept)`: which block of inputs each block reads.

    Returns:
        `(..., outputs)` in float32.
    """
    groups, _, block_inputs, block_outputs = blocks.shape
    by_block = x.reshape(*x.shape[:-1], x.shape[-1] // block_inputs, block_inputs)
    taken = jnp.take(by_block, columns, axis=-2, mode="clip")
    # With the batch axis in front and one summed axis, XLA reads the blocks without a transpose.
    by_group = jax.lax.collapse(jnp.moveaxis(taken, -3, 0), -2)
    matrices = jax.lax.collapse(blocks, 1, 3)
    dimensions = ((by_group.ndim - 1,), (1,)), ((0,), (0,))
    y = jax.lax.dot_general(by_group, matrices, dimensions, preferred_element_type=np.float32)
    return jnp.moveaxis(y, 0, -2).reshape(*x.shape[:-1], groups * block_outputs)
