"""Recognising programs that compute the same function, so that they can share compiled code."""

import math
from collections.abc import Hashable
from typing import Any

from jaxsparse.ir.program import Call, Function, Op, Program, Value

# Each block may make its own copy of a small constant; a large one is not worth comparing.
_LARGEST_COMPARED = 1 << 16


def fingerprint(program: Program) -> Hashable:
    """A value that is equal for two programs only if they give the same outputs when run.

    The repeated blocks of a model have equal fingerprints. Derivative rules are not compared.
    """
    numbers: dict[Value, int] = {}

    def define(values: tuple[Value, ...]) -> Hashable:
        return tuple((numbers.setdefault(v, len(numbers)), v.aval) for v in values)

    def refer(values: tuple[Value, ...]) -> Hashable:
        return tuple(_constant(v) if v not in numbers else numbers[v] for v in values)

    inputs = define(program.inputs)
    ops = tuple((_function(op), refer(op.inputs), define(op.outputs)) for op in program.ops)
    return inputs, ops, refer(program.outputs)


def _function(op: Op) -> Hashable:
    settings: Hashable
    if isinstance(op, Function):
        settings = _Identity(op.function)
    elif isinstance(op, Call):
        names = "length", "reverse", "branches_platforms"
        settings = op.num_carry, op.num_xs, *map(op.params.get, names)
    else:
        settings = tuple(
            (k, _hashable(v)) for k, v in op.params.items() if not (op.bodies and k == "jaxpr")
        )
    return op.name, op.eqn.ctx, settings, tuple(map(fingerprint, op.bodies))


def _constant(value: Value) -> Hashable:
    constant = value.constant
    if constant is None:
        raise ValueError(f"The program reads a {value} that is not among its inputs.")
    array = value.known_array if math.prod(value.shape) <= _LARGEST_COMPARED else None
    return _Identity(constant) if array is None else (value.aval, array.tobytes())


def _hashable(param: Any) -> Hashable:
    try:
        hash(param)
    except TypeError:
        return _Identity(param)
    return param


class _Identity:
    """Compares an object by identity, and keeps it alive so that its id is not used again."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item
