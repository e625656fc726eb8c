"""What is known of a program's values before it runs: index arithmetic, and scalar factors."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.ir import compat
from jaxsparse.ir.fingerprint import fingerprint
from jaxsparse.ir.primitives import kind_of
from jaxsparse.ir.program import Call, Op, Program, Value
from jaxsparse.ir.signature import is_known


class Constants:
    """Evaluates the small parts of a program that follow from its constants, when asked."""

    def __init__(self, program: Program) -> None:
        self._producers: dict[Value, Op] = {}
        self._passed_in: dict[Value, Value] = {}  # The operand behind an input of a body.
        for op in program.walk():
            self._producers.update(dict.fromkeys(op.outputs, op))
            if isinstance(op, Call):
                operands, _, _ = op.split_inputs(op.inputs)
                for body in op.bodies:
                    self._passed_in.update(zip(body.inputs, operands, strict=False))
        self._entries: dict[Value, np.ndarray] = {}

    def entries(self, value: Value) -> np.ndarray:
        """A small value as float64, with NaN for each entry that only the running program knows."""
        if value not in self._entries:
            array = self._evaluate(value)
            known = np.nan if array is None else array.astype(float)
            self._entries[value] = np.broadcast_to(known, value.shape)
        return self._entries[value]

    def scalar(self, value: Value) -> float | None:
        """The one real number that fills a value, if it is known, as `jnp.sqrt(2.0)` is."""
        op = self._producers.get(value)
        if op is not None and op.name == "broadcast_in_dim":
            return self.scalar(op.inputs[0])
        if any(size != 1 for size in value.shape):
            return None
        number = self.entries(value).item()
        return None if np.isnan(number) else number

    def are_equal(self, first: Value, second: Value) -> bool:
        """Whether two arrays of indices are computed alike from the same values.

        Each `w[ids]` wraps negative indices afresh, so equal values need not be the same one.
        """
        if first is second:
            return True
        if first.known_array is not None and second.known_array is not None:
            is_same_type = first.dtype == second.dtype
            return is_same_type and np.array_equal(first.known_array, second.known_array)
        ours = self._producers.get(first)
        theirs = self._producers.get(second)
        if first.is_inexact or ours is None or theirs is None:
            return False
        if compat.has_effects(ours.eqn):
            return False
        our_function = fingerprint(Program(ours.inputs, (ours,), (first,)))
        their_function = fingerprint(Program(theirs.inputs, (theirs,), (second,)))
        if our_function != their_function:
            return False
        return all(map(self.are_equal, ours.inputs, theirs.inputs))

    def _evaluate(self, value: Value) -> np.ndarray | None:
        if not _is_real(value):
            return None
        if value in self._passed_in:
            return self.entries(self._passed_in[value])
        op = self._producers.get(value)
        if op is None:
            return value.known_array
        if op.name in _INDEX_RULES and all(map(_is_index, (*op.inputs, value))):
            return _INDEX_RULES[op.name](op, *map(self.entries, op.inputs))
        if kind_of(op) not in ("copy", "elementwise") or len(op.outputs) > 1:
            return None

        operands = []
        for operand in op.inputs:
            entries = self.entries(operand)
            if np.isnan(entries).any():
                return None
            operands.append(entries.astype(operand.dtype))
        if kind_of(op) == "copy" and op.inputs[0].dtype == value.dtype:
            return operands[0]  # It may place the array on devices, which are not there now.
        with jax.ensure_compile_time_eval():
            return np.asarray(op.bind(*operands)[0])


def _is_real(value: Value) -> bool:
    is_number = isinstance(value.dtype, np.dtype)
    return is_number and not jnp.issubdtype(value.dtype, jnp.complexfloating)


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


def _select(op: Op, which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.select([which == number for number in range(len(cases))], cases, np.nan)


# All that JAX uses to work out the positions of `x[-1, i, 1::2]`. Unlike the primitives
# themselves, these take arrays of which only some entries are known.
_INDEX_RULES: dict[str, Callable[..., np.ndarray]] = {
    "add": lambda op, x, y: x + y,
    "broadcast_in_dim": lambda op, x: _laid_along(x, op.params["broadcast_dimensions"], op),
    "concatenate": lambda op, *parts: np.concatenate(parts, op.params["dimension"]),
    "convert_element_type": _convert,
    "iota": _iota,
    "lt": lambda op, x, y: np.heaviside(y - x, 0),
    "mul": lambda op, x, y: x * y,
    "select_n": _select,
}
