"""SmolLM2-135M pruned to 50%, beside the dense model in float32, in int8 and in llama.cpp.

    python -m benchmarks.decoding speed
    python -m benchmarks.decoding int8 FOLDER

`speed` needs the package `gguf`, and on PATH a `llama-bench` that was built for this CPU. `int8`
checks what int8 costs the dense model in perplexity. The figures that a command does not measure
stay as they are.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxsparse as js
from benchmarks import harness, llama_cpp
from benchmarks.perplexity import MODELS

PROTOCOL = MODELS["SmolLM2-135M"]
TOKENS = 32
ROUNDS = 7
CACHE_LENGTH = 128
PROMPT = np.array([[504]], np.int32)

DENSE = "Dense float32, JAX"
DENSE_INT8 = "Dense int8, jaxsparse"
QUANTIZED = {kind: f"Dense {kind}, llama.cpp" for kind in ("Q8_0", "Q4_0")}
SPARSE = {dtype: f"50% sparse {dtype}, jaxsparse" for dtype in ("float32", "bfloat16", "int8")}
FORMS = (DENSE, DENSE_INT8, *QUANTIZED.values(), *SPARSE.values())

TITLE = "Decoding with sparse weights"
METHOD = f"""\
SmolLM2-135M with half of its blocks' weights pruned by magnitude, beside the dense model in fewer \
bits. The tied output layer is never pruned. It is stored in the row's type, except that the Q4_0 \
model keeps it in Q8_0. Speed is for one sequence: the median of {ROUNDS} runs of {TOKENS} tokens, \
in turns, after a warm-up. Ours is `js.models.generate` after `js.accelerate`, with a cache of \
{CACHE_LENGTH}. The baseline is the faster of two dense forms, with the weight on the right and on \
the left. llama.cpp's is from `llama-bench`, which picks no tokens. Perplexity is on the first \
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


def accelerate(model: Any, params: Any, masks: Any, **options: Any) -> Any:
    example = (PROMPT, model.empty_cache(1, CACHE_LENGTH), np.int32(0))
    # Every weight is swapped, so that each form is what its name says on any CPU.
    return js.accelerate(model.decode, params, masks, *example, only_if_faster=False, **options)


def dense_int8(model: Any, params: Any) -> Any:
    return accelerate(model, params, {}, dtype="int8", unpruned=["kernel", "embedding"])


def sparse_forms(model: Any, params: Any) -> dict[str, Any]:
    """The decoding function and the weights of each sparse form, at 50% by magnitude."""
    masks = js.make_masks(params, js.Unstructured(0.5))
    forms = {SPARSE["float32"]: accelerate(model, params, masks)}
    for dtype in ("bfloat16", "int8"):
        forms[SPARSE[dtype]] = accelerate(model, params, masks, dtype=dtype, unpruned="embedding")
    return forms


def decoding_time(model: Any, decode: Any, params: Any) -> float:
    """The milliseconds that `generate` takes for `TOKENS` tokens."""
    cache = jax.block_until_ready(model.empty_cache(1, CACHE_LENGTH))
    return harness.once(lambda: js.models.generate(decode, params, PROMPT, cache, TOKENS))


def token_times(timers: dict[str, Callable[[], float]]) -> dict[str, float]:
    """As `harness.race`, but each times itself, since `llama-bench` first loads its model."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(ROUNDS + 1):
        for name, timer in timers.items():
            times[name].append(timer() / TOKENS)
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def rows(measure: str, values: dict[str, float], unit: str) -> list[harness.Row]:
    return [
        harness.Row(f"{measure}: {form}", value, DENSE, values[DENSE], unit)
        for form, value in values.items()
    ]


def measure_speed() -> list[harness.Row]:
    """Each form's time for a token, and its bytes. Neither needs calibrated weights."""
    bench = llama_cpp.find_bench()
    model, params = js.models.load(PROTOCOL.name)
    forms = {DENSE: (model.decode, params), DENSE_INT8: dense_int8(model, params)}
    forms |= sparse_forms(model, params)

    timers = {}
    megabytes = {}
    for form, (decode, weights) in forms.items():
        timers[form] = functools.partial(decoding_time, model, decode, weights)
        megabytes[form] = sum(leaf.nbytes for leaf in jax.tree.leaves(weights)) / 1e6
    on_the_left = with_weights_on_the_left(model.decode)
    timers["on the left"] = functools.partial(decoding_time, model, on_the_left, transposed(params))

    with tempfile.TemporaryDirectory() as folder:
        for kind, form in QUANTIZED.items():
            file = Path(folder) / f"{kind}.gguf"
            megabytes[form] = llama_cpp.write_gguf(file, model.config, params, kind) / 1e6
            timers[form] = functools.partial(llama_cpp.decoding_time, bench, file, TOKENS)
        times = token_times(timers)
    times[DENSE] = min(times[DENSE], times.pop("on the left"))
    return rows("A token", times, "ms") + rows("Weights", megabytes, "MB")


def measure_int8(folder: Path) -> list[harness.Row]:
    """The dense model's perplexity in int8, beside that in float32."""
    model, params = js.models.load(PROTOCOL.name)
    windows = model.read_windows(folder / "test.txt", PROTOCOL.evaluation_windows)
    fast_fn, fast = dense_int8(model, params)
    exact = js.models.perplexity(model.logits, params, windows)
    rounded = js.models.perplexity(fast_fn.adapt(model.logits), fast, windows)
    return [harness.Row(f"Perplexity: {DENSE_INT8}", rounded, DENSE, exact, "")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("speed", help="each form's time for a token, and its bytes")
    int8 = commands.add_parser("int8", help="the dense model's perplexity in int8")
    int8.add_argument("folder", type=Path, help="holds WikiText-2's test.txt")
    args = parser.parse_args()

    if args.command == "int8":
        measured = measure_int8(args.folder)
    else:
        try:
            measured = measure_speed()
        except llama_cpp.UnfitBuildError as error:
            sys.exit(str(error))
    harness.add_rows("decoding", TITLE, METHOD, measured)


if __name__ == "__main__":
    main()
