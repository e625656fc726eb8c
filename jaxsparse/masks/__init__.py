"""Masks over a tree of parameters."""

from jaxsparse.masks import scores
from jaxsparse.masks.applying import Masks, apply_masks, mask_tree, rebase
from jaxsparse.masks.checking import CheckResult, check
from jaxsparse.masks.executing import PruneContext
from jaxsparse.masks.making import make_masks, masks_from_zeros, prune
from jaxsparse.masks.packing import PackedMask
from jaxsparse.masks.plan import PruningWarning
from jaxsparse.masks.plotting import plot_sparsity
from jaxsparse.masks.registry import (
    Registry,
    default_registry,
    register,
    register_exclusion,
    registry_scope,
    reset_exclusions,
)
from jaxsparse.masks.report import Summary, summary
from jaxsparse.masks.rules import Rule, Spec
from jaxsparse.masks.sparsity import density

__all__ = [
    "CheckResult",
    "Masks",
    "PackedMask",
    "PruneContext",
    "PruningWarning",
    "Registry",
    "Rule",
    "Spec",
    "Summary",
    "apply_masks",
    "check",
    "default_registry",
    "density",
    "make_masks",
    "mask_tree",
    "masks_from_zeros",
    "plot_sparsity",
    "prune",
    "rebase",
    "register",
    "register_exclusion",
    "registry_scope",
    "reset_exclusions",
    "scores",
    "summary",
]
