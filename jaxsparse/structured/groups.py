"""The groups of channels that can be pruned together, and why the others cannot."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxsparse.core.messages import some
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.selectors import Selector, match, selected_paths
from jaxsparse.ir.rewritten import trace_call
from jaxsparse.ir.signature import IndexKind
from jaxsparse.ir.trace import Traced
from jaxsparse.ir.uses import ParameterUses
from jaxsparse.masks.conventions import can_be_pruned
from jaxsparse.masks.registry import Registry, registry_or_default
from jaxsparse.structured.coupling import (
    NOT_CHOSEN,
    CoupledChannels,
    find_outer_and_inner,
    parts_of_layers,
    removal_constraints,
)
from jaxsparse.structured.lora import is_first_factor
from jaxsparse.structured.obstacles import MIXES, Obstacle
from jaxsparse.structured.orders import Reorderings, channel_labels
from jaxsparse.structured.slices import channel_flow
from jaxsparse.structured.weight_axes import LeafAxis, WeightAxis, lost_axes, weight_axes

_EXCLUDED = "is excluded"
_EMBEDDING = "is an embedding that `where` does not name"
_LORA = "makes the rank of a LoRA that `where` does not name"
_UNMATCHED = "does not match `where`"
_CHOICES = (_EXCLUDED, _EMBEDDING, _LORA, _UNMATCHED)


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
        readers: The `(path, axis)` among the weights that sum over the channels.
        labels: For each of the weights, an array that broadcasts to its shape. It holds
            `copy * size + channel`, or -1, where each layer, group or expert that may rank its
            own channels is a copy.
        within: For query heads, the key and value heads that they share. For the channels inside
            the groups of a convolution, those groups. Each of those has `size` of these channels.
        split_by: The operations that part these channels from others of the same weights.
    """

    size: int
    width: int
    producers: tuple[str, ...]
    weights: Mapping[LeafAxis, np.ndarray]
    obstacles: tuple[Obstacle, ...]
    stacks: Mapping[str, int]
    readers: tuple[LeafAxis, ...] = ()
    labels: Mapping[LeafAxis, np.ndarray] = dataclasses.field(default_factory=dict)
    within: "ChannelGroup | None" = None
    split_by: str | None = None

    @property
    def name(self) -> str:
        """How many channels, and of which weights."""
        channels = f"{self.size}{f' × {self.width}' if self.width > 1 else ''} channels"
        inside = f" in each of {self.within.size} groups" if self.within else ""
        apart = f", split from the others by {self.split_by}" if self.split_by else ""
        return f"{channels}{inside} of {some(self.producers, 3)}{apart}"

    def __repr__(self) -> str:
        verdict = f"left whole, as {self.obstacles[0]}" if self.obstacles else "can be pruned"
        return f"{self.name}: {verdict}"


def is_unexpectedly_whole(group: ChannelGroup) -> bool:
    """Whether a group is left whole though it is a hidden layer that the user asked to prune.

    Nobody expects inputs, outputs, a softmax's logits or a normalised residual stream to shrink.
    """
    reasons = {obstacle.reason for obstacle in group.obstacles}
    if group.within or not reasons.isdisjoint(_CHOICES):
        return False
    if any(obstacle.place == "fn" for obstacle in group.obstacles):
        return False
    is_hidden = bool(group.readers) and len(group.producers) == 1
    return is_hidden if MIXES in reasons else bool(reasons)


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
    return find_groups(fn, params, args, Selection(params, where, exclude, registry))


