"""The function that a rewrite returns."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.nnx_state import Updated, with_updates
from jaxsparse.core.paths import PyTree, flatten, flatten_with_paths, nearest
from jaxsparse.ir.load import ALL_BUT_REMAT
from jaxsparse.ir.program import Value
from jaxsparse.ir.trace import Skeleton, Traced, is_array, trace


@dataclasses.dataclass(unsafe_hash=True)
class _Call:
    """All of a call that is not an array: what its compiled form is looked up by.

    Attributes:
        given: The caller's own params, for as long as the call lasts. A tree that is rebuilt from
            its skeleton has lost which NNX variables are shared.
    """

    params: Skeleton
    arguments: Skeleton
    given: PyTree = dataclasses.field(compare=False)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Result:
    skeleton: Skeleton


def trace_call(fn: Callable[..., Any], params: PyTree, *args: Any) -> Traced:
    """Traces a model as it is rewritten: with its `remat`s, prints and callbacks."""
    return trace(fn, params, *args, inline=ALL_BUT_REMAT, keep_effects=True)


class Rewritten(abc.ABC):
    """A function that is rewritten afresh, and compiled, for each new shape of its arguments."""

    def __init__(self, fn: Callable[..., Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._fn, self._shapes = fn, shapes
        self._compiled = jax.jit(self._staged, static_argnums=0)
        self.__name__ = getattr(fn, "__name__", "fn")

    def __call__(self, params: PyTree, *args: Any, **kwargs: Any) -> Any:
        (arrays, structure), (data, arguments) = map(Skeleton.split, (params, (args, kwargs)))
        call = _Call(structure, arguments, params)
        try:
            outputs, result = self._compiled(call, arrays, data)
        finally:
            call.given = None  # `jit` keeps its static arguments.
        outcome = result.skeleton.fill(outputs)
        outcome.write(params, (args, kwargs))
        return outcome.result

    @staticmethod
    def _is_leaf(node: Any) -> bool:
        """Whether a node of the rewritten params stands for one array of the original's."""
        return False

    @abc.abstractmethod
    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        """The shapes of the params that `fn` itself takes, given the rewritten ones."""

    @abc.abstractmethod
    def _run(
        self, fn: Callable[..., Any], original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        """Traces `fn(original, call)`, and runs it, rewritten, on the rewritten weights."""

    def _staged(self, call: _Call, arrays: list[Any], data: list[Any]) -> Any:
        leaves = flatten(call.params.fill(arrays), self._is_leaf)
        weights = {
            path: leaves[path]
            for path, leaf in flatten(call.given, self._is_leaf).items()
            if path in self._shapes or is_array(leaf)
        }
        self._check(weights)
        outputs, skeleton = self._run(
            with_updates(lambda params, both: self._fn(params, *both[0], **both[1])),
            self._original(call.given, weights),
            weights,
            call.arguments.fill(data),
        )
        return outputs, _Result(skeleton)

    def _check(self, weights: Mapping[str, Any]) -> None:
        remedy = "Pass the params that came with this function, not those of the original model."
        for path, shape in self._shapes.items():
            if path not in weights:
                raise ValueError(f"The params have no {path!r}. {nearest(path, weights)} {remedy}")
            if (given := np.shape(weights[path])) != shape:
                raise ValueError(f"{path!r} has shape {given}, not {shape}. {remedy}")
        for path in weights.keys() - self._shapes.keys():
            raise ValueError(f"The params have a leaf {path!r} that is not expected. {remedy}")


def count_results(traced: Traced) -> int:
    """How many outputs of a function traced `with_updates` are what it returns. They come first."""
    return sum(isinstance(leaf, Value) for leaf in jax.tree.leaves(_outcome(traced).result))


def new_versions(traced: Traced, *, returned: bool = False) -> dict[int, str]:
    """The outputs that replace a leaf, by position, with the leaf's path.

    Args:
        traced: A function traced `with_updates`.
        returned: Whether results count too, if they have a leaf's shape and end in its path.
    """
    outcome = _outcome(traced)
    results, updates = _outputs(outcome.result), _outputs(outcome.params)
    versions = {}
    for position, (name, output) in enumerate(results + updates):
        paths = [
            path
            for path, value in traced.params.items()
            if f"/{name}".endswith(f"/{path}") and value.shape == output.shape
        ]
        if paths and (returned or position >= len(results)):
            versions[position] = max(paths, key=len)
    return versions


def _outcome(traced: Traced) -> Updated:
    return traced.result.fill(traced.program.outputs)


def _outputs(tree: PyTree) -> list[tuple[str, Value]]:
    names, leaves, _ = flatten_with_paths(tree)
    return [pair for pair in zip(names, leaves, strict=True) if isinstance(pair[1], Value)]
