"""The function that a rewrite returns, and how several rewrites combine.

`shrink`, `fold_batch_norm` and `accelerate` each change the params, and return a function that
traces the one that they were given and edits its program. That one may be rewritten itself. So each
rewritten function lists the rewrites that lie between the model's own code and its params, which
is what `adapt` applies to other code and what `save_shrunk` stores.
"""

import abc
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxsparse.core.checks import check_integer
from jaxsparse.core.layout import Shape
from jaxsparse.core.nnx_state import Updated, with_updates
from jaxsparse.core.paths import PyTree, flatten, flatten_with_paths, nearest
from jaxsparse.core.sharding import is_traced
from jaxsparse.ir import compat, frozen
from jaxsparse.ir.load import ALL_BUT_REMAT
from jaxsparse.ir.program import Value
from jaxsparse.ir.trace import Skeleton, Traced, is_array, trace

_PASS_OWN_PARAMS = "Pass the params that came with this function, not those of the original model."
_TRACED_AT_FULL_SIZE = (
    "`adapt` traces this code at the full model's shapes, from before any `shrink`, so its "
    "arguments and constants need their full sizes too. For state that has lost channels, such as "
    "a KV cache, use `step = fn.adapt(decode, state=1)` and make the state with `step.cut_state`. "
    "Code that is written for the small shapes has to call `small_fn` before it uses them, or go "
    "to `js.accelerate` itself."
)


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


class Adaptation(NamedTuple):
    """The arguments of `adapt`, and whether any of the rewrites that it applies is a `shrink`."""

    code: Callable[..., Any]
    state: int | None
    is_shrunk: bool


class ParamsMismatchError(ValueError):
    """A rewritten function was called with other params than its own."""

    function: "Rewritten | None" = None


class _ScopeName(str):
    """The name of the scope round a rewritten function, by which a trace knows that it ran."""

    function: "Rewritten"


def trace_call(fn: Callable[..., Any], params: PyTree, *args: Any) -> Traced:
    """Traces a model as it is rewritten: with its `remat`s, prints and callbacks."""
    return trace(fn, params, *args, inline=ALL_BUT_REMAT, keep_effects=True)


