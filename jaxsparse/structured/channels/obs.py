"""Optimal Brain Surgeon for channels: in what order to remove them, and the saliency of each.

A channel's saliency is the loss increase after the layers that consume it are refitted without it.
Removing the rows c of a matrix W, and refitting the others, adds tr(W_cᵀ ((H⁻¹)_cc)⁻¹ W_c G) to the
loss. H is the Gram matrix of the layer's inputs, and G the loss's curvature in its outputs. After
Hassibi and Stork, "Second Order Derivatives for Network Pruning", 1992, and van der Ouderaa et al.,
"The LLM Surgeon", 2024. It runs in float64 on the host, as the matrices shrink at every step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.linalg

from jaxsparse.calibration.linalg import channel_ridge

_POOL_ROWS = 256
_SMALLEST_POOL = 32


class OBSState(NamedTuple):
    """A layer that consumes some channels, as it is after the removals so far.

    Attributes:
        inverse: H⁻¹.
        weight: W G^½.
        width: How many rows a channel takes. Those of one channel are next to each other.
    """

    inverse: np.ndarray
    weight: np.ndarray
    width: int = 1

    @classmethod
    def of(cls, weight: Any, gram: Any, tokens: int, means: Any, gradients: Sequence[Any]) -> Self:
        """A layer with one channel for each row.

        Args:
            weight: The `(in, out)` matrix.
            gram: XᵀX for its inputs X.
            tokens: The rows of X.
            means: The column means of X, if a bias can make up for them.
            gradients: Samples of Xᵀg, for output gradients g whose covariance is G. Without them,
                the loss is the layer's own relative squared error.
        """
        ridge = np.asarray(channel_ridge(gram, np.int32(tokens)), np.float64)
        hessian = np.array(gram, np.float64)
        # An input that is always zero has no saliency, whatever the ridge says.
        weight = np.asarray(weight, np.float64) * (hessian.diagonal() > 0)[:, None]
        hessian[np.diag_indices_from(hessian)] += ridge
        factor = scipy.linalg.cholesky(hessian, lower=True, overwrite_a=True, check_finite=False)
        lower, _ = scipy.linalg.lapack.dpotri(factor, lower=True)
        inverse = lower + np.tril(lower, -1).T
        if gradients:
            # Whitened, the rows of Xᵀg are as many samples of g as X has degrees of freedom.
            samples = [scipy.linalg.solve_triangular(factor, g, lower=True) for g in gradients]
            freedom = len(weight) - ridge @ inverse.diagonal()
            weight = weight @ _fewer_columns(np.concatenate(samples).T) / np.sqrt(freedom)
        else:
            weight /= np.linalg.norm(factor.T @ weight) or 1
        if means is not None:  # Centring X, by the Sherman-Morrison formula.
            solved = inverse @ means
            inverse += np.outer(solved, solved / (1 / tokens - means @ solved))
        return cls(inverse, weight)

    def grouped(self, rows: np.ndarray) -> "OBSState":
        """The layer as it reads channels with these rows each. Its other rows stay, and adapt."""
        return self._take(rows.ravel())._replace(width=rows.shape[1])

    def saliency(self) -> np.ndarray:
        """The loss from removing each channel alone."""
        if self.width == 1:
            return np.einsum("io,io->i", self.weight, self.weight) / self.inverse.diagonal()
        width = self.width
        count = len(self.weight) // width
        blocks = np.einsum("cicj->cij", self.inverse.reshape(count, width, count, width))
        weights = self.weight.reshape(count, width, -1)
        return np.einsum("cii->c", np.linalg.solve(blocks, weights @ weights.mT))

    def only(self, channels: np.ndarray) -> "OBSState":
        """The smaller problem in which no other channels are removed."""
        part = self._take(self._rows(channels))
        return part._replace(weight=np.ascontiguousarray(_fewer_columns(part.weight)))

    def without(self, channels: Any) -> "OBSState":
        """The refitted layer, once these channels are removed."""
        removed = self._rows(np.asarray(channels))
        kept = np.delete(np.arange(len(self.weight)), removed)
        removed_rows = self.inverse[removed]
        coupling = removed_rows[:, kept]
        gain = np.linalg.solve(removed_rows[:, removed], coupling).T
        inverse, weight, width = self._take(kept)
        inverse -= gain @ coupling
        weight -= gain @ self.weight[removed]
        return OBSState(inverse, weight, width)

    def remove(self, channel: int) -> None:
        """Like `without`, but in place. The channel keeps its rows, which then mean nothing."""
        rows = slice(channel * self.width, (channel + 1) * self.width)
        gain = np.linalg.solve(self.inverse[rows, rows], self.inverse[rows]).T
        _subtract_product(self.weight, gain, self.weight[rows].copy())
        _subtract_product(self.inverse, gain, self.inverse[rows].copy())
        self.inverse[rows, rows] = np.eye(self.width)

    def _rows(self, channels: np.ndarray) -> np.ndarray:
        return (channels[:, None] * self.width + np.arange(self.width)).ravel()

    def _take(self, rows: np.ndarray) -> "OBSState":
        return OBSState(self.inverse.take(rows, 0).take(rows, 1), self.weight[rows], self.width)


def _subtract_product(matrix: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """`matrix -= left @ right` for a C-ordered float64 matrix, without a temporary."""
    scipy.linalg.blas.dgemm(-1, right.T, left.T, beta=1, c=matrix.T, overwrite_c=True)


def _fewer_columns(matrix: np.ndarray) -> np.ndarray:
    """A matrix with the same M Mᵀ, and no more columns than rows."""
    if len(matrix) >= matrix.shape[1]:
        return matrix
    return np.transpose(np.linalg.qr(matrix.T, mode="r"))


def removal_order(layers: Sequence[OBSState], size: int) -> tuple[np.ndarray, np.ndarray]:
    """The channels from the first to go to the last, and the saliency of each in its turn.

    They go one at a time, so that of two equal channels only one looks redundant. To save work,
    they come from a pool of the least salient, and the rest is updated once for half a pool.
    """
    if not layers:
        return np.arange(size), np.zeros(size)
    widest = max(layer.width for layer in layers)
    pool_size = max(_POOL_ROWS // widest, _SMALLEST_POOL)
    remaining = np.arange(size)
    order = []
    saliency = []
    while len(remaining):
        pool = np.argsort(_total_saliency(layers), kind="stable")[:pool_size]
        count = len(pool) if len(pool) == len(remaining) else len(pool) // 2
        chosen, losses = _remove_from_pool(layers, pool, count)
        order += remaining[chosen].tolist()
        saliency += losses
        remaining = np.delete(remaining, chosen)
        if len(remaining):
            layers = [layer.without(chosen) for layer in layers]
    return np.array(order), np.maximum(saliency, 0)


def _remove_from_pool(
    layers: Sequence[OBSState], pool: np.ndarray, count: int
) -> tuple[list[int], list[float]]:
    """The first channels of a pool to go, and their saliencies."""
    layers = [layer.only(pool) for layer in layers]
    chosen: list[int] = []
    losses = []
    for _ in range(count):
        saliency = _total_saliency(layers)
        saliency[chosen] = np.inf
        least = int(saliency.argmin())
        chosen.append(least)
        losses.append(saliency[least])
        for layer in layers:
            layer.remove(least)
    return pool[chosen].tolist(), losses


def _total_saliency(layers: Sequence[OBSState]) -> np.ndarray:
    return np.sum([layer.saliency() for layer in layers], axis=0)
