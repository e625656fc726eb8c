"""Replacing operations wherever they are, and leading values into and out of control flow."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxsparse.ir import compat
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.program import Call, FlatFunction, Op, Program, Scan, Value, While

RewriteRule = Callable[[Op], Sequence[Op] | None]
"""The operations that compute an operation's outputs in its place, or None to keep it."""


def rewrite(program: Program, rule: RewriteRule) -> Program:
    """Applies a rule to every operation, inside calls, loops, branches and custom derivatives.

    The rule sees a call after the operations in its bodies, and so sees it edited. What it returns
    may read any earlier value of an enclosing program, or a `per_step` slice of one: those are
    passed in. A function with a custom derivative keeps its rule, so edits there must not change
    what it computes.

    Raises:
        ValueError: The rule changed something inside an operation that is no `Call`.
    """
    ops: list[Op] = []
    for op in program.ops:
        edited = op
        if op.bodies:
            bodies = tuple(rewrite(body, rule) for body in op.bodies)
            edited = op if bodies == op.bodies else _with_bodies(op, bodies)
        replacement = rule(edited)
        ops += [edited] if replacement is None else replacement
    is_same = tuple(ops) == program.ops
    return program if is_same else Program(program.inputs, tuple(ops), program.outputs)


@dataclasses.dataclass(eq=False, slots=True, repr=False, kw_only=True)
class _Slice(Value):
    """What one step of `loop` sees of `stack`."""

    stack: Value
    loop: Op


def per_step(value: Value, scopes: Iterable[Op]) -> Value:
    """What a rule reads inside these scopes, of a value with a leading axis for each scan."""
    for scope in scopes:
        if isinstance(scope, Scan):
            aval = jax.extend.core.mapped_aval(scope.length, 0, value.aval)
            value = _Slice(aval, stack=value, loop=scope)
    return value


def _with_bodies(op: Op, bodies: Sequence[Program]) -> Call:
    """The call with new bodies, and with an operand for all that they read from outside."""
    if not isinstance(op, Call):
        raise ValueError(f"The operations inside the {op.name} at {op.source} cannot be replaced.")
    outside = dict.fromkeys(value for body in bodies for value in _free_values(body))
    slices = [value for value in outside if isinstance(value, _Slice) and value.loop is op]
    whole = [value for value in outside if value not in slices]

    def extended(inputs: Sequence[Value], more: Iterable[Value], more_xs: Iterable[Value]) -> Any:
        consts, carry, xs = op.split_inputs(inputs)
        return (*consts, *more, *carry, *xs, *more_xs)

    def closed(body: Program) -> Program:
        own = {value: Value(value.aval) for value in outside}
        inputs = extended(body.inputs, (own[v] for v in whole), (own[v] for v in slices))
        return dataclasses.replace(substitute(body, own), inputs=inputs)

    return op.edit(
        bodies=tuple(map(closed, bodies)),
        inputs=extended(op.inputs, whole, (value.stack for value in slices)),
        num_xs=op.num_xs + len(slices),
    )


def _free_values(body: Program) -> list[Value]:
    inputs = set(body.inputs)
    return [
        v for v in body.values_read if not (v.is_constant or v in inputs or v in body.producers)
    ]


