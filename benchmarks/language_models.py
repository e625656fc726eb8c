"""Language models, pruned with the defaults: their loss on unseen text, and what llama.cpp gains.

    python -m benchmarks.language_models TEXTS KEEP [--steps prune quality speed] [--cases CASE ...]

TEXTS is a folder of `.txt` files with at least 2,048 tokens each. KEEP is a folder for the pruned
models, which a later run takes as they are. `benchmarks.llama_cpp` says what else it needs.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jaxsparse as js
from benchmarks import harness, llama_cpp

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M"


class Case(NamedTuple):
    """A model on the Hub, and the keywords of `js.models.prune`. Without any, it stays dense."""

    model: str
    options: dict[str, Any]


CASES = {
    "gpt2": Case(GPT2, {}),
    "gpt2-layers": Case(GPT2, {"layers": 10}),
    "gpt2-flops": Case(GPT2, {"flops": 0.5}),
    "distilgpt2": Case("distilbert/distilgpt2", {}),
    "smol": Case(SMOL, {}),
    "smol-layers": Case(SMOL, {"layers": 27}),
    "smol-flops": Case(SMOL, {"flops": 0.8, "uniform": True}),
    "smol-pattern": Case(SMOL, {"pattern": js.Unstructured(0.5)}),
}
QUANTIZED = ("Q8_0", "Q4_0")
WINDOWS = 4
TOKENS = 64
ROUNDS = 5
METHOD = (
    f"Models are pruned by `js.models.prune` with its defaults. Perplexity is on the first "
    f"{WINDOWS} windows of 512 tokens of each text, for GGUF types with the weights rounded as the "
    f"file holds them. Speeds are the median, least and most of {ROUNDS} runs of llama-bench for "
    f"{TOKENS} tokens, in which the models take turns."
)


def record(rows: list[harness.Row]) -> None:
    harness.add_rows("language_models", "Language models", METHOD, rows)


def load(name: str, keep: Path) -> tuple[Any, Any]:
    case = CASES[name]
    return js.models.load(keep / name if case.options else case.model)


def prune(name: str, keep: Path) -> None:
    case = CASES[name]
    if not case.options or (keep / name).exists():
        return
    model, params = js.models.load(case.model)
    start = time.process_time()
    result = js.models.prune(model, params, **case.options)
    seconds = time.process_time() - start
    js.models.save(result.model, result.params, keep / name)
    record([harness.Row(f"{name}, CPU time", seconds, unit="s")])


def measure_quality(name: str, keep: Path, texts: Path) -> None:
    model, stored = load(name, keep)
    kinds = ["as stored", *QUANTIZED] if CASES[name].model == SMOL else ["as stored"]
    for kind in kinds:
        params = llama_cpp.rounded(stored, kind) if kind in QUANTIZED else stored
        rows = []
        for text in sorted(texts.glob("*.txt")):
            windows = model.read_windows(text, WINDOWS)
            found = js.models.perplexity(model.logits, params, windows)
            rows.append(harness.Row(f"{name}, {kind}, {text.stem}", found, unit="perplexity"))
        record(rows)


def measure_speed(names: list[str], keep: Path, folder: Path) -> None:
    bench = llama_cpp.find_bench()
    rows = []
    files = {}
    for name in names:
        model, params = load(name, keep)
        for kind in QUANTIZED:
            case = f"{name}, {kind}"
            files[case] = folder / f"{name}-{kind}.gguf"
            nbytes = llama_cpp.write_gguf(files[case], model.config, params, kind)
            rows.append(harness.Row(f"{case}, size", nbytes / 1e6, unit="MB"))

    speeds: dict[str, list[float]] = {case: [] for case in files}
    for _ in range(ROUNDS):
        for case, file in files.items():
            speeds[case].append(1000 * TOKENS / llama_cpp.decoding_time(bench, file, TOKENS))
    for case, own in speeds.items():
        for label, summary in (("median", statistics.median), ("least", min), ("most", max)):
            rows.append(harness.Row(f"{case}, {label} speed", summary(own), unit="tokens/s"))
    record(rows)


def main() -> None:
    steps = ["prune", "quality", "speed"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path)
    parser.add_argument("keep", type=Path)
    parser.add_argument("--steps", nargs="+", choices=steps, default=steps)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    if "speed" in args.steps:
        llama_cpp.find_bench()  # Before an hour of pruning.
    args.keep.mkdir(parents=True, exist_ok=True)
    for name in args.cases:
        if "prune" in args.steps:
            prune(name, args.keep)
        if "quality" in args.steps:
            measure_quality(name, args.keep, args.texts)
    if "speed" in args.steps:
        llamas = [name for name in args.cases if CASES[name].model == SMOL]
        with tempfile.TemporaryDirectory() as folder:
            measure_speed(llamas, args.keep, Path(folder))


if __name__ == "__main__":
    main()
