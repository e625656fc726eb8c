"""Exact selection of the highest scores, without sorting."""
