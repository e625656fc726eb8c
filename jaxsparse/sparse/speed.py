"""Whether a sparse matmul would be slower than the dense one, on this CPU.

Clear cases are decided by rule. In between, the answer depends on the CPU, its caches and the
version of XLA, so both matmuls are timed, once for each kind of layer.
"""

import concurrent.futures
import math
import statistics
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import Layout
from jaxsparse.core.messages import counted
from jaxsparse.sparse.format_choice import choose_format
from jaxsparse.sparse.formats import CSR, Bitmask
from jaxsparse.sparse.implementation import Implementation, uses_kernels
from jaxsparse.sparse.matmul import sparse_matmul
from jaxsparse.sparse.weight import to_sparse
from jaxsparse.sparse.xla import FUSED_ROWS

_MOST_TIME = 0.85
"""The share of the dense time that a swapped matmul may take. The rest allows for noise."""

_LEAST_WORK = 2**12  # Multiply-adds. Below this, the call costs more than the dense matmul.
_SURE_SIZE = 2**20  # From this many weights and up to this density, the kernels win by far.
_SURE_DENSITY = 1 / 16

# A trial is a small model of the real one, within these limits.
_TRIAL_BYTES = 2**26
_TRIAL_WORK = 2**29
_TRIAL_ROWS = 256
_LAYERS_IN_A_CALL = 8
_MOST_CALLS = 32
_LEAST_ROUNDS = 5
_LEAST_SECONDS = 0.1


class Workload(NamedTuple):
    """How a model uses a weight.

    Attributes:
        rows: The rows of x in one matmul.
        x_dtype: What the dense matmul runs in.
        dtype: What the kept values are stored in.
        outputs_first: Whether the dense weight is stored as (outputs, inputs).
        on_the_left: Whether the dense weight is the matmul's first operand.
        wanted: The share of the outputs that the model reads. The kernels compute them all.
        model_bytes: The size of all the dense weights, which decides whether they stay in cache.
        implementation: That of `sparse_matmul`.
    """

    rows: int
    x_dtype: np.dtype
    dtype: np.dtype
    outputs_first: bool
    on_the_left: bool
    wanted: float
    model_bytes: int
    implementation: Implementation


_measured: dict[Hashable, float] = {}
"""Sparse time over dense time, for each kind of layer that was timed."""


def why_slower(masks: np.ndarray, workload: Workload) -> str | None:
    """Why a weight with masks of (layers, outputs, inputs) should stay dense, or None."""
    _, outputs, inputs = masks.shape
    density = np.count_nonzero(masks) / masks.size
    slower = f"it would be slower at this size and sparsity, for {counted(workload.rows, 'row')}"
    if inputs * outputs * workload.rows < _LEAST_WORK:
        return slower
    format = None
    if uses_kernels(workload.implementation):
        if inputs * outputs >= _SURE_SIZE and density <= _SURE_DENSITY * workload.wanted:
            return None
    else:
        format = choose_format(masks, plain_jax=True)
        if isinstance(format, Bitmask) or (isinstance(format, CSR) and workload.rows > FUSED_ROWS):
            return "it would be slower in plain JAX, which on a CPU has to unpack it"
    if jax.process_count() > 1:
        return "it may be slower, and processes that timed it could disagree"
    kind = outputs, inputs, _density_class(density), format, workload
    if kind not in _measured:
        fullest = max(masks, key=np.count_nonzero)
        # A new thread is outside the caller's mesh, trace and other contexts.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            _measured[kind] = pool.submit(time_ratio, fullest, workload).result()
    return slower if _measured[kind] > _MOST_TIME * workload.wanted else None


def _density_class(density: float) -> int:
    """Densities within about 9% of each other share one timing."""
    return round(8 * math.log2(max(density, 1e-6)))


def time_ratio(mask: np.ndarray, workload: Workload) -> float:
    """The time of the sparse matmul over that of the dense, for a mask of (outputs, inputs)."""
    rows = min(workload.rows, _TRIAL_ROWS)
    most_weights = min(_TRIAL_BYTES // workload.x_dtype.itemsize, _TRIAL_WORK // rows)
    most_outputs = max(most_weights // mask.shape[1] // 256, 1) * 256
    mask = mask[:most_outputs]
    x = jnp.asarray(np.ones((rows, mask.shape[1]), workload.x_dtype))
    matrix = mask.astype(workload.x_dtype)
    dense = jnp.asarray(matrix if workload.outputs_first else matrix.T)
    sparse = to_sparse(
        matrix,
        mask,
        layout=Layout(inputs=1, outputs=0),
        dtype=workload.dtype,
        implementation=workload.implementation,
    )

    def dense_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
        summed = 1 if workload.outputs_first else 0
        if workload.on_the_left:
            return jnp.tensordot(weight, x, (summed, 1)).T
        return jnp.tensordot(x, weight, (1, summed))

    def packed_matmul(x: jax.Array, weight: Any) -> jax.Array:
        return sparse_matmul(x, weight, implementation=workload.implementation)

    # Copies of the weight stand for the model's other layers, which push it out of the cache.
    model_copies = max(workload.model_bytes // dense.nbytes, 1)
    copies = min(model_copies, max(most_weights // mask.size, 1), _LAYERS_IN_A_CALL * _MOST_CALLS)
    run_dense = _chain(dense_matmul, x, dense, copies)
    run_sparse = _chain(packed_matmul, x, sparse, copies)
    # A small model finds the cache as its own last run left it.
    warm = workload.model_bytes <= _TRIAL_BYTES
    ratios: list[float] = []
    deadline = time.perf_counter() + _LEAST_SECONDS
    while len(ratios) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        dense_time = _seconds(run_dense, warm)
        ratios.append(_seconds(run_sparse, warm) / dense_time)
    return statistics.median(ratios)


def _seconds(run: Callable[[], None], warm: bool) -> float:
    if warm:
        run()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _chain(
    matmul: Callable[[jax.Array, Any], jax.Array], x: jax.Array, weight: Any, copies: int
) -> Callable[[], None]:
    """A compiled function that multiplies by about so many copies of a weight, one by one."""
    layers = min(copies, _LAYERS_IN_A_CALL)

    @jax.jit
    def call(x: jax.Array, weights: list[Any]) -> list[jax.Array]:
        results = []
        for each in weights:
            results.append(matmul(x, each))
            # As in a model, each layer waits for the one before.
            x = x.at[0, 0].set(jnp.tanh(results[-1][0, 0]))
        return results

    def copy() -> Any:
        return jax.tree.map(lambda array: jax.device_put(np.array(array)), weight)

    groups = []
    for _ in range(copies // layers):
        groups.append([copy() for _ in range(layers)])

    def run() -> None:
        for weights in groups:
            jax.block_until_ready(call(x, weights))

    run()
    return run
