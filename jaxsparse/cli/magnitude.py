"""Masks by magnitude, each made when its tensor is written."""

import functools
from collections.abc import Iterable

import jax
import numpy as np

from jaxsparse.core.selectors import exact
from jaxsparse.masks.make import make_masks
from jaxsparse.masks.plan import Target
from jaxsparse.masks.registry import Registry
from jaxsparse.storage.lazy_pruning import MakeMask


def magnitude_masks(targets: Iterable[Target]) -> dict[str, MakeMask]:
    """What makes the mask of each target, by its name."""
    return {target.path: functools.partial(_mask, target) for target in targets}


def _mask(target: Target, weight: np.ndarray) -> np.ndarray:
    registry = Registry().add(exact(target.path), target.layout, role="weight")
    with jax.enable_x64(weight.dtype == np.float64):  # Or it would be ranked in float32.
        masks = make_masks({target.path: weight}, target.pattern, registry=registry)
    return np.asarray(masks[target.path])
