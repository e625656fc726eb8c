"""`sparsify` and `mask_updates` with fixed masks: worked cases, containers and bad input."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import freeze

import jaxsparse as js
from tests.training.helper import (
    KERNEL,
    assert_pruned,
    kernel,
    last,
    loss,
    make_masks,
    make_params,
    run,
    stepper,
)


def chained(inner, masks, **options):
    return optax.chain(inner, js.mask_updates(masks, **options))


both_forms = pytest.mark.parametrize("form", [js.sparsify, chained])


def vector(*values, dtype=np.float32):
    return {"w": np.array(values, dtype)}


@both_forms
def test_momentum_does_not_revive_a_pruned_weight(form):
    tx = form(optax.sgd(0.1, momentum=0.9), vector(1, 1, dtype=bool))
    step, params = stepper(tx), vector(2, 1)
    params, state = step(params, tx.init(params), vector(1, 1))
    params, _ = step(params, js.set_masks(state, vector(1, 0, dtype=bool)), vector(0, 0))
    np.testing.assert_allclose(params["w"], [1.81, 0], rtol=1e-6)


@both_forms
def test_a_leaf_without_a_mask_gets_the_optimizers_update(form):
    params, tx = make_params(), form(optax.sgd(0.1), make_masks())
    updates, _ = tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params), params)
    np.testing.assert_allclose(updates["Dense_0"]["bias"], -0.1)


def test_nan_at_a_pruned_position_does_not_spread():
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
    tx, params = js.sparsify(inner, vector(1, 0, 1, dtype=bool)), vector(1, 0, 1)
    params, _ = stepper(tx)(params, tx.init(params), vector(3, np.nan, 4))
    np.testing.assert_allclose(params["w"], [0.4, 0, 0.2], rtol=1e-6)


@both_forms
def test_narrow_gradients_still_cancel_wide_weights(form):
    tx, params = form(optax.sgd(0.5), vector(0, 1, dtype=bool)), vector(-1.2345678, 2)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        params, _ = stepper(tx)(params, tx.init(params), vector(1, 1, dtype=jnp.bfloat16))
    assert_pruned(params["w"], [False, True])
    assert params["w"][1] == 1.5


@pytest.mark.parametrize(
    "inner",
    [optax.lamb(0.1, weight_decay=0.1), optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1))],
    ids=["lamb", "clipped"],
)
def test_equals_training_a_model_that_has_only_the_kept_weights(inner):
    params, masks = make_params(), make_masks()
    kept = np.nonzero(masks[KERNEL])

    def small_loss(small):
        whole = jnp.zeros((8, 6)).at[kept].set(small["kept"])
        return loss({"Dense_0": {"kernel": whole, "bias": small["bias"]}})

    small = {"kept": kernel(params)[kept], "bias": params["Dense_0"]["bias"]}
    expected = last(run(inner, small, 5, loss=small_loss)[0])
    trained = last(run(js.sparsify(inner, masks), js.apply_masks(params, masks), 5)[0])
    np.testing.assert_allclose(kernel(trained)[kept], expected["kept"], atol=1e-5)


def test_the_optimizer_sees_pruned_params_even_when_given_dense_ones():
    tx = js.sparsify(optax.scale_by_trust_ratio(), vector(1, 0, dtype=bool))
    params = vector(3, 4)
    updates, _ = tx.update(vector(1, 1), tx.init(params), params)
    np.testing.assert_allclose(updates["w"], [3, -4])


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.MultiSteps(tx, 1)])
def test_extra_arguments_are_forwarded(wrap):
    scale = optax.GradientTransformationExtraArgs(
        lambda params: (), lambda g, state, params=None, *, by: ({"w": g["w"] * by}, state)
    )
    tx, params = js.sparsify(wrap(scale), vector(1, 0, dtype=bool)), vector(1, 0)
    updates, _ = tx.update(vector(1, 1), tx.init(params), params, by=7.0)
    assert updates["w"].tolist() == [7, 0]


def test_per_example_gradients_are_masked_before_they_are_clipped():
    inner = optax.contrib.dpsgd(1.0, l2_norm_clip=1.0, noise_multiplier=0.0, key=0)
    tx, params = js.sparsify(inner, vector(1, 0, dtype=bool)), vector(1, 0)
    params, _ = stepper(tx)(params, tx.init(params), vector([0.5, 99], [4, 99]))
    np.testing.assert_allclose(params["w"], [0.25, 0], rtol=1e-6)


@pytest.mark.parametrize(
    "container",
    [
        freeze,
        lambda params: jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), params),
    ],
    ids=["frozen", "partitioned"],
)
def test_containers_and_boxes_are_kept(container):
    params, masks = container(make_params()), make_masks()
    tx = js.sparsify(optax.adam(0.1), masks)
    new, _ = stepper(tx)(params, tx.init(params), params)
    assert jax.tree.structure(new) == jax.tree.structure(params)
    assert_pruned(kernel(nn.unbox(new)), masks[KERNEL])


def test_an_equinox_model():
    model = eqx.nn.MLP(8, 2, 6, 1, key=jax.random.key(0))
    mask = make_masks((6, 8))[KERNEL]
    tx, params = (
        js.sparsify(optax.adamw(0.1), {"layers/0/weight": mask}),
        eqx.filter(model, eqx.is_array),
    )
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    new = eqx.apply_updates(model, updates)
    assert_pruned(new.layers[0].weight, mask)
    assert np.all(new.layers[1].weight != model.layers[1].weight)


@pytest.mark.mostly_slow(keep_every=3)
@both_forms
@pytest.mark.parametrize("shape", [(16, 10), (10, 16), (3, 3, 8, 5), (7, 5)])
def test_packed_masks_take_a_bit_a_weight_and_train_alike(form, shape):
    params, masks = make_params(shape=shape), make_masks(shape)
    tx = form(optax.sgd(0.5), masks, packed=True)
    new, state = stepper(tx)(params, tx.init(params), params)
    np.testing.assert_array_equal(kernel(new), np.where(masks[KERNEL], kernel(params) / 2, 0))
    np.testing.assert_array_equal(js.get_masks(state)[KERNEL], masks[KERNEL])
    (bits,) = (leaf for leaf in jax.tree.leaves(state) if leaf.ndim)
    assert bits.nbytes == (5 if shape == (7, 5) else np.prod(shape) // 8)


def test_changing_the_dict_later_changes_nothing():
    masks = make_masks()
    tx = js.sparsify(optax.sgd(0.1), masks)
    masks.clear()
    assert list(js.get_masks(tx.init(make_params()))) == [KERNEL]


def test_the_optimizers_count_can_still_be_looked_up():
    state = js.sparsify(optax.adam(0.1), make_masks()).init(make_params())
    assert optax.tree.get(state, "count") == 0


@both_forms
def test_update_without_params(form):
    params, tx = make_params(), form(optax.sgd(0.1), make_masks())
    with pytest.raises(ValueError, match=r"needs the params.*update\(grads, state, params\)"):
        tx.update(params, tx.init(params))


@both_forms
@pytest.mark.parametrize(
    ("masks", "error", "message"),
    [
        ({f"params/{KERNEL}": np.ones((8, 6), bool)}, ValueError, "rebase.*strip='params'"),
        ({"Dense_0/kernal": np.ones((8, 6), bool)}, ValueError, f"kernal.*{KERNEL}"),
        ({KERNEL: np.ones((1, 6), bool)}, ValueError, rf"{KERNEL}.*\(1, 6\).*\(8, 6\)"),
        ({KERNEL: np.ones((8, 6))}, TypeError, f"{KERNEL}.*float64"),
        ({"Dense_0": {"kernel": np.ones((8, 6), bool)}}, TypeError, "flat dict"),
        (({}, {}), TypeError, "got a tuple.*js.prune"),
    ],
)
def test_masks_that_do_not_fit(form, masks, error, message):
    with pytest.raises(error, match=message):
        form(optax.sgd(0.1), masks).init(make_params())


@both_forms
def test_update_with_other_params_or_gradients_than_init(form):
    params, tx = make_params(), form(optax.identity(), make_masks())
    state = tx.init(params)
    with pytest.raises(ValueError, match="rebase"):
        tx.update({"params": params}, state, {"params": params})
    with pytest.raises(ValueError, match=f"no array at '{KERNEL}'"):
        tx.update({"Dense_0": {"kernel": None}}, state, params)


def test_empty_params_do_not_pass_for_the_placeholder():
    with pytest.raises(ValueError, match=KERNEL):
        js.sparsify(optax.sgd(0.1), make_masks()).init({})


def test_swapped_arguments():
    with pytest.raises(TypeError, match="dict, not an optax optimizer"):
        js.sparsify(make_masks(), optax.sgd(0.1))
