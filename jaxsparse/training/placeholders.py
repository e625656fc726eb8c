"""Answering `optax.tree_map_params`, which calls `init` on a placeholder to probe the state."""

from collections.abc import Mapping
from typing import Any

import jax

STAND_IN = False
"""A leaf, so that what stands in its place counts as no parameter."""


def is_placeholder(params: Any) -> bool:
    """Whether `optax.tree_map_params` is asking where the state keeps its copies of the params."""
    builtin = params is None or isinstance(params, Mapping | tuple | list)
    treedef: Any = jax.tree.structure(params)
    return not builtin and treedef.num_leaves == 0 and treedef.num_nodes == 1
