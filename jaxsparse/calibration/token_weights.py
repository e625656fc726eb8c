"""A weight for each token of a layer, by how much the model's result depends on it there.

To second order, the loss asks for the squared norm of the gradient. But a few tokens would then
make up most of a Gram matrix, and the norm itself fits unseen data better.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxsparse.calibration.batches import Batch
from jaxsparse.calibration.matrix_view import Layer


class GradientWeights:
    """The `token_weights` of `Calibration.stages`, from the `token_energies` of the probes."""

    def __init__(self, energies: Mapping[int, Mapping[str, np.ndarray]]) -> None:
        self._energies = energies
        self._covered: set[str] = set()
        for path in next(iter(energies.values()), {}):
            own = [by_path[path] for by_path in energies.values() if path in by_path]
            if len(own) == len(energies) and any(each.any() for each in own):
                self._covered.add(path)

    def __call__(self, layers: Sequence[Layer], batch: Batch) -> np.ndarray | None:
        return self._weights(layers, batch.number) if self.covers(layers) else None

    def covers(self, layers: Sequence[Layer]) -> bool:
        """Whether these layers have weights in every batch, and not only zeros."""
        return all(layer.path in self._covered for layer in layers)

    def inflation(self, layers: Sequence[Layer]) -> float:
        """How many times fewer tokens of equal weight would give as steady a sum."""
        if not self.covers(layers):
            return 1.0
        by_batch = [self._weights(layers, number).ravel() for number in self._energies]
        weights = np.concatenate(by_batch, dtype=np.float64)
        weights = weights[weights > 0]
        return float(np.mean(weights**2) / np.mean(weights) ** 2)

    def _weights(self, layers: Sequence[Layer], number: int) -> np.ndarray:
        energies = [self._energies[number][layer.path] for layer in layers]
        return np.asarray(np.sqrt(sum(energies)))
