"""What a pattern is, and the checks on arguments that the built-in ones share."""

from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from jaxsparse.core.checks import check_mask
from jaxsparse.core.layout import Layout, Shape
from jaxsparse.core.sharding import is_traced, place_like


@runtime_checkable
class Pattern(Protocol):
    """Turns the scores of one array into its mask. A pattern of your own needs only these methods.

    It may add `applies(shape, layout) -> bool`, to leave weights that it cannot prune dense.
    """

    def mask(self, scores: Any, layout: Layout = Layout(), *, prior: Any = None) -> jax.Array:
        """True where a weight is kept. What is False in `prior` stays False."""
        ...

    def check(self, array: Any, layout: Layout = Layout()) -> Any:
        """Whether the zeros of an array satisfy the pattern."""
        ...


def applies(pattern: Pattern, shape: Shape, layout: Layout) -> bool:
    """Whether a pattern can prune a weight of this shape."""
    return not hasattr(pattern, "applies") or bool(pattern.applies(shape, layout))


def checked_scores(scores: Any, prior: Any) -> tuple[Any, Any]:
    """The arguments of `mask` as arrays, with the prior placed like the scores."""
    scores = as_array(scores)
    if prior is None:
        return scores, None
    prior = as_array(prior)
    check_mask("The prior", prior, scores.shape)
    return scores, place_like(prior, scores)


def as_array(value: Any) -> Any:
    """Nested lists as an array; arrays as they are."""
    return value if hasattr(value, "dtype") else np.asarray(value)


def as_bool(holds: jax.Array) -> Any:
    """A Python bool, except under jit."""
    return holds if is_traced(holds) else bool(holds)
