"""Dtypes by the names that frameworks give them, and casts that do not ruin values."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsparse.core.errors import InputError

_NAMES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(name for name in dir(jnp) if name.startswith(("float4_", "float6_", "float8_"))),
]
_SHORT_NAMES = {
    "bf16": "bfloat16",
    "half": "float16",
    "double": "float64",
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **{f"{prefix}8_e4m3": "float8_e4m3fn" for prefix in ("f", "fp")},
    **{f"{prefix}8_e5m2": "float8_e5m2" for prefix in ("f", "fp")},
}


def parse_dtype(dtype: DTypeLike) -> np.dtype:
    """A dtype from itself or its name: `"BFloat16"`, `"FP16"`, `"paddle.float8_e4m3fn"`."""
    if not isinstance(dtype, str):
        return np.dtype(dtype)
    name = dtype.strip().lower().rpartition(".")[2]
    name = _SHORT_NAMES.get(name, name)
    if name not in _NAMES:
        close = [known for known in _NAMES if known.startswith(name.replace("fp", "float"))]
        raise InputError(f"{dtype!r} does not name one dtype. Use {', '.join(close or _NAMES)}.")
    return np.dtype(getattr(jnp, name))


def refuse_foreign_arrays(leaves: Mapping[str, Any]) -> None:
    """Refuses the tensors of other libraries, which JAX would take for settings or fail on."""
    for path, leaf in leaves.items():
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | jax.Ref | type):
            continue
        if hasattr(leaf, "shape") and not isinstance(getattr(leaf, "dtype", bool), np.dtype | type):
            raise TypeError(
                f"The leaf {path!r} is a {type(leaf).__name__}, not a JAX or NumPy array. For "
                "Keras, pass {v.path: v.value for v in model.trainable_variables}. Convert a "
                "PyTorch or TensorFlow tensor with .numpy()."
            )


def is_floating(dtype: Any) -> bool:
    """Whether `dtype` is a real floating type, bfloat16 and float8 included."""
    return jnp.issubdtype(dtype, jnp.floating)


def wide_dtype(array: Any) -> np.dtype:
    """At least float32: a long sum in half precision soon stops growing."""
    return np.dtype(array.dtype if array.dtype.itemsize >= 4 else np.float32)


def jax_keeps(dtype: DTypeLike) -> bool:
    """Whether JAX holds `dtype` as it is. Unless `jax_enable_x64` is on, it stops at 32 bits."""
    return jax.dtypes.canonicalize_dtype(dtype) == dtype


def cast_checked(name: str, array: Any, dtype: np.dtype) -> Any:
    """Casts a NumPy or JAX array. Floats may be rounded, but no value may overflow or wrap."""
    if array.dtype == dtype:
        return array
    if jnp.issubdtype(array.dtype, jnp.complexfloating) and not jnp.issubdtype(
        dtype, jnp.complexfloating
    ):
        raise InputError(f"{name!r} is complex, and {dtype} would lose its imaginary part.")
    if array.dtype == np.uint16 and is_floating(dtype):
        raise InputError(
            f"{name!r} is uint16, in which Paddle keeps the bits of bfloat16, so a cast to {dtype} "
            "could ruin it. Use `.view(jnp.bfloat16)` on such bits, and `.astype` on whole numbers."
        )
    if isinstance(array, jax.Array) and not jax_keeps(dtype):
        array = np.asarray(array)
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        ruined = _ruined(array, result)
    if not isinstance(ruined, jax.core.Tracer) and ruined.any():
        raise InputError(
            f"{name!r} has values that {dtype} cannot hold ({int(ruined.sum())} of {array.size}). "
            "Rescale them, or choose a wider dtype."
        )
    return result


def _ruined(array: Any, result: Any) -> Any:
    """Where a cast did more than round a float."""
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    xp = jnp if isinstance(array, jax.Array) else np
    ruined = (xp.isinf(array) != xp.isinf(result)) | (xp.isnan(array) != xp.isnan(result))
    limits = jnp.finfo(result.dtype)
    if limits.bits < 8:  # These have no infinity or NaN: they stop at their largest value.
        ruined |= abs(array.astype(np.float32)) > float(limits.max) * (1 + float(limits.eps) / 2)
    return ruined
