"""Running a program a stretch at a time, with only the activations that are still needed kept."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.ir.fingerprints import fingerprint
from jaxsparse.ir.program import Op, Program, Value
from jaxsparse.oneshot.drift import descendants
from jaxsparse.oneshot.taps import Tap
from jaxsparse.oneshot.wiring import Layer, Wiring

Compiled = dict[Hashable, Callable[..., list[Any]]]
"""Jitted stretches by their fingerprint, which the repeated blocks of a model share."""


class _OnHost(NamedTuple):
    array: np.ndarray
    sharding: jax.sharding.Sharding | None


class Frontier:
    """The activations of one batch that later layers still need."""

    def __init__(self, arrays: Mapping[Value, Any], *, offload: bool) -> None:
        self._offload = offload
        self._arrays: dict[Value, Any] = {}
        self.update(arrays, ())

    def __getitem__(self, value: Value) -> Any:
        held = self._arrays[value]
        return jax.device_put(*held) if isinstance(held, _OnHost) else held

    def update(self, new: Mapping[Value, Any], finished: Iterable[Value]) -> None:
        for value, array in new.items():
            if self._offload and isinstance(array, jax.Array) and isinstance(array.dtype, np.dtype):
                array = _OnHost(np.array(array), array.sharding if array.committed else None)
            self._arrays[value] = array
        for value in finished:
            self._arrays.pop(value, None)


@dataclasses.dataclass(frozen=True)
class Stretch:
    """The operations from the frontier to some taps.

    Attributes:
        program: Those operations.
        compiled: The program's `run`, jitted.
        paths: The path of each value that is a parameter.
        wanted: The values of the taps.
        kept: The results that join the frontier.
        finished: The values that leave it.
    """

    program: Program
    compiled: Callable[..., list[Any]]
    paths: Mapping[Value, str]
    wanted: list[Value]
    kept: list[Value]
    finished: list[Value]

    def run(self, frontier: Frontier, weights: Mapping[str, Any]) -> dict[Value, Any]:
        """Moves the frontier on, and returns the arrays at the taps."""

        def held(value: Value) -> Any:
            if value.is_constant:
                return value.constant
            return weights[self.paths[value]] if value in self.paths else frontier[value]

        results = self.compiled(*map(held, self.program.inputs)) if self.program.ops else []
        new = dict(zip(self.program.outputs, results, strict=True))
        arrays = {value: new[value] if value in new else held(value) for value in self.wanted}
        frontier.update({value: new[value] for value in self.kept}, self.finished)
        return arrays


class Schedule:
    """Cuts a program into stretches, as the layers are pruned one after another.

    An operation is *settled* once every layer that it depends on is pruned. It runs once, and its
    results stay in the frontier until all their readers have run. To reach the second use of a
    shared weight, a stretch looks ahead through unsettled operations, and keeps nothing of them.
    What depends on parameters but not on the batch, like a cast, is computed anew where needed.
    """

    def __init__(self, wiring: Wiring, compiled: Compiled) -> None:
        traced = wiring.traced
        self._wiring, self._compiled = wiring, compiled
        self._producers = traced.program.producers
        self._order = {op: index for index, op in enumerate(traced.program.ops)}
        self._paths = {value: path for path, value in traced.params.items()}
        data = descendants(traced.program, traced.args)
        self._recomputed = descendants(traced.program, self._paths) - data
        self._pending = set(wiring.feeds)
        self._held = set(traced.args)
        self._readers = collections.Counter(self._read_by(wiring.feeds))
        for op in self._needed_for(self._readers):
            self._readers.update(op.inputs)

    def taps(self, layers: Iterable[Layer]) -> list[Tap]:
        """The distinct taps of these layers."""
        feeds = (feed for layer in layers for feed in self._wiring.feeds.get(layer, ()))
        return list(dict.fromkeys(feed.tap for feed in feeds))

    def advance(self, layers: Collection[Layer]) -> Stretch:
        """The stretch that leads to these layers' taps. They count as pruned from then on."""
        tapped = self._read_by(layers)
        wanted = list(dict.fromkeys(tapped))
        ops = self._needed_for(wanted)
        settled = self._settled(ops)
        read = [*tapped, *(value for op in settled for value in op.inputs)]
        self._readers.subtract(read)
        kept = [value for op in settled for value in op.outputs if self._readers[value] > 0]
        finished = [value for value in read if value in self._held and self._readers[value] == 0]
        self._held.difference_update(finished)
        self._held.update(kept)
        self._pending.difference_update(layers)

        program = _stretch_program(ops, {*kept, *wanted})
        compiled = self._compiled.setdefault(fingerprint(program), jax.jit(program.run))
        return Stretch(program, compiled, self._paths, wanted, kept, finished)

    def _read_by(self, layers: Iterable[Layer]) -> list[Value]:
        return [value for layer in layers for tap in self.taps([layer]) for value in tap.values]

    def _needed_for(self, values: Iterable[Value]) -> list[Op]:
        """The operations between the frontier and these values, in order."""
        ops: set[Op] = set()
        unvisited = list(values)
        while unvisited:
            value = unvisited.pop()
            op = self._producers.get(value)
            if op is not None and op not in ops and value not in self._held:
                ops.add(op)
                unvisited.extend(op.inputs)
        return sorted(ops, key=self._order.__getitem__)

    def _settled(self, ops: Sequence[Op]) -> list[Op]:
        settled = []
        provisional: set[Value] = set()
        for op in ops:
            waits = not self._pending.isdisjoint(self._wiring.layers_in.get(op, ()))
            if waits or not provisional.isdisjoint(op.inputs):
                provisional.update(op.outputs)
            elif self._recomputed.isdisjoint(op.outputs):
                settled.append(op)
        return settled


def _stretch_program(ops: Sequence[Op], results: Collection[Value]) -> Program:
    """Inputs and outputs come in the order of the operations, so that equal blocks look equal."""
    made = dict.fromkeys(value for op in ops for value in op.outputs)
    inputs = dict.fromkeys(
        value
        for op in ops
        for place, value in enumerate(op.inputs)
        # The index of a layer in its stack is an input, or each layer would be compiled anew.
        if value not in made and (not value.is_constant or (op.name == "dynamic_slice" and place))
    )
    return Program(tuple(inputs), tuple(ops), tuple(value for value in made if value in results))
