"""Perplexity on two kinds of text, by the share of the calibration that the dense model wrote.

    python -m benchmarks.calibration FOLDER [--shares 0 0.5 1]

FOLDER is as for `benchmarks.perplexity`.
"""

import argparse
from pathlib import Path

import jax
import numpy as np

import jaxsparse as js
from benchmarks import harness
from benchmarks.perplexity import MODELS, perplexities

NAME, WINDOWS = "distilgpt2", 32
METHOD = (
    f"{NAME} at 2:4 by ADMM on {WINDOWS} windows of 512 tokens. The dense model writes a share of "
    "them, and the rest are the first of WikiText-2's validation text."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the texts")
    parser.add_argument("--shares", nargs="+", type=float, default=[0, 0.5, 1])
    args = parser.parse_args()
    model, params = js.models.load(MODELS[NAME].name)
    dense = perplexities(args.folder, NAME, model, model.logits, params)
    given = model.read_windows(args.folder / "valid.txt", WINDOWS)
    own = js.models.sample_windows(model, params, WINDOWS, key=jax.random.key(0))
    for share in args.shares:
        count = round(share * WINDOWS)
        batches = np.concatenate([given[: WINDOWS - count], own[:count]])[:, None]
        pruned = js.one_shot(model.logits, params, batches, js.NM(2, 4)).params
        found = perplexities(args.folder, NAME, model, model.logits, pruned)
        rows = [
            harness.Row(f"{share:.0%} generated, {text}", ours, "dense", dense[text], "perplexity")
            for text, ours in found.items()
        ]
        harness.add_rows("calibration", "Calibration text", METHOD, rows)


if __name__ == "__main__":
    main()
