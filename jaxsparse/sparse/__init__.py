"""Weights that store only their kept values, and matmuls that skip the rest."""
