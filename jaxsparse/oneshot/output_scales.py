"""How much each output of a layer matters to the model's result.

To second order, a change ΔW adds tr(ΔWᵀ H ΔW G) to the loss, for the Gram matrix H of the inputs
and the loss's curvature G in the outputs. Solvers take G for the identity. Scaling each column of
the weight by √Gⱼⱼ gives them its diagonal, so that the outputs that matter keep more weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxsparse.calibration.batches import TracedBatches
from jaxsparse.calibration.curvature import NamedLoss, NoGradient, check_gradients, pull_back
from jaxsparse.calibration.matrix_view import MatrixView
from jaxsparse.core.dtypes import wide_dtype
from jaxsparse.core.errors import InputError
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.ir.model import AnalysedModel

_PROBES = 8
_LEAST_CURVATURE = 0.01
"""Relative to the layer's mean. An output that the probes missed may matter on other data."""


def output_scales(
    groups: Sequence[TracedBatches],
    leaves: Mapping[str, Any],
    views: Mapping[str, MatrixView],
    loss: NamedLoss,
    progress: bool,
) -> dict[str, np.ndarray]:
    """√Gⱼⱼ as `(slices, outputs)`, for all but the model's last layers.

    A last layer's outputs may be classes or words, of which the batches have only some.
    """
    paths = _hidden_layers(groups[0].model, views)
    if not paths:
        return {}
    totals: dict[str, Any] = dict.fromkeys(paths, 0)
    try:
        with progress_bar("Taking gradients", _PROBES, not progress) as advance:
            for found in pull_back(groups, leaves, paths, (), loss, _PROBES):
                for path, gradient in found.gradients.items():
                    totals[path] += _output_energies(gradient, views[path])
                advance()
        check_gradients(list(totals.values()))
    except NoGradient as reason:
        raise InputError(
            f"loss={loss!r} needs the gradients of fn, but {reason}. Check the weights and the "
            "batches, whose padding must be finite too, or leave loss= out."
        ) from None
    return {path: _scales(total) for path, total in totals.items()}


def _hidden_layers(model: AnalysedModel, views: Mapping[str, MatrixView]) -> list[str]:
    """The weights whose every matmul leads to another's input."""
    matmuls = [layer for layer in model.linear_layers if layer.has_activation_operand]
    upstream = model.flow.ancestors(layer.activation for layer in matmuls)
    last = {layer.path for layer in matmuls if layer.output not in upstream}
    return [path for path in views if path not in last]


def _output_energies(gradient: Any, view: MatrixView) -> np.ndarray:
    """An entry's mean square is Hᵢᵢ Gⱼⱼ, so each row is a sample of G's diagonal."""
    matrices = view.axes.to_matrices(gradient).reshape(-1, *view.matrix_shape)
    sizes = np.abs(matrices).astype(wide_dtype(matrices))
    # A few inputs are thousands of times larger than the rest, and would be the only samples.
    row_means = sizes.mean(axis=2, keepdims=True)
    relative = sizes / np.where(row_means == 0, 1, row_means)
    return np.sum(relative**2, axis=1)


def _scales(energies: np.ndarray) -> np.ndarray:
    means = energies.mean(axis=1, keepdims=True)
    relative = energies / np.where(means == 0, 1, means)
    return np.sqrt(relative + _LEAST_CURVATURE).astype(np.float32)
