"""Checks of what users pass: options, masks, and arrays that must be finite or concrete.

Each takes a name and a value, and raises "<name> is <value>, but it must be …", or the like.
"""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.sharding import is_traced


def check_integer(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Returns `value` as an int from `least` to `most`."""
    wanted = (
        f"an integer, {least} or more" if most == math.inf else f"an integer from {least} to {most}"
    )
    remedy = "Round it with int()." if isinstance(value, float) else ""
    number = _python_number(name, value, numbers.Integral, wanted, remedy)
    if not least <= number <= most:
        raise InputError(_message(name, number, wanted))
    return int(number)


def check_fraction(name: str, value: Any) -> float:
    """Returns `value` as a float from 0 to 1."""
    wanted = "a fraction from 0 to 1"
    number = float(_python_number(name, value, numbers.Real, wanted))
    if not 0 <= number <= 1:
        remedy = f"For {number:g}%, give {number / 100:g}." if 1 < number <= 100 else ""
        raise InputError(_message(name, value, wanted, remedy))
    return number


def check_positive(name: str, value: Any) -> float:
    """Returns `value` as a finite float above 0."""
    wanted = "a finite number above 0"
    number = float(_python_number(name, value, numbers.Real, wanted))
    if not 0 < number < math.inf:
        raise InputError(_message(name, value, wanted))
    return number


def check_number(name: str, value: Any, most: float = math.inf) -> None:
    """Requires one finite number from 0 to `most`. A traced one is taken on trust."""
    if isinstance(value, jax.core.Tracer) and value.ndim == 0:
        return
    wanted = "a finite number, 0 or more" if most == math.inf else f"a number from 0 to {most}"
    number = _python_number(name, value, numbers.Real, wanted)
    if not (0 <= number <= most and math.isfinite(number)):
        raise InputError(_message(name, number, wanted))


def check_key(key: Any, needed_by: str | None) -> None:
    """Requires one PRNG key, or None if nothing needs a key."""
    if key is None:
        if needed_by:
            raise InputError(f"{needed_by} needs a key and has none. Give key=jax.random.key(0).")
        return
    dtype = getattr(key, "dtype", None)
    shape = getattr(key, "shape", None)
    typed = shape == () and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    raw = dtype == jnp.uint32 and len(key.shape) == 1
    if not (typed or raw):
        raise TypeError(_message("key", key, "one PRNG key", "Give jax.random.key(seed)."))


def check_mask(name: str, mask: Any, shape: tuple[int, ...]) -> None:
    """Requires a bool array of this shape."""
    if not hasattr(mask, "dtype"):
        found = f"a {type(mask).__name__}"
    elif str(mask.dtype) != "bool" or tuple(mask.shape) != tuple(shape):
        found = f"{mask.dtype}{list(mask.shape)}"
    else:
        return
    raise InputError(
        f"{name} is {found}, but it must be a mask of the weight's shape: bool{list(shape)}, True "
        "where a weight is kept."
    )


def check_outside_jit(name: str, tree: Any, remedy: str = "Call it outside jit.") -> None:
    """Refuses traced arrays, for the function `name` that needs their values."""
    if is_traced(tree):
        raise TypeError(f"{name} needs the values of its arrays, but they are traced. {remedy}")


def check_finite(name: str, array: Any, consequence: str) -> None:
    """Refuses NaN and infinity. A traced array is taken on trust."""
    if not is_traced(array) and not is_finite(array):
        raise InputError(f"{name} holds NaN or infinity, so {consequence}")


def is_finite(array: Any) -> bool:
    """Whether a concrete array has neither NaN nor infinity. A NumPy array stays on the host."""
    if not isinstance(array, jax.Array):
        return bool(np.isfinite(array).all())
    with jax.ensure_compile_time_eval():
        return bool(_all_finite(array))


@jax.jit
def _all_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def _python_number(name: str, value: Any, kind: type, wanted: str, remedy: str = "") -> Any:
    """The number in `value`, which may be a scalar array, if it is of this kind."""
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{name} is traced, but it must be {wanted}, known before tracing. Give a Python "
                "number. For a sparsity that rises during training, use js.Gradual."
            )
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(_message(name, value, wanted, remedy))
    return value


def _message(name: str, value: Any, wanted: str, remedy: str = "") -> str:
    return f"{name} is {value!r}, but it must be {wanted}. {remedy}".rstrip()
