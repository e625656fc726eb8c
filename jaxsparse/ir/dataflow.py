"""Forward and backward propagation over a program, however deeply its control flow nests.

The program is laid out as one list of steps. The boundary of a call, a loop or a branch becomes
steps that merely pass a value on, so an analysis needs to know nothing of control flow.
"""

import dataclasses
import functools
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from jaxsparse.ir import primitives
from jaxsparse.ir.program import Call, Cond, Op, Program, Value, While
from jaxsparse.ir.signature import Link, Signature, Subscripts, fixed, free

Fact = TypeVar("Fact")

Crossing = Literal["enter", "slice", "carry", "exit", "stack"]
"""How a value passes a boundary: whole or sliced into a body, round a loop, out, or stacked."""


@dataclasses.dataclass(eq=False)
class Step:
    """An operation, or one value's crossing of the boundary of the nested operation `op`.

    Attributes:
        number: Its place among the steps.
        scopes: The nested operations round `op`, outermost first.
        control: How many of a crossing's last operands only choose among the others.
    """

    number: int
    op: Op
    scopes: tuple[Op, ...]
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    crossing: Crossing | None = None
    control: int = 0

    @functools.cached_property
    def signature(self) -> Signature:
        return _crossing_signature(self) if self.crossing else primitives.signature_of(self.op)

    @property
    def kind(self) -> primitives.Kind:
        if self.crossing is None:
            return primitives.kind_of(self.op)
        return "copy" if self.operands[0].shape == self.results[0].shape else "move"

    @property
    def preserves_values(self) -> bool:
        """Whether it only copies or moves entries. What a loop carries or emits is a new value."""
        return not self.is_loop_state if self.crossing else primitives.preserves_values(self.op)

    @property
    def is_loop_state(self) -> bool:
        """Whether its result is what a loop carries or emits."""
        return self.crossing in ("carry", "stack")

    def sources(self, result: int) -> Sequence[int]:
        """The positions of the operands that a result is computed from."""
        is_pairwise = len(self.results) > 1 and self.kind == "copy"
        return [result] if is_pairwise else range(len(self.operands))

    def reads(self) -> Iterator[tuple[Value, Subscripts]]:
        return zip(self.operands, self.signature.operands, strict=True)

    def writes(self) -> Iterator[tuple[Value, Subscripts]]:
        return zip(self.results, self.signature.results, strict=True)


def _newer(old: Any, new: Any) -> Any:
    return old if old == new else new


