"""Pruning from calibration data."""

__all__: list[str] = []
