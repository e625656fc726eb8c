"""Sparse matmuls in plain JAX: the path on accelerators, and wherever the kernels are missing."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.sparse.block_format import Blocks
from jaxsparse.sparse.format_choice import Format
from jaxsparse.sparse.formats import CSR, Arrays

FUSED_ROWS = 4
"""Up to this many rows, a matmul reads the packed arrays and builds no dense matrix."""


def matmul(format: Format, x: jax.Array, arrays: Arrays) -> jax.Array:
    """Multiplies x (..., inputs) by the shards of one layer: (..., shards, outputs) in float32."""
    if _has_few_rows(x) and not isinstance(format, Blocks):
        return _packed_matmul(format, x, arrays)
    # Unpacking does not depend on x, so XLA would be free to unpack every layer at the start.
    x, arrays = jax.lax.optimization_barrier((x, arrays))
    if isinstance(format, Blocks):
        return _block_matmul(format, x, arrays)
    return _dense_matmul(format, x, arrays)


def differentiable_matmul(format: Format, x: jax.Array, arrays: Arrays) -> jax.Array:
    """The same, in the form whose derivatives cost the least."""
    if isinstance(format, Blocks):
        return _block_matmul(format, x, jax.vmap(format.without_padding)(arrays))
    if isinstance(format, CSR) and _has_few_rows(x):
        return _packed_matmul(format, x, arrays)
    return _dense_matmul(format, x, arrays)


def _has_few_rows(x: jax.Array) -> bool:
    rows = math.prod(x.shape[:-1])
    return isinstance(rows, int) and 0 < rows <= FUSED_ROWS  # It may be a symbol, in `jax.export`.


def _packed_matmul(format: Format, x: jax.Array, arrays: Arrays) -> jax.Array:
    flat = x.reshape(-1, format.inputs).astype(np.float32)
    y = jax.vmap(format.multiply, (0, None), 1)(arrays, flat)
    return y.reshape(x.shape[:-1] + y.shape[1:])


def _block_matmul(format: Blocks, x: jax.Array, arrays: Arrays) -> jax.Array:
    return jax.vmap(format.multiply, (0, None), -2)(arrays, x.astype(_matmul_dtype(x, arrays)))


def _dense_matmul(format: Format, x: jax.Array, arrays: Arrays) -> jax.Array:
    dtype = _matmul_dtype(x, arrays)
    dense = jax.vmap(lambda shard: format.unpack(shard, dtype))(arrays)
    return jnp.einsum("...i,soi->...so", x.astype(dtype), dense, preferred_element_type=np.float32)


def _matmul_dtype(x: jax.Array, arrays: Arrays) -> np.dtype:
    """That of x if it holds the weights. Scaled int8 values may be out of float16's range."""
    stored = arrays.values.dtype
    fits = stored == x.dtype or (stored == np.int8 and x.dtype == jnp.bfloat16)
    return x.dtype if fits else np.dtype(np.float32)
