"""Rewriting a program so that its matmuls and lookups read sparse weights."""
