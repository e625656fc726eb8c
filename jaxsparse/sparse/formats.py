"""The kernels' formats: their arrays, how NumPy packs them, and how JAX reads them.

A matrix is seen as (outputs, inputs). Its `values` are the kept weights in the format's order,
followed by at least `SLACK` zeros, so that a kernel may read whole vectors from any offset.

The bitmask format cuts the matrix into tiles of 4 outputs by 64 inputs, in row-major order. Each
tile has a bit for each weight in `positions`, the index of its first value in `offsets`, and for
int8 a scale for each of its outputs. That costs 1.125 bits a weight.

CSR has the input of each value in `positions`, the index of each output's first value in `offsets`,
and for int8 a scale for each run of 8 values of an output, from `scales[offset // 8 + output]` on.
That costs 16 bits a kept weight.

cpu/product.h has the same constants.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsparse.core.errors import InputError

TILE_OUTPUTS = 4
TILE_INPUTS = 64
SLACK = TILE_OUTPUTS * TILE_INPUTS
_WORDS = SLACK // 32  # The bits of a tile are held as uint32, since JAX has no uint64 by default.

CSR_DENSITY = 1 / 8
"""Up to here, visiting each kept weight is quicker than reading a bit for every weight."""

SCALE_RUN = 8
"""The values that share a scale in CSR: as many as in a bitmask at `CSR_DENSITY`.

A large weight takes the precision of all those that share its scale.
"""


class Arrays(NamedTuple):
    """One packed matrix, or several along leading axes."""

    values: Any
    positions: Any
    offsets: Any
    scales: Any
    """None unless the values are int8."""


class _Places(NamedTuple):
    """For each entry of a matrix: whether it is kept and, if so, its value's index and scale."""

    kept: jax.Array
    at: jax.Array
    scales: jax.Array | None

    def weights(self, values: jax.Array) -> jax.Array:
        weights = _read(values, self.at).astype(np.float32)
        return weights if self.scales is None else weights * self.scales


