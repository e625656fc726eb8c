"""Reading and checking the calibration data."""

import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.ir.trace import Skeleton, is_array


class Batch(NamedTuple):
    """One batch, and which of its tokens are real.

    Attributes:
        valid: A mask for some of the batch's keys, or under None one for all of it.
    """

    data: Any
    valid: Mapping[Hashable, np.ndarray]

    def arrays(self) -> list[tuple[str, Hashable]]:
        """The name of each of its arrays, and the key that its mask would have."""
        return [
            (f"batch{jax.tree_util.keystr(keys)}", None if None in self.valid else keys[0].key)
            for keys in Skeleton.split(self.data)[1].places()
        ]

    def signature(self) -> Hashable:
        """Equal for batches that share a program."""
        arrays, skeleton = Skeleton.split(self.data)
        shapes = frozenset((key, mask.shape) for key, mask in self.valid.items())
        return skeleton, tuple(map(jax.typeof, arrays)), shapes


def read_batches(batches: Iterable[Any], valid: Callable[[Any], Any] | None) -> list[Batch]:
    """Goes through the batches once."""
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches is a {type(batches).__name__}, but it must be a list or an iterator of "
            "batches. For a single one, give [batch]."
        )
    if valid is not None and not callable(valid):
        raise TypeError(
            f"valid is a {type(valid).__name__}, but it must be a function from a batch to a bool "
            "array, such as `lambda ids: ids != pad`."
        )
    result = []
    for data in batches:
        data = _checked_batch(jax.tree.map(_own_copy, data))
        result.append(Batch(data, {} if valid is None else _masks(valid(data), data)))
    if not result:
        raise ValueError(
            "batches is empty, so there is nothing to calibrate on. If it is a generator, it may "
            "have been used up: make a new one."
        )
    if valid and not any(mask.any() for batch in result for mask in batch.valid.values()):
        raise ValueError("valid marks no token of any batch. It must be True at the real tokens.")
    return result


def _own_copy(leaf: Any) -> Any:
    """A loader may fill the same buffer again, and give another library's tensors."""
    is_foreign = hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array)
    return np.asarray(leaf).copy() if is_foreign else leaf


def _checked_batch(data: Any) -> Any:
    arrays, skeleton = Skeleton.split(data)
    for _, _, leaf in skeleton.settings:
        if not isinstance(leaf, Hashable):
            what = "an array of text or objects" if isinstance(leaf, np.ndarray) else type(leaf)
            raise TypeError(
                f"A batch holds {what}, which JAX cannot trace. Give only what fn reads, as arrays "
                "in plain dicts, tuples or lists."
            )
    if not any(map(is_array, arrays)):
        raise TypeError(
            f"A batch holds no array: {reprlib.repr(data)}. Tokenise any text, and turn lists of "
            "numbers into arrays with np.asarray."
        )
    return data


def _masks(valid: Any, data: Any) -> dict[Hashable, np.ndarray]:
    if not isinstance(valid, Mapping):
        return {None: _checked_valid(valid)}
    keys = list(data) if isinstance(data, Mapping) else []
    if not valid or any(key not in keys for key in valid):
        has = f"the keys {keys}" if keys else f"no keys, being a {type(data).__name__}"
        raise ValueError(
            f"valid(batch) gave masks for {list(valid)}, but the batch has {has}. Make the batch a "
            "dict, and return a mask under the key of each input that has padding."
        )
    return {key: _checked_valid(mask) for key, mask in valid.items()}


def _checked_valid(valid: Any) -> np.ndarray:
    valid = np.asarray(valid)
    if valid.dtype != bool and not (valid.dtype.kind in "iuf" and np.isin(valid, (0, 1)).all()):
        raise TypeError(
            f"valid(batch) gave {valid.dtype} values that are not all 0 or 1. Return a bool array "
            "that is True at the real tokens, such as `ids != pad`."
        )
    return valid.astype(bool)
