"""Every form and method under the wrappers, loops and transformations that users put round it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxsparse as js
from tests.training.helper import (
    KERNEL,
    assert_pruned,
    kernel,
    last,
    loss,
    make_masks,
    make_methods,
    make_params,
    run,
    train,
)

STEPS = 6
DTYPES = ("float32", "bfloat16", "float16")
# A method's search takes long to compile, so the methods share the dtypes among them.
CASES = [
    *((form, dtype) for form in ("fixed", "link") for dtype in DTYPES),
    *zip(make_methods(), (*DTYPES, "bfloat16", "float16"), strict=True),
]
every_case = pytest.mark.parametrize(("form", "dtype"), CASES)


def optimizer(rate=0.0625):
    return optax.sgd(rate, momentum=0.5)


def sparse(form, inner):
    if form == "link":
        return optax.chain(inner, js.mask_updates(make_masks()))
    return js.sparsify(inner, make_masks() if form == "fixed" else make_methods()[form])


def start(dtype, seed=0):
    return make_params(jnp.dtype(dtype), seed=seed)


@functools.cache
def unwrapped(form, dtype):
    params, state = last(run(sparse(form, optimizer()), start(dtype), STEPS))
    return params, jax.device_get(js.get_masks(state))


def assert_as_unwrapped(form, dtype, params, state):
    expected, masks = unwrapped(form, dtype)
    np.testing.assert_equal(jax.device_get(js.get_masks(state)), masks)
    assert masks[KERNEL].sum() == 24
    assert kernel(params).dtype == dtype
    assert_pruned(kernel(params), masks[KERNEL])
    tolerance = 4 * float(jnp.finfo(dtype).eps)
    for got, want in zip(jax.tree.leaves(params), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.float32(got), np.float32(want), tolerance, tolerance)


@pytest.mark.slow
@every_case
def test_accumulating_and_skipping_in_a_donated_train_state(form, dtype):
    tx = optax.inject_hyperparams(lambda rate: sparse(form, optimizer(rate)))(0.0625)
    tx = optax.apply_if_finite(optax.MultiSteps(tx, 2), 5)
    create = jax.jit(lambda params: TrainState.create(apply_fn=None, params=params, tx=tx))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, factor):
        grads = jax.tree.map(lambda grad: grad * factor, jax.grad(loss)(state.params))
        return state.apply_gradients(grads=grads)

    state = create(start(dtype))
    for factor in [1.0, np.nan, 1.0] * STEPS:
        state = step(state, factor)
    assert_as_unwrapped(form, dtype, state.params, state)


@pytest.mark.slow
@every_case
def test_partition_and_masked_under_vmap(form, dtype):
    kernels = optax.masked(sparse(form, optimizer()), js.select("kernel"))
    labels = {"Dense_0": {"kernel": "sparse", "bias": "dense"}}
    tx = optax.partition({"sparse": kernels, "dense": optimizer()}, labels)
    ensemble = jax.tree.map(lambda *members: np.stack(members), start(dtype, 1), start(dtype))
    trained = jax.device_get(jax.jit(jax.vmap(lambda p: last(train(tx, p, STEPS))))(ensemble))
    assert_as_unwrapped(form, dtype, *last(trained))


class Model(nnx.Module):
    def __init__(self, params):
        self.Dense_0 = nnx.Dict({name: nnx.Param(x) for name, x in params["Dense_0"].items()})


@pytest.mark.mostly_slow(keep_every=4)
@every_case
def test_nnx_optimizer(form, dtype):
    def params_of(model):
        return nnx.to_pure_dict(nnx.state(model))

    @nnx.jit
    def step(model, trainer):
        trainer.update(model, nnx.grad(lambda model: loss(params_of(model)))(model))

    model = Model(start(dtype))
    trainer = nnx.Optimizer(model, sparse(form, optimizer()), wrt=nnx.Param)
    for _ in range(STEPS):
        step(model, trainer)
    assert_as_unwrapped(form, dtype, params_of(model), trainer)


@every_case
def test_eval_shape_and_tree_map_params(form, dtype):
    tx, params = sparse(form, optimizer()), jax.eval_shape(lambda: start(dtype))
    state = jax.eval_shape(tx.init, params)
    updates, after = jax.eval_shape(tx.update, params, state, params)
    assert (updates, after) == (params, state)

    names = {"Dense_0": {"kernel": "kernel", "bias": "bias"}}
    named = optax.tree_map_params(
        tx, lambda _, name: name, state, names, transform_non_params=lambda _: None
    )
    assert jax.tree.leaves(named) == ["bias", "kernel"]
    changed = optax.tree_map_params(tx, lambda _: "moment", state)
    assert jax.tree.structure(changed) == jax.tree.structure(state)
    assert sum(isinstance(leaf, str) for leaf in jax.tree.leaves(changed)) == 2


@pytest.mark.parametrize("form", ["fixed", "link"])
@pytest.mark.parametrize(
    "shown", [{"Dense_0": {"kernel": False, "bias": True}}, {"Dense_0": False}]
)
def test_a_mask_whose_leaf_is_hidden_is_no_error(form, shown):
    tx, params = optax.masked(sparse(form, optimizer()), shown), make_params()
    state = tx.init(params)
    updates, state = tx.update(params, state, params)
    np.testing.assert_array_equal(kernel(updates), kernel(params))
    assert js.get_masks(state) == {}
    mapped = optax.tree_map_params(tx, jnp.zeros_like, state)
    assert jax.tree.structure(mapped) == jax.tree.structure(state)


def test_wrappers_inside():
    inner = optax.inject_hyperparams(optimizer)(0.0625)
    inner = optax.partition(
        {"a": inner, "b": optimizer()}, {"Dense_0": {"kernel": "a", "bias": "b"}}
    )
    tx = sparse("fixed", optax.apply_if_finite(optax.MultiSteps(inner, 2), 5))
    params, state = last(run(tx, js.apply_masks(make_params(), make_masks()), 2 * STEPS))
    plain = sparse("fixed", optimizer())
    expected, _ = last(run(plain, js.apply_masks(make_params(), make_masks()), STEPS))
    np.testing.assert_allclose(kernel(params), kernel(expected), atol=1e-6)
    assert_pruned(kernel(params), js.get_masks(state)[KERNEL])


def test_lookahead_outside():
    params = optax.LookaheadParams.init_synced(js.apply_masks(make_params(), make_masks()))
    tx = optax.lookahead(sparse("fixed", optimizer()), 2, 0.5)
    state = tx.init(params)

    @jax.jit
    def step(params, state):
        updates, state = tx.update(jax.grad(loss)(params.fast), state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(3):
        params, state = step(params, state)
    assert_pruned(kernel(params.fast), make_masks()[KERNEL])
    assert_pruned(kernel(params.slow), make_masks()[KERNEL])


def test_a_line_search_stays_in_the_subnetwork():
    def extra(params):
        value, grad = jax.value_and_grad(loss)(params)
        return {"value": value, "grad": grad, "value_fn": loss}

    tx = sparse("fixed", optax.lbfgs())
    params, _ = last(run(tx, js.apply_masks(make_params(), make_masks()), 40, extra=extra))
    assert_pruned(kernel(params), make_masks()[KERNEL])
    assert np.abs(kernel(jax.grad(loss)(params))[make_masks()[KERNEL]]).max() < 1e-3
