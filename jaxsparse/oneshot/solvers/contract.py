"""What a solver is to `one_shot`: a method `solve`, and the `needs` that it declares."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import jax

from jaxsparse.core.checks import check_number
from jaxsparse.patterns.base import Pattern

_PROPERTIES = (property, functools.cached_property)

Pruned = tuple[jax.Array, jax.Array]
"""A weight, and its mask."""


@dataclasses.dataclass(frozen=True)
class SolverNeeds:
    """What a solver needs of `one_shot`. By default, the exact Gram matrix and the weight as it is.

    Attributes:
        correct_drift: Whether each weight is first refitted to the dense model's outputs.
        damping: The ridge of that refit, as for `ADMM`.
        diagonal_only: Whether the rest of a wide layer's Gram matrix may be an estimate.

    >>> js.ADMM(damping=0.01).needs
    SolverNeeds(correct_drift=True, damping=0.01, diagonal_only=False)
    """

    correct_drift: bool = False
    damping: float | None = None
    diagonal_only: bool = False

    def __post_init__(self) -> None:
        if self.correct_drift and self.damping is not None:
            check_number("damping", self.damping)


@runtime_checkable
class Solver(Protocol):
    """Prunes one matrix, given the Gram matrix of its inputs. Your own needs only `solve`.

    It may declare a `SolverNeeds` as its attribute `needs`. If it does not, it gets drift
    correction where a solver that it holds as an attribute does, so a wrapper loses nothing. It
    may hold just the method `solve`, also inside `jax.jit` or `functools.partial`. An attribute
    with the name of one of the fields, such as `correct_drift`, overrides that field.

    >>> class Magnitude:
    ...     needs = js.SolverNeeds(correct_drift=True)
    ...
    ...     def solve(self, weight, gram, pattern, prior=None):
    ...         mask = pattern.mask(abs(weight), prior=prior)
    ...         return weight * mask, mask
    >>> params, batches = {"w": jnp.array([[1.0], [2.0]])}, [jnp.eye(2)]
    >>> fn = lambda p, x: x @ p["w"]
    >>> js.one_shot(fn, params, batches, js.NM(1, 2), solver=Magnitude()).params["w"].tolist()
    [[0.0], [2.0]]
    """

    def solve(self, weight: Any, gram: Any, pattern: Pattern, prior: Any = None) -> Pruned:
        """The pruned `(in, out)` weight and its mask, for `gram` = XᵀX / tokens."""
        ...


def check_solver(solver: Any) -> None:
    """Requires an object with a method `solve`."""
    if not _is_solver(solver):
        raise TypeError(
            f"solver={solver!r} is not a solver. Give js.ADMM(), js.SparseGPT(), js.Wanda(), or an "
            "object with a method solve(weight, gram, pattern, prior=None)."
        )


def needs_of(solver: Solver, wrappers: tuple[Solver, ...] = ()) -> SolverNeeds:
    """A solver's needs, by the rules in `Solver`'s docstring. `wrappers` are those that hold it."""
    needs = getattr(solver, "needs", None)
    if needs is None:
        needs = _inherited_needs(solver, wrappers)
    if not isinstance(needs, SolverNeeds):
        raise TypeError(
            f"{type(solver).__name__}.needs is {needs!r}, but it must be a js.SolverNeeds, such as "
            "js.SolverNeeds(correct_drift=True) or js.ADMM().needs."
        )
    overrides = {}
    for field in dataclasses.fields(SolverNeeds):
        if hasattr(solver, field.name):
            overrides[field.name] = getattr(solver, field.name)
    return dataclasses.replace(needs, **overrides)


def _inherited_needs(solver: Solver, wrappers: tuple[Solver, ...]) -> SolverNeeds:
    """Never `diagonal_only`, as the wrapper itself may read all of the Gram matrix."""
    wrappers = (*wrappers, solver)
    for inner in _held_solvers(solver):
        if any(inner is wrapper for wrapper in wrappers):
            continue
        needs = needs_of(inner, wrappers)
        if needs.correct_drift:
            return dataclasses.replace(needs, diagonal_only=False)
    return SolverNeeds()


def _held_solvers(solver: Solver) -> Iterator[Solver]:
    """The solvers among its attributes: alone, in a list or a dict, or as their bound `solve`."""
    for name in dir(solver):
        # A property is not run: it could do anything.
        is_property = isinstance(getattr(type(solver), name, None), _PROPERTIES)
        if is_property or name.startswith("__"):
            continue
        for item in _items(getattr(solver, name, None)):
            owner = _owner(item)
            if _is_solver(owner) and not inspect.ismodule(owner):  # `np.linalg` has a `solve` too.
                yield owner


def _owner(item: Any) -> Any:
    """The object of a bound method, also inside `jax.jit` or a `partial`, or else `item`."""
    if _is_solver(item):
        return item
    if inspect.ismethod(item):
        return item.__self__
    if isinstance(item, functools.partial):
        return _owner(item.func)
    if callable(item) and hasattr(item, "__wrapped__"):
        return _owner(inspect.unwrap(item, stop=inspect.ismethod))
    return item


def _items(attribute: Any) -> list[Any]:
    if isinstance(attribute, dict):
        return list(attribute.values())
    if isinstance(attribute, list | tuple) and not _is_solver(attribute):
        return list(attribute)
    return [attribute]


def _is_solver(candidate: Any) -> bool:
    return not isinstance(candidate, type) and callable(getattr(candidate, "solve", None))
