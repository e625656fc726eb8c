"""The leaves of any parameter tree, by path."""

import collections
import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from flax import nnx
from flax.core import meta

from jaxsparse.core.errors import InputError
from jaxsparse.core.stored_sparse import is_stored_sparse

PyTree = Any
IsLeaf = Callable[[Any], bool] | None


def paths(tree: PyTree) -> list[str]:
    """Lists the path of every leaf: its keys joined by `/`.

    Boxes (`nnx.Variable`, `nn.Partitioned`) add nothing to a path. A variable that an NNX module
    holds in two places is listed once, as `nnx.state` lists it.

    >>> js.paths({"layers": [{"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}]})
    ['layers/0/bias', 'layers/0/kernel']
    """
    return list(flatten(tree, is_stored_sparse))


def flatten(tree: PyTree, is_leaf: IsLeaf = None) -> dict[str, Any]:
    """The leaves by path, out of their boxes."""
    names, leaves, _ = flatten_with_paths(tree, is_leaf)
    aliases = tuple(f"{alias}/" for alias in _aliases(tree))
    pairs = zip(names, leaves, strict=True)
    return {name: leaf for name, leaf in pairs if not f"{name}/".startswith(aliases)}


def flatten_with_paths(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[str], list[Any], Any]:
    """`jax.tree.flatten` with a path for each leaf. A shared variable is at each of its places."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf)
    names = _leaf_paths(tree, is_leaf, ())
    if len(set(names)) < len(names):
        repeated = collections.Counter(names).most_common(1)[0][0]
        raise InputError(
            f"Two leaves have the path {repeated!r}, so a mask could not tell them apart. "
            "Rename one of the keys that spell it."
        )
    return names, leaves, treedef


def map_leaves(fn: Callable[[str, Any], Any], tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """A tree like `tree` that holds `fn(path, leaf)`. Shared NNX variables stay shared."""
    if _has_modules(tree):
        return _map_around_modules(fn, tree, is_leaf)
    names, leaves, treedef = flatten_with_paths(tree, is_leaf)
    return treedef.unflatten([fn(name, leaf) for name, leaf in zip(names, leaves, strict=True)])


def replace_leaves(tree: PyTree, new: Mapping[str, Any]) -> PyTree:
    """A tree like `tree` with the leaves at the given paths replaced."""
    known = flatten(tree)
    for path in new:
        if path not in known:
            raise ValueError(f"The tree has no leaf {path!r}. {nearest(path, known)}")
    return map_leaves(lambda path, leaf: new.get(path, leaf), tree)


def variables(tree: PyTree) -> dict[str, nnx.Variable]:
    """The tree's own NNX variables by path, for updating them in place."""
    found = _variable_places(tree)
    aliases = _aliases(tree) if found else set()
    return {path: variable for path, variable in found.items() if path not in aliases}


def nearest(name: str, names: Iterable[str], count: int = 3) -> str:
    """A sentence for an error message, with the names most like `name`."""
    width = name.count("/") + 1

    def likeness(candidate: str) -> float:
        # A selector is often a part of a path, so each run of as many segments competes too.
        parts = candidate.lower().split("/")
        runs = ["/".join(parts[start : start + width]) for start in range(len(parts))]
        runs.append(candidate.lower())
        return max(difflib.SequenceMatcher(None, name.lower(), run).ratio() for run in runs)

    best = sorted(names, key=likeness, reverse=True)[:count]
    return f"The nearest are {', '.join(map(repr, best))}." if best else "There are none."


def is_box(node: Any) -> bool:
    """Whether a node is Flax's wrapper round one array."""
    return isinstance(node, nnx.Variable | meta.AxisMetadata)


def _is_module(node: Any) -> bool:
    return isinstance(node, nnx.Pytree)


def _has_modules(tree: PyTree) -> bool:
    return any(map(_is_module, jax.tree.leaves(tree, _is_module)))


def _segments(keys: Iterable[Any]) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _nodes(tree: PyTree, is_leaf: IsLeaf) -> list[tuple[Any, Any]]:
    """The boxes and the unboxed leaves, with their keys."""
    return jax.tree.leaves_with_path(
        tree, lambda node: is_box(node) or is_stored_sparse(node) or bool(is_leaf and is_leaf(node))
    )


def _content(box: Any) -> Any:
    children = jax.tree.leaves(box, lambda node: node is not box)
    return children[0] if len(children) == 1 else children


def _leaf_paths(tree: PyTree, is_leaf: IsLeaf, prefix: tuple[str, ...]) -> list[str]:
    names = []
    for keys, node in _nodes(tree, is_leaf):
        path = prefix + _segments(keys)
        is_wanted = bool(is_leaf and is_leaf(node))
        if is_box(node) and not is_wanted:
            names += _leaf_paths(_content(node), is_leaf, path)
        elif is_stored_sparse(node) and not is_wanted:
            raise TypeError(
                f"{'/'.join(path)!r} is a {type(node).__name__}, whose arrays are a packed form "
                "and not weights, but this call needs dense arrays. Give it the params and masks "
                "from before js.accelerate, or unpack them: js.to_dense(params) after sparse "
                "training, or else the weight's .todense()."
            )
        else:
            names.append("/".join(path))
    return names


def _variable_places(tree: PyTree, prefix: Iterable[Any] = ()) -> dict[str, nnx.Variable]:
    """The NNX variables by path. A shared one is at each of its places."""
    nodes = ((keys, node) for keys, node in _nodes(tree, None) if isinstance(node, nnx.Variable))
    return {"/".join(_segments((*prefix, *keys))): node for keys, node in nodes}


def _aliases(tree: PyTree) -> set[str]:
    """The paths of each module's shared variables, but for the one that `nnx.state` gives."""
    aliases: set[str] = set()
    for keys, part in jax.tree.leaves_with_path(tree, _is_module):
        if not _is_module(part):
            continue
        variables = [id(node) for _, node in _nodes(part, None) if isinstance(node, nnx.Variable)]
        if len(set(variables)) < len(variables):
            own = _variable_places(nnx.state(part), keys)
            aliases |= _variable_places(part, keys).keys() - own.keys()
    return aliases


def _map_around_modules(fn: Callable[[str, Any], Any], tree: PyTree, is_leaf: IsLeaf) -> PyTree:
    """Rebuilds each module through its graph: `jax.tree.map` would untie its shared variables."""
    new = {path: fn(path, leaf) for path, leaf in flatten(tree, is_leaf).items()}

    def rebuild(keys: Any, node: Any) -> Any:
        graph, state = nnx.split(node) if _is_module(node) else (None, node)
        names = _leaf_paths(state, is_leaf, _segments(keys))
        leaves, treedef = jax.tree.flatten(state, is_leaf)
        state = jax.tree.unflatten(treedef, map(new.get, names, leaves))
        return state if graph is None else nnx.merge(graph, state)

    def is_part(node: Any) -> bool:
        return _is_module(node) or is_box(node) or bool(is_leaf and is_leaf(node))

    return jax.tree.map_with_path(rebuild, tree, is_leaf=is_part)
