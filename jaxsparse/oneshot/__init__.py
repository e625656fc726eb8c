"""Pruning a trained model from calibration data, without retraining."""

from jaxsparse.oneshot.admm import ADMM
from jaxsparse.oneshot.driver import one_shot
from jaxsparse.oneshot.report import LayerReport, OneShotResult
from jaxsparse.oneshot.solving import Solver
from jaxsparse.oneshot.sparsegpt import SparseGPT
from jaxsparse.oneshot.wanda import Wanda

__all__ = ["ADMM", "LayerReport", "OneShotResult", "Solver", "SparseGPT", "Wanda", "one_shot"]
