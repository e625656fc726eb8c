"""Pruning a model by magnitude, beside `torch.nn.utils.prune` and `WeightNormSparsifier`."""

import functools

import jax

import jaxsparse as js
from benchmarks import harness

LAYERS, WIDTH = 4, 2048
CASES = [
    ("50% of each layer", js.Unstructured(0.5), "`l1_unstructured`"),
    ("50% globally", js.Rule(js.Unstructured(0.5), spread="global"), "`global_unstructured`"),
    ("2:4", js.NM(2, 4), "`WeightNormSparsifier`"),
]


def main() -> None:
    methods = "layerwise", "globally", "two_of_four"
    theirs = harness.run_torch("torch_pruning_peer.py", [[WIDTH, WIDTH]] * LAYERS, 0.5, 3, *methods)
    if theirs is None:
        return
    keys = jax.random.split(jax.random.key(0), LAYERS)
    params = [{"kernel": jax.random.uniform(key, (WIDTH, WIDTH), minval=-1)} for key in keys]
    ours = harness.race(*(functools.partial(js.prune, params, spec) for _, spec, _ in CASES))
    rows = [
        harness.Row(case, our_time, f"PyTorch {peer}", their_time)
        for (case, _, peer), our_time, their_time in zip(CASES, ours, theirs, strict=True)
    ]
    method = (
        f"Eager `js.prune` of {LAYERS} float32 layers of {WIDTH}×{WIDTH}, which returns masks and "
        "pruned weights, as PyTorch does; medians of repeated calls. PyTorch runs on the CPU."
    )
    harness.record("torch_pruning", "Pruning a model", method, rows)


if __name__ == "__main__":
    main()
