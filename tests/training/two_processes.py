"""A training run, and the program with which one of two processes takes part in it."""

import functools
import sys

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

import jaxsparse as js


def train(mesh):
    """Data-parallel steps on sharded weights; returns the whole weights and masks."""

    def put(array, *axes):
        sharding = NamedSharding(mesh, P(*axes))
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    rng = np.random.default_rng(0)
    weights = np.float32(rng.integers(-4, 5, (16, 8)))
    params, x = {"kernel": put(weights, "x")}, put(np.float32(rng.integers(-1, 2, (4, 16))), "x")
    tx = js.sparsify(optax.sgd(0.125, 0.5), js.Gradual(js.Unstructured(0.75), end=2, every=1))

    @jax.jit
    def step(params, state, x):
        grads = jax.grad(lambda params: ((x @ params["kernel"]) ** 2).mean())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(tx.init, out_shardings=js.state_shardings(tx, params))(params)
    state = js.set_masks(state, {"kernel": ~np.eye(16, 8, dtype=bool)})
    for _ in range(3):
        params, state = step(params, state, x)
    gather = jax.jit(lambda *arrays: arrays, out_shardings=NamedSharding(mesh, P()))
    return np.array(jax.device_get(gather(params["kernel"], js.get_masks(state)["kernel"])))


def make_mesh(size):
    return jax.make_mesh((size,), ("x",), axis_types=(AxisType.Auto,))


if __name__ == "__main__":
    address, rank, output = sys.argv[1:]
    jax.config.update("jax_disable_most_optimizations", True)
    # Gloo would listen on the host's own name, and JAX has no option to keep it on loopback.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    assert jax.process_count() == jax.device_count() == 2
    np.save(output, train(make_mesh(2)))
    jax.distributed.shutdown()
