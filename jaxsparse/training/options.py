"""Checks of a method's options, so that a mistake is refused when the method is built."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp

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
