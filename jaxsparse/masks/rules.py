"""Rules: a pattern, the leaves it is for, and how they are scored."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from jaxsparse.core.layout import Layout
from jaxsparse.core.selectors import Selector, match
from jaxsparse.masks import scores
from jaxsparse.patterns.base import Pattern
from jaxsparse.patterns.ranked import RankedPattern

Spread = Literal["uniform", "global", "erk"]


@dataclasses.dataclass(frozen=True)
class Rule:
    """A pattern for some leaves.

    Attributes:
        pattern: What to prune them to.
        where: The leaves: any floating ones of two or more axes, embeddings and unknown names
            included, but no known non-weights. By default, the registry's weights.
        exclude: Leaves to skip. A later rule may still match them.
        score: `score(weight, *, grad, key, layout)`; see `js.scores`.
        spread: How the leaves share the sparsity. `"uniform"` gives it to each; `"global"` ranks
            all their raw scores together; `"erk"` keeps a layer's density in proportion to the sum
            of its sides over their product (Evci et al., "Rigging the Lottery", 2020).
        layout: The axes of these leaves, in place of the registry's.

    >>> js.Rule(js.Unstructured(0.9), where="mlp", spread="global")
    Rule(Unstructured(sparsity=0.9, per_output=False), where='mlp', spread='global')
    """

    pattern: Pattern
    where: "Selector | None" = None
    exclude: "Selector | None" = None
    score: Callable[..., Any] = scores.magnitude
    spread: Spread = "uniform"
    layout: Layout | None = None

    def __post_init__(self) -> None:
        if not _is_pattern(self.pattern):
            raise TypeError(
                f"{self.pattern!r} is not a pattern. Give one such as js.Unstructured(0.9) or "
                "js.NM(2, 4), or an object of your own with `mask` and `check` methods."
            )
        for name in ("where", "exclude"):
            selector = getattr(self, name)
            # An empty list of exclusions is a natural way to have none.
            nothing = selector is None or (name == "exclude" and selector in ([], ()))
            object.__setattr__(self, name, None if nothing else match(selector))
        if not _is_score(self.score):
            raise TypeError(
                f"score={self.score!r} cannot be called as score(weight, *, grad, key, layout). "
                "Give one such as js.scores.lamp, or `lambda weight, **_: ...`."
            )
        if not isinstance(self.layout, Layout | None):
            raise TypeError(f"layout={self.layout!r} is not one. Give js.Layout(inputs, outputs).")
        self._check_spread()

    def _check_spread(self) -> None:
        if self.spread not in typing.get_args(Spread):
            raise ValueError(
                f"spread={self.spread!r} is unknown. Give 'uniform', 'global' or 'erk'."
            )
        if self.spread != "uniform" and not isinstance(self.pattern, RankedPattern):
            raise ValueError(
                f"spread={self.spread!r} moves sparsity between layers, but {self.pattern} fixes "
                "its own. Leave spread out, or use Unstructured, Block or Channel."
            )
        if self.spread == "global" and getattr(self.pattern, "per_output", False):
            raise ValueError(
                "spread='global' makes one ranking of all the weights, and per_output=True one for "
                "each output unit. Choose one of them."
            )

    def __repr__(self) -> str:
        options = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)[1:]
            if getattr(self, field.name) != field.default
        ]
        return f"Rule({', '.join([repr(self.pattern), *options])})"


Spec: TypeAlias = Pattern | Rule | Sequence[Pattern | Rule]
"""A pattern, a rule or a list of rules. Each leaf gets the first rule that matches it."""


def as_rules(spec: Spec) -> tuple[Rule, ...]:
    """Any spec as its rules."""
    items: Any = spec if isinstance(spec, list | tuple) and not _is_pattern(spec) else [spec]
    if not items:
        raise ValueError("The spec is an empty list, so nothing would be pruned. Give it a rule.")
    return tuple(item if isinstance(item, Rule) else Rule(item) for item in items)


def _is_pattern(value: Any) -> bool:
    return isinstance(value, Pattern) and not isinstance(value, type)


def _is_score(value: Any) -> bool:
    try:
        inspect.signature(value).bind(None, grad=None, key=None, layout=None)
    except TypeError:
        return False
    except ValueError:  # A compiled function may have no signature to read.
        pass
    return True
