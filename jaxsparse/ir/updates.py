"""New versions of a model's state: those that it returns, and those that NNX writes in place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxsparse.core.paths import PyTree, flatten_with_paths, variables
from jaxsparse.ir.program import Value
from jaxsparse.ir.tracing import Traced


class Outcome(NamedTuple):
    """All that a call does.

    Attributes:
        result: What it returns.
        params: The new content of each variable of the params that it updates, by path.
        args: The same for its other arguments, by the order in which they hold variables.
    """

    result: Any
    params: dict[str, Any]
    args: dict[int, Any]

    def write(self, params: PyTree, args: PyTree) -> None:
        """Makes the updates in the caller's own variables."""
        for new, find, tree in ((self.params, variables, params), (self.args, _numbered, args)):
            targets: dict = find(tree) if new else {}
            for key, content in new.items():
                targets[key].set_raw_value(content)


def with_updates(fn: Callable[..., Any]) -> Callable[..., Outcome]:
    """`fn(params, *args)` as a function that returns its updates, which a trace would lose."""

    def pure(params: PyTree, *args: Any) -> Outcome:
        held = variables(params)
        watched = [_watch(held), _watch(_numbered(args))]
        result = fn(params, *args)
        if added := [path for path in variables(params) if path not in held]:
            raise ValueError(
                f"fn adds the variable {added[0]!r} to the model, which a rewritten function "
                "cannot do. Make it before the call, or have fn return its value."
            )
        return Outcome(result, *(changes() for changes in watched))

    return pure


def _numbered(tree: PyTree) -> dict[int, nnx.Variable]:
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, nnx.Variable))
    return dict(enumerate(node for node in nodes if isinstance(node, nnx.Variable)))


def _watch(held: dict[Any, nnx.Variable]) -> Callable[[], dict[Any, Any]]:
    before = {key: variable.get_raw_value() for key, variable in held.items()}
    return lambda: {k: new for k in held if (new := held[k].get_raw_value()) is not before[k]}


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


def _outcome(traced: Traced) -> Outcome:
    return traced.result.fill(traced.program.outputs)


def _outputs(tree: PyTree) -> list[tuple[str, Value]]:
    names, leaves, _ = flatten_with_paths(tree)
    return [pair for pair in zip(names, leaves, strict=True) if isinstance(pair[1], Value)]
