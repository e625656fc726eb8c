"""The linear algebra that the solvers and the refit share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_TOKENS_PER_INPUT = 4


def working_dtype(dtype: Any) -> Any:
    """float32, unless the arrays are wider still."""
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


@jax.jit(static_argnums=1, inline=True)
def ridge(gram: jax.Array, damping: float | None = None) -> jax.Array:
    """What to add to each diagonal entry, to keep a fit from overfitting the calibration set.

    A few inputs of a language model are thousands of times larger than the rest, so the unit is
    the geometric mean of the diagonal, which they barely move.
    """
    energies = jnp.diagonal(gram)
    if damping is None:  # A narrow layer has too few weights for each output to overfit.
        damping = 0.1 * len(gram) / (len(gram) + 100)
    alive = energies > 0
    log_energies = jnp.log(jnp.where(alive, energies, 1))
    geometric_mean = jnp.exp(log_energies.sum() / jnp.maximum(alive.sum(), 1))
    # The second term keeps the largest inputs apart in float32, however alike they are.
    return damping * geometric_mean + 1e-4 * energies


@jax.jit
def channel_ridge(gram: jax.Array, tokens: Any) -> jax.Array:
    """The solvers' ridge, but less where there are too many tokens to overfit."""
    share = jnp.minimum(1, _TOKENS_PER_INPUT * len(gram) / jnp.asarray(tokens, gram.dtype))
    return share * ridge(gram) + (1 - share) * ridge(gram, 0.0)


def cholesky(matrix: jax.Array) -> jax.Array:
    """The lower factor of a matrix that is known to be symmetric."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def inverse_factor(matrix: jax.Array) -> jax.Array:
    """The lower triangular F with FᵀF = matrix⁻¹."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(cholesky(matrix), identity, lower=True)


class _CGState(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    residual_norm: jax.Array


def refit_kept(
    sparse: jax.Array, mask: jax.Array, dense: jax.Array, hessian: jax.Array, steps: int
) -> jax.Array:
    """Moves the kept weights of `sparse` toward the outputs of `dense`.

    It is preconditioned conjugate gradients, for all the outputs at once.
    """

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return (a * b).sum(0, keepdims=True)

    def ratio(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)

    def step(_: int, state: _CGState) -> _CGState:
        preconditioned = state.residual / jnp.diagonal(hessian)[:, None]
        norm = dot(state.residual, preconditioned)
        direction = preconditioned + ratio(norm, state.residual_norm) * state.direction
        image = jnp.where(mask, hessian @ direction, 0)
        length = ratio(norm, dot(direction, image))
        solution = state.solution + length * direction
        return _CGState(solution, state.residual - length * image, direction, norm)

    residual = jnp.where(mask, hessian @ (dense - sparse), 0)
    start = _CGState(sparse, residual, jnp.zeros_like(sparse), jnp.zeros_like(sparse[:1]))
    return jax.lax.fori_loop(0, steps, step, start).solution
