"""Accuracy of the sparse-training methods on Fashion-MNIST, beside JaxPruner's.

`python -m benchmarks.fashion_mnist` trains every row with three seeds. `--validate` compares the
candidate settings on the last 10,000 training images instead, and `--spread` trains the one row
that depends much on its seed with seven more seeds.
Finished rows are kept in the results file; `--resume` goes on from them.
"""

import argparse
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from rich.progress import track

import jaxsparse as js
from benchmarks import harness
from examples.fashion_mnist_data import Split, load
from examples.fashion_mnist_loop import BATCH, MLP, accuracy, cross_entropy

RESULTS = harness.RESULTS / "accuracy" / "fashion_mnist.json"
STEPS, RATE = 5000, 3e-3
TUNING_STEPS, TUNING_RATE = 1000, 1e-3

Recipe = Callable[[Any, jax.Array, float], tuple[Any, Any]]
"""(initial params, key, sparsity) to (params to start from, masks or method for `sparsify`)."""


def gradual(begin: int = 500, end: int = 3500, every: int = 100, **rule: Any) -> Recipe:
    def recipe(params: Any, key: jax.Array, sparsity: float) -> tuple[Any, Any]:
        spec = js.Rule(js.Unstructured(sparsity), **rule)
        return params, js.Gradual(spec, begin=begin, end=end, every=every)

    return recipe


def from_random(method: Callable[[Any, jax.Array], Any]) -> Recipe:
    def recipe(params: Any, key: jax.Array, sparsity: float) -> tuple[Any, Any]:
        mask_key, method_key = jax.random.split(key)
        rule = js.Rule(js.Unstructured(sparsity), score=js.scores.random, spread="erk")
        params, masks = js.prune(params, rule, key=mask_key)
        return params, method(masks, method_key)

    return recipe


def acdc(params: Any, key: jax.Array, sparsity: float) -> tuple[Any, Any]:
    rule = js.Rule(js.Unstructured(sparsity), spread="global")
    return params, js.ACDC(rule, begin=500, end=3500, period=250)


def global_ste(params: Any, key: jax.Array, sparsity: float) -> tuple[Any, Any]:
    return params, js.STE(js.Rule(js.Unstructured(sparsity), spread="global"))


FINE_TUNED = "2:4, pruned and fine-tuned"
RECIPES: dict[str, Recipe] = {
    "dense": lambda params, key, sparsity: (params, {}),
    FINE_TUNED: lambda params, key, sparsity: js.prune(params, js.NM(2, 4)),
    "2:4, STE": lambda params, key, sparsity: (params, js.STE(js.NM(2, 4))),
    "Gradual, uniform": gradual(),
    "Gradual, ERK": gradual(spread="erk"),
    "Gradual, global": gradual(spread="global"),
    "Gradual, global LAMP": gradual(spread="global", score=js.scores.lamp),
    "Gradual, global, early": gradual(250, 2500, spread="global"),
    "Gradual, global, early, often": gradual(250, 2500, 10, spread="global"),
    "Gradual, global LAMP, early": gradual(250, 2500, spread="global", score=js.scores.lamp),
    "Gradual, global, earlier, often": gradual(100, 1500, 10, spread="global"),
    "STE, global": global_ste,
    "AC/DC, global": acdc,
    "static random, ERK": from_random(lambda masks, key: masks),
    "SET, ERK": from_random(lambda masks, key: js.SET(masks, end=3750, key=key)),
    "RigL, ERK": from_random(lambda masks, key: js.RigL(masks, end=3750)),
}
SPARSE_FORM: dict[str, tuple[Callable[..., Any], float]] = {
    "SET in sparse form, ERK": (js.SET, 0),
    "GSE in sparse form, ERK": (js.GSE, 1),
}
"""The method and its `candidates`. These start from the weights and the masks of "SET, ERK"."""


@dataclasses.dataclass(frozen=True)
class Case:
    method: str
    sparsity: float
    jaxpruner: float | None = None
    """Its mean over three seeds under this protocol (commit f133ee5, JAX 0.10.2)."""

    @property
    def name(self) -> str:
        return f"{self.method} at {self.sparsity:.0%}"


CANDIDATES = (
    Case("Gradual, global", 0.98),
    Case("Gradual, global LAMP", 0.98),
    Case("Gradual, global, early", 0.98),
    Case("Gradual, global, early, often", 0.98),
    Case("Gradual, global LAMP, early", 0.98),
    Case("Gradual, global, earlier, often", 0.98),
    Case("STE, global", 0.98),
)
CASES = (
    Case("dense", 0, 89.42),
    Case(FINE_TUNED, 0.5),
    Case("2:4, STE", 0.5),
    Case("Gradual, uniform", 0.9, 88.63),
    Case("Gradual, uniform", 0.98, 82.64),
    Case("Gradual, ERK", 0.98, 87.04),
    Case("Gradual, global, early", 0.9),
    Case("Gradual, global, early", 0.95),
    Case("Gradual, global, early", 0.98),
    Case("Gradual, global LAMP", 0.98),
    Case("STE, global", 0.98),
    Case("AC/DC, global", 0.98),
    Case("static random, ERK", 0.98, 85.59),
    Case("SET, ERK", 0.98, 86.63),
    Case("RigL, ERK", 0.98, 85.71),
    Case("SET in sparse form, ERK", 0.98),
    Case("GSE in sparse form, ERK", 0.98),
)


