"""Checks of the numbers that users pass as options."""

import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.sharding import is_traced

_LAST_STEP = 2**31 - 2  # Steps are counted in int32, like those of optax.


def check_steps(name: str, value: Any, least: int = 0) -> None:
    """Requires a whole number of steps, `least` or more."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{name} is {value!r}, but it counts steps and so must be a Python int. "
            "Round it, as in int(0.7 * total_steps)."
        )
    if not least <= int(value) <= _LAST_STEP:
        raise ValueError(
            f"{name} is {value}, but it counts steps and must lie between {least} and {_LAST_STEP}."
        )


def check_span(begin: Any, end: Any) -> None:
    """Requires `0 <= begin <= end`."""
    check_steps("begin", begin)
    check_steps("end", end)
    if end < begin:
        raise ValueError(
            f"end ({end}) lies before begin ({begin}). Both are step numbers counted from the "
            "start of training, not durations: pass end >= begin."
        )


def check_fraction(name: str, value: Any) -> None:
    """Requires a number in [0, 1]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, but it must be a Python number in [0, 1].")
    if not 0 <= float(value) <= 1:
        hint = f" For {value}% pass {float(value) / 100:g}." if 1 < float(value) <= 100 else ""
        raise ValueError(f"{name} is {value}, but it is a fraction and must lie in [0, 1].{hint}")


def check_key(key: Any, needed_by: str | None) -> None:
    """Requires one PRNG key, or None if nothing needs a key."""
    if key is None:
        if needed_by:
            raise ValueError(f"{needed_by} needs a key and has none. Pass key=jax.random.key(0).")
        return
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = shape == () and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    raw = dtype == jnp.uint32 and len(key.shape) == 1
    if not (typed or raw):
        raise TypeError(f"key is {key!r}, which is not one PRNG key. Pass jax.random.key(seed).")


def checked_sparsity(pattern: str, sparsity: Any) -> float:
    """A sparsity as a float in [0, 1]."""
    if is_traced(sparsity):
        raise TypeError(
            f"{pattern} got a traced sparsity, but counts are worked out exactly on the host. "
            "Give a Python number; for a sparsity that rises during training, use js.Gradual."
        )
    if isinstance(sparsity, np.ndarray | jax.Array) and sparsity.ndim == 0:
        sparsity = sparsity.item()
    if isinstance(sparsity, bool) or not isinstance(sparsity, numbers.Real):
        raise TypeError(f"{pattern} got sparsity={sparsity!r}. Give a number from 0 to 1.")
    share = float(sparsity)
    if not 0 <= share <= 1:
        remedy = f"For {share:g}%, give {share / 100:g}." if 1 < share <= 100 else "Give one."
        raise ValueError(
            f"{pattern} got sparsity={sparsity}, which is not a fraction from 0 to 1. {remedy}"
        )
    return share


def checked_size(pattern: str, name: str, value: Any) -> int:
    """A positive integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{pattern} got {name}={value!r}. Give a positive integer.")
    if operator.index(value) < 1:
        raise ValueError(f"{pattern} got {name}={value}, which is less than 1. Give 1 or more.")
    return operator.index(value)


def check_number(name: str, value: Any, most: float = math.inf) -> None:
    """Requires one finite number from 0 to `most`. A traced one is taken on trust."""
    is_scalar_array = isinstance(value, jax.Array | np.ndarray) and value.ndim == 0
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or is_scalar_array):
        raise TypeError(f"{name} is {value!r}, but it must be one number.")
    if isinstance(value, jax.core.Tracer):
        return
    if not (0 <= float(value) <= most and math.isfinite(value)):
        bounds = "finite and not negative" if most == math.inf else f"between 0 and {most}"
        raise ValueError(f"{name} is {value}, but it must be {bounds}.")


def check_positive(solver: str, name: str, value: Any) -> None:
    """Refuses a setting that is not a finite number above zero."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < value < math.inf:
        raise ValueError(f"{solver} got {name}={value!r}. Give a number above 0.")
