"""Training in sparse form with NNX: GSE at 90%, and back to an ordinary model at the end.

Run it as `python -m examples.sparse_form_nnx`.
"""

from collections.abc import Sequence

import jax
import optax
from flax import nnx

import jaxsparse as js
from examples.fashion_mnist_loop import accuracy, batches, cross_entropy, setup
from examples.fashion_mnist_nnx import MLP


def loss_fn(model: MLP, images: jax.Array, labels: jax.Array) -> jax.Array:
    return cross_entropy(model(images), labels)


def main(argv: Sequence[str] | None = None) -> MLP:
    steps, train, test = setup(__doc__, argv)
    mask_key, swap_key = jax.random.split(jax.random.key(1))
    rule = js.Rule(js.Unstructured(0.9), score=js.scores.random, spread="erk")
    model = MLP(train.images[0].size, nnx.Rngs(0))
    model, masks = js.prune(model, rule, key=mask_key)

    example = (train.images[:1], train.labels[:1])
    fast_loss, fast = js.accelerate(loss_fn, model, masks, *example, trainable=True, candidates=1.0)
    print(fast_loss.report)

    method = js.GSE(end=steps * 3 // 4, every=max(steps // 30, 1), key=swap_key)
    tx = js.sparsify(optax.adam(optax.cosine_decay_schedule(3e-3, steps)), method)
    optimizer = nnx.Optimizer(fast, tx, wrt=nnx.Param)

    @nnx.jit
    def train_step(fast: MLP, optimizer: nnx.Optimizer, *batch: jax.Array) -> None:
        optimizer.update(fast, nnx.grad(fast_loss, allow_int=True)(fast, *batch))

    for images, labels in batches(train, steps, "GSE"):
        train_step(fast, optimizer, images, labels)

    model, masks = js.to_dense(fast)
    print(js.summary(model, masks))
    print(f"Test accuracy: {accuracy(model(test.images), test.labels):.2%}")
    return model


if __name__ == "__main__":
    main()
