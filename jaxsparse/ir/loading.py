"""From a jaxpr to a `Program`."""

from collections.abc import Collection, Sequence
from typing import Any

from jax.extend import core

from jaxsparse.ir import compat
from jaxsparse.ir.batch_axes import BATCH_FIRST
from jaxsparse.ir.program import Call, Op, Program, Scan, Value

PLAIN_CALLS = compat.PLAIN_CALLS
"""`jit`, `remat` and the like: calls whose inlining changes no value and no derivative."""

ALL_CALLS = compat.PLAIN_CALLS | compat.CUSTOM_CALLS
"""Those, and `custom_jvp` and `custom_vjp`: for programs that are only ever run forwards."""


def load(jaxpr: Any, inline: Collection[str] = PLAIN_CALLS) -> Program:
    """Reads an open or closed jaxpr, replacing the calls named in `inline` by their bodies."""
    return _Loader(inline).program(jaxpr)


def reload(op: Op, eqn: core.JaxprEqn) -> Op:
    """The operation for `eqn`, which is `op.eqn` with fewer operands or results."""
    # Literals are unhashable.
    values = dict(zip(map(id, op.eqn.invars), op.inputs, strict=True))
    values.update(zip(map(id, op.eqn.outvars), op.outputs, strict=True))
    inputs = tuple(values[id(v)] for v in eqn.invars)
    outputs = tuple(values.get(id(v)) or Value(v.aval) for v in eqn.outvars)
    return _Loader(PLAIN_CALLS).op(eqn, inputs, outputs, op.callers)


class _Loader:
    def __init__(self, inline: Collection[str]) -> None:
        self._inline = inline
        # Calls of one jitted function share one jaxpr, and so they share one body.
        self._programs: dict[Any, Program] = {}

    def program(self, jaxpr: Any) -> Program:
        if jaxpr not in self._programs:
            inputs = tuple(Value(v.aval) for v in jaxpr.invars)
            ops: list[Op] = []
            outputs = self._append(jaxpr, inputs, ops)
            self._programs[jaxpr] = Program(inputs, tuple(ops), outputs)
        return self._programs[jaxpr]

    def op(
        self,
        eqn: core.JaxprEqn,
        inputs: tuple[Value, ...],
        outputs: tuple[Value, ...],
        callers: tuple[core.JaxprEqn, ...],
    ) -> Op:
        name = eqn.primitive.name
        bodies = tuple(map(self.program, compat.inner_jaxprs(eqn)))
        fields = name, inputs, outputs, eqn, bodies
        if name == "scan":
            consts, carry = compat.scan_counts(eqn.params)
            return Scan(*fields, callers=callers, num_consts=consts, num_carry=carry)
        return (Call if name in ALL_CALLS else Op)(*fields, callers=callers)

    def _append(
        self,
        closed: Any,
        operands: Sequence[Value],
        ops: list[Op],
        callers: tuple[core.JaxprEqn, ...] = (),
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
            if eqn.primitive.name in self._inline:
                body = compat.inner_jaxprs(eqn)[0]
                outputs = self._append(body, read(eqn.invars), ops, (eqn, *callers))
            elif eqn.primitive is BATCH_FIRST:
                outputs = read(eqn.invars)
            else:
                outputs = tuple([Value(v.aval) for v in eqn.outvars])
                ops.append(self.op(eqn, read(eqn.invars), outputs, callers))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return read(jaxpr.outvars)
