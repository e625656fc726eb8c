"""Choosing which channels to remove: by magnitude, or from data and to a budget."""
