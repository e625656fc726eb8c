"""Which format a mask is packed in."""

import math
from collections.abc import Callable

import numpy as np

from jaxsparse.sparse.block_format import Blocks
from jaxsparse.sparse.blocks import block_shape
from jaxsparse.sparse.formats import CSR, CSR_DENSITY, SLACK, TILE_INPUTS, TILE_OUTPUTS, Bitmask

_LEAST_BLOCK = 32  # With smaller sides, gathering x takes more time and memory than blocks save.
_MOST_BLOCKS = 0.75  # The share of its blocks that the fullest block of outputs may keep.

Format = Bitmask | CSR | Blocks
FORMATS: dict[str, Callable[..., Format]] = {"bitmask": Bitmask, "CSR": CSR, "blocks": Blocks}


def capacity_for(format: Format, kept: int) -> int:
    """The length of `values` for a matrix that keeps so many weights."""
    return math.prod(format.shape) if isinstance(format, Blocks) else kept + SLACK


def uses_csr(inputs: int, density: float) -> bool:
    """Whether a weight is packed as CSR, whose indices have 16 bits."""
    return density <= CSR_DENSITY and inputs <= 2**16


def choose_format(masks: np.ndarray, *, plain_jax: bool) -> Format:
    """The format for masks of shape (..., outputs, inputs)."""
    outputs, inputs = masks.shape[-2:]
    blocks = _as_blocks(masks) if plain_jax else None
    if blocks is not None:
        return blocks
    if not uses_csr(inputs, np.count_nonzero(masks) / masks.size):
        return Bitmask(outputs, inputs, _per_word(masks))
    # Rounded up, so that like layers mostly share a type and a compiled program.
    return CSR(outputs, inputs, int(masks.sum(-1).max()) // 8 * 8 + 8)


def _as_blocks(masks: np.ndarray) -> Blocks | None:
    """The block format, if the masks are made of large blocks and its padding leaves a saving."""
    outputs, inputs = masks.shape[-2:]
    block_inputs, block_outputs = block_shape(masks)
    if min(block_inputs, block_outputs) < _LEAST_BLOCK:
        return None
    counts = masks[..., ::block_outputs, ::block_inputs].sum(-1)
    longest = int(counts.max())
    if longest * block_inputs > _MOST_BLOCKS * inputs:
        return None
    return Blocks(outputs, inputs, block_outputs, block_inputs, longest)


def _per_word(masks: np.ndarray) -> int | None:
    if masks.shape[-2] % TILE_OUTPUTS or masks.shape[-1] % TILE_INPUTS:
        return None  # The padding has no bits set.
    words = masks.reshape(*masks.shape[:-1], -1, 32)
    count = words[(0,) * masks.ndim].sum()
    first_output = words[..., 0, :, :]  # It alone rules out most other masks.
    for part in (first_output, words):
        if (part.sum(-1, dtype=np.uint8) != count).any():
            return None
    return int(count)
