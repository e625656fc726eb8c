"""What a solver is, and the parts that the built-in ones share."""

import abc
import contextlib
import functools
import warnings
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import Layout
from jaxsparse.core.messages import PruningWarning
from jaxsparse.core.sharding import freely_sharded, is_traced, place_like
from jaxsparse.patterns.base import Pattern, as_array

Pruned = tuple[jax.Array, jax.Array]
"""A weight, and its mask."""


@runtime_checkable
class Solver(Protocol):
    """Prunes one matrix, given the statistics of its inputs. Your own needs only `solve`.

    `one_shot` also reads two attributes, if it has them. With `correct_drift`, each weight is first
    refitted to the dense model's outputs, as for `ADMM`. With `diagonal_only`, the rest of a wide
    layer's Gram matrix is only estimated, as for `Wanda`.
    """

    def solve(self, weight: Any, gram: Any, pattern: Pattern, prior: Any = None) -> Pruned:
        """The pruned `(in, out)` weight and its mask, for `gram` = XᵀX / tokens."""
        ...


class MatrixSolver(abc.ABC):
    """Checks the arguments, and runs a method compiled and in float32 at the least."""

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
        """
        weight, gram = as_array(weight), as_array(gram)
        prior = None if prior is None else as_array(prior)
        _check_problem(weight, gram, pattern, prior)
        is_traceable = _can_be_traced(Static(pattern), weight.shape, prior is not None)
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


@jax.tree_util.register_static
class Static:
    """Any object, as it is now, as a static argument. One with no hash equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value
        # Code that was compiled for an object must not serve it once an attribute is set anew.
        self._attributes = dict(getattr(value, "__dict__", {}))
        self._key = _key(value), tuple(map(_key, self._attributes.values()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def _key(value: Any) -> object:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value  # Named tuples of two classes may be equal.


def _can_be_traced(pattern: Static, shape: tuple[int, ...], has_prior: bool) -> bool:
    """False for a pattern that needs values, as one in NumPy does."""
    inner = getattr(pattern.value, "inner", pattern)  # That of a `MatrixPattern`.
    if type(getattr(inner, "value", None)).__module__.startswith("jaxsparse."):
        return True
    prior = jax.ShapeDtypeStruct(shape, bool) if has_prior else None
    try:
        jax.eval_shape(
            functools.partial(choose, pattern.value), jax.ShapeDtypeStruct(shape, "f"), prior
        )
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return False
    return True


@jax.jit(static_argnums=0)
def _solve(solver: MatrixSolver, pattern: Static, *problem: Any) -> Pruned:
    def solve(weight: jax.Array, gram: jax.Array, prior: jax.Array | None) -> Pruned:
        dtype = working_dtype(weight.dtype)
        with jax.default_matmul_precision("highest"):
            gram = normalised(gram.astype(working_dtype(gram.dtype))).astype(dtype)
            new, mask = solver._prune(weight.astype(dtype), gram, pattern.value, prior)
        return jnp.where(mask, new, 0).astype(weight.dtype), mask

    return freely_sharded(solve, *problem)


def choose(pattern: Pattern, scores: jax.Array, prior: Any) -> jax.Array:
    """A pattern's mask for a matrix. What the prior prunes stays pruned, whatever it returns."""
    return checked_mask(pattern.mask(scores, Layout(), prior=prior), scores, prior, f"{pattern}")


def checked_mask(mask: Any, matrix: Any, prior: Any, source: str) -> jax.Array:
    """The mask within the prior, once it is known to be one for this matrix."""
    dtype = getattr(mask, "dtype", type(mask).__name__)
    if np.shape(mask) != matrix.shape or str(dtype) != "bool":
        raise ValueError(
            f"{source} gave a mask of shape {np.shape(mask)} and dtype {dtype}. It must return a "
            f"bool array of the matrix's shape, {matrix.shape}."
        )
    return jnp.asarray(mask if prior is None else mask & prior)


def working_dtype(dtype: Any) -> Any:
    """float32, unless the arrays are wider still."""
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def normalised(gram: jax.Array) -> jax.Array:
    """Scaled by a power of two, which rounds nothing. The identity stands in for zeros."""
    largest = jnp.diagonal(gram).max()
    scaled = gram * jnp.ldexp(jnp.ones_like(largest), -jnp.frexp(largest)[1])
    return jnp.where(largest == 0, jnp.eye(len(gram), dtype=gram.dtype), scaled)


def ridge(gram: jax.Array, damping: float | None = None) -> jax.Array:
    """What to add to each diagonal entry, to keep a fit from learning the calibration set by heart.

    A few inputs of a language model are thousands of times larger than the rest, so the unit is
    the geometric mean of the diagonal, which they barely move.
    """
    energies = jnp.diagonal(gram)
    if damping is None:  # A narrow layer has too few weights for each output to overfit.
        damping = 0.1 * len(gram) / (len(gram) + 100)
    alive = energies > 0
    typical = jnp.exp(jnp.log(jnp.where(alive, energies, 1)).sum() / jnp.maximum(alive.sum(), 1))
    # The second term keeps the largest inputs apart in float32, however alike they are.
    return damping * typical + 1e-4 * energies


def cholesky(matrix: jax.Array) -> jax.Array:
    """The lower factor of a matrix that is known to be symmetric."""
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)


def inverse_factor(matrix: jax.Array) -> jax.Array:
    """The lower triangular F with FᵀF = matrix⁻¹."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(cholesky(matrix), identity, lower=True)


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
    if prior is not None and (prior.shape != weight.shape or prior.dtype != bool):
        raise ValueError(
            f"The prior is {prior.dtype}{list(prior.shape)}, but it must be a mask of the weight's "
            f"shape: bool{list(weight.shape)}, True where a weight is still kept."
        )
    for name, array in {"weight": weight, "Gram matrix": gram}.items():
        if not is_traced(array):
            with jax.ensure_compile_time_eval():
                if not all_finite(array):
                    raise ValueError(
                        f"The {name} holds NaN or infinity, so nothing can be fitted to it. "
                        "Check the model and its calibration data."
                    )


@jax.jit
def all_finite(array: jax.Array) -> jax.Array:
    """Whether there is neither a NaN nor an infinity."""
    return jnp.isfinite(array).all()
