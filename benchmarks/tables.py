"""The tables of docs/results.md, from the recorded results. Each is named as the page names it."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks import decoding, fashion_mnist, harness, language_models, time_to_accuracy
from benchmarks.harness import Row

Table = list[list[str]]
"""The heading, and then the rows."""

EXPORTS = {"dense": "Our export, dense", "half": "Half the FLOPs", "quarter": "A quarter"}
DENSE_CLASSIFIER = "distilbert-base-uncased-finetuned-sst-2-english"
SAMPLES = range(3)
SMOL_VARIANTS = {
    "smol": "dense",
    "smol-layers": "`--layers 27`",
    "smol-flops": "`--flops 0.8 --uniform`",
    "smol-pattern": "`--pattern 50%`",
}
PRUNED_LANGUAGE_MODELS = {
    "smol-pattern": ("SmolLM2-135M, `--pattern 50%`", "smol"),
    "gpt2-flops": ("GPT-2, `--flops 0.5`", "gpt2"),
    "gpt2-layers": ("GPT-2, `--layers 10`", "gpt2"),
    "distilgpt2": ("distilgpt2, against GPT-2", "gpt2"),
}
"""The label of each, and the dense model that it is compared with."""


def amount(value: float, unit: str) -> str:
    digits = f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
    return f"{digits} {unit}"


def speedup(row: Row) -> str:
    return f"{row.baseline / row.ours:.1f}×"


def span(values: Iterable[float], style: str) -> str:
    """The range of the values, or one value if both of its ends read the same."""
    ordered = sorted(values)
    low = format(ordered[0], style)
    high = format(ordered[-1], style)
    return low if low == high else f"{low} to {high}"


def by_case(name: str) -> dict[str, dict[str, Row]]:
    """Each case's rows, by the name of their baseline."""
    cases: dict[str, dict[str, Row]] = {}
    for row in harness.load_rows(name):
        cases.setdefault(row.case, {})[row.baseline_name] = row
    return cases


def beside_baselines(name: str, heading: Sequence[str]) -> Table:
    """A column for each baseline, with how many times ours it is."""
    cases = by_case(name)
    table = [[*heading, *next(iter(cases.values()))]]
    for case, by_baseline in cases.items():
        rows = list(by_baseline.values())
        theirs = [f"{amount(row.baseline, row.unit)} ({speedup(row)})" for row in rows]
        table.append([case, amount(rows[0].ours, rows[0].unit), *theirs])
    return table


def beside_one_baseline(rows: Iterable[Row]) -> Table:
    table = [["Case", "jaxsparse", "Baseline"]]
    for row in rows:
        theirs = f"{row.baseline_name}: {amount(row.baseline, row.unit)}"
        table.append([row.case, amount(row.ours, row.unit), theirs])
    return table


def sparse_step() -> Table:
    return beside_baselines("sparse_step", ["Batch, sparsity", "Sparse form"])


def sparse_step_memory() -> Table:
    return beside_baselines("sparse_step_memory", ["256 rows, 90%", "Sparse form"])


def sparse_step_blocks() -> Table:
    cases = by_case("sparse_step_blocks")
    sparsities = ("50%", "75%", "87.5%")
    table = [["Speed-up over the dense step", *sparsities]]
    for batch in ("256 rows", "32 rows"):
        rows = [cases[f"{batch}, {sparsity}"]["Dense"] for sparsity in sparsities]
        table.append([batch, *map(speedup, rows)])
    return table


def sparse_step_refresh() -> Table:
    rows = harness.saved_rows("sparse_step_refresh")
    table = [["At 90%", "A step with a fixed pattern", "A step between refreshes", "A refresh"]]
    for case in ("SET, 256 rows", "SET, 32 rows", "GSE, 256 rows", "GSE, 32 rows"):
        step = rows[f"{case}: a step"]
        times = (step.baseline, step.ours, rows[f"{case}: a refresh"].ours)
        table.append([case, *(amount(time, "ms") for time in times)])
    return table


