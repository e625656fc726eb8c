"""Structured pruning: removing, folding and reordering whole channels."""
