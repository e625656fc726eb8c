"""`one_shot(loss=)`: the outputs that matter more keep more weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from tests.oneshot.helper import HALF, correlated, normal, spied

GAINS = np.geomspace(0.25, 4, 16, dtype=np.float32)
MIXING = np.linalg.qr(normal(16, 16))[0]
PARAMS = {"hidden": normal(48, 16), "last": GAINS[:, None] * MIXING}
BATCHES = [normal(128, 48, seed=seed) for seed in range(4)]
HIDDEN = js.Rule(HALF, "hidden")


def model(params, x):
    return x @ params["hidden"] @ params["last"]


def test_a_column_is_scaled_by_the_root_of_its_curvature_but_not_in_the_last_layer():
    _, spy = spied(model, PARAMS, BATCHES, loss="mse")
    # The loss takes each feature of the result relative to its own and the mean square.
    squares = np.mean(model(PARAMS, np.concatenate(BATCHES)) ** 2, axis=0)
    curvature = PARAMS["last"] ** 2 @ (1 / (squares + squares.mean()))
    expected = np.sqrt(curvature / curvature.mean() + 0.01)
    np.testing.assert_allclose(spy.weights[0] / PARAMS["hidden"], [expected] * 48, rtol=0.2)
    np.testing.assert_array_equal(spy.weights[1], PARAMS["last"])


def test_it_lowers_the_loss_on_unseen_data_at_the_same_sparsity():
    x = correlated(2048, 48)
    batches = np.split(x[:1024], 4)
    unseen = x[1024:]
    errors = []
    for loss in (None, "mse"):
        params = js.one_shot(model, PARAMS, batches, HIDDEN, loss=loss).params
        assert np.count_nonzero(params["hidden"]) == 48 * 16 // 2
        errors.append(np.mean((model(params, unseen) - model(PARAMS, unseen)) ** 2))
    assert errors[1] < 0.6 * errors[0]


def test_a_solver_that_refits_nothing_keeps_the_very_weights():
    solver = js.Wanda(per_output=False)
    result = js.one_shot(model, PARAMS, BATCHES, HIDDEN, solver=solver, loss="kl")
    mask = np.asarray(result.masks["hidden"])
    np.testing.assert_array_equal(result.params["hidden"], PARAMS["hidden"] * mask)
    assert mask[:, -1].sum() > 2 * mask[:, 0].sum()


def test_each_layer_of_a_stack_has_its_own_scales():
    gains = np.stack([GAINS, GAINS[::-1]])

    def scanned(params, x):
        def block(total, layer):
            weight, gain = layer
            return total + x @ weight * gain, None

        return jax.lax.scan(block, jnp.zeros((128, 16)), (params["stack"], gains))[0] @ params["w"]

    params = {"stack": normal(2, 48, 16), "w": MIXING}
    result, _ = spied(scanned, params, BATCHES, js.Rule(HALF, "stack"), loss="mse")
    first, second = np.asarray(result.masks["stack"]).sum(axis=1)
    assert first[-1] > 2 * first[0]
    assert second[0] > 2 * second[-1]


def classes(params, x):
    return jnp.argmax(model(params, x), axis=-1)


def test_a_result_without_gradients_is_refused_unless_the_pattern_needs_none():
    with pytest.raises(ValueError, match="needs the gradients of fn, but its result has no"):
        spied(classes, PARAMS, BATCHES, loss="kl")
    _, spy = spied(classes, PARAMS, BATCHES, js.NM(2, 4), loss="kl")
    np.testing.assert_array_equal(spy.weights[0], PARAMS["hidden"])


def test_an_unknown_loss_is_refused():
    with pytest.raises(ValueError, match="loss='l1' is unknown"):
        spied(model, PARAMS, BATCHES, loss="l1")
