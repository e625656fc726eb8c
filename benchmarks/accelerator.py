"""Masks, training steps and sparse matmuls on a GPU or a TPU, in a few minutes.

It needs only JAX, Flax and optax. The figures go to `results/<device>/accelerator.json`.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsparse as js
from benchmarks import harness, training

LAYERS = 8


def mask_rows(width: int) -> list[harness.Row]:
    scores = jnp.abs(jax.random.normal(jax.random.key(0), (width, 7 * width // 2)))

    def by_sorting(scores: jax.Array) -> jax.Array:
        return scores >= jnp.sort(scores.ravel(), stable=False)[scores.size // 2]

    contenders = js.Unstructured(0.5).mask, by_sorting, js.NM(2, 4).mask, lambda s: s >= 0.5
    half, sort, two_four, comparison = harness.race(
        *(functools.partial(jax.jit(fn), scores) for fn in contenders)
    )
    return [
        harness.Row("Mask, unstructured 50%", half, "A sort and a comparison", sort),
        harness.Row("Mask, 2:4", two_four, "One comparison", comparison),
    ]


def chain(multiply: Callable[..., jax.Array], x: jax.Array, weight: Any) -> Callable[[], object]:
    """Matmuls with copies of one weight, which together do not fit the device's cache."""
    weights = [jax.tree.map(jnp.copy, weight) for _ in range(LAYERS)]
    run = jax.jit(lambda x, weights: functools.reduce(multiply, weights, x))
    return functools.partial(run, x, weights)


def matmul_rows(width: int) -> list[harness.Row]:
    dense = jax.random.normal(jax.random.key(0), (width, width), jnp.bfloat16) / width**0.5
    rng = np.random.default_rng(0)
    masks = {
        "2:4": js.NM(2, 4).mask(jnp.abs(dense)),
        **{f"{s:.0%}": rng.random(dense.shape, np.float32) >= s for s in (0.5, 0.9)},
    }
    weights = {name: js.to_sparse(dense, mask) for name, mask in masks.items()}
    sparse_matmul = functools.partial(js.sparse_matmul, implementation="xla")
    rows = []
    for count in (1, 256):
        x = jax.random.normal(jax.random.key(1), (count, width), jnp.bfloat16)
        sparse = (chain(sparse_matmul, x, weight) for weight in weights.values())
        baseline, *times = harness.race(chain(jnp.matmul, x, dense), *sparse, rounds=21)
        rows += [
            harness.Row(f"Matmul, {name}, batch {count}", time / LAYERS, "Dense", baseline / LAYERS)
            for name, time in zip(weights, times, strict=True)
        ]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--width", type=int, default=4096, help="of a layer; a multiple of 8")
    width = parser.parse_args().width
    if width < 8 or width % 8:
        parser.error(f"--width is {width}, but it must be a positive multiple of 8")
    on_cpu = jax.default_backend() == "cpu"
    if on_cpu and width > 256:
        parser.error("JAX finds no GPU or TPU. To try the command on a CPU, give --width 64")
    rows = [
        *mask_rows(width),
        *training.step_rows(width, batch=width // 2, rounds=21),
        *matmul_rows(2 * width),
    ]
    method = (
        f"Medians after a warm-up. Masks: {width}×{7 * width // 2} float32 scores. Steps: "
        f"{LAYERS} float32 layers of {width}×{width}, batch {width // 2}, AdamW. Matmuls: each of "
        f"{LAYERS} bfloat16 layers of {2 * width}×{2 * width} in one call; the dense one is "
        "`jnp.matmul`, for which XLA picks the faster of cuBLAS and its own kernel."
    )
    if on_cpu:
        harness.show(rows)
    else:
        harness.record("accelerator", "On an accelerator", method, rows)


if __name__ == "__main__":
    main()
