"""Pruning a trained model from calibration data, without retraining."""

from jaxsparse.oneshot.one_shot import one_shot
from jaxsparse.oneshot.report import LayerReport, OneShotResult
from jaxsparse.oneshot.solvers.admm import ADMM
from jaxsparse.oneshot.solvers.base import Solver
from jaxsparse.oneshot.solvers.sparsegpt import SparseGPT
from jaxsparse.oneshot.solvers.wanda import Wanda

__all__ = ["ADMM", "LayerReport", "OneShotResult", "Solver", "SparseGPT", "Wanda", "one_shot"]
