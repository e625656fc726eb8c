"""Masks over a tree of parameters."""

from jaxsparse.masks.applying import Masks, apply_masks, mask_tree, rebase
from jaxsparse.masks.packing import PackedMask
from jaxsparse.masks.registry import (
    Registry,
    default_registry,
    register,
    register_exclusion,
    registry_scope,
    reset_exclusions,
)

__all__ = [
    "Masks",
    "PackedMask",
    "Registry",
    "apply_masks",
    "default_registry",
    "mask_tree",
    "rebase",
    "register",
    "register_exclusion",
    "registry_scope",
    "reset_exclusions",
]
