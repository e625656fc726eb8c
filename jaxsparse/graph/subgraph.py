"""Functions that run only the part of another between what is fed and what is fetched."""

import contextlib
import dataclasses
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxsparse.graph.tags import Tag, TaggedArray, find_tags, for_tags, spoken
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.load import load
from jaxsparse.ir.program import Call, Op, Program, Value
from jaxsparse.ir.rewrite import expose, per_step, rewrite
from jaxsparse.ir.trace import Skeleton, is_array

CACHE_SIZE = 64
"""How many traces, and how many pruned programs, are kept for one function."""


_WHY_CLOSED = {
    "cond": "only one branch runs, so the value may not exist",
    "while": "the number of steps is not known, so the values cannot be stacked",
    "shard_map": "each device has a value of its own there",
}


class Subgraph(NamedTuple):
    """A pruned program. Its inputs are the original ones and then the sites of `fed`."""

    program: Program
    fetched: list[Tag]
    fed: list[Tag]


def subgraph(
    fn: Callable[..., Any], fetch: str | Iterable[str], *, keep_effects: bool = False
) -> Callable[..., dict[str, Any]]:
    """A function that computes the tagged values in `fetch`, and runs only what they need.

    It takes the arguments of `fn`, and optionally `feed={name: value}`, which stands in for tagged
    values so that nothing above them runs. An argument that is not needed may be a
    `jax.ShapeDtypeStruct`. A tag inside `scan` is fetched and fed stacked. The result works under
    `jit`, `grad` and `vmap`, and is pruned once for each combination of shapes, feeds and fetches.

    Arrays and Python floats are traced. Integers, bools, strings and a module's floats stay Python
    values, so `train=True` need not be declared static. As under `jit`, later changes to what `fn`
    closes over are not seen. The exception is an NNX object that `fn` is, is bound to or refers to
    by name: each change to it causes a new trace.

    If `fn` calls `jax.grad`, a feed replaces the forward value, and does not stop the gradient. JAX
    may drop tags that a derivative does not need, so tag the gradient, or the loss that
    `jax.value_and_grad` returns. A value that is the same for every element of a `vmap` has no
    mapped axis, and a plain `checkpoint_name` has that axis wherever JAX put it.

    >>> def model(x):
    ...     hidden = js.graph.tag(x + 1, "hidden")
    ...     return js.graph.tag(hidden * 2, "double"), js.graph.tag(jnp.exp(hidden), "exp")
    >>> double = js.graph.subgraph(model, fetch="double")
    >>> double(jnp.ones(2))
    {'double': Array([4., 4.], dtype=float32)}
    >>> double(jax.ShapeDtypeStruct((2,), jnp.float32), feed={"hidden": jnp.zeros(2)})
    {'double': Array([0., 0.], dtype=float32)}

    Args:
        fn: Any function that JAX can trace, with values named by `tag`.
        fetch: A name, or several.
        keep_effects: Whether prints and callbacks run although no fetched value needs them, with
            everything that they read. Those inside a `cond`, `while_loop`, `shard_map` or custom
            derivative that runs always do, as does a write to a `jax.Ref` that is read later or
            comes from outside.

    Raises:
        ValueError: If `fetch` is empty. The returned function raises it for a name that is unknown,
            ambiguous or cannot be cut, and for a fed value that does not fit.
    """
    if not callable(fn):
        raise TypeError(f"subgraph takes the function to prune first, but got {fn!r}.")
    names = _names([fetch] if isinstance(fetch, str) else fetch, "fetch")
    if not names:
        raise ValueError("fetch is empty, so there is nothing to compute. Name at least one tag.")
    # The cache lives as long as the function, which takes a weak reference; not all allow one.
    held = fn if _allows_weakref(fn) else functools.partial(fn)

    def pruned(*args: Any, feed: Mapping[str, Any] | None = None, **kwargs: Any) -> dict[str, Any]:
        if not isinstance(feed, Mapping | None):
            raise TypeError(f"feed is a {type(feed).__name__}. Give a dict of tag names to values.")
        feed = feed or {}
        arrays, skeleton = Skeleton.split((args, kwargs))
        cache = _cache_of(held)
        jaxpr = cache.jaxpr(arrays, skeleton)
        part = cache.cut(jaxpr, names, tuple(sorted(_names(feed, "feed"))), keep_effects)
        inputs = _inputs(part, arrays, skeleton)
        for found in part.fed:
            inputs += _fed_arrays(found, feed[found.name])
        outputs = iter(part.program.run(*inputs))
        fetched = {}
        for found in part.fetched:
            fetched[found.name] = found.fill([jnp.asarray(next(outputs)) for _ in found.sites])
        return fetched

    pruned.__name__ = pruned.__qualname__ = f"subgraph_of_{getattr(fn, '__name__', 'function')}"
    return pruned


