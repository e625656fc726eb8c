"""Optax transformations that keep weights sparse, and the methods that change their masks."""

from jaxsparse.training.methods.acdc import ACDC
from jaxsparse.training.methods.base import Method, Snapshot, StepResult
from jaxsparse.training.methods.gradual import Gradual
from jaxsparse.training.methods.regrowth import GSE, SET, RigL
from jaxsparse.training.methods.ste import STE
from jaxsparse.training.metrics import mask_metrics
from jaxsparse.training.state import MaskHolder, get_masks, set_masks
from jaxsparse.training.state_shardings import state_shardings
from jaxsparse.training.transforms import MaskUpdatesState, SparsifyState, mask_updates, sparsify

__all__ = [
    "ACDC",
    "GSE",
    "SET",
    "STE",
    "Gradual",
    "MaskHolder",
    "MaskUpdatesState",
    "Method",
    "RigL",
    "Snapshot",
    "SparsifyState",
    "StepResult",
    "get_masks",
    "mask_metrics",
    "mask_updates",
    "set_masks",
    "sparsify",
    "state_shardings",
]
