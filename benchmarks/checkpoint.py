"""Pruning a 1 GB checkpoint from the command line, against copying it with safetensors."""

import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks import harness
from jaxsparse import cli

BYTES = 2**30
SHAPES = [(2048, 2048), (6144, 2048), (2048, 6144), (2048, 2048)]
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
    flush(path)


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def race(contenders: dict[str, Callable[[], object]], output: Path) -> dict[str, float]:
    """Median seconds of each. Removing the output is not timed."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            times[name].append(harness.once(contender) / 1e3)
            output.unlink()
    return {name: statistics.median(own) for name, own in times.items()}


def measure(folder: Path, dtype: str) -> list[harness.Row]:
    source, output = folder / f"{dtype}.safetensors", folder / "out.safetensors"
    write_model(source, dtype)

    def arguments(pattern: str) -> list[str]:
        return ["prune", str(source), "--pattern", pattern, "-o", str(output), "--quiet"]

    def prune(pattern: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main(arguments(pattern)) == 0

    def run(*words: str) -> None:
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)

    def copy() -> None:
        safetensors.numpy.save_file(safetensors.numpy.load_file(source), output)

    contenders = {"copy": copy, "2:4": lambda: prune("2:4"), "90%": lambda: prune("90%")}
    contenders["copy process"] = lambda: run("-c", COPY, str(source), str(output))
    contenders["2:4 process"] = lambda: run("-m", "jaxsparse", *arguments("2:4"))
    seconds = race(contenders, output)
    source.unlink()
    cases = [
        (f"{dtype}, 2:4", "2:4", "copy"),
        (f"{dtype}, 90%", "90%", "copy"),
        (f"{dtype}, 2:4, with Python's start and imports", "2:4 process", "copy process"),
    ]
    return [
        harness.Row(case, seconds[ours], "safetensors load and save", seconds[theirs], "s", 3.0)
        for case, ours, theirs in cases
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for dtype in ("float32", "bfloat16") for row in measure(Path(folder), dtype)]
    method = (
        "`jaxsparse prune` on 1 GiB of matrices, every one of which is pruned, against "
        "`safetensors.numpy.load_file` and `save_file`. The input is in the page cache. Only "
        f"jaxsparse syncs its output to the disk, and that time is counted. Median of {ROUNDS}."
    )
    harness.record("checkpoint", "Pruning a checkpoint on disk", method, rows)


if __name__ == "__main__":
    main()
