"""The groups of channels that can be pruned together, and why the others cannot."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import listing, some
from jaxsparse.core.paths import PyTree
from jaxsparse.core.selectors import Selector
from jaxsparse.ir.coupling.channels import CoupledChannels, parts_of_layers
from jaxsparse.ir.coupling.weight_axes import LeafAxis, Side, WeightAxis
from jaxsparse.ir.lora import first_factors
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.obstacles import Obstacle
from jaxsparse.ir.rewritten import trace_call
from jaxsparse.ir.signature import IndexKind
from jaxsparse.masks.registry import Registry
from jaxsparse.structured.channels.selection import Selection
from jaxsparse.structured.orders import Reorderings, channel_labels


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

    Example:
        >>> fn = lambda p, x: jax.nn.relu(x @ p["up"]) @ p["down"]
        >>> params = {"up": jnp.ones((2, 8)), "down": jnp.ones((8, 3))}
        >>> hidden, _ = js.channel_groups(fn, params, jnp.ones((5, 2)))
        >>> hidden.size, hidden.producers, hidden.readers
        (8, ('up',), (('down', 0),))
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
        name = f"{self.size} × {self.width}" if self.width > 1 else str(self.size)
        name += " channels"
        if self.within:
            name += f" in each of {self.within.size} groups"
        name += f" of {some(self.producers, 3)}"
        if self.split_by:
            name += f", split from the others by {self.split_by}"
        return name

    def __repr__(self) -> str:
        verdict = f"left whole, as {self.obstacles[0]}" if self.obstacles else "can be pruned"
        return f"{self.name}: {verdict}"


def is_unexpectedly_whole(group: ChannelGroup) -> bool:
    """Whether a group is left whole though it is a hidden layer that the user asked to prune.

    Nobody expects inputs, outputs, a softmax's logits or a normalised residual stream to shrink.
    """
    kinds = {obstacle.kind for obstacle in group.obstacles}
    if group.within or "selection" in kinds or "interface" in kinds:
        return False
    if "mixing" in kinds:
        return bool(group.readers) and len(group.producers) == 1
    return bool(kinds)


def free_groups(groups: Sequence[ChannelGroup], caller: str) -> list[ChannelGroup]:
    """The groups without obstacles. Raises a `ValueError` for the caller if there is none."""
    free = [group for group in groups if not group.obstacles]
    if not free:
        raise InputError(
            f"{caller} found no channels that it may prune. They have to be written by one "
            f"weight in the params and read by another.{listing(groups)}"
        )
    return free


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
    selection = Selection(params, where, exclude, registry)
    model = AnalysedModel(trace_call(fn, params, *args))
    return list(find_groups(model, selection))


def find_groups(model: AnalysedModel, selection: Selection) -> dict[ChannelGroup, CoupledChannels]:
    """The groups of a model, with their channels. Each that lies within another comes after it."""
    couplings = _Finder(model).find()
    factors = first_factors(model.channels.uses)
    lora_ranks = set()
    lora_leaves: set[str] = set()
    for group, coupled in couplings.items():
        if len(group.producers) == 1 and group.producers[0] in factors:
            lora_ranks.add(group)
            lora_leaves.update(path for path, _ in coupled.leaves)

    selected: dict[ChannelGroup, ChannelGroup] = {}
    for group, coupled in couplings.items():
        refusals = selection.obstacles(
            producers=group.producers,
            masked=[path for path, _ in group.weights],
            touched=[path for path, _ in coupled.leaves],
            loras=lora_leaves if group in lora_ranks else set(),
        )
        selected[group] = dataclasses.replace(
            group,
            obstacles=(*group.obstacles, *refusals),
            within=selected[group.within] if group.within else None,
        )
    return {selected[group]: coupled for group, coupled in couplings.items()}


class _Finder:
    """Finds the groups as the program has them, whatever the user asks for."""

    def __init__(self, model: AnalysedModel) -> None:
        self._params = model.params
        self._channels = model.channels
        self._reorderings = Reorderings(
            model.traced, self._channels.flow, self._channels.weights, {}
        )
        self._couplings: dict[ChannelGroup, CoupledChannels] = {}

    def find(self) -> dict[ChannelGroup, CoupledChannels]:
        """Both levels in the order of their layers, without head_dim, which is never pruned."""
        outer = self._groups(self._channels.couplings.outer)
        inner = self._groups(self._channels.couplings.inner)
        groups = [group for group in outer if not _is_inner_axis(group)]
        for group in inner:
            if not _is_inner_axis(group):
                self._add_inner(group, groups)
        unreported = []
        for group in outer:
            if not group.readers or not _is_inner_axis(group):
                continue
            if not any(_overlaps(other, group) for other in groups):
                unreported.append(group)
        return {group: self._couplings[group] for group in groups + unreported}

    def _add_inner(self, group: ChannelGroup, groups: list[ChannelGroup]) -> None:
        """Puts a group of the inner level after the one that it lies within, if it is of use."""
        hosts = [host for host in groups if not host.within and _overlaps(host, group)]
        if not hosts and group.readers:  # As beside another layer's, in a flattened weight.
            groups.append(group)
        if len(hosts) != 1 or hosts[0].obstacles or not self._is_inside(group, hosts[0]):
            return
        host = hosts[0]
        nested = dataclasses.replace(group, width=max(group.width // host.size, 1), within=host)
        self._couplings[nested] = self._couplings[group]
        family = [place for place, each in enumerate(groups) if host in (each, each.within)]
        groups.insert(family[-1] + 1, nested)

    def _is_inside(self, group: ChannelGroup, host: ChannelGroup) -> bool:
        """Whether these are whole heads, or the channels that a grouped layer reads or writes."""
        if group.width > host.size and not group.obstacles:
            return True
        grouped_layers = self._paths_on(host, "passes")
        return not grouped_layers.isdisjoint(self._paths_on(group, "reads", "writes"))

    def _paths_on(self, group: ChannelGroup, *sides: Side) -> set[str]:
        axes = self._weight_axes(self._couplings[group])
        return {path for path, _ in _sources(axes, *sides)}

    def _weight_axes(self, coupled: CoupledChannels) -> list[WeightAxis]:
        return [axis for axis in self._channels.weight_axes if axis.index in coupled.places]

    def _groups(self, couplings: Sequence[CoupledChannels]) -> list[ChannelGroup]:
        parts = parts_of_layers(couplings)
        groups = []
        for coupled in couplings:
            group = self._group(coupled, is_part=coupled in parts)
            if group.producers:
                self._couplings[group] = coupled
                groups.append(group)
        return groups

    def _group(self, coupled: CoupledChannels, *, is_part: bool) -> ChannelGroup:
        axes = self._weight_axes(coupled)

        def leaf_axes(*sides: Side) -> list[LeafAxis]:
            return [axis for axis in _sources(axes, *sides) if axis in coupled.leaves]

        # A table needs no mask where a layer writes the same channels: `shrink` cuts it anyway.
        creating = leaf_axes("writes") or leaf_axes("looks up")
        producers = [path for path, _ in creating]
        obstacles = list(coupled.obstacles)
        if not creating:
            for lost in self._channels.lost_axes:
                if lost.index in coupled.places and lost.index.kind is IndexKind.FREE:
                    producers += lost.paths
                    obstacles.append(lost.obstacle)
        if coupled.size == 1 and coupled.regrouped_by:
            place = f"regrouping by {coupled.regrouping}"
            obstacles.append(Obstacle(place, "leaves one, which must stay"))

        weights = {axis: coupled.leaves[axis] for axis in creating + leaf_axes("reads", "passes")}
        copies = self._reorderings.of(coupled)
        labels = {}
        stacks = {}
        for (path, axis), positions in weights.items():
            if copies is None:
                labels[path, axis] = channel_labels(positions, axis, self._params[path].shape)
                continue
            labels[path, axis] = copies.labels[path, axis]
            if copies.stacks:
                stacks[path] = copies.stacks[path]
        widths = [_features(axis, coupled) for axis in axes if axis.side != "passes"]
        return ChannelGroup(
            size=coupled.size,
            width=math.gcd(*widths) or 1,
            producers=tuple(dict.fromkeys(producers)),
            weights=weights,
            obstacles=tuple(dict.fromkeys(obstacles)),
            stacks=stacks,
            readers=tuple(leaf_axes("reads")),
            labels=labels,
            split_by=coupled.regrouping if is_part and coupled.size > 1 else None,
        )


def _sources(axes: Sequence[WeightAxis], *sides: Side) -> list[LeafAxis]:
    """The axes of parameters that lie on these sides of their layers, in order, each once."""
    found = []
    for axis in axes:
        if axis.side in sides:
            found += sorted(axis.sources)
    return list(dict.fromkeys(found))


def _features(axis: WeightAxis, coupled: CoupledChannels) -> int:
    """How many of the features on one side of a layer a channel is."""
    features = math.prod(index.size for index in axis.sibling_indices)
    return coupled.places[axis.index].shape[1] * features // axis.index.size


def _is_inner_axis(group: ChannelGroup) -> bool:
    return any(obstacle.kind == "inner axis" for obstacle in group.obstacles)


def _overlaps(first: ChannelGroup, second: ChannelGroup) -> bool:
    """Whether some outputs of a weight, or some of its inputs, belong to both groups."""
    if not first.weights or not second.weights:
        return not set(first.producers).isdisjoint(second.producers)

    def share(ours: set[LeafAxis], theirs: set[LeafAxis]) -> bool:
        common = ours & theirs
        if common:
            return any(np.isin(first.weights[axis], second.weights[axis]).any() for axis in common)
        return not {path for path, _ in ours}.isdisjoint(path for path, _ in theirs)

    our_outputs = first.weights.keys() - first.readers
    their_outputs = second.weights.keys() - second.readers
    return share(our_outputs, their_outputs) or share(set(first.readers), set(second.readers))
