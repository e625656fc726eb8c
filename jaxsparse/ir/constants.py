"""What is known of a program's values before it runs."""

from collections.abc import Callable

import jax
import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir.program import Op, Program, Value
from jaxsparse.ir.signatures import is_known


def constant_array(value: Value) -> np.ndarray | None:
    """The numbers that a value holds, if they are known now."""
    is_opaque = isinstance(value.constant, jax.core.Tracer | jax.Ref)
    if not value.is_constant or is_opaque or not isinstance(value.dtype, np.dtype):
        return None
    return np.asarray(value.constant)


def known_positions(value: Value, program: Program) -> np.ndarray:
    """The entries of an index array that follow from constants, with NaN for the others."""
    op, array = program.producers.get(value), constant_array(value)
    if op is not None and op.name in _ARITHMETIC and all(map(_is_index, (*op.inputs, value))):
        array = _ARITHMETIC[op.name](op, *(known_positions(v, program) for v in op.inputs))
    return np.broadcast_to(np.nan if array is None else array.astype(float), value.shape)


def _is_index(value: Value) -> bool:
    # Narrower integers might wrap round.
    return value.dtype in (np.bool_, np.int32, np.int64) and is_known(*value.shape)


def _laid_along(array: np.ndarray, axes: tuple[int, ...], op: Op) -> np.ndarray:
    return np.expand_dims(array, other_axes(op.outputs[0].ndim, axes))


def _iota(op: Op) -> np.ndarray:
    axis = op.params["dimension"]
    return _laid_along(np.arange(op.outputs[0].shape[axis]), (axis,), op)


def _convert(op: Op, x: np.ndarray) -> np.ndarray:
    return np.sign(x) ** 2 if op.outputs[0].dtype == np.bool_ else x


# All that JAX uses to work out the positions of `x[-1, 1::2]`.
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": lambda op, x, y: x + y,
    "broadcast_in_dim": lambda op, x: _laid_along(x, op.params["broadcast_dimensions"], op),
    "concatenate": lambda op, *parts: np.concatenate(parts, op.params["dimension"]),
    "convert_element_type": _convert,
    "iota": _iota,
    "lt": lambda op, x, y: np.heaviside(y - x, 0),
    "mul": lambda op, x, y: x * y,
    "select_n": lambda op, k, *cases: np.select([k == i for i in range(len(cases))], cases, np.nan),
}
