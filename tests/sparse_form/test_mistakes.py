"""What would train wrongly in sparse form is refused, before it harms anything."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse as js
from tests.sparse_form.helpers import (
    KEY,
    assert_close,
    assert_trains_as_masked,
    mlp,
    mlp_loss,
    stepper,
    train,
    trainable,
)


@pytest.fixture(scope="module")
def model():
    params, masks, x = mlp()
    return *trainable(mlp_loss, params, masks, x), x


@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(0.1),
        optax.sgd(optax.constant_schedule(0.1), momentum=0.9),
        optax.adamw(0.1),
        optax.lion(0.1),
        optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1)),
        optax.MultiSteps(js.sparsify(optax.sgd(0.1)), 2),
    ],
    ids=["sgd", "momentum", "adamw", "lion", "clipping", "MultiSteps outside"],
)
def test_an_optimizer_that_would_reach_the_indices(model, tx):
    fast_fn, fast, x = model
    with pytest.raises(TypeError, match=r"inside js\.sparsify"):
        jax.eval_shape(stepper(fast_fn, tx), fast, tx.init(fast), x)


def test_apply_if_finite_outside_sparsify_is_stopped_by_jax(model):
    fast_fn, fast, x = model
    tx = optax.apply_if_finite(js.sparsify(optax.sgd(0.1)), 2)
    with pytest.raises(TypeError, match="float0"):
        jax.eval_shape(stepper(fast_fn, tx), fast, tx.init(fast), x)


def test_indices_are_never_decayed_or_cast(model):
    _, fast, _ = model
    tx, zeros = optax.adamw(0.1), jax.tree.map(jnp.zeros_like, fast)
    with jax.numpy_dtype_promotion("standard"), pytest.raises(TypeError, match="become float32"):
        jax.eval_shape(tx.update, zeros, tx.init(fast), fast)
    with pytest.raises(TypeError, match="map_values"):
        jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), fast)
    halved = js.map_values(lambda leaf: leaf / 2, fast)
    assert_close(js.to_dense(halved)[0], jax.tree.map(lambda w: w / 2, js.to_dense(fast)[0]))


def test_gradients_can_be_summed_and_scaled(model):
    fast_fn, fast, x = model
    grads = jax.jit(jax.grad(fast_fn, allow_int=True))(fast, x)
    mean = js.map_values(lambda a, b: (a + b) / 2, grads, grads)
    tx = js.sparsify(optax.sgd(1.0))
    assert_close(*(jax.jit(tx.update)(each, tx.init(fast), fast) for each in (mean, grads)))


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.adafactor(0.1), "Adafactor"),
        (optax.MultiSteps(optax.contrib.muon(0.1), 2), "Muon"),
        (optax.sm3(0.1), "SM3"),
        (optax.chain(optax.adaptive_grad_clip(0.1), optax.sgd(0.1)), "unitwise_norm"),
    ],
)
def test_an_optimizer_that_needs_the_matrix(model, optimizer, name):
    with pytest.raises(ValueError, match=f"{name}.* works along a weight's rows"):
        js.sparsify(optimizer).init(model[1])


def test_such_an_optimizer_may_have_the_dense_leaves():
    params, masks, x = mlp()
    del masks["b/kernel"]
    labels = {"a": "sparse", "b": "dense"}
    parts = {"sparse": optax.adam(0.01), "dense": optax.adafactor(0.01, min_dim_size_to_factor=2)}
    assert_trains_as_masked(mlp_loss, params, masks, x, optimizer=optax.partition(parts, labels))


def test_params_and_methods_that_do_not_go_together(model):
    _, fast, _ = model
    params, masks, _ = mlp()
    sgd = optax.sgd(0.1)
    for method in (None, js.SET(end=9, key=KEY), js.GSE(end=9, key=KEY)):
        with pytest.raises(ValueError, match="hold no sparse weight"):
            js.sparsify(sgd, method).init(params)
    for method in (masks, js.RigL(masks, end=9), js.Gradual(js.Unstructured(0.9), end=9)):
        with pytest.raises(TypeError, match="hold their own pattern"):
            js.sparsify(sgd, method).init(fast)
    with pytest.raises(ValueError, match=r"candidates=1\.0"):
        js.sparsify(sgd, js.GSE(end=9, key=KEY)).init(fast)
    with pytest.raises(ValueError, match="no trainable sparse weight"):
        js.to_dense(params)
    state = js.sparsify(sgd).init(fast)
    with pytest.raises(ValueError, match="to_dense"):
        js.get_masks(state)
    with pytest.raises(ValueError, match="earlier_params"):
        js.mask_metrics(state, state)
    with pytest.raises(TypeError, match="to_dense"):
        js.prune(fast, js.NM(2, 4))


def test_inference_weights_are_not_trained():
    params, masks, x = mlp()
    _, fast = js.accelerate(mlp_loss, params, masks, x, only_if_faster=False)
    with pytest.raises(TypeError, match="trainable=True"):
        js.sparsify(optax.sgd(0.1)).init(fast)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": True, "dtype": "int8"}, "for inference"),
        ({"trainable": True, "candidates": -1}, "from 0 up"),
        ({"trainable": True, "candidates": np.nan}, "from 0 up"),
        ({"candidates": 1.0}, "Add trainable=True"),
    ],
)
def test_options_that_do_not_fit(options, message):
    with pytest.raises(ValueError, match=message):
        js.accelerate(mlp_loss, *mlp(), **options)


@pytest.mark.parametrize(
    "after",
    [optax.scale_by_schedule(lambda _: 0.5), optax.scale_by_schedule(lambda _: 2), optax.clip(1)],
    ids=["halved", "doubled", "clipped"],
)
def test_a_change_of_pattern_that_is_altered_on_its_way(model, after):
    fast_fn, fast, x = model
    tx = js.sparsify(optax.sgd(0.1), js.SET(end=99, every=1, key=KEY))
    grads = jax.grad(fast_fn, allow_int=True)(fast, x)
    _, state = tx.update(grads, tx.init(fast), fast)
    updates, state = tx.update(grads, state, fast)
    tx.update(grads, state, optax.apply_updates(fast, updates))
    altered, _ = after.update(updates, after.init(fast))
    with pytest.raises(ValueError, match="do not have that change"):
        tx.update(grads, state, optax.apply_updates(fast, altered))


@pytest.mark.slow
def test_under_jit_an_altered_change_of_pattern_gives_nan(model):
    fast_fn, fast, x = model
    tx = js.sparsify(optax.sgd(0.1), js.SET(end=99, every=2, key=KEY))
    tx = optax.chain(tx, optax.scale_by_schedule(lambda _: 0.5))
    assert np.isnan(fast_fn(train(fast_fn, fast, tx, x, steps=4), x))


def test_values_of_different_patterns_are_not_combined(model):
    fast_fn, fast, x = model
    other = jax.tree.map(lambda leaf: leaf, fast)
    weight = fast["b"]["kernel"]
    other["b"]["kernel"] = weight.replace(slots=weight.slots[::-1])
    with pytest.raises(ValueError, match="different patterns"):
        js.map_values(jnp.add, fast, other)
    larger = jax.jit(lambda *trees: js.map_values(jnp.maximum, *trees))
    assert np.isnan(fast_fn(larger(fast, other), x))
    assert fast_fn(larger(fast, fast), x) == fast_fn(fast, x)


def test_params_whose_indices_were_summed_give_no_number(model):
    fast_fn, fast, x = model
    summed = jax.tree.map(jnp.add, fast, fast)
    assert np.isnan(fast_fn(summed, x))
    with pytest.raises(ValueError, match="map_values"):
        js.to_dense(summed)


def test_adafactor_is_refused_even_where_it_would_factor_only_larger_leaves(model):
    with pytest.raises(ValueError, match="Adafactor"):
        js.sparsify(optax.adafactor(0.1, min_dim_size_to_factor=256)).init(model[1])


def test_params_without_their_indices_are_refused(model):
    floats = jax.tree.map(lambda leaf: leaf if leaf.dtype == np.float32 else None, model[1])
    with pytest.raises(ValueError, match=r"eqx\.is_array"):
        js.sparsify(optax.sgd(0.1)).init(floats)
