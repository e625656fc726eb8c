"""N:M sparsity: n weights kept in every m consecutive inputs."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.checks import check_integer
from jaxsparse.core.errors import InputError
from jaxsparse.core.host import namespace, on_host
from jaxsparse.core.layout import Layout, Shape, extent, other_axes
from jaxsparse.core.sharding import freely_sharded, varying_like
from jaxsparse.patterns.base import as_array, as_bool, checked_scores
from jaxsparse.patterns.topk import host
from jaxsparse.patterns.topk.counts import column_axes, count_true
from jaxsparse.patterns.topk.keys import is_nonzero, key_space, order_keys
from jaxsparse.patterns.topk.selection import Ranking, keep_highest

_LONGEST_UNROLLED = 8
_LONGEST_COMPARED = 64


@dataclasses.dataclass(frozen=True)
class NOfM:
    """The common part of `NM` and `TransposableNM`."""

    n: int
    m: int

    def __post_init__(self) -> None:
        name = type(self).__name__
        for field in ("n", "m"):
            object.__setattr__(self, field, check_integer(field, getattr(self, field)))
        if self.n > self.m:
            raise InputError(
                f"{name} got n={self.n} and m={self.m}, but n is the number kept in each group of "
                f"m, so it cannot be larger. Did you mean {name}({self.m}, {self.n})?"
            )

    def applies(self, shape: Shape, layout: Layout = Layout()) -> bool:
        """Whether a weight has at least m inputs. A rule leaves the others dense, and says so."""
        return extent(shape, layout.resolve(len(shape)).inputs) >= self.m


@dataclasses.dataclass(frozen=True)
class NM(NOfM):
    """Keeps the n highest of each m consecutive inputs. A last group of r < m keeps min(r, n).

    Attributes:
        n: The number **kept** in a group.
        m: The size of a group.

    >>> js.NM(1, 4).mask(jnp.array([[1.0], [2.0], [4.0], [3.0]])).ravel().astype(int).tolist()
    [0, 0, 1, 0]
    """

    def mask(self, scores: Any, layout: Layout = Layout(), *, prior: Any = None) -> jax.Array:
        """True at the n highest scores of each group, among those that the prior keeps."""
        scores, prior = checked_scores(scores, prior)
        return highest_in_groups(Ranking(scores, prior=prior), self, layout)

    def check(self, array: Any, layout: Layout = Layout()) -> Any:
        """Whether no group has more than n non-zeros."""
        array = as_array(array)
        if not on_host(array):
            return as_bool(_check(array, self, layout))
        groups = _Groups(array.shape, layout, self.m)
        live = np.moveaxis(groups.split(is_nonzero(np.asarray(array)), False), groups.axis, 0)
        counts = np.zeros(live.shape[1:], np.min_scalar_type(self.m))
        for member in live:  # Much faster than reducing so short an axis.
            counts += member.view(np.uint8)
        return bool(counts.max(initial=0) <= self.n)

    def pruned_count(self, shape: Shape, layout: Layout) -> int:
        """The number of weights that it prunes in each slice of the stack."""
        axes = layout.resolve(len(shape))
        groups, rest = divmod(extent(shape, axes.inputs), self.m)
        per_output = groups * (self.m - self.n) + max(rest - self.n, 0)
        return per_output * extent(shape, axes.window + axes.outputs)


def rank_in_groups(keys: jax.Array, axis: int) -> jax.Array:
    """How many members of its group, along a short axis, come before each entry.

    Comparing the members with each other is some fifty times faster than `top_k`.
    """
    axis %= keys.ndim
    place = lax.broadcasted_iota(keys.dtype, keys.shape, axis)

    def compare(index: Any, rank: jax.Array) -> jax.Array:
        # An earlier member wins a tie. No key is its dtype's largest, so this cannot overflow.
        other = lax.dynamic_index_in_dim(keys, index, axis)
        return rank + (other + (index < place).astype(keys.dtype) > keys).astype(rank.dtype)

    rank = jnp.zeros(keys.shape, jnp.int32)
    if keys.shape[axis] > _LONGEST_UNROLLED:
        return lax.fori_loop(0, keys.shape[axis], compare, varying_like(rank, keys))
    for index in range(keys.shape[axis]):
        rank = compare(index, rank)
    return rank


class _Groups:
    """Splits the inputs of a weight into groups, moving as few axes as it can."""

    def __init__(self, shape: Shape, layout: Layout, m: int) -> None:
        inputs = layout.resolve(len(shape)).inputs
        # Groups that end with an axis leave the earlier ones, and their sharding, alone.
        while len(inputs) > 1 and extent(shape, inputs[1:]) % m == 0:
            inputs = inputs[1:]
        self._start = start = min(inputs, default=0)
        self._inputs, self._together = inputs, tuple(range(start, start + len(inputs)))
        others = [shape[axis] for axis in other_axes(len(shape), inputs)]
        self._before, self._after = others[:start], others[start:]
        self._sizes, self._m = [shape[axis] for axis in inputs], m
        self.axis = start + 1
        """The axis of `split`'s result along which a group's members lie."""

    def split(self, array: Any, fill: Any) -> Any:
        xp, length = namespace(array), math.prod(self._sizes)
        moved = xp.moveaxis(array, self._inputs, self._together)
        flat = moved.reshape(*self._before, length, *self._after)
        tail = [(0, -length % self._m if axis == self._start else 0) for axis in range(flat.ndim)]
        padded = xp.pad(flat, tail, constant_values=fill) if length % self._m else flat
        return padded.reshape(*self._before, -(-length // self._m), self._m, *self._after)

    def join(self, groups: Any) -> Any:
        padded = groups.reshape(*self._before, groups.shape[self._start] * self._m, *self._after)
        flat = padded[(slice(None),) * self._start + (slice(math.prod(self._sizes)),)]
        moved = flat.reshape(*self._before, *self._sizes, *self._after)
        return namespace(groups).moveaxis(moved, self._together, self._inputs)


def highest_in_groups_on_host(entries: Ranking, pattern: NM, layout: Layout) -> np.ndarray:
    """`highest_in_groups` in NumPy."""
    scores = host.HostScores.of(entries)
    groups = _Groups(scores.values.shape, layout, pattern.m)
    split = scores.map(lambda array: groups.split(array, 0))
    if split.prior is None and split.values.size > scores.values.size:  # Padding ranks lowest.
        prior = groups.split(np.ones(scores.values.shape, bool), False)
        split = dataclasses.replace(split, prior=prior)
    return groups.join(host.keep_highest_in_groups(split, pattern.n, groups.axis))


@jax.jit(static_argnums=(1, 2))
def highest_in_groups(entries: Ranking, pattern: NM, layout: Layout) -> jax.Array:
    """`NM.mask`, for scores that may be computed on the way and so never stored."""
    like = jax.tree.leaves(entries.scores)[0]
    groups = _Groups(like.shape, layout, pattern.m)

    def kept(entries: Ranking) -> jax.Array:
        scores, prior = entries.values(), entries.prior
        keys = groups.split(order_keys(scores, prior), key_space(scores.dtype).pruned)
        if pattern.m <= _LONGEST_COMPARED:
            top = rank_in_groups(keys, groups.axis) < pattern.n
        else:
            top = keep_highest(keys, pattern.n, stack=other_axes(keys.ndim, [groups.axis]))
        return groups.join(top) if prior is None else groups.join(top) & prior

    return freely_sharded(kept, entries, like=like)


@jax.jit(static_argnums=(1, 2))
def _check(array: jax.Array, pattern: NM, layout: Layout) -> jax.Array:
    groups = _Groups(array.shape, layout, pattern.m)

    def holds(array: jax.Array) -> jax.Array:
        live = groups.split(is_nonzero(array), False)
        if pattern.m <= _LONGEST_UNROLLED:  # Much faster than reducing so short an axis.
            members = (lax.index_in_dim(live, i, groups.axis, False) for i in range(pattern.m))
            counts = functools.reduce(jnp.add, (member.astype(jnp.int32) for member in members))
        else:
            counts = count_true(live, [groups.axis])
        return ~count_true(counts > pattern.n, column_axes(counts.shape)).any()

    return freely_sharded(holds, array)
