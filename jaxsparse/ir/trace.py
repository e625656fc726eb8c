"""Tracing `fn(params, *args)` into a `Program` whose inputs carry the parameters' paths."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.dtypes import refuse_foreign_arrays
from jaxsparse.core.paths import flatten, flatten_with_paths, replace_leaves
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.load import ALL_CALLS, PLAIN_CALLS, load
from jaxsparse.ir.program import Program, Value


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array of numbers, or stands for one."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | jax.Ref)


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays: its structure, and the leaves that are settings.

    Arrays are traced, and so are Python floats unless they are attributes of an object, like the
    rate of an Equinox dropout. Integers, bools, strings and functions stay as they are.

    Attributes:
        treedef: The tree's structure.
        settings: `(position, type, leaf)` of each leaf that is not traced. The type keeps `1`
            apart from `True` where skeletons are compared.
    """

    treedef: Any
    settings: tuple[tuple[int, type, Any], ...]

    @classmethod
    def split(cls, tree: Any) -> tuple[list[Any], "Skeleton"]:
        """The traced leaves of a tree, and the rest of it."""
        leaves, treedef = jax.tree.flatten(tree)
        if all(map(is_array, leaves)):
            return leaves, cls(treedef, ())
        arrays = []
        settings = []
        for position, (keys, leaf) in enumerate(jax.tree.leaves_with_path(tree)):
            attribute = bool(keys) and isinstance(keys[-1], jax.tree_util.GetAttrKey)
            if is_array(leaf) or (isinstance(leaf, float | complex) and not attribute):
                arrays.append(leaf)
            else:
                settings.append((position, type(leaf), leaf))
        return arrays, cls(treedef, tuple(settings))

    @property
    def num_arrays(self) -> int:
        return self.treedef.num_leaves - len(self.settings)

    def fill(self, arrays: Iterable[Any]) -> Any:
        """The tree, with these in the places of its traced leaves."""
        leaves = list(arrays)
        for position, _, leaf in self.settings:
            leaves.insert(position, leaf)
        return self.treedef.unflatten(leaves)

    def places(self) -> list[tuple[Any, ...]]:
        """The keys that lead to each traced leaf."""
        settings = {position for position, _, _ in self.settings}
        leaves = jax.tree.leaves_with_path(self.treedef.unflatten(range(self.treedef.num_leaves)))
        return [keys for keys, position in leaves if position not in settings]


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """The program of `fn(params, *args)`.

    Attributes:
        program: Its inputs are the values of `params` in order, and then those of `args`.
        params: The input for each array of the parameters, by path.
        args: The input for each array of the other arguments.
        result: The structure of what `fn` returns: `result.fill(outputs)` rebuilds it.
    """

    program: Program
    params: Mapping[str, Value]
    args: tuple[Value, ...]
    result: Skeleton

    def with_program(self, program: Program) -> "Traced":
        """The same function, as another program with inputs and outputs in the same order."""
        params = dict(zip(self.params, program.inputs, strict=False))
        return Traced(program, params, program.inputs[len(params) :], self.result)

    def arrays(self, params: Any, *args: Any) -> list[Any]:
        """The arrays of these arguments, in the order of `program.inputs`."""
        leaves = flatten(params)
        return [*(leaves[path] for path in self.params), *Skeleton.split(args)[0]]

    def read_by(self, program: Program) -> list[str]:
        """The paths of the parameters that this program, or an edited form of it, reads."""
        return list(itertools.compress(self.params, program.used_inputs))


def trace(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    inline: Collection[str] = PLAIN_CALLS,
    keep_effects: bool = False,
) -> Traced:
    """Traces `fn(params, *args)` from shapes alone, and drops what its result does not need.

    Args:
        fn: Any function that JAX can trace.
        params: A pytree. Its arrays may be `jax.ShapeDtypeStruct`s, like those of `args`.
        *args: Further arguments.
        inline: The calls to replace by their bodies, at every depth. By default the program has
            no `jit` or `remat` left. With `load.ALL_CALLS` it has no custom derivative either.
        keep_effects: Whether to keep prints and callbacks that the result does not need.
    """
    weights = _traced_leaves(params)
    data, skeleton = Skeleton.split(args)
    results = []

    def flat_fn(*arrays: Any) -> list[Any]:
        tree = replace_leaves(params, dict(zip(weights, arrays, strict=False)))
        outputs, result = Skeleton.split(fn(tree, *skeleton.fill(arrays[len(weights) :])))
        results.append(result)
        return outputs

    program = load(jax.make_jaxpr(flat_fn)(*weights.values(), *data), inline)
    program = drop_dead_code(program, keep_effects=keep_effects)
    by_path = dict(zip(weights, program.inputs, strict=False))
    return Traced(program, by_path, program.inputs[len(weights) :], results[0])


def used_paths(fn: Callable[..., Any], params: Any, *args: Any) -> list[str]:
    """The paths of the parameters that the result of `fn(params, *args)` depends on.

    It is read from the jaxpr, so it needs shapes only, and a weight counts even where its gradient
    happens to be zero or is stopped. One that only a custom derivative's rule reads does not.

    >>> params = {"body": jnp.ones(2), "head1": jnp.ones(2), "head2": jnp.ones(2)}
    >>> losses = lambda p, x: [x * p["body"] @ p[head] for head in ("head1", "head2")]
    >>> js.graph.used_paths(lambda p, x: losses(p, x)[0], params, jnp.ones(2))
    ['body', 'head1']
    """
    traced = trace(fn, params, *args, inline=ALL_CALLS)
    return traced.read_by(traced.program)


def _traced_leaves(params: Any) -> dict[str, Any]:
    leaves = flatten(params)
    if all(map(is_array, leaves.values())):
        return leaves
    refuse_foreign_arrays(leaves)
    paths, _, _ = flatten_with_paths(params)
    settings = {paths[position] for position, _, _ in Skeleton.split(params)[1].settings}
    return {path: leaf for path, leaf in leaves.items() if path not in settings}