def narrower_network() -> Table:
    result = harness.load("accuracy/time_to_accuracy")
    labels = {"sparse": "Sparse form", "masked": "Masks", "dense": "Dense"}
    table = [["Network", "Width", "Weights", "Steps", "A step", "Setup", "Accuracy, %", "Range"]]
    for form, width, steps in result["plans"]:
        curves = [seed[form] for seed in result["seeds"]]
        weights = width * (784 + width + 10)
        if form != "dense":
            weights *= 1 - time_to_accuracy.SPARSITY
        setup = statistics.mean(curve["setup"] for curve in curves)
        total = statistics.mean(curve["seconds"][-1] for curve in curves)
        finals = [curve["accuracies"][-1] for curve in curves]
        sizes = [f"{size:,.0f}" for size in (width, round(weights, -3), steps)]
        times = [f"{1e3 * (total - setup) / steps:.1f} ms", f"{setup:.1f} s"]
        accuracy = [f"{statistics.mean(finals):.2f}", span(finals, ".2f")]
        table.append([labels[form], *sizes, *times, *accuracy])
    return table


def int8_samples(model: str) -> list[dict[str, float]]:
    """The bytes and the accuracy in int8 of a key of `EXPORTS`, for each calibration sample."""
    results = harness.load("accuracy/encoders")["int8"]
    if model == "dense":
        return [results[DENSE_CLASSIFIER]]
    return [results[f"{model}-{sample}"] for sample in SAMPLES]


def classifier() -> Table:
    results = harness.load("accuracy/encoders")
    models = [
        ("Dense", "half", "dense", int8_samples("dense")),
        ("`--flops 0.5`", "half", "pruned", int8_samples("half")),
        ("`--flops 0.25`", "quarter", "pruned", []),
        ("`--flops 0.25 --distill 256`", "quarter", "distilled", int8_samples("quarter")),
    ]

    def cells(samples: list[dict[str, float]], *shares: str) -> list[str]:
        megabytes = statistics.mean(sample["bytes"] for sample in samples) / 1e6
        spans = [span((sample[name] for sample in samples), ".1%") for name in shares]
        return [f"{megabytes:.0f}", *spans]

    table = [["Model", "MB", "Agreement with dense", "Accuracy", "MB in int8", "Accuracy in int8"]]
    for label, run, stage, int8 in models:
        samples = [results[f"{run}-{sample}"][stage] for sample in SAMPLES]
        int8_cells = cells(int8, "accuracy") if int8 else ["", ""]
        table.append([label, *cells(samples, "agreement", "accuracy"), *int8_cells])
    return table


def classifier_speed() -> Table:
    rows = harness.saved_rows("encoder_speed")
    table = [["Type, examples × tokens", "Baseline", *EXPORTS.values()]]
    for dtype in ("int8", "float32"):
        for batch in ("16 × 56", "1 × 56", "16 × 56, 45% padding"):
            own = [rows[f"{model}, {dtype}, {batch}"] for model in EXPORTS]
            table.append([f"{dtype}, {batch}", amount(own[0].baseline, "ms"), *map(speedup, own)])
    return table


def embedder() -> Table:
    result = harness.load("accuracy/encoders")["minilm-0"]
    labels = {
        "dense": "all-MiniLM-L12-v2",
        "pruned": "`--flops 0.5`",
        "distilled": "`--flops 0.5 --distill 512`",
        "sentence-transformers/all-MiniLM-L6-v2": "all-MiniLM-L6-v2",
    }
    table = [["Model", "MB", "Spearman", "Cosine with L12's embeddings"]]
    for stage, label in labels.items():
        found = result[stage]
        cosine = f"{found['cosine']:.2f}" if "cosine" in found else ""
        megabytes = f"{found['bytes'] / 1e6:.0f}"
        table.append([label, megabytes, f"{100 * found['spearman']:.1f}", cosine])
    return table


def solvers() -> Table:
    rows = harness.saved_rows("perplexity")
    patterns = ("50%", "2:4", "70%")
    columns = [*patterns, *(f"{pattern}, GPL" for pattern in patterns)]
    dense = [f"{rows[f'distilgpt2, dense{text}'].ours:.1f}" for text in ("", ", GPL")]
    table = [["Solver", *columns], ["Dense", *3 * dense[:1], *3 * dense[1:]]]
    for solver in ("ADMM", "SparseGPT", "Wanda"):
        ours = [f"`js.{solver}()`"]
        theirs = [f"The authors' {solver}"]
        for column in columns:
            row = rows.get(f"distilgpt2, {solver} {column}")
            ours.append(f"{row.ours:.1f}" if row else "")
            theirs.append(f"{row.baseline:.1f}" if row and column in patterns else "")
        table.append(ours)
        if solver != "ADMM":
            table.append(theirs)
    return table


