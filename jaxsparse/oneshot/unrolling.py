"""Opening up loops, so that every layer's input is a value of the outermost program."""

import contextlib
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.sharding import is_traced
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.loading import ALL_CALLS, load
from jaxsparse.ir.program import Op, Program, Scan, Value, read
from jaxsparse.ir.tracing import Traced
from jaxsparse.ir.uses import follow_parameters

_LARGEST_FOLDED = 4096


def unroll_layers(traced: Traced, paths: Collection[str]) -> Traced:
    """The program with each loop over a stack of these weights written out, layer by layer.

    Every layer then takes its slice by a `dynamic_slice` at a constant, so all of them can share
    compiled code. Loops that use the same weight at every step, like a recurrent net's, remain.
    """
    loops: set[Op] = set()
    slices: set[Op] = set()
    usages = follow_parameters(traced)
    for use in (use for path in paths for use in usages[path].uses):
        slices.update(filter(_takes_one_index, use.steps))
        indexing = {step for step in use.steps if step.name == "dynamic_slice"}
        for scope in use.scopes:
            if not isinstance(scope, Scan):
                break
            if scope in use.steps or not indexing.isdisjoint(scope.body.ops):
                loops.update(use.scopes[: use.scopes.index(scope) + 1])
    if not loops and not slices:
        return traced
    unroller = _Unroller(loops, slices)
    types = [value.aval for value in traced.program.inputs]
    jaxpr = jax.make_jaxpr(lambda *arrays: unroller.run(traced.program, arrays))(*types)
    program = drop_dead_code(load(jaxpr, ALL_CALLS))
    params = dict(zip(traced.params, program.inputs, strict=False))
    return Traced(program, params, program.inputs[len(params) :], traced.result)


@dataclasses.dataclass(frozen=True)
class _Unroller:
    loops: set[Op]
    slices: set[Op]

    def run(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        known = dict(zip(program.inputs, arrays, strict=True))
        for op in program.ops:
            known.update(zip(op.outputs, self._apply(op, read(known, op.inputs)), strict=True))
        return read(known, program.outputs)

    def _apply(self, op: Op, operands: list[Any]) -> list[Any]:
        if isinstance(op, Scan) and op in self.loops:
            return self._unroll(op, operands)
        if op in self.slices:
            return [_slice_at(operands[0], op.params["start_indices"], op.outputs[0].shape)]
        # A loop's counter has to be a known number for `stack[counter]` to name a layer.
        counts = not is_traced(operands) and not op.bodies and all(map(_is_index, op.outputs))
        with jax.ensure_compile_time_eval() if counts else contextlib.nullcontext():
            return op.bind(*operands)

    def _unroll(self, loop: Scan, operands: list[Any]) -> list[Any]:
        consts, carry, xs = loop.split_inputs(operands)
        emitted = {}
        for index in range(loop.length)[:: -1 if loop.reverse else 1]:
            results = self.run(loop.body, [*consts, *carry, *(_item(x, index) for x in xs)])
            carry, emitted[index] = loop.split_outputs(results)
        ys = zip(*(emitted[index] for index in range(loop.length)), strict=True)
        return [*carry, *map(jnp.stack, ys)]


def _takes_one_index(op: Op) -> bool:
    if op.name != "slice" or op.params["strides"] is not None:
        return False
    return all(
        new in (1, old) for old, new in zip(op.inputs[0].shape, op.outputs[0].shape, strict=True)
    )


def _is_index(value: Value) -> bool:
    is_whole = isinstance(value.dtype, np.dtype) and value.dtype.kind in "biu"
    return is_whole and value.ndim <= 1 and value.aval.size <= _LARGEST_FOLDED


def _slice_at(array: Any, corner: Sequence[int], shape: Sequence[int]) -> jax.Array:
    starts = [np.int32(start) for start in corner]
    return jax.lax.dynamic_slice(array, starts, shape, allow_negative_indices=False)


def _item(array: Any, index: int) -> Any:
    if not is_traced(array) and array.ndim == 1 and jnp.issubdtype(array.dtype, jnp.integer):
        return np.asarray(array)[index]
    corner = [index] + [0] * (array.ndim - 1)
    return jax.lax.squeeze(_slice_at(array, corner, (1, *array.shape[1:])), [0])


class _Branches(Op):
    """A `cond` that runs its `bodies`, where the traced one runs the jaxprs of its equation."""

    def bind(self, *values: Any, **changes: Any) -> list[Any]:
        return jax.lax.switch(values[0], [body.run for body in self.bodies], *values[1:])


def expose(scopes: Sequence[Op], inner: Op, values: Sequence[Value]) -> Op:
    """An operation beside the outermost scope, whose last outputs are values that `inner` reads.

    Each `scan` among the scopes adds a leading axis. A `cond` gives zeros for another branch.
    """
    scope, *deeper = scopes
    added: tuple[Op, ...] = ()
    if deeper:
        added = (expose(deeper, inner, values),)
        inner, values = deeper[0], added[0].outputs[-len(values) :]
    if isinstance(scope, Scan):
        body = scope.body
        carry, _ = scope.split_outputs(body.outputs)
        outputs = [Value(value.aval) for value in scope.split_outputs(scope.outputs)[0]]
        outputs += [Value(jax.core.ShapedArray((scope.length, *v.shape), v.dtype)) for v in values]
        return scope.edit(
            Program(body.inputs, body.ops + added, (*carry, *values)), scope.inputs, outputs
        )
    zeros = tuple(Value(v.aval, np.zeros(v.shape, v.dtype)) for v in values)
    bodies = tuple(
        Program(body.inputs, body.ops + added, tuple(values))
        if inner in body.ops
        else Program(body.inputs, (), zeros)
        for body in scope.bodies
    )
    return _Branches("cond", scope.inputs, tuple(Value(v.aval) for v in values), scope.eqn, bodies)
