"""The entries of an initializer's result at some coordinates, without building the whole array.

The program that makes a weight is read backwards. An elementwise operation acts on the samples, a
move maps their coordinates, and random bits are a hash of the key and the position. What is small,
such as keys and scales, is computed whole.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.random import threefry2x32_p

from jaxsparse.core.layout import Shape
from jaxsparse.ir.primitives import kind_of
from jaxsparse.ir.program import Op, Program, Scan, Value

Sampler = Callable[[np.ndarray], np.ndarray]
"""An array's entries at int64 coordinates of shape `(axes, entries)`."""

_CASTS = "convert_element_type", "reduce_precision"
_LEAST_PADDED = 2**12


class CannotSampleError(Exception):
    """An operation needs its whole operand. The message is its place."""


class SampledProgram:
    """A program without calls, of which no value above `limit` entries is ever built.

    Args:
        program: The program.
        inputs: For each of its inputs, an array or a `Sampler`.
        limit: The most entries of a value that is computed whole.
        rng: The source of the random numbers that are not the program's own.
    """

    def __init__(
        self, program: Program, inputs: Sequence[Any], limit: int, rng: np.random.Generator
    ) -> None:
        self._program = program
        self._limit = limit
        self._rng = rng
        self._steps: dict[Op, list[SampledProgram]] = {}
        self._seeds: dict[Op, np.ndarray] = {}
        self._samplers: dict[Value, Sampler] = {}
        self._whole = {v: v.constant for v in program.values_read if v.is_constant}
        for value, given in zip(program.inputs, inputs, strict=True):
            if callable(given):
                self._samplers[value] = given
            else:
                self._whole[value] = given
        for op in program.ops:
            if self._is_small(op) and all(value in self._whole for value in op.inputs):
                results = op.bind(*(self._whole[value] for value in op.inputs))
                self._whole.update(zip(op.outputs, results, strict=True))

    def output(self, number: int, at: np.ndarray) -> np.ndarray:
        """The entries of one of its outputs.

        Raises:
            CannotSampleError: If they depend on a large array other than entry by entry.
        """
        return self._sample(self._program.outputs[number], at)

    def _is_small(self, op: Op) -> bool:
        values = list(op.outputs)
        for body in op.bodies:
            for inner in body.walk():
                values += inner.outputs
        return all(math.prod(value.shape) <= self._limit for value in values)

    def _sample(self, value: Value, at: np.ndarray) -> np.ndarray:
        if value in self._whole:
            return entries(np.asarray(self._whole[value], value.dtype), at)
        if value in self._samplers:
            return self._samplers[value](at)
        op = self._program.producers[value]
        number = op.outputs.index(value)
        if op.name == "random_bits" and op.inputs[0] in self._whole:
            return _random_bits(self._whole[op.inputs[0]], value, at)
        if op.name == "iota":
            return at[op.params["dimension"]].astype(value.dtype)
        if op.name in ("concatenate", "stack"):
            return self._joined(op, at)
        if op.name in _MOVES:
            return self._sample(op.inputs[0], _MOVES[op.name](op, number, at))
        if isinstance(op, Scan):
            return self._scanned(op, number, at)
        if self._is_orthogonal(op):
            return self._orthogonal(op, at)
        if kind_of(op) == "copy" and op.name not in _CASTS:
            return self._sample(op.inputs[number], at)
        if kind_of(op) in ("copy", "elementwise"):
            return self._elementwise(op, at)
        raise CannotSampleError(op.place)

    def _elementwise(self, op: Op, at: np.ndarray) -> np.ndarray:
        operands = []
        for value in op.inputs:
            if value.ndim not in (0, len(at)) or not isinstance(value.dtype, np.dtype):
                raise CannotSampleError(op.place)  # A bitcast between widths, or keys.
            operands.append(self._sample(value, _unbroadcast(at[: value.ndim], value.shape)))
        return _on_device(lambda *arrays: op.bind(*arrays)[0], *operands)

    def _joined(self, op: Op, at: np.ndarray) -> np.ndarray:
        is_stack = op.name == "stack"
        axis = op.params["axis" if is_stack else "dimension"]
        result = np.empty(at.shape[1], op.outputs[0].dtype)
        start = 0
        for part in op.inputs:
            stop = start + (1 if is_stack else part.shape[axis])
            inside = (start <= at[axis]) & (at[axis] < stop)
            if inside.any():
                own = at[:, inside]
                own[axis] -= start
                result[inside] = self._sample(part, np.delete(own, axis, 0) if is_stack else own)
            start = stop
        return result

    def _scanned(self, op: Scan, number: int, at: np.ndarray) -> np.ndarray:
        if number < op.num_carry:
            raise CannotSampleError(op.place)
        if op not in self._steps:
            self._steps[op] = self._unroll(op)
        result = np.empty(at.shape[1], op.outputs[number].dtype)
        for step in np.unique(at[0]):
            inside = at[0] == step
            result[inside] = self._steps[op][step].output(number, at[1:, inside])
        return result

    def _unroll(self, op: Scan) -> list["SampledProgram"]:
        """The body at each position of the scan's results."""
        (body,) = op.bodies
        consts, carry, xs = op.split_inputs([self._as_input(value) for value in op.inputs])
        steps = []
        order = slice(None, None, -1 if op.reverse else 1)
        for index in range(op.length)[order]:
            inputs = [*consts, *carry, *(_layer_of(x, index) for x in xs)]
            step = SampledProgram(body, inputs, self._limit, self._rng)
            carry = [step._as_input(value) for value in body.outputs[: op.num_carry]]
            steps.append(step)
        return steps[order]

    def _as_input(self, value: Value) -> Any:
        if value in self._whole:
            return self._whole[value]
        if value.is_constant:
            return value.constant
        return functools.partial(self._sample, value)

    def _is_orthogonal(self, op: Op) -> bool:
        """Whether it is the Q of a QR decomposition times signs: a random orthogonal matrix."""
        if op.name != "mul":
            return False
        matrix, signs = (self._program.producers.get(value) for value in op.inputs)
        while signs is not None and signs.name == "broadcast_in_dim":
            signs = self._program.producers.get(signs.inputs[0])
        if matrix is None or signs is None or (matrix.name, signs.name) != ("qr", "sign"):
            return False
        return op.inputs[0] is matrix.outputs[0]

    def _orthogonal(self, op: Op, at: np.ndarray) -> np.ndarray:
        """Its columns have norm 1, and pruning ends their orthogonality in any case."""
        (value,) = op.outputs
        if op not in self._seeds:
            self._seeds[op] = self._rng.integers(2**32, size=(2, 1), dtype=np.uint32)
        first_word, last_word = np.broadcast_to(self._seeds[op], (2, at.shape[1]))
        bits, _ = _hash(first_word, last_word, _flat(at, value.shape))
        uniform = ((bits >> 9).astype(np.float32) + 0.5) / 2**23
        normal = _on_device(jax.scipy.special.ndtri, uniform)
        return (normal / math.sqrt(value.shape[-2])).astype(value.dtype)


