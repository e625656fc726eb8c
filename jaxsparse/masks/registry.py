"""Which leaves are weights, how they are laid out, and which have a pruning function."""

import contextlib
import contextvars
import dataclasses
import re
import threading
import typing
from collections.abc import Callable, Iterator
from typing import Any

from jaxsparse.core.layout import Layout
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.selectors import Match, Selector, match
from jaxsparse.masks import conventions
from jaxsparse.masks.conventions import LeafInfo, Role

PruneFn = Callable[[Any, Any, Any], tuple[Any, Any]]
"""`prune_fn(weight, pattern, context) -> (weight, mask)`."""


@dataclasses.dataclass(frozen=True)
class _Addition:
    selector: Match
    layout: Layout | None
    prune_fn: PruneFn | None
    role: Role | None
    doubt: str | None

    def amend(self, info: LeafInfo, path: str, leaf: Any) -> LeafInfo:
        if not (conventions.can_be_pruned(leaf) and self.selector(path, leaf)):
            return info
        role = self.role or "weight"
        if self.role is None and info.role in ("other", "embedding"):
            # Registering a whole layer must not make weights of its stacked biases.
            parent = re.sub(r"[/.]?[^/.]*$", "", path)
            role = info.role if parent and self.selector(parent, leaf) else role
        unnamed = info.role == "unknown" and info.guess is not None
        info = dataclasses.replace(
            info, role=role, excluded=False, prune_fn=self.prune_fn or info.prune_fn
        )
        if self.layout is not None:
            return dataclasses.replace(info.with_layout(self.layout), doubt=self.doubt)
        if self.doubt is not None:
            guess = conventions.in_doubt(self.doubt, len(leaf.shape)).layout
            layout = guess if unnamed else info.layout
            return dataclasses.replace(info, layout=layout, doubt=self.doubt, declared=False)
        if unnamed and len(leaf.shape) == 2:  # A matrix that is added is (inputs, outputs).
            return dataclasses.replace(info, guess=None, stack_assumed=False)
        return info


@dataclasses.dataclass(frozen=True)
class _Exclusion:
    selector: Match

    def amend(self, info: LeafInfo, path: str, leaf: Any) -> LeafInfo:
        return dataclasses.replace(info, excluded=True) if self.selector(path, leaf) else info


@dataclasses.dataclass(frozen=True)
class Registry:
    """An immutable value that says which leaves are weights, and how they are laid out.

    `Registry()` knows the naming conventions of Flax, Haiku, Equinox and PyTorch. `add` and
    `exclude` return a registry that knows more; later entries win.

    >>> registry = js.Registry().add("mixer/a", layout=js.Layout(inputs=1, outputs=0))
    >>> params = {"mixer": {"a": jnp.ones((1, 4))}}
    >>> js.make_masks(params, js.NM(2, 4), registry=registry)
    {'mixer/a': Array([[ True,  True, False, False]], dtype=bool)}
    """

    entries: tuple[_Addition | _Exclusion, ...] = ()

    def add(
        self,
        selector: Selector,
        layout: Layout | None = None,
        prune_fn: PruneFn | None = None,
        *,
        role: Role | None = None,
        doubt: str | None = None,
    ) -> "Registry":
        """A registry in which the matching floating leaves of two or more axes are weights.

        Biases, norm scales and embeddings keep their role when the selector matches only a layer
        that holds them, and not their own name.

        Args:
            selector: The leaves to add.
            layout: Their axes. By default, what was known before, or else `Layout()`.
            prune_fn: `prune_fn(weight, pattern, context) -> (weight, mask)` replaces the built-in
                pruning. `context` is a `PruneContext`. Only `prune` uses the returned weight.
            role: `"embedding"` for leaves to prune only on request, `"other"` for never.
            doubt: Why the axes are not known. Patterns that need them then refuse these leaves.
        """
        if not isinstance(layout, Layout | None):
            raise TypeError(f"layout={layout!r} is not a layout. Give js.Layout(inputs, outputs).")
        if prune_fn is not None and not callable(prune_fn):
            raise TypeError(
                f"prune_fn={prune_fn!r} cannot be called. "
                "Give a function (weight, pattern, context) -> (weight, mask)."
            )
        if role not in (None, *typing.get_args(Role)):
            raise ValueError(f"role={role!r} is unknown. Give one of {typing.get_args(Role)}.")
        return Registry((*self.entries, _Addition(match(selector), layout, prune_fn, role, doubt)))

    def exclude(self, selector: Selector) -> "Registry":
        """A registry in which no rule takes the matching leaves."""
        return Registry((*self.entries, _Exclusion(match(selector))))

    def without_exclusions(self) -> "Registry":
        """This registry with its additions alone."""
        return Registry(tuple(entry for entry in self.entries if isinstance(entry, _Addition)))

    def describe(self, path: str, leaf: Any) -> LeafInfo:
        """What is known of a leaf on its own. `describe_tree` also sees its neighbours."""
        return self._amend(conventions.by_names({path: leaf})[path], path, leaf)

    def describe_tree(self, params: PyTree) -> dict[str, LeafInfo]:
        """What is known of each leaf of a tree, by path."""
        infos = conventions.by_convention(params)
        return {
            path: self._amend(infos[path], path, leaf) for path, leaf in flatten(params).items()
        }

    def _amend(self, info: LeafInfo, path: str, leaf: Any) -> LeafInfo:
        for entry in self.entries:
            info = entry.amend(info, path, leaf)
        return info


