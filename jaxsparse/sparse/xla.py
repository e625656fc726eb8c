"""Sparse products in plain JAX: the path on accelerators, and wherever the kernels are missing."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.sparse.formats import Arrays, Format

FUSED_ROWS = 4
"""Up to this many rows, a product reads the packed arrays and builds no dense matrix."""


def product(format: Format, x: jax.Array, arrays: Arrays) -> jax.Array:
    """Multiplies x (..., inputs) by the shards of one layer: (..., shards, outputs) in float32."""
    rows = math.prod(x.shape[:-1])
    if isinstance(rows, int) and 0 < rows <= FUSED_ROWS:  # It may be a symbol, in `jax.export`.
        flat = x.reshape(rows, format.inputs).astype(np.float32)
        y = jax.vmap(format.multiply, (0, None), 1)(arrays, flat)
        return y.reshape(x.shape[:-1] + y.shape[1:])
    # Unpacking does not depend on x, so XLA would be free to unpack every layer at the start.
    x, arrays = jax.lax.optimization_barrier((x, arrays))
    return dense_product(format, x, arrays)


def dense_product(format: Format, x: jax.Array, arrays: Arrays) -> jax.Array:
    """The same, by way of the dense matrix."""
    dtype = x.dtype if arrays.values.dtype in (x.dtype, np.int8) else np.float32
    dense = jax.vmap(lambda shard: format.unpack(shard, dtype))(arrays)
    return jnp.einsum("...i,soi->...so", x.astype(dtype), dense, preferred_element_type=np.float32)
