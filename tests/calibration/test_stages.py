"""The generator of stages: its token weights and its blocks, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.calibration.batches import read_batches, trace_batches
from jaxsparse.calibration.collect import Options
from jaxsparse.calibration.matrix_view import MatrixView
from jaxsparse.calibration.stages import Calibration
from jaxsparse.calibration.state import PruningState
from jaxsparse.core.paths import flatten
from tests.oneshot.helper import assert_close, correlated, normal, spied

BATCHES = [correlated(2, 5, 4), correlated(3, 5, 4), correlated(2, 5, 4, seed=1)]
WEIGHTS = [abs(normal(len(x), 5, seed=seed)) for seed, x in enumerate(BATCHES)]
ALL = tuple(range(4))
PARAMS = {
    f"{name}{depth}": normal(4, 4, seed=seed + 10 * depth) / 2
    for depth in range(4)
    for seed, name in enumerate(["up", "down"])
}


def branch(params, x, depth, xp=jnp):
    return x + xp.tanh(x @ params[f"up{depth}"]) @ params[f"down{depth}"]


def model(params, x, depths=range(4), xp=jnp):
    for depth in depths:
        x = branch(params, x, depth, xp)
    return x


def start(fn, params, batches=BATCHES, valid=None, **options):
    groups = trace_batches(fn, params, read_batches(batches, valid))
    traced = groups[0].model
    leaves = flatten(params)
    views = {path: MatrixView(leaf.shape, traced.axes_of(path)) for path, leaf in leaves.items()}
    return Calibration(groups, views, Options(**options)), PruningState(leaves, views)


def rows(arrays):
    return np.concatenate([np.reshape(x, (-1, x.shape[-1])) for x in arrays]).astype(float)


def test_every_statistic_is_a_weighted_sum_over_the_real_tokens():
    def fn(params, x):  # The layers see the tokens in another order than the batch has.
        return model(params, x.swapaxes(0, 1).reshape(-1, 4), range(2))

    def by_number(layers, batch):
        return WEIGHTS[batch.number].T.reshape(-1, 1)

    dense = {path: PARAMS[path] for path in ("up0", "down0", "up1", "down1")}
    options = {"correct_drift": True, "sums": True, "valid": lambda x: x[..., 0] < 0.5}
    calibration, state = start(fn, dense, **options)
    for stage in calibration.stages(state, token_weights=by_number):
        (layer,) = stage.layers
        found = stage.statistics[layer][ALL]
        state.put(layer, np.tril(dense[layer.path]), np.tri(4, dtype=bool))

    x = rows(BATCHES)
    real = x[:, 0] < 0.5
    weights = real * np.concatenate([each.ravel() for each in WEIGHTS])
    weights *= real.sum() / weights.sum()
    pruned = jax.tree.map(np.tril, dense)
    stream, dense_stream = (branch(params, x, 0, np) for params in (pruned, dense))
    hidden = np.tanh(stream @ pruned["up1"])
    drift = np.tanh(dense_stream @ dense["up1"]) - hidden
    assert found.tokens == real.sum() < len(x)
    assert_close(found.gram, hidden.T * weights @ hidden)
    assert_close(found.drift, hidden.T * weights @ drift)
    assert_close(found.residual, hidden.T * weights @ (dense_stream - stream))
    assert_close(found.input_sums, weights @ hidden)
    assert_close(found.drift_sums, weights @ drift)
    assert_close(found.residual_sums, weights @ (dense_stream - stream))


def test_each_stage_has_weights_of_its_own():
    def fn(params, x):
        return (x @ params["tokens"]).mean(1) @ params["pooled"]

    def weigh(layers, batch):
        if layers[0].path == "pooled":
            return WEIGHTS[0].max(1, keepdims=True)
        return np.array([1, 0]).reshape(2, 1, 1)

    params = {"tokens": PARAMS["up0"], "pooled": PARAMS["up1"]}
    calibration, state = start(fn, params, BATCHES[:1])
    stages = calibration.stages(state, token_weights=weigh)
    grams = [stage.statistics[stage.layers[0]][ALL].gram for stage in stages]
    x = BATCHES[0]
    pooled = (x @ params["tokens"]).mean(1)
    weights = WEIGHTS[0].max(1) / WEIGHTS[0].max(1).mean()
    assert_close(grams[0], 2 * x[0].T @ x[0])
    assert_close(grams[1], pooled.T * weights @ pooled)


def test_each_expert_weighs_the_tokens_that_it_got():
    x = rows(BATCHES[:1]).astype("f")
    weights = WEIGHTS[0].ravel()
    sizes = np.array([4, 6], np.int32)
    calibration, state = start(
        lambda params, x: jax.lax.ragged_dot(x, params["w"], sizes), {"w": normal(2, 4, 4)}, [x]
    )
    stage = next(calibration.stages(state, token_weights=lambda *_: weights[:, None]))
    for layer, own in zip(stage.layers, [slice(4), slice(4, None)], strict=True):
        expected = x[own].T * weights[own] @ x[own] / weights[own].mean()
        assert_close(stage.statistics[layer][ALL].gram, expected)


def test_the_batches_pass_only_once():
    calibration, state = start(model, PARAMS, BATCHES[:1])
    next(calibration.stages(state))
    with pytest.raises(RuntimeError, match="Make a new Calibration"):
        next(calibration.stages(state))


@pytest.mark.parametrize("scale", [0.5, -2.0])
def test_a_scaled_branch_is_corrected_as_a_plain_one(scale):
    def scaled(params, x):
        for depth in range(2):
            x = x + scale * (jnp.tanh(x @ params[f"up{depth}"]) @ params[f"down{depth}"])
        return x

    plain = {path: PARAMS[path] for path in ("up0", "down0", "up1", "down1")}
    params = plain | {path: plain[path] / scale for path in ("down0", "down1")}
    _, expected = spied(lambda p, x: model(p, x, range(2)), plain, BATCHES[:1], correct_drift=True)
    _, found = spied(scaled, params, BATCHES[:1], correct_drift=True)
    assert_close(scale * found.weights[-1], expected.weights[-1])


def test_one_shot_traces_fn_once_for_each_shape():
    shapes = []

    def fn(params, x):
        shapes.append(x.shape)
        return model(params, x, range(1))

    spied(fn, PARAMS, BATCHES, js.Rule(js.NM(2, 4), "*0"), correct_drift=True)
    assert shapes == [(2, 5, 4), (3, 5, 4)]
