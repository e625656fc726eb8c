"""Dead-code elimination, inside calls, loops and branches too."""

from collections.abc import Sequence
from itertools import compress

from jaxsparse.ir import compat
from jaxsparse.ir.load import reload
from jaxsparse.ir.program import Call, Cond, Op, Program, Value, While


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
    return _pruned(program, program.outputs, keep_effects)


def _pruned(program: Program, outputs: tuple[Value, ...], keep_effects: bool) -> Program:
    """The program of some outputs; the very same object if nothing is dead."""
    given = set(program.inputs)
    needed = set(outputs)

    def has_to_run(op: Op) -> bool:
        refs = (value for value in op.inputs if compat.is_ref(value.aval))
        return keep_effects or any(v in needed or v in given or v.is_constant for v in refs)

    live = []
    for op in reversed(program.ops):
        used = [value in needed and value not in given for value in op.outputs]
        if any(used) or (compat.has_effects(op.eqn) and has_to_run(op)):
            live.append(_trimmed(op, used, keep_effects) if op.bodies else op)
            needed.update(live[-1].inputs)
    ops = tuple(reversed(live))
    same = ops == program.ops and outputs == program.outputs
    return program if same else Program(program.inputs, ops, outputs)


def _trimmed(op: Op, used: list[bool], keep_effects: bool) -> Op:
    if isinstance(op, Call) and not op.has_custom_derivative:
        return _trimmed_call(op, used, keep_effects)
    if isinstance(op, Call) and op.traced_as:  # Its derivative rule has all operands and results.
        return op.edit(bodies=(_pruned(op.bodies[0], op.bodies[0].outputs, keep_effects),))
    if op.name == "shard_map" or not all(used):
        eqn = compat.trim(op.eqn, used)
        return op if eqn is op.eqn else reload(op, eqn)
    return op


def _trimmed_call(op: Call, used: list[bool], keep_effects: bool) -> Call:
    # Whether a print in there happens depends on the data, so it is part of what was asked for.
    keep_effects = keep_effects or isinstance(op, Cond | While)

    def prune(body: Program, wanted: Sequence[bool]) -> Program:
        outputs = tuple(compress(body.outputs, wanted)) if body in op.branches else body.outputs
        return _pruned(body, outputs, keep_effects)

    carried, ys = op.split_outputs(used)
    while True:
        bodies = tuple(prune(body, carried + ys) for body in op.bodies)
        read = list(map(any, zip(*(body.used_inputs for body in bodies), strict=True)))
        consts, carry, xs = op.split_inputs(read)
        # A carry that one step reads is an output that the step before has to compute.
        wider = [a or b for a, b in zip(carried, carry, strict=True)]
        if wider == carried:
            break
        carried = wider
    kept = [True, *consts[1:]] if isinstance(op, Cond) else consts + carried + xs
    if bodies == op.bodies and all(kept):
        return op
    return op.edit(
        bodies=tuple(Program(tuple(compress(b.inputs, kept)), b.ops, b.outputs) for b in bodies),
        inputs=tuple(compress(op.inputs, kept)),
        outputs=tuple(compress(op.outputs, carried + ys)),
        num_carry=sum(carried),
        num_xs=sum(xs),
    )
