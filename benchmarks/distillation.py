"""Perplexity after one-shot pruning, and after `distill` on the same windows.

    python -m benchmarks.distillation FOLDER [--cases ...] [--steps N] [--keep PRUNED]

FOLDER is as for `benchmarks.perplexity`. A case takes a quarter of an hour or more on two cores, so
each is saved as it finishes.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxsparse as js
from benchmarks import harness
from benchmarks.perplexity import MODELS, perplexities
from jaxsparse.core.progress import logged_progress


class Case(NamedTuple):
    model: str
    pruning: js.Pattern | float
    """A pattern, or the share of the blocks' FLOPs that remains."""


WINDOWS, STEPS = 128, 256
CASES = {
    "distilgpt2-2-4": Case("distilgpt2", js.NM(2, 4)),
    "distilgpt2-80": Case("distilgpt2", js.Unstructured(0.8)),
    "distilgpt2-half": Case("distilgpt2", 0.5),
    "SmolLM2-2-4": Case("SmolLM2-135M", js.NM(2, 4)),
}
METHOD = (
    f"The first {WINDOWS} windows of 512 tokens of WikiText-2's validation text calibrate, and "
    "then train, one window in each step. `one_shot`, `prune_channels` and `distill` have their "
    'defaults, but for `loss="kl"` in `distill`. The baseline is the model before `distill`.'
)


def prune(case: Case, model: Any, dense: Any, batches: np.ndarray, kept: Path | None) -> Any:
    """The pruned model's function, params and masks."""
    if isinstance(case.pruning, float):
        if kept and kept.exists():
            small_fn, small = js.load_shrunk(kept, model.hidden, dense, batches[0])
        else:
            result = js.prune_channels(model.hidden, dense, batches, js.Budget(flops=case.pruning))
            small_fn, small = result.fn, result.params
            if kept:
                js.save_shrunk(kept, small_fn, small)
        return small_fn.adapt(model.logits), small, None
    if kept and kept.exists():
        return model.logits, *js.load(kept)
    result = js.one_shot(model.logits, dense, batches, js.Rule(case.pruning, exclude=model.head))
    if kept:
        js.save(kept, result.params, result.masks)
    return model.logits, result.params, result.masks


def measure(folder: Path, name: str, steps: int, keep: Path | None) -> list[harness.Row]:
    case = CASES[name]
    model, dense = js.models.load(MODELS[case.model].name)
    batches = model.read_windows(folder / "valid.txt", WINDOWS)[:, None]
    kept = keep and keep / f"{name}-{WINDOWS}.safetensors"
    fn, params, masks = prune(case, model, dense, batches, kept)
    before = perplexities(folder, case.model, model, fn, params)
    print(f"{name}, one shot: {before}", flush=True)
    teacher = model.logits, dense
    options = {"teacher": teacher, "masks": masks, "steps": steps, "loss": "kl"}
    params = js.distill(fn, params, batches, **options).params
    if masks and not js.check(params, js.Rule(case.pruning, exclude=model.head)):
        raise AssertionError(f"distill did not keep {name} sparse.")
    after = perplexities(folder, case.model, model, fn, params)
    return [
        harness.Row(
            f"{name}, {steps} steps, {text}", after[text], "one shot", before[text], "perplexity"
        )
        for text in after
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the texts")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=STEPS, help="of distillation")
    parser.add_argument("--keep", type=Path, help="a folder to keep and reuse one-shot results in")
    args = parser.parse_args()
    for name in args.cases:
        with logged_progress():
            rows = measure(args.folder, name, args.steps, args.keep)
        harness.add_rows("distillation", "Perplexity after distillation", METHOD, rows)


if __name__ == "__main__":
    main()
