"""The time that one-shot pruning takes, against a forward pass, and as depth grows.

    python -m benchmarks.one_shot [Wanda] [SparseGPT] [ADMM] [depth]

It downloads distilgpt2. The cases that are not named keep their saved rows.
"""

import argparse
import functools
from typing import Any

import jax
import numpy as np

import jaxsparse as js
from benchmarks import harness
from jaxsparse.models.architectures import gpt2

SOLVERS = {"Wanda": js.Wanda(), "SparseGPT": js.SparseGPT(), "ADMM": js.ADMM()}
HALF = js.Unstructured(0.5)
METHOD = (
    "The whole of one `one_shot` call at 50% on distilgpt2, with 32 windows of 512 random tokens "
    "in batches of two, from empty caches, so with all its compilation. The baseline is the jitted "
    "blocks over the same batches, already compiled: the mean of a pass before and one after. The "
    "depth row is ADMM on a GPT-2 of width 64, with the solver already compiled. Its baseline is "
    "the straight line through the times for 2 and 24 blocks, so fixed costs count once. Each of "
    "its times is the median of three."
)


def blocks(model: Any, params: Any, ids: jax.Array) -> jax.Array:
    return model.apply({"params": params}, ids, head=False)


def seconds(model: Any, params: Any, batches: np.ndarray, solver: js.Solver) -> float:
    fn = functools.partial(blocks, model)
    return harness.once(lambda: js.one_shot(fn, params, batches, HALF, solver=solver).params) / 1e3


def against_forward(names: list[str]) -> list[harness.Row]:
    model, params = js.models.load("distilbert/distilgpt2")
    batches = np.random.default_rng(0).integers(model.config.vocab, size=(16, 2, 512))
    jitted = jax.jit(functools.partial(blocks, model.module))
    forward = jitted.lower(params, batches[0]).compile()  # Outlives clear_caches.
    forward(params, batches[0]).block_until_ready()

    def forward_seconds() -> float:
        return sum(harness.once(functools.partial(forward, params, b)) for b in batches) / 1e3

    rows, before = [], forward_seconds()
    for name in names:
        jax.clear_caches()
        ours = seconds(model.module, params, batches, SOLVERS[name])
        after = forward_seconds()
        baseline, before = (before + after) / 2, after
        rows.append(harness.Row(f"distilgpt2, {name}", ours, "forward pass", baseline, "s"))
    return rows


def against_depth() -> harness.Row:
    rng = np.random.default_rng(0)
    batches = rng.integers(256, size=(4, 2, 64))

    def at(depth: int) -> float:
        config = gpt2.Config(256, 64, 64, depth, heads=2, key_heads=2, head_size=32, mlp_width=64)
        model = gpt2.GPT2(config)
        shapes = jax.eval_shape(model.init, jax.random.key(0), batches[0])["params"]
        params = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, "f") / 8, shapes)
        return seconds(model, params, batches, js.ADMM())

    at(2)
    few, some, many = np.median([[at(depth) for depth in (2, 24, 96)] for _ in range(3)], axis=0)
    linear = few + (some - few) * (96 - 2) / (24 - 2)
    return harness.Row("96 blocks", float(many), "linear growth", float(linear), "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {[*SOLVERS, 'depth']} (default: all)")
    cases = parser.parse_args().cases or [*SOLVERS, "depth"]
    if unknown := set(cases) - {*SOLVERS, "depth"}:
        parser.error(f"{sorted(unknown)} are not among {[*SOLVERS, 'depth']}")
    solvers = [name for name in SOLVERS if name in cases]
    rows = against_forward(solvers) if solvers else []
    rows += [against_depth()] if "depth" in cases else []
    merged = harness.saved_rows("one_shot") | {row.case: row for row in rows}
    harness.record("one_shot", "One-shot pruning", METHOD, merged.values())


if __name__ == "__main__":
    main()
