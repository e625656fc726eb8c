"""Reading and checking the calibration data, and tracing the model for each shape of it."""

import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.ir.load import ALL_BUT_REMAT, ALL_CALLS
from jaxsparse.ir.model import AnalysedModel, analyse
from jaxsparse.ir.trace import Skeleton, is_array

TokenArrays = Mapping[Hashable, np.ndarray]
"""A flag for each token: an array for some of a batch's keys, or under None one for all of it."""


class Batch(NamedTuple):
    """One batch.

    Attributes:
        number: Its place among the batches as they were given.
        data: What `fn` takes.
        valid: Which of its tokens are real. It is empty if all are.
    """

    number: int
    data: Any
    valid: TokenArrays

    def signature(self) -> Hashable:
        """Equal for batches that share a program."""
        arrays, skeleton = Skeleton.split(self.data)
        shapes = frozenset((key, mask.shape) for key, mask in self.valid.items())
        return skeleton, tuple(map(jax.typeof, arrays)), shapes

    def distinct_masks(self) -> list[np.ndarray]:
        """The masks of `valid`, without repeats."""
        by_content = {(mask.shape, mask.tobytes()): mask for mask in self.valid.values()}
        return list(by_content.values())


class TracedBatches(NamedTuple):
    """Batches of one shape, and the one trace that they share.

    Attributes:
        batches: The batches.
        differentiable: The model with its remats and custom derivatives.
    """

    batches: list[Batch]
    differentiable: AnalysedModel

    @property
    def model(self) -> AnalysedModel:
        """The model without any calls, as calibration runs it."""
        return self.differentiable.inlined(ALL_CALLS)


def trace_batches(
    fn: Callable[..., Any],
    params: Any,
    batches: Iterable[Batch],
    first: AnalysedModel | None = None,
) -> list[TracedBatches]:
    """Traces the model once for each shape of batch, but for the `first` if that is given."""
    by_signature: dict[Hashable, list[Batch]] = {}
    for batch in batches:
        by_signature.setdefault(batch.signature(), []).append(batch)
    groups: list[TracedBatches] = []
    for alike in by_signature.values():
        if first is not None and not groups:
            model = first
        else:
            model = analyse(fn, params, alike[0].data, inline=ALL_BUT_REMAT)
        groups.append(TracedBatches(alike, model))
    return groups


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
    has_real_token = valid is None
    for number, data in enumerate(batches):
        data = jax.tree.map(_own_copy, data)
        _check_batch(data)
        masks = {}
        if valid is not None:
            for key, mask in _by_key(valid(data), data).items():
                masks[key] = _as_flags(mask)
                has_real_token |= bool(masks[key].any())
        result.append(Batch(number, data, masks))
    if not result:
        raise ValueError(
            "batches is empty, so there is nothing to calibrate on. If it is a generator, it may "
            "have been used up: make a new one."
        )
    if not has_real_token:
        raise ValueError("valid marks no token of any batch. It must be True at the real tokens.")
    return result


def real_tokens(masks: Sequence[Any], shape: tuple[int, ...], pooled: bool = False) -> list[Any]:
    """Those masks of a batch that fit an array of this shape, each ready to broadcast against it.

    A pooled row counts if any of its tokens is real. Without masks, all tokens are. `pooled`
    says that an array with the very shape of a mask has features, not tokens, along its last axis.
    """
    if not masks:
        return [np.ones((1,) * len(shape), bool)]
    fitting = [mask for mask in masks if mask.shape == shape[: mask.ndim]]
    if pooled:
        fitting = [mask for mask in fitting if mask.shape != shape]
    if not fitting:
        rank = max(len(shape) - 1, 0)
        for mask in masks:
            if mask.shape[:rank] == shape[:rank]:
                fitting.append(mask.any(axis=tuple(range(rank, mask.ndim))))
    return [mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)) for mask in fitting]


def _own_copy(leaf: Any) -> Any:
    """A loader may fill the same buffer again, and give another library's tensors."""
    is_foreign = hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array)
    return np.asarray(leaf).copy() if is_foreign else leaf


def _check_batch(data: Any) -> None:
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
            f"A batch holds no array: {reprlib.repr(data)}. Tokenize any text, and turn lists of "
            "numbers into arrays with np.asarray."
        )


def _by_key(given: Any, data: Any) -> Mapping[Hashable, Any]:
    if not isinstance(given, Mapping):
        return {None: given}
    keys = list(data) if isinstance(data, Mapping) else []
    if not given or any(key not in keys for key in given):
        has = f"the keys {keys}" if keys else f"no keys, being a {type(data).__name__}"
        raise ValueError(
            f"valid(batch) gave masks for {list(given)}, but the batch has {has}. Make the batch a "
            f"dict, and return the masks of each input's tokens under its key."
        )
    return given


def _as_flags(valid: Any) -> np.ndarray:
    valid = np.asarray(valid)
    if valid.dtype != bool and not (valid.dtype.kind in "iuf" and np.isin(valid, (0, 1)).all()):
        raise TypeError(
            f"valid(batch) gave {valid.dtype} values that are not all 0 or 1. Return a bool array "
            "that is True at the real tokens, such as `ids != pad`."
        )
    return valid.astype(bool)
