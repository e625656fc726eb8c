"""Measuring what pruning costs, and training a pruned model to recover it."""

from jaxsparse.recovery.distill import DistillResult, distill
from jaxsparse.recovery.sensitivity import Sensitivity, sensitivity

__all__ = ["DistillResult", "Sensitivity", "distill", "sensitivity"]
