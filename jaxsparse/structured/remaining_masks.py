"""The masks that one rewrite hands on to the next."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.sharding import is_traced, place_like
from jaxsparse.ir.rewritten import Rewritten
from jaxsparse.masks.apply import Masks


def remaining_masks(earlier: Sequence[Rewritten], params: PyTree) -> dict[str, np.ndarray]:
    """The masks of the rewrite that made these params, on the host.

    A weight that has since been trained without its mask has none any more.
    """
    if not earlier:
        return {}
    leaves = flatten(params)
    masks = getattr(earlier[-1], "masks", {})
    host_masks = {path: np.asarray(mask) for path, mask in masks.items()}
    return {path: mask for path, mask in host_masks.items() if _still_holds(mask, leaves[path])}


def _still_holds(mask: np.ndarray, leaf: Any) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct) or is_traced(leaf):
        return True
    return not np.asarray(leaf)[~mask].any()


def placed(masks: Mapping[str, np.ndarray], leaves: Mapping[str, Any]) -> Masks:
    """Masks on the devices of their leaves."""
    return {path: jnp.asarray(place_like(mask, leaves[path])) for path, mask in masks.items()}