def train_loop(
    apply: Callable[..., Any], params: Any, tx: Any, key: jax.Array, data: Split, steps: int
) -> Any:
    def loss(params: Any, rows: jax.Array) -> jax.Array:
        return cross_entropy(apply(params, data.images[rows]), data.labels[rows])

    def step(carry: tuple[Any, Any], rows: jax.Array) -> tuple[tuple[Any, Any], None]:
        params, state = carry
        updates, state = tx.update(jax.grad(loss, allow_int=True)(params, rows), state, params)
        return (optax.apply_updates(params, updates), state), None

    rows = jax.random.randint(key, (steps, BATCH), 0, len(data.labels))
    return jax.lax.scan(step, (params, tx.init(params)), rows)[0][0]


@jax.jit(static_argnames="case")
def fit(params: Any, key: jax.Array, data: Split, case: Case) -> Any:
    """One whole run."""
    steps, rate = (TUNING_STEPS, TUNING_RATE) if case.method == FINE_TUNED else (STEPS, RATE)
    recipe_key, data_key = jax.random.split(key)
    params, method = RECIPES[case.method](params, recipe_key, case.sparsity)
    tx = js.sparsify(optax.adam(optax.cosine_decay_schedule(rate, steps)), method)
    return train_loop(MLP().apply, params, tx, data_key, data, steps)


def fit_in_sparse_form(params: Any, key: jax.Array, data: Split, case: Case) -> Any:
    """One whole run, on the batches that `fit` draws. It returns dense params."""
    method, candidates = SPARSE_FORM[case.method]
    recipe_key, data_key = jax.random.split(key)
    params, masked = RECIPES["SET, ERK"](params, recipe_key, case.sparsity)
    images = data.images[:BATCH]
    fast_fn, fast = js.accelerate(
        MLP().apply, params, masked.masks, images, trainable=True, candidates=candidates
    )
    adam = optax.adam(optax.cosine_decay_schedule(RATE, STEPS))
    tx = js.sparsify(adam, method(end=masked.end, key=masked.key))
    run = jax.jit(lambda fast, data: train_loop(fast_fn, fast, tx, data_key, data, STEPS))
    return js.to_dense(run(fast, data))[0]


def measure(case: Case, seed: int, train: Split, test: Split, dense: dict[int, Any]) -> float:
    """The accuracy in percent. `dense` keeps each seed's dense model, for fine-tuning."""
    init_key, run_key, tuning_key = jax.random.split(jax.random.key(seed), 3)
    params = jax.jit(MLP().init)(init_key, test.images[:1])
    if case.method in ("dense", FINE_TUNED):
        if seed not in dense:
            dense[seed] = fit(params, run_key, train, CASES[0])
        params, run_key = dense[seed], tuning_key
    if case.method in SPARSE_FORM:
        params = fit_in_sparse_form(params, run_key, train, case)
    elif case.method != "dense":
        params = fit(params, run_key, train, case)
    kernels = [layer["kernel"] for layer in params["params"].values()]
    if js.density(kernels) > 1 - case.sparsity + 1e-5:
        raise RuntimeError(f"{case.name} ended with a density of {js.density(kernels)}.")
    return round(100 * accuracy(MLP().apply(params, test.images), test.labels), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the folder of the four .gz files")
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--spread", action="store_true")
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()
    train, test = load(options.data)
    part, cases, seeds = "test", CASES, range(3)
    if options.spread:
        part, cases, seeds = "spread", (Case("Gradual, uniform", 0.98),), range(3, 10)
    elif options.validate:
        part, cases, seeds = "validation", CANDIDATES, range(1)
        train, test = (
            Split(*(x[images] for x in train)) for images in (slice(50000), slice(50000, None))
        )
    train = Split(jnp.asarray(train.images), jnp.asarray(train.labels))

    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    rows = saved[part] = saved.get(part, {}) if options.resume else {}
    dense: dict[int, Any] = {}
    for case in track([case for case in cases if case.name not in rows], "Training"):
        accuracies = [measure(case, seed, train, test, dense) for seed in seeds]
        print(case.name, accuracies, flush=True)
        # By row, since a resumed run may go on elsewhere.
        rows[case.name] = {"accuracies": accuracies, "hardware": harness.hardware()}
        RESULTS.parent.mkdir(parents=True, exist_ok=True)
        RESULTS.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
