"""A weight for each token of a layer, by how much the model's result depends on it there.

Compare Kim et al., "GuidedQuant", 2025. The loss asks for the squared norm of the gradient, but a
few tokens would then make up most of a Gram matrix. The norm itself fits unseen data better.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxsparse.calibration.batches import Batch
from jaxsparse.calibration.matrix_view import Layer


class GradientWeights:
    """The `token_weights` of `Calibration.stages`, from the `token_energies` of the probes."""

    def __init__(self, energies: Mapping[int, Mapping[str, np.ndarray]]) -> None:
        self._energies = energies

    def __call__(self, layers: Sequence[Layer], batch: Batch) -> np.ndarray | None:
        return self._weights(layers, batch.number)

    def covers(self, layers: Sequence[Layer]) -> bool:
        """Whether these layers have weights in every batch, and not only zeros."""
        if not self._energies:
            return False
        for layer in layers:
            own = [by_path.get(layer.path) for by_path in self._energies.values()]
            if any(each is None for each in own) or not any(map(np.any, own)):
                return False
        return True

    def inflation(self, layers: Sequence[Layer]) -> float:
        """How many times fewer tokens of equal weight would give as steady a sum (Kish, 1965)."""
        if not self.covers(layers):
            return 1.0
        by_batch = [np.ravel(self._weights(layers, number)) for number in self._energies]
        weights = np.concatenate(by_batch, dtype=np.float64)
        weights = weights[weights > 0]
        return float(np.mean(weights**2) / np.mean(weights) ** 2)

    def _weights(self, layers: Sequence[Layer], number: int) -> np.ndarray | None:
        if not self.covers(layers):
            return None
        return np.sqrt(sum(self._energies[number][layer.path] for layer in layers))
