"""The quality of pruned encoders, and how long `jaxsparse prune` takes to make them.

    python -m benchmarks.encoders FOLDER MODELS [--cases ...] [--seeds ...]

FOLDER holds sst2-train.jsonl, sst2-dev.jsonl, stsb-train.jsonl and stsb-dev.jsonl, with the fields
that `jaxsparse eval` reads. The pruned models go to MODELS, for `benchmarks.encoder_speed`.
A run takes minutes on two cores, so each is saved as it finishes.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import harness

RESULTS = harness.RESULTS / "accuracy" / "encoders.json"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L12-v2"


class Case(NamedTuple):
    model: str
    data: str
    options: str
    rivals: tuple[str, ...] = ()


CASES = {
    "half": Case(DISTILBERT, "sst2", "--flops 0.5"),
    "quarter": Case(DISTILBERT, "sst2", "--flops 0.25"),
    "quarter-distilled": Case(DISTILBERT, "sst2", "--flops 0.25 --distill 256"),
    "minilm-half-distilled": Case(
        MINILM, "stsb", "--flops 0.5 --distill 512", ("sentence-transformers/all-MiniLM-L6-v2",)
    ),
}


def command(*arguments: object) -> str:
    """What `jaxsparse` prints. It has a process of its own, so that every run compiles anew."""
    line = [sys.executable, "-m", "jaxsparse", *map(str, arguments)]
    return subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout


def prune(case: Case, folder: Path, output: Path, seed: int) -> float:
    """The seconds that the whole command takes."""
    start = time.perf_counter()
    options = [*case.options.split(), "--seed", seed, "--force"]
    train = folder / f"{case.data}-train.jsonl"
    print(command("prune", case.model, "-o", output, "--calibrate", train, *options), flush=True)
    return time.perf_counter() - start


def evaluate(case: Case, folder: Path, output: Path) -> dict[str, Any]:
    """The measures of each model on the dev file."""
    dev = folder / f"{case.data}-dev.jsonl"
    table = json.loads(command("eval", case.model, output, *case.rivals, "--text", dev, "--json"))
    measures = {}
    for name, row in zip(["dense", "pruned", *case.rivals], table, strict=True):
        measures[name] = {key: value for key, value in row.items() if key != "model"}
    return measures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the sentences")
    parser.add_argument("models", type=Path, help="gets the pruned models")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)
    for name in args.cases:
        case = CASES[name]
        for seed in args.seeds:
            output = args.models / f"{name}-{seed}"
            seconds = prune(case, args.folder, output, seed)
            run = {"options": case.options, "seconds": round(seconds)}
            run |= {"hardware": harness.hardware(), **evaluate(case, args.folder, output)}
            print(json.dumps(run, indent=1), flush=True)
            results = json.loads(RESULTS.read_text("utf-8")) if RESULTS.exists() else {}
            results[output.name] = run
            RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n", "utf-8")


if __name__ == "__main__":
    main()
