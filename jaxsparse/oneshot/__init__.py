"""Pruning a trained model from calibration data, and recovering what that costs."""

from jaxsparse.oneshot.distill import DistillResult, distill
from jaxsparse.oneshot.one_shot import one_shot
from jaxsparse.oneshot.report import LayerReport, OneShotResult
from jaxsparse.oneshot.sensitivity import Sensitivity, sensitivity
from jaxsparse.oneshot.solvers.admm import ADMM
from jaxsparse.oneshot.solvers.base import Solver
from jaxsparse.oneshot.solvers.sparsegpt import SparseGPT
from jaxsparse.oneshot.solvers.wanda import Wanda

__all__ = [
    "ADMM",
    "DistillResult",
    "LayerReport",
    "OneShotResult",
    "Sensitivity",
    "Solver",
    "SparseGPT",
    "Wanda",
    "distill",
    "one_shot",
    "sensitivity",
]
