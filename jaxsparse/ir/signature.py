"""How the positions along an operation's axes correspond, written as in `einsum`.

A matmul is `bi,io->bo`, a split into heads is `(h d)->h d`, and a concatenation is
`a,b->a+b`. Analyses read these signatures, and do not look at primitives.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

Flags = np.ndarray | None
"""One bool for each position along an axis or an index. What None means is up to the analysis."""


class IndexKind(enum.Enum):
    """What an operation does along an index."""

    FREE = enum.auto()
    """Each position is computed on its own."""
    SUMMED = enum.auto()
    """The positions are added up: their order does not matter, and zeros may be left out."""
    POOLED = enum.auto()
    """The positions are combined in some other way in which their order does not matter."""
    FIXED = enum.auto()
    """Anything else, or nothing is known."""


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """One letter of a signature. Its size is symbolic while a function is exported."""

    size: Any
    kind: IndexKind = IndexKind.FREE


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of an operand or a result.

    Attributes:
        indices: What it is made of: usually one index.
        joined: Whether several indices lie end to end, rather than nested with the slowest first.
    """

    indices: tuple[Index, ...]
    joined: bool = False

    @property
    def is_plain(self) -> bool:
        return len(self.indices) == 1

    def length(self, size_of: Callable[[Index], Any]) -> Any:
        """The length of the axis, given that of each index."""
        sizes = map(size_of, self.indices)
        return sum(sizes) if self.joined else math.prod(sizes)

    def positions(self) -> Iterator[tuple[Index, np.ndarray]]:
        """Each index, with a matrix whose row i lists where on the axis the index has value i."""
        sizes = [index.size for index in self.indices]
        places = np.arange(self.length(lambda index: index.size))
        if self.joined:
            parts = np.split(places[:, None], np.cumsum(sizes[:-1]))
        else:
            grid = places.reshape(sizes)
            parts = [np.moveaxis(grid, k, 0).reshape(size, -1) for k, size in enumerate(sizes)]
        return zip(self.indices, parts, strict=True)

    def split(self, flags: np.ndarray, reduce: Callable) -> Iterator[tuple[Index, np.ndarray]]:
        """Flags for each index, from those of the axis. `reduce` is `np.any` or `np.all`."""
        if self.is_plain:
            return iter([(self.indices[0], flags)])
        return ((index, reduce(flags[places], axis=1)) for index, places in self.positions())

    def join(self, flags: Mapping[Index, Flags], default: bool) -> Flags:
        """Flags for the axis, from those of its indices, with None standing for `default`.

        A position keeps the default only if it has it in every index that it belongs to.
        """
        parts = [flags.get(index) for index in self.indices]
        if self.is_plain or all(part is None for part in parts):
            return parts[0]
        filled = [
            np.full(index.size, default) if part is None else part
            for index, part in zip(self.indices, parts, strict=True)
        ]
        if self.joined:
            return np.concatenate(filled)
        both = np.logical_and if default else np.logical_or
        return functools.reduce(both.outer, filled).ravel()


class Link(NamedTuple):
    """Fixed indices of a result whose positions come from other indices of an operand.

    Attributes:
        source: The operand's indices, flattened with the slowest first.
        target: The result's indices, likewise.
        take: The source's position for each of the target's, with -1 for none. None if only the
            running program knows.
    """

    source: tuple[Index, ...]
    target: tuple[Index, ...]
    take: slice | np.ndarray | None


Subscripts = tuple[Axis, ...]
"""The axes of one operand or result."""

ZeroIf = Literal["any", "all", "holders", "never"]

Resize = Callable[[Callable[[Axis | Index], Any]], Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Signature:
    """The axes of an operation's operands and results.

    Attributes:
        operands: The axes of each operand.
        results: The axes of each result.
        zero_if: When a slice of the results is zero: if it is in `"any"` of the `factors`, as in a
            product; if it is in `"all"` of them, as in a sum; if it is in all those that have the
            index (`"holders"`), as in a concatenation; or `"never"`.
        factors: The positions of the operands that `zero_if` speaks of; by default, all.
        resize: The primitive's parameters that depend on sizes, given the new size of anything.
        links: The links from an operand to a result, given their positions.
        known: False if nothing is known of the operation.
    """

    operands: tuple[Subscripts, ...]
    results: tuple[Subscripts, ...]
    zero_if: ZeroIf = "never"
    factors: Sequence[int] | None = None
    resize: Resize = lambda size: {}
    links: Callable[[int, int], Sequence[Link]] = lambda operand, result: ()
    known: bool = True

    @functools.cached_property
    def indices(self) -> tuple[Index, ...]:
        return tuple(indices_of(*self.operands, *self.results))

    @property
    def zero_factors(self) -> Sequence[int]:
        """The positions of the operands whose zeros can make the results zero."""
        if self.zero_if == "never":
            return ()
        return range(len(self.operands)) if self.factors is None else self.factors

    def voters(self, index: Index, factors: Iterable[int]) -> list[int]:
        """Those of the factors that have a say in whether a position along the index is zero."""
        everyone = self.zero_if != "holders"
        return [k for k in factors if everyone or index in indices_of(self.operands[k])]

    def multiplies_along(self, index: Index) -> bool:
        """Whether several factors have this index, so a zero in one makes the others dead."""
        holders = [k for k in self.zero_factors if index in indices_of(self.operands[k])]
        return self.zero_if == "any" and len(holders) > 1


def indices_of(*arrays: Subscripts) -> dict[Index, None]:
    """The indices in the axes of some operands or results, as an ordered set."""
    return dict.fromkeys(index for axes in arrays for axis in axes for index in axis.indices)


def plain(size: Any, kind: IndexKind = IndexKind.FREE) -> Axis:
    """An axis with an index of its own."""
    return Axis((Index(size, kind),))


def free(shape: Sequence[Any]) -> Subscripts:
    """Axes along which every position stands alone."""
    return tuple(plain(size) for size in shape)


def fixed(shape: Sequence[Any]) -> Subscripts:
    """Axes that have to stay as they are."""
    return tuple(plain(size, IndexKind.FIXED) for size in shape)


def nested(*indices: Index) -> Axis:
    """An axis that runs over several indices, the slowest first."""
    return Axis(indices) if indices else plain(1, IndexKind.FIXED)


def is_known(*sizes: Any) -> bool:
    """Whether these are numbers, and not the symbols that `jax.export` traces with."""
    return all(isinstance(size, int | np.integer) for size in sizes)
