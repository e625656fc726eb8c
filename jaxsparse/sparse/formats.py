"""The two packed formats: their arrays, how NumPy packs them, and how JAX reads them.

A matrix is seen as (outputs, inputs). Its `values` are the kept weights in the format's order,
followed by at least `SLACK` zeros, so that a kernel may read whole vectors from any offset.

The bitmask format cuts the matrix into tiles of 4 outputs by 64 inputs, in row-major order. Each
tile has a bit for each weight in `positions`, the index of its first value in `offsets`, and for
int8 a scale for each of its outputs. That costs 1.125 bits a weight.

CSR has the input of each value in `positions`, the index of each output's first value in `offsets`,
and for int8 a scale for each output. That costs 16 bits a kept weight.

cpu/product.h has the same constants.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

TILE_OUTPUTS = 4
TILE_INPUTS = 64
SLACK = TILE_OUTPUTS * TILE_INPUTS
_WORDS = SLACK // 32  # The bits of a tile are held as uint32, since JAX has no uint64 by default.

CSR_DENSITY = 1 / 8
"""Up to here, visiting each kept weight is quicker than reading a bit for every weight."""


class Arrays(NamedTuple):
    """One packed matrix, or several along leading axes."""

    values: Any
    positions: Any
    offsets: Any
    scales: Any
    """None unless the values are int8."""


@dataclasses.dataclass(frozen=True)
class Bitmask:
    """The bitmask format, for matrices of one size."""

    outputs: int
    inputs: int

    name = "bitmask"

    @property
    def tiles(self) -> tuple[int, int]:
        return -(-self.outputs // TILE_OUTPUTS), -(-self.inputs // TILE_INPUTS)

    def types(self, capacity: int) -> Arrays:
        """The shapes and dtypes of the arrays beside `capacity` values."""
        return Arrays(
            None,
            jax.ShapeDtypeStruct((*self.tiles, _WORDS), np.uint32),
            jax.ShapeDtypeStruct(self.tiles, np.int32),
            jax.ShapeDtypeStruct((*self.tiles, TILE_OUTPUTS), np.float32),
        )

    def pack(self, matrix: np.ndarray, mask: np.ndarray, quantize: bool) -> Arrays:
        """Packs a run of outputs. Its `offsets` are the counts of values, not yet summed."""
        mask = _as_tiles(mask)
        values = _as_tiles(matrix).ravel().compress(mask.ravel())
        words = np.packbits(mask.ravel(), bitorder="little").view("<u8").reshape(mask.shape[:-1])
        counts = np.bitwise_count(words).astype(np.int32)
        values, scales = _quantize(values, counts) if quantize else (values, None)
        return Arrays(values, words.view("<u4"), counts.sum(-1), scales)

    def count(self, arrays: Arrays) -> Any:
        """The number of kept weights in each matrix."""
        last = jax.lax.population_count(arrays.positions[..., -1, -1, :])
        return arrays.offsets[..., -1, -1] + last.astype(np.int32).sum(-1)

    def terms(self, arrays: Arrays, x: jax.Array) -> jax.Array:
        """The products of x (rows, inputs) with one matrix's weights: (rows, outputs, terms)."""
        kept, weights = self._expand(arrays)
        x = jnp.pad(x, [(0, 0), (0, weights.shape[-1] - self.inputs)])
        return jnp.where(kept, weights, 0)[None] * jnp.where(kept[None], x[:, None], 0)

    def unpack(self, arrays: Arrays) -> jax.Array:
        """One matrix as (outputs, inputs), in float32."""
        return jnp.where(*self._expand(arrays), 0)[:, : self.inputs]

    def take(self, arrays: Arrays, output: jax.Array) -> jax.Array:
        """The weights of one output, in float32."""
        row = output // TILE_OUTPUTS
        tiles = jax.tree.map(lambda array: array[row][None], arrays._replace(values=None))
        four = Bitmask(TILE_OUTPUTS, self.inputs).unpack(tiles._replace(values=arrays.values))
        return four[output % TILE_OUTPUTS]

    def _expand(self, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
        """The mask, and weights that are right where it is set, as (outputs, padded inputs).

        All of it is elementwise but for one gather, so XLA fuses it into whatever reads it.
        """
        rows, columns = self.tiles
        shape = (rows, TILE_OUTPUTS, columns, 2, 32)

        def by_output(array: jax.Array) -> jax.Array:
            return array.reshape(rows, columns, TILE_OUTPUTS, -1, 1).swapaxes(1, 2)

        def count(bits: jax.Array) -> jax.Array:
            return jax.lax.population_count(bits).astype(np.int32)

        words, starts = arrays.positions, arrays.offsets[..., None]
        for word in range(_WORDS - 1):
            later = jax.lax.broadcasted_iota(np.int32, words.shape, 2) > word
            starts += jnp.where(later, count(words[..., word, None]), 0)
        words, bit = by_output(words), np.uint32(1) << jax.lax.broadcasted_iota(np.uint32, shape, 4)
        weights = _read(arrays.values, by_output(starts) + count(words & (bit - 1)))
        weights = weights.astype(np.float32)
        if arrays.scales is not None:
            weights *= by_output(arrays.scales)
        kept = (words & bit) != 0
        flat = (rows * TILE_OUTPUTS, columns * TILE_INPUTS)
        return kept.reshape(flat)[: self.outputs], weights.reshape(flat)[: self.outputs]


@dataclasses.dataclass(frozen=True)
class CSR:
    """Compressed sparse rows, for matrices of one size."""

    outputs: int
    inputs: int
    longest: int
    """No output keeps more weights than this."""

    name = "CSR"

    def types(self, capacity: int) -> Arrays:
        return Arrays(
            None,
            jax.ShapeDtypeStruct((capacity,), np.uint16),
            jax.ShapeDtypeStruct((self.outputs + 1,), np.int32),
            jax.ShapeDtypeStruct((self.outputs,), np.float32),
        )

    def pack(self, matrix: np.ndarray, mask: np.ndarray, quantize: bool) -> Arrays:
        outputs, inputs = np.divmod(np.flatnonzero(mask), self.inputs)
        values, counts = matrix[outputs, inputs], np.bincount(outputs, minlength=len(mask))
        values, scales = _quantize(values, counts) if quantize else (values, None)
        return Arrays(values, inputs.astype(np.uint16), counts, scales)

    def count(self, arrays: Arrays) -> Any:
        return arrays.offsets[..., -1]

    def terms(self, arrays: Arrays, x: jax.Array) -> jax.Array:
        kept, inputs, weights = self._padded(arrays)
        return weights[None] * jnp.where(kept[None], jax.vmap(_read, (0, None))(x, inputs), 0)

    def unpack(self, arrays: Arrays) -> jax.Array:
        _, inputs, weights = self._padded(arrays)
        zeros = jnp.zeros(self.inputs, np.float32)
        return jax.vmap(lambda i, w: zeros.at[i].add(w, mode="drop"))(inputs, weights)

    def take(self, arrays: Arrays, output: jax.Array) -> jax.Array:
        offsets = jax.lax.dynamic_slice_in_dim(arrays.offsets, output, 2)
        scales = None if arrays.scales is None else arrays.scales[output][None]
        return self.unpack(arrays._replace(offsets=offsets, scales=scales))[0]

    def _padded(self, arrays: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each output's entries as (outputs, longest): which are real, their inputs and weights."""
        at = arrays.offsets[:-1, None] + jnp.arange(self.longest, dtype=np.int32)[None]
        kept = at < arrays.offsets[1:, None]
        weights = _read(arrays.values, at).astype(np.float32)
        if arrays.scales is not None:
            weights *= arrays.scales[:, None]
        return kept, _read(arrays.positions, at).astype(np.int32), jnp.where(kept, weights, 0)


Format = Bitmask | CSR


def uses_csr(inputs: int, density: float) -> bool:
    """Whether a weight is packed as CSR, whose indices have 16 bits."""
    return density <= CSR_DENSITY and inputs <= 2**16


def choose_format(masks: np.ndarray) -> Format:
    """The format for masks of shape (..., outputs, inputs)."""
    outputs, inputs = masks.shape[-2:]
    if not uses_csr(inputs, np.count_nonzero(masks) / masks.size):
        return Bitmask(outputs, inputs)
    # Rounded up, so that like layers mostly share a type and a compiled program.
    return CSR(outputs, inputs, int(masks.sum(-1).max()) // 8 * 8 + 8)


def _read(array: jax.Array, indices: jax.Array) -> jax.Array:
    """`array[indices]` of a vector, within bounds whatever the indices are."""
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def _as_tiles(matrix: np.ndarray) -> np.ndarray:
    """A copy as (tile row, tile column, output, input), padded with zeros."""
    padding = (0, -len(matrix) % TILE_OUTPUTS), (0, -matrix.shape[1] % TILE_INPUTS)
    if any(after for _, after in padding):
        matrix = np.pad(matrix, padding)
    tiles = matrix.reshape(-1, TILE_OUTPUTS, matrix.shape[1] // TILE_INPUTS, TILE_INPUTS)
    return np.ascontiguousarray(tiles.swapaxes(1, 2))


def _quantize(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Int8 values and their scales, one for each run of `counts` values."""
    values, runs = values.astype(np.float32, copy=False), counts.ravel()
    largest = np.zeros(runs.shape, np.float32)
    largest[runs > 0] = np.maximum.reduceat(abs(values), (runs.cumsum() - runs)[runs > 0])
    if not np.isfinite(largest).all():
        raise ValueError(
            "The weight keeps a NaN or an infinity, which int8 cannot hold. "
            "Mend the weight, or choose a floating dtype."
        )
    scales = np.maximum(largest / 127, np.finfo(np.float32).tiny)
    return np.rint(values / scales.repeat(runs)).astype(np.int8), scales.reshape(counts.shape)
