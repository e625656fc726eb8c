"""Counts of entries: quick, and exact beyond the range of int32."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.layout import extent, other_axes
from jaxsparse.core.sharding import (
    device_batches,
    freely_sharded,
    on_mesh,
    replicated,
    varying_like,
)


class Count(NamedTuple):
    """An integer too large for int32, without 64-bit types.

    `wrapped` is exact modulo 2³², and `rough` says which multiple of 2³² is meant.
    """

    wrapped: Any
    rough: Any

    @classmethod
    def of(cls, value: Any) -> "Count":
        """From a count, a Python or NumPy integer of any size, or an integer JAX array."""
        if isinstance(value, Count):
            return value
        value = value if isinstance(value, jax.Array) else np.asarray(value, np.int64)
        return cls(value.astype(np.int32), value.astype(np.float32))

    @classmethod
    def concatenate(cls, counts: Iterable["Count"]) -> "Count":
        """The entries of several counts, in one flat one."""
        return jax.tree.map(
            lambda *parts: jnp.concatenate([part.ravel() for part in parts]), *counts
        )

    def broadcast_to(self, shape: Sequence[int]) -> "Count":
        return Count(*(jnp.broadcast_to(part, shape) for part in self))

    def plus(self, other: "Count") -> "Count":
        return Count(self.wrapped + other.wrapped, self.rough + other.rough)

    def minus(self, other: "Count") -> "Count":
        return Count(self.wrapped - other.wrapped, self.rough - other.rough)

    def sum(self, axis: int | tuple[int, ...] | None = None) -> "Count":
        return Count(jnp.sum(self.wrapped, axis, jnp.int32), jnp.sum(self.rough, axis))

    def exact(self) -> np.ndarray:
        """As int64 on the host."""
        wrapped, rough = map(np.asarray, self)
        turns = np.rint((rough.astype(np.float64) - wrapped) / 2**32)
        return wrapped + turns.astype(np.int64) * 2**32

    def approximate(self) -> jax.Array:
        """As a float32 whose sign is right, and which is zero only for zero."""
        return jnp.where(
            jnp.abs(self.rough) < 2.0**30, self.wrapped.astype(jnp.float32), self.rough
        )


Reduction = tuple[jax.Array, Callable[[Any, Any], Any], Any]
"""An array, the operation to reduce it with, and that operation's neutral element."""


def count_reduction(flags: jax.Array) -> Reduction:
    """The reduction that counts True entries."""
    return flags.astype(jnp.int32), lax.add, np.int32(0)


def reduce_together(reductions: Sequence[Reduction], axes: Sequence[int]) -> list[jax.Array]:
    """Reduces several arrays of one shape in one pass over what they are computed from."""
    if on_mesh([array for array, _, _ in reductions]):
        # Only a reduction with one operand becomes an all-reduce; others gather partial results.
        return [lax.reduce(array, start, op, axes) for array, op, start in reductions]
    if len(reductions) == 1:
        # On a CPU, a lone operand is written out before it is reduced, which is ten times slower.
        # Both copies must be used, or the compiler drops one.
        return [lax.max(*reduce_together([*reductions] * 2, axes))]
    arrays, ops, starts = zip(*reductions, strict=True)

    def combine(left: Any, right: Any) -> tuple[Any, ...]:
        return tuple(op(a, b) for op, a, b in zip(ops, left, right, strict=True))

    return list(lax.reduce(arrays, starts, combine, tuple(axes)))


def count_true(flags: jax.Array, axes: Sequence[int] | None = None) -> jax.Array:
    """The number of True entries along some axes, or all, as int32."""
    return reduce_together([count_reduction(flags)], range(flags.ndim) if axes is None else axes)[0]


def count_by_slice(flags: Any, stack: tuple[int, ...]) -> Count:
    """The number of True entries in each slice along `stack`, however large."""
    ranked = other_axes(flags.ndim, stack)
    if isinstance(flags, np.ndarray):
        return Count.of(np.count_nonzero(flags, ranked if stack else None))
    if extent(flags.shape, ranked) < 2**31:
        return Count.of(count_true(flags, ranked))
    columns = [ranked[axis] for axis in column_axes([flags.shape[axis] for axis in ranked])]
    rows = other_axes(flags.ndim, columns)
    return Count.of(count_true(flags, columns)).sum(tuple(map(rows.index, ranked[: -len(columns)])))


def total_true(arrays: Sequence[jax.Array], test: Callable[[jax.Array], jax.Array]) -> list[int]:
    """The number of entries that pass an elementwise test, in each of some concrete arrays."""
    totals: dict[int, int] = {}
    with jax.core.eval_context():  # Concrete arrays may be met inside somebody's jit.
        for batch in device_batches(arrays):
            rows = jax.device_get(_true_by_row([arrays[index] for index in batch], test))
            totals.update(zip(batch, (int(each.sum(dtype=np.int64)) for each in rows), strict=True))
    return [totals[index] for index in range(len(arrays))]


@jax.jit(static_argnums=1)
def _true_by_row(
    arrays: list[jax.Array], test: Callable[[jax.Array], jax.Array]
) -> list[jax.Array]:
    def count(array: jax.Array) -> jax.Array:
        return replicated(count_true(test(array), column_axes(array.shape)))

    return [freely_sharded(count, array) for array in arrays]


def column_axes(shape: Sequence[int]) -> tuple[int, ...]:
    """The trailing axes to count along, so that an array is as near a square as its axes allow."""
    splits = range(1, len(shape)) or [0]
    split = min(splits, key=lambda at: max(math.prod(shape[:at]), math.prod(shape[at:])))
    return tuple(range(split, len(shape)))


def midpoint(low: jax.Array, high: jax.Array) -> jax.Array:
    """The mean of two integers, rounded up, without overflow."""
    return (low | high) - ((low ^ high) >> 1)


def last_true(holds: Callable[[jax.Array], jax.Array], low: Any, high: Any) -> jax.Array:
    """Bisects for the last integer in `[low, high]` at which `holds`, or `low` if there is none.

    The bounds are NumPy integers, or arrays of them for several searches at once.
    """

    def halve(_: Any, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = midpoint(low, high)
        below = holds(middle)
        return jnp.where(below, middle, low), jnp.where(below, high, jnp.maximum(middle - 1, low))

    steps = (int(np.max(high)) - int(np.min(low))).bit_length()
    if jax.sharding.get_abstract_mesh().manual_axes:
        low, high = varying_like((low, high), holds(jnp.asarray(low)))  # Only its type is used.
    return lax.fori_loop(0, steps, halve, (low, high))[0]
