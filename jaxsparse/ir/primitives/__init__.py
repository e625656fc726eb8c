"""What each JAX primitive does with values, axes and positions, and its FLOPs.

To add a primitive, give it a row in `table.py`. If no rule for its signature fits, write one in
the file of its kind: `entrywise.py`, `reshaping.py`, `slicing.py` or `matmul.py`.
"""

from jaxsparse.ir.primitives.table import (
    GENERATORS,
    GRADIENT_STOPS,
    INDEXING,
    JOINS,
    PRIMITIVES,
    RANDOM_DRAWS,
    REORDERINGS,
    SORTS,
    SUMS,
    Kind,
    flops_of,
    kind_of,
    matrix_axes,
    preserves_values,
    sign_in_sum,
    signature_of,
)

__all__ = [
    "GENERATORS",
    "GRADIENT_STOPS",
    "INDEXING",
    "JOINS",
    "PRIMITIVES",
    "RANDOM_DRAWS",
    "REORDERINGS",
    "SORTS",
    "SUMS",
    "Kind",
    "flops_of",
    "kind_of",
    "matrix_axes",
    "preserves_values",
    "sign_in_sum",
    "signature_of",
]
