"""Decoding one sequence with SmolLM2-135M at 50% sparsity, beside dense JAX and llama.cpp.

    jaxsparse prune HuggingFaceTB/SmolLM2-135M -o PRUNED --pattern 50% --calibrate
    python -m benchmarks.decoding FOLDER PRUNED

FOLDER is as for `benchmarks.perplexity`. llama.cpp needs `llama-bench` on PATH, and `gguf`.
"""

import argparse
import functools
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxsparse as js
from benchmarks import harness
from benchmarks.perplexity import MODELS

PROTOCOL = MODELS["SmolLM2-135M"]
TOKENS, ROUNDS = 32, 7
PROMPT = np.array([[504]], np.int32)
TARGETS = {"float32": 1.4, "bfloat16": 2.2, "int8": 3}
"""Times faster than dense."""
PLOT = Path(__file__).parent.parent / "docs" / "images" / "smollm2.svg"
DENSE = "dense float32"

METHOD = f"""\
SmolLM2-135M with half of its blocks' weights pruned by `jaxsparse prune --calibrate`, through \
`js.accelerate` and `js.models.generate`. Times are for a token: the median of {ROUNDS} runs of \
{TOKENS} tokens with a cache of 128, in turns, after compiling. The baseline is the faster of two \
dense forms, with the weight on the right and on the left. The tied output layer is not pruned, \
but it is stored in the row's dtype. The unpruned row shows what int8 and our kernels give without \
sparsity. llama.cpp, in conda-forge's build, multiplies the same weights dense, and is slow at \
F16 on this CPU. Perplexity is on the first \
{PROTOCOL.evaluation_windows} windows of 512 tokens of WikiText-2's test text."""


def transposed(params: Any) -> Any:
    def flip(keys: Any, leaf: Any) -> Any:
        return leaf.T if keys[-1].key == "kernel" else leaf

    return jax.tree.map_with_path(flip, params)


