"""Residual branches: the sums in which a layer's result joins an earlier activation."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.positions import compact, labels_of, numbering
from jaxsparse.ir.primitives import SUMS, matrix_axes
from jaxsparse.ir.program import Value
from jaxsparse.ir.uses import ParameterUses


class OutputProjection(NamedTuple):
    """How a dense layer's result enters a sum: as `stream + scale * result`, up to a bias.

    Attributes:
        scale: A known number other than zero. To undo an error in the stream, the layer's result
            has to change by that error divided by it.
        token_axes: The stream's axes that make up the layer's tokens, slowest first.
        output_axes: Those that make up its outputs.
    """

    scale: float
    token_axes: tuple[int, ...]
    output_axes: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class ResidualBranch:
    """A sum of two activations of one shape, of which one comes from a later linear layer.

    Anything may lie between that layer and the sum: a scale, a dropout, a normalization.

    Attributes:
        step: The addition or subtraction. Its `scopes` are the loops and remats round it.
        stream: The earlier operand.
        output: The later one, which is the branch's result.
        layer: The branch's last linear layer.
    """

    step: Step
    stream: Value
    output: Value
    layer: LinearLayer
    _uses: ParameterUses = dataclasses.field(repr=False)

    @property
    def result(self) -> Value:
        """The sum, which is the stream from here on."""
        return self.step.results[0]

    @property
    def projection(self) -> OutputProjection | None:
        """How the layer's result enters the sum, if it goes straight there and nowhere else."""
        return self._traced_output if isinstance(self._traced_output, OutputProjection) else None

    @property
    def lost_at(self) -> Step | None:
        """If there would be a `projection`, but its entries cannot be followed: where that ends."""
        return self._traced_output if isinstance(self._traced_output, Step) else None

    @functools.cached_property
    def terms(self) -> set[Step]:
        """The matmuls whose scaled results the sum adds up, and that nothing else reads."""
        flow = self._uses.flow
        matmuls = set()
        unvisited = [self.step]
        while unvisited:
            for value in unvisited.pop().operands:
                step = flow.writers.get(value)
                if step is None or flow.only_reader(value) is None:
                    continue
                if step.kind == "matmul":
                    matmuls.add(step)
                elif step.op.name in SUMS or only_scales(self._uses, step):
                    unvisited.append(step)
        return matmuls

    @functools.cached_property
    def _traced_output(self) -> OutputProjection | Step | None:
        return _OutputTracer(self._uses, self).run()


def find_residual_branches(uses: ParameterUses) -> list[ResidualBranch]:
    """The residual branches of a program, in execution order."""
    layer_at = {layer.step: layer for layer in uses.layers if layer.has_activation_operand}
    # The step number of the last layer behind each value. One pass in order does not go round a
    # loop, where every layer would be behind every other.
    last_layer: dict[Value, int] = {}
    branches = []
    for step in uses.flow.steps:
        behind = [last_layer.get(value, -1) for value in step.operands]
        if _adds_activations(uses, step) and behind[0] != behind[1]:
            later = int(behind[1] > behind[0])
            layer = layer_at[uses.flow.steps[behind[later]]]
            stream = step.operands[1 - later]
            branches.append(ResidualBranch(step, stream, step.operands[later], layer, uses))
        for position, result in enumerate(step.results):
            if step in layer_at:
                last_layer[result] = step.number
            else:
                last_layer[result] = max([behind[k] for k in step.sources(position)], default=-1)
    return branches


def only_scales(uses: ParameterUses, step: Step) -> bool:
    """Whether a step does no more than move, cast or scale one activation."""
    if step.op.name in ("mul", "div"):
        return not uses.activations.issuperset(step.operands)
    return step.preserves_values and len(step.operands) == len(step.results) == 1


class Reachability:
    """Which activations lead from a program's arguments to its outputs, once some are removed.

    Attributes:
        connected: The values that depend on an argument.
    """

    def __init__(self, flow: Dataflow, args: Sequence[Value]) -> None:
        self._flow = flow
        self._args = args
        self._arguments = self._arguments_behind(())
        self.connected = self._arguments.keys()

    def in_use_without(self, removed: Collection[Value]) -> set[Value] | None:
        """Without a branch's `output`, say, the rest of that branch is absent too.

        None if no residual connection leads round them: an output would lose an argument.
        """
        outputs = self._flow.program.outputs
        arguments = self._arguments_behind(removed)
        if any(arguments.get(value) != self._arguments.get(value) for value in outputs):
            return None

        def rule(step: Step, _: object) -> list[bool | None]:
            return [None if value in removed else True for value in step.operands]

        needed = self._flow.backward(dict.fromkeys(outputs, True), rule)
        return needed.keys() & arguments.keys()

    def _arguments_behind(self, removed: Collection[Value]) -> dict[Value, frozenset[Value]]:
        """The arguments that each value depends on, other than by way of the removed ones."""

        def rule(step: Step, args: list[frozenset[Value] | None]) -> list[frozenset[Value] | None]:
            every = frozenset[Value]().union(*filter(None, args))
            return [None if value in removed else every for value in step.results]

        return self._flow.forward({arg: frozenset([arg]) for arg in self._args}, rule)


