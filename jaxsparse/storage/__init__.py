"""Mask stores and compressed checkpoints."""

__all__: list[str] = []