def _names(names: Any, what: str) -> tuple[str, ...]:
    listed = list(names) if isinstance(names, Iterable) else [names]
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{what} takes the names of tags, as strings, but got {name!r}.")
    return tuple(dict.fromkeys(listed))


def _allows_weakref(fn: Any) -> bool:
    try:
        weakref.ref(fn)
    except TypeError:
        return False
    return True


class _Cache:
    """The latest traces and pruned programs of one function, which it does not keep alive."""

    def __init__(self, fn: Callable[..., Any], state: tuple[list[Any], Any]) -> None:
        self._state = state
        reference: Any = weakref.ref(fn)

        def flat_fn(skeleton: Skeleton, _types: Any) -> Callable[..., None]:
            return for_tags(lambda *args, **kwargs: reference()(*args, **kwargs), skeleton)

        def prune(jaxpr: Any, fetch: Any, feed: Any, keep_effects: bool) -> Subgraph:
            return cut(load(jaxpr, inline=()), fetch, feed, keep_effects=keep_effects)

        self._flat_fn = functools.lru_cache(CACHE_SIZE)(flat_fn)
        self.cut = functools.lru_cache(CACHE_SIZE)(prune)

    def is_for(self, state: tuple[list[Any], Any]) -> bool:
        old, old_structure = self._state
        new, structure = state
        return structure == old_structure and all(map(operator.is_, old, new))

    def jaxpr(self, arrays: list[Any], skeleton: Skeleton) -> Any:
        for _, kind, leaf in skeleton.settings:
            if kind.__hash__ is None:
                raise TypeError(
                    f"The argument {leaf!r} is neither an array nor hashable, so traces cannot be "
                    "told apart by it. Make it a pytree, or bind it with functools.partial."
                )
        # JAX returns the same jaxpr for the same function object, and traces again only when its
        # own settings change (precision, 64-bit types, the mesh), which no key of ours could see.
        flat_fn = self._flat_fn(skeleton, tuple(map(jax.typeof, arrays)))
        return jax.make_jaxpr(flat_fn)(*arrays)


_caches: dict[int, _Cache] = {}


def _cache_of(fn: Callable[..., Any]) -> _Cache:
    # By identity: a module that holds arrays can be called, but not hashed.
    state = jax.tree.flatten(_models_in(fn))
    if id(fn) not in _caches:
        weakref.finalize(fn, _caches.pop, id(fn), None)
    if id(fn) not in _caches or not _caches[id(fn)].is_for(state):
        _caches[id(fn)] = _Cache(fn, state)
    return _caches[id(fn)]


def _models_in(fn: Any) -> list[Any]:
    """The NNX objects that a callable is or refers to. They change in place, unlike a trace."""
    if isinstance(fn, functools.partial):
        return [_models_in(part) for part in (fn.func, *fn.args, *fn.keywords.values())]
    near = [fn, getattr(fn, "__self__", None)]
    if inspect.isfunction(fn):
        near += map(fn.__globals__.get, fn.__code__.co_names)
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                near.append(cell.cell_contents)
    return [each for each in near if isinstance(each, nnx.Pytree | nnx.Variable)]


