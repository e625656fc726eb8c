"""Rewrites that make a pruned program smaller or easier to prune."""

from jaxsparse.graph.rewrites.folding import fold_batch_norm
from jaxsparse.graph.rewrites.grouping import channel_groups, channel_masks
from jaxsparse.graph.rewrites.obstacles import RewriteWarning
from jaxsparse.graph.rewrites.permuting import permute_channels
from jaxsparse.graph.rewrites.shrinking import shrink
from jaxsparse.patterns.permutation import find_permutation

__all__ = [
    "RewriteWarning",
    "channel_groups",
    "channel_masks",
    "find_permutation",
    "fold_batch_norm",
    "permute_channels",
    "shrink",
]
