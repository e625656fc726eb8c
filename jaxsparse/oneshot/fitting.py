"""Pruning one layer, given its statistics."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.sharding import freely_sharded
from jaxsparse.oneshot.calibration.collect import Parts, Statistics
from jaxsparse.oneshot.solvers.base import (
    Solver,
    all_finite,
    checked_mask,
    cholesky,
    choose,
    ridge,
    working_dtype,
)
from jaxsparse.oneshot.solvers.obs import channel_ridge
from jaxsparse.patterns.base import Pattern
from jaxsparse.patterns.ranked import Unstructured

_ONLY_ZEROS = "pruned by magnitude: calibration gave {} no input but zeros"


class ReconstructionError(NamedTuple):
    """What pruning did to a layer's outputs, on its calibration inputs X.

    Attributes:
        lost: ‖X (weight − target)‖².
        total: ‖X target‖².
        tokens: The rows of X. There are none if the layer was not calibrated.
    """

    lost: float = 0.0
    total: float = 0.0
    tokens: int = 0

    @classmethod
    def summed(cls, parts: Iterable["ReconstructionError"]) -> "ReconstructionError":
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def error(self) -> float | None:
        if not self.tokens:
            return None
        return self.lost / self.total if self.total else 0.0


class Fit(NamedTuple):
    """A pruned matrix, its mask, what that cost, and what of it could not be calibrated."""

    weight: jax.Array
    mask: jax.Array
    reconstruction: ReconstructionError
    fallback: str | None = None


def fit(
    path: str, weight: jax.Array, parts: Parts, pattern: Pattern, prior: Any, solver: Solver
) -> Fit:
    """Prunes the matrix of one layer."""
    parts = with_inputs(path, parts)
    if not parts:
        mask = choose(pattern, jnp.abs(weight), prior)
        return Fit(
            jnp.where(mask, weight, 0), mask, ReconstructionError(), _ONLY_ZEROS.format("it")
        )
    if whole := parts.get(tuple(range(weight.shape[1]))):
        return _fit_part(path, weight, whole, pattern, prior, solver)
    return _fit_groups(path, np.asarray(weight), parts, pattern, prior, solver)


def with_inputs(path: str, parts: Parts) -> Parts:
    """The parts of a layer that got something other than zeros. It refuses NaN and infinity."""
    energies = {columns: np.asarray(_diagonal(each.gram)) for columns, each in parts.items()}
    if not all(np.isfinite(each).all() for each in energies.values()):
        raise ValueError(
            f"The inputs of {path!r} hold NaN or infinity. Check the batches, and that fn gives "
            "finite results for them. If the padding is at fault, mark it with valid=."
        )
    return {columns: each for columns, each in parts.items() if energies[columns].any()}


def refit_rows(
    path: str, weight: Any, parts: Parts, kept: np.ndarray, *, has_bias: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The matrix that comes closest to the dense model's outputs with only the kept rows.

    With it comes what to add to the layer's bias. `kept` is a mask that is alike in the columns of
    each part, and the parts need their `sums`.
    """
    weight = np.asarray(weight)
    new = np.where(kept, weight, np.zeros((), weight.dtype))
    shift = np.zeros(weight.shape[1])
    for key, each in with_inputs(path, parts).items():
        columns: Any = slice(None) if len(key) == weight.shape[1] else list(key)
        if each.residual is not None:
            sums = *each.sums[:2], np.asarray(each.sums[2])[columns]
            each = each._replace(residual=np.asarray(each.residual)[:, columns], sums=sums)
        rows = kept[:, key[0]]
        new[:, columns], shift[columns] = _refitted(weight[:, columns], each, rows, has_bias)
    if not (np.isfinite(new).all() and np.isfinite(shift).all()):
        raise FloatingPointError(
            f"Refitting gave {path!r} weights that are not finite as {weight.dtype}. Run the model "
            "in a wider dtype, or give more batches."
        )
    return new, shift


def _fit_part(
    path: str, weight: Any, statistics: Statistics, pattern: Pattern, prior: Any, solver: Solver
) -> Fit:
    tokens, gram, cross, residual, _ = statistics
    target, mean_gram = _prepared(weight, gram, tokens)
    if cross is not None:
        target = _retarget(target, gram, cross, residual, getattr(solver, "damping", None))
        if not all_finite(target):
            raise ValueError(
                f"The dense model gives {path!r} inputs that hold NaN or infinity, so its drift "
                "cannot be corrected. Run it in a wider dtype, or give correct_drift=False."
            )
    result = solver.solve(target, mean_gram, pattern, prior=prior)
    if (
        not isinstance(result, tuple | list)
        or len(result) != 2
        or np.shape(result[0]) != weight.shape
    ):
        raise TypeError(
            f"{solver} did not return the pair (weight, mask) of shape {weight.shape} for {path!r}."
        )
    mask = checked_mask(result[1], weight, prior, f"{solver}, for {path!r},")
    new, lost, total = _finished(weight, target, result[0], mask, gram)
    if not all_finite(new):
        raise FloatingPointError(
            f"{solver} gave {path!r} weights that are not finite as {weight.dtype}. "
            "Give the solver more damping, or more batches."
        )
    return Fit(new, mask, ReconstructionError(float(lost), float(total), int(tokens)))


