"""Writing out loops over stacked layers, so that each layer can be calibrated after the last."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.sharding import is_traced
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.load import ALL_CALLS, load_function
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.program import Op, Scan, Value
from jaxsparse.ir.rewrite import rewrite

_LARGEST_FOLDED = 4096


def unroll_layers(model: AnalysedModel, paths: Collection[str]) -> AnalysedModel:
    """The model with each loop over a stack of these weights written out, layer by layer.

    Every layer then takes its slice by a `dynamic_slice` at a constant, so all of them can share
    compiled code. Loops that use the same weight at every step, like a recurrent net's, remain.
    """
    steps: list[Step] = []
    for path in paths:
        for layer in model.layers_of(path):
            steps += layer.lineage.steps()

    loops: set[tuple[Value, ...]] = set()  # By their results, which an edited loop keeps.
    slices: set[Op] = set()
    for step in steps:
        if _takes_one_index(step.op):
            slices.add(step.op)
        elif step.crossing == "slice" or step.op.name == "dynamic_slice":
            scopes = (*step.scopes, step.op) if step.crossing else step.scopes
            if all(isinstance(scope, Scan) for scope in scopes):
                loops.update(scope.outputs for scope in scopes)
    if not loops and not slices:
        return model

    def rule(op: Op) -> list[Op] | None:
        if isinstance(op, Scan) and op.outputs in loops:
            return [op.replaced(functools.partial(_unrolled, op))]
        if op in slices:
            return [op.replaced(functools.partial(_as_dynamic_slice, op))]
        if not op.bodies and all(map(_is_index, op.outputs)):
            return [op.replaced(functools.partial(_folded, op))]
        return None

    program = load_function(rewrite(model.program, rule).run, model.program.inputs, ALL_CALLS)
    return model.with_program(drop_dead_code(program))


def _folded(op: Op, *operands: Any) -> list[Any]:
    """A loop's counter has to be a known number for `stack[counter]` to name a layer."""
    if is_traced(operands):
        return op.bind(*operands)
    with jax.ensure_compile_time_eval():
        return op.bind(*operands)


def _unrolled(loop: Scan, *operands: Any) -> list[Any]:
    consts, carry, xs = loop.split_inputs(operands)
    indices = range(loop.length)
    emitted = {}
    for index in reversed(indices) if loop.reverse else indices:
        items = [_item(x, index) for x in xs]
        results = loop.bodies[0].run(*consts, *carry, *items)
        carry, emitted[index] = loop.split_outputs(results)
    by_step = [emitted[index] for index in indices]
    ys = [jnp.stack(output) for output in zip(*by_step, strict=True)]
    return [*carry, *ys]


def _takes_one_index(op: Op) -> bool:
    if op.name != "slice" or op.params["strides"] is not None:
        return False
    sizes = zip(op.inputs[0].shape, op.outputs[0].shape, strict=True)
    return all(new in (1, old) for old, new in sizes)


def _is_index(value: Value) -> bool:
    is_whole = isinstance(value.dtype, np.dtype) and value.dtype.kind in "biu"
    return is_whole and value.ndim <= 1 and value.aval.size <= _LARGEST_FOLDED


def _as_dynamic_slice(op: Op, array: Any) -> list[jax.Array]:
    return [_slice_at(array, op.params["start_indices"], op.outputs[0].shape)]


def _slice_at(array: Any, corner: Sequence[int], shape: Sequence[int]) -> jax.Array:
    starts = [np.int32(start) for start in corner]
    return jax.lax.dynamic_slice(array, starts, shape, allow_negative_indices=False)


def _item(array: Any, index: int) -> Any:
    if not is_traced(array) and array.ndim == 1 and jnp.issubdtype(array.dtype, jnp.integer):
        return np.asarray(array)[index]
    corner = [index] + [0] * (array.ndim - 1)
    return jax.lax.squeeze(_slice_at(array, corner, (1, *array.shape[1:])), [0])
