"""Masks as an optimizer's state holds them: bools, or eight to a byte, placed like the weights."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.paths import nearest
from jaxsparse.core.sharding import copy_like
from jaxsparse.masks.packing import PackedMask, pack, unpack

Stored = jax.Array | PackedMask


def store(mask: Stored, weight: Any, *, packed: bool) -> Stored:
    """A copy of `mask` for a new state, so that donating the state spares the caller's mask."""
    placed = copy_like(unpack(mask), weight)
    return pack(placed, _packing_axis(placed.shape)) if packed else placed


def store_like(mask: Stored, old: Stored) -> Stored:
    """A copy of `mask` in the form and the sharding of `old`."""
    if not isinstance(old, PackedMask):
        return copy_like(unpack(mask), old)
    new = pack(copy_like(unpack(mask), unpack(old)), old.axis)
    return jax.tree.map(copy_like, new, old)


def check_replacement(new: Any, old: Mapping[str, Any], source: str) -> None:
    """Requires boolean masks with exactly the paths and shapes of `old`."""
    if not isinstance(new, Mapping):
        raise TypeError(
            f"{source} a {type(new).__name__}, but masks are a flat dict {{path: bool array}}."
        )
    for path, mask in new.items():
        if path not in old:
            raise ValueError(
                f"{source} a mask for {path!r}, for which the state holds none. "
                f"{nearest(str(path), old)} Paths are fixed by `init`: use "
                "js.rebase if the root differs, or build a new optimizer to mask other leaves."
            )
        if not isinstance(mask, PackedMask) and getattr(mask, "dtype", None) != np.bool_:
            kind = getattr(mask, "dtype", type(mask).__name__)
            raise TypeError(
                f"{source} a mask of type {kind} for {path!r}. A mask is a bool array, True "
                "where the weight is kept: convert it with `array != 0`."
            )
        if tuple(mask.shape) != tuple(old[path].shape):
            raise ValueError(
                f"{source} a mask of shape {tuple(mask.shape)} for {path!r}, but the state's has "
                f"shape {tuple(old[path].shape)}. Make the masks from the params being trained."
            )
    if missing := [path for path in old if path not in new]:
        raise ValueError(
            f"{source} no mask for {', '.join(map(repr, missing))}. Every mask of the state needs "
            "a successor: to change only some, use {**old_masks, **changed}."
        )


def _packing_axis(shape: tuple[int, ...]) -> int:
    """The axis that wastes the fewest bits and, among those, halves most often.

    The mesh has no say in it, so that a checkpoint can be restored on any other.
    """
    return max(range(len(shape)), key=lambda axis: _packing_merit(max(shape[axis], 1)))


def _packing_merit(size: int) -> tuple[float, int]:
    return -(-size % 8) / size, size & -size
