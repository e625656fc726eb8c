"""Masks over a tree of parameters."""
