"""Optax transformations and sparse-training methods."""

__all__: list[str] = []
