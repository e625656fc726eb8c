"""Running a program a segment at a time, with only the activations that are still needed kept."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.calibration.matrix_view import Layer
from jaxsparse.calibration.plan import CalibrationPlan
from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.fingerprint import fingerprint
from jaxsparse.ir.primitives import INDEXING
from jaxsparse.ir.program import Op, Program, Value

Compiled = dict[Hashable, Callable[..., list[Any]]]
"""Jitted segments by their fingerprint, which the repeated blocks of a model share."""


class _OnHost(NamedTuple):
    array: np.ndarray
    sharding: jax.sharding.Sharding | None


class Activations:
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
            # NumPy cannot hold PRNG keys, whose dtype is JAX's own.
            if self._offload and isinstance(array, jax.Array) and isinstance(array.dtype, np.dtype):
                sharding = array.sharding if array.committed else None
                array = _OnHost(np.array(array), sharding)
            self._arrays[value] = array
        for value in finished:
            self._arrays.pop(value, None)


@dataclasses.dataclass(frozen=True)
class Segment:
    """The operations from the activations that are held to the inputs of some layers.

    Attributes:
        program: Those operations.
        compiled: The program's `run`, jitted.
        paths: The path of each value that is a parameter.
        wanted: The values of those inputs.
        kept: The results to hold.
        finished: The values to hold no longer.
    """

    program: Program
    compiled: Callable[..., list[Any]]
    paths: Mapping[Value, str]
    wanted: list[Value]
    kept: list[Value]
    finished: list[Value]

    def fetch(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The weights that it reads, on the device, so that its batches share one transfer."""
        read = (*self.program.inputs, *self.wanted)
        paths = {self.paths[value] for value in read if value in self.paths}
        return {path: jnp.asarray(weights[path]) for path in paths}

    def run(self, activations: Activations, weights: Mapping[str, Any]) -> dict[Value, Any]:
        """Moves a batch on, and returns the arrays that are wanted."""
        computed: dict[Value, Any] = {}

        def array_of(value: Value) -> Any:
            if value in computed:
                return computed[value]
            if value.is_constant:
                return value.constant
            if value in self.paths:
                return weights[self.paths[value]]
            return activations[value]

        if self.program.ops:
            results = self.compiled(*map(array_of, self.program.inputs))
            computed.update(zip(self.program.outputs, results, strict=True))
        wanted = {value: array_of(value) for value in self.wanted}
        activations.update({value: computed[value] for value in self.kept}, self.finished)
        return wanted


class Schedule:
    """Cuts a program into segments, as the layers are pruned one after another.

    An operation is *settled* once every layer that it depends on has its final weights. It runs
    once, and its results are held until all their readers have run. To reach the second use of a
    shared weight, a segment looks ahead through unsettled operations, and keeps nothing of them.
    What depends on parameters but not on the batch, like a cast, is computed anew where it is
    needed.
    """

    def __init__(self, plan: CalibrationPlan, compiled: Compiled) -> None:
        traced = plan.traced
        self._plan = plan
        self._compiled = compiled
        self._producers = traced.program.producers
        self._order = {op: index for index, op in enumerate(traced.program.ops)}
        self._paths = {value: path for path, value in traced.params.items()}
        flow = Dataflow(traced.program, enters=lambda op: False)
        self._recomputed = flow.descendants(self._paths) - flow.descendants(traced.args)
        self._unmeasured = set(plan.uses)
        self._held = set(traced.args)
        self._readers = collections.Counter(self._read_by(plan.uses))
        for op in self._needed_for(self._readers):
            self._readers.update(op.inputs)

    def advance(self, layers: Collection[Layer]) -> Segment:
        """The segment that leads to these layers' inputs. They count as pruned from then on."""
        measured = self._read_by(layers)
        wanted = list(dict.fromkeys(measured))
        ops = self._needed_for(wanted)
        settled = self._settled(ops)

        read = list(measured)
        written: list[Value] = []
        for op in settled:
            read += op.inputs
            written += op.outputs
        self._readers.subtract(read)
        kept = [value for value in written if self._readers[value] > 0]
        self._held.update(kept)
        finished = [value for value in self._held if self._readers[value] == 0]
        self._held.difference_update(finished)
        self._unmeasured.difference_update(layers)

        program = _segment_program(ops, {*kept, *wanted})
        compiled = self._compiled.setdefault(fingerprint(program), jax.jit(program.run))
        return Segment(program, compiled, self._paths, wanted, kept, finished)

    def paths_needed(self) -> set[str]:
        """The parameters that later segments will read."""
        targets = self._read_by(self._unmeasured)
        read = Program((), tuple(self._needed_for(targets)), ()).values_read
        return {self._paths[value] for value in read if value in self._paths}

    def _read_by(self, layers: Iterable[Layer]) -> list[Value]:
        """The values that measuring these layers reads, once for each layer."""
        values = []
        for layer in layers:
            for layer_input in self._plan.inputs([layer]):
                values += layer_input.values
        return values

    def _needed_for(self, values: Iterable[Value]) -> list[Op]:
        """The operations between what is held and these values, in order."""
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
            waits = not self._unmeasured.isdisjoint(self._plan.layers_in.get(op, ()))
            if waits or not provisional.isdisjoint(op.inputs):
                provisional.update(op.outputs)
            elif self._recomputed.isdisjoint(op.outputs):
                settled.append(op)
        return settled


def _segment_program(ops: Sequence[Op], results: Collection[Value]) -> Program:
    """Inputs and outputs come in the order of the operations, so that equal blocks look equal."""
    made: dict[Value, None] = {}
    inputs: dict[Value, None] = {}
    for op in ops:
        for position, value in enumerate(op.inputs):
            # The index of a layer in its stack is an input, or each layer would be compiled anew.
            is_index = op.name in INDEXING and position > 0 and value.ndim == 0
            if value not in made and (is_index or not value.is_constant):
                inputs[value] = None
        made.update(dict.fromkeys(op.outputs))
    outputs = tuple(value for value in made if value in results)
    return Program(tuple(inputs), tuple(ops), outputs)
