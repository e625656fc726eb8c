"""Scores of one array in, mask out."""

from jaxsparse.patterns.layout import Layout

__all__ = ["Layout"]
