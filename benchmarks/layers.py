"""Perplexity of GPT-2 with fewer blocks, beside distilgpt2, which was trained with 6 of its 12.

    python -m benchmarks.layers TEXT [TEXT ...] [--layers 10]

Each TEXT is a file with at least 2,048 tokens, and names its row.
"""

import argparse
from pathlib import Path
from typing import Any

import jax

import jaxsparse as js
from benchmarks import harness
from jaxsparse.models.depth import remove_blocks

WINDOWS = 4
METHOD = (
    "GPT-2 loses blocks as by `jaxsparse prune --layers`, on 32 windows of 512 tokens of its own "
    f"text. Perplexity is on the first {WINDOWS} windows of each text, which calibration never saw."
)


def perplexities(model: Any, params: Any, texts: list[Path]) -> dict[str, float]:
    found = {}
    for text in texts:
        windows = model.read_windows(text, WINDOWS)
        found[text.stem] = js.models.perplexity(model.logits, params, windows)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--layers", type=int, default=10)
    args = parser.parse_args()

    baseline = perplexities(*js.models.load("distilbert/distilgpt2"), args.texts)
    model, params = js.models.load("openai-community/gpt2")
    dense = perplexities(model, params, args.texts)
    # The command writes eight more, to measure on.
    windows = js.models.sample_windows(model, params, 40, key=jax.random.key(0))[:32]
    model, params, _ = remove_blocks(model, params, windows[:, None], args.layers)
    rows = []
    for name, ours in perplexities(model, params, args.texts).items():
        case = f"{args.layers} blocks, {name}"
        rows.append(harness.Row(case, ours, "distilgpt2", baseline[name], "perplexity"))
        rows.append(harness.Row(case, ours, "GPT-2", dense[name], "perplexity"))
    harness.record("layers", "GPT-2 with fewer blocks", METHOD, rows)


if __name__ == "__main__":
    main()
