"""Rewriting a program to compute only the live channels of each value."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.load import ALL_BUT_REMAT, load
from jaxsparse.ir.program import Call, FlatFunction, Op, Program, Scan, Value
from jaxsparse.ir.rewrite import rewrite
from jaxsparse.ir.signature import Flags
from jaxsparse.structured.liveness import (
    Liveness,
    Part,
    Slices,
    count_missing,
    is_whole,
    shape_of,
    united,
    whole,
)
from jaxsparse.structured.obstacles import RewriteWarning
from jaxsparse.structured.shardings import bind_resized, with_whole_axis
from jaxsparse.structured.slices import channel_flow

Parts = Sequence[Part | None]
"""A part of each of some values, None for those that are dead."""


class PartialArray(NamedTuple):
    """An array, and which part of a value it is."""

    array: Any
    part: Part

    def take(self, wanted: Part | None) -> Any:
        """The wanted part, with zeros for what is not held; None if nothing is wanted."""
        if wanted is None:
            return None
        array = self.array
        for axis, (held, flags) in enumerate(zip(self.part, wanted, strict=True)):
            if held is not None or flags is not None:
                take = functools.partial(_take_along, axis=axis, held=held, wanted=flags)
                array = with_whole_axis(take, array, axis)
        return array


def partial_arrays(arrays: Sequence[Any], parts: Parts) -> list[PartialArray | None]:
    """Each array as that part of its value."""
    pairs = zip(arrays, parts, strict=True)
    return [None if part is None else PartialArray(array, part) for array, part in pairs]


def take(held: Sequence[PartialArray | None], parts: Parts) -> list[Any]:
    """That part of each array."""
    return [each and each.take(part) for each, part in zip(held, parts, strict=True)]


def _take_along(array: Any, axis: int, held: Flags, wanted: Flags) -> Any:
    size = array.shape[axis]
    places = np.arange(size) if held is None else np.where(held, held.cumsum() - 1, size)
    places = places if wanted is None else places[wanted]
    if (places == size).any():
        array = jnp.pad(array, [(0, int(k == axis)) for k in range(array.ndim)])
    start, stop = int(places[0]), int(places[-1]) + 1
    if np.array_equal(places, np.arange(start, stop)):
        is_all = stop - start == array.shape[axis]
        return array if is_all else lax.slice_in_dim(array, start, stop, axis=axis)
    return _gather(jnp.asarray(array), axis, places)


def _gather(array: jax.Array, axis: int, places: np.ndarray) -> jax.Array:
    sharding = jax.typeof(array).sharding
    explicit = {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}
    key = (slice(None),) * axis + (places.astype(np.int32),)
    return array.at[key].get(mode="promise_in_bounds", **explicit)


def run_shrunk(live: Liveness, inputs: Sequence[PartialArray | None]) -> list[Any]:
    """The wanted parts of the program's outputs, from parts of its inputs."""
    steps = {step.op: step for step in live.flow.steps if not step.crossing}

    def rule(op: Op) -> list[Op] | None:
        if op in steps:
            function = functools.partial(_apply, live, steps[op])
        elif isinstance(op, Call) and any(value in live.flow.writers for value in op.outputs):
            function = functools.partial(_apply_call, live, op)
        else:  # It is inside an operation that runs whole.
            return None
        return [op.replaced(lambda *arrays: function(_wrapped(op.inputs, arrays)))]

    return _run(rewrite(live.flow.program, rule), inputs, live.wanted)


def _wrapped(values: Sequence[Value], held: Sequence[Any]) -> list[PartialArray | None]:
    pairs = zip(values, held, strict=True)
    return [PartialArray(each, whole(v)) if v.is_constant else each for v, each in pairs]


def _run(program: Program, inputs: Sequence[PartialArray | None], wanted: Parts) -> list[Any]:
    outputs = _wrapped(program.outputs, program.run(*inputs))
    return take(outputs[: len(wanted)], wanted)


def _apply(live: Liveness, step: Step, operands: list[PartialArray | None]) -> Sequence[Any]:
    if step not in live.live_steps:
        return [None] * len(step.results)
    kept = live.live_steps[step]
    arrays = [array for array in take(operands, kept.operands) if array is not None]
    if step.kind == "product" and not arrays:
        (result,), (part,) = step.results, kept.results
        zeros = jnp.zeros(shape_of(part or whole(result), result.shape), result.dtype)
        return partial_arrays([zeros], [part])
    is_cut = any(flags is not None for flags in kept.live.values())
    changes = step.signature.resize(kept.size) if is_cut else {}
    bind = functools.partial(bind_resized, step.op, kept) if is_cut else step.op.bind
    return partial_arrays(bind(*arrays, **changes), kept.results)


