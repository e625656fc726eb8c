"""Scores of one array in, mask out."""

__all__: list[str] = []
