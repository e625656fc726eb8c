"""RigL at 90% sparsity with NNX and nnx.Optimizer, logging sparsity and mask churn.

Run it as `python -m examples.fashion_mnist_nnx`.
"""

from collections.abc import Sequence

import jax
import optax
from flax import nnx

import jaxsparse as js
from examples.fashion_mnist_loop import accuracy, batches, cross_entropy, setup


class MLP(nnx.Module):
    def __init__(self, pixels: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(pixels, 300, rngs=rngs)
        self.second = nnx.Linear(300, 100, rngs=rngs)
        self.head = nnx.Linear(100, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.first(images.reshape(len(images), -1)))
        return self.head(nnx.relu(self.second(x)))


@nnx.jit
def train_step(
    model: MLP, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array
) -> dict[str, jax.Array]:
    loss, grads = nnx.value_and_grad(lambda model: cross_entropy(model(images), labels))(model)
    before = js.get_masks(optimizer)
    optimizer.update(model, grads)
    return {"loss": loss, **js.mask_metrics(optimizer, before)}


def main(argv: Sequence[str] | None = None) -> MLP:
    steps, train, test = setup(__doc__, argv)
    rule = js.Rule(js.Unstructured(0.9), score=js.scores.random, spread="erk")
    model = MLP(train.images[0].size, nnx.Rngs(0))
    model, masks = js.prune(model, rule, key=jax.random.key(1))

    every = max(steps // 30, 1)
    method = js.RigL(masks, end=steps * 3 // 4, every=every)
    tx = js.sparsify(optax.adam(optax.cosine_decay_schedule(3e-3, steps)), method)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for step, (images, labels) in enumerate(batches(train, steps, "RigL")):
        metrics = train_step(model, optimizer, images, labels)
        if step % (5 * every) == 0:
            print(f"Step {step}:", *(f"{name} {value:.4f}" for name, value in metrics.items()))

    print(js.summary(model, js.get_masks(optimizer)))
    print(f"Test accuracy: {accuracy(model(test.images), test.labels):.2%}")
    return model


if __name__ == "__main__":
    main()
