"""Decoding one sequence with SmolLM2-135M at 50% sparsity, beside dense JAX and llama.cpp."""

import argparse
import functools
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsparse as js
from benchmarks import harness

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOKENS, ROUNDS = 32, 7
PROMPT = np.array([[504]], np.int32)
TARGETS = {"float32": 1.4, "bfloat16": 2.2, "int8": 3}


def pruned(model: Any, params: Any, text: Path | None, keep: Path | None) -> tuple[Any, Any]:
    if text is None:
        return js.prune(params, js.Unstructured(0.5))
    if keep is not None and keep.exists():
        return js.load(keep, like=params)
    windows = model.read_windows(text / "valid.txt", 8)[:, None]
    result = js.one_shot(model.hidden, params, windows, js.Unstructured(0.5), solver=js.Wanda())
    if keep is not None:
        js.save(keep, result.params, result.masks)
    return result.params, result.masks


def transposed(params: Any) -> Any:
    def flip(keys: Any, leaf: Any) -> Any:
        return leaf.T if keys[-1].key == "kernel" else leaf

    return jax.tree.map_with_path(flip, params)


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


def time_all(model: Any, params: Any, runs: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Milliseconds a token of each contender."""
    medians = harness.race(*runs.values(), rounds=ROUNDS)
    times = {name: median / TOKENS for name, median in zip(runs, medians, strict=True)}
    if not shutil.which("llama-bench"):
        print("llama-bench is not on PATH, so llama.cpp is left out.")
        return times
    return times | {f"llama.cpp {kind}": llama_cpp(model, params, kind) for kind in ("F16", "Q8_0")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="WikiText-2's folder, to measure perplexity too")
    parser.add_argument("--keep", type=Path, help="a file that keeps the pruned model between runs")
    options = parser.parse_args()
    model, dense = js.models.load(MODEL)
    params, masks = pruned(model, dense, options.text, options.keep)
    cache = model.empty_cache(1, 128)

    def accelerate(masks: Any, **settings: Any) -> tuple[Any, Any]:
        return js.accelerate(model.decode, params, masks, PROMPT, cache, np.int32(0), **settings)

    forms = {
        "dense": (model.decode, params),
        "dense, transposed": (
            lambda p, *args: model.decode(transposed(p), *args),
            transposed(params),
        ),
        "float32": accelerate(masks),
        "bfloat16": accelerate(masks, dtype="bfloat16", unpruned="embedding"),
        "int8": accelerate(masks, dtype="int8", unpruned="embedding"),
        "int8, float32 head": accelerate(masks, dtype="int8"),
    }
    runs = {
        name: functools.partial(js.models.generate, *form, PROMPT, cache, TOKENS)
        for name, form in forms.items()
    }
    first_calls = {name: harness.once(run) for name, run in runs.items()}
    times = time_all(model, params, runs)
    print(times, first_calls)

    fastest = min(times["dense"], times["dense, transposed"])
    rows = [
        harness.Row(
            name,
            times[name],
            "dense float32",
            fastest,
            target=1 / TARGETS[name] if name in TARGETS else None,
        )
        for name in list(forms)[2:]
    ]
    for name, peer in [("bfloat16", "llama.cpp F16"), ("int8", "llama.cpp Q8_0")]:
        if peer in times:
            rows.append(harness.Row(name, times[name], peer, times[peer]))

    start = time.process_time()
    accelerate(masks)
    seconds = time.process_time() - start
    rows.append(harness.Row("`accelerate` itself, tracing included", seconds, "the aim", 3, "s", 1))
    sparser = accelerate(js.make_masks(dense, js.Unstructured(0.9)))[0].report
    for case, report, target in [("50%", forms["float32"][0].report, 0.54), ("90%", sparser, 0.16)]:
        sizes = report.nbytes / 1e6, "dense", report.dense_nbytes / 1e6
        rows.append(harness.Row(f"The blocks' weights at {case}", *sizes, "MB", target))

    if options.text is not None:
        windows = model.read_windows(options.text / "test.txt", 6)
        masked = js.models.perplexity(model.logits, params, windows)
        for name in TARGETS:
            fast_fn, fast = forms[name]
            ours = js.models.perplexity(fast_fn.adapt(model.logits), fast, windows)
            rows.append(
                harness.Row(f"Perplexity, {name}", ours, "the masked model", masked, "", 1.01)
            )
    harness.record(
        "decoding",
        "Decoding with sparse weights",
        f"SmolLM2-135M with half of its blocks' weights pruned by {'Wanda' if options.text else 'magnitude'}"
        f", through `js.accelerate` and `js.models.generate`: the time for a token, as the median of "
        f"{ROUNDS} runs of {TOKENS} tokens with a cache of 128, after compiling. The baseline is the "
        "faster of dense kernels stored as (inputs, outputs) and transposed. The tied output layer "
        "is not pruned; it is stored in the row's dtype, through `unpruned=`, unless the row says "
        "otherwise. llama.cpp multiplies the same weights dense. The time of `accelerate` is "
        "processor time, and perplexity is on six windows of WikiText-2's test text.",
        rows,
    )


if __name__ == "__main__":
    main()
