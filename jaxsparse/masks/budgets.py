"""How many units each ranking loses, as exact integers: float32 miscounts above 2²⁴."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import extent
from jaxsparse.core.sharding import is_traced
from jaxsparse.masks.plan import Target
from jaxsparse.patterns.ranked import RankedPattern
from jaxsparse.patterns.structured import Block
from jaxsparse.patterns.topk.counts import Count, last_true


class Ramp(NamedTuple):
    """A point on the way to a target: `shares[index]` of what it removes. `index` may be traced."""

    shares: Sequence[float]
    index: Any


def kept_count(units: int, pruned: Any, ramp: Ramp | None = None) -> Count:
    """`units - pruned`, or on a ramp `units - round(share * pruned)`."""
    if ramp is None:
        return Count.of(units - np.asarray(pruned))
    table = Count.of(units - np.rint(np.multiply.outer(ramp.shares, pruned)))
    return Count(*(jnp.asarray(part)[ramp.index] for part in table))


def total_units(targets: Sequence[Target]) -> tuple[int, int]:
    """The units of some targets together, and how many of them their rule prunes."""
    total = sum(math.prod(stack) * units for stack, units in map(units_of, targets))
    return total, round(_pattern(targets[0]).sparsity * total)


def _pruned_counts(targets: Sequence[Target]) -> list[Any]:
    """What the rankings of each target of a uniform or ERK rule lose: one count, or one each."""
    if targets[0].rule.spread == "uniform":
        return [round(_pattern(each).sparsity * units_of(each)[1]) for each in targets]
    counts = []
    for target, kept in zip(targets, _erk_kept(targets), strict=True):
        stack, units = units_of(target)
        rankings = max(math.prod(stack), 1)
        pattern = target.pattern
        if kept and isinstance(pattern, Block) and pattern.per_output:
            # Equal counts are what this pattern is for, so they come before the exact total.
            kept = max(round(kept / rankings), 1) * rankings
        even, extra = divmod(kept, rankings)
        counts.append(units - even - (np.arange(math.prod(stack)) < extra).reshape(stack))
    return counts


def kept_counts(
    targets: Sequence[Target], prior: Mapping[str, Any], ramp: Ramp | None = None
) -> list[Count]:
    """What the rankings of each target of a uniform or ERK rule keep.

    Where a prior leaves a layer less than its ERK share, the other layers share the difference.
    """
    pairs = zip(targets, _pruned_counts(targets), strict=True)
    keeps = [kept_count(units_of(target)[1], pruned, ramp) for target, pruned in pairs]
    if targets[0].rule.spread != "erk" or not any(each.path in prior for each in targets):
        return keeps
    live = [live_units(target, prior.get(target.path)) for target in targets]
    if not is_traced((keeps, live)):
        keeps, live = jax.device_get((keeps, live))
        if all(np.all(k.exact() <= n.exact()) for k, n in zip(keeps, live, strict=True)):
            return keeps
    rates = tuple(float(_erk_density(each) * units_of(each)[1]) for each in targets)
    keeps = _redistribute(keeps, live, rates)
    return keeps if is_traced(keeps) else jax.device_get(keeps)


@jax.jit(static_argnums=2)
def _redistribute(keeps: list[Count], live: list[Count], rates: tuple[float, ...]) -> list[Count]:
    """Caps each count at its live units, and raises the others in proportion to their rates."""
    shapes = [each.wrapped.shape for each in live]
    sizes = [math.prod(shape) for shape in shapes]
    keep = Count.concatenate(keeps)
    cap = Count.concatenate(live)
    spare = cap.minus(keep)
    room = jnp.where(spare.rough < 2.0**30, spare.wrapped, 2**30)
    capped = spare.approximate() < 0
    base = Count(*(jnp.where(capped, *options) for options in zip(cap, keep, strict=True)))
    room = jnp.where(capped, 0, room)
    owed = keep.minus(base).sum()

    def extra(level: jax.Array) -> jax.Array:
        # Positive floats have the order of their bits, so a level can be bisected exactly.
        scale = jax.lax.bitcast_convert_type(level, jnp.float32)
        wanted = jnp.minimum(scale * np.repeat(np.array(rates, np.float32), sizes), 2.0**30)
        return jnp.minimum(wanted.astype(jnp.int32), room)

    def left(level: jax.Array) -> Count:
        return owed.minus(Count.of(extra(level)).sum())

    highest = np.float32(2.0**64).view(np.int32)
    level = last_true(lambda level: left(level).approximate() >= 0, np.int32(0), highest)
    # What is still owed goes to the first of the counts that the next level would raise.
    step = extra(level + 1) - extra(level)
    last = jnp.clip(left(level).wrapped - (step.cumsum(dtype=jnp.int32) - step), 0, step)
    new = base.plus(Count.of(extra(level) + last))
    parts = zip(*(jnp.split(part, np.cumsum(sizes)[:-1]) for part in new), shapes, strict=True)
    return [Count(wrapped.reshape(shape), rough.reshape(shape)) for wrapped, rough, shape in parts]


def live_units(target: Target, array: Any) -> Count:
    """The units that are not all zeros in each ranking of a target. Without an array, all."""
    if array is None:
        return Count.of(np.full(*units_of(target)))
    return _pattern(target).live_units(array, target.layout)


def units_of(target: Target) -> tuple[tuple[int, ...], int]:
    """The shape of a target's stack of rankings, and the units in each."""
    return _pattern(target).units(target.shape, target.layout)


