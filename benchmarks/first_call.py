"""The first call on ResNet-50's kernels, which is the only one that most programs make."""

import concurrent.futures
import multiprocessing
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import jaxsparse as js
from benchmarks import harness

SPARSITY, ROUNDS = 0.9, 3
EACH = js.Unstructured(SPARSITY)
GLOBAL = js.Rule(EACH, spread="global")
TWO_OF_FOUR = js.Rule(js.NM(2, 4), exclude="Conv_0")  # The stem has three inputs.

Arrays = dict[str, np.ndarray]


def resnet50_shapes() -> list[tuple[int, ...]]:
    shapes, inputs = [(7, 7, 3, 64)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes.append((1, 1, inputs, 4 * width))
        for _ in range(blocks):
            shapes += [(1, 1, inputs, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            inputs = 4 * width
    return shapes


def resnet50() -> Arrays:
    rng, shapes = np.random.default_rng(0), enumerate(resnet50_shapes())
    return {f"Conv_{i}/kernel": rng.standard_normal(shape, np.float32) for i, shape in shapes}


def threshold(sizes: np.ndarray) -> np.ndarray:
    pruned = round(SPARSITY * sizes.size)
    return np.partition(sizes.ravel(), pruned)[pruned]


def numpy_masks(weights: Arrays) -> Arrays:
    """The quickest masks in NumPy. Unlike ours, they miscount ties and let NaN pass."""
    return {path: (sizes := np.abs(w)) >= threshold(sizes) for path, w in weights.items()}


def numpy_global_masks(weights: Arrays) -> Arrays:
    sizes = {path: np.abs(weight) for path, weight in weights.items()}
    least = threshold(np.concatenate([each.ravel() for each in sizes.values()]))
    return {path: each >= least for path, each in sizes.items()}


def numpy_apply(weights: Arrays, masks: Arrays) -> tuple[Arrays, Arrays]:
    return {path: weight * masks[path] for path, weight in weights.items()}, masks


def numpy_count(arrays: Arrays) -> list[int]:
    return [np.count_nonzero(each != 0) for each in arrays.values()]


def numpy_summary(weights: Arrays, masks: Arrays) -> object:
    """What the summary counts: the kept weights, and the pruned ones that are not zero."""
    count = np.count_nonzero
    return [(count(mask), count((weights[path] != 0) > mask)) for path, mask in masks.items()]


def numpy_prune(weights: Arrays) -> object:
    return numpy_apply(weights, numpy_masks(weights))


CASES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "`prune`, 90%": (lambda w, _: js.prune(w, EACH), lambda w, _: numpy_prune(w)),
    "`prune`, 90% globally": (
        lambda w, _: js.prune(w, GLOBAL),
        lambda w, _: numpy_apply(w, numpy_global_masks(w)),
    ),
    "`prune`, 2:4 (NumPy at 90%)": (
        lambda w, _: js.prune(w, TWO_OF_FOUR),
        lambda w, _: numpy_prune(w),
    ),
    "`make_masks`, 90%": (lambda w, _: js.make_masks(w, EACH), lambda w, _: numpy_masks(w)),
    "`apply_masks`": (js.apply_masks, numpy_apply),
    "`check`": (lambda w, _: js.check(w, EACH), lambda w, _: numpy_count(w)),
    "`summary`": (js.summary, numpy_summary),
}


def first_call(case: str, ours: bool) -> float:
    """Milliseconds, in a process in which JAX has done nothing but take the arrays."""
    weights = resnet50()
    masks = numpy_masks(weights)
    arrays = numpy_apply(weights, masks) if case in ("`check`", "`summary`") else (weights, masks)
    arrays = jax.block_until_ready(jax.device_put(arrays)) if ours else arrays
    return harness.once(lambda: CASES[case][not ours](*arrays))


def first_call_rows() -> list[harness.Row]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxsparse"])
    rows = []
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for case in CASES:
            times = list(pool.map(first_call, [case] * 2 * ROUNDS, [True, False] * ROUNDS))
            ours, numpy = statistics.median(times[::2]), statistics.median(times[1::2])
            rows.append(harness.Row(case, ours, "NumPy", numpy))
    return rows


def compile_row() -> harness.Row:
    params = jax.eval_shape(lambda: jax.device_put(resnet50()))

    def seconds(tx: optax.GradientTransformation) -> float:
        def step(params: Any, state: Any, grads: Any) -> Any:
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        state = jax.eval_shape(tx.init, params)
        jax.clear_caches()
        return harness.once(lambda: jax.jit(step).lower(params, state, params).compile()) / 1e3

    dense = optax.adamw(1e-3)
    gradual = js.sparsify(dense, js.Gradual(EACH, end=1000))
    case = "Compiling a `Gradual` optimizer step"
    return harness.Row(case, seconds(gradual), "dense AdamW", seconds(dense), "s")


def main() -> None:
    rows = first_call_rows()
    shapes = [[outputs, inputs, *window] for *window, inputs, outputs in resnet50_shapes()]
    arguments = shapes, SPARSITY, 1, "layerwise", "globally"
    peers = "PyTorch `l1_unstructured`", "PyTorch `global_unstructured`"
    times = harness.run_torch("torch_pruning_peer.py", *arguments) or []
    rows += [
        harness.Row(row.case, row.ours, peer, time)
        for row, peer, time in zip(rows, peers, times, strict=False)
    ]
    method = (
        "ResNet-50's 53 convolution kernels: 20 shapes, 23 million Gaussian float32 weights. Each "
        "figure is the first eager call in a fresh process, imports aside: the median of "
        f"{ROUNDS}, or one for PyTorch. NumPy does the least that the job needs: `np.partition` "
        "and a comparison, a multiplication, or a count. The compiled step is the optimizer's "
        "alone, without a forward or backward pass."
    )
    harness.record("first_call", "The first call", method, [*rows, compile_row()])


if __name__ == "__main__":
    main()
