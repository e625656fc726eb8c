"""The cost of analysing a program, against tracing it, and against the program's depth."""

import functools
import gc
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxsparse as js
from benchmarks import harness

WIDTH, HEADS, TOKENS = 256, 4, 64
DEPTH = 48
ROUNDS = 3


def norm(params: Any, x: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-5) * params["scale"] + params["bias"]


def dense(params: Any, x: jax.Array) -> jax.Array:
    return x @ params["kernel"] + params["bias"]


def block(params: Any, x: jax.Array) -> jax.Array:
    h = norm(params["norm1"], x)
    q, k, v = (dense(params[name], h).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) / q.shape[-1] ** 0.5)
    x = x + dense(params["o"], jnp.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape))
    return x + dense(params["down"], jax.nn.gelu(dense(params["up"], norm(params["norm2"], x))))


def transformer(params: Any, x: jax.Array) -> jax.Array:
    for index, layer in enumerate(params):
        x = js.graph.tag(block(layer, x), f"block{index}")
    return js.graph.tag(x.sum(), "loss")


def arguments(depth: int) -> tuple[Any, Any]:
    def array(*shape: int) -> jax.Array:
        return jnp.zeros(shape)

    sizes = dict.fromkeys("qkvo", (WIDTH, WIDTH))
    sizes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    layer = {name: {"kernel": array(*s), "bias": array(s[1])} for name, s in sizes.items()}
    layer |= {name: {"scale": array(WIDTH), "bias": array(WIDTH)} for name in ("norm1", "norm2")}
    return [layer] * depth, array(2, TOKENS, WIDTH)


BASELINE = "jax.make_jaxpr"
ANALYSES: dict[str, Callable[..., Any]] = {
    BASELINE: lambda fn, *args: jax.make_jaxpr(fn)(*args),
    "used_paths": js.graph.used_paths,
    "trace_registry": js.trace_registry,
    "list_tags": js.graph.list_tags,
    "subgraph": lambda fn, *args: jax.make_jaxpr(js.graph.subgraph(fn, "loss"))(*args),
}


def milliseconds(analysis: Callable[..., Any], args: tuple[Any, Any]) -> float:
    def run() -> None:
        # A new function object each time, so that no cache answers.
        analysis(functools.partial(transformer), *args)

    gc.collect()
    return harness.once(run)


def main() -> None:
    depths = {depth: arguments(depth) for depth in (DEPTH, 10 * DEPTH)}
    milliseconds(ANALYSES["subgraph"], depths[DEPTH])
    times: dict[tuple[str, int], list[float]] = {}
    for _ in range(ROUNDS):
        for name, analysis in ANALYSES.items():
            for depth in [DEPTH] * 3 + ([] if name == BASELINE else [10 * DEPTH]):
                times.setdefault((name, depth), []).append(milliseconds(analysis, depths[depth]))
    median = {key: statistics.median(own) for key, own in times.items()}

    rows = []
    for name in [name for name in ANALYSES if name != BASELINE]:
        shallow, deep = median[name, DEPTH], median[name, 10 * DEPTH]
        rows += [
            harness.Row(f"{name}, {DEPTH} blocks", shallow, BASELINE, median[BASELINE, DEPTH]),
            harness.Row(f"{name}, {10 * DEPTH} blocks", deep, f"{DEPTH} blocks", shallow),
        ]
    harness.record(
        "graph",
        "Program analysis",
        f"An unrolled transformer in plain `jax.numpy`, median of {3 * ROUNDS} uncached runs "
        f"({ROUNDS} at {10 * DEPTH} blocks). Each figure includes tracing the model. "
        "That of `subgraph` is the first call of one that keeps "
        "every operation, under `jax.make_jaxpr`, so it includes replaying them all too.",
        rows,
    )


if __name__ == "__main__":
    main()
