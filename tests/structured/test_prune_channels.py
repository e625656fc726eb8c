import warnings

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


X = normal(0, 512, 8)


def mlp(p, x):
    return jnp.tanh(x @ p["up"]) @ p["down"] + p["bias"]


def mlp_params():
    return {"up": normal(1, 8, 32) / 3, "down": normal(2, 32, 8), "bias": normal(3, 8)}


def blocks(p, x):
    for block in p:
        x = x + mlp(block, x)
    return x


def two_blocks(second):
    first = mlp_params() | {"down": normal(2, 32, 8) / 8}
    return [first, first | {"up": normal(4, 8, 32) / 3, "down": second * normal(5, 32, 8) / 8}]


def error(result, fn, params, x=X):
    dense = np.asarray(fn(params, x))
    return float(np.mean((result.fn(result.params, x) - dense) ** 2) / np.var(dense))


def sizes(result):
    return [kept for group, kept in result.groups if not group.obstacles]


@pytest.fixture(scope="module")
def halved():
    return js.prune_channels(mlp, mlp_params(), [X], js.Budget(flops=0.5))


class TestResult:
    def test_the_refit_is_least_squares_with_a_bias(self, halved):
        params, kept = mlp_params(), np.asarray(halved.masks["down"][:, 0])
        hidden = np.c_[np.tanh(X @ params["up"])[:, kept], np.ones(len(X))]
        best = hidden @ np.linalg.lstsq(hidden, mlp(params, X))[0]
        assert kept.sum() == 16
        least = np.mean((best - mlp(params, X)) ** 2) / np.var(mlp(params, X))
        assert error(halved, mlp, params) == pytest.approx(float(least), rel=0.03)

    def test_the_full_params_are_the_same_model(self, halved):
        expected = mlp(halved.full_params, X)
        np.testing.assert_allclose(halved.fn(halved.params, X), expected, atol=1e-4)
        assert not halved.full_params["up"][~halved.masks["up"]].any()

    def test_it_prints_sizes_and_costs(self, halved):
        lines = [line.split() for line in repr(halved).splitlines()]
        assert ["up", "32", "16"] in lines
        assert "left whole, as fn returns these channels" in repr(halved)
        assert f"FLOPs: {512 * 512:,} of {1024 * 512:,} remain (50.0%)" in repr(halved)

    def test_without_a_refit_the_weights_keep_their_values(self, halved):
        params = mlp_params()
        result = js.prune_channels(mlp, params, [X], js.Budget(flops=0.5), refit=False)
        kept = np.asarray(result.masks["down"][:, 0])
        np.testing.assert_array_equal(result.params["down"], params["down"][kept])
        np.testing.assert_array_equal(result.params["bias"], params["bias"])
        assert error(halved, mlp, params) < error(result, mlp, params) / 2

    def test_a_size_that_the_mesh_does_not_divide_is_reported(self):
        mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
        params = mlp_params()
        params["up"] = jax.device_put(params["up"], jax.NamedSharding(mesh, jax.P(None, "d")))
        with pytest.warns(js.PruningWarning, match=r"up has shape \(8, 15\).*multiple_of"):
            js.prune_channels(mlp, params, [X], js.Budget(flops=0.48), refit=False)


