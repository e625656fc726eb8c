"""Weights that store only their kept values, and products that skip the rest."""
