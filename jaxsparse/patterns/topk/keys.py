"""Scores as integers in the same order, so that they can be compared and bisected exactly."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.host import as_unsigned


@dataclasses.dataclass(frozen=True)
class KeySpace:
    """The keys of one score dtype.

    From the bottom: entries that a prior has pruned, NaN, then every number, with both zeros at 0.

    Attributes:
        dtype: The integer dtype of the keys.
        limit: The key of infinity. Numbers lie within ±`limit`.
        binade: The count of keys over which they are linear in the score.
    """

    dtype: Any
    limit: int
    binade: int

    @property
    def pruned(self) -> Any:
        """The lowest key."""
        return self.dtype(-self.limit - 2)

    @property
    def beyond(self) -> Any:
        """One more than the highest key."""
        return self.dtype(self.limit + 1)


def key_space(dtype: Any) -> KeySpace:
    """The keys of scores of this dtype."""
    dtype = ranked_dtype(dtype)
    integer = np.int64 if dtype.itemsize == 8 else np.int32
    if not jnp.issubdtype(dtype, jnp.floating):
        return KeySpace(integer, np.iinfo(integer).max - 1, np.iinfo(integer).max)
    infinity = np.array(np.inf, dtype).view(f"int{8 * dtype.itemsize}")
    return KeySpace(integer, int(infinity), 2 ** jnp.finfo(dtype).nmant)


def order_keys(scores: jax.Array, prior: jax.Array | None = None) -> jax.Array:
    """The key of each score. It reads bits, since comparing floats may flush subnormals to zero.

    Integer scores within three of their dtype's limit tie with each other, to leave keys for NaN
    and for pruned entries.
    """
    space = key_space(scores.dtype)
    scores = scores.astype(ranked_dtype(scores.dtype))
    bits = lax.bitcast_convert_type(scores, jnp.dtype(f"int{8 * scores.dtype.itemsize}"))
    if jnp.issubdtype(scores.dtype, jnp.floating):
        size = bits.astype(space.dtype) & space.dtype(jnp.iinfo(bits.dtype).max)
        signed = lax.select(bits < 0, -size, size)
        keys = jnp.where(size > space.limit, space.dtype(-space.limit - 1), signed)
    elif jnp.issubdtype(scores.dtype, jnp.unsignedinteger):
        capped = jnp.minimum(scores, scores.dtype.type(2 * space.limit))
        keys = lax.bitcast_convert_type(capped, space.dtype) - space.limit
    else:
        keys = jnp.clip(bits, -space.limit, space.limit)
    return keys if prior is None else jnp.where(prior, keys, space.pruned)


def is_nonzero(array: Any) -> Any:
    """`array != 0`, with subnormal numbers counted on every device. NumPy arrays stay so."""
    if isinstance(array, np.ndarray):
        if array.dtype == bool:
            return array
        half = array.dtype in (jnp.float16, jnp.bfloat16)  # NumPy has no quick loop for these.
        return as_unsigned(array) & 0x7FFF != 0 if half else array != array.dtype.type(0)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return order_keys(array) != 0
    return array.astype(bool)


def common_dtype(dtypes: Iterable[Any]) -> np.dtype:
    """The dtype in which scores of several dtypes are ranked together."""
    distinct = set(map(np.dtype, dtypes))
    if len(distinct) == 1:
        return distinct.pop()
    return np.dtype(np.float64 if any(each.itemsize == 8 for each in distinct) else np.float32)


def ranked_dtype(dtype: Any) -> np.dtype:
    """The dtype, or one that holds its values exactly and has an infinity."""
    dtype = jnp.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"Scores of dtype {dtype} have no order. Rank their absolute values.")
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype if dtype.itemsize > 1 else jnp.dtype(jnp.bfloat16)
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)
