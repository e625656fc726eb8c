"""Reordering a model's channels so that N:M pruning keeps more of its weight."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.selectors import Selector
from jaxsparse.core.sharding import place_like
from jaxsparse.graph.trace_registry import read_layouts
from jaxsparse.ir.trace import Traced, trace
from jaxsparse.ir.uses import ParameterUses
from jaxsparse.masks.apply import require_fit, require_flat
from jaxsparse.masks.plan import make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Rule
from jaxsparse.patterns import NM, Layout, Unstructured
from jaxsparse.patterns.permutation import find_permutation, validate_search
from jaxsparse.structured.coupling import (
    NOT_CHOSEN,
    CoupledChannels,
    find_couplings,
    parts_of_layers,
    reordering_constraints,
)
from jaxsparse.structured.obstacles import Obstacle, require_concrete, require_some_used, warn
from jaxsparse.structured.slices import channel_flow
from jaxsparse.structured.weight_axes import LeafAxis, weight_axes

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
        params: All its variables, batch statistics too.
        *args: Example arguments. Only their shapes and dtypes matter.
        pattern: The `NM` that you will prune to.
        where: The weights that you will prune, as in `Rule`. Others are reordered as needed.
        exclude: The weights that you will not prune, as in `Rule`.
        scores: `{path: array}` to maximise in place of those weights' magnitudes.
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
    leaves = flatten(params)
    require_flat(scores or {}, what="score")
    require_fit(scores or {}, leaves, what="score")
    traced = trace(fn, params, *args)
    uses = ParameterUses(traced, channel_flow(traced.program))
    registry = read_layouts(ParameterUses(traced), params) if registry is None else registry
    layouts, doubts = _layouts(params, pattern, where, exclude, registry)
    require_some_used(scores, layouts, "will be pruned")
    require_concrete({path: leaves[path] for path in traced.params}, "params", "permute_channels")
    search = _Search(pattern, layouts, leaves, scores or {})

    couplings = [
        coupled for coupled in _couplings(traced, uses, layouts) if search.readers(coupled)
    ]
    for coupled in couplings:
        if not coupled.obstacles:
            search.improve(coupled, effort, key)
    if left := _left_alone(traced, couplings, bool(search.orders)) + doubts:
        warn("permute_channels left some things in their order.", left)
    moved = dict.fromkeys(path for path, _ in search.orders)
    new = {
        p: place_like(_reordered(p, np.asarray(leaves[p]), search.orders), leaves[p]) for p in moved
    }
    return replace_leaves(params, new)


def _layouts(
    params: PyTree, pattern: NM, where: Any, exclude: Any, registry: Registry
) -> tuple[dict[str, Layout], list[Obstacle]]:
    """The layouts of the weights that will be pruned, and those of them whose axes are unknown."""
    infos = registry.describe_tree(params)
    # A pattern that needs no axes selects the same leaves, without refusing those in doubt.
    targets = make_plan(params, Rule(Unstructured(0), where, exclude), registry).targets
    doubts = {path: infos[path].doubt for path in targets if infos[path].doubt}
    layouts = {
        path: target.layout
        for path, target in targets.items()
        if path not in doubts and pattern.applies(target.shape, target.layout)
    }
    return layouts, [Obstacle(path, f"has no known inputs: {why}") for path, why in doubts.items()]


def _couplings(
    traced: Traced, uses: ParameterUses, targets: Iterable[str]
) -> list[CoupledChannels]:
    weights = {path: traced.params[path] for path in targets}
    weight_uses = weight_axes(uses, weights)
    read = [axis.index for axis in weight_uses if axis.side == "reads"]
    constraints = reordering_constraints(traced, uses.flow)
    return find_couplings(uses.flow, traced.params, constraints, through=read, prefer_slowest=False)


def _left_alone(
    traced: Traced, couplings: list[CoupledChannels], any_moved: bool
) -> list[Obstacle]:
    """What the user would be surprised not to hear of."""
    if all(coupled.obstacles for coupled in couplings):
        nothing = Obstacle("fn", "has no channels that are both free to move and read by a weight")
        return [nothing, *(coupled.obstacles[0] for coupled in couplings)]
    held = [
        coupled.obstacles[0]
        for coupled in couplings
        if coupled.obstacles
        and not any(o.place == "fn" or o.reason == NOT_CHOSEN for o in coupled.obstacles)
    ]
    parts = [
        Obstacle(f"regrouping by {coupled.regrouping}", "keeps each channel in its part of a layer")
        for coupled in parts_of_layers(couplings)
        if not coupled.obstacles
    ]
    used = set(traced.read_by(traced.program))
    unused = [
        Obstacle(path, "is not used by fn, so it may no longer line up with the other leaves")
        for path, value in traced.params.items()
        if any_moved and path not in used and value.ndim
    ]
    return held + parts + unused


def _reordered(path: str, array: np.ndarray, orders: Orders) -> np.ndarray:
    for axis in range(array.ndim):
        if (path, axis) in orders:
            array = array.take(orders[path, axis], axis)
    return array


class _Search:
    """Finds an order for one coupled after another, and keeps those that help."""

    def __init__(
        self,
        pattern: NM,
        layouts: Mapping[str, Layout],
        leaves: Mapping[str, Any],
        scores: Mapping[str, Any],
    ) -> None:
        self._pattern, self._layouts, self._leaves, self._given = pattern, layouts, leaves, scores
        self.orders: Orders = {}

    def readers(self, coupled: CoupledChannels) -> dict[LeafAxis, np.ndarray]:
        """The input axes along which the coupled's channels are neighbours in N:M groups."""
        return {
            (path, axis): places
            for (path, axis), places in coupled.leaves.items()
            if self._inputs(path)[-1:] == (axis,) and (np.diff(places, axis=0) == 1).all()
        }

    def improve(self, coupled: CoupledChannels, effort: float, key: jax.Array | None) -> None:
        movable, matrix = self._problem(coupled)
        order = np.arange(coupled.size)
        order[movable] = order[movable][
            find_permutation(matrix, self._pattern, effort=effort, key=key)
        ]
        candidate = dict(self.orders)
        for (path, axis), places in coupled.leaves.items():
            positions = np.array(candidate.get((path, axis), range(self._leaves[path].shape[axis])))
            positions[places] = places[order]
            candidate[path, axis] = positions
        # Some weights may group the channels otherwise than the search assumed.
        affected = dict.fromkeys(
            path for path, axis in coupled.leaves if axis in self._inputs(path)
        )
        if sum(self._kept(p, candidate) - self._kept(p, self.orders) for p in affected) > 0:
            self.orders = candidate

    def _problem(self, coupled: CoupledChannels) -> tuple[slice, np.ndarray]:
        """The channels that fill groups of their own, and a row of scores for each."""
        m, readers = self._pattern.m, self.readers(coupled)
        offset = int(next(iter(readers.values()))[0, 0]) % m
        aligned = {leaf: places[:, places[0] % m == offset] for leaf, places in readers.items()}
        ends_axis = all(
            (places[-1] == self._leaves[path].shape[axis] - 1).all()
            for (path, axis), places in aligned.items()
        )
        movable = slice(
            -offset % m, coupled.size - (0 if ends_axis else (offset + coupled.size) % m)
        )
        rows = [
            np.moveaxis(self._scores(path), axis, 0)[places].reshape(coupled.size, -1)
            for (path, axis), places in aligned.items()
        ]
        movable = movable if movable.start <= movable.stop else slice(0, 0)
        return movable, np.concatenate(rows, axis=1)[movable]

    def _inputs(self, path: str) -> tuple[int, ...]:
        layout = self._layouts.get(path)
        return () if layout is None else layout.resolve(self._leaves[path].ndim).inputs

    def _scores(self, path: str) -> np.ndarray:
        given = self._given.get(path)
        scores = np.abs(np.asarray(self._leaves[path])) if given is None else np.asarray(given)
        scores = scores.astype(np.float32)
        if not np.isfinite(scores).all():
            raise ValueError(f"{path!r} holds NaN or infinity, so orders cannot be compared.")
        return scores

    def _kept(self, path: str, orders: Orders) -> float:
        scores = _reordered(path, self._scores(path), orders)
        mask = self._pattern.mask(scores, self._layouts[path])
        return float(scores.sum(where=np.asarray(mask), dtype=np.float64))