class TestWorth:
    def test_one_of_two_equal_channels_stays(self):
        params = mlp_params() | {"up": np.tile(normal(1, 8, 16), 2), "down": normal(2, 32, 8) + 2}
        result = js.prune_channels(mlp, params, [X], js.Budget(flops=0.5))
        assert result.masks["down"][:, 0].reshape(2, 16).sum(0).tolist() == [1] * 16
        assert error(result, mlp, params) < 1e-4

    def test_channels_that_batch_norm_makes_constant_go_into_the_next_running_mean(self):
        layers = [nn.Conv(8, (3,)), nn.BatchNorm(True), nn.relu]
        net = nn.Sequential([*layers, nn.Conv(3, (1,), use_bias=False), nn.BatchNorm(True)])
        x, off = X.reshape(64, 8, 8), np.arange(8) < 4
        variables = jax.jit(net.init)(jax.random.key(0), x)
        variables["params"]["layers_1"] = {"scale": np.float32(~off), "bias": np.float32(3 * off)}
        result = js.prune_channels(net.apply, variables, [x], js.Budget(flops=0.5))
        assert error(result, net.apply, variables, x) < 1e-5

    def test_a_layer_counts_by_its_effect_on_the_result(self):
        """Alone, the two blocks are equally good. The second is scaled down later, and frozen."""

        def fn(p, x):
            return jax.lax.stop_gradient(mlp(p[0], x) + 0.01 * mlp(p[1], x))

        result = js.prune_channels(fn, [mlp_params()] * 2, [X], js.Budget(flops=0.6))
        assert sizes(result) == [32, 6]

    def test_the_kl_loss_ignores_what_moves_all_logits_alike(self):
        params = mlp_params() | {"down": normal(2, 32, 8) / 8, "up": normal(1, 8, 32)}
        params["down"][:16] = 1
        result = js.prune_channels(mlp, params, [X], js.Budget(flops=0.5), loss="kl")
        assert result.masks["down"][:, 0].tolist() == [False] * 16 + [True] * 16

    def test_padding_is_left_out(self):
        real = np.arange(512) < 384
        first, second = (
            js.prune_channels(
                mlp,
                mlp_params(),
                [np.where(real[:, None], X, pad)],
                js.Budget(flops=0.5),
                valid=lambda _: real,
            )
            for pad in (np.float32(0), 9 * X + 5)
        )
        jax.tree.map(np.testing.assert_array_equal, first.params, second.params)

    def test_a_result_without_gradients_is_reported(self):
        with pytest.warns(js.PruningWarning, match="logits, not classes"):
            result = js.prune_channels(
                lambda p, x: mlp(p, x).argmax(-1), mlp_params(), [X], js.Budget(flops=0.5)
            )
        assert sizes(result) == [16]

    def test_a_result_with_nan_is_refused(self):
        with pytest.raises(ValueError, match="fn returns NaN"):
            js.prune_channels(
                lambda p, x: jnp.log(mlp(p, x)), mlp_params(), [X], js.Budget(flops=0.5)
            )


def either(p, x):
    """It costs as much as the dearer branch, and pruning changes which one that is."""
    x = x + mlp(p[0], x)
    return jax.lax.cond(x[0, 0] > -99, lambda: mlp(p[1], x), lambda: x @ p[2] @ p[2])


