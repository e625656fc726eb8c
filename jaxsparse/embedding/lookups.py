"""Finding where a traced function reads rows of a table, and which rows."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.primitives import preserves_values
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
        table, params = self.op.inputs[0], self.op.params
        if self.op.name == "slice":
            stride = params["strides"][0] if params["strides"] else 1
            return jnp.arange(params["start_indices"][0], params["limit_indices"][0], stride)
        if self.op.name == "dynamic_slice" and (count := params["slice_sizes"][0]) != 1:
            (start,) = read(known, self.op.inputs[1:2])
            return jnp.clip(start, 0, table.shape[0] - count) + jnp.arange(count)
        return _as_given(self.op.inputs[1], table.shape[0], program, known)

    @property
    def id_column(self) -> int | None:
        """For a gather, where along the last axis of its indices the row is."""
        if self.op.name != "gather":
            return None
        return self.op.params["dimension_numbers"].start_index_map.index(0)


def find_lookups(program: Program, tables: Mapping[str, Value]) -> list[Lookup]:
    """Every lookup of the tables. Any other use would make the gradient dense, and is refused."""
    lookups = []

    def rule(step: Step, paths: list[str | None]) -> Sequence[str | None]:
        if step.kind == "copy" and step.preserves_values:
            return [] if step.op.name == "stop_gradient" else paths
        if paths[0] is None or not _reads_whole_rows(step.op):
            raise ValueError(_refusal(next(filter(None, paths)), step.op))
        lookups.append(Lookup(paths[0], step.op))
        return []

    # The rows become inputs of the program, which those of a loop or a branch cannot be.
    flow = Dataflow(program, enters=lambda op: False)
    flow.forward({value: path for path, value in tables.items()}, rule)
    return lookups


def _casts(value: Value, program: Program) -> list[Value]:
    """`value` as it was before any casts, and after each of them."""
    op = program.producers.get(value)
    if op is None or op.name != "convert_element_type":
        return [value]
    return [*_casts(op.inputs[0], program), value]


def _reads_whole_rows(op: Op) -> bool:
    row = op.inputs[0].shape[1:]
    if op.name in ("slice", "dynamic_slice"):
        return op.outputs[0].shape[1:] == row
    if op.name != "gather":
        return False
    axes, rank = op.params["dimension_numbers"], op.outputs[0].ndim
    return (
        tuple(op.params["slice_sizes"]) == (1, *row)
        and 0 in axes.start_index_map
        and not axes.operand_batching_dims
        and tuple(axes.offset_dims) == tuple(range(rank - len(axes.offset_dims), rank))
    )


def _refusal(path: str, op: Op) -> str:
    if op.bodies:
        return (
            f"The table {path!r} is passed into a `{op.name}` at {op.source}, where its lookups "
            "cannot be followed. Look the rows up first, and pass those in."
        )
    return (
        f"The table {path!r} is used by `{op.name}` at {op.source}, which is not a lookup of whole "
        "rows, so its gradient would be dense. Look the rows up first and work on those; wrap the "
        "table in jax.lax.stop_gradient there; or leave it out of `tables` to train it densely."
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
    left, right = (_origin(each, program) for each in op.inputs)
    return (
        left is _origin(operand, program) and right.ndim == 0 and bool(right.known_array == number)
    )


def _origin(value: Value, program: Program) -> Value:
    while (op := program.producers.get(value)) and _moves_ids(op):
        if len(op.inputs) > 1:
            break
        value = op.inputs[0]
    return value


def _moves_ids(op: Op) -> bool:
    """A gather's own indices are ids of another table, so it ends the search."""
    return preserves_values(op) and op.name not in ("gather", "dynamic_slice")
