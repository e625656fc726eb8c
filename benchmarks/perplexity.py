"""Perplexity of two language models after one-shot pruning, on WikiText-2 and on legal English.

    python -m benchmarks.perplexity FOLDER [--models ...] [--solvers ...] [--patterns ...]

FOLDER holds `valid.txt` and `test.txt` of the word-level WikiText-2, and the GNU General Public
License 3.0 as `gpl-3.0.txt`. A row takes minutes, so each is saved as it finishes, and the rows
that are not asked for stay as they are.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import jaxsparse as js
from benchmarks import harness


class Protocol(NamedTuple):
    name: str
    calibration_windows: int
    evaluation_windows: int


MODELS = {
    "distilgpt2": Protocol("distilbert/distilgpt2", 32, 40),
    "SmolLM2-135M": Protocol("HuggingFaceTB/SmolLM2-135M", 16, 20),
}
SOLVERS = {"dense": None, "ADMM": js.ADMM(), "SparseGPT": js.SparseGPT(), "Wanda": js.Wanda()}
PATTERNS = {"50%": js.Unstructured(0.5), "2:4": js.NM(2, 4), "70%": js.Unstructured(0.7)}

# Measured on the same windows with PyTorch 2.13.0, transformers 5.27.1, locuslab/wanda at 8e8fc87b
# and IST-DASLab/sparsegpt at 147d2159.
REFERENCE = {
    "distilgpt2": {
        "transformers": {"": 47.460},
        "Wanda": {"50%": 77.829, "2:4": 190.360},
        "SparseGPT": {"50%": 58.603, "2:4": 60.499, "70%": 246.160},
    },
    "SmolLM2-135M": {
        "transformers": {"": 21.292},
        "Wanda": {"50%": 41.261, "2:4": 103.259},
        "SparseGPT": {"50%": 34.061, "2:4": 58.986, "70%": 122.491},
    },
}
RIVAL = {"dense": "transformers", "ADMM": "SparseGPT", "SparseGPT": "SparseGPT", "Wanda": "Wanda"}
METHOD = (
    "The matrices inside the blocks are pruned, on the first windows of 512 tokens of WikiText-2's "
    "validation text, and perplexity is measured on the first windows of its test text: 32 and 40 "
    "windows for distilgpt2, 16 and 20 for SmolLM2. Solvers have their defaults. The baselines are "
    "the authors' PyTorch programs on the same windows. The GPL rows are the first 12 windows of "
    "the GNU General Public License 3.0, beside the same model's perplexity on WikiText."
)


def perplexities(folder: Path, name: str, model: Any, logits: Any, params: Any) -> dict[str, float]:
    """On text like that of the calibration, and on text of another kind."""
    texts = {
        "WikiText": model.read_windows(folder / "test.txt", MODELS[name].evaluation_windows),
        "GPL": model.read_windows(folder / "gpl-3.0.txt", 12),
    }
    return {text: js.models.perplexity(logits, params, each) for text, each in texts.items()}


def measure(folder: Path, name: str, solver: str, pattern: str) -> list[harness.Row]:
    model, params = js.models.load(MODELS[name].name)
    if SOLVERS[solver] is not None:
        windows = model.read_windows(folder / "valid.txt", MODELS[name].calibration_windows)
        rule = js.Rule(PATTERNS[pattern], exclude=model.head)
        params = js.one_shot(
            model.logits, params, windows[:, None], rule, solver=SOLVERS[solver]
        ).params
        if not js.check(params, rule):
            raise AssertionError(f"{solver} did not prune {name} to {pattern}.")
    ours, other = perplexities(folder, name, model, model.logits, params).values()
    reference = REFERENCE[name][RIVAL[solver]][pattern]
    case = f"{name}, {solver} {pattern}".strip()
    return [
        harness.Row(case, ours, f"PyTorch {RIVAL[solver]}", reference, "perplexity"),
        harness.Row(f"{case}, GPL", other, "WikiText", ours, "perplexity"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds valid.txt and test.txt")
    for name, choices in {"models": MODELS, "solvers": SOLVERS, "patterns": PATTERNS}.items():
        options = [choice.replace("%", "") for choice in choices]
        parser.add_argument(f"--{name}", nargs="+", choices=options, default=options)
    args = parser.parse_args()
    for model, solver in itertools.product(args.models, args.solvers):
        for pattern in REFERENCE[model][RIVAL[solver]]:
            if solver == "dense" or pattern.replace("%", "") in args.patterns:
                rows = measure(args.folder, model, solver, pattern)
                harness.add_rows("perplexity", "Perplexity after one-shot pruning", METHOD, rows)


if __name__ == "__main__":
    main()
