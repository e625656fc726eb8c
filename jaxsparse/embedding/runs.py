"""Bringing the repeats of each id together, in arrays whose sizes do not depend on the ids."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsparse.core.dtypes import wide_dtype
from jaxsparse.embedding.rows import RowGrad
from jaxsparse.embedding.tables import per_row, replicate


class Runs(NamedTuple):
    """A `RowGrad` whose ids are sorted, so that the repeats of each id form a run.

    Attributes:
        ids: Flat and rising. Every id outside the table has become the number of rows.
        values: The rows, which need not be in the order of `ids`.
        ends: For each row of `values`, the place in `ids` where its run ends.
    """

    ids: jax.Array
    values: jax.Array
    ends: jax.Array

    @property
    def first(self) -> jax.Array:
        """Whether each place starts a run."""
        return jnp.concatenate([jnp.ones(1, bool), self.ids[1:] != self.ids[:-1]])

    @property
    def unique_ids(self) -> jax.Array:
        """Each id at the end of its run, and -1 elsewhere."""
        return jnp.where(jnp.roll(self.first, -1), self.ids, -1)

    def total(self, values: jax.Array) -> jax.Array:
        """Sums an array in the order of `self.values` into the ends of the runs."""
        return jax.ops.segment_sum(values, self.ends, len(self.ids))

    def in_order(self) -> "Runs":
        """With the values in the order of the ids. The repeats of an id keep their order."""
        ends, order = lax.sort_key_val(self.ends, jnp.arange(len(self.ends)), is_stable=True)
        return Runs(self.ids, self.values[order], ends)

    def running_total(self, values: jax.Array) -> jax.Array:
        """A cumulative sum within each run. A difference of global sums would cancel."""

        def join(left: tuple, right: tuple) -> tuple:
            restarts = per_row(right[0], values.ndim)
            return left[0] | right[0], jnp.where(restarts, right[1], left[1] + right[1])

        return lax.associative_scan(join, (self.first, values))[1]


def find_runs(grad: RowGrad, table: jax.Array) -> Runs:
    """Sorts a gradient's ids for `table` or its accumulator, and widens its values to float32."""
    rows, row = table.shape[0], grad.values.shape[grad.ids.ndim :]
    ids = replicate(grad.ids, table).ravel()
    values = replicate(grad.values, table).reshape(len(ids), *row).astype(wide_dtype(table))
    if not len(ids):
        ids, values = jnp.full(1, -1), jnp.zeros((1, *row), values.dtype)
    ids = jnp.where((ids >= 0) & (ids < rows), ids, rows)
    # Sorting the ids alone and searching them is quicker than sorting the rows along with them.
    rising = lax.sort(ids)
    ends = jnp.searchsorted(rising, ids, side="right", method="scan_unrolled") - 1
    return Runs(rising, values, ends)
