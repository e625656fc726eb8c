"""Clear errors for an optimizer that takes a weight's indices for weights."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

_REMEDY = (
    "Put the whole optimizer, with its clipping and its wrappers, inside js.sparsify: "
    "tx = js.sparsify(optax.chain(...)). In code of your own, use js.map_values in place of "
    "jax.tree.map."
)


class _NoGradient(np.ndarray):
    """JAX's `float0` gradient of an integer array. Arithmetic on it fails with the cause."""

    def __array_ufunc__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"This treats the indices of a sparse weight as weights. {_REMEDY}")

    __jax_array__ = __array_ufunc__
    real = property(__array_ufunc__)  # type: ignore[assignment]  # Where optax's norms start.


def guarded(array: Any, owner: str) -> Any:
    """What a weight keeps for one of its integer arrays, when it is built or unflattened."""
    dtype = getattr(array, "dtype", None)
    if not isinstance(dtype, np.dtype) or not getattr(array, "shape", ()):
        return array  # A sharding, a label or a norm.
    if dtype == jax.float0 and isinstance(array, np.ndarray | jax.Array):
        return np.zeros(array.shape, jax.float0).view(_NoGradient)
    if jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(
            f"The indices of a {owner} have become {dtype}, which would corrupt them. {_REMEDY}"
        )
    return array
