"""Running a program on only those parts of its values that are needed."""

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.graph import compat
from jaxsparse.graph.dead_code import drop_dead_code
from jaxsparse.graph.loading import load
from jaxsparse.graph.program import Call, Op, Program, Scan, Value
from jaxsparse.graph.rewrites.flow import INLINED, Flow
from jaxsparse.graph.rewrites.liveness import Liveness, Part, count_missing, is_whole, whole
from jaxsparse.graph.rewrites.obstacles import RewriteWarning
from jaxsparse.graph.rewrites.pieces import Piece
from jaxsparse.graph.rewrites.zeros import Slices

Parts = Sequence[Part | None]
"""A part of each of some values, None for those that are dead."""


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
    return _take(read(program.outputs), wanted)


def _take(pieces: Sequence[Piece | None], parts: Parts) -> list[Any]:
    return [piece and piece.take(part) for piece, part in zip(pieces, parts, strict=True)]


def _pieces(arrays: Sequence[Any], parts: Parts) -> list[Piece | None]:
    pairs = zip(arrays, parts, strict=True)
    return [None if part is None else Piece(array, part) for array, part in pairs]


def _needed(live: Liveness, values: Sequence[Value]) -> list[Part | None]:
    return [live.needed.get(value) for value in values]


def _apply(live: Liveness, op: Op, operands: list[Piece | None]) -> list[Piece | None]:
    """The results of one operation; none at all if it is dead."""
    step = live.flow.step_of.get(op)
    if step is not None:
        cut = live.cuts.get(step)
        if cut is None:
            return []
        arrays = [array for array in _take(operands, cut.operands) if array is not None]
        is_cut = any(flags is not None for flags in cut.live.values())
        changes = step.signature.resize(cut.size) if is_cut else {}
        return _pieces(op.bind(*arrays, **changes), cut.results)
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
    return lambda *arrays: _run(live, body, _pieces(arrays, _needed(live, body.inputs)), wanted)


def _call(live: Liveness, op: Call, operands: list[Piece | None]) -> list[Piece | None]:
    wanted = _needed(live, op.outputs)
    arrays = _take(operands, _needed(live, op.body.inputs))
    return _pieces(op.around(_body(live, op.body, wanted))(*arrays), wanted)


def _cond(live: Liveness, op: Op, operands: list[Piece | None]) -> list[Piece | None]:
    wanted = _needed(live, op.outputs)
    branches = [functools.partial(_run, live, body, operands[1:], wanted) for body in op.bodies]
    return _pieces(lax.switch(*_take(operands[:1], [()]), branches), wanted)


def _scan(live: Liveness, op: Scan, operands: list[Piece | None]) -> list[Piece | None]:
    consts, carry, xs = op.split_inputs(_needed(live, op.body.inputs))
    ys = [None if y is None else y[1:] for y in op.split_outputs(_needed(live, op.outputs))[1]]

    def stacked(parts: Parts) -> list[Part | None]:
        return [None if part is None else (None, *part) for part in parts]

    arrays = _take(operands, consts + carry + stacked(xs))
    return _pieces(op.around(_body(live, op.body, carry + ys))(*arrays), carry + stacked(ys))


def _while(live: Liveness, op: Op, operands: list[Piece | None]) -> list[Piece | None]:
    test, body = op.bodies
    tested, read = op.params["cond_nconsts"], op.params["body_nconsts"]
    carry = _needed(live, body.inputs[read:])
    arrays = lax.while_loop(
        lambda state: _run(live, test, operands[:tested] + _pieces(state, carry), [()])[0],
        lambda state: _run(live, body, operands[tested:][:read] + _pieces(state, carry), carry),
        _take(operands[tested + read :], carry),
    )
    return _pieces(arrays, carry)


def _custom(live: Liveness, op: Call, operands: list[Piece | None]) -> list[Piece | None]:
    held, wanted = [live.needed[value] for value in op.body.inputs], _needed(live, op.outputs)
    arrays = _take(operands, held)
    if all(map(is_whole, held)) and all(part is None or is_whole(part) for part in wanted):
        return _pieces(op.bind(*arrays), wanted)
    rule = _Rule(live, op, held, wanted)
    function = _body(live, op.body, wanted)
    wrapped = rule.with_jvp(function) if op.name == "custom_jvp_call" else rule.with_vjp(function)
    return _pieces(wrapped(*arrays), wanted)


