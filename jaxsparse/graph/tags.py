"""Naming values in a function, and finding the names in its program."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import source_info_util

from jaxsparse.ir import compat
from jaxsparse.ir.batch_first import BatchFirstName, batch_first
from jaxsparse.ir.load import load
from jaxsparse.ir.program import Op, Program, Scan
from jaxsparse.ir.trace import Skeleton

T = TypeVar("T")

# Errors should point to the line that calls `tag`, and not to this file.
source_info_util.register_exclusion(__file__)

_ONE_ARRAY = Skeleton(jax.tree.structure(0), ())
_SPOKEN = {"remat2": "remat", "custom_jvp_call": "custom_jvp", "custom_vjp_call": "custom_vjp"}


class _LeafName(BatchFirstName):
    """A tag's name that knows which leaf of which tree it is on. Remat policies see a string."""

    skeleton: Skeleton
    position: int


def tag(value: T, name: str) -> T:
    """Returns `value`, an array or a pytree, and names it for `subgraph` to fetch or feed.

    A tag costs nothing once compiled. It is a `jax.ad_checkpoint.checkpoint_name`, so remat
    policies see it too. Use the returned value: only what reads that is affected by a feed.
    Inside `vmap`, the value is fetched and fed with the mapped axis first.

    >>> js.graph.tag(jnp.arange(3), "steps")
    Array([0, 1, 2], dtype=int32)
    """
    if not isinstance(name, str):
        raise TypeError(
            f"A tag's name is a string, but it got {type(name).__name__}. "
            'The value comes first: js.graph.tag(value, "name").'
        )
    arrays, skeleton = Skeleton.split(value)
    tagged = []
    # A tree without arrays, such as the state of plain SGD, still has to be found.
    for position, array in enumerate(arrays or [0]):
        label = _LeafName(name)
        label.skeleton = skeleton
        label.position = position
        named = checkpoint_name(batch_first(array), label)
        # Outside a trace JAX would hand back NumPy arrays and floats in wrappers of its own.
        tagged.append(named if isinstance(named, jax.core.Tracer) else array)
    return skeleton.fill(tagged) if arrays else value


class TagInfo(NamedTuple):
    """One use of a tag.

    Attributes:
        name: Its name.
        shape: A `jax.ShapeDtypeStruct`, or a tree of them, as it would be fetched or fed.
        inside: The calls and loops around it, outermost first, such as `("jit", "scan")`.
    """

    name: str
    shape: Any
    inside: tuple[str, ...]


def list_tags(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[TagInfo]:
    """The tags of `fn(*args, **kwargs)` in execution order, from shapes alone.

    >>> js.graph.list_tags(lambda x: js.graph.tag(x.sum(0), "total"), jnp.ones((2, 3)))
    [TagInfo(name='total', shape=ShapeDtypeStruct(shape=(3,), dtype=float32), inside=())]
    """
    arrays, skeleton = Skeleton.split((args, kwargs))
    program = load(jax.make_jaxpr(for_tags(fn, skeleton))(*arrays), inline=())
    return [
        TagInfo(found.name, found.shape, tuple(map(spoken, found.sites[0].scopes)))
        for found in find_tags(program)
        if found.is_whole
    ]


def for_tags(fn: Callable[..., Any], skeleton: Skeleton) -> Callable[..., None]:
    """`fn` as a function of the arrays in `(args, kwargs)`. What it returns plays no part."""

    def flat_fn(*arrays: Any) -> None:
        args, kwargs = skeleton.fill(arrays)
        fn(*args, **kwargs)

    return flat_fn


@dataclasses.dataclass(frozen=True, eq=False)
class TaggedArray:
    """Where one array is tagged: the operation, and those round it from the outermost in."""

    op: Op
    scopes: tuple[Op, ...]

    @property
    def aval(self) -> Any:
        """Its type as seen from outside: each scan round it adds a leading axis."""
        aval = self.op.outputs[0].aval
        for scope in reversed(self.scopes):
            if isinstance(scope, Scan):
                aval = compat.stacked(aval, scope.length)
        return aval

    @property
    def is_recomputation(self) -> bool:
        """Whether it is in the copy of a `remat` that a backward pass runs."""
        return any(op.name == "remat2" and op.params["differentiated"] for op in self.scopes)


@dataclasses.dataclass(frozen=True, eq=False)
class Tag:
    """One use of a name in a program, with a site for each array of the tagged tree."""

    name: str
    skeleton: Skeleton
    by_position: dict[int, TaggedArray]

    @property
    def sites(self) -> list[TaggedArray]:
        return [self.by_position[position] for position in sorted(self.by_position)]

    @property
    def is_whole(self) -> bool:
        """False where a transformation has removed some of the tree's arrays as unused."""
        return len(self.by_position) >= self.skeleton.num_arrays

    @property
    def shape(self) -> Any:
        avals = (site.aval for site in self.sites)
        return self.fill([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals])

    def fill(self, arrays: list[Any]) -> Any:
        """The tagged tree, from an array for each site."""
        return self.skeleton.fill(arrays[: self.skeleton.num_arrays])


def find_tags(program: Program) -> list[Tag]:
    """Every use of a name, at any depth, in execution order."""
    tags: dict[tuple[Any, ...], Tag] = {}
    seen: collections.Counter[tuple[Any, ...]] = collections.Counter()
    for site in _sites(program, ()):
        label = site.op.params["name"]
        skeleton = getattr(label, "skeleton", _ONE_ARRAY)
        position = getattr(label, "position", 0)
        # Hashing a tree's structure for each of its leaves would take quadratic time.
        kind = str(label), id(skeleton), site.is_recomputation
        seen[kind, position] += 1
        found = tags.setdefault((kind, seen[kind, position]), Tag(str(label), skeleton, {}))
        found.by_position[position] = site
    return list(tags.values())


def spoken(op: Op) -> str:
    """What users call this kind of operation."""
    return _SPOKEN.get(op.name, op.name)


def _sites(program: Program, scopes: tuple[Op, ...]) -> Iterator[TaggedArray]:
    for op in program.ops:
        if op.name == "name":
            yield TaggedArray(op, scopes)
        for body in op.bodies:
            yield from _sites(body, (*scopes, op))
