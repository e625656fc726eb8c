"""Writes the manual's page of figures from the recorded results."""

import json
from pathlib import Path

from benchmarks import decoding, harness

PAGE = Path(__file__).parent.parent / "docs" / "results.md"

SPEED = (
    "first_call",
    "masks",
    "torch_pruning",
    "scaling",
    "training",
    "sparse_step",
    "huge_layer",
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

MORE_RESULTS = {"sparse_step": ("sparse_step_blocks", "sparse_step_refresh", "sparse_step_memory")}
"""What a module records beside the result of its own name."""

BY_BASELINE = ("sparse_step", "sparse_step_blocks", "sparse_step_memory")
"""The results that have a column for each baseline."""

INTRODUCTION = """\
# Benchmarks

Each figure is ours beside a peer or a baseline, measured in one run. The ratio is ours over the
baseline, and the target is the most that we aim for. Accuracy is under
[sparse training](sparse-training.md), and perplexity under [one-shot pruning](one-shot.md).

```sh
nox -s benchmarks                      # all but decoding; it rewrites this page
nox -s benchmarks -- masks             # one
python -m benchmarks.decoding --help   # it needs llama.cpp, a pruned model and a text
```

The machines are shared, so ratios move by up to a third from run to run.

The PyTorch baselines need `TORCH_PYTHON` set to an interpreter that has `torch` and `sparseprop`;
these figures are from PyTorch 2.13.0. jaxsparse itself never imports it. llama.cpp is commit
f5e6915c2, built with `-DGGML_NATIVE=ON`.
"""


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def line(row: harness.Row) -> str:
    target = "" if row.target is None else number(row.target)
    missed = " (missed)" if row.target is not None and row.ratio > row.target else ""
    ours, baseline = (f"{number(each)} {row.unit}".strip() for each in (row.ours, row.baseline))
    cells = (row.case, ours, row.baseline_name, baseline, number(row.ratio), target + missed)
    return f"| {' | '.join(cells)} |"


def by_baseline(rows: list[harness.Row]) -> list[str]:
    """A line for each case. Beside each baseline stands how many times ours it is."""
    names = list(dict.fromkeys(row.baseline_name for row in rows))
    cases: dict[str, list[str]] = {}
    for row in rows:
        cells = cases.setdefault(row.case, [row.case, f"{number(row.ours)} {row.unit}"])
        cells.append(f"{number(row.baseline)} {row.unit} ({1 / row.ratio:.1f}×)")
    lines = [f"| Case | Ours | {' | '.join(names)} |", "|---|--:|" + "--:|" * len(names)]
    return lines + [f"| {' | '.join(cells)} |" for cells in cases.values()]


def section(module: str, name: str) -> str:
    result = json.loads((harness.RESULTS / f"{name}.json").read_text("utf-8"))
    if name == "decoding":
        lines = decoding.table()
    elif name in BY_BASELINE:
        lines = by_baseline([harness.Row(**row) for row in result["rows"]])
    else:
        lines = ["| Case | Ours | Baseline | | Ratio | Target |", "|---|--:|---|--:|--:|--:|"]
        lines += [line(harness.Row(**row)) for row in result["rows"]]
    return "\n".join(
        [
            f"## {result['title']}\n",
            f"{result['method']}\n",
            f"`{module}`, on {result['hardware']}.\n",
            *lines,
            "",
        ]
    )


def render() -> str:
    sections = [INTRODUCTION]
    for module in ("decoding", *SPEED):
        for name in (module, *MORE_RESULTS.get(module, ())):
            sections.append(section(module, name))
    return "\n".join(sections)


def main() -> None:
    PAGE.write_text(render(), "utf-8")


if __name__ == "__main__":
    main()
