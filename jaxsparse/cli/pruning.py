"""Magnitude pruning of tensors in files, with one of them in memory at a time."""

import functools
from collections.abc import Mapping

import numpy as np

from jaxsparse.cli.host_masks import magnitude_mask
from jaxsparse.cli.selection import Selection, on_device
from jaxsparse.core.selectors import exact
from jaxsparse.masks.make import make_masks
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Rule
from jaxsparse.storage.streams import BOOL, LazyArray, as_unsigned, in_memory


def masked(tensor: LazyArray, mask: LazyArray) -> LazyArray:
    """A tensor with +0.0 outside its mask."""

    def read(start: int, stop: int) -> np.ndarray:
        return (as_unsigned(tensor.read(start, stop)) * mask.read(start, stop)).view(tensor.dtype)

    return LazyArray(tensor.shape, tensor.dtype, read)


class Pruner:
    """Prunes a tensor when it is first read, and forgets it once its end has been."""

    def __init__(self, tensors: Mapping[str, LazyArray], selection: Selection) -> None:
        self._tensors = {name: tensors[name] for name in selection.layouts}
        self._selection = selection
        self._held: dict[str, tuple[LazyArray, LazyArray]] = {}

    def masks(self) -> dict[str, LazyArray]:
        """The masks of the selected tensors."""

        def read(name: str, start: int, stop: int) -> np.ndarray:
            return self._weight_and_mask(name, stop)[1].read(start, stop)

        return {
            name: LazyArray(tensor.shape, BOOL, functools.partial(read, name))
            for name, tensor in self._tensors.items()
        }

    def tensors(self) -> dict[str, LazyArray]:
        """The selected tensors, pruned."""

        def read(name: str, start: int, stop: int) -> np.ndarray:
            return masked(*self._weight_and_mask(name, stop)).read(start, stop)

        return {
            name: LazyArray(tensor.shape, tensor.dtype, functools.partial(read, name))
            for name, tensor in self._tensors.items()
        }

    def _weight_and_mask(self, name: str, stop: int) -> tuple[LazyArray, LazyArray]:
        if name not in self._held:
            weight = self._tensors[name].load()
            self._held[name] = in_memory(name, weight), in_memory(name, self._mask(name, weight))
        return self._held.pop(name) if stop == self._tensors[name].size else self._held[name]

    def _mask(self, name: str, weight: np.ndarray) -> np.ndarray:
        pattern, layout = self._selection.pattern, self._selection.layouts[name]
        if (mask := magnitude_mask(weight, pattern, layout)) is not None:
            return mask
        with on_device(weight) as array:
            rule = Rule(pattern, where=exact(name), layout=layout)
            return np.asarray(make_masks({name: array}, rule, registry=Registry())[name])
