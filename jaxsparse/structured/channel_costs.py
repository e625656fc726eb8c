"""A model's FLOPs and parameters as a function of how many channels each group keeps."""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from jaxsparse.graph.cost import count_parameters, product_flops
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.positions import NONE
from jaxsparse.ir.program import Value
from jaxsparse.ir.signature import Axis, Index, IndexKind, Subscripts
from jaxsparse.ir.trace import Traced
from jaxsparse.structured.groups import ChannelGroup
from jaxsparse.structured.slices import channel_flow

_Labels = tuple[np.ndarray | None, ...]
"""For each axis of a value that a group runs along, the channel at each position, or `NONE`."""

_Covers = Mapping[int, np.ndarray]
"""For one axis or index, the positions that each group runs through."""


class ChannelCosts:
    """Both costs are polynomials in the shares that the groups keep: a product has a factor a side.

    Attributes:
        dense: The FLOPs and the parameters of the whole model.
    """

    def __init__(self, traced: Traced, groups: Sequence[ChannelGroup]) -> None:
        self._flow, self._args = channel_flow(traced.program), traced.args
        self._values: list[set[Value]] = []
        flops = product_flops(self._flow)
        covers: dict[object, dict[object, dict[int, np.ndarray]]] = collections.defaultdict(
            lambda: collections.defaultdict(dict)
        )
        for number, group in enumerate(groups):
            labels = _follow(self._flow, traced, group)
            self._values.append({value for value, own in labels.items() if _fills_an_axis(own)})
            for value in labels.keys() & traced.params.values():
                for axis, own in enumerate(labels[value]):
                    if own is not None:
                        covers[value][axis][number] = own != NONE
            readers = {step for value in labels for step, _ in self._flow.readers.get(value, ())}
            for step in readers & flops.keys():
                found = _by_index(step.signature.operands, map(labels.get, step.operands))
                for index, own in found.items():
                    covers[step][index][number] = own != NONE

        terms: dict[tuple[int, ...], np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        amounts: list[tuple[object, tuple[int, int]]] = [(s, (n, 0)) for s, n in flops.items()]
        amounts += [(value, (0, count_parameters(value))) for value in traced.params.values()]
        for place, amount in amounts:
            for parts in itertools.product(*map(_parts, covers[place].values())):
                factors = tuple(sorted(number for own, _ in parts for number in own))
                terms[factors] += np.multiply(amount, math.prod(share for _, share in parts))
        self.dense = sum(terms.values(), np.zeros(2))
        self._coefficients = np.array(list(terms.values())) / np.maximum(self.dense, 1)
        self._powers = np.array([np.bincount(each, minlength=len(groups)) for each in terms])

    def shares(self, kept: np.ndarray) -> np.ndarray:
        """The shares of the FLOPs and of the parameters that remain, given each group's."""
        return self._terms(kept) @ self._coefficients

    def slopes(self, kept: np.ndarray) -> np.ndarray:
        """The derivatives of `shares`, with a row for each group. An empty one has zeros."""
        weighted = self._powers.T @ (self._terms(kept)[:, None] * self._coefficients)
        return weighted / np.where(kept > 0, kept, 1)[:, None]

    def _terms(self, kept: np.ndarray) -> np.ndarray:
        return np.exp(self._powers @ np.log(np.maximum(kept, 1e-300)))

    def branch(self, emptied: Collection[int]) -> set[int] | None:
        """The groups that are of no use once these are empty, or None if there is no way round."""
        blocked = set().union(*(self._values[number] for number in emptied))
        outputs, reached = self._flow.program.outputs, self._reached(blocked)
        if any(reached.get(value) != self._connected.get(value) for value in outputs):
            return None

        def rule(step: Step, _: object) -> list[bool | None]:
            return [value not in blocked or None for value in step.operands]

        useful = self._flow.backward(dict.fromkeys(outputs, True), rule).keys() & reached.keys()
        return {
            number
            for number, own in enumerate(self._values)
            if number in emptied or (own & self._connected.keys() and not own & useful)
        }

    @functools.cached_property
    def _connected(self) -> dict[Value, frozenset[Value]]:
        return self._reached(())

    def _reached(self, blocked: Collection[Value]) -> dict[Value, frozenset[Value]]:
        """The arguments that each value depends on, other than by way of the blocked ones."""

        def rule(step: Step, args: list[frozenset[Value] | None]) -> list[frozenset[Value] | None]:
            every = frozenset[Value]().union(*filter(None, args))
            return [None if value in blocked else every for value in step.results]

        return self._flow.forward({arg: frozenset([arg]) for arg in self._args}, rule)


def _fills_an_axis(labels: _Labels) -> bool:
    return any(own is not None and own.min() != NONE for own in labels)


def _parts(covers: _Covers) -> list[tuple[tuple[int, ...], float]]:
    """Each set of groups that runs through some positions of an axis, and their share of it."""
    kinds, counts = np.unique(list(covers.values()), axis=1, return_counts=True)
    pairs = zip(kinds.T, counts / counts.sum(), strict=True)
    return [(tuple(itertools.compress(covers, kind)), share) for kind, share in pairs]


def _follow(flow: Dataflow, traced: Traced, group: ChannelGroup) -> dict[Value, _Labels]:
    """Labels the group's activations from its weights, and from those its biases and scales."""
    given: dict[Value, _Labels] = {}
    for (path, axis), places in group.weights.items():
        value = traced.params[path]
        own = np.full(value.shape[axis], NONE)
        own[places] = np.arange(group.size)[:, None]
        old = given.get(value, (None,) * value.ndim)
        given[value] = (*old[:axis], own, *old[axis + 1 :])

    def forward(step: Step, operands: list[_Labels | None]) -> list[_Labels | None]:
        return _by_value(step.signature.results, _by_index(step.signature.operands, operands))

    def backward(step: Step, results: list[_Labels | None]) -> list[_Labels | None]:
        return _by_value(step.signature.operands, _by_index(step.signature.results, results))

    return flow.backward(flow.forward(given, forward, _united), backward, _united)


def _united(old: _Labels, new: _Labels) -> _Labels:
    both = tuple(
        a if b is None else b if a is None else np.where(a == NONE, b, a)
        for a, b in zip(old, new, strict=True)
    )
    return old if all(map(np.array_equal, old, both)) else both  # type: ignore[arg-type]


def _by_index(
    arrays: Sequence[Subscripts], labels: Iterable[_Labels | None]
) -> dict[Index, np.ndarray]:
    """A position along an index has a channel if all the entries at that position have it."""
    found: dict[Index, np.ndarray] = {}
    for axes, own in zip(arrays, labels, strict=True):
        for axis, channels in zip(axes, own or (), strict=False):
            for index, places in () if channels is None else axis.positions():
                if index.kind is IndexKind.FIXED or channels is None or not places.size:
                    continue
                rows = channels[places]
                common = np.where((rows == rows[:, :1]).all(1), rows[:, 0], NONE)
                if common.max() != NONE:
                    found[index] = np.maximum(common, found.get(index, NONE))
    return found


def _by_value(
    arrays: Sequence[Subscripts], found: Mapping[Index, np.ndarray]
) -> list[_Labels | None]:
    def along(axis: Axis) -> np.ndarray | None:
        if found.keys().isdisjoint(axis.indices):
            return None
        labels = np.full(axis.length(lambda index: index.size), NONE)
        for index, places in axis.positions():
            if index in found:
                labels[places] = np.maximum(labels[places], found[index][:, None])
        return labels

    every = (tuple(map(along, axes)) for axes in arrays)
    return [own if any(each is not None for each in own) else None for own in every]
