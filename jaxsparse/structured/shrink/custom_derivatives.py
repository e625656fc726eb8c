"""Keeping the `custom_jvp` or `custom_vjp` of a function that has lost channels."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.ir.coupling.slices import channel_flow
from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.load import ALL_BUT_REMAT, load
from jaxsparse.ir.program import Op, Program, Value
from jaxsparse.ir.signature import Flags
from jaxsparse.structured.obstacles import RewriteWarning
from jaxsparse.structured.shrink.liveness import Liveness, Zeros
from jaxsparse.structured.shrink.partial_array import PartialArray, Parts, partial_arrays
from jaxsparse.structured.shrink.parts import Part, Slices, count_missing, whole

PACKING_SCOPE = "jaxsparse_pack_flags"
"""The `jax.named_scope` in which a rule packs flags that it unpacks for the same entries again."""

ListFunction = Callable[..., list[Any]]


class _CutValue(NamedTuple):
    """An operand or a result of a rule, in the small model.

    Attributes:
        value: What it is in the full model.
        held: The part of it that is there.
        zeros: Those of the removed slices that are zero in the masked model too.
    """

    value: Value
    held: Part
    zeros: Slices

    def unknown(self, axis: int) -> np.ndarray | None:
        """The removed positions along an axis that the masked model has values for, if any."""
        held = self.held[axis]
        zeros = self.zeros[axis]
        if held is None:
            return None
        flags = ~held if zeros is None else ~held & ~zeros
        return flags if flags.any() else None

    def cotangent(self) -> "_CutValue":
        """It is zero where nothing reads the result. A channel that is zero itself may be read."""
        return self._replace(zeros=tuple(self.unknown(axis) for axis in range(len(self.held))))


class ShrunkDerivative:
    """A custom derivative for a call that has lost channels.

    The user's rule exists only for the shapes that it was traced with. So it is traced at those,
    and cut by the same analysis as any other program.

    Args:
        op: The call, at its full size.
        zeros: The zero slices of the program that it is in.
        held: The part that is there of each operand.
        wanted: The part that is computed of each result.
        run_shrunk: Runs the cut rule, which may have custom derivatives of its own.
    """

    def __init__(
        self,
        op: Op,
        zeros: Zeros,
        held: Sequence[Part],
        wanted: Parts,
        run_shrunk: Callable[[Liveness, Sequence[PartialArray | None]], list[Any]],
    ) -> None:
        self._op = op
        self._run_shrunk = run_shrunk
        self._operands = []
        self._operand_has_tangent = []
        closed_over = op.params.get("num_consts", 0)
        for position, (value, part) in enumerate(zip(op.inputs, held, strict=True)):
            self._operands.append(_cut_value(value, part, zeros))
            self._operand_has_tangent.append(position >= closed_over and value.is_inexact)

        self._results = []  # Only those that have a tangent.
        self._result_has_tangent = []
        for value, result_part in zip(op.outputs, wanted, strict=True):
            self._result_has_tangent.append(result_part is not None and value.is_inexact)
            if result_part is not None and value.is_inexact:
                self._results.append(_cut_value(value, result_part, zeros))

    def with_jvp(self, function: ListFunction) -> ListFunction:
        """The shrunk function, with the shrunk rule as its `custom_jvp`."""

        def pushforward(primals: list[Any], tangents: list[Any]) -> list[Any]:
            _, result_tangents = jax.jvp(self._full(primals), [self._varied(primals)], [tangents])
            return result_tangents

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            sources = self._varied(self._operands)
            program = self._trace(pushforward, sources)
            if _reads_removed(_without_packing(program), self._operands + sources, self._results):
                self._warn_of_mixing()
            found = self._run(program, primals, self._varied(tangents), sources, self._results)
            results = wrapped(*primals)
            no_tangents = [_float0_like(result) for result in results]
            return results, _merge(no_tangents, found, self._result_has_tangent)

        wrapped = jax.custom_jvp(function)
        wrapped.defjvp(rule)
        return wrapped

    def with_vjp(self, function: ListFunction) -> ListFunction:
        """The shrunk function, with the shrunk rule as its `custom_vjp`."""

        def pullback(primals: list[Any], cotangents: list[Any]) -> list[Any]:
            _, vjp = jax.vjp(self._full(primals), self._varied(primals))
            (operand_cotangents,) = vjp(cotangents)
            return operand_cotangents

        def forward(*primals: Any) -> tuple[list[Any], Sequence[Any]]:
            return wrapped(*primals), primals

        def backward(primals: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            sources = [result.cotangent() for result in self._results]
            targets = self._varied(self._operands)
            program = self._trace(pullback, sources)
            flow = _without_packing(program)
            reads_removed = _reads_removed(flow, self._operands + sources, targets)
            if reads_removed or _writes_removed(flow, self._operands, sources, targets):
                self._warn_of_mixing()
            vectors = list(compress(cotangents, self._result_has_tangent))
            found = self._run(program, primals, vectors, sources, targets)
            return tuple(_merge([None] * len(primals), found, self._operand_has_tangent))

        wrapped = jax.custom_vjp(function)
        wrapped.defvjp(forward, backward)
        return wrapped

    def _varied(self, items: Sequence[Any]) -> list[Any]:
        """Of something for each operand, that of the operands with a tangent."""
        return list(compress(items, self._operand_has_tangent))

    def _full(self, primals: list[Any]) -> Callable[[list[Any]], list[Any]]:
        """The call at its full size, from the operands to the results that have tangents."""

        def call(varied: list[Any]) -> list[Any]:
            results = self._op.bind(*_merge(primals, varied, self._operand_has_tangent))
            return list(compress(results, self._result_has_tangent))

        return call

    def _trace(self, derivative: ListFunction, sources: Sequence[_CutValue]) -> Program:
        """The program of `derivative(primals, vectors)` at its full size."""
        primals = [operand.value.aval for operand in self._operands]
        vectors = [source.value.aval for source in sources]
        return drop_dead_code(load(jax.make_jaxpr(derivative)(primals, vectors), ALL_BUT_REMAT))

    def _run(
        self,
        program: Program,
        primals: Sequence[Any],
        vectors: Sequence[Any],
        sources: Sequence[_CutValue],
        targets: Sequence[_CutValue],
    ) -> list[Any]:
        """Runs that program on parts of the primals, and of the tangents or the cotangents."""
        # What a tangent or a cotangent has lost counts as zero. So do a weight's masked slices.
        zeros = [operand.zeros for operand in self._operands]
        zeros += [_removed_slices(source.held) for source in sources]
        zeros_by_input = dict(zip(program.inputs, zeros, strict=True))
        live = Liveness(channel_flow(program), zeros_by_input, [target.held for target in targets])
        held = [each.held for each in (*self._operands, *sources)]
        return self._run_shrunk(live, partial_arrays([*primals, *vectors], held))

    def _warn_of_mixing(self) -> None:
        warnings.warn(
            f"The derivative rule of the {self._op.name} at {self._op.source} may mix "
            "channels that stay with channels that were removed. It does without those, so its "
            "gradients can differ from the masked model's. Make the rule work channel by "
            "channel to avoid this.",
            RewriteWarning,
            stacklevel=1,
        )


def _cut_value(value: Value, held: Part, zeros: Zeros) -> _CutValue:
    removed_zeros: list[Flags] = []
    for zero, flags in zip(zeros.slices.get(value, whole(value)), held, strict=True):
        removed_zeros.append(None if zero is None or flags is None else zero & ~flags)
    return _CutValue(value, held, tuple(removed_zeros))


def _removed_slices(part: Part) -> Slices:
    return tuple(None if flags is None else ~flags for flags in part)


def _float0_like(result: Any) -> Any:
    return None if result is None else np.zeros(result.shape, jax.dtypes.float0)


def _merge(items: Sequence[Any], chosen: Sequence[Any], where: Sequence[bool]) -> list[Any]:
    """`items`, with the `chosen` ones in the places that `where` marks."""
    merged = list(items)
    for position, item in zip(np.flatnonzero(where), chosen, strict=True):
        merged[position] = item
    return merged


def _without_packing(rule: Program) -> Dataflow:
    """Flags that share a byte on their way to the backward pass only seem to mix their channels."""
    ops = tuple(op for op in rule.ops if PACKING_SCOPE not in op.name_stack)
    return channel_flow(dataclasses.replace(rule, ops=ops))


def _given_zeros(flow: Dataflow, inputs: Sequence[_CutValue]) -> dict[Value, Slices]:
    return {value: cut.zeros for value, cut in zip(flow.program.inputs, inputs, strict=True)}


def _needed(flow: Dataflow, inputs: Sequence[_CutValue], wanted: Parts) -> list[Part]:
    """The part of each input that these parts of the outputs need: `()` if there is none."""
    needed = Liveness(flow, _given_zeros(flow, inputs), wanted).needed
    return [needed.get(value, ()) for value in flow.program.inputs]


def _reads_removed(
    flow: Dataflow, inputs: Sequence[_CutValue], outputs: Sequence[_CutValue]
) -> bool:
    """Whether what stays of a rule's outputs needs entries that are neither held nor zero."""
    needed = _needed(flow, inputs, [cut.held for cut in outputs])
    for cut, part in zip(inputs, needed, strict=True):
        for axis, flags in enumerate(part):
            unknown = cut.unknown(axis)
            if unknown is not None and count_missing(flags, ~unknown):
                return True
    return False


def _writes_removed(
    flow: Dataflow,
    primals: Sequence[_CutValue],
    cotangents: Sequence[_CutValue],
    outputs: Sequence[_CutValue],
) -> bool:
    """Whether a cotangent that stays reaches a removed channel, which would have passed it on."""
    inputs = [*primals, *cotangents]
    zeros = Zeros(flow, _given_zeros(flow, inputs)).slices
    for position, (value, output) in enumerate(zip(flow.program.outputs, outputs, strict=True)):
        for axis, written_zero in enumerate(zeros.get(value, whole(value))):
            unknown = output.unknown(axis)
            if unknown is None or (written_zero is not None and written_zero[unknown].all()):
                continue
            wanted: list[Part | None] = [None] * len(outputs)
            wanted[position] = (*output.held[:axis], unknown, *output.held[axis + 1 :])
            needed = _needed(flow, inputs, wanted)[len(primals) :]
            for cotangent, part in zip(cotangents, needed, strict=True):
                if part and all(map(_overlap, cotangent.held, part)):
                    return True
    return False


def _overlap(first: Flags, second: Flags) -> bool:
    return first is None or second is None or bool((first & second).any())
