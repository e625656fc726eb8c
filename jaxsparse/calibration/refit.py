"""The ridge refit: the weight that best gives the dense model's outputs from the pruned inputs.

With X a layer's inputs in the pruned model, H = XᵀX plus a ridge, and Δ for dense − pruned, that
weight is W + H⁻¹ XᵀΔX W. A layer that adds its result to a residual stream R can cancel the
stream's error too, with H⁻¹ XᵀΔR more. If some rows of W are removed, the others also make up for
what those gave.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse.calibration.linalg import cholesky, refit_kept
from jaxsparse.calibration.statistics import Statistics
from jaxsparse.core.sharding import freely_sharded

_SPARSE_REFIT_STEPS = 48


@jax.jit(static_argnames="has_bias")
def refit(
    weight: jax.Array,
    statistics: Statistics,
    ridge: jax.Array,
    *,
    kept_rows: Any = None,
    prior: Any = None,
    has_bias: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """Refits an `(in, out)` matrix.

    Args:
        weight: The dense model's matrix.
        statistics: Those of its inputs. A bias needs their sums.
        ridge: What to add to the diagonal of the Gram matrix.
        kept_rows: Flags for the rows that stay, or None for all.
        prior: A mask outside which the weight is zero, and stays so.
        has_bias: Whether a bias can make up for the mean of the error.

    Returns:
        The new matrix, in the dtype of the old, and with `has_bias` what to add to the bias.

    >>> x = jnp.array([[1.0, 1.0], [2.0, 2.0]])  # Either input can stand in for the other.
    >>> statistics, kept = Statistics(tokens=2, gram=x.T @ x), jnp.array([True, False])
    >>> new, _ = refit(jnp.array([[1.0], [2.0]]), statistics, jnp.zeros(2), kept_rows=kept)
    >>> new.round().tolist()
    [[3.0], [0.0]]
    """
    solve = functools.partial(_refit, has_bias=has_bias)
    with jax.default_matmul_precision("highest"):
        return freely_sharded(solve, weight, statistics, ridge, kept_rows, prior)


def _refit(
    weight: jax.Array,
    statistics: Statistics,
    ridge: jax.Array,
    kept_rows: Any,
    prior: Any,
    has_bias: bool,
) -> tuple[jax.Array, jax.Array | None]:
    gram = statistics.gram
    dense = weight.astype(gram.dtype)
    removed = None if kept_rows is None else jnp.where(kept_rows[:, None], 0, dense)

    # The normal equations: hessian @ change = XᵀE, for the outputs' error E before the change.
    hessian = gram + jnp.diag(ridge)
    right_side = _error_terms(dense, removed, gram, statistics.drift, statistics.residual)
    if has_bias:  # It takes the means, and leaves the weights what varies.
        tokens = statistics.tokens.astype(gram.dtype)
        input_sums = statistics.input_sums
        error_sums = _error_terms(
            dense, removed, input_sums, statistics.drift_sums, statistics.residual_sums
        )
        hessian -= jnp.outer(input_sums, input_sums / tokens)
        right_side -= jnp.outer(input_sums, error_sums / tokens)
    if kept_rows is not None:
        identity = jnp.eye(len(gram), dtype=gram.dtype)
        hessian = jnp.where(jnp.outer(kept_rows, kept_rows), hessian, identity)
        right_side = jnp.where(kept_rows[:, None], right_side, 0)

    change = jax.scipy.linalg.cho_solve((cholesky(hessian), True), right_side)
    if prior is not None:  # Each output has rows of its own, so no one factor solves for all.
        free = prior if kept_rows is None else prior & kept_rows[:, None]
        change = refit_kept(jnp.zeros_like(change), free, change, hessian, _SPARSE_REFIT_STEPS)

    start = dense if removed is None else dense - removed
    bias_change = (error_sums - input_sums @ change) / tokens if has_bias else None
    return (start + change).astype(weight.dtype), bias_change


def _error_terms(dense: jax.Array, removed: Any, inputs: Any, drift: Any, residual: Any) -> Any:
    """A E for the outputs' error E = X removed + ΔX dense + ΔR, given A X, A ΔX and A ΔR."""
    total = jnp.zeros((*inputs.shape[:-1], dense.shape[1]), dense.dtype)
    if removed is not None:
        total += inputs @ removed
    if drift is not None:
        total += drift @ dense
    if residual is not None:
        total += residual
    return total
