"""Language models after `prune_channels`: their perplexity, their latency and the time to prune.

    python -m benchmarks.channel_pruning FOLDER MODEL SHARE... [--figures ...] [--keep PRUNED]

FOLDER is as for `benchmarks.perplexity`, whose dense figures are used. Each row is saved as it
finishes, and the rows that are not asked for stay as they are. For `--figures time`, set
`OPENBLAS_NUM_THREADS=1`, since idle BLAS threads count as CPU time.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import jaxsparse as js
from benchmarks import harness, perplexity

FIGURES = "perplexity", "latency", "time"
METHOD = (
    "`prune_channels` runs with its defaults on `model.hidden`, so the budget is of the blocks' "
    "FLOPs for a window of 512 tokens. There is no training. The windows are those of the "
    "perplexity benchmark. Latency is the median of five runs of the blocks on one window. The "
    "time to prune is the process's CPU time, compilation included, beside pruning to 2:4."
)


def record(*rows: harness.Row) -> None:
    harness.add_rows("channel_pruning", "Removing channels to a budget", METHOD, rows)


def cpu_seconds(prune: Callable[[], Any]) -> float:
    jax.clear_caches()
    start = time.process_time()
    jax.block_until_ready(prune().params)
    return time.process_time() - start


def record_perplexities(name: str, share: float, measured: dict[str, float]) -> None:
    dense = harness.saved_rows("perplexity")[f"{name}, dense"].ours
    case = f"{name} at {share:.0%}"
    ours, other = measured["WikiText"], measured["GPL"]
    record(
        harness.Row(case, ours, "dense", dense, "perplexity"),
        harness.Row(f"{case}, GPL", other, "WikiText", ours, "perplexity"),
    )


def measure(folder: Path, name: str, share: float, figures: list[str], keep: Path | None) -> None:
    protocol, case = perplexity.MODELS[name], f"{name} at {share:.0%}"
    model, dense = js.models.load(protocol.name)
    batches = model.read_windows(folder / "valid.txt", protocol.calibration_windows)[:, None]

    def prune() -> js.PruneChannelsResult:
        return js.prune_channels(model.hidden, dense, batches, js.Budget(flops=share))

    if "time" in figures:
        rule = js.Rule(js.NM(2, 4), exclude=model.head)
        theirs = cpu_seconds(lambda: js.one_shot(model.hidden, dense, batches, rule))
        record(harness.Row(f"{case}, pruning", cpu_seconds(prune), "`one_shot`", theirs, "s"))
    if figures == ["time"]:
        return
    file, window = keep and keep / f"{name}-{share}.safetensors", batches[0]
    if file and file.exists():
        small_fn, small = js.load_shrunk(file, model.hidden, dense, window)
    else:
        print(result := prune(), flush=True)
        small_fn, small = result.fn, result.params
        if file:
            js.save_shrunk(file, small_fn, small)
    if "perplexity" in figures:
        logits = small_fn.adapt(model.logits)
        record_perplexities(
            name, share, perplexity.perplexities(folder, name, model, logits, small)
        )
    if "latency" in figures:
        hidden, (small, dense) = jax.jit(model.hidden), jax.device_put((small, dense))
        times = harness.race(
            lambda: small_fn(small, window), lambda: hidden(dense, window), rounds=5
        )
        after, before = js.cost(small_fn, small, window), js.cost(hidden, dense, window)
        record(
            harness.Row(f"{case}, FLOPs", after.flops / 1e9, "dense", before.flops / 1e9, "G"),
            harness.Row(f"{case}, latency", times[0], "dense", times[1]),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the texts")
    parser.add_argument("model", choices=perplexity.MODELS)
    parser.add_argument("shares", type=float, nargs="+", help="of the blocks' FLOPs")
    parser.add_argument("--figures", nargs="+", choices=FIGURES, default=list(FIGURES[:2]))
    parser.add_argument("--keep", type=Path, help="a folder to keep and reuse the small models in")
    args = parser.parse_args()
    for share in args.shares:
        measure(args.folder, args.model, share, args.figures, args.keep)


if __name__ == "__main__":
    main()
