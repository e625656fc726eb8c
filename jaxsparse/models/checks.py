"""Errors for token ids that a model does not have, and for results that are not numbers."""

from typing import Any

import jax
import numpy as np

from jaxsparse.core.dtypes import is_floating
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import some
from jaxsparse.core.paths import PyTree, flatten


def check_ids(ids: np.ndarray, vocab: int) -> None:
    """Refuses ids outside the vocabulary, which JAX would read as other tokens or as NaN."""
    outside = ids[(ids < 0) | (ids >= vocab)]
    if outside.size:
        raise InputError(
            f"The token id {outside[0]} is outside the model's vocabulary, 0 to {vocab - 1}. Use "
            "the model's own tokenizer, and no padding or label ids such as -100."
        )


def as_windows(name: str, value: Any) -> np.ndarray:
    """The argument of this name, which must be token ids as `(count, length)`."""
    windows = np.asarray(value)
    has_a_window = windows.ndim == 2 and len(windows) > 0 and windows.shape[1] >= 2
    if not has_a_window or windows.dtype.kind not in "iu":
        raise InputError(
            f"{name} is {windows.dtype} of shape {windows.shape}. Give token ids as (count, "
            "length), with at least one window of two tokens."
        )
    return windows


def damaged_weights(params: PyTree) -> list[str]:
    """The paths of the params that hold NaN or infinity."""
    paths = []
    for path, leaf in flatten(params).items():
        is_array = isinstance(leaf, jax.Array | np.ndarray)
        if is_array and is_floating(leaf.dtype) and not np.isfinite(np.asarray(leaf)).all():
            paths.append(path)
    return paths


def not_finite(params: PyTree) -> InputError:
    """The error for a model that gave NaN, with the weights that are to blame."""
    paths = damaged_weights(params)
    if paths:
        return InputError(
            f"The model gives NaN, as there is NaN or infinity in {some(paths)}. Go back to an "
            "earlier checkpoint."
        )
    return InputError(
        "The model gives NaN, although its weights are finite. Its activations may overflow: look "
        "for huge weights, and check the config's epsilon and rope_theta."
    )
