"""Pruning a 1 GB checkpoint from the command line, against copying it with safetensors."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks import harness

BYTES = 2**30
SHAPES = [(2048, 2048), (6144, 2048), (2048, 6144), (2048, 2048)]
CASES = {"bfloat16": ["2:4", "90%"], "float32": ["2:4"]}
ROUNDS = 3

COPY = """
import sys
import ml_dtypes, safetensors.numpy
safetensors.numpy.save_file(safetensors.numpy.load_file(sys.argv[1]), sys.argv[2])
"""


def write_model(path: Path, dtype: str) -> None:
    rng = np.random.default_rng(0)
    block = [rng.standard_normal(shape, np.float32).astype(dtype) for shape in SHAPES]
    depth = BYTES // sum(weight.nbytes for weight in block)
    tensors = {f"layers.{i}.{j}.weight": w for i in range(depth) for j, w in enumerate(block)}
    safetensors.numpy.save_file(tensors, path)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def seconds(arguments: list[str], output: Path) -> float:
    """The time of a whole Python process. Removing its output is not counted."""
    command = [sys.executable, *arguments, str(output)]
    elapsed = harness.once(lambda: subprocess.run(command, check=True, capture_output=True))
    output.unlink()
    return elapsed / 1e3


def measure(folder: Path, dtype: str, patterns: list[str]) -> list[harness.Row]:
    source, output = folder / f"{dtype}.safetensors", folder / "out.safetensors"
    write_model(source, dtype)
    commands = [["-c", COPY, str(source)]]
    commands += [["-m", "jaxsparse", "prune", str(source), "--pattern", p, "-o"] for p in patterns]
    rounds = [[seconds(command, output) for command in commands] for _ in range(ROUNDS)]
    copy, *ours = map(statistics.median, zip(*rounds, strict=True))
    source.unlink()
    return [
        harness.Row(f"{dtype}, {pattern}", time, "safetensors load and save", copy, "s")
        for pattern, time in zip(patterns, ours, strict=True)
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for case in CASES.items() for row in measure(Path(folder), *case)]
    method = (
        "`jaxsparse prune` on 1 GiB of matrices, all of which are pruned, against a script that "
        "calls `safetensors.numpy.load_file` and `save_file`. Both are whole processes, imports "
        "included, with the input in the page cache. Only jaxsparse syncs its output to the disk, "
        f"and that time is counted. Median of {ROUNDS}."
    )
    harness.record("checkpoint", "Pruning a checkpoint on disk", method, rows)


if __name__ == "__main__":
    main()
