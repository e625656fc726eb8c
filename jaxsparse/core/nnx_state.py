"""The state of NNX models: their mode, and the updates that a function makes in place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxsparse.core.paths import PyTree, replace_leaves, variables


class Updated(NamedTuple):
    """All that a call does.

    Attributes:
        result: What it returns.
        params: The new content of each variable of the params that it updates, by path.
        args: The same for its other arguments, by the order in which they hold variables.
        added: The variables that it adds to the params, as `sow` does.
    """

    result: Any
    params: dict[str, Any]
    args: dict[int, Any]
    added: nnx.State | None

    def write(self, params: PyTree, args: PyTree) -> None:
        """Makes the updates in the caller's own variables."""
        for new, find, tree in ((self.params, variables, params), (self.args, _numbered, args)):
            targets: dict = find(tree) if new else {}
            for key, content in new.items():
                targets[key].set_raw_value(content)
        if self.added is not None:
            nnx.update(params, self.added)


def with_updates(fn: Callable[..., Any], *, may_add: bool = False) -> Callable[..., Updated]:
    """`fn(params, *args)` as a function that returns its updates, which a trace would lose."""

    def pure(params: PyTree, *args: Any) -> Updated:
        held = variables(params)
        watched = [_watch(held), _watch(_numbered(args))]
        result = fn(params, *args)
        added = [path for path in variables(params) if path not in held]
        if added and not may_add:
            raise ValueError(
                f"fn adds the variable {added[0]!r} to the model, which a rewritten function "
                "cannot do. Make it before the call, or have fn return its value."
            )
        old = set(map(id, held.values()))
        new = nnx.state(params, lambda _, node: id(node) not in old) if added else None
        return Updated(result, watched[0](), watched[1](), new)

    return pure


def for_inference(params: PyTree) -> PyTree:
    """The params, with a copy of each NNX model in inference mode. No array is copied."""
    if not modules(params):
        return params
    copy = replace_leaves(params, {})
    for module in modules(copy):
        module.eval()
    return copy


def modules(tree: PyTree) -> list[nnx.Module]:
    """The outermost NNX modules of a tree."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, nnx.Module))
    return [node for node in nodes if isinstance(node, nnx.Module)]


def holds_variables(tree: PyTree) -> bool:
    """Whether a function could update any of it in place."""
    return bool(_numbered(tree))


def _numbered(tree: PyTree) -> dict[int, nnx.Variable]:
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, nnx.Variable))
    return dict(enumerate(node for node in nodes if isinstance(node, nnx.Variable)))


def _watch(held: dict[Any, nnx.Variable]) -> Callable[[], dict[Any, Any]]:
    before = {key: variable.get_raw_value() for key, variable in held.items()}

    def changes() -> dict[Any, Any]:
        now = {key: variable.get_raw_value() for key, variable in held.items()}
        return {key: value for key, value in now.items() if value is not before[key]}

    return changes
