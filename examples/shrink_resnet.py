"""Train a small residual network, prune half its channels, shrink it and fine-tune it.

Run it as `python -m examples.shrink_resnet`.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
import rich
from rich.table import Table

import jaxsparse as js
from examples.fashion_mnist_data import DataError, Split, load
from examples.fashion_mnist_loop import BATCH, accuracy, batches, cross_entropy

Variables = dict[str, Any]
Model = Callable[[Variables, jax.Array], Any]


class ResNet(nn.Module):
    """Two stages, each a strided convolution and a residual block."""

    width: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        def layer(x: jax.Array, width: int, stride: int = 1, shortcut: Any = None) -> jax.Array:
            x = nn.Conv(width, (3, 3), stride, use_bias=False)(x)
            return js.nn.linen.BatchNormAddAct(not train, momentum=0.9)(x, shortcut)

        x = images[..., None]
        for width in (self.width, 2 * self.width):
            x = layer(x, width, stride=2)
            x = layer(layer(x, width), width, shortcut=x)
        return nn.Dense(10)(x.mean((1, 2)))


def fit(training: Model, variables: Variables, data: Split, steps: int, title: str) -> Variables:
    """Trains with a function that returns the logits and the new batch statistics."""
    tx = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    @jax.jit
    def step(variables: Variables, state: Any, images: jax.Array, labels: jax.Array) -> Any:
        def loss(params: optax.Params) -> tuple[jax.Array, Variables]:
            logits, stats = training({**variables, "params": params}, images)
            return cross_entropy(logits, labels), stats

        grads, stats = jax.grad(loss, has_aux=True)(variables["params"])
        updates, state = tx.update(grads, state, variables["params"])
        return {"params": optax.apply_updates(variables["params"], updates), **stats}, state

    state = jax.jit(tx.init)(variables["params"])
    for images, labels in batches(data, steps, title):
        variables, state = jax.block_until_ready(step(variables, state, images, labels))
    return variables


class Measurement(NamedTuple):
    accuracy: float
    size: int
    milliseconds: float


def measure(model: Model, variables: Variables, test: Split) -> Measurement:
    predict, batch = jax.jit(model), jax.device_put(test.images[:BATCH])
    parts = (test.images[start : start + BATCH] for start in range(0, len(test.images), BATCH))
    logits = np.concatenate([predict(variables, part) for part in parts])
    times = timeit.repeat(
        lambda: predict(variables, batch).block_until_ready(), number=1, repeat=21
    )
    size = sum(leaf.size for leaf in jax.tree.leaves(variables))
    return Measurement(accuracy(logits, test.labels), size, 1e3 * statistics.median(times))


def main(argv: Sequence[str] | None = None) -> dict[str, Measurement]:
    options, train, test = setup(argv)
    model, example = ResNet(options.width), train.images[:1]

    def training(variables: Variables, images: jax.Array) -> tuple[jax.Array, Variables]:
        return model.apply(variables, images, train=True, mutable="batch_stats")

    variables = jax.jit(model.init)(jax.random.key(0), example)
    variables = fit(training, variables, train, options.steps, "training")
    results = {"dense": measure(model.apply, variables, test)}

    masks = js.channel_masks(model.apply, variables, example, sparsity=0.5)
    results["masked"] = measure(model.apply, js.apply_masks(variables, masks), test)

    small_fn, small = js.shrink(model.apply, variables, masks, example)
    results["shrunk"] = measure(small_fn, small, test)

    small = fit(small_fn.adapt(training), small, train, options.steps // 2, "fine-tuning")
    results["fine-tuned"] = measure(small_fn, small, test)
    results["batch norm folded"] = measure(*js.fold_batch_norm(small_fn, small, example), test)

    table = Table("Model", "Test accuracy", "Numbers stored", f"Latency of {BATCH} images")
    for name, result in results.items():
        table.add_row(
            name, f"{result.accuracy:.2%}", f"{result.size:,}", f"{result.milliseconds:.2f} ms"
        )
    rich.print(table)
    return results


def setup(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Split, Split]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the folder of the four .gz files")
    parser.add_argument("--steps", type=int, default=600, help="default: %(default)s")
    parser.add_argument("--width", type=int, default=32, help="default: %(default)s")
    options = parser.parse_args(argv)
    if min(options.steps, options.width) < 2:
        parser.error("--steps and --width are halved after pruning, so each must be at least 2.")
    try:
        return options, *load(options.data)
    except DataError as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