def _apply_call(live: Liveness, op: Call, operands: list[PartialArray | None]) -> Sequence[Any]:
    """Runs any control flow, whose bodies are rewritten already."""
    if not any(value in live.needed for value in op.outputs):
        return [None] * len(op.outputs)

    def needed(*values: Value) -> Part | None:
        parts = [live.needed[value] for value in values if value in live.needed]
        return functools.reduce(united, parts) if parts else None

    def stacked(parts: Parts) -> list[Part | None]:
        return [None if part is None else (None, *part) for part in parts]

    held = list(map(needed, *(body.inputs for body in op.bodies)))
    held[:1] = [()] if op.name == "cond" else held[:1]
    consts, carry, xs = op.split_inputs(held)
    ys = list(map(needed, op.split_outputs(op.outputs)[1]))
    inner_ys = [y and y[1:] for y in ys] if isinstance(op, Scan) else ys

    def run(body: Program, *arrays: Any) -> list[Any]:
        wanted = carry + inner_ys if body in op.branches else [()]
        return _run(body, partial_arrays(arrays, held), wanted)

    bodies = [functools.partial(run, body) for body in op.bodies]
    if op.has_custom_derivative:
        function = _with_derivative(live, live.flow.writers[op.outputs[0]].op, held, ys, *bodies)
    else:
        function = op.around(*bodies)
    results = function(*take(operands, consts + carry + stacked(xs)))
    return partial_arrays(results, carry + (stacked(inner_ys) if isinstance(op, Scan) else ys))


def _with_derivative(
    live: Liveness, op: Op, held: Any, wanted: Parts, body: FlatFunction
) -> FlatFunction:
    if all(map(is_whole, held)) and all(part is None or is_whole(part) for part in wanted):
        return op.bind
    rule = _ShrunkDerivative(live, op, held, wanted)
    wrap = rule.with_jvp if op.name == "custom_jvp_call" else rule.with_vjp
    return wrap(lambda *arrays: list(body(*arrays)))


PACKING_SCOPE = "jaxsparse_pack_flags"
"""The `jax.named_scope` in which a rule packs flags that it unpacks for the same entries again."""


class _ShrunkDerivative:
    """A custom derivative for a call that has lost channels.

    The user's rule exists only for the shapes that it was traced with. So it is traced at those,
    and cut by the same analysis as any other program.
    """

    def __init__(self, live: Liveness, op: Op, held: list[Part], wanted: Parts) -> None:
        self._live, self._op, self._held = live, op, held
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
            given = partial_arrays(list(compress(tangents, self._varied)), self._input_parts)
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
            given = partial_arrays(list(compress(cotangents, self._varying)), self._output_parts)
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
        """Runs `derivative(primals, vectors)`, a function of whole arrays, on parts of them."""
        avals = ([value.aval for value in side] for side in (self._op.inputs, vector_values))
        program = drop_dead_code(load(jax.make_jaxpr(derivative)(*avals), ALL_BUT_REMAT))
        # What a tangent or a cotangent has lost is zero. So are the masked slices of a weight.
        masked = list(map(self._lost_zeros, self._op.inputs, self._held))
        lost = [tuple(None if f is None else ~f for f in vector.part) for vector in vectors]
        zeros = dict(zip(program.inputs, masked + lost, strict=True))
        live = Liveness(channel_flow(program), zeros, wanted)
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
        return run_shrunk(live, partial_arrays(primals, self._held) + vectors)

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


def _without_bit_packing(flow: Dataflow) -> Dataflow:
    """Flags that share a byte on their way to the backward pass only seem to mix their channels."""
    ops = tuple(op for op in flow.program.ops if PACKING_SCOPE not in op.name_stack)
    return channel_flow(dataclasses.replace(flow.program, ops=ops))


def _merge(items: Sequence[Any], chosen: Sequence[Any], where: Sequence[bool]) -> list[Any]:
    """`items`, with the `chosen` ones in the places that `where` marks."""
    supply = iter(chosen)
    return [next(supply) if marked else item for item, marked in zip(items, where, strict=True)]
