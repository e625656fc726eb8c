import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

import jaxsparse as js
from tests.reference import cases

RNG = np.random.default_rng(0)
X, Z = RNG.standard_normal((2, 4, 6, 3)).astype(np.float32)
IMAGES = RNG.standard_normal((8, 4, 4, 4)).astype(np.float32)
LABELS = np.arange(8) % 2
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


class ResNet(nn.Module):
    fused: bool
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x):
        def layer(x, z, name):
            x = nn.Conv(4, (3, 3), use_bias=False, dtype=self.dtype)(x)
            if self.fused:
                return js.nn.linen.BatchNormAddAct(False, name=name)(x, z)
            x = nn.BatchNorm(False, name=name)(x)
            return nn.relu(x if z is None else x + z)

        x = x.astype(self.dtype)
        x = layer(layer(x, None, "first"), x, "second")
        return nn.Dense(2, dtype=self.dtype)(x.mean((1, 2)))


def loss_and_statistics(model, params, statistics):
    variables = {"params": params, "batch_stats": statistics}
    logits, changed = model.apply(variables, IMAGES, mutable="batch_stats")
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), LABELS)
    return losses.mean(), changed["batch_stats"]


@pytest.fixture(scope="module")
def variables():
    """Made by the unfused network, so every use checks that the two share their variables."""
    shapes = jax.eval_shape(ResNet(fused=False).init, jax.random.key(0), IMAGES)
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda s: rng.normal(0.1, 0.4, s.shape).astype(s.dtype), shapes)


def test_a_residual_network_has_the_same_losses_fused_and_unfused(variables):
    def five_steps(model, variables):
        def step(carry, _):
            grad_fn = jax.value_and_grad(loss_and_statistics, argnums=1, has_aux=True)
            (loss, statistics), grads = grad_fn(model, *carry)
            return (jax.tree.map(lambda p, g: p - 0.3 * g, carry[0], grads), statistics), loss

        return jax.lax.scan(step, (variables["params"], variables["batch_stats"]), length=5)

    run = jax.jit(five_steps, static_argnums=0)
    fused, unfused = run(ResNet(fused=True), variables), run(ResNet(fused=False), variables)
    chex.assert_trees_all_close(fused, unfused, rtol=0, atol=1e-5)
    assert fused[1][-1] < fused[1][0]


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("options", [{}, {"use_scale": False}, {"use_bias": False}])
def test_linen_layer_equals_batch_norm_in_both_modes(options):
    ours = js.nn.linen.BatchNormAddAct(momentum=0.6, epsilon=0.1, **options)
    theirs = nn.BatchNorm(momentum=0.6, epsilon=0.1, **options)

    def run(layer, inputs, finish):
        fresh = layer.init(jax.random.key(0), *inputs, use_running_average=False)
        moved = jax.tree.map(lambda v: v + 0.25, fresh)
        y, new = layer.apply(moved, *inputs, use_running_average=False, mutable="batch_stats")
        inferred = layer.apply(moved | new, *inputs, use_running_average=True)
        return fresh, new, finish(y), finish(inferred)

    got, expected = jax.jit(
        lambda x, z: (run(ours, (x, z), lambda y: y), run(theirs, (x,), lambda y: nn.relu(y + z)))
    )(X, Z)
    chex.assert_trees_all_close(got, expected, **CLOSE)