def _fit_groups(
    path: str, weight: np.ndarray, parts: Parts, pattern: Pattern, prior: Any, solver: Solver
) -> Fit:
    """For outputs with different inputs, as in a grouped convolution, which no one Gram describes.

    The pattern spans the groups, so it ranks them together by weight × input norm. The solver then
    refits each group to that mask.
    """
    norms = {c: np.sqrt(np.asarray(_diagonal(s.gram)) / int(s.tokens)) for c, s in parts.items()}
    scale = np.full(weight.shape, np.mean(list(norms.values())))
    for columns, norm in norms.items():
        scale[:, columns] = norm[:, None]
    scores = jnp.asarray(np.abs(weight).astype(scale.dtype) * scale)
    mask = np.asarray(choose(pattern, scores, prior))
    new, reconstructions = np.where(mask, weight, np.zeros((), weight.dtype)), []
    for columns, each in parts.items():
        if each.residual is not None:
            each = each._replace(residual=np.asarray(each.residual)[:, columns])
        part = _fit_part(path, weight[:, columns], each, Unstructured(0), mask[:, columns], solver)
        new[:, columns] = part.weight
        reconstructions.append(part.reconstruction)
    reconstruction = ReconstructionError.summed(reconstructions)._replace(
        tokens=max(each.tokens for each in reconstructions)
    )
    idle = weight.shape[1] - sum(map(len, parts))
    fallback = "partly " + _ONLY_ZEROS.format(f"{idle} of its outputs") if idle else None
    return Fit(jnp.asarray(new), jnp.asarray(mask), reconstruction, fallback)


_diagonal = jax.jit(jnp.diagonal)


@jax.jit
def _prepared(weight: jax.Array, gram: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    return weight.astype(working_dtype(weight.dtype)), gram / tokens.astype(gram.dtype)


@jax.jit
def _finished(
    old: jax.Array, target: jax.Array, new: jax.Array, mask: jax.Array, gram: jax.Array
) -> tuple[jax.Array, ...]:
    """The new weight as it will be stored, and its error once rounded so."""

    def energy(matrix: jax.Array) -> jax.Array:
        return jnp.maximum((matrix * jnp.matmul(gram, matrix, precision="highest")).sum(), 0)

    # Without the barrier, the GPU compiler drops the cast down and up again.
    new = jax.lax.optimization_barrier(jnp.where(mask, new, 0).astype(old.dtype))
    return new, energy(new.astype(target.dtype) - target), energy(target)


@jax.jit(static_argnums=4)
def _retarget(
    weight: jax.Array,
    gram: jax.Array,
    cross: jax.Array,
    residual: jax.Array | None,
    damping: float | None,
) -> jax.Array:
    """The weight that comes closest to the dense model's results, from the pruned one's inputs."""
    with jax.default_matmul_precision("highest"):
        pull = cross @ weight if residual is None else cross @ weight + residual
        return weight + _solve(gram + jnp.diag(ridge(gram, damping)), pull)


@jax.jit(static_argnums=3)
def _refitted(
    weight: jax.Array, statistics: Statistics, kept: jax.Array, has_bias: bool
) -> tuple[jax.Array, jax.Array]:
    """`_retarget` for some of the rows, which make up for the others too."""

    def refit(weight: Any, statistics: Statistics, kept: Any) -> tuple[jax.Array, jax.Array]:
        tokens, gram, cross, residual, (inputs, drift, stream) = statistics
        tokens, dense = tokens.astype(gram.dtype), weight.astype(gram.dtype)
        removed = jnp.where(kept[:, None], 0, dense)
        pull, missing = gram @ removed, inputs @ removed
        if cross is not None:
            pull, missing = pull + cross @ dense, missing + drift @ dense
        if residual is not None:
            pull, missing = pull + residual, missing + stream
        damped = gram + jnp.diag(channel_ridge(gram, tokens))
        if has_bias:  # It takes the means, and leaves the weights what varies.
            damped -= jnp.outer(inputs, inputs / tokens)
            pull -= jnp.outer(inputs, missing / tokens)
        damped = jnp.where(jnp.outer(kept, kept), damped, jnp.eye(len(gram), dtype=gram.dtype))
        change = _solve(damped, jnp.where(kept[:, None], pull, 0))
        return (dense - removed + change).astype(weight.dtype), (missing - inputs @ change) / tokens

    with jax.default_matmul_precision("highest"):
        return freely_sharded(refit, weight, statistics, kept)


def _solve(matrix: jax.Array, right: jax.Array) -> jax.Array:
    return jax.scipy.linalg.cho_solve((cholesky(matrix), True), right)
