"""Optimal Brain Surgeon for channels: in what order to remove them, and what each removal costs.

Removing the rows c of a matrix W, and refitting the others, adds tr(W_cᵀ ((H⁻¹)_cc)⁻¹ W_c G) to the
loss. H is the Gram matrix of the layer's inputs, and G the loss's curvature in its outputs. After
Hassibi and Stork, "Second Order Derivatives for Network Pruning", 1992, and van der Ouderaa et al.,
"The LLM Surgeon", 2024. It runs in float64 on the host, as the matrices shrink at every step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from jaxsparse.oneshot.solvers.base import ridge

_TOKENS_PER_INPUT = 4
_POOL_ROWS = 256
_SMALLEST_POOL = 32


@jax.jit
def channel_ridge(gram: jax.Array, tokens: Any) -> jax.Array:
    """The solvers' ridge, but less where there are too many tokens to learn them by heart."""
    share = jnp.minimum(1, _TOKENS_PER_INPUT * len(gram) / jnp.asarray(tokens, gram.dtype))
    return share * ridge(gram) + (1 - share) * ridge(gram, 0.0)


class Surgeon(NamedTuple):
    """A layer that reads some channels.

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
        added = np.asarray(channel_ridge(gram, tokens), np.float64)
        damped = np.array(gram, np.float64)
        # An input that is always zero is worth nothing, whatever the ridge says.
        weight = np.asarray(weight, np.float64) * (damped.diagonal() > 0)[:, None]
        damped[np.diag_indices_from(damped)] += added
        factor = scipy.linalg.cholesky(damped, lower=True, overwrite_a=True, check_finite=False)
        lower, _ = scipy.linalg.lapack.dpotri(factor, lower=True)
        inverse = lower + np.tril(lower, -1).T
        if not gradients:
            weight /= np.linalg.norm(factor.T @ weight) or 1
        else:
            # Whitened, the rows of Xᵀg are as many samples of g as X has degrees of freedom.
            samples = [scipy.linalg.solve_triangular(factor, d, lower=True) for d in gradients]
            freedom = len(weight) - added @ inverse.diagonal()
            weight = weight @ _fewer_columns(np.concatenate(samples).T) / np.sqrt(freedom)
        if means is not None:  # Centring X, by the Sherman-Morrison formula.
            pulled = inverse @ means
            inverse += np.outer(pulled, pulled / (1 / tokens - means @ pulled))
        return cls(inverse, weight)

    def grouped(self, rows: np.ndarray) -> "Surgeon":
        """The layer as it reads channels with these rows each. Its other rows stay, and adapt."""
        return self._take(rows.ravel())._replace(width=rows.shape[1])

    def damages(self) -> np.ndarray:
        """The loss from removing each channel alone."""
        if self.width == 1:
            return np.einsum("io,io->i", self.weight, self.weight) / self.inverse.diagonal()
        count, width = len(self.weight) // self.width, self.width
        blocks = np.einsum("cicj->cij", self.inverse.reshape(count, width, count, width))
        weights = self.weight.reshape(count, width, -1)
        return np.einsum("cii->c", np.linalg.solve(blocks, weights @ weights.mT))

    def only(self, channels: np.ndarray) -> "Surgeon":
        """The smaller problem in which no other channels are removed."""
        part = self._take(self._rows(channels))
        return part._replace(weight=_fewer_columns(part.weight))

    def without(self, channels: Any) -> "Surgeon":
        """The refitted layer, once these channels are removed."""
        gone = self._rows(np.asarray(channels))
        left = np.delete(np.arange(len(self.weight)), gone)
        rows = self.inverse[gone]
        coupling = rows[:, left]
        gain = np.linalg.solve(rows[:, gone], coupling).T
        inverse, weight, _ = rest = self._take(left)
        inverse -= gain @ coupling
        weight -= gain @ self.weight[gone]
        return rest

    def _rows(self, channels: np.ndarray) -> np.ndarray:
        return (channels[:, None] * self.width + np.arange(self.width)).ravel()

    def _take(self, rows: np.ndarray) -> "Surgeon":
        return Surgeon(self.inverse.take(rows, 0).take(rows, 1), self.weight[rows], self.width)


def _fewer_columns(matrix: np.ndarray) -> np.ndarray:
    """A matrix with the same M Mᵀ, and no more columns than rows."""
    if len(matrix) >= matrix.shape[1]:
        return matrix
    return np.transpose(np.linalg.qr(matrix.T, mode="r"))


def removal_order(readers: Sequence[Surgeon], size: int) -> tuple[np.ndarray, np.ndarray]:
    """The channels from the first to go to the last, and the loss that each adds in its turn.

    They go one at a time, so that of two equal channels only one looks spare. To save work, they
    come from a pool of the cheapest, and the rest of the layer is updated once for half a pool.
    """
    if not readers:
        return np.arange(size), np.zeros(size)
    pool_size = max(_POOL_ROWS // max(reader.width for reader in readers), _SMALLEST_POOL)
    left, order, damages = np.arange(size), [], []
    while len(left):
        pool = np.argsort(_summed_damages(readers), kind="stable")[:pool_size]
        pooled, chosen = [reader.only(pool) for reader in readers], []
        for _ in range(len(pool) if len(pool) == len(left) else len(pool) // 2):
            each = _summed_damages(pooled)
            cheapest = int(each.argmin())
            chosen.append(pool[cheapest])
            damages.append(each[cheapest])
            pool, pooled = np.delete(pool, cheapest), [r.without([cheapest]) for r in pooled]
        order += left[chosen].tolist()
        left = np.delete(left, chosen)
        readers = [reader.without(chosen) for reader in readers if len(left)]
    return np.array(order), np.maximum(damages, 0)


def _summed_damages(readers: Sequence[Surgeon]) -> np.ndarray:
    return np.sum([reader.damages() for reader in readers], axis=0)
