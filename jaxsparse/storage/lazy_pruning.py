"""Pruning tensors as they are written, so that only one is in memory at a time."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxsparse.core.host import as_unsigned
from jaxsparse.storage.streams import BOOL, LazyArray, in_memory

MakeMask = Callable[[np.ndarray], Any]
"""From a weight, its mask."""


def masked(tensor: LazyArray, mask: LazyArray) -> LazyArray:
    """A tensor with +0.0 outside its mask."""

    def read(start: int, stop: int) -> np.ndarray:
        bits = as_unsigned(tensor.read(start, stop))
        return (bits * mask.read(start, stop)).view(tensor.dtype)

    return dataclasses.replace(tensor, read=read)


def lazy_masks(
    tensors: Mapping[str, LazyArray], makers: Mapping[str, MakeMask]
) -> dict[str, LazyArray]:
    """The masks that the makers give."""
    masks = {}
    for name, make_mask in makers.items():
        make = functools.partial(_mask_of, name, tensors[name], make_mask)
        masks[name] = _made_when_read(tensors[name].shape, BOOL, make)
    return masks


def lazy_pruned(
    tensors: Mapping[str, LazyArray], makers: Mapping[str, MakeMask]
) -> dict[str, LazyArray]:
    """The tensors that have a maker, pruned by its mask."""
    pruned = {}
    for name, make_mask in makers.items():
        tensor = tensors[name]
        make = functools.partial(_pruned, name, tensor, make_mask)
        pruned[name] = _made_when_read(tensor.shape, tensor.dtype, make)
    return pruned


def _mask_of(name: str, tensor: LazyArray, make_mask: MakeMask) -> LazyArray:
    return in_memory(name, np.asarray(make_mask(tensor.load())))


def _pruned(name: str, tensor: LazyArray, make_mask: MakeMask) -> LazyArray:
    loaded = in_memory(name, tensor.load())  # The file is read once, for the mask and the values.
    return masked(loaded, _mask_of(name, loaded, make_mask))


def _made_when_read(
    shape: tuple[int, ...], dtype: np.dtype, make: Callable[[], LazyArray]
) -> LazyArray:
    """An array that is made when it is first read, and forgotten when its end is."""
    cached = functools.cache(make)

    def read(start: int, stop: int) -> np.ndarray:
        array = cached()
        if stop == array.size:
            cached.cache_clear()
        return array.read(start, stop)

    return LazyArray(shape, dtype, read)
