"""`prune_channels(thorough=True)`, `head_saliency_scale=` and `typical=`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.calibration.batches import read_batches, trace_batches
from jaxsparse.calibration.curvature import probe
from jaxsparse.calibration.matrix_view import Layer
from jaxsparse.calibration.token_weights import GradientWeights
from jaxsparse.core.progress import no_progress
from tests.oneshot.helper import assert_close, normal


def test_a_tokens_weight_is_the_norm_of_the_gradient_at_the_layers_input():
    def fn(params, x):  # One output, so that a probe is its sign times a constant.
        return (jnp.tanh(x @ params["up"]) @ params["down"]).sum(1)

    params = {"up": normal(3, 4), "down": normal(4, 1, seed=1)}
    x = normal(2, 5, 3, seed=2)
    batches = read_batches([x], None)
    groups = trace_batches(fn, params, batches)
    probes = probe(groups, params, ["down"], ["up"], "mse", 1, no_progress)
    weights = GradientWeights(probes.token_energies)
    found = weights([Layer("up", 0)], batches[0])

    slopes = (1 - np.tanh(x @ params["up"]) ** 2) * params["down"].T
    norms = np.linalg.norm(slopes @ params["up"].T, axis=-1, keepdims=True)
    assert_close(found / found.mean(), norms / norms.mean())
    effective_count = norms.sum() ** 2 / (norms**2).sum()
    assert weights.inflation([Layer("up", 0)]) == pytest.approx(10 / effective_count, rel=1e-4)
    assert weights([Layer("down", 0)], batches[0]) is None


def test_it_keeps_the_units_of_the_tokens_that_the_result_reads():
    def fn(params, x):
        mixed = x + jax.nn.relu(x @ params["up"]) @ params["down"]
        return jnp.einsum("btf,t->bf", mixed, np.array([1, 1e-3, 1e-3, 1e-3], "f"))

    # Units 0 to 3 fire for the first token alone, and units 4 to 7 more strongly for the others.
    x = abs(normal(128, 4, 8))
    x[:, 0, 4:] = 0
    x[:, 1:, :4] = 0
    params = {"up": np.diag(np.repeat([1, 2], 4)).astype("f"), "down": np.eye(8, dtype="f")}
    errors = {}
    for thorough in (False, True):
        result = js.prune_channels(fn, params, [x], js.Budget(flops=0.55), thorough=thorough)
        errors[thorough] = np.mean((result.fn(result.params, x) - fn(params, x)) ** 2)
    assert np.asarray(result.masks["down"]).any(1).tolist() == [True] * 4 + [False] * 4
    assert errors[True] < errors[False] / 50


@pytest.mark.parametrize(("head_saliency_scale", "heads", "units"), [(1e-3, 1, 8), (1e3, 4, 2)])
def test_the_head_saliency_scale_decides_whether_heads_or_units_go(
    head_saliency_scale, heads, units
):
    def fn(params, x):
        by_head = jax.nn.softmax(jnp.einsum("ti,ihd->thd", x, params["in"]))
        mixed = jnp.einsum("thd,hdo->to", by_head, params["out"])
        return mixed + jax.nn.relu(x @ params["up"]) @ params["down"]

    shapes = {"in": (8, 4, 2), "out": (4, 2, 8), "up": (8, 8), "down": (8, 8)}
    params = {name: normal(*shape, seed=len(name)) for name, shape in shapes.items()}
    budget = js.Budget(flops=10 / 16)  # Three heads go, or six units.
    result = js.prune_channels(
        fn,
        params,
        [normal(256, 8)],
        budget,
        head_saliency_scale=head_saliency_scale,
        keep_branches=True,
    )
    assert result.params["out"].shape == (heads, 2, 8)
    assert result.params["down"].shape == (units, 8)


def test_it_refits_the_layers_that_create_the_channels():
    def fn(params, x):
        for block in params:
            x = x + jnp.tanh(x @ block["up"]) @ block["down"]
        return x

    def block(seed):
        return {"up": normal(8, 16, seed=seed) / 3, "down": normal(16, 8, seed=seed + 5) / 3}

    params = [block(0), block(1)]
    x = normal(1024, 8, seed=9)
    budget = js.Budget(flops=0.25)
    errors = {}
    for thorough in (False, True):
        result = js.prune_channels(fn, params, [x], budget, uniform=True, thorough=thorough)
        kept = np.asarray(result.masks["1/down"]).any(1)
        first = result.full_params[0]
        inputs = fn([first], x) @ result.full_params[1]["up"]
        dense_inputs = fn(params[:1], x) @ params[1]["up"]
        errors[thorough] = np.mean((inputs - dense_inputs)[:, kept] ** 2)
    assert errors[True] < 0.8 * errors[False]


def test_a_layer_in_a_loop_is_said_to_have_no_weights():
    def fn(params, x):
        def step(x, block):
            return x + jnp.tanh(x @ block["up"]) @ block["down"], None

        return jax.lax.scan(step, x, params)[0]

    params = {"up": normal(2, 4, 8), "down": normal(2, 8, 4, seed=1)}
    with pytest.warns(js.PruningWarning, match="down: its tokens count alike"):
        result = js.prune_channels(fn, params, [normal(64, 4)], js.Budget(flops=0.5), thorough=True)
    assert result.params["up"].shape == (2, 4, 4)


def test_flops_are_counted_for_the_typical_batch():
    def fn(params, x):
        mixed = jax.nn.softmax(x @ x.T) @ x  # Its cost is not pruned, and grows with the length.
        return jnp.tanh(mixed @ params["up"]) @ params["down"]

    params = {"up": normal(4, 64), "down": normal(64, 4, seed=1)}
    budget = js.Budget(flops=0.5)
    typical = np.zeros((32, 4), "f")
    result = js.prune_channels(fn, params, [normal(8, 4)], budget, typical=typical)
    # For each token, 16 × 32 FLOPs are attention's, and 16 each unit's: 512 + 256 of 1,536.
    assert result.params["up"].shape == (4, 16)
    assert result.cost_before.flops == 32 * 1536
