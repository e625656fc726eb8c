"""Two losses and two optimizers in one step, and the weights that each loss reaches."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse as js
from jaxsparse.graph import subgraph, tag, used_paths
from tests.graph.helper import assert_close, normal, primitives

PARAMS = {"body": normal(3, 3), "one": normal(3), "two": normal(3, seed=1)}
X = normal(4, 3)


def losses(params, x):
    h = jnp.tanh(x @ params["body"])
    return jnp.square(h @ params["one"]).mean(), jnp.exp(h @ params["two"]).mean()


def optimizer_for(index):
    reached = used_paths(lambda p, x: losses(p, x)[index], PARAMS, X)
    transforms = {True: optax.adamw(0.1, weight_decay=0.5), False: optax.set_to_zero()}
    return optax.partition(transforms, js.select(js.exact(reached)))


def update(index, tx, params, state, x):
    grads = jax.grad(lambda p: losses(p, x)[index])(params)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("index", "untouched"), [(0, "two"), (1, "one")])
def test_fetching_one_optimizer_runs_it_alone(index, untouched, devices):
    txs = [optimizer_for(0), optimizer_for(1)]

    def step(params, states, x):
        return [tag(update(i, txs[i], params, states[i], x), f"opt{i}") for i in (0, 1)]

    def alone(params, states, x):
        return {f"opt{index}": tag(update(index, txs[index], params, states[index], x), "only")}

    def train(fn):
        params, states = PARAMS, jax.jit(lambda p: [tx.init(p) for tx in txs])(PARAMS)
        params, states = jax.device_put((params, states), NamedSharding(mesh, P()))
        for _ in range(3):
            params, states[index] = fn(params, states, x)[f"opt{index}"]
        return params, states

    mesh = jax.make_mesh((devices,), ("data",), (AxisType.Auto,))
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    g = subgraph(step, f"opt{index}")
    params, states = train(jax.jit(g))
    assert_close((params, states), train(jax.jit(alone)), 0)
    assert np.asarray(params[untouched]).tobytes() == PARAMS[untouched].tobytes()
    assert not np.any(params["body"] == PARAMS["body"])
    left, whole = primitives(g, params, states, x), primitives(step, params, states, x)
    assert (left["exp"], left["sqrt"], whole["sqrt"]) == (index, 2, 4)


def test_used_paths_look_through_calls_and_loops_from_shapes():
    def fn(params, x):
        def layer(h, weights):
            jax.debug.print("{}", weights["printed"])
            return h @ weights["used"], weights["emitted"]

        h, _ = jax.lax.scan(layer, x, params["layers"])
        h, _ = jax.jit(lambda p, h: (h * p["scale"], h * p["spare"]))(params, h)
        return h * 0 + jax.lax.stop_gradient(params["frozen"])

    stack = jax.ShapeDtypeStruct((2, 3, 3), np.float32)
    layers = dict.fromkeys(["used", "printed", "emitted"], stack)
    params = {"layers": layers, "scale": 2.0, "spare": 3.0, "frozen": X}
    assert used_paths(fn, params, X) == ["frozen", "layers/used", "scale"]


def test_used_paths_look_into_custom_derivatives():
    both = jax.custom_vjp(losses)
    both.defvjp(lambda *args: jax.vjp(losses, *args), lambda backward, grads: backward(grads))
    assert used_paths(lambda p, x: both(p, x)[0], PARAMS, X) == ["body", "one"]


def test_used_paths_of_modules():
    class Tied(nnx.Module):
        def __init__(self):
            self.a = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))
            self.b = self.a
            self.c = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))

    assert used_paths(lambda m, x: m.b(x), nnx.eval_shape(Tied), X) == ["a/kernel"]
    mlp = eqx.filter_eval_shape(eqx.nn.MLP, 3, 2, 4, 1, key=jax.random.key(0))
    first = used_paths(lambda m, x: m.activation(m.layers[0](x)), mlp, X[0])
    assert first == ["layers/0/weight", "layers/0/bias"]
