"""Functional pruning and sparse training for JAX, Flax and optax."""

# ruff: noqa: F401, F403
from jaxsparse import embedding, graph, nn
from jaxsparse.graph import *
from jaxsparse.graph.rewrites import *
from jaxsparse.masks import *
from jaxsparse.oneshot import *
from jaxsparse.patterns import *
from jaxsparse.storage import *
from jaxsparse.training import *
from jaxsparse.tree import *
from jaxsparse.tree.state_dicts import *
