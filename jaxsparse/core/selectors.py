"""Predicates over `(path, leaf)`, and the shorthands for them."""

import abc
import collections
import dataclasses
import fnmatch
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import PyTree, flatten, map_leaves, nearest

Selector: TypeAlias = "str | re.Pattern[str] | Callable[[str, Any], bool] | Sequence[Selector]"


class Match(abc.ABC):
    """A selector as a hashable, printable predicate that combines with `&`, `|` and `~`."""

    @abc.abstractmethod
    def __call__(self, path: str, leaf: Any) -> bool:
        """Whether the leaf is selected."""

    def __and__(self, other: Selector) -> "Match":
        return _AllOf((self, match(other)))

    def __rand__(self, other: Selector) -> "Match":
        return _AllOf((match(other), self))

    def __or__(self, other: Selector) -> "Match":
        return _AnyOf((self, match(other)))

    def __ror__(self, other: Selector) -> "Match":
        return _AnyOf((match(other), self))

    def __invert__(self) -> "Match":
        return _Not(self)

    def __bool__(self) -> bool:
        raise TypeError("Combine selectors with &, | and ~; `and`, `or` and `not` would drop one.")

    def alternatives(self) -> tuple["Match", ...]:
        """The parts that each select on their own, so that one with a typo can be pointed out."""
        return (self,)

    def spelling(self) -> str:
        """The text to compare with paths when nothing matches."""
        return repr(self)

    def _required_runs(self) -> list[tuple[str, ...]]:
        """Runs of whole segments that every selected path holds."""
        return []


def match(selector: Selector) -> Match:
    """Makes any selector a value that combines with `&`, `|` and `~`.

    Args:
        selector: A string, which matches a run of whole segments as in `.gitignore`; a compiled
            regular expression, searched in the path; a predicate `(path, leaf) -> bool`; or a
            list, which matches what any of its items does.

    >>> hidden = js.match("mlp") & ~js.match("bias")
    >>> hidden("layers/0/mlp/kernel", None), hidden("layers/0/mlp/bias", None)
    (True, False)
    """
    if isinstance(selector, Match):
        return selector
    if isinstance(selector, str):
        return _Glob(selector)
    if isinstance(selector, re.Pattern):
        return _Regex(selector)
    if isinstance(selector, list | tuple):
        return _AnyOf(tuple(map(match, selector)))
    if callable(selector) and not isinstance(selector, type):
        return _Predicate(selector)
    raise TypeError(
        f"{selector!r} is not a selector. Give a string, a compiled regular expression, "
        "a function (path, leaf) -> bool, or a list of these."
    )


def exact(paths: str | Iterable[str]) -> Match:
    """Selects just these paths, where a string would also match inside longer ones.

    >>> js.exact(["Dense_0/kernel"])("Block_0/Dense_0/kernel", None)
    False
    """
    listed = [paths] if isinstance(paths, str) else list(paths)
    for path in listed:
        if not isinstance(path, str):
            raise TypeError(f"js.exact takes paths as strings, as js.paths gives; got {path!r}.")
    return _Exact(frozenset(listed))


def select(selector: Selector) -> Callable[[PyTree], PyTree]:
    """Turns a selector into the `mask` function that optax takes.

    The result maps a tree to a tree of Python bools, for `optax.masked`, `optax.partition` and
    `optax.adamw(mask=...)`.

    >>> js.select("kernel")({"bias": jnp.ones(2), "kernel": jnp.ones((2, 2))})
    {'bias': False, 'kernel': True}
    """
    selected = match(selector)
    return lambda tree: map_leaves(selected, tree)


def require_matches(selector: Match, leaves: Mapping[str, Any], argument: str) -> None:
    """Refuses a selector, or an item in a list of them, that matches none of the leaves."""
    index = _Index(selector.alternatives())
    used: set[int] = set()
    for path, leaf in leaves.items():
        used |= {i for i in index.candidates(path) if i not in used and index.parts[i](path, leaf)}
    for number, part in enumerate(index.parts):
        if number not in used:
            raise ValueError(
                f"{argument}={part!r} matches no leaf, so it would do nothing. "
                f"{nearest(part.spelling(), leaves)} js.paths(params) lists them all."
            )


def selected_paths(tree: PyTree, selector: Selector, argument: str = "where") -> list[str]:
    """The paths that a selector matches, of which there must be some."""
    leaves = flatten(tree)
    selected = match(selector)
    require_matches(selected, leaves, argument)
    return [path for path, leaf in leaves.items() if selected(path, leaf)]


