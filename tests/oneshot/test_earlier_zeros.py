"""Whatever refits or trains a model that was pruned before leaves its zeros alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse as js
from tests.oneshot.helper import correlated, normal

X = correlated(256, 16)
DENSE = {"up": normal(16, 32) / 8, "down": normal(32, 16) / 4, "bias": normal(16)}
MASKS = {path: normal(*DENSE[path].shape, seed=1) > 0.5 for path in ("up", "down")}
SPARSE = js.apply_masks(DENSE, MASKS)
QUARTER = js.Unstructured(0.25)


def mlp(p, x):
    return x + jnp.tanh(x @ p["up"]) @ p["down"] + p["bias"][None]


def assert_same_zeros(params):
    for path, mask in MASKS.items():
        np.testing.assert_array_equal(params[path] != 0, mask)


def distilled(params, **options):
    options |= {"loss": "mse", "optimizer": optax.sgd(0.1)}
    return js.distill(mlp, params, [X], teacher=(mlp, DENSE), **options).params


@pytest.mark.parametrize("solver", [js.ADMM(), js.SparseGPT(), js.Wanda()], ids=repr)
def test_one_shot_only_adds_zeros(solver):
    result = js.one_shot(mlp, SPARSE, [X], js.NM(2, 4), solver=solver)
    for path, mask in MASKS.items():
        assert not result.params[path][~mask].any()
        kept = result.masks[path].reshape(-1, 4, mask.shape[1]).sum(1)
        np.testing.assert_array_equal(kept, mask.reshape(-1, 4, mask.shape[1]).sum(1).clip(max=2))


def test_one_shot_returns_the_masks_of_weights_that_it_does_not_prune():
    result = js.one_shot(mlp, SPARSE, [X], js.Rule(QUARTER, "down"), solver=js.Wanda())
    jax.tree.map(np.testing.assert_array_equal, result.masks, MASKS)


def test_a_prior_and_the_zeros_both_hold():
    prior = {"down": normal(32, 16, seed=2) > 0}
    result = js.one_shot(mlp, SPARSE, [X], QUARTER, prior=prior, solver=js.Wanda())
    np.testing.assert_array_equal(result.masks["down"], prior["down"] & MASKS["down"])


def test_drift_correction_does_not_fill_a_layer_that_was_emptied():
    def fn(p, x):
        return mlp(p, x @ p["first"])

    params = DENSE | {"first": normal(16, 16), "down": np.zeros((32, 16), "f")}
    assert not js.one_shot(fn, params, [X], js.NM(2, 4)).params["down"].any()


@pytest.mark.parametrize(("zeros", "frozen"), [(5, False), (15, False), (51, True)])
def test_chance_zeros_are_not_frozen(zeros, frozen):
    params = DENSE | {"down": DENSE["down"].copy()}
    params["down"].flat[: 7 * zeros : 7] = 0
    assert np.sum(distilled(params)["down"] == 0) == (zeros if frozen else 0)


def test_one_pruned_layer_of_a_stack_is_found():
    def fn(p, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["stack"])[0]

    stack = normal(16, 16, 16) / 4
    stack[3, ::2] = 0
    stack[4, 0, 0] = 0
    result = js.one_shot(fn, {"stack": stack}, [X], js.Unstructured(0), solver=js.Wanda())
    expected = np.ones(stack.shape, bool)
    expected[3, ::2] = False
    np.testing.assert_array_equal(result.masks["stack"], expected)


@pytest.mark.parametrize(
    "masks",
    [None, {"up": MASKS["up"]}, js.make_masks(SPARSE, js.Rule(QUARTER, ["up", "down"]))],
    ids=["no masks", "some masks", "looser masks"],
)
def test_distill_keeps_the_zeros(masks):
    params = distilled(SPARSE, masks=masks)
    assert_same_zeros(params)
    assert not np.array_equal(params["down"], SPARSE["down"])


def test_distill_knows_a_weight_by_its_use_and_not_by_its_name():
    def fn(p, x):
        return x @ p["gamma"]

    params, dense = {"gamma": SPARSE["up"]}, {"gamma": DENSE["up"]}
    trained = js.distill(fn, params, [X], teacher=(fn, dense)).params
    np.testing.assert_array_equal(trained["gamma"] != 0, MASKS["up"])


def test_a_matrix_that_starts_at_zero_trains():
    assert distilled(DENSE | {"down": np.zeros((32, 16), "f")})["down"].all()


@pytest.mark.slow
def test_zeros_can_be_released():
    assert distilled(SPARSE, keep_zeros=False)["down"].all()
    result = js.one_shot(mlp, SPARSE, [X], QUARTER, solver=js.Wanda(), keep_zeros=False)
    assert result.masks["down"].mean() == 0.75
    result = js.prune_channels(mlp, SPARSE, [X], js.Budget(flops=0.5), keep_zeros=False)
    assert result.params["down"].all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_keep_their_zeros(kind):
    mesh = jax.make_mesh((2,), ("model",), (kind,))
    specs = {"up": P(), "down": P(None, "model"), "bias": P()}
    params = {k: jax.device_put(v, NamedSharding(mesh, specs[k])) for k, v in SPARSE.items()}
    masks = {"down": np.ones((32, 16), bool)}
    assert_same_zeros(distilled(params, masks=masks))
    with jax.set_mesh(mesh):
        assert_same_zeros(js.one_shot(mlp, params, [X], QUARTER).params)


def test_prune_channels_refits_by_least_squares_on_the_weights_that_are_left():
    result = js.prune_channels(mlp, SPARSE, [X], js.Budget(flops=0.5))
    rows = result.fn.kept["down"][0]
    allowed = MASKS["down"][rows]
    np.testing.assert_array_equal(result.params["down"] != 0, allowed)
    np.testing.assert_array_equal(result.fn.masks["down"], allowed)
    np.testing.assert_array_equal(result.fn.masks["up"], MASKS["up"][:, rows])
    np.testing.assert_array_equal(result.masks["down"], result.full_params["down"] != 0)

    hidden, wanted = np.tanh(X @ SPARSE["up"])[:, rows], np.asarray(mlp(SPARSE, X)) - X
    least = 0
    for column, target in zip(allowed.T, wanted.T, strict=True):
        inputs = np.c_[hidden[:, column], np.ones(len(X))]
        least += np.sum((inputs @ np.linalg.lstsq(inputs, target)[0] - target) ** 2)
    error = np.sum((result.fn(result.params, X) - X - wanted) ** 2)
    assert error == pytest.approx(least, rel=0.03)
