"""Keeping the axes that `vmap` adds to a tagged value in front.

Inside a mapped function JAX leaves them wherever is cheapest: `vmap(lambda x: w @ x)` has the
batch last until it returns. Whoever fetches or feeds the value would meet it transposed.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.interpreters import ad, batching, mlir

source_info_util.register_exclusion(__file__)

# A primitive, since a `jit` or a loop is traced first and mapped afterwards.
BATCH_FIRST = core.Primitive("batch_first")


class BatchFirstName(str):
    """The name of a value that comes out of `batch_first`.

    A `Program` leaves that primitive out, so that a tag is one operation. By this type it knows
    where to apply it again when it runs.
    """


def batch_first(array: Any) -> Any:
    """The identity, which under `vmap` moves the mapped axis to the front."""
    return BATCH_FIRST.bind(array)


def _batch(arrays: Sequence[Any], mapped_axes: Sequence[int]) -> tuple[Any, int]:
    return batch_first(jnp.moveaxis(arrays[0], mapped_axes[0], 0)), 0


BATCH_FIRST.def_impl(lambda array: array)
BATCH_FIRST.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(BATCH_FIRST, lambda _, array: [array])
ad.primitive_jvps[BATCH_FIRST] = lambda primals, tangents: (batch_first(*primals), *tangents)
batching.primitive_batchers[BATCH_FIRST] = _batch