def _inputs(part: Subgraph, arrays: list[Any], skeleton: Skeleton) -> list[Any]:
    """The arguments' arrays, with None for those that the pruned program does not read."""
    inputs: list[Any] = []
    for index, (array, used) in enumerate(zip(arrays, part.program.used_inputs, strict=False)):
        if used and isinstance(array, jax.ShapeDtypeStruct):
            kind, *keys = skeleton.places()[index]
            place = ("args", "kwargs")[kind.idx] + jax.tree_util.keystr(tuple(keys))
            names = ", ".join(repr(found.name) for found in part.fetched)
            raise ValueError(
                f"{place} is only a ShapeDtypeStruct, but its value is needed for {names}. "
                "Pass an array, or feed a tag on every route from it to what is fetched."
            )
        if not used:
            inputs.append(None)
        elif isinstance(array, jax.Array | jax.Ref):
            inputs.append(array)
        else:
            inputs.append(jnp.asarray(array))
    return inputs


def _fed_arrays(found: Tag, value: Any) -> list[Any]:
    """An array for each site of the tag, checked against it."""
    leaves, treedef = jax.tree.flatten(value)
    settings = {position: leaf for position, _, leaf in found.skeleton.settings}
    if treedef != found.skeleton.treedef:
        raise ValueError(
            f"The value fed for {found.name!r} has the structure {treedef}, but the tagged value "
            f"has {found.skeleton.treedef}. js.graph.list_tags shows what to feed."
        )
    for position, setting in settings.items():
        if is_array(leaves[position]) or leaves[position] != setting:
            raise ValueError(
                f"The value fed for {found.name!r} has {leaves[position]!r} where the tagged value "
                f"has {setting!r}. It is not an array, so it is fixed when the function is traced."
            )
    arrays = [leaf for position, leaf in enumerate(leaves) if position not in settings]
    # A tree without arrays has one site all the same, which nothing reads.
    pairs = enumerate(zip(arrays or [0], found.sites, strict=True))
    return [_fit(array, site.aval, found, index) for index, (array, site) in pairs]


def _fit(array: Any, aval: Any, found: Tag, index: int) -> Any:
    def refuse(problem: str) -> ValueError:
        place = jax.tree_util.keystr(found.skeleton.places()[index])
        return ValueError(f"The value fed for {found.name!r}{place} {problem}")

    is_number = isinstance(array, int | float | complex)
    if isinstance(array, jax.ShapeDtypeStruct) or not (is_number or is_array(array)):
        raise refuse(f"is a {type(array).__name__}. Feed an array.")
    if isinstance(array, int) and jnp.issubdtype(aval.dtype, jnp.integer):
        limits = jnp.iinfo(aval.dtype)
        if not limits.min <= array <= limits.max:
            raise refuse(f"is {array}, which the tagged value's {aval.dtype} cannot hold.")
        array = jnp.asarray(array, aval.dtype)
    array = jnp.asarray(array)
    if array.shape != aval.shape:
        in_scan = aval.shape != found.sites[index].op.outputs[0].shape
        raise refuse(
            f"has the shape {array.shape}, but the tagged value has {aval.shape}"
            + (", stacked over the steps of its scan" if in_scan else "")
            + ". Shapes follow from the arguments, so give arguments that match."
        )
    if jax.typeof(array).weak_type and jnp.result_type(array, aval.dtype) == aval.dtype:
        array = array.astype(aval.dtype)
    if array.dtype != aval.dtype:
        raise refuse(
            f"has the dtype {array.dtype}, but the tagged value has {aval.dtype}. Cast it."
        )
    return _place(array, aval)


def _place(array: jax.Array, aval: Any) -> jax.Array:
    """The array spread over the mesh as the type says, in explicit mode and in `shard_map`."""
    own = jax.typeof(array)
    missing = aval.manual_axis_type.varying - own.manual_axis_type.varying
    if missing:
        array = jax.lax.pcast(array, tuple(missing), to="varying")
    if aval.sharding.mesh.explicit_axes and own.sharding != aval.sharding:
        return jax.sharding.reshard(array, aval.sharding)
    return array


