"""Benchmarks: each module measures us beside a peer or a baseline in one run."""
