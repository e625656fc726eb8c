"""A model's FLOPs and parameters as a function of how many channels each group keeps."""

import collections
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxsparse.graph.cost import count_parameters
from jaxsparse.ir.coupling.channels import CoupledChannels
from jaxsparse.ir.coupling.graph import Place, length_of
from jaxsparse.ir.flops import flops_by_step
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.program import Value
from jaxsparse.ir.residual import Reachability
from jaxsparse.ir.signature import Flags
from jaxsparse.structured.shrink.liveness import Liveness
from jaxsparse.structured.shrink.parts import whole


class _Portion(NamedTuple):
    """The share of an axis, or of a cost, that runs through just these groups."""

    groups: tuple[int, ...]
    share: float


class ChannelCosts:
    """What `shrink` leaves of both costs, as polynomials in the shares that the groups keep.

    A matmul has a factor for each side that a group runs along. It counts only for the positions
    that the result depends on, since `shrink` computes no others: if only the class token is read,
    the last layers run on that token alone.

    Args:
        model: The model.
        couplings: The channels of each group.
    """

    def __init__(self, model: AnalysedModel, couplings: Sequence[CoupledChannels]) -> None:
        flow = model.channels.flow
        self._couplings = couplings
        self._reachability = Reachability(flow, model.args)
        self._carriers = [_filled_values(coupled) for coupled in couplings]
        self._groups_at: dict[Place, list[int]] = collections.defaultdict(list)
        for number, coupled in enumerate(couplings):
            for place in coupled.places:
                self._groups_at[place].append(number)

        terms: dict[tuple[int, ...], np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        flops = flops_by_step(flow)
        liveness = Liveness(flow, {}, [whole(value) for value in flow.program.outputs])
        for step, count in flops.items():
            if step in liveness.live_steps:
                for groups, share in self._portions(liveness.live_steps[step].live.items()):
                    terms[groups][0] += count * share
        parameters = {value: count_parameters(value) for value in model.params.values()}
        for value, count in parameters.items():
            axes = [((value, axis), None) for axis in range(value.ndim)]
            for groups, share in self._portions(axes):
                terms[groups][1] += count * share

        dense = [max(sum(flops.values()), 1), max(sum(parameters.values()), 1)]
        self._coefficients = np.array(list(terms.values())) / dense
        self._powers = np.array([np.bincount(term, minlength=len(couplings)) for term in terms])

    def shares(self, kept: np.ndarray) -> np.ndarray:
        """The shares of the FLOPs and of the parameters that remain, given each group's."""
        return self._terms(kept) @ self._coefficients

    def slopes(self, kept: np.ndarray) -> np.ndarray:
        """The derivatives of `shares`, with a row for each group. An empty one has zeros."""
        weighted = self._powers.T @ (self._terms(kept)[:, None] * self._coefficients)
        return weighted / np.where(kept > 0, kept, 1)[:, None]

    def unused_groups(self, emptied: Collection[int]) -> list[int] | None:
        """The groups that are of no use once these are empty; None if they are in no branch."""
        removed: set[Value] = set()
        for number in emptied:
            removed |= self._carriers[number]
        in_use = self._reachability.in_use_without(removed)
        if in_use is None:
            return None
        unused = []
        for number, carriers in enumerate(self._carriers):
            activations = carriers & self._reachability.connected
            if number in emptied or (activations and activations.isdisjoint(in_use)):
                unused.append(number)
        return unused

    def _terms(self, kept: np.ndarray) -> np.ndarray:
        return np.exp(self._powers @ np.log(np.maximum(kept, 1e-300)))

    def _portions(self, axes: Iterable[tuple[Place, Flags]]) -> list[_Portion]:
        """Divides a cost that is in proportion to the live positions of each of these axes."""
        by_axis = [self._portions_along(place, live) for place, live in axes]
        portions = []
        for factors in itertools.product(*by_axis):
            groups = sorted(itertools.chain(*(factor.groups for factor in factors)))
            portions.append(_Portion(tuple(groups), math.prod(factor.share for factor in factors)))
        return portions

    def _portions_along(self, place: Place, live: Flags) -> list[_Portion]:
        groups = self._groups_at.get(place)
        if groups is None:
            return [_Portion((), 1.0 if live is None else float(live.mean()))]
        length = length_of(place)
        is_covered = np.zeros((len(groups), length), bool)
        for row, number in enumerate(groups):
            is_covered[row, self._couplings[number].places[place]] = True
        if live is not None:
            is_covered = is_covered[:, live]
        portions = []
        for flags, count in _distinct_columns(is_covered).items():
            portions.append(_Portion(tuple(itertools.compress(groups, flags)), count / length))
        return portions


def _distinct_columns(matrix: np.ndarray) -> Mapping[tuple[bool, ...], int]:
    return collections.Counter(zip(*matrix.tolist(), strict=True))


def _filled_values(coupled: CoupledChannels) -> set[Value]:
    """The values that have nothing but these channels along some axis."""
    filled = set()
    for (value, axis), positions in coupled.value_axes.items():
        if positions.size == value.shape[axis]:
            filled.add(value)
    return filled
