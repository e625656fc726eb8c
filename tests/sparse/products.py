"""Random weights, and their products by NumPy in float64."""

import jax.numpy as jnp
import numpy as np

DTYPES = ["float32", "bfloat16", "float16", "int8"]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def pruned(*shape, density, seed=0):
    """A weight with zeros in it, and with an empty row and an empty column unless it is full."""
    mask = np.random.default_rng([seed, 1, *shape]).random(shape) < density
    if density < 1 and min(shape[-2:]) > 2:
        mask[..., 1, :] = mask[..., 2] = False
    return normal(*shape, seed=seed + 1) * mask


def assert_product(y, x, dense, dtype="float32"):
    """Within float32's rounding of the sums and, for int8, half a step of each kept weight."""
    stored = dense if dtype == "int8" else dense.astype(jnp.dtype(dtype))
    x, stored = np.asarray(x, np.float64), np.asarray(stored, np.float64)
    expected = x @ stored
    allowed = 1e-5 * (abs(x) @ abs(stored)) + float(jnp.finfo(y.dtype).eps) * abs(expected)
    if dtype == "int8":
        allowed += abs(x) @ ((stored != 0) * abs(stored).max(-2, keepdims=True) / 254)
    assert y.shape == expected.shape
    np.testing.assert_array_less(abs(np.asarray(y, np.float64) - expected), allowed + 1e-30)
