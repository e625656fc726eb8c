"""A model's `init(key)` as a program, of which parts can be run or sampled."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.sharding import is_traced, with_shape
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.load import ALL_CALLS, load
from jaxsparse.ir.program import Program, Value
from jaxsparse.ir.trace import is_array
from jaxsparse.sparse.trainable.sampling import SampledProgram, Sampler

_MOST_COMPUTED_WHOLE = 2**22


class Initializer:
    """`init(key)`, traced and not run.

    Attributes:
        like: Its result, with a `jax.ShapeDtypeStruct` for each array.
        types: Those, by path.
    """

    def __init__(self, init: Callable[[jax.Array], PyTree], key: jax.Array) -> None:
        if not callable(init):
            raise TypeError(
                f"init is a {type(init).__name__}, but it must be a function from a key to the "
                "params, such as `lambda key: model.init(key, x)`. For params that exist, use "
                "js.prune and js.accelerate(..., trainable=True)."
            )
        self._key = key
        self._given: dict[str, Any] = {}  # Arrays that do not come from the trace.
        self.types: dict[str, jax.ShapeDtypeStruct] = {}
        trees = []

        def arrays_of(key: jax.Array) -> list[Any]:
            trees.append(init(key))
            arrays = []
            for path, leaf in flatten(trees[0]).items():
                if is_array(leaf):
                    arrays.append(leaf)
                    self.types[path] = with_shape(leaf, leaf.shape)
                    if not is_traced(leaf):
                        self._given[path] = leaf
            return arrays

        jaxpr = jax.make_jaxpr(arrays_of)(key)
        self.like = replace_leaves(trees[0], self.types)
        self._inlined = drop_dead_code(load(jaxpr, ALL_CALLS))
        # Only what is compiled together as in an eager call gives the same bits.
        self._as_called = load(jaxpr, ())

    def compute(self, paths: Sequence[str]) -> dict[str, Any]:
        """These arrays, and nothing that they do not need."""
        traced = [path for path in paths if path not in self._given]
        arrays = self._part(self._as_called, traced).run(self._key)
        return self._given | dict(zip(traced, map(jnp.asarray, arrays), strict=True))

    def sampler(self, path: str, layer_size: int, rng: np.random.Generator) -> Sampler:
        """The entries of a weight, from arrays that are smaller than one of its layers."""
        limit = min(layer_size - 1, _MOST_COMPUTED_WHOLE)
        program = SampledProgram(self._part(self._inlined, [path]), [self._key], limit, rng)
        return functools.partial(program.output, 0)

    def check_independent(self, paths: Collection[str], layer_sizes: Mapping[str, int]) -> None:
        """Refuses to compute `paths` if that would build one of the other weights."""
        needed = self._values(paths)
        for weight, size in layer_sizes.items():
            shared = {v for v in self._values([weight]) & needed if math.prod(v.shape) >= size}
            if shared:
                reader = next(path for path in paths if shared & self._values([path]))
                raise ValueError(
                    f"init computes {reader!r} from the dense values of {weight!r}, which "
                    f"init_sparse never builds. Make {reader!r} without them, or exclude "
                    f"{weight!r}, or use js.prune and js.accelerate(..., trainable=True)."
                )

    def _values(self, paths: Collection[str]) -> set[Value]:
        """All that is computed on the way to these arrays."""
        values: set[Value] = set()
        for op in self._part(self._inlined, paths).walk():
            values.update(op.outputs)
        return values

    def _part(self, program: Program, paths: Collection[str]) -> Program:
        outputs = dict(zip(self.types, program.outputs, strict=True))
        wanted = tuple(outputs[path] for path in paths)
        return drop_dead_code(Program(program.inputs, program.ops, wanted))
