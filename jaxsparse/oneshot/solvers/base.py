"""The base class of the built-in solvers, and the parts that they share."""

import abc
import contextlib
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse.calibration.linalg import working_dtype
from jaxsparse.core.checks import check_finite, check_mask
from jaxsparse.core.layout import Layout
from jaxsparse.core.messages import PruningWarning
from jaxsparse.core.sharding import freely_sharded, place_like
from jaxsparse.oneshot.solvers.contract import Pruned, SolverNeeds
from jaxsparse.oneshot.solvers.matrix_pattern import Static, unwrap
from jaxsparse.patterns.base import Pattern, as_array


class MatrixSolver(abc.ABC):
    """Checks the arguments, and runs a method compiled and in float32 at the least."""

    @property
    def needs(self) -> SolverNeeds:
        """What it needs of `one_shot`."""
        return SolverNeeds()

    def solve(self, weight: Any, gram: Any, pattern: Pattern, prior: Any = None) -> Pruned:
        """Prunes one matrix. It works under `jit` and `vmap`.

        Args:
            weight: An `(in, out)` matrix.
            gram: XᵀX / tokens, for the layer's inputs X of shape `(tokens, in)`. If it is all
                zeros, the weights are pruned by magnitude.
            pattern: What to prune it to. One that JAX cannot trace runs slowly, with a warning.
            prior: An earlier mask. What it prunes stays pruned, and counts toward the sparsity.

        Returns:
            The new weight, with the dtype and the sharding of the old one, and its mask.

        >>> x = jnp.array([[1.0, 0.1], [2.0, -0.1]])  # The second input hardly counts.
        >>> weight, mask = js.ADMM().solve(jnp.array([[1.0], [2.0]]), x.T @ x / 2, js.NM(1, 2))
        >>> mask.tolist()
        [[True], [False]]
        """
        weight = as_array(weight)
        gram = as_array(gram)
        prior = None if prior is None else as_array(prior)
        _check_problem(weight, gram, pattern, prior)
        is_traceable = _can_be_traced(pattern, weight.shape, prior is not None)
        if not is_traceable:
            warnings.warn(
                f"JAX cannot trace the mask method of {pattern!r}, so {type(self).__name__} runs "
                "uncompiled, which is far slower. Write the pattern with jax.numpy.",
                PruningWarning,
                stacklevel=2,
            )
        with contextlib.nullcontext() if is_traceable else jax.disable_jit():
            new, mask = _solve(self, Static(pattern), weight, gram, prior)
        return place_like(new, weight), place_like(mask, weight)

    @abc.abstractmethod
    def _prune(self, weight: jax.Array, gram: jax.Array, pattern: Pattern, prior: Any) -> Pruned:
        """The method itself, which obeys the prior. The Gram matrix's largest entry is about 1."""


def _can_be_traced(pattern: Pattern, shape: tuple[int, ...], has_prior: bool) -> bool:
    """False for a pattern that needs values, as one in NumPy does."""
    if type(unwrap(pattern)).__module__.startswith("jaxsparse."):
        return True
    scores = jax.ShapeDtypeStruct(shape, jnp.float32)
    prior = jax.ShapeDtypeStruct(shape, bool) if has_prior else None
    try:
        jax.eval_shape(functools.partial(choose, pattern), scores, prior)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return False
    return True


@jax.jit(static_argnums=0)
def _solve(solver: MatrixSolver, pattern: Static, *problem: Any) -> Pruned:
    def solve(weight: jax.Array, gram: jax.Array, prior: jax.Array | None) -> Pruned:
        dtype = working_dtype(weight.dtype)
        with jax.default_matmul_precision("highest"):
            gram = _normalized(gram.astype(working_dtype(gram.dtype))).astype(dtype)
            new, mask = solver._prune(weight.astype(dtype), gram, pattern.value, prior)
        return jnp.where(mask, new, 0).astype(weight.dtype), mask

    return freely_sharded(solve, *problem)


def choose(pattern: Pattern, scores: jax.Array, prior: Any) -> jax.Array:
    """A pattern's mask for a matrix. What the prior prunes stays pruned, whatever it returns."""
    return checked_mask(pattern.mask(scores, Layout(), prior=prior), scores, prior, f"{pattern}")


def checked_mask(mask: Any, matrix: Any, prior: Any, source: str) -> jax.Array:
    """The mask within the prior, once it is known to be one for this matrix."""
    check_mask(f"The mask from {source}", mask, matrix.shape)
    return jnp.asarray(mask if prior is None else mask & prior)


def _normalized(gram: jax.Array) -> jax.Array:
    """Scaled by a power of two, which rounds nothing. The identity stands in for zeros."""
    largest = jnp.diagonal(gram).max()
    _, exponent = jnp.frexp(largest)
    scaled = gram * jnp.ldexp(jnp.ones_like(largest), -exponent)
    return jnp.where(largest == 0, jnp.eye(len(gram), dtype=gram.dtype), scaled)


def _check_problem(weight: Any, gram: Any, pattern: Any, prior: Any) -> None:
    if weight.ndim != 2 or not jnp.issubdtype(weight.dtype, jnp.floating):
        raise ValueError(
            f"The weight is {weight.dtype}{list(weight.shape)}, but a solver takes a floating "
            "(in, out) matrix. Reshape or cast it, or let js.one_shot do so."
        )
    if gram.shape != (len(weight),) * 2:
        raise ValueError(
            f"The Gram matrix has shape {gram.shape}, but a weight of shape {weight.shape} needs "
            f"{(len(weight),) * 2}. Give the weight as (in, out), and gram = X.T @ X / len(X)."
        )
    if not callable(getattr(pattern, "mask", None)):
        raise TypeError(f"{pattern!r} is not a pattern. Give one such as js.Unstructured(0.5).")
    if prior is not None:
        check_mask("The prior", prior, weight.shape)
    consequence = "nothing can be fitted to it. Check the model and its calibration data."
    check_finite("The weight", weight, consequence)
    check_finite("The Gram matrix", gram, consequence)
