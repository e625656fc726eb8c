"""The two pictures of the README and of docs/results.md, from the recorded results."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import harness, tables

# The background is transparent, so each color must show on both white and black.
TEXT, OURS, OTHERS = "#747b85", "#2f81f7", "#9aa1ab"
STYLE = {
    "text.color": TEXT,
    "ytick.labelcolor": TEXT,
    "font.size": 11,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxsparse",  # The file then changes only when the picture does.
}


def panel(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)


def bar(axes: Axes, position: float, value: float, label: str, *, ours: bool) -> None:
    drawn = axes.barh(position, value, height=0.8, color=OURS if ours else OTHERS)
    axes.bar_label(drawn, [label], padding=4, color=OURS if ours else TEXT)


def step_times(axes: Axes, batch: int) -> None:
    """For each sparsity, the fastest of all the baselines above ours."""
    cases = tables.by_case("sparse_step")
    sparsities = ("80%", "90%", "95%", "99%")
    tops = [2.5 * index for index in range(len(sparsities))]
    for top, sparsity in zip(tops, sparsities, strict=True):
        best = min(cases[f"{batch} rows, {sparsity}"].values(), key=lambda row: row.baseline)
        bar(axes, top, best.baseline, f"{best.baseline:.3g}  {best.baseline_name}", ours=False)
        bar(axes, top + 1, best.ours, f"{best.ours:.3g}  ({tables.speedup(best)})", ours=True)
    axes.set_yticks([top + 0.5 for top in tops], sparsities)
    axes.margins(x=0.75, y=0.02)
    axes.invert_yaxis()
    panel(axes, f"A step, batch {batch} (ms)")


def sparse_training() -> Figure:
    figure = Figure(figsize=(9, 3.1), layout="constrained")
    large, small, memory = figure.subplots(1, 3, width_ratios=(1, 1, 0.8))
    step_times(large, 256)
    step_times(small, 32)
    large.set_ylabel("Sparsity", color=TEXT)

    rows = tables.by_case("sparse_step_memory")["Weights, indices, gradients and state"]
    for position, name in enumerate(("Masks", "Dense")):
        size = rows[name].baseline
        bar(memory, position, size, f"{size:.0f}  {name}", ours=False)
    dense = rows["Dense"]
    bar(memory, 2, dense.ours, f"{dense.ours:.0f}  ({tables.speedup(dense)} less)", ours=True)
    memory.margins(x=0.9)
    memory.set(yticks=[], ylim=(9.1, -0.6))
    panel(memory, "Memory at 90% (MB)")
    memory.text(
        0, 3.6, "Weights, gradients and\nAdam's state, for four\nlayers of 2048×2048", va="top"
    )

    labels = ["jaxsparse, in sparse form", "Fastest of dense, masks, SparseProp and BCSR"]
    other, ours = large.patches[:2]
    figure.legend([ours, other], labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def latencies(axes: Axes, batch: int) -> None:
    rows = harness.saved_rows("encoder_speed")
    own = [rows[f"{model}, int8, {batch} × 56"] for model in tables.EXPORTS]
    digits = ".0f" if batch > 1 else ".1f"
    bar(axes, 0, own[0].baseline, format(own[0].baseline, digits), ours=False)
    for position, row in enumerate(own, start=1):
        bar(axes, position, row.ours, f"{row.ours:{digits}}  ({tables.speedup(row)})", ours=True)
    axes.margins(x=0.65)
    panel(axes, f"Batch {batch} (ms)")


def encoders() -> Figure:
    figure = Figure(figsize=(9, 2.3), layout="constrained")
    large, small, accuracy = figure.subplots(1, 3, sharey=True, width_ratios=(1, 1, 0.65))
    latencies(large, 16)
    latencies(small, 1)
    labels = ["Dense, ORT's optimizer", "Dense, our export", "50% of the FLOPs", "25%, distilled"]
    large.set_yticks(range(len(labels)), labels)
    large.invert_yaxis()

    for position, model in enumerate(tables.EXPORTS, start=1):
        values = [sample["accuracy"] for sample in tables.int8_samples(model)]
        accuracy.text(0, position, tables.span(values, ".1%"), va="center")
    panel(accuracy, "Accuracy")
    figure.supxlabel(
        "DistilBERT for SST-2 on 56 tokens, all in int8 in ONNX Runtime", fontsize="medium"
    )
    return figure


def write(folder: Path) -> None:
    with mpl.rc_context(STYLE):
        for draw in (sparse_training, encoders):
            path = folder / f"{draw.__name__}.svg"
            draw().savefig(path, transparent=True, metadata={"Date": None})
