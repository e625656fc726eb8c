"""From a jaxpr to a `Program`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxsparse.ir import compat
from jaxsparse.ir.batch_first import BATCH_FIRST
from jaxsparse.ir.program import Call, Cond, Op, Program, Scan, Value, While

PLAIN_CALLS = compat.PLAIN_CALLS
"""`jit`, `remat` and the like: calls whose inlining changes no value and no derivative."""

ALL_CALLS = compat.PLAIN_CALLS | compat.CUSTOM_CALLS
"""Those, and `custom_jvp` and `custom_vjp`: for programs that are only ever run forwards."""

ALL_BUT_REMAT = compat.PLAIN_CALLS - {"remat2"}
"""The calls that a rewritten program can lose and still save memory when it is trained."""


def load(jaxpr: Any, inline: Collection[str] = PLAIN_CALLS) -> Program:
    """Reads an open or closed jaxpr, replacing the calls named in `inline` by their bodies.

    Every call gets a body of its own, so each value has one place in the program.
    """
    inputs = tuple([Value(v.aval) for v in jaxpr.invars])
    ops: list[Op] = []
    outputs = _append(jaxpr, inputs, ops, inline, ())
    return Program(inputs, tuple(ops), outputs)


def load_function(
    fn: Callable[..., Any], inputs: Sequence[Value], inline: Collection[str] = PLAIN_CALLS
) -> Program:
    """Traces a function of arrays into operations that read these very values."""
    ops: list[Op] = []
    jaxpr = jax.make_jaxpr(fn)(*(value.aval for value in inputs))
    outputs = _append(jaxpr, inputs, ops, inline, ())
    return Program(tuple(inputs), tuple(ops), outputs)


def reload(op: Op, eqn: core.JaxprEqn) -> Op:
    """The operation for `eqn`, which is `op.eqn` with fewer operands or results."""
    # Literals are unhashable.
    values = dict(zip(map(id, op.eqn.invars), op.inputs, strict=True))
    values.update(zip(map(id, op.eqn.outvars), op.outputs, strict=True))
    inputs = tuple(values[id(v)] for v in eqn.invars)
    outputs = tuple(values.get(id(v)) or Value(v.aval) for v in eqn.outvars)
    return _op(eqn, inputs, outputs, PLAIN_CALLS, op.callers)


def _append(
    closed: Any,
    operands: Sequence[Value],
    ops: list[Op],
    inline: Collection[str],
    callers: tuple[core.JaxprEqn, ...],
) -> tuple[Value, ...]:
    """Adds a jaxpr's operations to `ops`, on fresh values, and returns its results."""
    jaxpr, consts = compat.open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, operands, strict=True))
    values.update((v, Value(v.aval, c)) for v, c in zip(jaxpr.constvars, consts, strict=False))

    def read(atoms: Sequence[Any]) -> tuple[Value, ...]:
        return tuple(
            [Value(a.aval, a.val) if isinstance(a, core.Literal) else values[a] for a in atoms]
        )

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in inline:
            body = compat.inner_jaxprs(eqn)[0]
            outputs = _append(body, read(eqn.invars), ops, inline, (eqn, *callers))
        elif eqn.primitive is BATCH_FIRST:
            outputs = read(eqn.invars)
        else:
            outputs = tuple([Value(v.aval) for v in eqn.outvars])
            ops.append(_op(eqn, read(eqn.invars), outputs, inline, callers))
        values.update(zip(eqn.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _op(
    eqn: core.JaxprEqn,
    inputs: tuple[Value, ...],
    outputs: tuple[Value, ...],
    inline: Collection[str],
    callers: tuple[core.JaxprEqn, ...],
) -> Op:
    name = eqn.primitive.name
    fields = name, inputs, outputs, eqn
    bodies = tuple([load(jaxpr, inline) for jaxpr in compat.inner_jaxprs(eqn)])
    if name == "scan":
        return Scan(*fields, bodies, *compat.scan_counts(eqn), callers=callers)
    if name == "cond":
        return Cond(*fields, tuple(_ignoring(b, inputs, 0, 1) for b in bodies), callers=callers)
    if name == "while":
        tested = eqn.params["cond_nconsts"]
        read = eqn.params["body_nconsts"]
        test = _ignoring(bodies[0], inputs, tested, tested + read)
        step = _ignoring(bodies[1], inputs, 0, tested)
        return While(*fields, (test, step), len(outputs), callers=callers)
    return (Call if name in ALL_CALLS else Op)(*fields, bodies, callers=callers)


def _ignoring(body: Program, operands: Sequence[Value], start: int, stop: int) -> Program:
    """The body with inputs for some operands that JAX does not pass to it."""
    unused = (Value(value.aval) for value in operands[start:stop])
    return Program((*body.inputs[:start], *unused, *body.inputs[start:]), body.ops, body.outputs)
