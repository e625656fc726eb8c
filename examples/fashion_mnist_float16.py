"""Gradual pruning to 2:4 in float16, with DynamicScale.

Run it as `python -m examples.fashion_mnist_float16`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState

import jaxsparse as js
from examples.fashion_mnist_loop import MLP, accuracy, batches, cross_entropy, setup


@jax.jit
def train_step(
    state: TrainState, scale: DynamicScale, images: jax.Array, labels: jax.Array
) -> tuple[TrainState, DynamicScale]:
    def loss(params: optax.Params) -> jax.Array:
        return cross_entropy(state.apply_fn({"params": params}, images), labels)

    scale, finite, _, grads = scale.value_and_grad(loss)(state.params)
    stepped = state.apply_gradients(grads=grads)
    # Masks and schedule are in the optimizer's state, so skipping a step skips them too.
    return jax.tree.map(lambda new, old: jnp.where(finite, new, old), stepped, state), scale


def main(argv: Sequence[str] | None = None) -> TrainState:
    steps, train, test = setup(__doc__, argv)
    model = MLP(dtype=jnp.float16)
    params = jax.jit(model.init)(jax.random.key(0), train.images[:1])["params"]
    method = js.Gradual(js.NM(2, 4), begin=steps // 10, end=steps // 2, every=max(steps // 50, 1))
    tx = js.sparsify(optax.adam(optax.cosine_decay_schedule(3e-3, steps)), method)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    # So high that the first steps overflow, and are skipped while the scale backs off.
    scale = DynamicScale(scale=2.0**20)
    for images, labels in batches(train, steps, "float16"):
        state, scale = train_step(state, scale, images, labels)

    print(js.summary(state.params, js.get_masks(state), spec=js.NM(2, 4)))
    print(f"Skipped {steps - state.step} of {steps} steps; the loss scale is {scale.scale:g}.")
    logits = jax.jit(model.apply)({"params": state.params}, test.images)
    print(f"Test accuracy: {accuracy(logits, test.labels):.2%}")
    return state


if __name__ == "__main__":
    main()
