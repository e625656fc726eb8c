"""Random patterns with the counts of a spec, drawn in memory proportional to what they keep."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxsparse.core.layout import Axes, extent
from jaxsparse.masks import budgets, scores
from jaxsparse.masks.plan import Plan, Target
from jaxsparse.patterns import NM, Block, Unstructured


class RandomPattern:
    """The layers of a weight, each a grid with a row for each block of outputs.

    A convolution's window counts among the inputs.

    Attributes:
        axes: The weight's axes.
        block: The inputs and outputs of a block.
        per_output: Whether the spec gives every row the same count.
        layer_size: The weights of one layer, pruned ones included.
        densities: The share that each layer keeps, in the stack's row-major order.
    """

    def __init__(self, target: Target, counts: np.ndarray | None) -> None:
        """`counts` is what each ranking of the target's pattern keeps. N:M has none."""
        pattern = target.pattern
        shape = target.shape
        self._shape = shape
        self.axes: Axes = target.layout.resolve(len(shape))
        self.block = pattern.shape if isinstance(pattern, Block) else (1, 1)
        self.per_output: bool = getattr(pattern, "per_output", False)
        self._rows = extent(shape, self.axes.outputs) // self.block[1]
        self._columns = extent(shape, self.axes.window + self.axes.inputs) // self.block[0]
        self.layer_size = self._rows * self._columns * math.prod(self.block)
        layers = extent(shape, self.axes.stack)

        # A layer's grid is cut into consecutive groups, which each keep a given count. The sizes
        # are those of one period of groups.
        if isinstance(pattern, NM):
            inputs = extent(shape, self.axes.inputs)
            self._sizes = np.minimum(inputs - np.arange(0, inputs, pattern.m), pattern.m)
            counts = np.tile(np.minimum(self._sizes, pattern.n), math.prod(shape) // inputs)
        elif self.per_output:
            self._sizes = np.array([self._columns])
        else:
            self._sizes = np.array([self._rows * self._columns])
        assert counts is not None
        if isinstance(pattern, Unstructured) and pattern.per_output:
            ranked = self.axes.stack + self.axes.outputs
            counts = counts.transpose([sorted(ranked).index(axis) for axis in ranked])
        self._counts = counts.reshape(layers, -1)
        self.densities = self._counts.sum(1) / (self._rows * self._columns)

    def draw(self, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows and the columns of each layer's kept blocks, sorted."""
        sizes = np.tile(self._sizes, self._counts.shape[1] // len(self._sizes))
        for counts in self._counts:
            yield np.divmod(_draw_distinct(rng, sizes, counts), self._columns)

    def coordinates(self, layer: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where these blocks' entries are in the weight, as `(axes, entries)`."""
        block_inputs, block_outputs = self.block
        inputs = columns[:, None, None] * block_inputs + np.arange(block_inputs)[:, None]
        outputs = rows[:, None, None] * block_outputs + np.arange(block_outputs)
        flat = layer * self.layer_size + inputs * (self._rows * block_outputs) + outputs
        order = self.axes.order
        at = np.unravel_index(flat.ravel(), [self._shape[axis] for axis in order])
        return np.stack([at[order.index(axis)] for axis in range(len(order))])


def random_patterns(plan: Plan) -> dict[str, RandomPattern]:
    """The pattern of each target of a plan, by path."""
    for target in plan.targets.values():
        _check_target(target)
    patterns = {}
    for targets in plan.by_rule():
        for target, counts in zip(targets, _kept_counts(targets), strict=True):
            patterns[target.path] = RandomPattern(target, counts)
    return patterns


def _check_target(target: Target) -> None:
    pattern = target.pattern
    if target.prune_fn or type(pattern) not in (Unstructured, Block, NM):
        what = "its prune_fn" if target.prune_fn else pattern
        raise ValueError(
            f"init_sparse draws Unstructured, Block and NM patterns, but {target.path!r} has "
            f"{what}. Use one of those, or js.prune and js.accelerate(..., trainable=True)."
        )
    if target.rule.score not in (scores.magnitude, scores.random):
        raise ValueError(
            f"The rule for {target.path!r} has score={target.rule.score!r}, but init_sparse draws "
            "the pattern at random, before there are weights to score. Leave score= out."
        )
    if isinstance(pattern, Block):
        axes = target.layout.resolve(len(target.shape))
        inputs = extent(target.shape, axes.inputs)
        outputs = extent(target.shape, axes.outputs)
        if inputs % pattern.shape[0] or outputs % pattern.shape[1]:
            raise ValueError(
                f"Blocks of {pattern.shape} do not divide {target.path!r}, which has {inputs} "
                f"inputs and {outputs} outputs. Give it a rule of its own, or exclude it."
            )


def _kept_counts(targets: Sequence[Target]) -> list[Any]:
    """What each ranking keeps, for the targets of one rule."""
    if isinstance(targets[0].pattern, NM):
        return [None] * len(targets)
    if targets[0].rule.spread == "global":
        return _shared_in_proportion(targets)
    counts = []
    for target, count in zip(targets, budgets.kept_counts(targets, {}), strict=True):
        stack, _ = budgets.units_of(target)
        counts.append(np.broadcast_to(count.exact(), stack))
    return counts


def _shared_in_proportion(targets: Sequence[Target]) -> list[np.ndarray]:
    """What one ranking of random scores gives each layer on average, with an exact total."""
    total, pruned = budgets.total_units(targets)
    units_left = total
    kept_left = total - pruned
    counts = []
    for target in targets:
        stack, units = budgets.units_of(target)
        own = np.zeros(stack, np.int64)
        for layer in np.ndindex(stack):
            share = round(kept_left * units / units_left)
            own[layer] = share
            kept_left -= share
            units_left -= units
        counts.append(own)
    return counts


def _draw_distinct(rng: np.random.Generator, sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Sorted places: `counts` distinct ones in each of the consecutive groups of these sizes.

    `Generator.choice` would list every place, at all but the lowest densities.
    """
    if 2 * counts.sum() > sizes.sum():
        kept = np.ones(sizes.sum(), bool)
        kept[_draw_distinct(rng, sizes, sizes - counts)] = False
        return np.flatnonzero(kept)
    starts = sizes.cumsum() - sizes
    owed = np.repeat(np.arange(len(sizes)), counts)  # The group of each place still to draw.
    drawn = np.array([sizes.sum()])  # It ends with a place that no draw can reach.
    while len(owed):
        new = np.sort(starts[owed] + rng.integers(sizes[owed]))
        before = np.searchsorted(drawn, new)
        is_fresh = drawn[before] != new
        is_fresh[1:] &= new[1:] != new[:-1]
        drawn = np.insert(drawn, before[is_fresh], new[is_fresh])
        owed = owed[~is_fresh]
    return drawn[:-1]
