"""Training in sparse form with linen: a wide network at 95% whose dense weights never exist.

Run it as `python -m examples.sparse_form_linen`.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState

import jaxsparse as js
from examples.fashion_mnist_loop import accuracy, batches, cross_entropy, setup


class WideMLP(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.reshape(len(images), -1)
        x = nn.relu(nn.Dense(1024)(x))
        x = nn.relu(nn.Dense(1024)(x))
        return nn.Dense(10)(x)


@jax.jit(donate_argnums=0)
def train_step(state: TrainState, images: jax.Array, labels: jax.Array) -> TrainState:
    def loss(params: optax.Params) -> jax.Array:
        return cross_entropy(state.apply_fn(params, images), labels)

    return state.apply_gradients(grads=jax.grad(loss, allow_int=True)(state.params))


def main(argv: Sequence[str] | None = None) -> TrainState:
    steps, train, test = setup(__doc__, argv)
    model = WideMLP()
    example = train.images[:1]
    init_key, swap_key = jax.random.split(jax.random.key(0))

    rule = js.Rule(js.Unstructured(0.95), spread="erk")
    fast_fn, fast = js.init_sparse(
        model.apply, lambda key: model.init(key, example), rule, example, key=init_key
    )
    print(fast_fn.report)

    method = js.SET(end=steps * 3 // 4, every=max(steps // 30, 1), key=swap_key)
    tx = js.sparsify(optax.adam(optax.cosine_decay_schedule(3e-3, steps)), method)
    state = TrainState.create(apply_fn=fast_fn, params=fast, tx=tx)
    for images, labels in batches(train, steps, "SET"):
        state = train_step(state, images, labels)

    logits = fast_fn(state.params, test.images)
    print(f"Test accuracy: {accuracy(logits, test.labels):.2%}")
    return state


if __name__ == "__main__":
    main()
