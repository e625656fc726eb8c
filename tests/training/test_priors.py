"""Going on from earlier masks."""

import jax
import numpy as np
import optax
import pytest

import jaxsparse as js
from tests.training.helper import (
    KERNEL,
    assert_pruned,
    kernel,
    make_masks,
    make_params,
    run,
    top,
)

BIAS = "Dense_0/bias"
PRIOR = make_masks() | {BIAS: np.arange(6) < 4}  # The spec does not take the bias.
TARGET = js.Unstructured(0.75)
METHODS = {
    "Gradual": lambda prior: js.Gradual(TARGET, end=4, every=1, prior=prior),
    "STE": lambda prior: js.STE(TARGET, prior=prior),
    "ACDC": lambda prior: js.ACDC(TARGET, begin=1, end=5, period=2, prior=prior),
}


@pytest.mark.parametrize("name", METHODS)
def test_what_the_prior_prunes_stays_pruned_and_counts(name):
    tx = js.sparsify(optax.adamw(0.3), METHODS[name](PRIOR), packed=name == "ACDC")
    params, states = run(tx, make_params(), 7)
    assert_pruned(kernel(params), PRIOR[KERNEL])
    assert_pruned(params["Dense_0"]["bias"], PRIOR[BIAS])
    assert_pruned(kernel(optax.tree.get(states, "mu")), PRIOR[KERNEL])
    expected = {
        "Gradual": [48 - round(36 - 12 * (1 - min(step / 4, 1)) ** 3) for step in range(7)],
        "STE": [12] * 7,
        "ACDC": [24, 12, 12, 24, 24, 12, 12],
    }
    assert (kernel(params) != 0).sum((1, 2)).tolist() == expected[name]
    assert (params["Dense_0"]["bias"] != 0).sum(1).tolist() == [4] * 7


@pytest.mark.parametrize("name", METHODS)
def test_the_largest_of_the_priors_weights_are_kept(name):
    tx = js.sparsify(optax.set_to_zero(), METHODS[name](make_masks()))
    _, states = run(tx, make_params(), 6)
    size = np.where(PRIOR[KERNEL], abs(kernel(make_params())), -1)
    np.testing.assert_array_equal(states.masks[KERNEL][-1], top(size, 12))


def test_gradual_goes_from_unstructured_masks_to_n_m():
    method = js.Gradual(js.NM(1, 4), end=3, every=1, prior=make_masks())
    _, states = run(js.sparsify(optax.set_to_zero(), method), make_params(), 4)
    groups = np.where(PRIOR[KERNEL], abs(kernel(make_params())), 0).reshape(2, 4, 6)
    expected = (groups == groups.max(1, keepdims=True)) & (groups > 0)
    np.testing.assert_array_equal(states.masks[KERNEL][0], PRIOR[KERNEL])
    np.testing.assert_array_equal(states.masks[KERNEL][-1], expected.reshape(8, 6))


def test_a_layer_without_a_prior_starts_its_schedule_dense():
    params = make_params() | {"Dense_1": make_params(seed=1)["Dense_0"]}
    tx = js.sparsify(optax.set_to_zero(), METHODS["Gradual"](make_masks()))
    _, state = jax.jit(tx.update)(params, tx.init(params), params)
    assert [int(mask.sum()) for mask in state.masks.values()] == [24, 48]


@pytest.mark.parametrize("name", METHODS)
def test_under_masked_and_tree_map_params(name):
    tx = optax.masked(js.sparsify(optax.adam(0.1), METHODS[name](PRIOR)), js.select("kernel"))
    params = make_params()
    state = jax.eval_shape(tx.init, params)
    assert jax.eval_shape(tx.update, params, state, params)[1] == state
    assert list(jax.eval_shape(js.get_masks, state)) == [KERNEL]
    mapped = optax.tree_map_params(tx, lambda _: "moment", state)
    assert sum(isinstance(leaf, str) for leaf in jax.tree.leaves(mapped)) == 2


@pytest.mark.parametrize("name", METHODS)
def test_a_prior_that_does_not_fit(name):
    with pytest.raises(TypeError, match="list in the place of prior masks"):
        METHODS[name]([])
    tx = js.sparsify(optax.sgd(0.1), METHODS[name]({KERNEL: PRIOR[KERNEL].T}))
    with pytest.raises(ValueError, match=r"prior mask .* has shape \(6, 8\)"):
        tx.init(make_params())
