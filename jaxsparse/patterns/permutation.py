"""Searching for the order of a matrix's inputs under which N:M keeps the most.

The search swaps two inputs at a time. Among the other members of input `a`'s group, call the n-th
highest score in an output `a`'s threshold. The input at `a`'s position adds `max(threshold, score)`
to what the group keeps, so one table holds the exact gain of every swap, and a swap changes 2m rows
of it.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsparse.core.checks import check_finite
from jaxsparse.core.sharding import varying_like
from jaxsparse.patterns.n_m import NM

# At `effort=1` the tabu search compares about this many scores, or stops earlier on a small matrix.
_COMPARISONS = 8e9
_STEPS_PER_PAIR = 12
# An input may not return to a group for one to three times this many steps (fewer if it is small).
_TENURE = 32


def find_permutation(
    scores: ArrayLike, pattern: NM, *, effort: float = 1.0, key: jax.Array | None = None
) -> jax.Array:
    """Finds an order of a matrix's inputs under which N:M pruning keeps a higher total score.

    The problem is that of Pool and Yu, "Channel Permutations for N:M Sparsity" (2021). Inputs are
    swapped between groups until no swap gains, and a tabu search then walks on from that local
    optimum. The result is never worse than the order given.

    Args:
        scores: An `(inputs, outputs)` matrix, higher being worth more: usually `abs(weight)`.
        pattern: Any `NM`. A last group with fewer than m inputs keeps its size.
        effort: Scales the length of the tabu search. At 0 it stops at the first local optimum.
        key: Varies the search. Without one, equal scores always give the same order.

    Returns:
        Indices such that `scores[indices]` is the reordered matrix.

    Example:
        >>> scores = jnp.array([[9.0], [8.0], [1.0], [2.0]])
        >>> order = js.find_permutation(scores, js.NM(1, 2))
        >>> float(scores[order].reshape(2, 2).max(axis=1).sum())  # 11 in the order given
        17.0
    """
    scores = jnp.asarray(scores)
    _validate(scores, pattern, effort)
    inputs, outputs = scores.shape
    if inputs <= pattern.m or pattern.n == pattern.m or outputs == 0:
        return jnp.arange(inputs)
    per_step = 2 * pattern.m * inputs * outputs + 16 * inputs**2
    steps = math.ceil(effort * min(_STEPS_PER_PAIR * inputs**2, _COMPARISONS / per_step))
    key = jax.random.key(0) if key is None else key
    return _search(scores, np.int32(min(steps, 2**30)), key, n=pattern.n, m=pattern.m)


def validate_search(pattern: object, effort: float) -> None:
    """Raises unless the search can serve this pattern at this effort."""
    if not isinstance(pattern, NM):
        raise TypeError(
            f"Inputs can be reordered for an N:M pattern only, got {pattern!r}. "
            "Pass one such as NM(2, 4)."
        )
    if not 0 <= effort < math.inf:
        raise ValueError(f"effort must be a finite number of at least 0, got {effort!r}.")


def _validate(scores: jax.Array, pattern: object, effort: float) -> None:
    validate_search(pattern, effort)
    if scores.ndim != 2:
        raise ValueError(
            f"scores must be an (inputs, outputs) matrix, got shape {scores.shape}. "
            "Move the input axis to the front and flatten the others."
        )
    if jnp.iscomplexobj(scores):
        raise TypeError("Complex scores cannot be ranked. Pass their absolute values.")
    check_finite("scores", scores, "orders cannot be compared by their sum.")


class _Assignment(NamedTuple):
    """An assignment of inputs to groups, with what every swap would gain."""

    position: jax.Array
    """Each input's position; its group is `position // m`."""
    order: jax.Array
    """The input at each position."""
    gain: jax.Array
    """At `[a, b]`, what `a`'s group would gain if `b` took `a`'s position."""
    swap_gain: jax.Array
    """`gain + gain.T`, and -inf where a swap is no move. Stored, as transposing it all is slow."""
    kept: jax.Array
    """The score that each group keeps."""