class Dataflow:
    """The steps of a program, and propagation over them.

    Args:
        program: What to analyse.
        enters: Whether to look inside a nested operation. If not, it is one unknown step.

    Attributes:
        steps: In execution order, but that a loop's carry is read before it is written.
        readers: The steps that read each value, with its position among their operands.
        writers: The step that computes each value; inputs and constants have none.
    """

    def __init__(self, program: Program, enters: Callable[[Op], bool] = lambda op: True) -> None:
        self.program, self._enters = program, enters
        self.steps: list[Step] = []
        self._add(program, ())
        self.writers = {value: step for step in self.steps for value in step.results}
        self.readers: dict[Value, list[tuple[Step, int]]] = {}
        for step in self.steps:
            for position, value in enumerate(step.operands):
                self.readers.setdefault(value, []).append((step, position))

    def forward(
        self,
        given: Mapping[Value, Fact],
        rule: Callable[[Step, list[Fact | None]], Sequence[Fact | None]],
        join: Callable[[Fact, Fact], Fact] = _newer,
    ) -> dict[Value, Fact]:
        """Spreads facts from some values to those that are computed from them, to a fixed point.

        Args:
            given: The facts to start from.
            rule: The facts of a step's results, from those of its operands. None stands for no
                fact. It is called only where some operand has one, and in a loop repeatedly.
            join: Combines a value's old and new fact. It returns the old one if nothing is new.
        """

        def visit(step: Step, facts: Mapping[Value, Fact]) -> Iterable[tuple[Value, Fact | None]]:
            return zip(step.results, rule(step, [*map(facts.get, step.operands)]), strict=False)

        def readers(value: Value) -> list[int]:
            return [step.number for step, _ in self.readers.get(value, ())]

        return self._propagate(given, visit, join, readers, ())

    def backward(
        self,
        given: Mapping[Value, Fact],
        rule: Callable[[Step, list[Fact | None]], Sequence[Fact | None]],
        join: Callable[[Fact, Fact], Fact] = _newer,
        roots: Iterable[Step] = (),
    ) -> dict[Value, Fact]:
        """The same from results to operands. The rule is called for the `roots` in any case."""

        def visit(step: Step, facts: Mapping[Value, Fact]) -> Iterable[tuple[Value, Fact | None]]:
            return zip(step.operands, rule(step, [*map(facts.get, step.results)]), strict=False)

        def writer(value: Value) -> list[int]:
            # Counted from the end, so that the last step comes first.
            return [~self.writers[value].number] if value in self.writers else []

        return self._propagate(given, visit, join, writer, (~step.number for step in roots))

    def _propagate(
        self,
        given: Mapping[Value, Fact],
        visit: Callable[[Step, Mapping[Value, Fact]], Iterable[tuple[Value, Fact | None]]],
        join: Callable[[Fact, Fact], Fact],
        affected: Callable[[Value], list[int]],
        roots: Iterable[int],
    ) -> dict[Value, Fact]:
        facts = dict(given)
        queued = {number for value in given for number in affected(value)}.union(roots)
        queue = sorted(queued)
        while queue:
            number = heapq.heappop(queue)
            queued.remove(number)
            for value, fact in visit(self.steps[max(number, ~number)], facts):
                old = facts.get(value)
                if fact is not None and (old is None or (fact := join(old, fact)) is not old):
                    facts[value] = fact
                    for other in affected(value):
                        if other not in queued:
                            queued.add(other)
                            heapq.heappush(queue, other)
        return facts

    def descendants(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that are computed from any of them."""

        def rule(step: Step, found: list[bool | None]) -> Sequence[bool | None]:
            if len(step.results) == 1:
                return [True]
            return [
                any(found[k] for k in step.sources(r)) or None for r in range(len(step.results))
            ]

        return set(self.forward(dict.fromkeys(values, True), rule))

    def ancestors(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that any of them is computed from."""
        given = dict.fromkeys(values, True)
        return set(self.backward(given, lambda step, _: [True] * len(step.operands)))

    def activations(self, args: Iterable[Value]) -> set[Value]:
        """The values that may differ from one call, or one step of a loop's state, to the next."""
        return self.descendants([*args, *(s.results[0] for s in self.steps if s.is_loop_state)])

    def only_reader(self, value: Value) -> tuple[Step, int] | None:
        """The step that reads a value, and in which position, if nothing else does."""
        readers = self.readers.get(value, [])
        return readers[0] if len(readers) == 1 and value not in self.program.outputs else None

    def _add(self, program: Program, scopes: tuple[Op, ...]) -> None:
        for op in program.ops:
            if op.bodies and (isinstance(op, Call) or op.name == "shard_map") and self._enters(op):
                self._add_nested(op, scopes)
            else:
                self.steps.append(Step(len(self.steps), op, scopes, op.inputs, op.outputs))

    def _add_nested(self, op: Op, scopes: tuple[Op, ...]) -> None:
        def cross(how: Crossing, targets: Sequence[Value], *sources: Any, by: Any = ()) -> None:
            for target, *alternatives in zip(targets, *sources, strict=True):
                if target not in ignored:
                    fields = op, scopes, (*alternatives, *by), (target,), how, len(by)
                    self.steps.append(Step(len(self.steps), *fields))

        ignored = _ignored_inputs(op)
        if not isinstance(op, Call):
            cross("enter", op.bodies[0].inputs, op.inputs)
            self._add(op.bodies[0], (*scopes, op))
            cross("exit", op.outputs, op.bodies[0].outputs)
            return
        consts, init, xs = op.split_inputs(op.inputs)
        carried, _ = op.split_outputs(op.branches[0].outputs)
        for body in op.bodies:
            inner_consts, carry, inner_xs = op.split_inputs(body.inputs)
            cross("enter", inner_consts, consts)
            cross("slice", inner_xs, xs)
            cross("carry", carry, init, carried)
            self._add(body, (*scopes, op))
        final, ys = op.split_outputs(op.outputs)
        inner_ys = (op.split_outputs(body.outputs)[1] for body in op.branches)
        cross("exit", final, carry, by=op.bodies[0].outputs if isinstance(op, While) else ())
        index = op.inputs[:1] if isinstance(op, Cond) else ()
        cross("stack" if op.name == "scan" else "exit", ys, *inner_ys, by=index)


def _ignored_inputs(op: Op) -> set[Value]:
    """The inputs that are only there for another body of a `cond` or a `while`."""
    if not isinstance(op, Cond | While):
        return set()
    unread = {value for body in op.bodies for value in body.inputs if value not in body.values_read}
    return unread.difference(op.split_inputs(op.bodies[-1].inputs)[1])


def _crossing_signature(step: Step) -> Signature:
    """The result is one of the operands, a slice of it, a stack of them, or a device's shard."""
    (target,), count = step.results, len(step.operands) - step.control
    ndim = min(target.ndim, step.operands[0].ndim)
    shared = free(target.shape[target.ndim - ndim :])

    def subscripts(value: Value) -> Subscripts:
        own = fixed(value.shape)
        pairs = zip(own[value.ndim - ndim :], shared, strict=True)
        alike = (b if a.indices[0].size == b.indices[0].size else a for a, b in pairs)
        return (*own[: value.ndim - ndim], *alike)

    controls = (fixed(value.shape) for value in step.operands[count:])
    operands = (*map(subscripts, step.operands[:count]), *controls)
    pairs = zip(operands[0][::-1], shared[::-1], strict=False)
    shards = [Link(a.indices, b.indices, None) for a, b in pairs if a is not b]
    return Signature(operands, (subscripts(target),), "all", range(count), links=lambda *_: shards)
