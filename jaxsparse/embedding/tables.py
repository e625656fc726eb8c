"""Reading and writing rows of a table that stays where it is, on one device or split over many.

Ids and rows are made whole on every device. Each device then serves the rows that it holds, and
the compiler has no reason to move the table.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxsparse.core.layout import Shape
from jaxsparse.core.sharding import fitting_spec, freely_sharded, is_traced, place_like


def replicate(array: jax.Array, table: jax.Array) -> jax.Array:
    """Makes a batch-sized array whole on every device of the table's mesh, or else of its own."""
    mesh = jax.typeof(table).sharding.mesh
    mesh = jax.typeof(array).sharding.mesh if mesh.empty else mesh
    whole = NamedSharding(mesh, PartitionSpec())
    if mesh.explicit_axes:
        array = jax.sharding.reshard(array, whole)
    return jax.lax.with_sharding_constraint(array, whole) if mesh.auto_axes else array


def read_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, with zeros for ids outside the table."""

    def read(table: jax.Array, ids: jax.Array) -> jax.Array:
        return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    return replicate(freely_sharded(read, table, replicate(ids, table)), table)


def write_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Replaces rows. Ids outside the table are dropped, and no other may be repeated."""

    def write(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        return table.at[ids].set(rows, mode="drop", wrap_negative_indices=False)

    rows = replicate(rows.astype(table.dtype), table)
    return freely_sharded(write, table, replicate(ids, table), rows, like=table)


def per_row(vector: jax.Array, ndim: int) -> jax.Array:
    """Adds trailing axes, so that one value for each row broadcasts against rows of rank `ndim`."""
    return jnp.expand_dims(vector, tuple(range(vector.ndim, ndim)))


def row_shape(table: Any) -> Shape:
    """The shape of one value for each row: `(rows, 1)`."""
    return np.shape(table)[:1] + (1,) * (np.ndim(table) - 1)


def full_beside(table: Any, shape: Shape, value: Any, dtype: Any) -> jax.Array:
    """A new array of the table's shape or its `row_shape`, split over devices as it is."""
    if not is_traced(table):
        return jnp.full(shape, value, dtype, device=sharding_beside(table, shape))
    return place_traced(jnp.full(shape, value, dtype), table)


def place_traced(array: jax.Array, table: jax.Array) -> jax.Array:
    """Splits an array of the table's shape or its `row_shape` as a traced table is split."""
    if array.shape != table.shape:  # Only the sharding of this sum is used, never its value.
        table = table.sum(tuple(range(1, table.ndim)), keepdims=True)
    return place_like(array, table)


def place_scalars(scalars: Any, tables: Any) -> Any:
    """Puts scalars on the tables' mesh, as a step would, so that the second does not recompile."""
    found = [] if is_traced(tables) else [sharding_beside(t, ()) for t in jax.tree.leaves(tables)]
    whole = next((each for each in found if isinstance(each, NamedSharding)), None)
    return scalars if whole is None else jax.device_put(scalars, whole)


def sharding_beside(table: Any, shape: Shape) -> jax.sharding.Sharding | None:
    """The sharding of a concrete table, along each axis where `shape` splits evenly."""
    if not (isinstance(table, jax.Array) and table.committed):
        return None
    if isinstance(table.sharding, NamedSharding) and shape != table.shape:
        return table.sharding.update(spec=fitting_spec(table.sharding, shape))
    return table.sharding
