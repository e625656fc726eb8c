"""SparseGPT: one sweep over the inputs, in which later weights make up for the pruned ones."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.calibration.linalg import inverse_factor
from jaxsparse.core.checks import check_integer, check_positive
from jaxsparse.core.layout import Layout
from jaxsparse.oneshot.solvers.base import MatrixSolver, choose
from jaxsparse.oneshot.solvers.contract import Pruned
from jaxsparse.oneshot.solvers.matrix_pattern import unwrap, window_size
from jaxsparse.patterns.base import Pattern
from jaxsparse.patterns.n_m import NM
from jaxsparse.patterns.ranked import Unstructured
from jaxsparse.patterns.topk.keys import order_keys
from jaxsparse.patterns.topk.selection import keep_highest

# `step(carry, weight, factor, allowed) -> (carry, (weight, mask, errors))`, for a run of rows.
_Step = Callable[[Any, jax.Array, jax.Array, jax.Array], tuple[Any, tuple[jax.Array, ...]]]

_UNROLLED_ROWS = 8


@dataclasses.dataclass(frozen=True)
class SparseGPT(MatrixSolver):
    """Goes through the inputs in order, and moves the error of each onto those that follow.

    With U the upper Cholesky factor of the damped H⁻¹, input i is ranked by |wᵢ| / Uᵢᵢ, and pruning
    it takes (wᵢ / Uᵢᵢ) · Uᵢⱼ from each later input j. `NM` chooses a group's mask on reaching it,
    and `Unstructured` a block's, with the layer's total exact. Other patterns choose theirs at the
    start.

    Frantar and Alistarh, "SparseGPT: Massive Language Models Can Be Accurately Pruned in
    One-Shot", 2023.

    Attributes:
        damping: The share of the mean of the Gram matrix's diagonal that is added to it.
        block_size: The number of inputs that `Unstructured` ranks together.

    >>> weight, gram = jnp.array([[1.0], [2.0]]), jnp.array([[2.0, 1.0], [1.0, 2.0]])
    >>> js.SparseGPT().solve(weight, gram, js.Unstructured(0.5))[0].ravel().round(1).tolist()
    [0.0, 2.5]
    """

    damping: float = 0.01
    block_size: int = 128

    def __post_init__(self) -> None:
        check_positive("damping", self.damping)
        check_integer("block_size", self.block_size)

    def _prune(self, weight: jax.Array, gram: jax.Array, pattern: Pattern, prior: Any) -> Pruned:
        damped = gram + self.damping * jnp.diagonal(gram).mean() * jnp.eye(len(gram))
        # Reversing the inputs gives the factor of the inverse without forming the inverse.
        factor = jnp.flip(inverse_factor(jnp.flip(damped.astype(gram.dtype))))
        allowed = jnp.ones(weight.shape, bool) if prior is None else prior
        inner = unwrap(pattern)
        block = min(self.block_size, len(weight))
        places = np.arange(len(weight))
        counts = None
        if type(inner) is NM:  # A subclass may choose its mask in another way.
            places = _whole_groups(len(weight), window_size(pattern), inner.m)
            block = _round_up(block, inner.m)
            step = _by_groups(inner)
        elif type(inner) is Unstructured:
            counts = _counts(inner, allowed)
            step = _ranked_block
        else:
            allowed = choose(pattern, _scores(weight, factor), prior)
            step = _fixed_block
        length = _round_up(int(places[-1]) + 1, block)
        padded = _padded(weight, factor, allowed, places, length)
        _, (new, mask, _) = _sweep(step, block, counts, *padded)
        return new[places], mask[places]


def _sweep(
    step: _Step, size: int, carry: Any, weight: jax.Array, factor: jax.Array, allowed: jax.Array
) -> tuple[Any, tuple[jax.Array, ...]]:
    """Passes `step` each run of `size` rows, corrected for the errors of all the earlier ones."""

    def run(state: Any, start: jax.Array) -> tuple[Any, tuple[jax.Array, ...]]:
        def rows(array: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, start, size)

        carry, errors = state
        columns = lax.dynamic_slice_in_dim(factor, start, size, axis=1)
        corrected = rows(weight) - columns.T @ errors
        carry, (new, mask, error) = step(carry, corrected, rows(columns), rows(allowed))
        return (carry, lax.dynamic_update_slice_in_dim(errors, error, start, 0)), (new, mask)

    starts = jnp.arange(0, len(weight), size)
    (carry, errors), (new, mask) = lax.scan(run, (carry, jnp.zeros_like(weight)), starts)
    return carry, (new.reshape(weight.shape), mask.reshape(weight.shape), errors)


def _scores(weight: jax.Array, factor: jax.Array) -> jax.Array:
    return jnp.abs(weight) / jnp.diagonal(factor)[:, None]


def _row_by_row(carry: Any, weight: jax.Array, factor: jax.Array, mask: jax.Array) -> Any:
    """A few rows, unrolled so that they fuse: a loop would launch several kernels for each."""
    rows = []
    errors: list[jax.Array] = []
    for index in range(len(weight)):
        row = weight[index] - sum(factor[k, index] * error for k, error in enumerate(errors))
        rows.append(row)
        errors.append(jnp.where(mask[index], 0, row) / factor[index, index])
    return carry, (jnp.stack(rows), mask, jnp.stack(errors))


def _fixed_block(carry: Any, *rows: jax.Array) -> Any:
    # Short runs leave most of the work to matmuls.
    size = len(rows[0])
    if size <= _UNROLLED_ROWS:
        return _row_by_row(carry, *rows)
    return _sweep(_row_by_row, math.gcd(size, _UNROLLED_ROWS), carry, *rows)


def _by_groups(pattern: NM) -> _Step:
    def group(carry: Any, weight: jax.Array, factor: jax.Array, allowed: jax.Array) -> Any:
        mask = pattern.mask(_scores(weight, factor), prior=allowed)
        return _fixed_block(carry, weight, factor, mask)

    return lambda carry, *rows: _sweep(group, pattern.m, carry, *rows)


def _counts(pattern: Unstructured, allowed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How many weights each ranking is to keep, and how many it can choose from."""
    available = allowed.sum(0 if pattern.per_output else None, dtype=jnp.int32)
    _, units = pattern.units(allowed.shape, Layout())
    return jnp.minimum(units - round(pattern.sparsity * units), available), available


