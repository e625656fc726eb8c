"""Trains a Flax model on scikit-learn's handwritten digits, prunes it to 2:4 and fine-tunes it."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxsparse as js

STEPS, BATCH = 1500, 64

model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(64), nn.relu, nn.Dense(10)])


def train(params: Any, tx: optax.GradientTransformation, images: Any, labels: Any) -> Any:
    """An ordinary optax loop: nothing in it knows about masks."""

    def loss(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(params: Any, state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(loss)(params, images, labels), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for batch in np.random.default_rng(0).integers(len(images), size=(STEPS, BATCH)):
        params, state = step(params, state, images[batch], labels[batch])
    return params


def main() -> dict[str, float]:
    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        np.float32(images / 16), labels, test_size=0.25, random_state=0, stratify=labels
    )
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, STEPS))

    initial = model.init(jax.random.key(0), train_images[:1])["params"]
    dense = train(initial, optimizer, train_images, train_labels)
    pruned, masks = js.prune(dense, js.NM(2, 4))
    tuned = train(pruned, js.sparsify(optimizer, masks), train_images, train_labels)

    print(js.summary(tuned, masks), js.check(tuned, js.NM(2, 4)), sep="\n\n", end="\n\n")
    accuracies = {}
    for stage, params in {"dense": dense, "pruned to 2:4": pruned, "fine-tuned": tuned}.items():
        predictions = model.apply({"params": params}, test_images).argmax(-1)
        accuracies[stage] = float(np.mean(predictions == test_labels))
        print(f"Test accuracy, {stage + ':':15}{accuracies[stage]:.1%}")
    return accuracies


if __name__ == "__main__":
    main()
