"""Paths, selectors and state dicts."""

__all__: list[str] = []
