"""Custom derivative rules for calls that have lost channels."""

import copy
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np

from jaxsparse.ir.dataflow import INLINED, Flow
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.loading import load
from jaxsparse.ir.program import Call, Value
from jaxsparse.structured.liveness import Liveness, Part, count_missing, whole
from jaxsparse.structured.obstacles import RewriteWarning
from jaxsparse.structured.pieces import Parts, Piece, pieces
from jaxsparse.structured.zeros import Slices

PACKING_SCOPE = "jaxsparse_pack_flags"
"""The `jax.named_scope` in which a rule packs flags that it unpacks for the same entries again."""

Replay = Callable[[Liveness, Sequence[Piece | None]], list[Any]]


class CutRule:
    """A custom derivative for a call that has lost channels.

    The user's rule exists only for the shapes that it was traced with. So it is traced at those,
    and cut by the same analysis as any other program.
    """

    def __init__(
        self, live: Liveness, op: Call, held: list[Part], wanted: Parts, replay: Replay
    ) -> None:
        self._live, self._op, self._held, self._replay = live, op, held, replay
        closed_over = op.params.get("num_consts", 0)
        self._varied = [k >= closed_over and v.is_inexact for k, v in enumerate(op.inputs)]
        self._varying = [
            part is not None and value.is_inexact
            for part, value in zip(wanted, op.outputs, strict=True)
        ]
        self._input_parts = list(compress(held, self._varied))
        self._output_parts = [part or () for part in compress(wanted, self._varying)]

    def with_jvp(self, function: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        def pushforward(primals: list[Any], tangents: list[Any]) -> list[Any]:
            varied = list(compress(primals, self._varied))
            return jax.jvp(self._original(primals), [varied], [tangents])[1]

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            given = pieces(list(compress(tangents, self._varied)), self._input_parts)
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
            given = pieces(list(compress(cotangents, self._varying)), self._output_parts)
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
        return self._replay(live, pieces(primals, self._held) + vectors)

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
    """Flags that share a byte on their way to the backward pass only seem to mix their channels."""
    flow = copy.copy(flow)
    flow.steps = [step for step in flow.steps if PACKING_SCOPE not in step.scope]
    return flow


def _merge(items: Sequence[Any], chosen: Sequence[Any], where: Sequence[bool]) -> list[Any]:
    """`items`, with the `chosen` ones in the places that `where` marks."""
    supply = iter(chosen)
    return [next(supply) if marked else item for item, marked in zip(items, where, strict=True)]
