"""Whether training in sparse form pays: accuracy against wall time on Fashion-MNIST.

A wide sparse network, the same network with masks, and a narrow dense one train for the same time.
There are three stages, and each keeps its result for the next:

    calibrate   times steps, to choose the dense network's width and the masked one's steps
    search      chooses each network's learning rate on the last 10,000 training images
    train       trains each with three seeds
"""

import argparse
import dataclasses
import functools
import itertools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsparse as js
from benchmarks import harness
from examples.fashion_mnist_data import Split, load
from examples.fashion_mnist_loop import BATCH, accuracy, cross_entropy

RESULTS = harness.RESULTS / "accuracy" / "time_to_accuracy.json"

WIDTH, SPARSITY, STEPS = 1024, 0.95, 6000
DENSE_WIDTHS = (64, 128, 192, 256, 384, 512)
RATES = (1e-3, 3e-3, 1e-2)
TURNS, TURNS_PER_TEST = 50, 5


@dataclasses.dataclass(frozen=True)
class Plan:
    """A network of two hidden layers, and how it trains. `form` is sparse, masked or dense."""

    form: str
    width: int
    steps: int = STEPS
    rate: float = 3e-3


def init(key: jax.Array, width: int) -> Any:
    shapes = itertools.pairwise((784, width, width, 10))
    draw = jax.nn.initializers.lecun_normal()
    return [
        {"kernel": draw(layer_key, shape), "bias": jnp.zeros(shape[1])}
        for layer_key, shape in zip(jax.random.split(key, 3), shapes, strict=True)
    ]


def mlp(params: Any, images: jax.Array) -> jax.Array:
    x = images.reshape(len(images), -1)
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


class Run:
    """One network's training, with a clock that runs only while it is set up and takes steps."""

    def __init__(self, plan: Plan, seed: int, data: Split) -> None:
        self.plan, self.data, self.steps = plan, data, 0
        self.rng = np.random.default_rng(seed)
        init_key, method_key = jax.random.split(jax.random.key(seed))
        schedule = {"end": plan.steps * 3 // 4, "key": method_key}
        tx = optax.adam(optax.cosine_decay_schedule(plan.rate, plan.steps))
        init_params = functools.partial(init, width=plan.width)

        start = time.perf_counter()
        if plan.form == "dense":
            apply, params = mlp, jax.jit(init_params)(init_key)
        else:
            rule = js.Rule(js.Unstructured(SPARSITY), spread="erk")
            example = jax.ShapeDtypeStruct((BATCH, *data.images.shape[1:]), jnp.float32)
            apply, params = js.init_sparse(mlp, init_params, rule, example, key=init_key)
        if plan.form == "sparse":
            tx = js.sparsify(tx, js.SET(**schedule))
        elif plan.form == "masked":
            apply = mlp
            params, masks = jax.block_until_ready(js.to_dense(params))
            start = time.perf_counter()  # It gets the sparse network's first weights for free.
            tx = js.sparsify(tx, js.SET(masks, **schedule))
        self.carry = jax.block_until_ready((params, tx.init(params)))
        self.step = train_step(apply, tx).lower(self.carry, data, self._rows()).compile()
        self.setup_seconds = self.seconds = time.perf_counter() - start
        self.predict = jax.jit(apply)

    def _rows(self) -> np.ndarray:
        return self.rng.integers(len(self.data.labels), size=BATCH, dtype=np.int32)

    def advance(self, steps: int) -> None:
        start = time.perf_counter()
        for _ in range(steps):
            self.carry = self.step(self.carry, self.data, self._rows())
        jax.block_until_ready(self.carry)
        self.seconds += time.perf_counter() - start
        self.steps += steps

    def accuracy(self, test: Split) -> float:
        return round(100 * accuracy(self.predict(self.carry[0], test.images), test.labels), 2)


def train_step(apply: Callable[..., Any], tx: optax.GradientTransformation) -> Any:
    def loss(params: Any, data: Split, rows: jax.Array) -> jax.Array:
        return cross_entropy(apply(params, data.images[rows]), data.labels[rows])

    def step(carry: tuple[Any, Any], data: Split, rows: jax.Array) -> tuple[Any, Any]:
        params, state = carry
        grads = jax.grad(loss, allow_int=True)(params, data, rows)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=0)


def calibrate(train: Split) -> list[Plan]:
    """Three plans whose steps take the same time in all."""
    sparse, masked = Plan("sparse", WIDTH), Plan("masked", WIDTH)
    dense = [Plan("dense", width) for width in DENSE_WIDTHS]
    runs = [Run(plan, 0, train) for plan in (sparse, masked, *dense)]
    # A hundred steps hold one refresh.
    times = harness.race(*(functools.partial(run.advance, 100) for run in runs), rounds=3)
    sparse_time, masked_time, *dense_times = times
    width = np.interp(sparse_time, np.maximum.accumulate(dense_times), DENSE_WIDTHS)
    masked_steps = TURNS * round(STEPS * sparse_time / masked_time / TURNS)
    # XLA is quickest at multiples of 16.
    return [sparse, Plan("masked", WIDTH, masked_steps), Plan("dense", 16 * round(width / 16))]


def search(plan: Plan, data: Split) -> Iterator[tuple[float, float]]:
    """Each rate, and its accuracy on the validation images."""
    train = Split(data.images[:50000], data.labels[:50000])
    validation = Split(data.images[50000:], data.labels[50000:])
    for rate in RATES:
        run = Run(dataclasses.replace(plan, rate=rate), 0, train)
        run.advance(plan.steps)
        yield rate, run.accuracy(validation)


def train_in_turns(plans: list[Plan], seed: int, train: Split, test: Split) -> dict[str, Any]:
    """Each network's curve. They take short turns, so that they share the machine's drift."""
    runs, curves = [], {}
    for plan in plans:
        jax.clear_caches()
        run = Run(plan, seed, train)
        runs.append(run)
        curves[plan.form] = {"setup": round(run.setup_seconds, 2), "seconds": [], "accuracies": []}
    for turn in range(1, TURNS + 1):
        for run in runs:
            run.advance(run.plan.steps // TURNS)
        if turn % TURNS_PER_TEST == 0:
            for run in runs:
                curves[run.plan.form]["seconds"].append(round(run.seconds, 2))
                curves[run.plan.form]["accuracies"].append(run.accuracy(test))
    return curves


def main() -> None:
    all_stages = ("calibrate", "search", "train")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", help="the folder of the four .gz files")
    parser.add_argument("--stages", nargs="+", choices=all_stages, default=all_stages)
    options = parser.parse_args()
    train, test = jax.device_put(load(options.data))
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}

    def save() -> None:
        RESULTS.write_text(json.dumps(saved, indent=1) + "\n")

    if "calibrate" in options.stages:
        saved["plans"] = [[plan.form, plan.width, plan.steps] for plan in calibrate(train)]
        save()
    plans = [Plan(*fields) for fields in saved["plans"]]
    if "search" in options.stages:
        saved["validation"] = {}
        for plan in plans:
            saved["validation"][plan.form] = list(search(plan, train))
            save()
    if "train" in options.stages:
        for number, plan in enumerate(plans):
            rate, _ = max(saved["validation"][plan.form], key=lambda trial: trial[1])
            plans[number] = dataclasses.replace(plan, rate=rate)
        saved |= {"hardware": harness.hardware(), "seeds": []}
        for seed in range(3):
            curves = train_in_turns(plans, seed, train, test)
            print({form: curve["accuracies"][-1] for form, curve in curves.items()}, flush=True)
            saved["seeds"].append(curves)
            save()


if __name__ == "__main__":
    main()