class TestBudget:
    def test_more_goes_if_the_first_cut_saves_too_little(self):
        params = [*two_blocks(1), normal(6, 8, 8)]
        params[1]["up"][:, 1:] = 0
        result = js.prune_channels(either, params, [X], js.Budget(flops=0.5), keep_branches=True)
        units = sizes(result)
        assert 16 * units[0] + max(16 * units[1], 128) == 512  # Of 1,024 for each token.

    def test_it_never_ends_over_the_budget(self):
        params = [*two_blocks(1), normal(6, 8, 8)]
        with pytest.raises(ValueError, match=r"(?s)14\.1% of the FLOPs remain.*costliest branch"):
            js.prune_channels(either, params, [X], js.Budget(flops=0.1), keep_branches=True)

    def test_a_last_layer_counts_only_for_the_token_that_is_read(self):
        def fn(p, x):
            x = mlp(p[0], x)
            return mlp(p[1], x + x.mean(1, keepdims=True))[:, 0]

        params, x = two_blocks(1), X.reshape(64, 8, 8)
        result = js.prune_channels(fn, params, [x], js.Budget(flops=0.5), where="up")
        first, last = sizes(result)
        assert 0.47 <= (first + last / 8) / 64 <= 0.5
        assert result.cost_after.flops == js.cost(result.fn, result.params, x).flops
        assert result.cost_after.flops == 4 * 8 * (512 * first + 64 * last)
        with pytest.warns(js.PruningWarning, match="No channel had to go"):
            result = js.prune_channels(fn, params, [x], js.Budget(flops=0.7), where="up")
        assert sizes(result) == [32, 32]

    def test_what_an_empty_branch_frees_goes_to_the_others(self):
        def fn(p, x):
            x = x + mlp(p[0], x)
            return x + mlp(p[1], jax.nn.standardize(x @ p[2]) @ p[3])

        params = [*two_blocks(0), normal(6, 8, 16), normal(7, 16, 8)]
        # Of 80 units' FLOPs, 16 are in the normalized layer, which is in no free group.
        with pytest.warns(js.PruningWarning, match="mixes the channels"):
            result = js.prune_channels(fn, params, [X], js.Budget(flops=0.375))
        assert sizes(result)[0] == 30

    def test_the_model_is_traced_once_for_each_shape_of_batch(self):
        shapes = []

        def fn(p, x):
            shapes.append(x.shape)
            return either(p, x)

        params = [*two_blocks(1), normal(6, 8, 8)]
        params[1]["up"][:, 1:] = 0  # So that it takes several cuts to meet the budget.
        js.prune_channels(fn, params, [X, X[:256], X], js.Budget(flops=0.5), keep_branches=True)
        assert shapes == [(512, 8), (256, 8)]

    def test_a_worthless_branch_goes_whole(self):
        def fn(p, x):
            x = x + mlp(p[0], x)
            return x + mlp(p[1], jnp.tanh(x @ p[2]) + 1)

        params = [*two_blocks(1e-3), normal(6, 8, 8)]
        result = js.prune_channels(fn, params, [X], js.Budget(flops=0.475))
        assert sizes(result) == [32, 0, 0]
        assert str(jax.make_jaxpr(result.fn)(result.params, X)).count("dot_general") == 2
        assert error(result, fn, params) < 1e-5
        assert "the branch is gone" in repr(result)

    def test_branches_can_be_kept(self):
        result = js.prune_channels(
            blocks, two_blocks(0), [X], js.Budget(flops=0.5), keep_branches=True
        )
        assert sizes(result) == [31, 1]

    def test_uniform_sizes_in_multiples(self):
        budget = js.Budget(flops=0.9, parameters=0.4)
        result = js.prune_channels(
            blocks, two_blocks(0.01), [X], budget, uniform=True, multiple_of=4
        )
        assert sizes(result) == [12, 12]  # 2 × (16 × 12 + 8) of 1,040 parameters.

    def test_a_landing_far_under_the_budget_is_explained(self):
        with pytest.warns(js.PruningWarning, match="10.0 points under the budget"):
            result = js.prune_channels(mlp, mlp_params(), [X], js.Budget(flops=0.6), multiple_of=8)
        assert sizes(result) == [16]

    def test_a_budget_out_of_reach_is_refused_with_the_reason(self):
        with pytest.raises(ValueError, match=r"(?s)50\.0% of the FLOPs remain.*0/up is excluded"):
            js.prune_channels(blocks, two_blocks(1), [X], js.Budget(flops=0.4), exclude="0/up")

    def test_an_empty_list_excludes_nothing(self):
        result = js.prune_channels(mlp, mlp_params(), [X], js.Budget(flops=0.5), exclude=[])
        assert sizes(result) == [16]

    def test_the_only_path_is_never_cut(self):
        with pytest.raises(ValueError, match=r"3\.1% of the FLOPs remain"):
            js.prune_channels(mlp, mlp_params(), [X], js.Budget(flops=0.01))

    def test_a_full_budget_changes_nothing(self):
        result = js.prune_channels(mlp, mlp_params(), [X], js.Budget(flops=1))
        jax.tree.map(np.testing.assert_array_equal, result.params, mlp_params())

    @pytest.mark.parametrize(
        ("limits", "message"),
        [({}, "limits nothing"), ({"flops": 50}, "give 0.5"), ({"parameters": 0}, "share that")],
    )
    def test_bad_budgets(self, limits, message):
        with pytest.raises(ValueError, match=message):
            js.Budget(**limits)

    def test_a_number_is_no_budget(self):
        with pytest.raises(TypeError, match=r"js\.Budget\(flops=0\.5\)"):
            js.prune_channels(mlp, mlp_params(), [X], 0.5)


