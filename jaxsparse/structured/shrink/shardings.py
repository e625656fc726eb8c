"""Running operations on an explicit mesh when their new sizes no longer divide among its devices.

An axis that does not divide is replicated, as it is in the small params. The rest stay as they are.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxsparse.core.layout import Shape
from jaxsparse.core.sharding import fitting_spec
from jaxsparse.ir.program import Op
from jaxsparse.structured.shrink.liveness import LiveStep
from jaxsparse.structured.shrink.parts import shape_of


def misfit_axes(sharding: NamedSharding, shape: Shape) -> set[Any]:
    """The entries of a sharding's spec along which a shape does not split evenly."""
    return {*sharding.spec} - {*fitting_spec(sharding, shape), None}


def bind_resized(op: Op, live: LiveStep, *arrays: Any, **changes: Any) -> list[Any]:
    """Applies an operation to what remains of its operands."""
    misfits = set()
    for value, part in zip(op.inputs + op.outputs, live.operands + live.results, strict=True):
        if part is not None and value.ndim and value.aval.sharding.mesh.explicit_axes:
            misfits |= misfit_axes(value.aval.sharding, shape_of(part, value.shape))
    if not misfits:
        return op.bind(*arrays, **changes)

    for name, param in op.params.items():
        if isinstance(param, NamedSharding):
            changes[name] = _replicated_over(param, misfits)
    operands = [_reshard(x, _replicated_over(jax.typeof(x).sharding, misfits)) for x in arrays]
    results = zip(op.bind(*operands, **changes), op.outputs, strict=True)
    return [_reshard(result, value.aval.sharding) for result, value in results]


def with_whole_axis(fn: Callable[[Any], Any], array: Any, axis: int) -> Any:
    """`fn(array)`, for a function that changes the length of an axis which may be split."""
    sharding = jax.typeof(array).sharding
    mesh_axes = sharding.spec[axis]
    if mesh_axes is None:
        return fn(array)
    gathered = jax.sharding.reshard(array, _replicated_over(sharding, [mesh_axes]))
    result = fn(gathered)
    return array if result is gathered else _reshard(result, sharding)


def _replicated_over(sharding: NamedSharding, entries: Collection[Any]) -> NamedSharding:
    spec = [None if entry in entries else entry for entry in sharding.spec]
    return sharding.update(spec=jax.P(*spec))


def _reshard(array: Any, sharding: NamedSharding) -> Any:
    """The array, split as the sharding says along the axes that divide."""
    aval = jax.typeof(array)
    spec = fitting_spec(sharding, aval.shape)
    if tuple(spec) == tuple(aval.sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=spec))