class Rewritten(abc.ABC):
    """A function that is rewritten afresh, and compiled, for each new shape of its arguments.

    Args:
        fn: The function to rewrite.
        shapes: The shape of each leaf of the rewritten params.
        earlier: The rewrites that made the params of `fn`, in order.
    """

    _removes_channels = False

    def __init__(
        self, fn: Callable[..., Any], shapes: Mapping[str, Shape], earlier: Sequence["Rewritten"]
    ) -> None:
        self._shapes = shapes
        self._earlier = tuple(earlier)
        self._params_id = object()  # Shared with every function that is adapted from this one.
        self._wrap(fn, None)

    def __call__(self, params: PyTree, *args: Any, **kwargs: Any) -> Any:
        try:
            outcome = self._call_compiled(params, (args, kwargs))
        except ParamsMismatchError as error:
            if self._adaptation is None or not self._is_twin(error.function):
                raise
            # The adapted code calls this rewrite itself, as a loss round `small_fn` does, so it
            # takes the rewritten params. Only running the code can show that.
            return self._adaptation.code(params, *args, **kwargs)
        outcome.write(params, (args, kwargs))
        return outcome.result

    def adapt(self, fn: Callable[..., Any], *, state: int | None = None) -> Self:
        """Makes another function of the model run on the same params.

        `fn` is the model's own code. It is traced at the full model's shapes, and gets every
        rewrite that these params have had, in order. Keep the result, since it holds the compiled
        code.

        `fn` may also call a rewritten function, as a loss round `small_fn` does. Then all of it
        runs at that function's shapes, and gets only the later rewrites. What comes before that
        call has to accept the full shapes too.

        After `shrink`, a result that is a new version of a leaf, as updated batch statistics are,
        comes back cut like that leaf. It is known by having the leaf's shape and a path that ends
        in the leaf's path. An intermediate activation comes back without the removed channels,
        though where the masks make those zero, it may keep its shape.

        After `accelerate`, a weight that `fn` needs dense is unpacked in each call, with a
        `RewriteWarning`. After `fold_batch_norm`, `fn` has to be in inference mode.

        Args:
            fn: A function `fn(params, *args)` of the original model.
            state: The position in `args` of state, such as a KV cache, that goes in and comes out
                without the removed channels. `cut_state` makes it. Its new version is the result
                of the same structure.

        Example:
            >>> hidden = lambda p, x: jnp.tanh(x @ p["up"])
            >>> fn, x = lambda p, x: hidden(p, x) @ p["down"], jnp.ones((5, 2))
            >>> params = {"up": jnp.ones((2, 8)), "down": jnp.ones((8, 1))}
            >>> masks = js.channel_masks(fn, params, x, sparsity=0.75)
            >>> small_fn, small = js.shrink(fn, params, masks, x)
            >>> small_fn.adapt(hidden)(small, x).shape
            (5, 2)
        """
        if state is not None:
            state = check_integer("state", state, least=0)
        is_shrunk = any(rewrite._removes_channels for rewrite in self._rewrites)
        adaptation = Adaptation(fn, state, is_shrunk)
        applied = fn._rewrites if isinstance(fn, Rewritten) else ()
        applied_ids = [rewrite._params_id for rewrite in applied]
        for rewrite in self._earlier:
            if rewrite._params_id not in applied_ids:
                fn = rewrite._twin(fn, adaptation)
        return self._twin(fn, adaptation)

    def cut_state(self, params: PyTree, *args: Any, **kwargs: Any) -> PyTree:
        """The argument that `adapt(fn, state=)` named, without the channels that were removed.

        Call it before the function itself, which learns the state's full shapes from it.

        Args:
            params: The params that came with this function.
            *args: The arguments of one call, with the state at its full size. They may be
                `jax.ShapeDtypeStruct`s, and then so is the result.
            **kwargs: Its keyword arguments.

        Example:
            >>> def step(p, x, total):
            ...     total = total + jnp.tanh(x @ p["up"])
            ...     return total @ p["down"], total
            >>> fn, x = lambda p, x: step(p, x, 0)[0], jnp.ones((5, 2))
            >>> params = {"up": jnp.ones((2, 8)), "down": jnp.ones((8, 1))}
            >>> masks = js.channel_masks(fn, params, x, sparsity=0.75)
            >>> small_fn, small = js.shrink(fn, params, masks, x)
            >>> small_fn.adapt(step, state=1).cut_state(small, x, jnp.zeros((5, 8))).shape
            (5, 2)
        """
        if self._adaptation is None or self._adaptation.state is None:
            raise ValueError(
                "This function has no state to cut. Say which argument it is, as in "
                "`step = small_fn.adapt(decode, state=1)`, and call `step.cut_state`."
            )
        position = self._adaptation.state
        state = state_argument(args, position)
        original = self._original(params, self._checked_weights(params))
        if isinstance(self._fn, Rewritten) and self._fn is not self._adaptation.code:
            state = self._fn.cut_state(original, *args, **kwargs)
            args = (*args[:position], state, *args[position + 1 :])
        return self._cut_state(state, original, (args, kwargs))

    def freeze(self, params: PyTree, *args: Any) -> Callable[..., Any]:
        """Traces this function now, with the params as constants, for a converter such as jax2onnx.

        Args:
            params: The params that came with this function.
            *args: The arguments of one call, or `jax.ShapeDtypeStruct`s, which may be symbolic.

        Returns:
            A function of `*args` alone, for those shapes.

        Example:
            >>> fn, x = lambda p, x: jnp.tanh(x @ p["up"]) @ p["down"], jnp.ones((5, 2))
            >>> params = {"up": jnp.ones((2, 8)), "down": jnp.ones((8, 1))}
            >>> masks = js.channel_masks(fn, params, x, sparsity=0.75)
            >>> small_fn, small = js.shrink(fn, params, masks, x)
            >>> small_fn.freeze(small, x)(x).shape
            (5, 1)
        """
        return frozen.freeze(self, params, *args)

    # What each rewrite defines.

    @abc.abstractmethod
    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        """The shapes of the params that `fn` itself takes, given the rewritten ones."""

    @abc.abstractmethod
    def _run(
        self, original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        """Traces `_pure_fn(original, call)`, and runs it, rewritten, on the rewritten weights."""

    @staticmethod
    def _is_leaf(node: Any) -> bool:
        """Whether a node of the rewritten params stands for one array of the original's."""
        return False

    def _cut_state(self, state: PyTree, original: PyTree, call: Any) -> PyTree:
        """The state that this function takes, given the one that `fn` takes in this call."""
        return state

    def _dense(self, params: PyTree) -> tuple[PyTree, Mapping[str, Any]]:
        """The rewritten params as dense arrays, and their masks."""
        return params, {}

    def _wrap(self, fn: Callable[..., Any], adaptation: Adaptation | None) -> None:
        """Sets all that depends on the function, and not on the params."""
        self._fn = fn
        self._adaptation = adaptation
        self._compiled = jax.jit(self._staged, static_argnums=0)
        self.__name__ = getattr(fn, "__name__", "fn")

    # What they share.

    @property
    def _rewrites(self) -> tuple["Rewritten", ...]:
        """All the rewrites from the model's own code to this function."""
        return (*self._earlier, self)

    def _twin(self, fn: Callable[..., Any], adaptation: Adaptation) -> Self:
        """The same rewrite of another function."""
        twin = copy.copy(self)
        twin._wrap(fn, adaptation)
        return twin

    def _is_twin(self, other: "Rewritten | None") -> bool:
        return other is not None and other is not self and other._params_id is self._params_id

    def _pure_fn(self, params: PyTree, call: Any) -> Updated:
        """`fn` with its in-place updates returned, for `call = (args, kwargs)`."""

        def unpacked(params: PyTree, call: Any) -> Any:
            args, kwargs = call
            try:
                return self._fn(params, *args, **kwargs)
            except Exception as error:  # Each library has its own type for a wrong shape.
                if self._traces_full_model() and not isinstance(error, ParamsMismatchError):
                    error.add_note(_TRACED_AT_FULL_SIZE)
                raise

        return with_updates(unpacked)(params, call)

    def _traces_full_model(self) -> bool:
        """Whether `fn` is the user's code, adapted to params that are smaller than it sees."""
        if self._adaptation is None or isinstance(self._fn, Rewritten):
            return False
        return self._adaptation.is_shrunk

    def _call_compiled(self, params: PyTree, arguments: Any) -> Updated:
        arrays, params_skeleton = Skeleton.split(params)
        data, arguments_skeleton = Skeleton.split(arguments)
        call = _Call(params_skeleton, arguments_skeleton, params)
        try:
            with self._scope() if is_traced(arrays[:1]) else contextlib.nullcontext():
                outputs, result = self._compiled(call, arrays, data)
        finally:
            call.given = None  # `jit` keeps its static arguments.
        return result.skeleton.fill(outputs)

    def _scope(self) -> Any:
        name = _ScopeName(type(self).__name__)
        name.function = self
        return jax.named_scope(name)

    def _staged(self, call: _Call, arrays: list[Any], data: list[Any]) -> Any:
        tracers = flatten(call.params.fill(arrays), self._is_leaf)
        weights = {path: tracers[path] for path in self._checked_weights(call.given)}
        original = self._original(call.given, weights)
        outputs, skeleton = self._run(original, weights, call.arguments.fill(data))
        return outputs, _Result(skeleton)

    def _checked_weights(self, params: PyTree) -> dict[str, Any]:
        """The arrays of the params by path, if they are those that this function takes."""
        leaves = flatten(params, self._is_leaf)
        weights = {path: x for path, x in leaves.items() if path in self._shapes or is_array(x)}
        for path, shape in self._shapes.items():
            if path not in weights:
                raise self._mismatch(f"The params have no {path!r}. {nearest(path, weights)}")
            if np.shape(weights[path]) != shape:
                raise self._mismatch(f"{path!r} has shape {np.shape(weights[path])}, not {shape}.")
        for path in weights:
            if path not in self._shapes:
                raise self._mismatch(f"The params have a leaf {path!r} that is not expected.")
        return weights

    def _mismatch(self, fault: str) -> ParamsMismatchError:
        error = ParamsMismatchError(f"{fault} {_PASS_OWN_PARAMS}")
        error.function = self
        return error


def state_argument(args: Sequence[Any], position: int) -> PyTree:
    """The argument that `adapt(fn, state=position)` named."""
    if position >= len(args):
        raise ValueError(
            f"state={position} names args[{position}] of fn(params, *args), but "
            f"this call has {len(args)} positional arguments after the params."
        )
    return args[position]


def earlier_rewrites(traced: Traced) -> tuple[Rewritten, ...]:
    """The rewrites that made the params of a traced function, in order.

    They are read from the program, so the function may be a loss or a `jit` round the rewritten
    one. If it calls several that take such params, nothing is known.
    """
    shapes = {path: value.shape for path, value in traced.params.items()}
    calls = {id(eqn): eqn for op in traced.program.walk() for eqn in op.callers}
    found = {}
    for eqn in calls.values():
        for name in compat.scope_names(eqn):
            if isinstance(name, _ScopeName) and name.function._shapes == shapes:
                found[name.function._params_id] = name.function
    if len(found) != 1:
        return ()
    (function,) = found.values()
    return function._rewrites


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
    results = _named_outputs(outcome.result)
    updates = _named_outputs(outcome.params)
    versions = {}
    for position, (name, output) in enumerate(results + updates):
        if position < len(results) and not returned:
            continue
        paths = [
            path
            for path, value in traced.params.items()
            if f"/{name}".endswith(f"/{path}") and value.shape == output.shape
        ]
        if paths:
            versions[position] = max(paths, key=len)
    return versions


def _outcome(traced: Traced) -> Updated:
    return traced.result.fill(traced.program.outputs)


def _named_outputs(tree: PyTree) -> list[tuple[str, Value]]:
    names, leaves, _ = flatten_with_paths(tree)
    pairs = zip(names, leaves, strict=True)
    return [(name, leaf) for name, leaf in pairs if isinstance(leaf, Value)]
