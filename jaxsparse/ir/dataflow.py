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
from jaxsparse.ir.constants import Constants
from jaxsparse.ir.program import Call, Cond, Op, Program, Scan, Value, While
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


class _Worklist:
    """The steps that wait for a visit, each once, in execution order or against it."""

    def __init__(self, *, last_first: bool) -> None:
        self._sign = -1 if last_first else 1
        self._heap: list[int] = []
        self._waiting: dict[int, Step] = {}

    def __bool__(self) -> bool:
        return bool(self._heap)

    def add(self, steps: Iterable[Step]) -> None:
        for step in steps:
            priority = self._sign * step.number
            if priority not in self._waiting:
                self._waiting[priority] = step
                heapq.heappush(self._heap, priority)

    def pop(self) -> Step:
        return self._waiting.pop(heapq.heappop(self._heap))


def _propagate(
    given: Mapping[Value, Fact],
    visit: Callable[[Step, Mapping[Value, Fact]], Iterable[tuple[Value, Fact | None]]],
    join: Callable[[Fact, Fact], Fact],
    affected: Callable[[Value], list[Step]],
    worklist: _Worklist,
) -> dict[Value, Fact]:
    """Visits the steps that a new fact affects, until there is no new fact."""
    facts = dict(given)
    for value in given:
        worklist.add(affected(value))
    while worklist:
        for value, fact in visit(worklist.pop(), facts):
            if fact is None:
                continue
            old = facts.get(value)
            new = fact if old is None else join(old, fact)
            if new is not old:
                facts[value] = new
                worklist.add(affected(value))
    return facts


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
        self.program = program
        self._enters = enters
        self.steps: list[Step] = []
        self._add(program, ())
        self.writers = {value: step for step in self.steps for value in step.results}
        self.readers: dict[Value, list[tuple[Step, int]]] = {}
        for step in self.steps:
            for position, value in enumerate(step.operands):
                self.readers.setdefault(value, []).append((step, position))

    @functools.cached_property
    def constants(self) -> Constants:
        """What is known of the values before the program runs."""
        return Constants(self.program)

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
            known = [facts.get(value) for value in step.operands]
            return zip(step.results, rule(step, known), strict=False)

        def readers(value: Value) -> list[Step]:
            return [step for step, _ in self.readers.get(value, ())]

        return _propagate(given, visit, join, readers, _Worklist(last_first=False))

    def backward(
        self,
        given: Mapping[Value, Fact],
        rule: Callable[[Step, list[Fact | None]], Sequence[Fact | None]],
        join: Callable[[Fact, Fact], Fact] = _newer,
        roots: Iterable[Step] = (),
    ) -> dict[Value, Fact]:
        """The same from results to operands. The rule is called for the `roots` in any case."""

        def visit(step: Step, facts: Mapping[Value, Fact]) -> Iterable[tuple[Value, Fact | None]]:
            known = [facts.get(value) for value in step.results]
            return zip(step.operands, rule(step, known), strict=False)

        def writer(value: Value) -> list[Step]:
            return [self.writers[value]] if value in self.writers else []

        worklist = _Worklist(last_first=True)
        worklist.add(roots)
        return _propagate(given, visit, join, writer, worklist)

    def descendants(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that are computed from any of them."""

        def rule(step: Step, found: list[bool | None]) -> Sequence[bool | None]:
            if len(step.results) == 1:
                return [True]
            reached = []
            for result in range(len(step.results)):
                reached.append(any(found[k] for k in step.sources(result)) or None)
            return reached

        return set(self.forward(dict.fromkeys(values, True), rule))

    def ancestors(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that any of them is computed from."""
        given = dict.fromkeys(values, True)
        return set(self.backward(given, lambda step, _: [True] * len(step.operands)))

    def activations(self, args: Iterable[Value]) -> set[Value]:
        """The values that may differ from one call, or one step of a loop's state, to the next."""
        states = [step.results[0] for step in self.steps if step.is_loop_state]
        return self.descendants([*args, *states])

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
        ignored = _ignored_inputs(op)

        def cross(
            how: Crossing,
            targets: Sequence[Value],
            *sources: Sequence[Value],
            chosen_by: Sequence[Value] = (),
        ) -> None:
            """Adds a step for each target, which is the value in its place of some source."""
            for target, *alternatives in zip(targets, *sources, strict=True):
                if target not in ignored:
                    operands = (*alternatives, *chosen_by)
                    number = len(self.steps)
                    step = Step(number, op, scopes, operands, (target,), how, len(chosen_by))
                    self.steps.append(step)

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
        test = op.bodies[0].outputs if isinstance(op, While) else ()
        cross("exit", final, carry, chosen_by=test)
        inner_ys = [op.split_outputs(body.outputs)[1] for body in op.branches]
        index = op.inputs[:1] if isinstance(op, Cond) else ()
        cross("stack" if isinstance(op, Scan) else "exit", ys, *inner_ys, chosen_by=index)


def _ignored_inputs(op: Op) -> set[Value]:
    """The inputs that are only there for another body of a `cond` or a `while`."""
    if not isinstance(op, Cond | While):
        return set()
    unread: set[Value] = set()
    for body in op.bodies:
        unread.update(value for value in body.inputs if value not in body.values_read)
    _, carry, _ = op.split_inputs(op.bodies[-1].inputs)
    return unread.difference(carry)


def _crossing_signature(step: Step) -> Signature:
    """The result is one of the operands, a slice of it, a stack of them, or a device's shard."""
    (target,) = step.results
    count = len(step.operands) - step.control
    ndim = min(target.ndim, step.operands[0].ndim)
    shared = free(target.shape[target.ndim - ndim :])

    def subscripts(value: Value) -> Subscripts:
        """The shared axes come last, but for those that a shard has only a part of."""
        axes = list(fixed(value.shape))
        for place, axis in enumerate(shared, start=value.ndim - ndim):
            if axis.indices[0].size == value.shape[place]:
                axes[place] = axis
        return tuple(axes)

    operands = [subscripts(value) for value in step.operands[:count]]
    operands += [fixed(value.shape) for value in step.operands[count:]]
    shards = []
    for own, common in zip(reversed(operands[0]), reversed(shared), strict=False):
        if own is not common:
            shards.append(Link(own.indices, common.indices, None))
    result = subscripts(target)
    return Signature(tuple(operands), (result,), "all", range(count), links=lambda *_: shards)