def _pattern(target: Target) -> RankedPattern:
    return cast(RankedPattern, target.pattern)


def _erk_kept(targets: Sequence[Target]) -> list[int]:
    """The units that each target keeps, which add up to the rule's exact total."""
    sizes = [total_units([target])[0] for target in targets]
    densities = [_erk_density(target) for target in targets]
    total, pruned = total_units(targets)
    budget = total - pruned
    quotas = [Fraction(0)] * len(targets)
    # A layer whose density would pass 1 stays dense, and the others share what is left.
    weight = sum(density * size for density, size in zip(densities, sizes, strict=True))
    left = Fraction(budget)
    for index in sorted(range(len(targets)), key=densities.__getitem__, reverse=True):
        if sizes[index]:
            quotas[index] = min(left * densities[index] / weight, Fraction(1)) * sizes[index]
            left -= quotas[index]
            weight -= densities[index] * sizes[index]
    kept = [math.floor(quota) for quota in quotas]
    by_remainder = sorted(range(len(kept)), key=lambda index: kept[index] - quotas[index])
    for index in by_remainder[: budget - sum(kept)]:
        kept[index] += 1
    return kept


def _erk_density(target: Target) -> Fraction:
    """The sum of a layer's sides over their product. Attention's heads × size is one side."""
    shape = target.shape
    axes = target.layout.resolve(len(target.shape))
    sides = [extent(shape, axes.inputs), extent(shape, axes.outputs)]
    sides += [shape[axis] for axis in axes.window]
    return Fraction(sum(sides), max(math.prod(sides), 1))


_BITS = 16
_BASE = 1 << _BITS
_DIGITS = 6  # 96 bits hold every float64 share large enough to matter to a 32-bit count.


def to_fixed_point(shares: Sequence[float]) -> np.ndarray:
    """One row of digits for each share in [0, 1], least significant first."""
    rows = []
    for share in shares:
        rest = int(share * 2.0 ** (_BITS * _DIGITS))
        row = []
        for _ in range(_DIGITS - 1):
            rest, digit = divmod(rest, _BASE)
            row.append(digit)
        rows.append([*row, rest])
    return np.array(rows, np.uint32).reshape(-1, _DIGITS)


def round_product(digits: jax.Array, counts: jax.Array) -> jax.Array:
    """Python's `round(share * count)` for each uint32 count, given the share's row of digits.

    It is for counts that live on a device, where there may be no float64: a long multiplication.
    """
    high, low = jnp.divmod(counts, _BASE)
    whole = jnp.zeros_like(low)
    fraction = []
    for digit in digits:
        partial = digit * low + whole % _BASE
        fraction.append((partial % _BASE).astype(jnp.float32))
        whole = digit * high + whole // _BASE + partial // _BASE

    # From the top digit down, so that the sum is exact while it is close to zero.
    above_half = fraction.pop() - _BASE / 2
    for digit in reversed(fraction):
        above_half = above_half * _BASE + digit
    # Python rounds the product to float64 first, which turns what is this near a half into a tie.
    exponent = 31 - jax.lax.clz(whole).astype(jnp.int32)
    tie = jnp.abs(above_half) <= jnp.ldexp(jnp.float32(1), exponent - 53 + _BITS * _DIGITS)
    round_up = jnp.where(tie, whole % 2 == 1, above_half > 0)
    return whole + round_up.astype(jnp.uint32)
