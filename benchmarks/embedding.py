"""A step of row-sparse Adagrad: against table size, a dense gradient, and PyTorch.

PyTorch runs in the interpreter that `TORCH_PYTHON` names, by default this one. The tables take
about 7 GB of memory.
"""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsparse as js
from benchmarks import harness
from jaxsparse.masks.packing import PackedMask

COLUMNS, BATCH, STEPS, RUNS = 64, 4096, 201, 5
SMALL, LARGE = 1_000_000, 10_000_000


class Trainer:
    """Each call takes one donated step, on ids that no earlier step had."""

    def __init__(self, tx: optax.GradientTransformation, rows: int, *, dense: bool = False) -> None:
        rng = np.random.default_rng(0)
        values = jnp.asarray(rng.standard_normal((BATCH, COLUMNS), dtype=np.float32))
        batches = [jnp.asarray(ids) for ids in rng.integers(rows, size=(STEPS + 1, BATCH))]

        def step(params: dict, state: optax.OptState, ids: jax.Array, values: jax.Array) -> tuple:
            grad = js.embedding.RowGrad(ids, values)
            if dense:
                grad = jnp.zeros_like(params["table"]).at[ids].add(values)
            updates, state = tx.update({"table": grad}, state, params)
            return js.embedding.apply_updates(params, updates), state

        params = {"table": jnp.ones((rows, COLUMNS))}
        self.carried, self.batches, self.values = (params, tx.init(params)), iter(batches), values
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*self.carried, batches[0], values)
        self.step = lowered.compile()

    def __call__(self) -> tuple:
        self.carried = self.step(*self.carried, next(self.batches), self.values)
        return self.carried

    @property
    def scratch_mebibytes(self) -> float:
        return self.step.memory_analysis().temp_size_in_bytes / 2**20


def masked(rows: int) -> Trainer:
    """Half of the weights are pruned, at random."""
    bits = np.random.default_rng(1).integers(256, size=(rows, COLUMNS // 8), dtype=np.uint8)
    masks = {"table": PackedMask(bits, (rows, COLUMNS), axis=1)}
    return Trainer(js.embedding.adagrad(0.1, masks=masks), rows)


def against_size() -> list[harness.Row]:
    small, large = masked(SMALL), masked(LARGE)
    small_ms, large_ms = harness.race(small, large, rounds=STEPS)
    scratch = large.scratch_mebibytes, small.scratch_mebibytes
    return [
        harness.Row("10M rows, masked", large_ms, "1M rows, masked", small_ms),
        harness.Row("10M rows, masked: scratch", scratch[0], "1M rows", scratch[1], "MiB"),
    ]


def against_peers() -> list[harness.Row]:
    trainers = {
        "1M rows": lambda: Trainer(js.embedding.adagrad(0.1), SMALL),
        "1M rows, masked": lambda: masked(SMALL),
    }
    times: dict[str, list[float]] = {case: [] for case in trainers}
    torch_times = []
    for _ in range(RUNS):
        for case, trainer in trainers.items():
            times[case] += harness.race(trainer(), rounds=STEPS)
        torch_times.append(harness.run_torch("embedding_peer.py", SMALL, COLUMNS, BATCH, STEPS))
    (dense_ms,) = harness.race(Trainer(optax.adagrad(0.1), SMALL, dense=True))
    rows = []
    for case, own in times.items():
        ours = statistics.median(own)
        rows.append(harness.Row(case, ours, "optax.adagrad, dense", dense_ms))
        if None not in torch_times:
            torch_ms = statistics.median(torch_times)
            rows.append(harness.Row(case, ours, "PyTorch sparse Adagrad", torch_ms))
    return rows


def main() -> None:
    harness.record(
        "embedding",
        "Row-sparse Adagrad",
        f"One optimizer step with donation, on {BATCH:,} fresh uniform ids and {COLUMNS} float32 "
        f"columns; median of {STEPS}, or of 9 for optax, whose time includes scattering the dense "
        "gradient. The two sizes take turns step by step. PyTorch has a process of its own, so "
        f"against the peers each runs alone, and the median of {RUNS} runs in turn counts. Neither "
        "peer has a mask.",
        against_size() + against_peers(),
    )


if __name__ == "__main__":
    main()
