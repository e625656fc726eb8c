"""Finds, in the state of any optimizer, the arrays that hold one value for each weight.

Nothing here knows an optimizer by name. Optax transformations keep per-weight state in copies of
the params' tree, so such state is recognised by its keys and its shape.
"""

import collections
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import optax
from jax.tree_util import KeyPath

from jaxsparse.core.paths import flatten


def find_mirrors(
    state: Any, params: Any, *, pooled: bool = False
) -> dict[KeyPath, tuple[str, bool]]:
    """Maps each leaf of `state` that mirrors a parameter to that parameter's path.

    A leaf mirrors a parameter when it stands at the parameter's place in a copy of the params'
    tree, and ends in the parameter's shape (L-BFGS puts its history in front). The flag tells
    whether it is one field of a record at that place. With `pooled`, axes may also have size 1,
    as in an accumulator with one value for each row.
    """
    places = _places(params)
    shapes = {path: np.shape(leaf) for path, leaf in flatten(params).items()}
    nodes = jax.tree.leaves_with_path(state, is_leaf=_is_hidden)
    copies = _roots_of_copies(nodes, places)
    mirrors = {}
    for keys, leaf in nodes:
        for start, stop in () if _is_hidden(leaf) else _runs(keys, places):
            if keys[:start] in copies:
                path = places[keys[start:stop]]
                if _ends_with(np.shape(leaf), shapes[path], pooled):
                    mirrors[keys] = (path, stop < len(keys))
                break
    return mirrors


def _places(params: Any) -> dict[KeyPath, str]:
    """The path of each leaf, by the keys that JAX reaches it with."""
    numbered, treedef = jax.tree.flatten_with_path(params)
    numbers = flatten(jax.tree.unflatten(treedef, range(len(numbered))))
    return {numbered[number][0]: path for path, number in numbers.items()}


def _roots_of_copies(nodes: list[tuple[KeyPath, Any]], places: dict[KeyPath, str]) -> set[KeyPath]:
    """The nodes below which every parameter has a place, be it one that `optax.masked` hides."""
    below = collections.defaultdict(list)
    for place in places:
        for length in range(len(place)):
            below[place[:length]].append(place)
    covered = collections.defaultdict(set)
    for keys, leaf in nodes:
        for start, stop in _runs(keys, places):
            covered[keys[:start]].add(keys[start:stop])
        if _is_hidden(leaf):
            for start in range(len(keys)):
                covered[keys[:start]].update(below.get(keys[start:], ()))
    return {root for root, found in covered.items() if len(found) == len(places)}


def _runs(keys: KeyPath, places: dict[KeyPath, str]) -> Iterable[tuple[int, int]]:
    """The runs of `keys` that spell a parameter's place, the innermost first."""
    for start in reversed(range(len(keys) + 1)):
        for stop in range(start, len(keys) + 1):
            if keys[start:stop] in places:
                yield start, stop


def _ends_with(shape: tuple[int, ...], end: tuple[int, ...], pooled: bool) -> bool:
    pairs = zip(reversed(shape), reversed(end), strict=False)
    return len(shape) >= len(end) and all(a == b or (pooled and a == 1) for a, b in pairs)


def _is_hidden(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)