def cut(
    program: Program, fetch: Sequence[str], feed: Sequence[str], *, keep_effects: bool
) -> Subgraph:
    """The part of a program that computes the tags in `fetch`, given those in `feed`."""
    by_name: dict[str, list[Tag]] = {}
    for found in find_tags(program):
        by_name.setdefault(found.name, []).append(found)
    fetched = [_choose(by_name, name, "fetch") for name in fetch]
    fed = [_choose(by_name, name, "feed") for name in feed]
    for found in fed:
        if found.name not in fetch and _is_bypassed(program, found):
            raise ValueError(
                f"Cannot feed {found.name!r}: the code after {found.sites[0].op.source} reads the "
                "value from before the tag, so a feed would change nothing. Use what the tag "
                f"returns: value = js.graph.tag(value, {found.name!r})."
            )
    sources = []
    edits = {}
    for found in fed:
        for site in found.sites:
            sources.append(Value(site.aval))
            fed_value = per_step(sources[-1], site.scopes)
            edits[site.op] = [dataclasses.replace(site.op, inputs=(fed_value,))]
    names = {}
    for found in fetched:
        names.update({site.op.outputs[0]: repr(found.name) for site in found.sites})
    whole = Program((*program.inputs, *sources), program.ops, ())
    opened = expose(rewrite(whole, edits.get) if edits else whole, names)
    return Subgraph(drop_dead_code(opened, keep_effects=keep_effects), fetched, fed)


def _choose(by_name: dict[str, list[Tag]], name: str, verb: str) -> Tag:
    """The one tag of this name, if the program can be cut there."""
    problem = f"Cannot {verb} {name!r}:"
    if name not in by_name:
        names = ", ".join(map(repr, by_name))
        known = f"Its tags are {names}." if names else "Name values with js.graph.tag."
        raise ValueError(f"{problem} the function has no such tag. {known}")
    originals = [tag for tag in by_name[name] if not tag.sites[0].is_recomputation]
    found, *others = originals or by_name[name]
    if others:
        places = "; ".join(dict.fromkeys(tag.sites[0].op.source for tag in (found, *others)))
        raise ValueError(
            f"{problem} the name is ambiguous, as it is used {1 + len(others)} times (at {places})."
            " Give each use its own name. To name a whole pytree, use js.graph.tag."
        )
    if verb == "feed" and len(by_name[name]) > 1:
        raise ValueError(
            f"{problem} the function's backward pass computes it again under remat. "
            "Take the subgraph of the forward function, and differentiate that."
        )
    if not found.is_whole:
        raise ValueError(
            f"{problem} JAX removed some arrays of the tagged tree as unused when it transformed "
            "the code around the tag. Tag the arrays that you need one by one."
        )
    for site in found.sites:
        for scope in site.scopes:
            obstacle = _obstacle(scope, verb)
            if obstacle is not None:
                raise ValueError(
                    f"{problem} it is inside the {spoken(scope)} at {scope.source}, which cannot "
                    f"be cut: {obstacle}. Tag what goes into the {spoken(scope)} or what comes out."
                )
    return found


def _is_bypassed(program: Program, found: Tag) -> bool:
    """Whether the program goes on with the untagged value, and never with the tagged one."""

    def readers(site: TaggedArray, value: Value) -> int:
        body = site.scopes[-1].bodies[0] if site.scopes else program
        return sum(value in op.inputs for op in body.ops) + (value in body.outputs)

    unread = not any(readers(site, site.op.outputs[0]) for site in found.sites)
    return unread and any(readers(site, site.op.inputs[0]) > 1 for site in found.sites)


def _obstacle(scope: Op, verb: str) -> str | None:
    if scope.name in _WHY_CLOSED or not isinstance(scope, Call):
        return _WHY_CLOSED.get(scope.name, "it runs its body in a way of its own")
    if scope.has_custom_derivative and verb == "feed":
        return "its custom derivative would no longer match its values"
    return None