def with_weights_on_the_left(decode: Any) -> Any:
    def multiply(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if not isinstance(context.module, nn.Dense) or context.method_name != "__call__":
            return method(*args, **kwargs)
        kernel = context.module.get_variable("params", "kernel")
        return jnp.moveaxis(jnp.tensordot(kernel, args[0], (1, -1)), 0, -1)

    return nn.intercept_methods(multiply)(decode)


def llama_cpp(model: Any, params: Any, kind: str) -> float:
    """Milliseconds a token, by `llama-bench` on the same weights in a GGUF file."""
    import gguf

    c, stored = model.config, gguf.GGMLQuantizationType[kind]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c.depth)
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(f"{folder}/model.gguf", "llama")
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(c.vocab)
        writer.add_context_length(c.positions)
        writer.add_embedding_length(c.width)
        writer.add_block_count(c.depth)
        writer.add_feed_forward_length(c.mlp_width)
        writer.add_head_count(c.heads)
        writer.add_head_count_kv(c.key_heads)
        writer.add_layer_norm_rms_eps(c.epsilon)
        for path, leaf in js.state_dict(transposed(jax.device_get(params))).items():
            name = names.get_name(".".join(["model", *path.split("/")[:-1]]))
            dtype = stored if leaf.ndim == 2 else gguf.GGMLQuantizationType.F32
            data = gguf.quants.quantize(np.ascontiguousarray(leaf), dtype)
            writer.add_tensor(f"{name}.weight", data, raw_dtype=dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        command = f"llama-bench -p 0 -n {TOKENS} -r {ROUNDS} -o json -m".split()
        output = subprocess.check_output([*command, f"{folder}/model.gguf"])
    return float(np.median(json.loads(output)[0]["samples_ns"])) / TOKENS / 1e6


def time_rows(model: Any, params: Any, forms: dict[str, Any]) -> list[harness.Row]:
    cache = model.empty_cache(1, 128)
    left = with_weights_on_the_left(model.decode), transposed(params)
    runs = [
        functools.partial(js.models.generate, *form, PROMPT, cache, TOKENS)
        for form in ((model.decode, params), left, *forms.values())
    ]
    on_right, on_left, *rest = (each / TOKENS for each in harness.race(*runs, rounds=ROUNDS))
    times, dense = dict(zip(forms, rest, strict=True)), min(on_right, on_left)
    rows = [
        harness.Row(
            f"A token, {name}", ours, DENSE, dense, "ms", TARGETS.get(name) and 1 / TARGETS[name]
        )
        for name, ours in times.items()
    ]
    if not shutil.which("llama-bench"):
        print("llama-bench is not on PATH, so llama.cpp is left out.")
        return rows
    for name, kind in [("bfloat16", "F16"), ("int8", "Q8_0")]:
        theirs = f"llama.cpp {kind}", llama_cpp(model, params, kind)
        rows.append(harness.Row(f"A token, {name}", times[name], *theirs))
    return rows


def megabytes(params: Any) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / 1e6


def plot(rows: list[harness.Row]) -> None:
    from matplotlib.figure import Figure

    found = {row.case: row for row in reversed(rows)}
    labels = ["Dense, float32", *(f"50% sparse, {name}" for name in TARGETS)]

    def series(prefix: str) -> np.ndarray:
        ours = [found[f"{prefix}, {name}"] for name in TARGETS]
        return np.array([ours[0].baseline, *(row.ours for row in ours)])

    quality = series("Perplexity")
    quality[0] = found["Perplexity, masked"].baseline
    panels = {
        "Perplexity (lower is better)": (quality, "{:.1f}"),
        "Weights in memory, MB": (series("All weights"), "{:.0f}"),
        "Tokens a second": (1e3 / series("A token"), "{:.0f}"),
    }
    figure = Figure(figsize=(9, 1.9), layout="constrained")
    for axes, title in zip(figure.subplots(1, 3, sharey=True), panels, strict=True):
        values, style = panels[title]
        axes.bar_label(axes.barh(labels, values, color=["grey", *3 * ["C0"]]), fmt=style, padding=3)
        axes.set(xticks=[], xlim=(0, 1.2 * values.max()), ylim=(3.6, -0.6))
        axes.set_title(title, loc="left", fontsize="medium")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    harness.save_plot(figure, PLOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds test.txt")
    parser.add_argument("pruned", type=Path, help="the output of `jaxsparse prune`")
    args = parser.parse_args()
    model, dense = js.models.load(PROTOCOL.name)
    _, params = js.models.load(args.pruned)
    masks = js.make_masks(params, js.Unstructured(0.5))
    example = PROMPT, model.empty_cache(1, 128), np.int32(0)

    def accelerate(masks: Any, **options: Any) -> Any:
        return js.accelerate(model.decode, params, masks, *example, **options)

    forms: dict[str, Any] = {}
    seconds = harness.once(lambda: forms.update(float32=accelerate(masks))) / 1e3
    for dtype in ("bfloat16", "int8"):
        forms[dtype] = accelerate(masks, dtype=dtype, unpruned="embedding")
    unpruned = accelerate({}, dtype="int8", unpruned=["kernel", "embedding"])
    rows = time_rows(model, params, forms | {"int8, unpruned": unpruned})
    rows.append(harness.Row("`accelerate`, first call", seconds, "the target", 3, "s", 1))

    sparser = accelerate(js.make_masks(dense, js.Unstructured(0.9)))[0].report
    for case, report, target in [("50%", forms["float32"][0].report, 0.54), ("90%", sparser, 0.16)]:
        sizes = report.nbytes / 1e6, DENSE, report.dense_nbytes / 1e6
        rows.append(harness.Row(f"The blocks' weights at {case}", *sizes, "MB", target))
    for name, (_, fast) in forms.items():
        sizes = megabytes(fast), DENSE, megabytes(dense)
        rows.append(harness.Row(f"All weights, {name}", *sizes, "MB"))

    windows = model.read_windows(args.folder / "test.txt", PROTOCOL.evaluation_windows)
    masked, before = (js.models.perplexity(model.logits, each, windows) for each in (params, dense))
    rows.append(harness.Row("Perplexity, masked", masked, "the dense model", before, ""))
    for name, (fast_fn, fast) in forms.items():
        ours = js.models.perplexity(fast_fn.adapt(model.logits), fast, windows)
        rows.append(harness.Row(f"Perplexity, {name}", ours, "the masked model", masked, "", 1.01))
    harness.record("decoding", "Decoding with sparse weights", METHOD, rows)
    plot(rows)


if __name__ == "__main__":
    main()
