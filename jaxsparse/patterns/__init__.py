"""Scores of one array in, mask out."""

from jaxsparse.core.layout import Layout
from jaxsparse.patterns.base import Pattern
from jaxsparse.patterns.n_m import NM
from jaxsparse.patterns.ranked import Unstructured
from jaxsparse.patterns.structured import Block, Channel
from jaxsparse.patterns.transposable import TransposableNM

__all__ = ["NM", "Block", "Channel", "Layout", "Pattern", "TransposableNM", "Unstructured"]