def segments(path: str) -> list[str]:
    """Splits a path at `/` and `.`."""
    return [part for part in re.split(r"[/.]", path) if part]


class _Index:
    """Finds the few of many selectors that could match a path, so that a list is linear in time."""

    def __init__(self, parts: Sequence[Match]) -> None:
        self.parts = parts
        required = [part._required_runs() for part in parts]
        counts = collections.Counter(itertools.chain(*required))
        self._by_run = collections.defaultdict(list)
        for number, runs in enumerate(required):
            self._by_run[min(runs, key=counts.__getitem__, default=())].append(number)

    def candidates(self, path: str) -> list[int]:
        """The numbers of those that the path's segments do not rule out, in order."""
        parts = tuple(segments(path))
        runs = {(), *(parts[a:b] for a, b in itertools.combinations(range(len(parts) + 1), 2))}
        return sorted(number for run in runs for number in self._by_run.get(run, ()))


@dataclasses.dataclass(frozen=True, repr=False)
class _Glob(Match):
    text: str

    def __post_init__(self) -> None:
        if not segments(self.text):
            raise InputError(f"The selector {self.text!r} names nothing. '**' selects every leaf.")

    def __call__(self, path: str, leaf: Any) -> bool:
        parts = segments(path)
        reached = {0} if self.text.startswith("/") else set(range(len(parts) + 1))
        for glob in segments(self.text):
            if glob == "**" and reached:
                reached = set(range(min(reached), len(parts) + 1))
            else:
                reached = {
                    at + 1
                    for at in reached
                    if at < len(parts) and fnmatch.fnmatchcase(parts[at], glob)
                }
        return bool(reached)

    def _required_runs(self) -> list[tuple[str, ...]]:
        runs = itertools.groupby(segments(self.text), frozenset("*?[").isdisjoint)
        return [tuple(run) for is_literal, run in runs if is_literal]

    def spelling(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return repr(self.text)


@dataclasses.dataclass(frozen=True, repr=False)
class _Regex(Match):
    expression: re.Pattern[str]

    def __call__(self, path: str, leaf: Any) -> bool:
        return self.expression.search(path) is not None

    def spelling(self) -> str:
        return self.expression.pattern

    def __repr__(self) -> str:
        return repr(self.expression)


@dataclasses.dataclass(frozen=True, repr=False)
class _Predicate(Match):
    fn: Callable[[str, Any], bool]

    def __call__(self, path: str, leaf: Any) -> bool:
        return bool(self.fn(path, leaf))

    def __repr__(self) -> str:
        return getattr(self.fn, "__name__", repr(self.fn))


@dataclasses.dataclass(frozen=True, repr=False)
class _Exact(Match):
    paths: frozenset[str]

    def __call__(self, path: str, leaf: Any) -> bool:
        return path in self.paths

    def _required_runs(self) -> list[tuple[str, ...]]:
        return [tuple(segments(path)) for path in self.paths] if len(self.paths) == 1 else []

    def alternatives(self) -> tuple[Match, ...]:
        return tuple(_Exact(frozenset([path])) for path in sorted(self.paths)) or (self,)

    def spelling(self) -> str:
        return min(self.paths, default="")

    def __repr__(self) -> str:
        return f"exact({sorted(self.paths)})"


@dataclasses.dataclass(frozen=True, repr=False)
class _AnyOf(Match):
    parts: tuple[Match, ...]

    def __call__(self, path: str, leaf: Any) -> bool:
        parts = self._index.parts
        return any(parts[number](path, leaf) for number in self._index.candidates(path))

    @functools.cached_property
    def _index(self) -> _Index:
        return _Index(self.parts)

    def alternatives(self) -> tuple[Match, ...]:
        return tuple(each for part in self.parts for each in part.alternatives()) or (self,)

    def __repr__(self) -> str:
        return repr(list(self.parts))


@dataclasses.dataclass(frozen=True, repr=False)
class _AllOf(Match):
    parts: tuple[Match, ...]

    def __call__(self, path: str, leaf: Any) -> bool:
        return all(part(path, leaf) for part in self.parts)

    def _required_runs(self) -> list[tuple[str, ...]]:
        return [run for part in self.parts for run in part._required_runs()]

    def spelling(self) -> str:
        return "/".join(part.spelling() for part in self.parts)

    def __repr__(self) -> str:
        return f"({' & '.join(map(repr, self.parts))})"


@dataclasses.dataclass(frozen=True, repr=False)
class _Not(Match):
    part: Match

    def __call__(self, path: str, leaf: Any) -> bool:
        return not self.part(path, leaf)

    def __repr__(self) -> str:
        return f"~{self.part!r}"
