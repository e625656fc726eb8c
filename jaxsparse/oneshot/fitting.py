"""Pruning one layer with a solver, given its statistics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.calibration.linalg import ridge, working_dtype
from jaxsparse.calibration.refit import refit
from jaxsparse.calibration.statistics import LayerStatistics, Statistics, input_energies
from jaxsparse.core.checks import is_finite
from jaxsparse.core.errors import InputError
from jaxsparse.oneshot.solvers.base import checked_mask, choose
from jaxsparse.oneshot.solvers.contract import Solver, SolverNeeds
from jaxsparse.patterns.base import Pattern
from jaxsparse.patterns.ranked import Unstructured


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
    def summed(cls, parts: Sequence["ReconstructionError"]) -> "ReconstructionError":
        lost = sum(part.lost for part in parts)
        total = sum(part.total for part in parts)
        return cls(lost, total, sum(part.tokens for part in parts))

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


class LayerFitter(NamedTuple):
    """A solver and its needs, at work on the weight with this path.

    Attributes:
        scales: What each output's error is multiplied by, or None if all count alike.
    """

    path: str
    solver: Solver
    needs: SolverNeeds
    scales: np.ndarray | None = None

    def fit(self, weight: Any, statistics: LayerStatistics, pattern: Pattern, prior: Any) -> Fit:
        """Prunes the matrix of one layer."""
        if not statistics:
            mask = choose(pattern, jnp.abs(weight), prior)
            fallback = "pruned by magnitude: calibration gave it no input but zeros"
            return Fit(jnp.where(mask, weight, 0), mask, ReconstructionError(), fallback)
        all_columns = tuple(range(weight.shape[1]))
        if all_columns in statistics:
            return self._fit_matrix(weight, statistics[all_columns], pattern, prior)
        return self._fit_groups(np.asarray(weight), statistics, pattern, prior)

    def _fit_matrix(self, weight: Any, statistics: Statistics, pattern: Pattern, prior: Any) -> Fit:
        target, mean_gram = _prepared(weight, statistics.gram, statistics.tokens)
        if statistics.drift is not None:
            target = self._correct_drift(target, statistics)
        scaled = target if self.scales is None else target * self.scales[None]
        result = self.solver.solve(scaled, mean_gram, pattern, prior=prior)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or np.shape(result[0]) != weight.shape:
            raise TypeError(
                f"{self.solver} did not return the pair (weight, mask) of shape {weight.shape} for "
                f"{self.path!r}."
            )
        mask = checked_mask(result[1], weight, prior, f"{self.solver}, for {self.path!r},")
        new = result[0]
        if self.scales is not None:  # What the solver left as it was must not be rounded.
            new = jnp.where(new == scaled, target, new / self.scales[None])
        new, lost, total = _finished(weight, target, new, mask, statistics.gram)
        if not is_finite(new):
            raise FloatingPointError(
                f"{self.solver} gave {self.path!r} weights that are not finite as {weight.dtype}. "
                "Give the solver more damping, or more batches."
            )
        error = ReconstructionError(float(lost), float(total), int(statistics.tokens))
        return Fit(new, mask, error)

    def _correct_drift(self, weight: jax.Array, statistics: Statistics) -> jax.Array:
        target, _ = refit(weight, statistics, ridge(statistics.gram, self.needs.damping))
        if not is_finite(target):
            raise InputError(
                f"The dense model gives {self.path!r} inputs that hold NaN or infinity, so its "
                "drift cannot be corrected. Run it in a wider dtype, or give correct_drift=False."
            )
        return target

    def _fit_groups(
        self, weight: np.ndarray, statistics: LayerStatistics, pattern: Pattern, prior: Any
    ) -> Fit:
        """For outputs with different inputs, as in a grouped convolution, which no one Gram has.

        The pattern spans the groups, so it ranks them together by weight × input norm. The solver
        then refits each group to that mask.
        """
        scores = _scaled_by_input_norms(weight, statistics)
        if self.scales is not None:
            scores *= self.scales[None]
        mask = np.asarray(choose(pattern, scores, prior))
        unscaled = self._replace(scales=None)
        new = np.where(mask, weight, np.zeros((), weight.dtype))
        errors = []
        for columns, own in statistics.items():
            group = unscaled._fit_matrix(weight[:, columns], own, Unstructured(0), mask[:, columns])
            new[:, columns] = group.weight
            errors.append(group.reconstruction)
        tokens = max(error.tokens for error in errors)
        error = ReconstructionError.summed(errors)._replace(tokens=tokens)

        fallback = None
        idle = weight.shape[1] - sum(map(len, statistics))
        if idle:
            fallback = (
                f"partly pruned by magnitude: calibration gave {idle} of its outputs no input but "
                "zeros"
            )
        return Fit(jnp.asarray(new), jnp.asarray(mask), error, fallback)


def _scaled_by_input_norms(weight: np.ndarray, statistics: LayerStatistics) -> jax.Array:
    """Wanda's scores. Outputs without statistics take the mean of the others' norms."""
    norms = {}
    for columns, own in statistics.items():
        norms[columns] = np.sqrt(np.asarray(input_energies(own.gram)) / int(own.tokens))
    scale = np.full(weight.shape, np.mean(list(norms.values())))
    for columns, norm in norms.items():
        scale[:, columns] = norm[:, None]
    return jnp.asarray(np.abs(weight).astype(scale.dtype) * scale)


@jax.jit
def _prepared(weight: jax.Array, gram: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weight and the Gram matrix as a solver takes them."""
    return weight.astype(working_dtype(weight.dtype)), gram / tokens.astype(gram.dtype)


@jax.jit
def _finished(
    old: jax.Array, target: jax.Array, new: jax.Array, mask: jax.Array, gram: jax.Array
) -> tuple[jax.Array, ...]:
    """The new weight as it will be stored, its error once rounded so, and the target's energy."""

    def energy(matrix: jax.Array) -> jax.Array:
        return jnp.maximum((matrix * jnp.matmul(gram, matrix, precision="highest")).sum(), 0)

    # Without the barrier, the GPU compiler drops the cast down and up again.
    new = jax.lax.optimization_barrier(jnp.where(mask, new, 0).astype(old.dtype))
    return new, energy(new.astype(target.dtype) - target), energy(target)
