"""The packed format of a block-sparse weight, which is for plain JAX alone."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsparse.sparse.blocks import block_matmul
from jaxsparse.sparse.formats import TILE_INPUTS, Arrays, to_int8


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Dense blocks, for matrices of one size. A matmul gathers x, and is then one batched matmul.

    Each block of outputs has room for `longest` blocks of (inputs, outputs), and fills what it does
    not need with zeros. `values` has no slack. `positions` has the block of inputs that each reads,
    and `offsets` the number of real blocks before each block of outputs.
    """

    outputs: int
    inputs: int
    block_outputs: int
    block_inputs: int
    longest: int

    name = "blocks"

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of all the blocks."""
        groups = self.outputs // self.block_outputs
        return groups, self.longest, self.block_inputs, self.block_outputs

    @property
    def _run(self) -> int:
        """The inputs of an output that share a scale."""
        return max(run for run in range(1, TILE_INPUTS + 1) if self.block_inputs % run == 0)

    def types(self, capacity: int) -> Arrays:
        groups, longest, inputs, outputs = self.shape
        return Arrays(
            None,
            jax.ShapeDtypeStruct((groups, longest), np.int32),
            jax.ShapeDtypeStruct((groups + 1,), np.int32),
            jax.ShapeDtypeStruct((groups, longest, inputs // self._run, outputs), np.float32),
        )

    def pack(self, matrix: np.ndarray, mask: np.ndarray, quantize: bool, start: int) -> Arrays:
        kept = mask[:: self.block_outputs, :: self.block_inputs]
        counts = kept.sum(-1)
        columns = np.argsort(~kept, axis=-1, kind="stable")[:, : self.longest]
        tiles = matrix.reshape(len(kept), self.block_outputs, -1, self.block_inputs).swapaxes(1, 2)
        blocks = np.take_along_axis(tiles, columns[..., None, None], axis=1)
        blocks[np.arange(self.longest) >= counts[:, None]] = 0
        scales = None
        if quantize:
            runs = np.full((*blocks.shape[:-1], self.block_inputs // self._run), self._run)
            values, scales = to_int8(blocks.ravel(), runs)
            blocks = values.reshape(blocks.shape)
            scales = scales.mT
        return Arrays(blocks.mT.ravel(), columns, counts, scales)

    def count(self, arrays: Arrays) -> Any:
        return arrays.offsets[..., -1] * self.block_inputs * self.block_outputs

    def multiply(self, arrays: Arrays, x: jax.Array) -> jax.Array:
        """Multiplies x (..., inputs) by one matrix, in the dtype of x with sums in float32."""
        return block_matmul(x, self._blocks(arrays, x.dtype), arrays.positions)

    def without_padding(self, arrays: Arrays) -> Arrays:
        """The same matrix, in a form that gives its padding no gradient."""
        is_real = jnp.arange(self.longest, dtype=np.int32)[None] < jnp.diff(arrays.offsets)[:, None]
        blocks = jnp.where(is_real[..., None, None], arrays.values.reshape(self.shape), 0)
        return arrays._replace(values=blocks.ravel())

    def unpack(self, arrays: Arrays, dtype: DTypeLike) -> jax.Array:
        blocks = self._blocks(self.without_padding(arrays), dtype)
        return jax.vmap(self._spread)(blocks, arrays.positions).mT.reshape(-1, self.inputs)

    def take(self, arrays: Arrays, output: jax.Array) -> jax.Array:
        group, within = jnp.divmod(output, self.block_outputs)
        values = self.without_padding(arrays).values.reshape(self.shape)
        weights = values[group, :, :, within].astype(np.float32)
        if arrays.scales is not None:
            weights *= arrays.scales[group, :, :, within].repeat(self._run, axis=1)
        return self._spread(weights, arrays.positions[group])

    def _blocks(self, arrays: Arrays, dtype: DTypeLike) -> jax.Array:
        blocks = arrays.values.reshape(self.shape)
        if arrays.scales is not None:
            blocks = blocks.astype(np.float32) * arrays.scales.repeat(self._run, axis=2)
        return blocks.astype(dtype)

    def _spread(self, blocks: jax.Array, columns: jax.Array) -> jax.Array:
        """Puts blocks of (block's inputs, ...) in their places among all the inputs."""
        zeros = jnp.zeros((self.inputs // self.block_inputs, *blocks.shape[1:]), blocks.dtype)
        return jax.lax.collapse(zeros.at[columns].set(blocks, mode="drop"), 0, 2)
