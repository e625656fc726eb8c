"""Sparse form on several devices."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse as js
from tests.sparse_form.helpers import (
    KEY,
    assert_close,
    mlp,
    mlp_loss,
    normal,
    random_mask,
    stepper,
    train,
    trainable,
)

TYPES = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def put(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.accelerator
@TYPES
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_data_parallel_training_gathers_no_rows(kind, implementation):
    params, masks, x = mlp()
    wanted = train(mlp_loss, params, js.sparsify(optax.sgd(0.1), masks), x, steps=2)
    mesh = jax.make_mesh((2,), ("data",), (kind,))
    with jax.set_mesh(mesh), jax.default_matmul_precision("float32"):
        x = put(x, mesh, "data")
        fast_fn, fast = trainable(
            mlp_loss, put(params, mesh), masks, x, implementation=implementation
        )
        tx = js.sparsify(optax.sgd(0.1))
        state = tx.init(fast)
        step = stepper(fast_fn, tx).lower(fast, state, x).compile()
        for _ in range(2):
            fast, state = step(fast, state, x)
        assert_close(js.to_dense(fast)[0], wanted)
    assert "all-reduce" in step.as_text()
    assert "all-gather" not in step.as_text()


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_gse_in_shard_map_with_pmean_equals_one_device(implementation):
    def loss(params, x):
        return ((x @ params["w"] - 1) ** 2).mean()

    x, masks = normal(10, 24), {"w": random_mask((24, 16), 0.25)}
    fast_fn, fast = trainable(
        loss, {"w": normal(24, 16)}, masks, x, candidates=1.0, implementation=implementation
    )
    tx = js.sparsify(optax.sgd(0.1), js.GSE(end=9, every=2, key=KEY))
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    def step(fast, state, x):
        own = jax.lax.pcast(fast, "data", to="varying")
        grads = jax.grad(fast_fn, allow_int=True)(own, x)
        grads = js.map_values(lambda grad: jax.lax.pmean(grad, "data"), grads)
        updates, state = tx.update(grads, state, fast)
        return optax.apply_updates(fast, updates), state

    wanted = js.to_dense(train(fast_fn, fast, tx, x, steps=3))
    fast, state = put((fast, tx.init(fast)), mesh)
    for _ in range(3):
        fast, state = step(fast, state, x)
    assert_close(js.to_dense(fast), wanted)
    assert (wanted[1]["w"] != masks["w"]).any()


@pytest.mark.mostly_slow(keep_every=2)
@TYPES
def test_blocks_stay_split_along_their_outputs_while_they_move(kind):
    def loss(params, x):
        return ((x @ params["w"] - 1) ** 2).mean()

    x, params = normal(6, 32), {"w": normal(32, 64)}
    masks = {"w": random_mask((32, 64), 0.5, (8, 8), per_output=True)}
    tx = js.sparsify(optax.adam(0.1), js.SET(end=9, every=1, key=KEY))
    wanted = train(*trainable(loss, params, masks, x, implementation="xla"), tx, x, steps=2)
    wanted = js.to_dense(wanted)
    mesh = jax.make_mesh((2, 4), ("data", "model"), (kind, kind))
    with jax.set_mesh(mesh):
        x, params = put(x, mesh, "data"), put(params, mesh, None, "model")
        fast_fn, fast = trainable(loss, params, masks, x, implementation="xla")
        gradient = jax.jit(lambda *args: jax.grad(fast_fn, allow_int=True)(*args)["w"].values)
        assert "all-gather" not in gradient.lower(fast, x).compile().as_text()
        step, state = stepper(fast_fn, tx), tx.init(fast)
        for _ in range(2):
            fast, state = step(fast, state, x)
        for array in (fast["w"].values, state.inner_state[0].mu["w"]):
            assert np.prod(array.sharding.shard_shape(array.shape)) == masks["w"].sum() // 4
        assert_close(js.to_dense(fast), wanted)