class _Rule:
    """A custom derivative for a call that has lost channels.

    The user's rule exists only for the shapes that it was traced with. So it is traced at those,
    and cut by the same analysis as any other program.
    """

    def __init__(self, live: Liveness, op: Call, held: list[Part], wanted: Parts) -> None:
        self._live, self._op, self._held = live, op, held
        closed_over = op.params.get("num_consts", 0)
        self._varied = [k >= closed_over and _is_inexact(v) for k, v in enumerate(op.inputs)]
        self._varying = [
            part is not None and _is_inexact(value)
            for part, value in zip(wanted, op.outputs, strict=True)
        ]
        self._input_parts = list(compress(held, self._varied))
        self._output_parts = [part or () for part in compress(wanted, self._varying)]

    def with_jvp(self, function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        def pushforward(primals: list[Any], tangents: list[Any]) -> list[Any]:
            varied = list(compress(primals, self._varied))
            return jax.jvp(self._original(primals), [varied], [tangents])[1]

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            given = _pieces(list(compress(tangents, self._varied)), self._input_parts)
            values = list(compress(self._op.inputs, self._varied))
            found = self._run(pushforward, primals, given, values, self._output_parts)
            results = wrapped(*primals)
            blank = [r if r is None else np.zeros(r.shape, jax.dtypes.float0) for r in results]
            return results, _merge(blank, found, self._varying)

        wrapped = jax.custom_jvp(function)
        wrapped.defjvp(rule)
        return wrapped

    def with_vjp(self, function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        def pullback(primals: list[Any], cotangents: list[Any]) -> list[Any]:
            varied = list(compress(primals, self._varied))
            return jax.vjp(self._original(primals), varied)[1](cotangents)[0]

        def backward(primals: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            given = _pieces(list(compress(cotangents, self._varying)), self._output_parts)
            values = list(compress(self._op.outputs, self._varying))
            found = self._run(pullback, primals, given, values, self._input_parts)
            return tuple(_merge([None] * len(primals), found, self._varied))

        wrapped = jax.custom_vjp(function)
        wrapped.defvjp(lambda *primals: (wrapped(*primals), primals), backward)
        return wrapped

    def _original(self, primals: list[Any]) -> Callable[[list[Any]], list[Any]]:
        """The call at its full size, from the operands to the results that have derivatives."""
        return lambda varied: list(
            compress(self._op.bind(*_merge(primals, varied, self._varied)), self._varying)
        )

    def _run(
        self,
        derivative: Callable[[list[Any], list[Any]], list[Any]],
        primals: Sequence[Any],
        vectors: list[Any],
        vector_values: list[Value],
        wanted: list[Part],
    ) -> list[Any]:
        """Runs `derivative(primals, vectors)`, a function of whole arrays, on pieces of them."""
        avals = ([value.aval for value in side] for side in (self._op.inputs, vector_values))
        program = drop_dead_code(load(jax.make_jaxpr(derivative)(*avals), INLINED))
        # What a tangent or a cotangent has lost is zero. So are the masked slices of a weight.
        masked = list(map(self._lost_zeros, self._op.inputs, self._held))
        lost = [tuple(None if f is None else ~f for f in vector.part) for vector in vectors]
        zeros = dict(zip(program.inputs, masked + lost, strict=True))
        live = Liveness(Flow(program), zeros, wanted)
        if self._reads_lost(live, masked) and self._reads_lost(
            Liveness(_without_bit_packing(live.flow), zeros, wanted), masked
        ):
            warnings.warn(
                f"The derivative rule of the {self._op.name} at {self._op.source} may read "
                "channels that were removed. It gets zeros for them, so its gradients can differ "
                "from the masked model's. Make the rule work channel by channel to avoid this.",
                RewriteWarning,
                stacklevel=1,
            )
        return replay(live, _pieces(primals, self._held) + vectors)

    def _lost_zeros(self, value: Value, held: Part) -> Slices:
        zeros = self._live.zeros.slices.get(value, whole(value))
        pairs = zip(zeros, held, strict=True)
        return tuple(None if z is None or f is None else z & ~f for z, f in pairs)

    def _reads_lost(self, live: Liveness, masked: list[Slices]) -> bool:
        """Whether the rule needs entries of an operand that are neither held nor known as zero."""
        return any(
            count_missing(needed, held if held is None or zero is None else held | zero)
            for value, part, zeros in zip(
                live.flow.program.inputs, self._held, masked, strict=False
            )
            for needed, held, zero in zip(live.needed.get(value, ()), part, zeros, strict=False)
        )


def _without_bit_packing(flow: Flow) -> Flow:
    """Flags that a rule packs into bytes and unpacks again only seem to mix their channels."""
    flow = copy.copy(flow)
    flow.steps = [step for step in flow.steps if step.op.name != "shift_left"]
    return flow


def _is_inexact(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _merge(items: Sequence[Any], chosen: Sequence[Any], where: Sequence[bool]) -> list[Any]:
    """`items`, with the `chosen` ones in the places that `where` marks."""
    supply = iter(chosen)
    return [next(supply) if marked else item for item, marked in zip(items, where, strict=True)]
