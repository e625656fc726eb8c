"""Functional pruning and sparse training for JAX, Flax and optax.

This file lists the public API. Everything that it does not name, here or in the namespaces
`scores`, `graph`, `embedding`, `nn` and `models`, is internal.
"""

from jaxsparse import embedding, graph, models, nn
from jaxsparse.core.messages import PruningWarning
from jaxsparse.core.paths import paths
from jaxsparse.core.selectors import Match, Selector, exact, match, select
from jaxsparse.core.version import __version__ as __version__
from jaxsparse.graph.cost import Cost, LayerCost, cost
from jaxsparse.graph.trace_registry import trace_registry
from jaxsparse.ir.obstacles import Obstacle
from jaxsparse.masks import scores
from jaxsparse.masks.apply import Masks, apply_masks, mask_tree, rebase
from jaxsparse.masks.check import CheckResult, check
from jaxsparse.masks.conventions import LeafInfo
from jaxsparse.masks.make import PruneContext, make_masks, prune
from jaxsparse.masks.packing import PackedMask
from jaxsparse.masks.plot import plot_sparsity
from jaxsparse.masks.registry import (
    Registry,
    default_registry,
    register,
    register_exclusion,
    registry_scope,
    reset_exclusions,
)
from jaxsparse.masks.roles import heads
from jaxsparse.masks.rules import Rule, Spec
from jaxsparse.masks.sparsity import density, masks_from_zeros
from jaxsparse.masks.summary import Summary, SummaryRow, summary
from jaxsparse.oneshot import (
    ADMM,
    LayerReport,
    OneShotResult,
    Solver,
    SolverNeeds,
    SparseGPT,
    Wanda,
    one_shot,
)
from jaxsparse.patterns import NM, Block, Channel, Layout, Pattern, TransposableNM, Unstructured
from jaxsparse.patterns.permutation import find_permutation
from jaxsparse.recovery import DistillResult, Sensitivity, distill, sensitivity
from jaxsparse.sparse.accelerate import accelerate, load_sparse
from jaxsparse.sparse.accelerated import Accelerated
from jaxsparse.sparse.matmul import sparse_matmul
from jaxsparse.sparse.report import AccelerationReport, WeightReport
from jaxsparse.sparse.trainable.init import init_sparse
from jaxsparse.sparse.weight import SparseWeight, to_sparse
from jaxsparse.storage import (
    FileFormatError,
    list_masks,
    load,
    load_masks,
    save,
    save_masks,
    to_bcoo,
    to_bcsr,
)
from jaxsparse.storage.state_dicts import StateDictError, load_state_dict, state_dict
from jaxsparse.structured.channels.budget import Budget
from jaxsparse.structured.channels.channel_masks import channel_masks
from jaxsparse.structured.channels.groups import ChannelGroup, channel_groups
from jaxsparse.structured.channels.prune_channels import prune_channels
from jaxsparse.structured.channels.result import GroupSize, PruneChannelsResult
from jaxsparse.structured.fold.fold_batch_norm import fold_batch_norm
from jaxsparse.structured.fold.folded import Folded
from jaxsparse.structured.obstacles import RewriteWarning
from jaxsparse.structured.permute import permute_channels
from jaxsparse.structured.shrink.report import ShrinkReport
from jaxsparse.structured.shrink.shrink import shrink
from jaxsparse.structured.shrink.shrunk import Shrunk
from jaxsparse.structured.shrunk_files import load_shrunk, save_shrunk
from jaxsparse.training import (
    ACDC,
    GSE,
    SET,
    STE,
    Gradual,
    MaskHolder,
    MaskUpdatesState,
    Method,
    RigL,
    Snapshot,
    SparsifyState,
    StepResult,
    get_masks,
    mask_metrics,
    mask_updates,
    set_masks,
    sparsify,
    state_shardings,
)
from jaxsparse.training.sparse_form.transform import SparseFormState
from jaxsparse.training.sparse_form.weights import (
    MaskedWeight,
    TrainableWeight,
    map_values,
    to_dense,
)

__all__ = [
    "ACDC",
    "ADMM",
    "GSE",
    "NM",
    "SET",
    "STE",
    "Accelerated",
    "AccelerationReport",
    "Block",
    "Budget",
    "Channel",
    "ChannelGroup",
    "CheckResult",
    "Cost",
    "DistillResult",
    "FileFormatError",
    "Folded",
    "Gradual",
    "GroupSize",
    "LayerCost",
    "LayerReport",
    "Layout",
    "LeafInfo",
    "MaskHolder",
    "MaskUpdatesState",
    "MaskedWeight",
    "Masks",
    "Match",
    "Method",
    "Obstacle",
    "OneShotResult",
    "PackedMask",
    "Pattern",
    "PruneChannelsResult",
    "PruneContext",
    "PruningWarning",
    "Registry",
    "RewriteWarning",
    "RigL",
    "Rule",
    "Selector",
    "Sensitivity",
    "ShrinkReport",
    "Shrunk",
    "Snapshot",
    "Solver",
    "SolverNeeds",
    "SparseFormState",
    "SparseGPT",
    "SparseWeight",
    "SparsifyState",
    "Spec",
    "StateDictError",
    "StepResult",
    "Summary",
    "SummaryRow",
    "TrainableWeight",
    "TransposableNM",
    "Unstructured",
    "Wanda",
    "WeightReport",
    "accelerate",
    "apply_masks",
    "channel_groups",
    "channel_masks",
    "check",
    "cost",
    "default_registry",
    "density",
    "distill",
    "embedding",
    "exact",
    "find_permutation",
    "fold_batch_norm",
    "get_masks",
    "graph",
    "heads",
    "init_sparse",
    "list_masks",
    "load",
    "load_masks",
    "load_shrunk",
    "load_sparse",
    "load_state_dict",
    "make_masks",
    "map_values",
    "mask_metrics",
    "mask_tree",
    "mask_updates",
    "masks_from_zeros",
    "match",
    "models",
    "nn",
    "one_shot",
    "paths",
    "permute_channels",
    "plot_sparsity",
    "prune",
    "prune_channels",
    "rebase",
    "register",
    "register_exclusion",
    "registry_scope",
    "reset_exclusions",
    "save",
    "save_masks",
    "save_shrunk",
    "scores",
    "select",
    "sensitivity",
    "set_masks",
    "shrink",
    "sparse_matmul",
    "sparsify",
    "state_dict",
    "state_shardings",
    "summary",
    "to_bcoo",
    "to_bcsr",
    "to_dense",
    "to_sparse",
    "trace_registry",
]