class Selection:
    """What the user asked to prune, and to leave alone.

    Args:
        params: The model's variables.
        where: As for `channel_masks`.
        exclude: Likewise.
        registry: Likewise.
        named: Further selectors, which ask for embeddings or LoRAs if they match nothing else.
    """

    def __init__(
        self,
        params: PyTree,
        where: "Selector | None",
        exclude: "Selector | None",
        registry: Registry | None,
        named: Sequence[Selector] = (),
    ) -> None:
        infos = registry_or_default(registry).describe_tree(params)
        self._requested = None if where is None else set(selected_paths(params, where))
        self._excluded = {path for path, info in infos.items() if info.excluded}.union(
            () if exclude is None else selected_paths(params, exclude, "exclude")
        )
        selectors = [*named, *([] if where is None else [where])]
        self._named = [
            set(selected_paths(params, part))
            for each in selectors
            for part in match(each).alternatives()
        ]
        tables = {path for path, info in infos.items() if info.role == "embedding"}
        self._spared_tables = self._unnamed(tables) - (self._requested or set())

    def _unnamed(self, paths: set[str]) -> set[str]:
        """Those of some leaves that no selector picks out from all other kinds of leaf."""
        return paths.difference(*(own for own in self._named if own <= paths))

    def obstacles(
        self, group: ChannelGroup, touched: Collection[str], loras: set[str]
    ) -> Iterator[Obstacle]:
        """Why the user wants a group whole, given the leaves that it touches.

        If the group is the rank of a LoRA, `loras` has the factors of all LoRAs.
        """
        yield from (Obstacle(path, _EXCLUDED) for path in touched if path in self._excluded)
        for path in group.producers:
            if self._requested is not None and path not in self._requested:
                yield Obstacle(path, _UNMATCHED)
        for path in dict.fromkeys([*group.producers, *(path for path, _ in group.weights)]):
            if path in self._spared_tables:
                yield Obstacle(path, _EMBEDDING)
        if not self._unnamed(loras).isdisjoint(group.producers):
            yield Obstacle(group.producers[0], _LORA)


def find_groups(
    fn: Callable[..., Any], params: PyTree, args: Sequence[Any], selection: Selection
) -> list[ChannelGroup]:
    """The groups of a model. Each that lies within another comes after it."""
    traced = trace_call(fn, params, *args)
    finder = _Finder(traced, flatten(params))
    ranks = [each for each in finder.groups if finder.is_lora_rank(each)]
    loras = {path for each in ranks for path, _ in finder.couplings[each].leaves}
    chosen: dict[ChannelGroup | None, ChannelGroup] = {}
    for group in finder.groups:
        touched = dict.fromkeys(path for path, _ in finder.couplings[group].leaves)
        refusals = selection.obstacles(group, touched, loras if group in ranks else set())
        obstacles = (*group.obstacles, *refusals)
        chosen[group] = dataclasses.replace(
            group, obstacles=obstacles, within=chosen.get(group.within)
        )
    return list(chosen.values())


