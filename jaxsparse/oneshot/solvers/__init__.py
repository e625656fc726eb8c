"""Solvers: each prunes one matrix, given the Gram matrix of its inputs."""
