"""The quality of pruned encoders, and how long `jaxsparse prune` takes to make one.

    python -m benchmarks.encoders FOLDER MODELS [--cases ...] [--seeds ...]

FOLDER holds sst2-train.jsonl, sst2-dev.jsonl, stsb-train.jsonl and stsb-dev.jsonl, with the fields
that `jaxsparse eval` reads. The pruned models go to MODELS, for `benchmarks.encoder_speed`.
A run takes minutes on two cores, so each is saved as it finishes.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jaxsparse as js
from benchmarks import harness
from benchmarks.encoder_speed import open_session, quantized, run
from jaxsparse.core.progress import logged_progress

RESULTS = harness.RESULTS / "accuracy" / "encoders.json"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUALITY = ("bytes", "agreement", "cosine", "accuracy", "spearman")


class Case(NamedTuple):
    model: str
    data: str
    options: dict[str, Any]


CASES = {
    "half": Case(DISTILBERT, "sst2", {"flops": 0.5}),
    "quarter": Case(DISTILBERT, "sst2", {"flops": 0.25, "distill": 256}),
    "minilm": Case(
        "sentence-transformers/all-MiniLM-L12-v2", "stsb", {"flops": 0.5, "distill": 512}
    ),
}
RIVAL = "sentence-transformers/all-MiniLM-L6-v2"


def measure(case: Case, folder: Path, output: Path, seed: int) -> dict[str, Any]:
    """The quality of each stage on the dev file, after pruning on the train file."""
    train = folder / f"{case.data}-train.jsonl"
    dev = folder / f"{case.data}-dev.jsonl"
    data = js.models.ExampleOptions(train, eval_text=dev, seed=seed)
    with logged_progress():
        result = js.models.prune(*js.models.load(case.model), data, **case.options)
    print(result, flush=True)
    shutil.rmtree(output, ignore_errors=True)
    js.models.save(result.model, result.params, output)

    stages = result.comparison.models
    if case.data == "stsb":
        stages |= js.models.compare({RIVAL: js.models.load(RIVAL)}, result.text.held_out).models
    blocks = [result.model.config.block(index) for index in range(result.model.config.depth)]
    found: dict[str, Any] = {"options": case.options}
    found["heads"] = " ".join(str(block.heads) for block in blocks)
    found["mlp_units"] = " ".join(str(block.mlp_width) for block in blocks)
    for stage, measures in stages.items():
        found[stage] = {name: round(measures[name], 6) for name in QUALITY if name in measures}
    return found


def measure_int8(folder: Path, models: Path) -> dict[str, Any]:
    """The accuracy of each classifier, exported and quantized, in batches of 16 sentences."""
    lines = (folder / "sst2-dev.jsonl").read_text("utf-8").splitlines()
    records = [json.loads(line) for line in lines]
    names = [DISTILBERT, *sorted(models.glob("half-*")), *sorted(models.glob("quarter-*"))]
    results = {}
    for name in names:
        model, params = js.models.load(name, host=True)
        with tempfile.TemporaryDirectory() as scratch:
            exported = js.models.export(model, params, Path(scratch, "model.onnx")).files[0]
            int8 = quantized(exported)
            size = int8.stat().st_size
            session = open_session(int8)
        right = 0
        for start in range(0, len(records), 16):
            some = records[start : start + 16]
            batch = model.tokenize([record["text"] for record in some])
            logits = run(session, {key: ids.astype("int64") for key, ids in batch.items()})
            right += int(sum(logits.argmax(1) == [record["label"] for record in some]))
        results[Path(name).name] = {"bytes": size, "accuracy": round(right / len(records), 6)}
    return results


def time_command(folder: Path, output: Path) -> dict[str, Any]:
    """The whole command with its defaults, in a process of its own."""
    options = ["--flops", "0.5", "--calibrate", folder / "sst2-train.jsonl", "--force"]
    start = time.perf_counter()
    command = [sys.executable, "-m", "jaxsparse", "prune", DISTILBERT, "-o", output, *options]
    subprocess.run(command, check=True)
    return {"seconds": round(time.perf_counter() - start), "hardware": harness.hardware()}


def save(name: str, found: dict[str, Any]) -> None:
    results = json.loads(RESULTS.read_text("utf-8")) if RESULTS.exists() else {}
    results[name] = found
    RESULTS.write_text(json.dumps(dict(sorted(results.items())), indent=1) + "\n", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the sentences")
    parser.add_argument("models", type=Path, help="gets the pruned models")
    names = [*CASES, "int8", "time"]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)
    for name in args.cases:
        if name == "time":
            save(name, time_command(args.folder, args.models / name))
        elif name == "int8":
            save(name, measure_int8(args.folder, args.models))
        else:
            for seed in args.seeds:
                output = args.models / f"{name}-{seed}"
                save(output.name, measure(CASES[name], args.folder, output, seed))


if __name__ == "__main__":
    main()
