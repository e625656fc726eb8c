"""Making masks, beside `np.partition` and one elementwise comparison."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxsparse as js
from benchmarks import harness

SHAPE = (4096, 4096)


def partition_mask(scores: np.ndarray, sparsity: float) -> np.ndarray:
    """The quickest mask in NumPy. Unlike ours, it miscounts when scores tie."""
    pruned = round(sparsity * scores.size)
    return scores >= np.partition(scores.ravel(), pruned)[pruned]


def unstructured(case: str, scores: jax.Array, sparsity: float) -> harness.Row:
    pattern, on_host = js.Unstructured(sparsity), np.asarray(scores, np.float32)
    assert np.count_nonzero(pattern.mask(scores)) == scores.size - round(sparsity * scores.size)
    ours, theirs = harness.race(
        functools.partial(pattern.mask, scores),
        functools.partial(partition_mask, on_host, sparsity),
        rounds=5,
    )
    return harness.Row(case, ours, "`np.partition` and a comparison", theirs)


def main() -> None:
    weights = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    sizes = np.abs(weights)
    scores = jnp.asarray(sizes)
    sparse = jnp.where(partition_mask(sizes, 0.9), scores, 0)
    rows = [
        unstructured("Unstructured 50%, float32", scores, 0.5),
        unstructured("Unstructured 90%, float32", scores, 0.9),
        unstructured("Unstructured 50%, bfloat16 (ties)", scores.astype(jnp.bfloat16), 0.5),
        unstructured("Unstructured 95%, already 90% zeros", sparse, 0.95),
        unstructured("Unstructured 50%, already 90% zeros", sparse, 0.5),
    ]

    params, compare = {"kernel": jnp.asarray(weights)}, jax.jit(lambda scores: scores >= 0.5)
    mask, partition, whole, numpy, two_four, comparison = harness.race(
        lambda: js.Unstructured(0.5).mask(scores),
        lambda: np.partition(sizes.ravel(), sizes.size // 2),
        lambda: js.make_masks(params, js.Unstructured(0.5)),
        lambda: partition_mask(np.abs(weights), 0.5),
        lambda: js.NM(2, 4).mask(scores),
        lambda: compare(scores),
    )
    rows += [
        harness.Row("Unstructured 50%, float32", mask, "`np.partition` alone", partition),
        harness.Row("`make_masks` at 50%, NaN check included", whole, "The same in NumPy", numpy),
        harness.Row("2:4, float32", two_four, "One jitted comparison", comparison),
    ]
    method = (
        "Magnitudes of 4096×4096 Gaussian weights; medians after a warm-up. NumPy gets bfloat16 "
        "scores as float32, and is slow when most of them are equal."
    )
    harness.record("masks", "Making masks", method, rows)


if __name__ == "__main__":
    main()
