"""Optax transformations that keep weights sparse, and the methods that change their masks."""

from jaxsparse.training.holders import MaskHolder, get_masks, set_masks
from jaxsparse.training.method import Method, Snapshot
from jaxsparse.training.metrics import mask_metrics
from jaxsparse.training.transforms import MaskUpdatesState, SparsifyState, mask_updates, sparsify

__all__ = [
    "MaskHolder",
    "MaskUpdatesState",
    "Method",
    "Snapshot",
    "SparsifyState",
    "get_masks",
    "mask_metrics",
    "mask_updates",
    "set_masks",
    "sparsify",
]
