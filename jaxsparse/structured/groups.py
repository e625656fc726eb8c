"""Masks that prune coupled channels together, so that `shrink` can remove them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_fraction, check_integer
from jaxsparse.core.messages import listing
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.selectors import Selector, selected_paths
from jaxsparse.core.sharding import place_like
from jaxsparse.ir.load import ALL_BUT_REMAT
from jaxsparse.ir.trace import trace
from jaxsparse.ir.uses import ParameterUses
from jaxsparse.masks.apply import Masks, require_fit, require_flat
from jaxsparse.masks.conventions import can_be_pruned
from jaxsparse.masks.registry import Registry, registry_or_default
from jaxsparse.structured.coupling import (
    CLOSED_OVER,
    NOT_CHOSEN,
    CoupledChannels,
    find_couplings,
    removal_constraints,
)
from jaxsparse.structured.obstacles import Obstacle, require_concrete, require_some_used, warn
from jaxsparse.structured.scanned_layers import ScannedLayers, along
from jaxsparse.structured.slices import channel_flow
from jaxsparse.structured.weight_axes import LeafAxis, WeightAxis, weight_axes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ChannelGroup:
    """Channels that are ranked against each other, and the weights that each of them runs through.

    Attributes:
        size: The number of channels. A whole attention head counts as one.
        width: How many of a layer's features one channel is: the size of a head, or else 1.
        producers: The paths of the weights that create the channels.
        weights: For each `(path, axis)` to mask, a matrix whose row i holds channel i's positions.
        obstacles: Why the channels are not pruned. Empty if they are.
        stacks: If each layer of a scan ranks its own channels, the scanned axis of each weight.
    """

    size: int
    width: int
    producers: tuple[str, ...]
    weights: Mapping[LeafAxis, np.ndarray]
    obstacles: tuple[Obstacle, ...]
    stacks: Mapping[str, int]

    def __repr__(self) -> str:
        channels = f"{self.size}{f' × {self.width}' if self.width > 1 else ''} channels"
        verdict = f"left whole, as {self.obstacles[0]}" if self.obstacles else "can be pruned"
        others = f" and {len(self.producers) - 3} more" if len(self.producers) > 3 else ""
        return f"{channels} of {', '.join(self.producers[:3])}{others}: {verdict}"


def channel_masks(
    fn: Callable[..., Any],
    params: PyTree,
    *args: Any,
    sparsity: float,
    where: "Selector | None" = None,
    exclude: "Selector | None" = None,
    multiple_of: int = 1,
    scores: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> Masks:
    """Prunes whole channels, each in every weight that it runs through.

    The program says which channels must go together: those of a residual stream, the two halves of
    a gated MLP, all of an attention head. In each group that `channel_groups` lists, the
    `round(sparsity * size)` channels with the smallest L2 norm over all their weights are pruned,
    as in Fang et al., "DepGraph" (2023). One always stays. The model's inputs and outputs are left
    alone, and so are channels that an operation mixes, as LayerNorm does.

    Args:
        fn: The model, as `fn(params, *args)`.
        params: All its variables, batch statistics too.
        *args: Example arguments. Only their shapes and dtypes matter.
        sparsity: The share of each group to prune, from 0 to 1.
        where: Prunes only the groups whose producing weights all match. The layers that read them
            are masked too, whether they match or not.
        exclude: Leaves that keep their shape: every group that touches one is left whole.
        multiple_of: Rounds the features that each layer keeps to the nearest multiple of this.
        scores: `{path: array}` to take the norms of, in place of those weights.
        registry: Supplies further exclusions, and tells which leaves are embeddings.

    Returns:
        Masks for the kernels that write or read the channels. Biases and norms need none.

    Raises:
        ValueError: No group can be pruned. The message gives the reason for each.

    Warns:
        RewriteWarning: A group is left whole only because a weight is not in `params`.

    Example:
        >>> fn = lambda p, x: jax.nn.relu(x @ p["up"]) @ p["down"]
        >>> params = {"up": jnp.array([[1.0, 3.0]]), "down": jnp.array([[1.0], [2.0]])}
        >>> masks = js.channel_masks(fn, params, jnp.ones((5, 1)), sparsity=0.5)
        >>> masks["up"].tolist(), masks["down"].tolist()
        ([[False, True]], [[False], [True]])
    """
    sparsity = check_fraction("sparsity", sparsity)
    multiple_of = check_integer("multiple_of", multiple_of)
    leaves = flatten(params)
    require_flat(scores or {}, what="score")
    require_fit(scores or {}, leaves, what="score")
    groups = channel_groups(fn, params, *args, where=where, exclude=exclude, registry=registry)
    free = [group for group in groups if not group.obstacles]
    if not free:
        raise ValueError(
            "channel_masks found no channels that it may prune. They have to be written by one "
            f"weight in the params and read by another.{listing(groups)}"
        )
    if lost := [g for g in groups if {o.reason for o in g.obstacles} == {CLOSED_OVER}]:
        warn("channel_masks left some channels whole. Pass every weight in the params.", lost)

    ranked = {p: (scores or {}).get(p, leaves[p]) for group in free for p, _ in group.weights}
    require_some_used(scores, ranked, "write or read the channels that may be pruned")
    squares = _squared_norms(ranked, tuple(dict.fromkeys(s for g in free for s in _slicings(g))))
    keep = {slicing: np.ones(sums.shape, bool) for slicing, sums in squares.items()}
    for group in free:
        places = _slicings(group)
        norms = np.sum([squares[s][:, places[s]].sum(axis=2) for s in places], axis=0)
        order = np.argsort(-norms, axis=1, kind="stable")
        for layer, pruned in enumerate(order[:, _count_kept(group, sparsity, multiple_of) :]):
            for slicing in places:
                keep[slicing][layer, places[slicing][pruned]] = False
    return {path: _mask(path, leaf, keep) for path, leaf in leaves.items() if path in ranked}


def channel_groups(
    fn: Callable[..., Any],
    params: PyTree,
    *args: Any,
    where: "Selector | None" = None,
    exclude: "Selector | None" = None,
    registry: Registry | None = None,
) -> list[ChannelGroup]:
    r"""Lists the groups of coupled channels that `channel_masks` sees, from shapes alone.

    The arguments are those of `channel_masks`. A group that it would not prune says why.

    Example:
        >>> fn = lambda p, x: jax.nn.relu(x @ p["up"]) @ p["down"]
        >>> params = {"up": jnp.ones((2, 8)), "down": jnp.ones((8, 3))}
        >>> print(*js.channel_groups(fn, params, jnp.ones((5, 2))), sep="\n")
        8 channels of up: can be pruned
        3 channels of down: left whole, as fn returns these channels
    """
    infos = registry_or_default(registry).describe_tree(params)
    leaves = flatten(params)
    selection = _Selection(
        requested=None if where is None else set(selected_paths(params, where)),
        excluded={path for path, info in infos.items() if info.excluded}.union(
            () if exclude is None else selected_paths(params, exclude, "exclude")
        ),
        embeddings={path for path, info in infos.items() if info.role == "embedding"},
    )
    traced = trace(fn, params, *args, inline=ALL_BUT_REMAT, keep_effects=True)
    flow = channel_flow(traced.program)
    uses = ParameterUses(traced, flow)
    weights = {path: value for path, value in traced.params.items() if can_be_pruned(leaves[path])}
    weight_uses = weight_axes(uses, weights)
    couplings = find_couplings(
        flow,
        traced.params,
        removal_constraints(
            traced, flow, uses.data, {m.index for m in weight_uses if m.side == "reads"}
        ),
        indices=[m.index for m in sorted(weight_uses, key=lambda m: m.side == "reads")],
        sibling_indices=[m.sibling_indices for m in weight_uses if len(m.sibling_indices) > 1],
        prefer_slowest=True,
        ignored=flow.readers.keys() - flow.descendants(flow.program.inputs),
    )
    stacks = ScannedLayers(traced, flow, {})
    groups = (
        _group(f, [m for m in weight_uses if m.index in f.widths], selection, stacks)
        for f in couplings
    )
    return [group for group in groups if group.producers and NOT_CHOSEN not in group.obstacles]


@dataclasses.dataclass(frozen=True)
class _Selection:
    requested: set[str] | None
    excluded: set[str]
    embeddings: set[str]

    def obstacles(
        self, coupled: CoupledChannels, producers: list[str], masked: list[str]
    ) -> list[Obstacle]:
        asked = self.requested or set()
        touched = dict.fromkeys(path for path, _ in coupled.leaves)
        unasked = [] if self.requested is None else [p for p in producers if p not in asked]
        tables = [p for p in producers + masked if p in self.embeddings and p not in asked]
        return [
            *(Obstacle(path, "is excluded") for path in touched if path in self.excluded),
            *(Obstacle(path, "does not match `where`") for path in unasked),
            *(Obstacle(path, "is an embedding that `where` does not name") for path in tables),
        ]


def _group(
    coupled: CoupledChannels,
    weight_uses: list[WeightAxis],
    selection: _Selection,
    stacks: ScannedLayers,
) -> ChannelGroup:
    def axes(*sides: str) -> list[LeafAxis]:
        found = (axis for m in weight_uses if m.side in sides for axis in sorted(m.sources))
        return [axis for axis in dict.fromkeys(found) if axis in coupled.leaves]

    # A table needs no mask where a layer writes the same channels: `shrink` cuts it anyway.
    creating = axes("writes") or axes("looks up")
    producers = list(dict.fromkeys(path for path, _ in creating))
    weights = {axis: coupled.leaves[axis] for axis in creating + axes("reads", "passes")}
    refusals = selection.obstacles(coupled, producers, [path for path, _ in weights])
    width = math.gcd(
        *(
            coupled.widths[m.index] * math.prod(i.size for i in m.sibling_indices) // m.index.size
            for m in weight_uses
            if m.side != "passes"
        )
    )
    scanned = {p: stacks.axes[p] for p, _ in weights} if stacks.is_private(coupled.leaves) else {}
    obstacles = (*coupled.obstacles, *refusals)
    return ChannelGroup(coupled.size, width, tuple(producers), weights, obstacles, scanned)


def _count_kept(group: ChannelGroup, sparsity: float, multiple_of: int) -> int:
    kept = group.size - round(sparsity * group.size)
    step = multiple_of // math.gcd(multiple_of, group.width)
    if kept == group.size or step > group.size:
        return group.size
    return min(max((kept + step // 2) // step, 1), group.size // step) * step


class _Slicing(NamedTuple):
    """The slices along one axis of a weight, those of each layer apart if there is a `stack`."""

    path: str
    axis: int
    stack: int | None


def _slicings(group: ChannelGroup) -> dict[_Slicing, np.ndarray]:
    return {_Slicing(p, k, group.stacks.get(p)): at for (p, k), at in group.weights.items()}


def _squared_norms(
    arrays: Mapping[str, Any], slicings: tuple[_Slicing, ...]
) -> dict[_Slicing, np.ndarray]:
    """The sum of squares of each slice, as a `(layers, positions)` matrix."""
    require_concrete(arrays, "weights", "channel_masks")
    sums = dict(zip(slicings, jax.device_get(_sum_squares(dict(arrays), slicings)), strict=True))
    for slicing, values in sums.items():
        if np.isnan(values).any():
            raise ValueError(f"{slicing.path!r} holds NaN, so its channels cannot be ranked.")
    return {slicing: values.astype(np.float64) for slicing, values in sums.items()}


@functools.partial(jax.jit, static_argnums=1)
def _sum_squares(arrays: Mapping[str, jax.Array], slicings: tuple[_Slicing, ...]) -> list[Any]:
    def matrix(array: jax.Array, axis: int, stack: int | None) -> jax.Array:
        squares = jnp.square(jnp.abs(array).astype(jnp.float32))
        sums = squares.sum([k for k in range(array.ndim) if k not in (axis, stack)])
        return sums[None] if stack is None else sums if stack < axis else sums.T

    return [matrix(arrays[path], axis, stack) for path, axis, stack in slicings]


def _mask(path: str, leaf: Any, keep: Mapping[_Slicing, np.ndarray]) -> jax.Array:
    sides = (along(keep[s], s.stack, s.axis, leaf.ndim) for s in keep if s.path == path)
    mask = functools.reduce(np.logical_and, sides, np.ones(leaf.shape, bool))
    return jnp.asarray(place_like(mask, leaf))
