"""A program as one flat list of steps with signatures, however deeply its calls and loops nest.

The boundary of a call, a loop or a branch becomes steps that merely pass a value on, so the
analyses need to know nothing of control flow.
"""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence

from jaxsparse.ir import compat
from jaxsparse.ir.primitives import signature_of, unknown
from jaxsparse.ir.program import Call, Op, Program, Scan, Value
from jaxsparse.ir.signatures import Axes, Signature, fixed, free
from jaxsparse.ir.slices import as_plain_slices

INLINED = compat.PLAIN_CALLS - {"remat2"}
"""The calls that a rewritten program loses. It keeps `remat`, to save memory in fine-tuning."""


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """An operation, or one value's crossing of the boundary of the nested operation `op`."""

    op: Op
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    signature: Signature
    is_crossing: bool = False

    def reads(self) -> Iterator[tuple[Value, Axes]]:
        return zip(self.operands, self.signature.operands, strict=True)

    def writes(self) -> Iterator[tuple[Value, Axes]]:
        return zip(self.results, self.signature.results, strict=True)

    @property
    def scope(self) -> str:
        """The names of the layers and transformations round it."""
        return str(self.op.eqn.source_info.name_stack)

    @functools.cached_property
    def place(self) -> str:
        """Where the user can find it: the primitive, the layer's name if any, and the line."""
        line = self.op.source.rpartition(os.sep)[2]
        return f"{self.op.name}{f' in {self.scope}' if self.scope else ''} at {line}"


class Flow:
    """The steps of a program.

    Attributes:
        program: The program, with a body of its own for every call: two calls of one function
            seldom keep the same channels. Its inputs are those of the program given.
        steps: In execution order, but that a loop's carry is read before it is written.
        step_of: The step of each operation that is not opened up.
    """

    def __init__(self, program: Program) -> None:
        self.program = _unshared(program, {value: value for value in program.inputs})
        self.steps = list(_steps(self.program))
        self.step_of = {step.op: step for step in self.steps if not step.is_crossing}

    @functools.cached_property
    def readers(self) -> dict[Value, list[tuple[Step, int]]]:
        """The steps that read each value, with its position among their operands."""
        readers: dict[Value, list[tuple[Step, int]]] = {}
        for step in self.steps:
            for position, value in enumerate(step.operands):
                readers.setdefault(value, []).append((step, position))
        return readers

    @functools.cached_property
    def writers(self) -> dict[Value, Step]:
        """The step that computes each value; inputs and constants have none."""
        return {value: step for step in self.steps for value in step.results}

    @property
    def has_loops(self) -> bool:
        return any(step.op.name in ("scan", "while") for step in self.steps)

    def independent_of(self, arguments: Iterable[Value]) -> set[Value]:
        """The values that are computed from the other inputs and from constants alone."""
        found = set(self.program.inputs).difference(arguments)
        found.update(value for value in self.readers if value.is_constant)
        for step in self.steps:
            if found.issuperset(step.operands):
                found.update(step.results)
        return found


def _unshared(program: Program, copies: dict[Value, Value]) -> Program:
    def copy(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(copies.setdefault(v, Value(v.aval, v.constant)) for v in values)

    inputs = copy(program.inputs)
    ops = tuple(
        dataclasses.replace(
            op,
            inputs=copy(op.inputs),
            outputs=copy(op.outputs),
            bodies=tuple(_unshared(body, {}) for body in op.bodies),
        )
        for traced in program.ops
        for op in as_plain_slices(traced, program)
    )
    return Program(inputs, ops, copy(program.outputs))


def _steps(program: Program) -> Iterator[Step]:
    for op in program.ops:
        if not op.bodies:
            yield Step(op, op.inputs, op.outputs, signature_of(op))
        elif not _can_open(op):
            yield Step(op, op.inputs, op.outputs, unknown(op.inputs, op.outputs))
        elif isinstance(op, Scan):
            yield from _scan_steps(op)
        elif op.name == "while":
            yield from _while_steps(op)
        else:
            yield from _call_steps(op)


def _can_open(op: Op) -> bool:
    if compat.has_effects(op.eqn) or any(compat.is_ref(value.aval) for value in op.inputs):
        return False
    if op.name == "while":  # Under `vmap`, each example has a condition of its own.
        return op.bodies[0].outputs[0].ndim == 0
    if op.name == "cond":
        return op.params.get("branches_platforms") is None
    return isinstance(op, Call)


def _crossing(op: Op, target: Value, sources: Sequence[Value], *control: Value) -> Step:
    """`target` is one of the `sources`, a slice of it or a stack of them, as `control` decides."""
    ndim = min(target.ndim, sources[0].ndim)
    shared = free(target.shape[target.ndim - ndim :])

    def axes(value: Value) -> Axes:
        return fixed(value.shape[: value.ndim - ndim]) + shared

    operands = (*map(axes, sources), *(() for _ in control))
    signature = Signature(operands, (axes(target),), "all", factors=range(len(sources)))
    return Step(op, (*sources, *control), (target,), signature, is_crossing=True)


def _crossings(
    op: Op, targets: Sequence[Value], *sources: Sequence[Value], control: Sequence[Value] = ()
) -> Iterator[Step]:
    for target, *alternatives in zip(targets, *sources, strict=True):
        yield _crossing(op, target, alternatives, *control)


def _call_steps(op: Op) -> Iterator[Step]:
    """A plain call, or the branches of a `cond`."""
    control = op.inputs[:1] if op.name == "cond" else ()
    for body in op.bodies:
        yield from _crossings(op, body.inputs, op.inputs[len(control) :])
        yield from _steps(body)
    yield from _crossings(op, op.outputs, *(body.outputs for body in op.bodies), control=control)


def _scan_steps(op: Scan) -> Iterator[Step]:
    consts, init, xs = op.split_inputs(op.inputs)
    inner_consts, carry, inner_xs = op.split_inputs(op.body.inputs)
    carried, ys = op.split_outputs(op.body.outputs)
    yield from _crossings(op, inner_consts + inner_xs, consts + xs)
    yield from _crossings(op, carry, init, carried)
    yield from _steps(op.body)
    yield from _crossings(op, op.outputs, carry + ys)


def _while_steps(op: Op) -> Iterator[Step]:
    test, body = op.bodies
    tested, read = op.params["cond_nconsts"], op.params["body_nconsts"]
    carry = body.inputs[read:]
    yield from _crossings(op, body.inputs[:read], op.inputs[tested : tested + read])
    yield from _crossings(op, carry, op.inputs[tested + read :], body.outputs)
    yield from _crossings(op, test.inputs, op.inputs[:tested] + carry)
    yield from _steps(test)
    yield from _steps(body)
    yield from _crossings(op, op.outputs, carry, control=test.outputs)
