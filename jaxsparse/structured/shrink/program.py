"""Rewriting a program to compute only the live channels of each value."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.program import Call, Cond, FlatFunction, Op, Program, Scan, Value
from jaxsparse.ir.rewrite import rewrite
from jaxsparse.structured.shrink.custom_derivatives import ShrunkDerivative
from jaxsparse.structured.shrink.liveness import Liveness
from jaxsparse.structured.shrink.partial_array import (
    PartialArray,
    Parts,
    partial_arrays,
    take_parts,
)
from jaxsparse.structured.shrink.parts import Part, is_whole, shape_of, united, whole
from jaxsparse.structured.shrink.shardings import bind_resized


def run_shrunk(live: Liveness, inputs: Sequence[PartialArray | None]) -> list[Any]:
    """The wanted parts of the program's outputs, from parts of its inputs.

    Every operation is replaced by one that takes and returns `PartialArray`s.
    """
    steps = {step.op: step for step in live.flow.steps if not step.crossing}

    def rule(op: Op) -> list[Op] | None:
        if op in steps:
            apply = functools.partial(_apply_step, live, steps[op])
        elif isinstance(op, Call) and any(value in live.flow.writers for value in op.outputs):
            apply = functools.partial(_apply_call, live, op)
        else:  # It is inside an operation that runs whole.
            return None
        return [op.replaced(lambda *arrays: apply(_wrap_constants(op.inputs, arrays)))]

    return _run(rewrite(live.flow.program, rule), inputs, live.wanted)


def _wrap_constants(values: Sequence[Value], arrays: Sequence[Any]) -> list[PartialArray | None]:
    pairs = zip(values, arrays, strict=True)
    return [PartialArray(x, whole(value)) if value.is_constant else x for value, x in pairs]


def _run(program: Program, inputs: Sequence[PartialArray | None], wanted: Parts) -> list[Any]:
    outputs = _wrap_constants(program.outputs, program.run(*inputs))
    return take_parts(outputs[: len(wanted)], wanted)


def _apply_step(live: Liveness, step: Step, operands: list[PartialArray | None]) -> Sequence[Any]:
    if step not in live.live_steps:
        return [None] * len(step.results)
    remains = live.live_steps[step]
    arrays = [array for array in take_parts(operands, remains.operands) if array is not None]
    if step.kind == "matmul" and not arrays:  # Every term of its sum is zero.
        (result,) = step.results
        part = remains.results[0] or whole(result)
        results = [jnp.zeros(shape_of(part, result.shape), result.dtype)]
    elif all(flags is None for flags in remains.live.values()):
        results = step.op.bind(*arrays)
    else:
        results = bind_resized(step.op, remains, *arrays, **step.signature.resize(remains.size))
    return partial_arrays(results, remains.results)


def _apply_call(live: Liveness, op: Call, operands: list[PartialArray | None]) -> Sequence[Any]:
    """Runs any control flow, whose bodies are rewritten already."""
    if not any(value in live.needed for value in op.outputs):
        return [None] * len(op.outputs)

    # Every body has an input for every operand, and gets what any of them needs of it.
    inputs_by_operand = zip(*(body.inputs for body in op.bodies), strict=True)
    body_inputs = [_needed_part(live, values) for values in inputs_by_operand]
    if isinstance(op, Cond):
        body_inputs[0] = ()  # The index of the branch.
    consts, carry, xs = op.split_inputs(body_inputs)
    _, y_values = op.split_outputs(op.outputs)
    ys = [live.needed.get(value) for value in y_values]
    body_ys = ys
    if isinstance(op, Scan):
        body_ys = [None if part is None else part[1:] for part in ys]
        ys = _with_scanned_axis(body_ys)

    def run_body(body: Program, *arrays: Any) -> list[Any]:
        is_loop_test = body not in op.branches
        wanted: Parts = [()] if is_loop_test else carry + body_ys
        return _run(body, partial_arrays(arrays, body_inputs), wanted)

    bodies = [functools.partial(run_body, body) for body in op.bodies]
    if op.has_custom_derivative:
        function = _with_custom_derivative(live, op, body_inputs, ys, bodies[0])
    else:
        function = op.around(*bodies)
    results = function(*take_parts(operands, consts + carry + _with_scanned_axis(xs)))
    return partial_arrays(results, carry + ys)


def _needed_part(live: Liveness, values: Sequence[Value]) -> Part | None:
    parts = [live.needed[value] for value in values if value in live.needed]
    return functools.reduce(united, parts) if parts else None


def _with_scanned_axis(parts: Parts) -> list[Part | None]:
    return [None if part is None else (None, *part) for part in parts]


def _with_custom_derivative(
    live: Liveness, op: Call, held: Any, wanted: Parts, body: FlatFunction
) -> FlatFunction:
    original = live.flow.writers[op.outputs[0]].op
    if all(map(is_whole, held)) and all(part is None or is_whole(part) for part in wanted):
        return original.bind
    derivative = ShrunkDerivative(original, live.zeros, held, wanted, run_shrunk)
    attach = derivative.with_jvp if op.has_custom_jvp else derivative.with_vjp
    return attach(lambda *arrays: list(body(*arrays)))
