"""Gradual pruning to 95% with linen and TrainState, starting from a dense run's checkpoint.

Run it as `python -m examples.fashion_mnist_linen`.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState

import jaxsparse as js
from examples.fashion_mnist_loop import MLP, accuracy, batches, cross_entropy, setup


@jax.jit(donate_argnums=0)
def train_step(state: TrainState, images: jax.Array, labels: jax.Array) -> TrainState:
    """The same step serves the dense run and the sparse one."""

    def loss(params: optax.Params) -> jax.Array:
        return cross_entropy(state.apply_fn({"params": params}, images), labels)

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def main(argv: Sequence[str] | None = None) -> TrainState:
    steps, train, test = setup(__doc__, argv)
    model, dense_steps = MLP(), steps // 5
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    params = jax.jit(model.init)(jax.random.key(0), train.images[:1])["params"]

    state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)
    for images, labels in batches(train, dense_steps, "Dense"):
        state = train_step(state, images, labels)

    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder, "dense"), state)
        checkpointer.wait_until_finished()
        dense = checkpointer.restore(Path(folder, "dense"), state)

    # The pruning schedule counts from here. Adam keeps its moments and its place in the cosine.
    rule = js.Rule(js.Unstructured(0.95), spread="global")
    tx = js.sparsify(optimizer, js.Gradual(rule, end=steps // 2, every=max(steps // 50, 1)))
    opt_state = tx.init(dense.params)._replace(inner_state=dense.opt_state)
    state = dense.replace(tx=tx, opt_state=opt_state)
    for images, labels in batches(train, steps - dense_steps, "Pruning"):
        state = train_step(state, images, labels)

    print(js.summary(state.params, js.get_masks(state)))
    logits = jax.jit(model.apply)({"params": state.params}, test.images)
    print(f"Test accuracy: {accuracy(logits, test.labels):.2%}")
    return state


if __name__ == "__main__":
    main()