def distillation() -> Table:
    rows = harness.saved_rows("distillation")
    labels = {
        "distilgpt2-2-4": "distilgpt2, 2:4",
        "distilgpt2-80": "distilgpt2, 80%",
        "distilgpt2-half": "distilgpt2, half the blocks' FLOPs",
        "SmolLM2-2-4": "SmolLM2-135M, 2:4",
    }
    table = [["Change in perplexity", "WikiText-2", "GPL"]]
    for case, label in labels.items():
        own = [rows[f"{case}, 256 steps, {text}"] for text in ("WikiText", "GPL")]
        changes = [f"{row.ours / row.baseline - 1:+.0%}".replace("-", "−") for row in own]
        table.append([label, *changes])
    return table


def resnet_channels() -> Table:
    cases = by_case("resnet_channels")
    untrained = cases["error, no training"]
    tuned = list(cases["error, fine-tuned"].values())

    def accuracy(errors: Iterable[float]) -> str:
        return span((1 - error / 100 for error in errors), ".1%")

    theirs = []
    for stage in ("as pruned", "new batch statistics"):
        errors = [row.baseline for name, row in untrained.items() if name.endswith(stage)]
        theirs.append(accuracy(errors))
    dense = untrained["dense"]
    return [
        ["Test accuracy", "Without training", "New batch statistics", "Fine-tuned"],
        ["Dense", accuracy([dense.baseline]), "", ""],
        ["`js.prune_channels`", accuracy([dense.ours]), "", accuracy([tuned[0].ours])],
        ["Torch-Pruning", *theirs, accuracy(row.baseline for row in tuned)],
    ]


def shrink() -> Table:
    cases = by_case("shrink")
    table = [["Model", "Full size", "Shrunk", "Written by hand at that size"]]
    for model in ("CIFAR ResNet-18", "ImageNet ResNet-18", "distilgpt2's blocks"):
        rows = cases[f"{model}, shrunk"]
        masked = rows["masked"]
        shrunk = f"{amount(masked.ours, 'ms')} ({speedup(masked)})"
        by_hand = amount(rows["hand-written at that size"].baseline, "ms")
        table.append([model, amount(masked.baseline, "ms"), shrunk, by_hand])
    return table


def training_accuracy() -> Table:
    results = harness.load("accuracy/fashion_mnist")["test"]
    table = [["Method", "Sparsity", "Accuracy, %", "Range", "JaxPruner"]]
    for case in fashion_mnist.CASES:
        seeds = results[case.name]["accuracies"]
        accuracy = [f"{statistics.mean(seeds):.2f}", span(seeds, ".2f")]
        theirs = "" if case.jaxpruner is None else f"{case.jaxpruner:.2f}"
        table.append([case.method, f"{case.sparsity:.0%}", *accuracy, theirs])
    return table


def training_overhead() -> Table:
    rows = harness.saved_rows("training")
    measures = ("Step", "Step with a refresh", "Compiling", "State")
    table = [["Relative to dense AdamW", *measures]]
    for method in ("fixed masks", "fixed masks, packed", "Gradual", "RigL", "STE, 2:4"):
        own = [rows.get(f"{measure}, {method}") for measure in measures]
        table.append([method, *(f"{row.ours / row.baseline:.2f}×" if row else "" for row in own)])
    return table


def sparse_matmul() -> Table:
    cases = by_case("sparse_matmul")
    patterns = ("50%", "2:4", "70%", "90%", "98%")
    table = [["Rows", *patterns]]
    for batch in ("1", "8", "64", "256"):
        cells = [batch]
        for pattern in patterns:
            rows = cases[f"Batch {batch}, {pattern}"]
            dense = rows["XLA, dense float32"]
            peers = [rows[name].baseline for name in ("JAX BCSR", "MKL CSR") if name in rows]
            best_peer = f" ({dense.baseline / min(peers):.1f}×)" if peers else ""
            cells.append(speedup(dense) + best_peer)
        table.append(cells)
    return table