def substitute(program: Program, new: Mapping[Value, Value]) -> Program:
    """The program with other values in place of some, wherever they are read or computed."""

    def swapped(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(new.get(value, value) for value in values)

    ops = tuple(
        op
        if new.keys().isdisjoint(op.inputs + op.outputs)
        else dataclasses.replace(op, inputs=swapped(op.inputs), outputs=swapped(op.outputs))
        for op in program.ops
    )
    return Program(swapped(program.inputs), ops, swapped(program.outputs))


def inline_calls(program: Program, names: Collection[str]) -> Program:
    """The program with the named calls replaced by their bodies, as `load` would have it."""
    if not any(op.name in names for op in program.walk()):
        return program
    ops: list[Op] = []
    renamed: dict[Value, Value] = {}

    def current(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(renamed.get(value, value) for value in values)

    def append(op: Op, callers: tuple[Any, ...]) -> None:
        callers = op.callers + callers
        inputs = current(op.inputs)
        if op.name not in names:
            bodies = tuple(inline_calls(body, names) for body in op.bodies)
            if (inputs, bodies, callers) != (op.inputs, op.bodies, op.callers):
                op = dataclasses.replace(op, inputs=inputs, bodies=bodies, callers=callers)
            ops.append(op)
            return
        body = op.bodies[0]
        renamed.update(zip(body.inputs, inputs, strict=True))
        for inner in body.ops:
            append(inner, (op.eqn, *callers))
        renamed.update(zip(op.outputs, current(body.outputs), strict=True))

    for op in program.ops:
        append(op, ())
    return Program(program.inputs, tuple(ops), current(program.outputs))


def expose(program: Program, names: Mapping[Value, str]) -> Program:
    """The program with these values as its outputs, however deep they lie. Errors use the names.

    Each scan round a value adds a leading axis. A `cond` gives zeros if another branch runs.
    """
    outer: dict[Value, Value] = {}
    wanted = dict(names)

    def rule(op: Op) -> Sequence[Op] | None:
        inside = [v for body in op.bodies for v in _values(body) if v in wanted and v not in outer]
        if not inside:
            return None
        if not isinstance(op, Call) or isinstance(op, While):
            raise ValueError(f"{wanted[inside[0]]} cannot leave the {op.name} at {op.source}.")
        # A value that the call returns anyway is taken from there, with any custom derivative.
        ys = (op.split_outputs(values)[1] for values in (op.bodies[0].outputs, op.outputs))
        returned = dict(zip(*ys, strict=True)) if len(op.bodies) == 1 else {}
        extra = {value: _outside(op, value) for value in inside if value not in returned}
        for value in inside:
            outer[value] = returned.get(value) or extra[value]
            wanted[outer[value]] = wanted[value]
        return _with_results(op, extra, wanted) if extra else None

    def outermost(value: Value) -> Value:
        return outermost(outer[value]) if value in outer else value

    ops = rewrite(program, rule).ops
    return Program(program.inputs, ops, tuple(map(outermost, names)))


def _values(body: Program) -> dict[Value, Any]:
    return body.values_read | body.producers


def _outside(op: Call, value: Value) -> Value:
    return Value(compat.stacked(value.aval, op.length) if isinstance(op, Scan) else value.aval)


def _with_results(op: Call, extra: Mapping[Value, Value], names: Mapping[Value, str]) -> list[Op]:
    """The call, made to return the keys of `extra` too, as its values."""
    if op.has_custom_derivative:
        body = drop_dead_code(dataclasses.replace(op.bodies[0], outputs=tuple(extra)))
        fields = "call", op.inputs, tuple(extra.values()), op.eqn, (body,)
        listed = ", ".join(dict.fromkeys(names[value] for value in extra))
        return [op, _Undifferentiable(*fields, traced_as=op, names=listed)]

    def widened(body: Program) -> Program:
        own = _values(body)
        more = (v if v in own else Value(v.aval, np.zeros(v.shape, v.dtype)) for v in extra)
        return dataclasses.replace(body, outputs=(*body.outputs, *more))

    return [op.edit(bodies=tuple(map(widened, op.bodies)), outputs=(*op.outputs, *extra.values()))]


@dataclasses.dataclass(eq=False, repr=False)
class _Undifferentiable(Call):
    """A copy of the start of a function with a custom derivative, beside the untouched call.

    The rule says nothing of values inside the function, so their derivative is refused.
    """

    names: str = ""

    def around(self, *bodies: FlatFunction) -> FlatFunction:
        (body,) = bodies

        def forward(*primals: Any) -> tuple[Any, None]:
            return body(*(primal.value for primal in primals)), None

        def backward(_: None, cotangents: Sequence[Any]) -> tuple[None, ...]:
            if all(isinstance(cotangent, SymbolicZero) for cotangent in cotangents):
                return (None,) * len(self.inputs)
            raise ValueError(
                f"Cannot differentiate {self.names}: it is fetched from inside the function with "
                f"a custom derivative at {self.source}, and that rule covers only the function's "
                "result. Tag the result instead, or apply jax.lax.stop_gradient to the fetched "
                "value."
            )

        guarded = jax.custom_vjp(lambda *values: body(*values))
        guarded.defvjp(forward, backward, symbolic_zeros=True)
        return guarded
