"""Timing and recording, shared by every benchmark."""

import dataclasses
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

RESULTS = Path(__file__).parent / "results"


@dataclasses.dataclass(frozen=True)
class Row:
    """One figure of ours, beside its baseline in the same unit if it has one."""

    case: str
    ours: float
    baseline_name: str | None = None
    baseline: float | None = None
    unit: str = "ms"


def race(*contenders: Callable[[], object], rounds: int = 9) -> list[float]:
    """Median milliseconds of each contender, after a warm-up, taking turns to share any drift."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, own in zip(contenders, times, strict=True):
            own.append(once(contender))
    return [statistics.median(own[1:]) for own in times]


def once(fn: Callable[[], object]) -> float:
    """Milliseconds of one call, compilation included."""
    start = time.perf_counter()
    jax.block_until_ready(fn())
    return (time.perf_counter() - start) * 1e3


def run_torch(script: str, *arguments: object) -> Any:
    """The JSON that a PyTorch script in this folder prints, or None if there is no PyTorch.

    It runs in the interpreter that `TORCH_PYTHON` names, by default this one.
    """
    python = os.environ.get("TORCH_PYTHON", sys.executable)
    # -P keeps the other benchmarks' names off the path.
    command = [python, "-P", Path(__file__).with_name(script), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if "No module named 'torch'" in result.stderr:
        print(f"{python} has no torch, so PyTorch is left out. Set TORCH_PYTHON to one that has.")
        return None
    if result.returncode:
        raise RuntimeError(f"The PyTorch baseline failed:\n{result.stderr}")
    return json.loads(result.stdout)


def hardware() -> str:
    """The device and the JAX version that figures are measured on."""
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
        models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
        name = f"{models[0] if models else platform.machine()}, {os.cpu_count()} cores"
        flags = {flag for line in lines if line.startswith("flags") for flag in line.split()}
        name += ", AVX-512" if "avx512f" in flags else ", AVX2" if "avx2" in flags else ""
    return f"{name}, JAX {jax.__version__}"


def show(rows: Iterable[Row]) -> None:
    for row in rows:
        line = f"{row.case}: {row.ours:.4g} {row.unit}"
        if row.baseline is not None:
            line += f"; {row.baseline_name}: {row.baseline:.4g} {row.unit}"
            line += f"; ratio {row.ours / row.baseline:.3g}"
        print(line)


def record(name: str, title: str, method: str, rows: Iterable[Row]) -> None:
    """Prints the rows, and keeps them in `results/<name>.json` for the manual.

    An accelerator's go to `results/<device>/`, so that they never replace the CPU's.
    """
    rows, device = list(rows), jax.devices()[0]
    show(rows)
    kept = [dataclasses.asdict(row) for row in rows]
    result = {"title": title, "method": method, "hardware": hardware(), "rows": kept}
    folder = (
        RESULTS if device.platform == "cpu" else RESULTS / re.sub(r"\W+", "-", device.device_kind)
    )
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps(result, indent=1, ensure_ascii=False)
    (folder / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def load(name: str) -> Any:
    """The contents of `results/<name>.json`."""
    return json.loads((RESULTS / f"{name}.json").read_text("utf-8"))


def load_rows(name: str) -> list[Row]:
    return [Row(**row) for row in load(name)["rows"]]


def saved_rows(name: str) -> dict[str, Row]:
    """The recorded rows by their case, or none if the benchmark has not run yet."""
    if not (RESULTS / f"{name}.json").exists():
        return {}
    return {row.case: row for row in load_rows(name)}


def add_rows(name: str, title: str, method: str, new: Iterable[Row]) -> None:
    """As `record`, but the saved rows of other cases stay."""
    rows = saved_rows(name) | {row.case: row for row in new}
    record(name, title, method, [rows[case] for case in sorted(rows)])