def decoding_speed() -> Table:
    rows = harness.saved_rows("decoding")
    table = [["Weights", "MB in memory", "Speed-up"]]
    for form in decoding.FORMS:
        megabytes = f"{rows[f'Weights: {form}'].ours:.0f}"
        table.append([form, megabytes, speedup(rows[f"A token: {form}"])])
    return table


def time_to_prune() -> Table:
    first_call = by_case("first_call")
    one_shot = harness.saved_rows("one_shot")
    checkpoint = harness.saved_rows("checkpoint")
    jobs = {}
    for spec in ("90%", "90% globally"):
        jobs[f"ResNet-50, `prune` to {spec}"] = list(first_call[f"`prune`, {spec}"].values())
    for case in ("bfloat16, 2:4", "float32, 2:4"):
        jobs[f"1 GiB on disk, {case}"] = [checkpoint[case]]
    for solver in ("Wanda", "SparseGPT", "ADMM"):
        jobs[f"distilgpt2, `one_shot` with {solver}"] = [one_shot[f"distilgpt2, {solver}"]]

    table = [["Job", "jaxsparse", "Baseline"]]
    for job, rows in jobs.items():
        theirs = [f"{row.baseline_name}: {amount(row.baseline, row.unit)}" for row in rows]
        table.append([job, amount(rows[0].ours, rows[0].unit), "; ".join(theirs)])
    return table


def embedding() -> Table:
    rows = [row for row in harness.load_rows("embedding") if row.case.endswith("masked")]
    return beside_one_baseline(rows)


def batch_norm() -> Table:
    rows = harness.saved_rows("batch_norm")
    table = [["Input", "Saved for backward", "Unfused", "Both passes", "Unfused"]]
    for case in dict.fromkeys(case.split(",")[0] for case in rows):
        cells = [case]
        for measure in ("saved for backward", "forward and backward"):
            row = rows[f"{case}, {measure}"]
            cells += [amount(row.ours, row.unit), amount(row.baseline, row.unit)]
        table.append(cells)
    return table


def _perplexity_ratios(name: str, kind: str, dense: str) -> dict[str, float]:
    """By text, over the perplexity of that dense model as it is stored."""
    rows = harness.saved_rows("language_models")
    ratios = {}
    for case, row in rows.items():
        if case.startswith(f"{name}, {kind}, ") and row.unit == "perplexity":
            text = case.rpartition(", ")[2]
            ratios[text] = row.ours / rows[f"{dense}, as stored, {text}"].ours
    return ratios


def language_quality() -> Table:
    table = []
    for name, (label, dense) in PRUNED_LANGUAGE_MODELS.items():
        ratios = _perplexity_ratios(name, "as stored", dense)
        mean = statistics.geometric_mean(ratios.values())
        table.append([label, *(f"{ratio:.2f}" for ratio in ratios.values()), f"**{mean:.2f}**"])
    return [["Model", *map(str.capitalize, ratios), "Mean"], *table]


def language_models_in_llama_cpp() -> Table:
    rows = harness.saved_rows("language_models")
    table = [["SmolLM2-135M", "MB", "Tokens a second", "Range", "Perplexity ratio"]]
    for kind in language_models.QUANTIZED:
        for name, label in SMOL_VARIANTS.items():
            labels = ("size", "median speed", "least speed", "most speed")
            size, speed, *ends = (rows[f"{name}, {kind}, {each}"].ours for each in labels)
            ratio = statistics.geometric_mean(_perplexity_ratios(name, kind, "smol").values())
            cells = [f"{size:.0f}", f"{speed:.0f}", span(ends, ".0f"), f"{ratio:.2f}"]
            table.append([f"{kind}, {label}", *cells])
    return table


def machines() -> Table:
    names: dict[str, list[str]] = {}
    for path in sorted(harness.RESULTS.glob("*.json")):
        names.setdefault(harness.load(path.stem)["hardware"], []).append(path.stem)
    table = [["Machine", "Results"]]
    for machine in sorted(names):
        table.append([machine, ", ".join(f"`{name}`" for name in names[machine])])
    return table
