"""Pruning a trained model from calibration data, a layer at a time."""

from jaxsparse.oneshot.one_shot import one_shot
from jaxsparse.oneshot.report import LayerReport, OneShotResult
from jaxsparse.oneshot.solvers.admm import ADMM
from jaxsparse.oneshot.solvers.contract import Solver, SolverNeeds
from jaxsparse.oneshot.solvers.sparsegpt import SparseGPT
from jaxsparse.oneshot.solvers.wanda import Wanda

__all__ = [
    "ADMM",
    "LayerReport",
    "OneShotResult",
    "Solver",
    "SolverNeeds",
    "SparseGPT",
    "Wanda",
    "one_shot",
]
