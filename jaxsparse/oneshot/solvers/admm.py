"""ADMM: the mask and the kept weights, searched for together."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.calibration.linalg import inverse_factor, refit_kept, ridge
from jaxsparse.core.checks import check_integer, check_positive
from jaxsparse.oneshot.solvers.base import MatrixSolver, choose
from jaxsparse.oneshot.solvers.contract import Pruned, SolverNeeds
from jaxsparse.patterns.base import Pattern


class _Iterate(NamedTuple):
    """V − W, Y, Z and Z's mask, in the notation of `ADMM`."""

    change: jax.Array
    dual: jax.Array
    sparse: jax.Array
    mask: jax.Array


@dataclasses.dataclass(frozen=True)
class ADMM(MatrixSolver):
    """Minimizes tr((Z − W)ᵀ H (Z − W)) over the Z that satisfy the pattern, whichever it is.

    It alternates between a dense fit V and its sparse copy Z, tied by a rising penalty ρ:

        Z ← prune(V + Y / ρ);   Y ← Y + ρ (V − Z)
        V ← W + (H + σ)⁻¹ (ρ (Z − W) − Y + (σ − ρ) (V − W))

    The last term lets one inverse serve every penalty, so a step is one matmul. Inputs are
    scaled so that a weight's size is the cost of removing it when the others make up for it.
    Conjugate gradients then refit the weights on the last mask.

    After Boža, "Fast and Effective Weight Update for Pruned Large Language Models", 2024, and Meng
    et al., "ALPS", 2024.

    Attributes:
        steps: The number of steps. The mask is chosen afresh at each.
        penalty: ρ at the first and the last step, relative to a typical diagonal entry of H.
        refit_steps: The number of conjugate-gradient steps.
        damping: The share of the geometric mean of H's diagonal that is added to it, against
            overfitting. By default 0.1 · in / (in + 100). With many more than 30 tokens for each
            input, less may do better.
        correct_drift: Whether `one_shot` fits each layer to the *dense* model's activations, so
            that it makes up for the errors of the layers before it. That doubles the activations.

    >>> weight, gram = jnp.array([[1.0], [2.0]]), jnp.array([[2.0, 1.0], [1.0, 2.0]])
    >>> js.ADMM().solve(weight, gram, js.Unstructured(0.5))[0].ravel().round(1).tolist()
    [0.0, 2.5]
    """

    steps: int = 16
    penalty: tuple[float, float] = (0.1, 0.75)
    refit_steps: int = 3
    damping: float | None = None
    correct_drift: bool = True

    def __post_init__(self) -> None:
        check_integer("steps", self.steps)
        check_integer("refit_steps", self.refit_steps, least=0)
        if not isinstance(self.penalty, tuple | list) or len(self.penalty) != 2:
            raise TypeError(f"ADMM got penalty={self.penalty!r}. Give (first, last), as (0.1, 1).")
        object.__setattr__(self, "penalty", tuple(self.penalty))
        for value in self.penalty:
            check_positive("penalty", value)
        if self.damping is not None:
            check_positive("damping", self.damping)

    @property
    def needs(self) -> SolverNeeds:
        """What it needs of `one_shot`: with `correct_drift`, a weight that is refitted first."""
        return SolverNeeds(self.correct_drift, self.damping)

    def _prune(self, weight: jax.Array, gram: jax.Array, pattern: Pattern, prior: Any) -> Pruned:
        damped = gram + jnp.diag(ridge(gram, self.damping))
        scale = _saliency_scale(damped)[:, None]
        hessian = damped / scale / scale.T
        dense = weight * scale
        sparse, mask = self._search(dense, hessian, pattern, prior)
        return refit_kept(sparse, mask, dense, hessian, self.refit_steps) / scale, mask

    def _search(self, dense: jax.Array, hessian: jax.Array, pattern: Pattern, prior: Any) -> Pruned:
        # The step is stable for every penalty up to twice the shift.
        shift = max(self.penalty) / 2
        factor = inverse_factor(hessian + shift * jnp.eye(len(hessian), dtype=hessian.dtype))
        inverse = factor.T @ factor

        def step(state: _Iterate, rho: Any) -> tuple[_Iterate, None]:
            pulled = dense + state.change + state.dual / rho
            mask = choose(pattern, jnp.abs(pulled), prior)
            sparse = jnp.where(mask, pulled, 0)
            dual = rho * (pulled - sparse)
            change = inverse @ (rho * (sparse - dense) - dual + (shift - rho) * state.change)
            return _Iterate(change, dual, sparse, mask), None

        zeros = jnp.zeros_like(dense)
        first = _Iterate(zeros, zeros, dense, jnp.ones(dense.shape, bool))
        penalties = np.geomspace(*self.penalty, self.steps, dtype=dense.dtype)
        last, _ = jax.lax.scan(step, first, penalties)
        return last.sparse, last.mask


def _saliency_scale(gram: jax.Array) -> jax.Array:
    """1 / √(H⁻¹)ᵢᵢ, times a constant that leaves the scaled diagonal a geometric mean of 1."""
    scale = 1 / jnp.linalg.norm(inverse_factor(gram), axis=0)
    return scale * jnp.exp(jnp.log(jnp.sqrt(jnp.diagonal(gram)) / scale).mean())