@dataclasses.dataclass
class _Slot:
    registry: Registry


# Outside any scope, every thread shares one slot, so that registering on import reaches them all.
_slot = contextvars.ContextVar("jaxsparse_registry", default=_Slot(Registry()))  # noqa: B039
_lock = threading.Lock()


def default_registry() -> Registry:
    """The registry that functions use when they are given none.

    >>> js.default_registry().describe("layer/kernel", jnp.ones((4, 4))).excluded
    False
    """
    return _slot.get().registry


def registry_or_default(registry: Registry | None) -> Registry:
    """The value of a `registry=` argument."""
    if not isinstance(registry, Registry | None):
        raise TypeError(f"registry={registry!r} is not one. Start from js.default_registry().")
    return registry or default_registry()


def register(
    selector: Selector, layout: Layout | None = None, prune_fn: PruneFn | None = None
) -> None:
    """Adds weights to the default registry, as a model library would on import.

    The arguments are those of `Registry.add`.

    >>> with js.registry_scope():
    ...     js.register("mixer", js.Layout(inputs=-1, outputs=-2))
    ...     list(js.make_masks({"mixer": jnp.ones((4, 8))}, js.NM(2, 4)))
    ['mixer']
    """
    _change_default(lambda registry: registry.add(selector, layout, prune_fn))


def register_exclusion(selector: Selector) -> None:
    """Excludes leaves in the default registry.

    >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 4))}}
    >>> with js.registry_scope():
    ...     js.register_exclusion("head")
    ...     list(js.make_masks(params, js.NM(2, 4)))
    ['body/kernel']
    """
    _change_default(lambda registry: registry.exclude(selector))


def reset_exclusions() -> None:
    """Drops every exclusion from the default registry, and keeps its additions.

    >>> with js.registry_scope():
    ...     js.register_exclusion("head")
    ...     js.reset_exclusions()
    ...     js.default_registry().describe("head/kernel", jnp.ones((4, 4))).excluded
    False
    """
    _change_default(Registry.without_exclusions)


@contextlib.contextmanager
def registry_scope() -> Iterator[None]:
    """Keeps changes to the default registry inside the `with` block and the current thread.

    >>> with js.registry_scope():
    ...     js.register_exclusion("head")
    ...     js.default_registry().describe("head/kernel", jnp.ones((4, 4))).excluded
    True
    >>> js.default_registry().describe("head/kernel", jnp.ones((4, 4))).excluded
    False
    """
    token = _slot.set(_Slot(default_registry()))
    try:
        yield
    finally:
        _slot.reset(token)


def _change_default(change: Callable[[Registry], Registry]) -> None:
    with _lock:
        slot = _slot.get()
        slot.registry = change(slot.registry)
