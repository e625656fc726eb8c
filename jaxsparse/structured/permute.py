"""Reordering a model's channels so that N:M pruning keeps more of its weight."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.selectors import Selector
from jaxsparse.core.sharding import place_like
from jaxsparse.graph.trace_registry import read_layouts
from jaxsparse.ir.coupling.channels import (
    Constraint,
    CoupledChannels,
    find_couplings,
    parts_of_layers,
)
from jaxsparse.ir.coupling.constraints import reordering_constraints
from jaxsparse.ir.coupling.weight_axes import LeafAxis, weight_axes
from jaxsparse.ir.model import AnalysedModel, analyse
from jaxsparse.ir.obstacles import Obstacle
from jaxsparse.ir.rewritten import earlier_rewrites
from jaxsparse.masks.apply import require_fit, require_flat
from jaxsparse.masks.plan import make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Rule
from jaxsparse.patterns import NM, Layout, Unstructured
from jaxsparse.patterns.permutation import find_permutation, validate_search
from jaxsparse.structured.obstacles import require_concrete, require_some_used, warn
from jaxsparse.structured.remaining_masks import remaining_masks

Orders = dict[LeafAxis, np.ndarray]
"""For axes of parameters, the old position of what comes to stand at each position."""


def permute_channels(
    fn: Callable[..., Any],
    params: PyTree,
    *args: Any,
    pattern: NM,
    where: "Selector | None" = None,
    exclude: "Selector | None" = None,
    scores: Mapping[str, Any] | None = None,
    effort: float = 0.1,
    key: jax.Array | None = None,
    registry: Registry | None = None,
) -> PyTree:
    """Reorders coupled channels so that more weight survives N:M, leaving the function unchanged.

    Each set of channels gets one order, found by `find_permutation` for all the weights that read
    it, and every leaf that it runs through is reordered to match (Pool and Yu, 2021). Do this
    before pruning: masks and optimizer states that were made earlier no longer line up.

    Args:
        fn: The model, as `fn(params, *args)`. It has to use every leaf that you mean to keep.
            If it is shrunk, channels stay in place wherever `fn.masks` would no longer line up.
        params: All its variables, batch statistics too.
        *args: Example arguments. Only their shapes and dtypes matter.
        pattern: The `NM` that you will prune to.
        where: The weights that you will prune, as in `Rule`. Others are reordered as needed.
        exclude: The weights that you will not prune, as in `Rule`.
        scores: `{path: array}` to maximize in place of those weights' magnitudes.
        effort: That of `find_permutation`, for each set of channels.
        key: Varies the search.
        registry: Says which leaves are weights. By default it is read from the program.

    Returns:
        A tree like `params`, with which `fn` gives the same results up to rounding.

    Warns:
        RewriteWarning: No channels are free to move, an operation or a closed-over array holds some
            in place, or `fn` does not use some leaves, which therefore keep their order.

    Example:
        >>> fn = lambda p, x: jax.nn.relu(x @ p["up"]["w"]) @ p["down"]["w"]
        >>> down = jnp.array([[9.0], [8.0], [1.0], [2.0]])
        >>> params = {"up": {"w": jnp.ones((2, 4))}, "down": {"w": down}}
        >>> params = js.permute_channels(fn, params, jnp.ones((5, 2)), pattern=js.NM(1, 2))
        >>> float(js.prune(params, js.NM(1, 2))[0]["down"]["w"].sum())  # 11 without
        17.0
    """
    validate_search(pattern, effort)
    scores = scores or {}
    leaves = flatten(params)
    require_flat(scores, what="score")
    require_fit(scores, leaves, what="score")
    model = analyse(fn, params, *args)
    if registry is None:
        registry = read_layouts(model.uses, params)
    layouts, unknown_layouts = _target_layouts(params, pattern, where, exclude, registry)
    require_some_used(scores, layouts, "will be pruned")
    require_concrete({path: leaves[path] for path in model.params}, "params", "permute_channels")

    search = _Search(pattern, layouts, leaves, scores)
    masks = remaining_masks(earlier_rewrites(model.traced), params)
    couplings = [each for each in _couplings(model, layouts, masks) if search.input_axes(each)]
    for coupled in couplings:
        if not coupled.obstacles:
            search.improve(coupled, effort, key)
    obstacles = _left_alone(model, couplings, any_moved=bool(search.orders)) + unknown_layouts
    if obstacles:
        warn("permute_channels left some things in their order.", obstacles)

    new = {}
    for path in dict.fromkeys(path for path, _ in search.orders):
        reordered = _reordered(path, np.asarray(leaves[path]), search.orders)
        new[path] = place_like(reordered, leaves[path])
    return replace_leaves(params, new)


def _target_layouts(
    params: PyTree, pattern: NM, where: Any, exclude: Any, registry: Registry
) -> tuple[dict[str, Layout], list[Obstacle]]:
    """The layouts of the weights that will be pruned, and those of them whose axes are unknown."""
    infos = registry.describe_tree(params)
    # A pattern that needs no axes selects the same leaves, without refusing any for its layout.
    plan = make_plan(params, Rule(Unstructured(0), where, exclude), registry)
    layouts = {}
    unknown = []
    for path, target in plan.targets.items():
        if infos[path].doubt:
            unknown.append(Obstacle(path, f"has no known inputs: {infos[path].doubt}"))
        elif pattern.applies(target.shape, target.layout):
            layouts[path] = target.layout
    return layouts, unknown


def _couplings(
    model: AnalysedModel, layouts: Mapping[str, Layout], masks: Mapping[str, np.ndarray]
) -> list[CoupledChannels]:
    """The sets of channels that the weights with these layouts read."""
    uses = model.channels.uses
    weights = {path: model.params[path] for path in layouts}
    read = [axis.index for axis in weight_axes(uses, weights) if axis.side == "reads"]
    constraints = list(reordering_constraints(model.traced, uses.flow))
    constraints += _mask_constraints(model, masks)
    return find_couplings(uses.flow, model.params, constraints, through=read, prefer_slowest=False)


def _mask_constraints(
    model: AnalysedModel, masks: Mapping[str, np.ndarray]
) -> Iterator[Constraint]:
    """The axes along which the masks that `fn` holds would no longer line up."""
    for path, mask in masks.items():
        for axis in range(mask.ndim):
            if (mask != mask.take([0], axis)).any():
                obstacle = Obstacle(path, "has a mask in fn.masks, so permute before you prune it")
                yield (model.params[path], axis), obstacle


def _left_alone(
    model: AnalysedModel, couplings: Sequence[CoupledChannels], any_moved: bool
) -> list[Obstacle]:
    """What the user would be surprised not to hear of."""
    if all(coupled.obstacles for coupled in couplings):
        nothing = Obstacle("fn", "has no channels that are both free to move and read by a weight")
        return [nothing, *(coupled.obstacles[0] for coupled in couplings)]
    found = []
    for coupled in couplings:
        kinds = {obstacle.kind for obstacle in coupled.obstacles}
        if kinds and kinds.isdisjoint({"interface", "inner axis"}):
            found.append(coupled.obstacles[0])
    for coupled in parts_of_layers(couplings):
        if not coupled.obstacles:
            place = f"regrouping by {coupled.regrouping}"
            found.append(Obstacle(place, "keeps each channel in its part of a layer"))
    if any_moved:
        used = set(model.traced.read_by(model.program))
        reason = "is not used by fn, so it may no longer line up with the other leaves"
        for path, value in model.params.items():
            if path not in used and value.ndim:
                found.append(Obstacle(path, reason))
    return found


def _reordered(path: str, array: np.ndarray, orders: Orders) -> np.ndarray:
    for axis in range(array.ndim):
        if (path, axis) in orders:
            array = array.take(orders[path, axis], axis)
    return array


class _Search:
    """Finds an order for one set of coupled channels after another, and keeps those that help."""

    def __init__(
        self,
        pattern: NM,
        layouts: Mapping[str, Layout],
        leaves: Mapping[str, Any],
        scores: Mapping[str, Any],
    ) -> None:
        self._pattern = pattern
        self._layouts = layouts
        self._leaves = leaves
        self._given_scores = scores
        self.orders: Orders = {}

    def input_axes(self, coupled: CoupledChannels) -> dict[LeafAxis, np.ndarray]:
        """The axes along which these channels are neighbours in N:M groups, with the positions."""
        found = {}
        for (path, axis), positions in coupled.leaves.items():
            is_last_input = self._inputs(path)[-1:] == (axis,)
            if is_last_input and (np.diff(positions, axis=0) == 1).all():
                found[path, axis] = positions
        return found

    def improve(self, coupled: CoupledChannels, effort: float, key: jax.Array | None) -> None:
        """Reorders these channels, if more of the scores then survive."""
        movable, matrix = self._score_matrix(coupled)
        permutation = find_permutation(matrix, self._pattern, effort=effort, key=key)
        order = np.arange(coupled.size)
        order[movable] = order[movable][permutation]

        candidate = dict(self.orders)
        for (path, axis), positions in coupled.leaves.items():
            unmoved = np.arange(self._leaves[path].shape[axis])
            axis_order = candidate.get((path, axis), unmoved).copy()
            axis_order[positions] = positions[order]
            candidate[path, axis] = axis_order

        # Some weights may group the channels otherwise than the search assumed.
        affected = [path for path, axis in coupled.leaves if axis in self._inputs(path)]
        gain = 0.0
        for path in dict.fromkeys(affected):
            gain += self._kept(path, candidate) - self._kept(path, self.orders)
        if gain > 0:
            self.orders = candidate

    def _score_matrix(self, coupled: CoupledChannels) -> tuple[slice, np.ndarray]:
        """The channels that fill N:M groups of their own, and a row of scores for each."""
        m = self._pattern.m
        input_axes = self.input_axes(coupled)
        first_positions = next(iter(input_axes.values()))
        offset = int(first_positions[0, 0]) % m  # Where the first channel lies in its group.

        columns = []
        ends_every_axis = True
        for (path, axis), positions in input_axes.items():
            aligned = positions[:, positions[0] % m == offset]
            by_input = np.moveaxis(self._scores(path), axis, 0)
            columns.append(by_input[aligned].reshape(coupled.size, -1))
            ends_every_axis &= bool((aligned[-1] == len(by_input) - 1).all())

        start = -offset % m
        stop = coupled.size
        if not ends_every_axis:  # The last group is shared with other channels.
            stop -= (offset + coupled.size) % m
        movable = slice(start, stop) if start <= stop else slice(0, 0)
        return movable, np.concatenate(columns, axis=1)[movable]

    def _inputs(self, path: str) -> tuple[int, ...]:
        if path not in self._layouts:
            return ()
        return self._layouts[path].resolve(self._leaves[path].ndim).inputs

    def _scores(self, path: str) -> np.ndarray:
        if path in self._given_scores:
            scores = np.asarray(self._given_scores[path]).astype(np.float32)
        else:
            scores = np.abs(np.asarray(self._leaves[path])).astype(np.float32)
        if not np.isfinite(scores).all():
            raise ValueError(f"{path!r} holds NaN or infinity, so orders cannot be compared.")
        return scores

    def _kept(self, path: str, orders: Orders) -> float:
        scores = _reordered(path, self._scores(path), orders)
        mask = self._pattern.mask(scores, self._layouts[path])
        return float(scores.sum(where=np.asarray(mask), dtype=np.float64))
