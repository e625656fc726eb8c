"""Masks that the user made."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxsparse.masks.apply import Masks
from jaxsparse.masks.registry import Registry
from jaxsparse.training.method import Method


@dataclasses.dataclass(frozen=True, eq=False)
class Fixed(Method):
    """Starts from given masks, and never changes them."""

    masks: Masks = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.masks, Mapping):
            raise TypeError(
                f"Expected masks, a flat dict {{path: bool array}}, but got a "
                f"{type(self.masks).__name__}. Make masks with `params, masks = js.prune(params, "
                "spec)`; to prune during training, give sparsify a method such as "
                "js.Gradual(spec, end=...) or js.STE(spec)."
            )
        object.__setattr__(self, "masks", dict(self.masks))

    def init_masks(self, params: Any, registry: Registry) -> Masks:
        return self.masks

    def due(self, step: jax.Array) -> ArrayLike:
        return False
