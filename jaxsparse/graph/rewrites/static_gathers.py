"""Turning gathers at constant positions back into slices.

If any axis of `x` is symbolic, as in `jax.export`, JAX traces `x[..., :64]` as a gather. It has to
lose the same channels as the slice that it is for every other shape.
"""

import jax
import numpy as np
from jax import lax

from jaxsparse.graph import compat
from jaxsparse.graph.loading import load
from jaxsparse.graph.program import Op, Program, Value
from jaxsparse.graph.rewrites.signatures import is_known


def constant_array(value: Value) -> np.ndarray | None:
    """The numbers that a value holds, if they are known now."""
    is_opaque = isinstance(value.constant, jax.core.Tracer | jax.Ref)
    if not value.is_constant or is_opaque or not isinstance(value.dtype, np.dtype):
        return None
    return np.asarray(value.constant)


def as_slice(op: Op, program: Program) -> list[Op]:
    """Operations with the same effect as `op`: a slice if it amounts to one, or else itself."""
    starts = _starts(op, program)
    if starts is None:
        return [op]
    limits = [start + size for start, size in zip(starts, op.params["slice_sizes"], strict=True)]
    collapsed = op.params["dimension_numbers"].collapsed_slice_dims

    def sliced(x: jax.Array) -> jax.Array:
        with compat.replaying(op.eqn):
            return lax.squeeze(lax.slice(x, starts, limits), collapsed)

    steps = load(jax.make_jaxpr(sliced)(op.inputs[0].aval)).ops
    if not steps:
        return [op]
    values = [op.inputs[0], *(step.outputs[0] for step in steps[:-1]), op.outputs[0]]
    return [Op(s.name, (values[k],), (values[k + 1],), s.eqn) for k, s in enumerate(steps)]


def _starts(op: Op, program: Program) -> list[int] | None:
    """Where a gather's only window starts, if that is a constant and the window fits."""
    if op.name != "gather" or op.inputs[1].ndim != 1:
        return None
    vector = _vector(op.inputs[1], program)
    if vector is None:
        return None
    shape, sizes = op.inputs[0].shape, op.params["slice_sizes"]
    given = dict(zip(op.params["dimension_numbers"].start_index_map, vector, strict=True))
    fits = all(
        is_known(shape[k], sizes[k]) and 0 <= start <= shape[k] - sizes[k]
        for k, start in given.items()
    )
    return [given.get(k, 0) for k in range(len(shape))] if fits else None


def _vector(value: Value, program: Program) -> list[int] | None:
    """The entries of a short vector that is put together from constants."""
    op = program.producers.get(value)
    if op is None:
        array = constant_array(value)
        return None if array is None else array.ravel().tolist()
    if op.name not in ("broadcast_in_dim", "concatenate"):
        return None
    entries = [entry for part in op.inputs for entry in _vector(part, program) or ()]
    return entries if len(entries) == value.aval.size else None
