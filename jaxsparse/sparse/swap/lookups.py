"""Looking up rows of an embedding table that is sparse because it is also the output layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.layout import Axes
from jaxsparse.ir.dataflow import Step
from jaxsparse.ir.lineage import Lineage
from jaxsparse.ir.positions import numbering
from jaxsparse.ir.primitives import INDEXING
from jaxsparse.ir.program import Op
from jaxsparse.ir.weight_entries import NotAMatrix, follow_entries
from jaxsparse.sparse.implementation import Implementation
from jaxsparse.sparse.matmul import take_outputs
from jaxsparse.sparse.swap.layers import NeedsDense, check_unchanged, is_frozen


def reads_single_rows(op: Op) -> bool:
    """Whether it is `table[ids]` for a matrix."""
    if op.name not in INDEXING:
        return False
    table = op.inputs[0]
    if table.ndim != 2 or tuple(op.params["slice_sizes"]) != (1, table.shape[1]):
        return False
    last_axis = op.outputs[0].ndim - 1
    return op.name != "gather" or op.params["dimension_numbers"].offset_dims == (last_axis,)


def rows_are_outputs(step: Step, lineage: Lineage, axes: Axes) -> bool:
    """Whether the table that a lookup reads is the whole weight, with a row for each output."""
    table = step.operands[0]
    if axes.stack or lineage.parameter.aval.size != table.aval.size:
        return False
    try:
        check_unchanged(step, lineage)
        entries = follow_entries(lineage, axes)
    except (NeedsDense, NotAMatrix):
        return False
    for axis, labels in enumerate((entries.columns, entries.rows)):
        in_order = numbering(table.shape, [axis])
        if labels.shape[-2:] != in_order.shape or (labels != in_order).any():
            return False
    return True


def look_up(
    op: Op, lineage: Lineage, implementation: Implementation, weight: Any, *indices: Any
) -> list[jax.Array]:
    """Looks up the rows' numbers as the operation would, and then unpacks those rows."""
    fills = op.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
    options: dict[str, Any] = {"slice_sizes": (1, 1)}
    if fills:
        options["fill_value"] = -1
    numbers = lax.broadcasted_iota(np.int32, (weight.outputs, 1), 0)
    (ids,) = op.bind(numbers, *indices, **options)

    if is_frozen(lineage):
        weight = lax.stop_gradient(weight)
    rows = take_outputs(weight, ids[..., 0], implementation).astype(op.outputs[0].dtype)
    if fills:
        rows = jnp.where(ids < 0, jnp.asarray(op.params["fill_value"], rows.dtype), rows)
    return [rows]