@pytest.mark.parametrize("options", [{}, {"use_scale": False, "use_bias": False}])
def test_nnx_layer_equals_batch_norm_in_both_modes(options):
    def run(kind, call):
        init = nnx.initializers.constant(0.5)
        layer = kind(3, momentum=0.6, scale_init=init, bias_init=init, rngs=nnx.Rngs(0), **options)
        y, grads = nnx.value_and_grad(lambda layer: (call(layer) ** 2).sum())(layer)
        viewed = call(nnx.view(layer, use_running_average=True))
        overridden = call(layer, use_running_average=True)
        layer.eval()
        return y, grads, viewed, overridden, call(layer), nnx.state(layer)

    def both(x, z):
        ours = run(js.nn.nnx.BatchNormAddAct, lambda layer, **mode: layer(x, z, **mode))
        return ours, run(nnx.BatchNorm, lambda layer, **mode: nnx.relu(layer(x, **mode) + z))

    chex.assert_trees_all_close(*jax.jit(both)(X, Z), **CLOSE)


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("index", range(3))
def test_running_statistics_against_pytorch(index):
    case = vars(cases("bn_add_act")[index])
    share = float(case["torch_momentum"])
    layer = js.nn.linen.BatchNormAddAct(False, momentum=1 - share)
    variables = {
        "params": {"scale": case["scale"], "bias": case["bias"]},
        "batch_stats": {"mean": case["running_mean_in"], "var": case["running_var_in"]},
    }
    _, new = jax.jit(lambda v, x: layer.apply(v, x, mutable="batch_stats"))(variables, case["x"])
    # PyTorch averages the unbiased variance, and Flax the biased one.
    var = case["running_var_out"] - share * (case["batch_var_unbiased"] - case["batch_var"])
    expected = {"mean": case["running_mean_out"], "var": var}
    chex.assert_trees_all_close(new["batch_stats"], expected, **CLOSE)


def test_layers_pool_their_statistics_over_axis_name():
    linen = js.nn.linen.BatchNormAddAct(False, momentum=0.0, axis_name="data")

    def on_each_device(variables, x):
        layer = js.nn.nnx.BatchNormAddAct(3, momentum=0.0, axis_name="data", rngs=nnx.Rngs(0))
        layer(x)
        return layer.var[...], linen.apply(variables, x, mutable=True)[1]["batch_stats"]["var"]

    def run(x):
        variables = linen.init(jax.random.key(0), x[0])
        return jax.vmap(on_each_device, (None, 0), axis_name="data")(variables, x)

    np.testing.assert_allclose(jax.jit(run)(X), np.broadcast_to(X.var((0, 1)), (2, 4, 3)), **CLOSE)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(("dtype", "expected"), [(None, jnp.float16), (jnp.float32, jnp.float32)])
def test_dtypes_under_half_precision(inference, dtype, expected):
    layer, x = js.nn.linen.BatchNormAddAct(inference, dtype=dtype), X.astype(np.float16)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x, x)
    y, variables = jax.eval_shape(lambda v: layer.apply(v, x, x, mutable=True), variables)
    assert y.dtype == expected
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {np.dtype(np.float32)}


def test_a_momentum_above_one_is_refused():
    with pytest.raises(ValueError, match="momentum is 99"):
        js.nn.nnx.BatchNormAddAct(3, momentum=99, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="momentum is 99"):
        js.nn.linen.BatchNormAddAct(False, momentum=99).init({}, X)


def test_an_nnx_layer_without_a_mode_is_refused():
    with pytest.raises(ValueError, match="has no mode"):
        js.nn.nnx.BatchNormAddAct(3, use_running_average=None, rngs=nnx.Rngs(0))(X)


def test_trains_in_float16_with_dynamic_loss_scaling_under_sparsify(variables):
    model, params = ResNet(fused=True, dtype=jnp.float16), variables["params"]
    kernels = {path: w for path, w in js.state_dict(params).items() if path.startswith("Conv")}
    masks = {path: np.abs(kernel) > 0.3 for path, kernel in kernels.items()}
    tx = js.sparsify(optax.adam(0.05), masks)

    def step(carry, _):
        (params, statistics, state), scale = carry
        grad_fn = scale.value_and_grad(
            lambda params: loss_and_statistics(model, params, statistics), has_aux=True
        )
        scale, finite, (loss, statistics), grads = grad_fn(params)
        updates, state = tx.update(grads, state, params)
        new = optax.apply_updates(params, updates), statistics, state
        return (optax.tree.where(finite, new, carry[0]), scale), (loss, finite)

    @jax.jit
    def run(params, statistics):
        scale = DynamicScale(scale=2.0**22)  # So large that the first steps overflow.
        return jax.lax.scan(step, ((params, statistics, tx.init(params)), scale), length=40)

    ((params, statistics, _), _), (losses, finite) = run(params, variables["batch_stats"])
    assert not finite[0]
    assert finite.sum() > 25
    assert losses[-1] < losses[0] / 2
    chex.assert_tree_all_finite((params, statistics))
    for path, mask in masks.items():
        np.testing.assert_array_equal(js.state_dict(params)[path] != 0, mask)
