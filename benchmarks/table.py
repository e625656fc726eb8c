"""Writes the manual's page of figures from the recorded results."""

import json
from pathlib import Path
from typing import Any

from benchmarks import harness

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"

SPEED = (
    "first_call",
    "masks",
    "torch_pruning",
    "scaling",
    "training",
    "graph",
    "one_shot",
    "checkpoint",
    "embedding",
    "sparse_products",
    "shrink",
    "permutation",
    "batch_norm",
)
"""The modules that time something and need no arguments."""

SECTIONS = ("decoding", *SPEED)

INTRODUCTION = """\
# Benchmarks

Each figure is ours beside a peer or a baseline, measured in one run. The ratio is ours over the
baseline, and the target is the most that we aim for. Accuracy is under
[sparse training](sparse-training.md), and perplexity under [one-shot pruning](one-shot.md).

```sh
nox -s benchmarks               # all but decoding; it rewrites this page
nox -s benchmarks -- masks      # one
python -m benchmarks.decoding   # it takes a pruned model and a text; see --help
```

The machines are shared, so ratios move by up to a third from run to run.

The PyTorch baselines need `TORCH_PYTHON` set to an interpreter that has `torch`; these figures are
from PyTorch 2.13.0. jaxsparse itself never imports it.
"""


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def line(row: harness.Row) -> str:
    target = "" if row.target is None else number(row.target)
    missed = " (missed)" if row.target is not None and row.ratio > row.target else ""
    ours, baseline = (f"{number(each)} {row.unit}".strip() for each in (row.ours, row.baseline))
    cells = (row.case, ours, row.baseline_name, baseline, number(row.ratio), target + missed)
    return f"| {' | '.join(cells)} |"


def section(name: str, result: dict[str, Any]) -> str:
    lines = [line(harness.Row(**row)) for row in result["rows"]]
    return "\n".join(
        [
            f"## {result['title']}\n",
            f"{result['method']}\n",
            f"`{name}`, on {result['hardware']}.\n",
            "| Case | Ours | Baseline | | Ratio | Target |",
            "|---|--:|---|--:|--:|--:|",
            *lines,
            "",
        ]
    )


def render() -> str:
    results = {name: (harness.RESULTS / f"{name}.json").read_text("utf-8") for name in SECTIONS}
    return "\n".join([INTRODUCTION, *(section(n, json.loads(text)) for n, text in results.items())])


def main() -> None:
    PAGE.write_text(render(), "utf-8")


if __name__ == "__main__":
    main()
