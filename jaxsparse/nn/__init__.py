"""Flax layers."""

__all__: list[str] = []
