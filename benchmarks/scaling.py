"""Time and scratch memory of making masks, for ten times the weights or the leaves."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsparse as js
from benchmarks import harness

HALF = js.Unstructured(0.5)
GLOBAL = js.Rule(HALF, spread="global")


def layers(count: int, shape: tuple[int, int]) -> dict[str, jax.Array]:
    keys = jax.random.split(jax.random.key(0), count)
    return {f"Dense_{i}/kernel": jax.random.normal(key, shape) for i, key in enumerate(keys)}


def megabytes(compiled: Any) -> float:
    """What a call allocates: its masks and its scratch."""
    memory = compiled.memory_analysis()
    return (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6


def growth(case: str, spec: js.Spec | None, *trees: Any) -> list[harness.Row]:
    """With no `spec`, that of the least work that gives a mask."""

    @jax.jit
    def make(params: Any) -> Any:
        return js.make_masks(params, spec) if spec else jax.tree.map(lambda w: w > 0, params)

    programs = [make.lower(tree).compile() for tree in trees]
    calls = map(functools.partial, programs, trees)
    (small, large), sizes = harness.race(*calls, rounds=9), list(map(megabytes, programs))
    return [
        harness.Row(f"{case}: time", large, "10 million", small),
        harness.Row(f"{case}: memory", sizes[1], "10 million", sizes[0], unit="MB"),
    ]


def leaf_growth(folder: Path) -> list[harness.Row]:
    """Eager calls on 10,000 tiny leaves, against 1,000."""

    def times(count: int) -> list[float]:
        params = {f"Dense_{i}/kernel": np.ones((8, 8), np.float32) for i in range(count)}
        path = folder / f"{count}.safetensors"
        js.save(path, params, {name: weight > 0 for name, weight in params.items()})
        calls = lambda: js.make_masks(params, js.Rule(HALF, list(params))), lambda: js.load(path)
        return [harness.once(call) for call in calls]

    cases = "`make_masks` with a list of their names", "`load`"
    _, few, many = map(times, (100, 1000, 10_000))  # The first warms up.
    return [
        harness.Row(f"10,000 leaves, {case}", large, "1,000 leaves", small)
        for case, small, large in zip(cases, few, many, strict=True)
    ]


def main() -> None:
    one = layers(1, (2500, 4000)), layers(1, (10_000, 10_000))
    rows = growth("One layer, unstructured", HALF, *one)
    rows += growth("One layer, 2:4", js.NM(2, 4), *one)
    rows += growth("One layer, only `w > 0`", None, *one)
    many = layers(10, (1000, 1000)), layers(100, (1000, 1000))
    rows += growth("Layers of a million, global ranking", GLOBAL, *many)
    with tempfile.TemporaryDirectory() as folder:
        rows += leaf_growth(Path(folder))
    method = (
        "Jitted `make_masks` on 100 million float32 weights against 10 million, so a ratio of 10 "
        "is linear. Memory is the compiled program's outputs and scratch. From 32 MB on, "
        "glibc maps fresh pages for each result, which is a step in the cost for each weight; a "
        "plain comparison shows it too. The rows on leaves are single eager calls."
    )
    harness.record("scaling", "Growth with the number of weights", method, rows)


if __name__ == "__main__":
    main()
