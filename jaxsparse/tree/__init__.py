"""Paths, selectors and state dicts."""

from jaxsparse.tree.leaves import paths
from jaxsparse.tree.selectors import Match, Selector, exact, match, select

__all__ = ["Match", "Selector", "exact", "match", "paths", "select"]