@dataclasses.dataclass(frozen=True)
class Bitmask:
    """The bitmask format, for matrices of one size."""

    outputs: int
    inputs: int
    per_word: int | None = None
    """The count that every 32 bits of the mask have, if they have one, as N:M masks do."""

    name = "bitmask"

    @property
    def tiles(self) -> tuple[int, int]:
        return math.ceil(self.outputs / TILE_OUTPUTS), math.ceil(self.inputs / TILE_INPUTS)

    def types(self, capacity: int) -> Arrays:
        """The shapes and dtypes of the arrays beside `capacity` values."""
        return Arrays(
            None,
            jax.ShapeDtypeStruct((*self.tiles, _WORDS), np.uint32),
            jax.ShapeDtypeStruct(self.tiles, np.int32),
            jax.ShapeDtypeStruct((*self.tiles, TILE_OUTPUTS), np.float32),
        )

    def pack(self, matrix: np.ndarray, mask: np.ndarray, quantize: bool, start: int) -> Arrays:
        """Packs a run of outputs that follows `start` values. Its `offsets` are still counts."""
        mask = _as_tiles(mask)
        values = _as_tiles(matrix).ravel().compress(mask.ravel())
        bits = np.packbits(mask.ravel(), bitorder="little")
        words = bits.view("<u8").reshape(mask.shape[:-1])
        counts = np.bitwise_count(words).astype(np.int32)
        scales = None
        if quantize:
            values, scales = to_int8(values, counts)
        return Arrays(values, words.view("<u4"), counts.sum(-1), scales)

    def count(self, arrays: Arrays) -> Any:
        """The number of kept weights in each matrix."""
        xp = arrays.positions.__array_namespace__()
        last = xp.bitwise_count(arrays.positions[..., -1, -1, :])
        return arrays.offsets[..., -1, -1] + last.sum(-1, dtype=np.int32)

    def multiply(self, arrays: Arrays, x: jax.Array) -> jax.Array:
        """Multiplies x (rows, inputs) by one matrix, in a form that XLA fuses into one kernel."""

        def with_places(find: Callable[[Arrays], _Places]) -> jax.Array:
            places = find(arrays._replace(values=None))
            return jnp.where(places.kept, places.weights(arrays.values) * x[:, None], 0).sum(-1)

        # XLA does not fuse either form on a CPU, where the one with less arithmetic wins.
        return jax.lax.platform_dependent(
            cpu=lambda: with_places(self._places),
            default=lambda: with_places(functools.partial(self._fusable_places, len(x))),
        )

    def unpack(self, arrays: Arrays, dtype: DTypeLike) -> jax.Array:
        """One matrix as (outputs, inputs)."""
        places = self._places(arrays._replace(values=None))
        return jnp.where(places.kept, places.weights(arrays.values), 0)[0].astype(dtype)

    def take(self, arrays: Arrays, output: jax.Array) -> jax.Array:
        """The weights of one output, in float32."""
        row = output // TILE_OUTPUTS
        tiles = jax.tree.map(lambda array: array[row][None], arrays._replace(values=None))
        four = Bitmask(TILE_OUTPUTS, self.inputs)
        return four.unpack(tiles._replace(values=arrays.values), np.float32)[output % TILE_OUTPUTS]

    # These two do not see the values, so that layers of one shape share a trace.

    @functools.partial(jax.jit, static_argnums=0)
    def _places(self, arrays: Arrays) -> _Places:
        """Finds where each word's values start, and from there each bit's."""
        rows, columns = self.tiles

        def by_weight(array: jax.Array) -> jax.Array:
            words = array.reshape(rows, columns, TILE_OUTPUTS, -1, 1).swapaxes(1, 2)
            bits = jnp.broadcast_to(words, (rows, TILE_OUTPUTS, columns, 2, 32))
            return bits.reshape(1, -1, columns * TILE_INPUTS)[:, : self.outputs, : self.inputs]

        counts = _count(arrays.positions)
        starts = by_weight(arrays.offsets[..., None] + counts.cumsum(-1) - counts)
        words = by_weight(arrays.positions)
        bit = 1 << jax.lax.broadcasted_iota(np.uint32, words.shape, 2) % 32
        scales = None if arrays.scales is None else by_weight(arrays.scales)
        return _Places(words & bit > 0, starts + _count(words & (bit - 1)), scales)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _fusable_places(self, rows: int, arrays: Arrays) -> _Places:
        """The same, once for each row of x.

        On a GPU, XLA gives a kernel and a temporary of its own to a step whose result is transposed
        or broadcast. So each step here has the whole shape, and reads the packed arrays by index.
        """
        shape = (rows, self.outputs, self.inputs)
        outputs = jax.lax.broadcasted_iota(np.uint32, shape, 1)
        inputs = jax.lax.broadcasted_iota(np.uint32, shape, 2)
        # This changes nothing, but hides from XLA that each varies along one axis alone.
        output = outputs ^ inputs ^ inputs
        input = outputs ^ inputs ^ outputs
        tile = output // TILE_OUTPUTS * self.tiles[1] + input // TILE_INPUTS
        place = output % TILE_OUTPUTS * TILE_INPUTS + input % TILE_INPUTS
        own = place // 32
        bit = 1 << place % 32

        def word(number: Any) -> jax.Array:
            return _read(arrays.positions.ravel(), tile * _WORDS + number)

        at = _count(word(own) & (bit - 1))
        if self.per_word is None:
            at += _read(arrays.offsets.ravel(), tile)
            for earlier in range(_WORDS - 1):
                at += _count(jnp.where(own > earlier, word(earlier), 0))
        else:
            at += (tile * _WORDS + own).astype(np.int32) * self.per_word
        scales = None
        if arrays.scales is not None:
            scales = _read(arrays.scales.ravel(), tile * TILE_OUTPUTS + own // 2)
        return _Places(word(own) & bit > 0, at, scales)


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
            jax.ShapeDtypeStruct((capacity // SCALE_RUN + self.outputs,), np.float32),
        )

    def pack(self, matrix: np.ndarray, mask: np.ndarray, quantize: bool, start: int) -> Arrays:
        outputs, inputs = np.divmod(np.flatnonzero(mask), self.inputs)
        values = matrix[outputs, inputs]
        counts = np.bincount(outputs, minlength=len(mask))
        scales = None
        if quantize:
            firsts = (counts.cumsum() - counts)[outputs]
            runs = _scale_index(outputs, start + firsts, np.arange(len(values)) - firsts)
            before = start // SCALE_RUN
            slots = (start + len(values)) // SCALE_RUN + len(mask) - before
            values, scales = to_int8(values, np.bincount(runs - before, minlength=slots))
        return Arrays(values, inputs.astype(np.uint16), counts, scales)

    def count(self, arrays: Arrays) -> Any:
        return arrays.offsets[..., -1]

    def multiply(self, arrays: Arrays, x: jax.Array) -> jax.Array:
        kept, inputs, weights = self._padded(arrays)
        taken = jax.vmap(_read, (0, None))(x, inputs)
        return jnp.where(kept[None], weights[None] * taken, 0).sum(-1)

    def unpack(self, arrays: Arrays, dtype: DTypeLike, first: Any = 0) -> jax.Array:
        def scatter(kept: jax.Array, inputs: jax.Array, weights: jax.Array) -> jax.Array:
            places = jnp.where(kept, inputs, self.inputs + np.arange(self.longest, dtype=np.int32))
            zeros = jnp.zeros(self.inputs, dtype)
            return zeros.at[places].set(weights.astype(dtype), mode="drop", unique_indices=True)

        return jax.vmap(scatter)(*self._padded(arrays, first))

    def take(self, arrays: Arrays, output: jax.Array) -> jax.Array:
        offsets = jax.lax.dynamic_slice_in_dim(arrays.offsets, output, 2)
        return self.unpack(arrays._replace(offsets=offsets), np.float32, output)[0]

    def _padded(self, arrays: Arrays, first: Any = 0) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each output's entries as (outputs, longest): which are real, their inputs and weights.

        The offsets may be those of the outputs from `first` on.
        """
        starts = arrays.offsets[:-1, None]
        places = jnp.arange(self.longest, dtype=np.int32)[None]
        at = starts + places
        kept = at < arrays.offsets[1:, None]
        scales = arrays.scales
        if scales is not None:
            outputs = first + jnp.arange(len(starts), dtype=np.int32)[:, None]
            scales = _read(scales, _scale_index(outputs, starts, places))
        weights = _Places(kept, at, scales).weights(arrays.values)
        return kept, _read(arrays.positions, at).astype(np.int32), weights


def _scale_index(output: Any, offset: Any, place: Any) -> Any:
    """In CSR, where the scale is of the value that comes `place` after its output's `offset`."""
    return offset // SCALE_RUN + output + place // SCALE_RUN


def _count(bits: jax.Array) -> jax.Array:
    return jax.lax.population_count(bits).astype(np.int32)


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


def to_int8(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Int8 values and their scales, one for each run of `counts` values."""
    values = values.astype(np.float32, copy=False)
    runs = counts.ravel()
    largest = np.zeros(runs.shape, np.float32)
    starts = runs.cumsum() - runs
    largest[runs > 0] = np.maximum.reduceat(abs(values), starts[runs > 0])
    if not np.isfinite(largest).all():
        raise InputError(
            "The weight keeps a NaN or an infinity, which int8 cannot hold. "
            "Fix the weight, or choose a floating dtype."
        )
    scales = np.maximum(largest / 127, np.finfo(np.float32).tiny)
    quantized = np.rint(values / scales.repeat(runs)).astype(np.int8)
    return quantized, scales.reshape(counts.shape)
