"""Rewrites that make a pruned program smaller or easier to prune."""