def entries(array: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The `Sampler` of an array that exists."""
    return np.broadcast_to(array[tuple(at)], at.shape[1])


def _layer_of(stacked: Any, index: int) -> Any:
    if callable(stacked):
        return lambda at: stacked(np.insert(at, 0, index, axis=0))
    return stacked[index]


def _on_device(fn: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """An elementwise function of vectors. They are padded, so that few lengths are compiled."""
    count = len(arrays[0])
    length = max(1 << (count - 1).bit_length(), _LEAST_PADDED)
    results = fn(*(np.pad(array, (0, length - count), mode="edge") for array in arrays))
    return jax.tree.map(lambda result: np.asarray(result)[:count], results)


def _random_bits(keys: jax.Array, value: Value, at: np.ndarray) -> np.ndarray:
    """With JAX's default generator, the very bits of the whole array. With others, fresh ones."""
    words = np.asarray(jax.random.key_data(keys))
    first_word = entries(words[..., 0], at[: keys.ndim])
    last_word = entries(words[..., -1], at[: keys.ndim])
    high, low = _hash(first_word, last_word, _flat(at[keys.ndim :], value.shape[keys.ndim :]))
    if value.dtype == np.uint64:
        return high.astype(np.uint64) << 32 | low
    return (high ^ low).astype(value.dtype)


def _hash(first_word: np.ndarray, last_word: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
    high = (positions >> 32).astype(np.uint32)
    low = positions.astype(np.uint32)
    return _on_device(threefry2x32_p.bind, first_word, last_word, high, low)


def _flat(at: np.ndarray, shape: Shape) -> np.ndarray:
    if not shape:
        return np.zeros(at.shape[1], np.int64)
    return np.ravel_multi_index(tuple(at), shape)


def _column(numbers: Sequence[int]) -> np.ndarray:
    """One number for each axis, to combine with coordinates."""
    return np.array(numbers, np.int64)[:, None]


def _unbroadcast(at: np.ndarray, shape: Shape) -> np.ndarray:
    return np.where(_column(shape) == 1, 0, at) if 1 in shape else at


# Each move maps the coordinates in its result of some number to those in its operand.


def _broadcast(op: Op, _: int, at: np.ndarray) -> np.ndarray:
    return _unbroadcast(at[list(op.params["broadcast_dimensions"])], op.inputs[0].shape)


def _reshape(op: Op, _: int, at: np.ndarray) -> np.ndarray:
    shape = op.inputs[0].shape
    if not shape:
        return at[:0]
    order = range(len(shape))
    if op.name == "reshape" and op.params["dimensions"]:
        order = op.params["dimensions"]
    flat = _flat(at, op.outputs[0].shape)
    moved = np.stack(np.unravel_index(flat, [shape[axis] for axis in order]))
    return moved[np.argsort(order)]


def _transpose(op: Op, _: int, at: np.ndarray) -> np.ndarray:
    return at[np.argsort(op.params["permutation"])]


def _slice(op: Op, _: int, at: np.ndarray) -> np.ndarray:
    strides = op.params["strides"] or [1] * len(at)
    return _column(op.params["start_indices"]) + _column(strides) * at


def _split(op: Op, number: int, at: np.ndarray) -> np.ndarray:
    moved = at.copy()
    moved[op.params["axis"]] += sum(op.params["sizes"][:number])
    return moved


def _tile(op: Op, _: int, at: np.ndarray) -> np.ndarray:
    return at % _column(op.inputs[0].shape)


def _unstack(op: Op, number: int, at: np.ndarray) -> np.ndarray:
    return np.insert(at, op.params["axis"], number, axis=0)


_MOVES = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _unstack,
}
