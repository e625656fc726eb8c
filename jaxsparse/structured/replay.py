"""Running a program on only those parts of its values that are needed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from jaxsparse.ir import compat
from jaxsparse.ir.program import Call, Op, Program, Scan, Value
from jaxsparse.structured.derivatives import CutRule
from jaxsparse.structured.liveness import Liveness, Part, is_whole, whole
from jaxsparse.structured.pieces import Parts, Piece, pieces, take


def replay(live: Liveness, inputs: Sequence[Piece | None]) -> list[Any]:
    """The wanted parts of the program's outputs."""
    return _run(live, live.flow.program, inputs, live.wanted)


def _run(
    live: Liveness, program: Program, inputs: Sequence[Piece | None], wanted: Parts
) -> list[Any]:
    known = dict(zip(program.inputs, inputs, strict=True))

    def read(values: Sequence[Value]) -> list[Piece | None]:
        return [Piece(v.constant, whole(v)) if v.is_constant else known.get(v) for v in values]

    for op in program.ops:
        known.update(zip(op.outputs, _apply(live, op, read(op.inputs)), strict=False))
    return take(read(program.outputs), wanted)


def _needed(live: Liveness, values: Sequence[Value]) -> list[Part | None]:
    return [live.needed.get(value) for value in values]


def _apply(live: Liveness, op: Op, operands: list[Piece | None]) -> list[Piece | None]:
    """The results of one operation; none at all if it is dead."""
    step = live.flow.step_of.get(op)
    if step is not None:
        cut = live.cuts.get(step)
        if cut is None:
            return []
        arrays = [array for array in take(operands, cut.operands) if array is not None]
        is_cut = any(flags is not None for flags in cut.live.values())
        changes = step.signature.resize(cut.size) if is_cut else {}
        return pieces(op.bind(*arrays, **changes), cut.results)
    if not any(value in live.needed for value in op.outputs):
        return []
    with compat.replaying(op.eqn):
        if isinstance(op, Scan):
            return _scan(live, op, operands)
        if isinstance(op, Call):
            return (_custom if op.has_custom_derivative else _call)(live, op, operands)
        return (_cond if op.name == "cond" else _while)(live, op, operands)


def _body(live: Liveness, body: Program, wanted: Parts) -> Callable[..., list[Any]]:
    """A body as a function of the needed part of each of its inputs."""
    return lambda *arrays: _run(live, body, pieces(arrays, _needed(live, body.inputs)), wanted)


def _call(live: Liveness, op: Call, operands: list[Piece | None]) -> list[Piece | None]:
    wanted = _needed(live, op.outputs)
    arrays = take(operands, _needed(live, op.body.inputs))
    return pieces(op.around(_body(live, op.body, wanted))(*arrays), wanted)


def _cond(live: Liveness, op: Op, operands: list[Piece | None]) -> list[Piece | None]:
    wanted = _needed(live, op.outputs)
    branches = [functools.partial(_run, live, body, operands[1:], wanted) for body in op.bodies]
    return pieces(lax.switch(*take(operands[:1], [()]), branches), wanted)


def _scan(live: Liveness, op: Scan, operands: list[Piece | None]) -> list[Piece | None]:
    consts, carry, xs = op.split_inputs(_needed(live, op.body.inputs))
    ys = [None if y is None else y[1:] for y in op.split_outputs(_needed(live, op.outputs))[1]]

    def stacked(parts: Parts) -> list[Part | None]:
        return [None if part is None else (None, *part) for part in parts]

    arrays = take(operands, consts + carry + stacked(xs))
    return pieces(op.around(_body(live, op.body, carry + ys))(*arrays), carry + stacked(ys))


def _while(live: Liveness, op: Op, operands: list[Piece | None]) -> list[Piece | None]:
    test, body = op.bodies
    tested, read = op.params["cond_nconsts"], op.params["body_nconsts"]
    carry = _needed(live, body.inputs[read:])
    arrays = lax.while_loop(
        lambda state: _run(live, test, operands[:tested] + pieces(state, carry), [()])[0],
        lambda state: _run(live, body, operands[tested:][:read] + pieces(state, carry), carry),
        take(operands[tested + read :], carry),
    )
    return pieces(arrays, carry)


def _custom(live: Liveness, op: Call, operands: list[Piece | None]) -> list[Piece | None]:
    held, wanted = [live.needed[value] for value in op.body.inputs], _needed(live, op.outputs)
    arrays = take(operands, held)
    if all(map(is_whole, held)) and all(part is None or is_whole(part) for part in wanted):
        return pieces(op.bind(*arrays), wanted)
    rule = CutRule(live, op, held, wanted, replay)
    function = _body(live, op.body, wanted)
    wrapped = rule.with_jvp(function) if op.name == "custom_jvp_call" else rule.with_vjp(function)
    return pieces(wrapped(*arrays), wanted)
