"""Matmuls of trainable weights and their derivatives, and making such weights."""
