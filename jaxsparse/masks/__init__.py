"""Masks over a tree of parameters."""

__all__: list[str] = []
