"""What the Fashion-MNIST examples share: options, batches with a progress bar, and the model."""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from rich.progress import track

from examples.fashion_mnist_data import DataError, Split, load

BATCH = 128


class MLP(nn.Module):
    """784-300-100-10. The weights are float32; `dtype` is that of the computation."""

    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.reshape(len(images), -1)
        x = nn.relu(nn.Dense(300, dtype=self.dtype)(x))
        x = nn.relu(nn.Dense(100, dtype=self.dtype)(x))
        return nn.Dense(10, dtype=self.dtype)(x).astype(jnp.float32)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def accuracy(logits: jax.Array, labels: np.ndarray) -> float:
    return float(np.mean(np.argmax(logits, axis=-1) == labels))


def setup(description: str | None, argv: Sequence[str] | None) -> tuple[int, Split, Split]:
    """Reads the command line; returns the number of steps, and the training and test splits."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", help="the folder of the four .gz files")
    parser.add_argument("--steps", type=int, default=3000, help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.steps < 10:
        parser.error(f"--steps is {options.steps}, but a schedule needs at least 10.")
    try:
        return options.steps, *load(options.data)
    except DataError as error:
        raise SystemExit(str(error)) from error


def batches(data: Split, steps: int, title: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    for _ in track(range(steps), description=title):
        rows = rng.integers(len(data.labels), size=BATCH)
        yield data.images[rows], data.labels[rows]