def _ranked_block(counts: Any, weight: jax.Array, factor: jax.Array, allowed: jax.Array) -> Any:
    """Keeps this block's share of what is still to be kept, so that the last one ends exact."""
    wanted, available = counts
    here = allowed.sum(0 if wanted.ndim else None, dtype=jnp.int32)
    share = wanted.astype(jnp.float32) / jnp.maximum(available, 1).astype(jnp.float32)
    keep = jnp.round(share * here.astype(jnp.float32)).astype(jnp.int32)
    keep = jnp.clip(keep, wanted - (available - here), jnp.minimum(here, wanted))
    mask = lax.platform_dependent(
        _scores(weight, factor), keep, allowed, default=_keep_by_counting, cuda=_keep_by_sorting
    )
    return _fixed_block((wanted - keep, available - here), weight, factor, mask)


def _keep_by_counting(scores: jax.Array, keep: jax.Array, allowed: jax.Array) -> jax.Array:
    return keep_highest(scores, keep, stack=(1,) if keep.ndim else (), prior=allowed)


def _keep_by_sorting(scores: jax.Array, keep: jax.Array, allowed: jax.Array) -> jax.Array:
    """The same mask. For one block, counting's many passes cost a GPU hundreds of launches."""
    keys = order_keys(scores, allowed).reshape(-1, keep.size)
    keep = keep.reshape(1, -1)
    cut = jnp.take_along_axis(jnp.sort(keys, 0, stable=False), len(keys) - jnp.maximum(keep, 1), 0)
    room = keep - (keys > cut).sum(0, dtype=jnp.int32, keepdims=True)
    ties = (keys == cut) & ((keys == cut).cumsum(0, dtype=jnp.int32) <= room)
    return ((keys > cut) | ties).reshape(scores.shape) & allowed


def _whole_groups(rows: int, runs: int, m: int) -> np.ndarray:
    """Where the rows go once each of their runs is padded to a multiple of m."""
    run, place = np.divmod(np.arange(rows), rows // runs)
    return run * _round_up(rows // runs, m) + place


def _padded(
    weight: jax.Array, factor: jax.Array, allowed: jax.Array, places: np.ndarray, rows: int
) -> tuple[jax.Array, ...]:
    """The problem with further inputs, which have no weights and no tie to the others."""
    if rows == len(weight):
        return weight, factor, allowed

    def spread(array: jax.Array) -> jax.Array:
        return jnp.zeros((rows, array.shape[1]), array.dtype).at[places].set(array)

    added = jnp.ones(rows, factor.dtype).at[places].set(0)
    return spread(weight), spread(spread(factor).T).T + jnp.diag(added), spread(allowed)


def _round_up(number: int, unit: int) -> int:
    return int(-(-number // unit) * unit)
