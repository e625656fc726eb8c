"""The three matmuls of a training step in plain JAX, for any device.

Blocks are a gather and a batched matmul, which saves FLOPs. Single weights and tiny blocks unpack
their layer for each matmul, which saves only memory, unless the gather would take even less.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.sharding import varying_like
from jaxsparse.sparse.blocks import block_matmul
from jaxsparse.training.sparse_form.csr import CSRPattern
from jaxsparse.training.sparse_form.weights import Grid, unpack_blocks

_LEAST_SIDE = 8  # Narrower blocks make no use of a matrix unit.


def forward(grid: Grid, pattern: CSRPattern, x: jax.Array, values: jax.Array) -> jax.Array:
    """Y = x W."""
    x, values, pattern = _when_needed(grid, x, values, pattern)
    return _matmul(grid, pattern, x, values)


def transposed(grid: Grid, pattern: CSRPattern, values: jax.Array, y: jax.Array) -> jax.Array:
    """X = y Wᵀ."""
    y, values, pattern = _when_needed(grid, y, values, pattern)
    like = jnp.zeros_like(y, shape=(*y.shape[:-1], grid.inputs))
    return _transposed(lambda x: _matmul(grid, pattern, x, values), like, y)


def sampled(grid: Grid, pattern: CSRPattern, x: jax.Array, y: jax.Array) -> jax.Array:
    """The entries of xᵀ y that the pattern has, by slot."""
    y, x, pattern = _when_needed(grid, y, x, pattern)
    like = jnp.zeros_like(x, shape=pattern.capacity * grid.area)
    return _transposed(lambda values: _matmul(grid, pattern, x, values, candidates=True), like, y)


def _transposed(linear: Callable[[jax.Array], jax.Array], like: jax.Array, y: jax.Array) -> Any:
    transpose = jax.linear_transpose(lambda v: linear(v).astype(y.dtype), varying_like(like, y))
    return transpose(y)[0]


def _when_needed(grid: Grid, activation: jax.Array, *others: Any) -> Any:
    """Unpacking needs no activation, so XLA would be free to unpack every layer at the start."""
    if min(grid.block) >= _LEAST_SIDE:
        return activation, *others
    return jax.lax.optimization_barrier((activation, *others))


def _matmul(
    grid: Grid, pattern: CSRPattern, x: jax.Array, values: jax.Array, candidates: bool = False
) -> jax.Array:
    """Candidates are zero, so only their gradient needs them."""
    rows, columns = pattern.coordinates()
    blocks = values.astype(x.dtype).reshape(-1, *grid.block)
    kept = pattern.capacity - grid.candidates
    y = _some_slots(grid, x, blocks[:kept], rows[:kept], columns[:kept])
    if candidates and grid.candidates:
        in_use = (rows[kept:] < grid.rows)[:, None, None]
        y += _some_slots(grid, x, jnp.where(in_use, blocks[kept:], 0), rows[kept:], columns[kept:])
    return y


def _some_slots(
    grid: Grid, x: jax.Array, blocks: jax.Array, rows: jax.Array, columns: jax.Array
) -> jax.Array:
    if _should_unpack(grid, x, len(blocks)):
        dense = unpack_blocks(grid, blocks, rows, columns)
        return jnp.einsum("...i,io->...o", x, dense, preferred_element_type=np.float32)
    if grid.per_output:
        by_row = blocks.reshape(grid.rows, -1, *grid.block)
        return block_matmul(x, by_row, columns.reshape(grid.rows, -1))
    leading = x.shape[:-1]
    by_block = block_matmul(x, blocks[:, None], columns[:, None])
    by_block = by_block.reshape(*leading, len(blocks), grid.block[1])
    y = jnp.zeros_like(by_block, shape=(*leading, grid.rows, grid.block[1]))
    y = y.at[..., rows, :].add(by_block, mode="drop", wrap_negative_indices=False)
    return y.reshape(*leading, grid.outputs)


def _should_unpack(grid: Grid, x: jax.Array, blocks: int) -> bool:
    if min(grid.block) >= _LEAST_SIDE:
        return False
    dense_size = grid.inputs * grid.outputs
    batch = math.prod(x.shape[:-1])
    if dense_size >= 2**31 or not isinstance(batch, int):  # It may be a symbol, in `jax.export`.
        return dense_size < 2**31
    return dense_size <= batch * blocks * sum(grid.block)