def _adds_activations(uses: ParameterUses, step: Step) -> bool:
    if step.op.name not in SUMS or not step.results[0].is_inexact:
        return False
    shape = step.results[0].shape
    return all(value in uses.activations and value.shape == shape for value in step.operands)


class _Held(NamedTuple):
    """The token and the output of a layer that each entry of a value holds, and their factor."""

    tokens: np.ndarray
    outputs: np.ndarray
    scale: float


class _OutputTracer:
    """Follows the result of a branch's last layer through moves, biases and known factors."""

    def __init__(self, uses: ParameterUses, branch: ResidualBranch) -> None:
        self._uses = uses
        self._branch = branch
        self._readers: set[Step] = set()  # Those that do anything else with it.

    def run(self) -> OutputProjection | Step | None:
        branch = self._branch
        layer = branch.layer
        if layer.kind != "dense" or layer.step.scopes != branch.step.scopes:
            return None
        flow = self._uses.flow
        given: dict[Value, _Held | Step] = {layer.output: _own_labels(layer)}
        found = flow.forward(given, self._rule, lambda old, _: old)
        if self._readers != {branch.step} or not found.keys().isdisjoint(flow.program.outputs):
            return None
        if branch.output not in found or branch.output.aval.size != layer.output.aval.size:
            return None

        held = found[branch.output]
        if isinstance(held, Step):
            return held
        tokens = _numbered_axes(held.tokens, branch.output)
        outputs = _numbered_axes(held.outputs, branch.output)
        if tokens is None or outputs is None:  # As after a pixel shuffle.
            return None
        unit_axes = other_axes(branch.output.ndim, tokens + outputs)
        sign = -1 if branch.step.op.name == "sub" else 1
        return OutputProjection(sign * held.scale, unit_axes + tokens, outputs)

    def _rule(
        self, step: Step, operands: Sequence[_Held | Step | None]
    ) -> list[_Held | Step | None]:
        return [self._result(step, operands, result) for result in range(len(step.results))]

    def _result(
        self, step: Step, operands: Sequence[_Held | Step | None], result: int
    ) -> _Held | Step | None:
        """What a result holds of the layer's; or the step at which its entries were lost."""
        positions = [k for k in step.sources(result) if operands[k] is not None]
        if not positions or 0 in step.results[result].shape:
            return None
        others = [step.operands[k] for k in step.sources(result) if k not in positions]
        is_opaque = step.op.name in ("scan", "scatter")
        factor = None
        if self._uses.activations.isdisjoint(others):
            factor = 1.0 if is_opaque else self._factor(step, positions)
        if factor is None:
            self._readers.add(step)
            return None

        held: dict[int, _Held] = {}
        for position in positions:
            operand = operands[position]
            if not isinstance(operand, _Held):
                return operand
            held[position] = operand
        scales = {each.scale for each in held.values()}
        if is_opaque or len(scales) > 1:
            return step
        tokens = labels_of(step, {k: each.tokens for k, each in held.items()}, result)
        outputs = labels_of(step, {k: each.outputs for k, each in held.items()}, result)
        if tokens is None or outputs is None:
            return step
        return _Held(tokens, outputs, factor * scales.pop())

    def _factor(self, step: Step, positions: Sequence[int]) -> float | None:
        """What a step multiplies these operands by, if it is affine in them with a known slope."""
        if step.preserves_values:
            return 1.0
        if len(positions) > 1:
            return None
        name = step.op.name
        position = positions[0]
        if name == "neg" or (name == "sub" and position == 1):
            return -1.0
        if name in SUMS:
            return 1.0
        if name == "mul" or (name == "div" and position == 0):
            number = self._uses.flow.constants.scalar(step.operands[1 - position])
            if not number or not np.isfinite(number):
                return None
            return number if name == "mul" else 1 / number
        return None


def _own_labels(layer: LinearLayer) -> _Held:
    """A matmul's result has the free axes of its right operand last."""
    shape = layer.output.shape
    left = matrix_axes(layer.op, 0)
    first_right = len(left.stack) + len(left.outputs)
    if layer.operand == 1:
        outputs = tuple(range(first_right, len(shape)))
    else:
        outputs = tuple(range(len(left.stack), first_right))
    tokens = other_axes(len(shape), outputs)
    return _Held(numbering(shape, tokens), numbering(shape, outputs), 1.0)


def _numbered_axes(labels: np.ndarray, value: Value) -> tuple[int, ...] | None:
    """The axes, slowest first, over which the labels are the flat index, if they are one."""
    labels = compact(labels)
    varying = [axis for axis, size in enumerate(labels.shape) if size > 1]
    strides = {axis: labels.take(1, axis).flat[0] for axis in varying}
    axes = tuple(sorted(varying, key=lambda axis: -strides[axis]))
    return axes if np.array_equal(labels, numbering(value.shape, axes)) else None
