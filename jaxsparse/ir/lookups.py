"""An operation that reads whole rows of a table, and the ids that its caller gave."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.ir.primitives import INDEXING, preserves_values
from jaxsparse.ir.program import Op, Program, Value, read


@dataclasses.dataclass(frozen=True)
class Lookup:
    """An operation whose result is whole rows of the table at `path`, in the order of its ids."""

    path: str
    op: Op

    def operands(self, program: Program) -> tuple[Value, ...]:
        """What `rows` reads: the table from before it was cast, and the indices."""
        return _casts(self.op.inputs[0], program)[0], *self.op.inputs[1:]

    def rows(self, program: Program, known: Mapping[Value, Any]) -> jax.Array:
        """The operation's result. Only the rows are cast, where Flax casts the whole table."""
        (rows,) = self.op.bind(*read(known, self.operands(program)))
        for cast in _casts(self.op.inputs[0], program)[1:]:
            rows = rows.astype(cast.dtype)
        return rows

    def ids(self, program: Program, known: Mapping[Value, Any]) -> jax.Array:
        """The ids as the caller wrote them, given the arrays that lead up to the operation."""
        table = self.op.inputs[0]
        params = self.op.params
        if self.op.name == "slice":
            stride = params["strides"][0] if params["strides"] else 1
            return jnp.arange(params["start_indices"][0], params["limit_indices"][0], stride)
        count = params["slice_sizes"][0]
        if self.op.name == "dynamic_slice" and count != 1:
            (start,) = read(known, self.op.inputs[1:2])
            return jnp.clip(start, 0, table.shape[0] - count) + jnp.arange(count)
        return _as_given(self.op.inputs[1], table.shape[0], program, known)

    @property
    def id_column(self) -> int | None:
        """For a gather, where along the last axis of its indices the row is."""
        if self.op.name != "gather":
            return None
        return self.op.params["dimension_numbers"].start_index_map.index(0)


def _casts(value: Value, program: Program) -> list[Value]:
    """`value` as it was before any casts, and after each of them."""
    op = program.producers.get(value)
    if op is None or op.name != "convert_element_type":
        return [value]
    return [*_casts(op.inputs[0], program), value]


def reads_whole_rows(op: Op) -> bool:
    """Whether an operation only takes some of its first operand's rows."""
    row = op.inputs[0].shape[1:]
    if op.name in ("slice", "dynamic_slice"):
        return op.outputs[0].shape[1:] == row
    if op.name != "gather":
        return False
    axes = op.params["dimension_numbers"]
    rank = op.outputs[0].ndim
    return (
        tuple(op.params["slice_sizes"]) == (1, *row)
        and 0 in axes.start_index_map
        and not axes.operand_batching_dims
        and tuple(axes.offset_dims) == tuple(range(rank - len(axes.offset_dims), rank))
    )


def _as_given(ids: Value, rows: int | None, program: Program, known: Mapping[Value, Any]) -> Any:
    """Undoes the two steps of indexing that can turn an id outside the table into a row.

    They are `where(ids < 0, ids + rows, ids)`, undone once, and cutting 64 bits to 32.
    """
    op = program.producers.get(ids)
    if op is not None and _moves_ids(op):
        operands = [_as_given(each, rows, program, known) for each in op.inputs]
        if ids.dtype == np.int32 and op.inputs[0].dtype in (np.int64, np.uint64):
            operands = [operands[0].astype(np.int64).clip(-1, np.iinfo(np.int32).max)]
        return op.bind(*operands)[op.outputs.index(ids)]
    if op is not None and op.name == "select_n" and len(op.inputs) == 3 and rows is not None:
        negative, given, wrapped = op.inputs
        if _is(negative, "lt", given, 0, program) and _is(wrapped, "add", given, rows, program):
            return _as_given(given, None, program, known)
    return read(known, [ids])[0]


def _is(value: Value, name: str, operand: Value, number: int, program: Program) -> bool:
    """Whether `value` is `name(operand, number)`."""
    op = program.producers.get(value)
    if op is None or op.name != name:
        return False
    if _origin(op.inputs[0], program) is not _origin(operand, program):
        return False
    other = _origin(op.inputs[1], program)
    return other.ndim == 0 and bool(other.known_array == number)


def _origin(value: Value, program: Program) -> Value:
    """A value as it was before any copies, casts and reshapes."""
    op = program.producers.get(value)
    if op is None or not _moves_ids(op) or len(op.inputs) > 1:
        return value
    return _origin(op.inputs[0], program)


def _moves_ids(op: Op) -> bool:
    """A gather's own indices are ids of another table, so it ends the search."""
    return preserves_values(op) and op.name not in INDEXING
