"""Python integers that change from call to call, such as the position of a token."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse.core.dtypes import is_floating
from jaxsparse.core.sharding import is_traced

_Place = int | str
"""An argument's position or keyword."""


class Counters:
    """Keeps a function from being compiled for every value of an integer argument.

    An integer is static at first, since it may be a size or an axis. Once it has had a second
    value it is traced, as `jax.jit` would trace it, unless the function needs its value.

    Traced code cannot raise an error for a bad value, so it gives NaN, as a language model does for
    a position past its cache. Such a call is repeated with the integer, which brings the error out.
    """

    def __init__(self) -> None:
        self._first: dict[_Place, int] = {}
        self._changing: set[_Place] = set()
        self._static: set[frozenset[_Place]] = set()

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns `fn(*args, **kwargs)`."""
        counters = self._find(args, kwargs)
        places = frozenset(counters)
        # Under `grad`, a loop needs its number of steps, and under `jit` nothing would be saved.
        if not counters or places in self._static or is_traced((args, kwargs)):
            return fn(*args, **kwargs)
        arrays = {place: jnp.asarray(value) for place, value in counters.items()}
        new_args = [arrays.get(position, arg) for position, arg in enumerate(args)]
        new_kwargs = {name: arrays.get(name, arg) for name, arg in kwargs.items()}
        try:
            result = fn(*new_args, **new_kwargs)
        except (TypeError, ValueError, IndexError):
            pass  # Either it needs the values, or the call below raises the same error.
        else:
            return fn(*args, **kwargs) if _starts_with_nan(result) else result
        result = fn(*args, **kwargs)
        self._static.add(places)
        return result

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[_Place, int]:
        """The integer arguments that have had more than one value."""
        arguments: list[tuple[_Place, Any]] = [*enumerate(args), *kwargs.items()]
        counters = {}
        for place, value in arguments:
            if type(value) is not int or abs(value) >= 2**31:
                continue
            if self._first.setdefault(place, value) != value:
                self._changing.add(place)
            if place in self._changing:
                counters[place] = value
        return counters


def _starts_with_nan(result: Any) -> bool:
    """Whether a result's first array holds NaN. The rest may be as large as a KV cache."""
    first = next(iter(jax.tree.leaves(result)), None)
    if not isinstance(first, jax.Array) or is_traced(first):
        return False
    return is_floating(first.dtype) and bool(jnp.isnan(first).any())