class _Finder:
    """The groups as the program has them, whatever the user asks for.

    Attributes:
        groups: In the order of the layers that produce them.
        couplings: The channels of each.
    """

    def __init__(self, traced: Traced, leaves: Mapping[str, Any]) -> None:
        flow, self._params = channel_flow(traced.program), traced.params
        self._uses = ParameterUses(traced, flow)
        weights = {p: value for p, value in traced.params.items() if can_be_pruned(leaves[p])}
        self._axes = weight_axes(self._uses, weights)
        self._lost = list(lost_axes(self._uses, weights, {m.index for m in self._axes}))
        readers = {m.index for m in self._axes if m.side == "reads"}
        unread = [lost for lost in self._lost if lost.index.kind is IndexKind.SUMMED]
        by_side = sorted(self._axes, key=lambda m: m.side == "reads")
        outer, inner = find_outer_and_inner(
            flow,
            traced.params,
            [
                *((lost.index, lost.obstacle) for lost in unread),
                *removal_constraints(traced, flow, self._uses.data, readers),
            ],
            through=[m.index for m in by_side] + [lost.index for lost in self._lost],
            sibling_indices=[m.sibling_indices for m in self._axes if len(m.sibling_indices) > 1],
            ignored=flow.readers.keys() - flow.descendants(flow.program.inputs),
        )
        self._reorderings = Reorderings(traced, flow, weights, {})
        self.couplings: dict[ChannelGroup, CoupledChannels] = {}
        self.groups = self._merged(self._groups(outer), self._groups(inner))

    def is_lora_rank(self, group: ChannelGroup) -> bool:
        return len(group.producers) == 1 and is_first_factor(self._uses, group.producers[0])

    def _groups(self, couplings: Sequence[CoupledChannels]) -> list[ChannelGroup]:
        parts = parts_of_layers(couplings)
        groups = (self._group(coupled, coupled in parts) for coupled in couplings)
        return [group for group in groups if group.producers]

    def _group(self, coupled: CoupledChannels, is_part: bool) -> ChannelGroup:
        met = [m for m in self._axes if m.index in coupled.places]

        def axes(*sides: str) -> list[LeafAxis]:
            found = (axis for m in met if m.side in sides for axis in sorted(m.sources))
            return [axis for axis in dict.fromkeys(found) if axis in coupled.leaves]

        # A table needs no mask where a layer writes the same channels: `shrink` cuts it anyway.
        creating = axes("writes") or axes("looks up")
        producers, obstacles = [path for path, _ in creating], list(coupled.obstacles)
        for lost in () if creating else self._lost:
            if lost.index in coupled.places and lost.index.kind is IndexKind.FREE:
                producers += lost.paths
                obstacles.append(lost.obstacle)
        if coupled.size == 1 and coupled.regrouped_by:
            place = f"regrouping by {coupled.regrouping}"
            obstacles.append(Obstacle(place, "leaves one, which must stay"))
        weights = {axis: coupled.leaves[axis] for axis in creating + axes("reads", "passes")}
        copies = self._reorderings.of(coupled)
        labels = {
            (path, k): channel_labels(at, k, self._params[path].shape)
            for (path, k), at in weights.items()
        }
        group = ChannelGroup(
            size=coupled.size,
            width=math.gcd(*(_features(m, coupled) for m in met if m.side != "passes")) or 1,
            producers=tuple(dict.fromkeys(producers)),
            weights=weights,
            obstacles=tuple(dict.fromkeys(obstacles)),
            stacks={p: copies.stacks[p] for p, _ in weights} if copies and copies.stacks else {},
            readers=tuple(axes("reads")),
            labels={axis: copies.labels[axis] for axis in weights} if copies else labels,
            split_by=coupled.regrouping if is_part and coupled.size > 1 else None,
        )
        self.couplings[group] = coupled
        return group

    def _merged(self, outer: list[ChannelGroup], inner: list[ChannelGroup]) -> list[ChannelGroup]:
        """Both levels, without the features of heads, which are never pruned one by one."""
        groups = [group for group in outer if not _is_passed_over(group)]
        for group in (each for each in inner if not _is_passed_over(each)):
            hosts = [host for host in groups if not host.within and _overlaps(host, group)]
            if not hosts and group.readers:  # As beside another layer's, in a flattened weight.
                groups.append(group)
            elif len(hosts) == 1 and not hosts[0].obstacles and self._is_inside(group, hosts[0]):
                width = max(group.width // hosts[0].size, 1)
                nested = dataclasses.replace(group, width=width, within=hosts[0])
                self.couplings[nested] = self.couplings[group]
                last = max(k for k, each in enumerate(groups) if hosts[0] in (each, each.within))
                groups.insert(last + 1, nested)
        rest = (group for group in outer if group.readers and _is_passed_over(group))
        return groups + [g for g in rest if not any(_overlaps(host, g) for host in groups)]

    def _is_inside(self, group: ChannelGroup, host: ChannelGroup) -> bool:
        """Whether these are whole heads, or the channels that a grouped layer reads or writes."""
        if group.width > host.size and not group.obstacles:
            return True

        def paths(of: ChannelGroup, *sides: str) -> set[str]:
            met = (m for m in self._axes if m.index in self.couplings[of].places)
            return {path for m in met if m.side in sides for path, _ in m.sources}

        return not paths(host, "passes").isdisjoint(paths(group, "reads", "writes"))


def _features(axis: WeightAxis, coupled: CoupledChannels) -> int:
    """How many of the features on one side of a layer a channel is."""
    features = math.prod(index.size for index in axis.sibling_indices)
    return coupled.places[axis.index].shape[1] * features // axis.index.size


def _is_passed_over(group: ChannelGroup) -> bool:
    return any(obstacle.reason == NOT_CHOSEN for obstacle in group.obstacles)


def _overlaps(a: ChannelGroup, b: ChannelGroup) -> bool:
    """Whether some outputs of a weight, or some of its inputs, belong to both groups."""

    def share(ours: set[LeafAxis], theirs: set[LeafAxis]) -> bool:
        if common := ours & theirs:
            return any(np.isin(a.weights[axis], b.weights[axis]).any() for axis in common)
        return not {path for path, _ in ours}.isdisjoint(path for path, _ in theirs)

    if not (a.weights and b.weights):
        return not set(a.producers).isdisjoint(b.producers)
    outputs = (group.weights.keys() - group.readers for group in (a, b))
    return share(*outputs) or share(set(a.readers), set(b.readers))
