"""A whole Adam step in sparse form, beside masks, a dense model, BCSR and SparseProp.

python -m benchmarks.sparse_step [steps] [blocks] [memory] [refresh]
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import sparse

import jaxsparse as js
from benchmarks import harness
from benchmarks.harness import Row

WIDTH = 2048
LAYERS = 4
BLOCK = (128, 128)
TURN = 6  # Steps that are timed together.
EVERY = 6  # Steps between refreshes.
ADAM = optax.adam(1e-4)
MODEL = f"{LAYERS} float32 layers of {WIDTH}×{WIDTH} with tanh"


def loss_fn(params: dict[str, Any], x: jax.Array) -> jax.Array:
    hidden = x
    for weight in params.values():
        hidden = jnp.tanh(hidden @ weight)
    return optax.l2_loss(hidden, x).mean()


class Run:
    """A training loop with a compiled step, which reuses the memory of its params and state."""

    def __init__(self, fn: Callable[..., Any], params: Any, tx: Any, x: jax.Array) -> None:
        def step(params: Any, state: Any, x: jax.Array) -> tuple[Any, Any, jax.Array]:
            loss, grads = jax.value_and_grad(fn, allow_int=True)(params, x)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss

        self.x = x
        self.params = jax.tree.map(jnp.copy, params)
        self.state = jax.tree.map(jnp.copy, tx.init(params))
        start = time.perf_counter()
        self.step = jax.jit(step, donate_argnums=(0, 1)).lower(params, self.state, x).compile()
        self.compile_seconds = time.perf_counter() - start

    def __call__(self) -> Any:
        self.params, self.state, self.loss = self.step(self.params, self.state, self.x)
        return self.params


def pruned(pattern: Any, rows: int) -> tuple[Any, Any, jax.Array]:
    """Params, their masks and a batch. Each layer keeps the size of its inputs."""
    rng = np.random.default_rng(0)
    scale = (WIDTH * (1 - pattern.sparsity)) ** -0.5
    params = {}
    for number in range(LAYERS):
        params[f"w{number}"] = scale * rng.standard_normal((WIDTH, WIDTH), np.float32)
    rule = js.Rule(pattern, where=list(params), score=js.scores.random)
    params, masks = js.prune(jax.device_put(params), rule, key=jax.random.key(0))
    return params, masks, jnp.asarray(rng.standard_normal((rows, WIDTH), np.float32))


def sparse_run(params: Any, masks: Any, x: jax.Array, method: Any = None, **options: Any) -> Run:
    fast_fn, fast = js.accelerate(loss_fn, params, masks, x, trainable=True, **options)
    return Run(fast_fn, fast, js.sparsify(ADAM, method), x)


def bcsr_run(params: Any, x: jax.Array) -> Run:
    """Only the values train. Activations stay transposed, as BCSR is quickest on the left."""
    matrices = {name: sparse.BCSR.fromdense(weight.T) for name, weight in params.items()}

    def bcsr_loss(values: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        hidden = x.T
        for name, matrix in matrices.items():
            arrays = (values[name], matrix.indices, matrix.indptr)
            hidden = jnp.tanh(sparse.BCSR(arrays, shape=matrix.shape) @ hidden)
        return optax.l2_loss(hidden, x.T).mean()

    values = {name: matrix.data for name, matrix in matrices.items()}
    return Run(bcsr_loss, values, ADAM, x)


def race(*runs: Run) -> list[float]:
    """Milliseconds of a step of each. They take turns of several steps, as a loop would run."""

    def turn(run: Run) -> None:
        for _ in range(TURN):
            jax.block_until_ready(run())

    times = harness.race(*(functools.partial(turn, run) for run in runs), rounds=5)
    return [each / TURN for each in times]


def race_against_masks(case: str, params: Any, masks: Any, x: Any, **options: Any) -> list[Row]:
    ours = sparse_run(params, masks, x, **options)
    masked = Run(loss_fn, params, js.sparsify(ADAM, masks), x)
    dense = Run(loss_fn, params, ADAM, x)
    ours_ms, masked_ms, dense_ms = race(ours, masked, dense)
    np.testing.assert_allclose(ours.loss, masked.loss, rtol=1e-3)
    return [Row(case, ours_ms, "Masks", masked_ms), Row(case, ours_ms, "Dense", dense_ms)]


def steps() -> None:
    rows = []
    for batch in (256, 32):
        for sparsity in (0.8, 0.9, 0.95, 0.99):
            case = f"{batch} rows, {sparsity:.0%}"
            params, masks, x = pruned(js.Unstructured(sparsity), batch)
            rows += race_against_masks(case, params, masks, x)
            ours_ms = rows[-1].ours
            peer_ms = harness.run_torch("sparse_step_peer.py", LAYERS, WIDTH, batch, sparsity)
            if peer_ms is not None:
                rows.append(Row(case, ours_ms, "SparseProp", peer_ms))
            (bcsr_ms,) = harness.race(bcsr_run(params, x), rounds=1)
            rows.append(Row(case, ours_ms, "BCSR", bcsr_ms))
    harness.record(
        "sparse_step",
        "A training step in sparse form",
        f"The loss, its gradient and an Adam update for {MODEL}, with a fixed random pattern. "
        "Each time is a median over turns of six steps, without compilation. "
        "SparseProp 0.1.14 is built for this CPU, with "
        "PyTorch's fused Adam and its best number of threads. BCSR is `jax.experimental.sparse`.",
        rows,
    )


def blocks() -> None:
    rows = []
    for batch in (256, 32):
        for sparsity in (0.5, 0.75, 0.875):
            params, masks, x = pruned(js.Block(sparsity, BLOCK, per_output=True), batch)
            case = f"{batch} rows, {100 * sparsity:g}%"
            rows += race_against_masks(case, params, masks, x, implementation="xla")
    harness.record(
        "sparse_step_blocks",
        "A training step with blocks, in plain JAX",
        f"The same step with `js.Block(sparsity, {BLOCK}, per_output=True)` and "
        '`implementation="xla"`, which is what a GPU or a TPU runs.',
        rows,
    )


def megabytes(run: Run) -> float:
    """Of the params, a gradient of each of their floating-point arrays, and the state."""
    params = jax.tree.leaves(run.params)
    grads = [leaf for leaf in params if leaf.dtype == np.float32]
    return sum(leaf.nbytes for leaf in params + grads + jax.tree.leaves(run.state)) / 1e6


def scratch_megabytes(run: Run) -> float:
    return run.step.memory_analysis().temp_size_in_bytes / 1e6


def memory() -> None:
    params, masks, x = pruned(js.Unstructured(0.9), 256)
    ours = sparse_run(params, masks, x)
    others = {
        "Masks": Run(loss_fn, params, js.sparsify(ADAM, masks), x),
        "Dense": Run(loss_fn, params, ADAM, x),
    }
    sizes = {
        "Weights, indices, gradients and state": megabytes,
        "The compiled step's scratch, with the gradients": scratch_megabytes,
    }
    rows = []
    for case, size in sizes.items():
        for name, other in others.items():
            rows.append(Row(case, size(ours), name, size(other), "MB"))
    harness.record(
        "sparse_step_memory",
        "Memory for a training step",
        "The same step with 256 rows at 90%. The scratch is XLA's own count.",
        rows,
    )


def time_refreshes(run: Run, fixed: Run) -> tuple[float, float, float]:
    """Milliseconds of a step with a fixed pattern, of one between refreshes, and of a refresh."""
    fixed_times, between, refreshes = [], [], []
    for _ in range(7):
        period = sorted(harness.once(run) for _ in range(EVERY))
        ordinary = statistics.median(period[:-3])  # A refresh touches up to three steps.
        between.append(ordinary)
        refreshes.append(sum(period) - EVERY * ordinary)
        fixed_times += [harness.once(fixed) for _ in range(3)]
    return tuple(statistics.median(times) for times in (fixed_times, between, refreshes))


def refresh() -> None:
    rows = []
    schedule = {"end": 10**6, "every": EVERY, "key": jax.random.key(1)}
    for batch in (256, 32):
        params, masks, x = pruned(js.Unstructured(0.9), batch)
        fixed = sparse_run(params, masks, x)
        for method, candidates in ((js.SET, 0.0), (js.GSE, 1.0)):
            run = sparse_run(params, masks, x, method(**schedule), candidates=candidates)
            fixed_ms, between_ms, refresh_ms = time_refreshes(run, fixed)
            case = f"{method.__name__}, {batch} rows"
            rows.append(Row(f"{case}: a step", between_ms, "a fixed pattern's", fixed_ms))
            rows.append(Row(f"{case}: a refresh", refresh_ms, "its own step", between_ms))
            if batch == 256:
                masked = Run(loss_fn, params, js.sparsify(ADAM, js.SET(masks, **schedule)), x)
                seconds = run.compile_seconds
                case = f"{method.__name__}: compilation"
                rows.append(Row(case, seconds, "SET with masks", masked.compile_seconds, "s"))
    harness.record(
        "sparse_step_refresh",
        "Changing the pattern in sparse form",
        "The same step at 90%. A refresh swaps 30% of the kept weights, and its time is what it "
        "adds to the steps. By default there is one in 100 steps. GSE has a candidate for each "
        "kept weight.",
        rows,
    )


PARTS = {"steps": steps, "blocks": blocks, "memory": memory, "refresh": refresh}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    for name in parser.parse_args().parts or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main()
