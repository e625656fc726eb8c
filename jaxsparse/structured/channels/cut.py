"""From ranked channels to a shrunk model that is known to be within its budget."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import listing
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.graph.cost import Cost, cost_of
from jaxsparse.ir.load import ALL_CALLS
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.masks.apply import Masks, beside
from jaxsparse.structured.channels.allocation import Allocation
from jaxsparse.structured.channels.budget import TOLERANCE, Budget, in_words, limits_of
from jaxsparse.structured.channels.channel_masks import masks_without
from jaxsparse.structured.channels.consumers import RemovalOrder
from jaxsparse.structured.channels.groups import ChannelGroup
from jaxsparse.structured.shrink.shrink import shrink_traced, trace_shrunk
from jaxsparse.structured.shrink.shrunk import Shrunk

_MOST_ATTEMPTS = 8


class ChannelCut(NamedTuple):
    """The channels that go, and the model without them.

    Attributes:
        sizes: How many channels each group keeps.
        removed: For each group, the channels that go, with a row for each copy.
        masks: The same as masks of the full model.
        fn: The shrunk function.
        before: The full model's cost.
        after: The shrunk model's.
    """

    sizes: list[int]
    removed: list[np.ndarray]
    masks: Masks
    fn: Shrunk
    before: Cost
    after: Cost

    @property
    def shares(self) -> np.ndarray:
        """The shares of the FLOPs and of the parameters that remain."""
        flops = self.after.flops / self.before.flops
        return np.array([flops, self.after.parameters / self.before.parameters])

    def room(self, budget: Budget) -> float:
        """How far it is under the nearer limit of a budget. Negative if it is over one."""
        return float((limits_of(budget) - self.shares).min())


class Cutter:
    """Shrinks one traced call to any sizes, and counts what is left. It never calls `fn`.

    Args:
        fn: The model.
        params: Its params.
        example: The batch of the call.
        call: The trace of `with_updates(fn)`.
        before: The full model's cost.
        rankings: The order in which the channels of each group go.
    """

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        params: PyTree,
        example: Any,
        call: AnalysedModel,
        before: Cost,
        rankings: Mapping[ChannelGroup, RemovalOrder],
    ) -> None:
        self._fn = fn
        self._params = params
        self._example = example
        self._call = call
        self._before = before
        self._rankings = rankings

    def to_budget(self, allocation: Allocation, budget: Budget) -> ChannelCut:
        """The cut that comes closest to the budget from below.

        The sizes come from an estimate. It is too low if `shrink` has to keep some channels, or if
        another branch of a `cond` becomes the costliest. It is too high if an empty branch takes
        layers with it that are in no group. The limits then move by the error, for another try.
        """
        saliencies = [ranking.saliency for ranking in self._rankings.values()]
        limits = limits_of(budget)
        cuts: list[ChannelCut] = []
        for _ in range(_MOST_ATTEMPTS):
            sizes = allocation.choose(saliencies, limits)
            if any(sizes == cut.sizes for cut in cuts):
                break
            cut = self._to_sizes(sizes)
            cuts.append(cut)
            if 0 <= cut.room(budget) <= TOLERANCE:
                break
            corrected = limits_of(budget) + allocation.estimate(sizes) - cut.shares
            is_over = cut.shares > limits_of(budget)
            limits = np.where(is_over, corrected, limits) if is_over.any() else corrected

        within = [cut for cut in cuts if cut.room(budget) >= 0]
        if within:
            return min(within, key=lambda cut: cut.room(budget))
        last = cuts[-1]
        raise InputError(
            f"{budget} cannot be met: {in_words(last.shares, budget)} remain in the smallest model "
            "that was found, as removing its channels saves less than their shapes suggest. Raise "
            "the budget." + listing([*last.fn.report.obstacles, *last.after.notes])
        )

    def _to_sizes(self, sizes: Sequence[int]) -> ChannelCut:
        removed = {}
        for (group, ranking), size in zip(self._rankings.items(), sizes, strict=True):
            removed[group] = ranking.order[:, : group.size - size]
        leaves = flatten(self._params)
        pruned = {group: channels for group, channels in removed.items() if channels.size}
        masks = {}
        for path, mask in masks_without(pruned, leaves).items():
            masks[path] = beside(mask, leaves[path])

        shrunk = shrink_traced(self._fn, self._params, self._call, masks)
        small = trace_shrunk(shrunk, self._call, self._example, inline=ALL_CALLS)
        after = cost_of(AnalysedModel(small))
        channels = list(removed.values())
        return ChannelCut(list(sizes), channels, masks, shrunk.fn, self._before, after)