class _Problem(NamedTuple):
    """Scores in [0, 1], padded to whole groups with rows of zeros that never move."""

    scores: jax.Array
    inputs: int
    n: int
    m: int

    def given_order(self) -> _Assignment:
        size = len(self.scores)
        order, groups = jnp.arange(size), size // self.m
        table = jnp.zeros((size, size), "float32")
        blank = _Assignment(order, order, table, table, jnp.zeros(groups, "float32"))
        blank = varying_like(blank, self.scores)
        return lax.fori_loop(0, groups, lambda g, s: self.rescore(s, jnp.reshape(g, 1)), blank)

    def rescore(self, assignment: _Assignment, groups: jax.Array) -> _Assignment:
        """Brings the table up to date for groups whose members have changed."""
        members = assignment.order.reshape(-1, self.m)[groups]
        own = self.scores[members]
        thresholds, kept = _thresholds(own, self.n)
        now = jnp.maximum(thresholds, own).sum(axis=-1)
        instead = jnp.maximum(thresholds.reshape(members.size, 1, -1), self.scores[None]).sum(
            axis=-1
        )
        changed, rows = members.ravel(), instead - now.reshape(-1, 1)
        gain = assignment.gain.at[changed].set(rows)
        swaps = jnp.where(self.is_move(assignment, changed), rows + gain[:, changed].T, -jnp.inf)
        return assignment._replace(
            gain=gain,
            swap_gain=assignment.swap_gain.at[changed].set(swaps).at[:, changed].set(swaps.T),
            kept=assignment.kept.at[groups].set(kept),
        )

    def is_move(self, assignment: _Assignment, some: jax.Array) -> jax.Array:
        """Whether each of `some` inputs may be swapped with each input."""
        group = assignment.position // self.m
        real = jnp.arange(len(group)) < self.inputs
        return (group[some, None] != group[None]) & real[some, None] & real[None]

    def swap(self, assignment: _Assignment, a: jax.Array, b: jax.Array) -> _Assignment:
        """Swaps the inputs `a[i]` and `b[i]`, for every i."""
        movers = jnp.concatenate([a, b])
        positions = assignment.position[jnp.concatenate([b, a])]
        moved = assignment._replace(
            position=assignment.position.at[movers].set(positions),
            order=assignment.order.at[positions].set(movers),
        )
        return self.rescore(moved, positions // self.m)


def _thresholds(groups: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
    """For `(groups, m, outputs)` scores, each member's threshold and each group's kept total."""
    rank = sum((groups[:, k, None] >= groups).astype("int32") for k in range(groups.shape[1]))
    nth, next_best = (
        functools.reduce(jnp.maximum, jnp.unstack(jnp.where(rank >= k, groups, 0), axis=1))[:, None]
        for k in (n, n + 1)
    )
    kept = jnp.maximum(groups - nth, 0).sum(axis=(1, 2)) + n * nth.sum(axis=(1, 2))
    return jnp.where(groups >= nth, next_best, nth), kept


@functools.partial(jax.jit, static_argnames=("n", "m"))
def _search(scores: jax.Array, steps: jax.Array, key: jax.Array, *, n: int, m: int) -> jax.Array:
    inputs = len(scores)
    # Every order keeps equally many entries of an output, so a shift does not change the best one.
    scores = scores.astype("float32") / 2  # Or the shift could overflow.
    scores -= scores.min(axis=0, keepdims=True)
    scores /= jnp.maximum(scores.max(), jnp.finfo("float32").tiny)
    problem = _Problem(jnp.pad(scores, ((0, -inputs % m), (0, 0))), inputs, n, m)
    return _tabu_search(problem, _local_search(problem, problem.given_order()), steps, key)[:inputs]


def _local_search(problem: _Problem, assignment: _Assignment) -> _Assignment:
    """Makes the best swaps until none gains, many at a time to read the table less often."""
    at_once = max(1, len(assignment.kept) // 32)

    def step(state: tuple[_Assignment, jax.Array]) -> tuple[_Assignment, jax.Array]:
        before, _ = state
        pairs = _disjoint_swaps(before.swap_gain, before.position // problem.m, at_once)
        after = problem.swap(before, *pairs)
        # Judged on the totals: gains carry rounding errors, and following those could cycle.
        return after, (after.kept - before.kept).sum() > 1e-6 * before.kept.max()

    start = varying_like((assignment, jnp.array(True)), assignment)
    return lax.while_loop(lambda state: state[1], step, start)[0]


def _disjoint_swaps(gains: jax.Array, group: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The best `count` gainful swaps that share no group, filled up with swaps that do nothing."""
    partner = gains.argmax(axis=1)
    size = len(group)

    def take(best_gains: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        a = best_gains.argmax()
        b = jnp.where(best_gains[a] > 0, partner[a], a)
        busy = (group == group[a]) | (group == group[b])
        return jnp.where(busy, -jnp.inf, jnp.where(busy[partner], 0, best_gains)), (a, b)

    best_gains = jnp.maximum(gains[jnp.arange(size), partner], 0)
    return lax.scan(take, best_gains, length=count)[1]


class _TabuState(NamedTuple):
    assignment: _Assignment
    tabu_until: jax.Array
    """At `[group, input]`, the step from which the input may return to the group."""
    best_order: jax.Array
    best_kept: jax.Array


def _tabu_search(
    problem: _Problem, start: _Assignment, steps: jax.Array, key: jax.Array
) -> jax.Array:
    """Always makes the best swap, even at a loss, but none that undoes a recent one."""
    size = len(start.order)
    shortest = min(size // 2, _TENURE)
    tenures = jax.random.randint(key, (1021, 2), shortest, 3 * shortest + 1, "int32")

    def step(now: jax.Array, state: _TabuState) -> _TabuState:
        group = state.assignment.position // problem.m
        gains = state.assignment.swap_gain
        tabu = state.tabu_until > now
        sets_record = gains > (state.best_kept - state.assignment.kept).sum() + 1e-4
        allowed = ~(tabu[group] & tabu.T[:, group]) | sets_record
        pair = jnp.stack(jnp.divmod(jnp.where(allowed, gains, -jnp.inf).argmax(), size))
        assignment = problem.swap(state.assignment, pair[:1], pair[1:])
        is_best = (assignment.kept - state.best_kept).sum() > 0
        return _TabuState(
            assignment,
            state.tabu_until.at[group[pair], pair].set(now + tenures[now % len(tenures)]),
            jnp.where(is_best, assignment.order, state.best_order),
            jnp.where(is_best, assignment.kept, state.best_kept),
        )

    state = _TabuState(start, jnp.zeros((len(start.kept), size), "int32"), start.order, start.kept)
    return lax.fori_loop(jnp.int32(0), steps, step, varying_like(state, start)).best_order
