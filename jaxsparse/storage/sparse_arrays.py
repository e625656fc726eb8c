"""Pruned weights as the arrays of `jax.experimental.sparse`."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.dtypes import jax_keeps
from jaxsparse.core.errors import InputError
from jaxsparse.storage import bits
from jaxsparse.storage.compression import survivors
from jaxsparse.storage.streams import in_memory

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR


def to_bcoo(weight: Any, mask: Any = None) -> "BCOO":
    """A pruned array in coordinate form, with sorted and unique indices.

    The result's size depends on the values, so convert outside `jax.jit` and pass it in.

    Args:
        weight: The array, zero wherever it is pruned.
        mask: The entries to store, packed or not; by default the non-zeros. With a mask, a kept
            weight that happens to be zero keeps its place.

    Example:
        >>> js.to_bcoo(jnp.array([[0.0, 2.0], [3.0, 0.0]])) @ jnp.ones(2)
        Array([2., 3.], dtype=float32)
    """
    from jax.experimental.sparse import BCOO  # Slow to import, and seldom needed.

    values, keep = _entries(weight, mask)
    buffers = (values, _indices(np.argwhere(keep)))
    return BCOO(buffers, shape=keep.shape, indices_sorted=True, unique_indices=True)


def to_bcsr(weight: Any, mask: Any = None) -> "BCSR":
    """A pruned matrix in compressed-row form. The arguments are those of `to_bcoo`.

    Example:
        >>> js.to_bcsr(jnp.array([[0.0, 2.0], [3.0, 4.0]])).indptr
        Array([0, 1, 3], dtype=int32)
    """
    from jax.experimental.sparse import BCSR

    if np.ndim(weight) != 2:
        raise InputError(
            f"BCSR is for matrices, but the weight has the shape {np.shape(weight)}. "
            "Reshape it, or use `js.to_bcoo`."
        )
    values, keep = _entries(weight, mask)
    starts = np.cumulative_sum(np.count_nonzero(keep, axis=1), include_initial=True)
    buffers = (values, _indices(np.nonzero(keep)[1]), _indices(starts))
    return BCSR(buffers, shape=keep.shape, indices_sorted=True, unique_indices=True)


def _entries(weight: Any, mask: Any) -> tuple[jax.Array, np.ndarray]:
    """The values to store, in row-major order, and where they are."""
    dense = in_memory("weight", weight).load()
    if not jax_keeps(dense.dtype):
        raise InputError(f"JAX would narrow {dense.dtype}. Turn on `jax_enable_x64`, or cast.")
    keep = dense != 0 if mask is None else bits.from_memory("mask", mask).load()
    if keep.shape != dense.shape:
        raise InputError(f"The mask has the shape {keep.shape}, but the weight has {dense.shape}.")
    return jnp.asarray(survivors("weight", dense.reshape(-1), keep.reshape(-1))), keep


def _indices(indices: np.ndarray) -> jax.Array:
    if indices.max(initial=0) <= np.iinfo(np.int32).max:
        return jnp.asarray(indices.astype(np.int32))
    if not jax_keeps(np.int64):
        raise InputError("The indices need 64 bits. Turn on `jax_enable_x64`, or split the weight.")
    return jnp.asarray(indices)
