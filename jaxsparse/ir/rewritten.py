"""The function that a rewrite returns."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.paths import PyTree, flatten, nearest
from jaxsparse.ir.tracing import Skeleton, is_array
from jaxsparse.ir.updates import with_updates


@dataclasses.dataclass(frozen=True)
class _Settings:
    """All of a call that is not an array: what its compiled form is looked up by."""

    key: Hashable
    arguments: Skeleton
    original: PyTree = dataclasses.field(compare=False)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Result:
    skeleton: Skeleton


class Rewritten(abc.ABC):
    """A function that is rewritten afresh, and compiled, for each new shape of its arguments."""

    def __init__(self, fn: Callable[..., Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._fn, self._shapes = fn, shapes
        self._compiled = jax.jit(self._staged, static_argnums=0)
        self.__name__ = getattr(fn, "__name__", "fn")

    def __call__(self, params: PyTree, *args: Any, **kwargs: Any) -> Any:
        leaves = flatten(params)
        weights = {p: leaf for p, leaf in leaves.items() if p in self._shapes or is_array(leaf)}
        self._check(weights)
        others = tuple((path, leaf) for path, leaf in leaves.items() if path not in weights)
        data, arguments = Skeleton.split((args, kwargs))
        key = jax.tree.structure(params), others
        settings = _Settings(key, arguments, self._original(params, weights))
        outputs, result = self._compiled(settings, weights, data)
        outcome = result.skeleton.fill(outputs)
        outcome.write(params, (args, kwargs))
        return outcome.result

    @abc.abstractmethod
    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        """The shapes of the params that `fn` itself takes, given the rewritten ones."""

    @abc.abstractmethod
    def _run(
        self, fn: Callable[..., Any], original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        """Traces `fn(original, call)`, and runs it, rewritten, on the rewritten weights."""

    def _staged(self, settings: _Settings, weights: Mapping[str, Any], data: list[Any]) -> Any:
        outputs, skeleton = self._run(
            with_updates(lambda params, call: self._fn(params, *call[0], **call[1])),
            settings.original,
            weights,
            settings.arguments.fill(data),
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
