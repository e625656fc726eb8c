"""Dead-code elimination, inside calls and loops too."""

import dataclasses
from collections.abc import Sequence
from itertools import compress
from typing import TypeVar

from jaxsparse.ir import compat
from jaxsparse.ir.loading import reload
from jaxsparse.ir.program import Call, Op, Program, Scan, Value

C = TypeVar("C", bound=Call)


def drop_dead_code(program: Program, *, keep_effects: bool = False) -> Program:
    """The program with only the operations that lie between its inputs and its outputs.

    Inputs and outputs stay as they are. An input may be a value that an operation computes, and
    then nothing above it is kept on its account. Writes to a mutable array are kept if the array
    is read later or comes from outside.

    Args:
        program: What to prune.
        keep_effects: Whether to keep prints and callbacks whose results nothing needs, with all
            that they read.
    """
    return _Eliminator(keep_effects).program(program, (True,) * len(program.outputs))


def used_inputs(program: Program) -> list[bool]:
    """For each input, whether an operation or an output reads it."""
    read = {value for op in program.ops for value in op.inputs}.union(program.outputs)
    return [value in read for value in program.inputs]


class _Eliminator:
    def __init__(self, keep_effects: bool) -> None:
        self._keep_effects = keep_effects
        self._done: dict[tuple[Program, tuple[bool, ...]], Program] = {}

    def program(self, program: Program, used: Sequence[bool]) -> Program:
        """The program with its used outputs alone; the very same object if nothing is dead."""
        key = program, tuple(used)
        if key not in self._done:
            outputs = tuple(compress(program.outputs, used))
            ops = self._live_ops(program, outputs)
            same = ops == program.ops and all(used)
            self._done[key] = program if same else Program(program.inputs, ops, outputs)
        return self._done[key]

    def _live_ops(self, program: Program, outputs: Sequence[Value]) -> tuple[Op, ...]:
        given = set(program.inputs)
        needed = set(outputs)
        live = []
        for op in reversed(program.ops):
            used = [value in needed and value not in given for value in op.outputs]
            if any(used) or self._acts(op, needed, given):
                kept = self._trim(op, used) if op.bodies else op
                needed.update(kept.inputs)
                live.append(kept)
        return tuple(reversed(live))

    def _acts(self, op: Op, needed: set[Value], given: set[Value]) -> bool:
        """Whether the operation has to run although none of its results is used."""
        if not compat.has_effects(op.eqn):
            return False
        refs = (value for value in op.inputs if compat.is_ref(value.aval))
        return self._keep_effects or any(v in needed or v in given or v.is_constant for v in refs)

    def _trim(self, op: Op, used: list[bool]) -> Op:
        if isinstance(op, Scan):
            return self._trim_scan(op, used)
        if isinstance(op, Call) and not op.has_custom_derivative:
            body = self.program(op.body, used)
            return _narrow(op, body, used_inputs(body), used)
        if op.name in ("cond", "while", "shard_map") or not all(used):
            eqn = compat.trim(op.eqn, used)
            return op if eqn is op.eqn else reload(op, eqn)
        return op

    def _trim_scan(self, op: Scan, used: list[bool]) -> Scan:
        # A carry that one step reads is an output that the step before has to compute.
        carried, ys = op.split_outputs(used)
        while True:
            body = self.program(op.body, carried + ys)
            consts, read, xs = op.split_inputs(used_inputs(body))
            wider = [a or b for a, b in zip(carried, read, strict=True)]
            if wider == carried:
                break
            carried = wider
        narrow = _narrow(op, body, consts + carried + xs, carried + ys)
        if narrow is op:
            return op
        return dataclasses.replace(narrow, num_consts=sum(consts), num_carry=sum(carried))


def _narrow(op: C, body: Program, inputs: list[bool], outputs: list[bool]) -> C:
    """The call round its pruned body, with only the chosen operands and results."""
    if body is op.body and all(inputs):
        return op
    body = Program(tuple(compress(body.inputs, inputs)), body.ops, body.outputs)
    return op.edit(body, tuple(compress(op.inputs, inputs)), tuple(compress(op.outputs, outputs)))