class TestModels:
    def test_scanned_layers_keep_their_own_channels_and_biases(self):
        def fn(p, x):
            return jax.lax.scan(lambda x, block: (x + mlp(block, x), None), x, p)[0]

        params = jax.tree.map(lambda *leaves: np.stack(leaves), *two_blocks(1))
        useful = np.array([np.arange(32) < 16, np.arange(32) % 2 == 1])
        params["up"] *= useful[:, None]
        result = js.prune_channels(fn, params, [X], js.Budget(flops=0.5))
        np.testing.assert_array_equal(result.masks["down"][:, :, 0], useful)
        assert error(result, fn, params) < 1e-8

    def test_an_nnx_transformer_block_loses_heads_and_lands_on_its_budget(self):
        class Block(nnx.Module):
            def __init__(self, rngs):
                self.attention = nnx.MultiHeadAttention(4, 8, 16, decode=False, rngs=rngs)
                self.up, self.down = nnx.Linear(8, 64, rngs=rngs), nnx.Linear(64, 8, rngs=rngs)

            def __call__(self, x):
                x += self.attention(x)
                return x + self.down(nnx.gelu(self.up(x)))

        model, x = Block(nnx.Rngs(0)), X.reshape(32, 16, 8)
        model.attention.out.kernel[...] *= np.float32([1, 0, 0, 0])[:, None, None]
        with warnings.catch_warnings(action="ignore", category=js.RewriteWarning):
            result = js.prune_channels(lambda m, x: m(x), model, [x], js.Budget(flops=0.5))
        heads, units = sizes(result)
        flops = heads * (4 * 8 * 4 + 2 * 16 * 4) + units * 16
        assert result.masks["attention/out/kernel"][1:].sum() == 0
        assert 0.47 <= flops / (4 * 256 + 64 * 16) <= 0.5
        assert result.cost_after.flops == 2 * 512 * flops

    def test_each_key_head_keeps_its_own_query_heads(self):
        def fn(p, x):
            q, k, v = ((x @ p[name]).reshape(32, 16, -1, 4) for name in "qkv")
            return jax.nn.dot_product_attention(q, k, v).reshape(32, 16, -1) @ p["o"]

        useful, x = np.repeat([True, False, False, True], 4), X.reshape(32, 16, 8)
        params = {"q": normal(1, 8, 16), "k": normal(2, 8, 8), "v": normal(3, 8, 8)}
        params["o"] = normal(4, 16, 8) * useful[:, None]
        result = js.prune_channels(fn, params, [x], js.Budget(flops=0.58))
        np.testing.assert_array_equal(result.masks["o"][:, 0], useful)
        assert result.cost_after.flops / result.cost_before.flops == pytest.approx(4 / 7)
        assert error(result, fn, params, x) < 1e-8

    def test_each_group_of_a_haiku_convolution_keeps_its_own_channels(self):
        def forward(x):
            x = jnp.tanh(hk.Conv1D(8, 1, name="first")(x))
            return hk.Conv1D(2, 3, feature_group_count=2, name="grouped")(x)

        fn, x = hk.without_apply_rng(hk.transform(forward)).apply, X.reshape(32, 16, 8)
        useful = np.array([[1, 0], [1, 0], [0, 1], [0, 1]], bool)
        params = {
            "first": {"w": normal(1, 1, 8, 8), "b": normal(2, 8)},
            "grouped": {"w": normal(3, 3, 4, 2) * useful, "b": normal(4, 2)},
        }
        result = js.prune_channels(fn, params, [x], js.Budget(flops=0.5))
        np.testing.assert_array_equal(result.masks["grouped/w"][0], useful)
        assert error(result, fn, params, x) < 1e-8

    def test_an_equinox_mlp_does_far_better_than_by_norms(self):
        def fn(model, x):
            return jax.vmap(model)(x)

        model = eqx.nn.MLP(8, 8, 32, depth=2, key=jax.random.key(0))
        result = js.prune_channels(fn, model, [X], js.Budget(parameters=0.5))
        masks, new = js.channel_masks(fn, model, X, sparsity=0.35), normal(9, 512, 8)
        by_norms = np.var(fn(js.apply_masks(model, masks), new) - fn(model, new))
        assert 0.47 <= result.cost_after.parameters / result.cost_before.parameters <= 0.5
        assert np.var(result.fn(result.params, new) - fn(model, new)) < by_norms / 3
