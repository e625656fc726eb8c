import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxsparse as js
from jaxsparse.core.paths import flatten
from tests.structured.helper import (
    ResNet,
    assert_close,
    init,
    normal,
    operations,
    randomized,
    shapes,
    weights,
)

X, IMAGES = normal(3, 4), normal(2, 4, 4, 4)
LAYER = {**weights(kernel=(4, 4), mean=(4,), scale=(4,), bias=(4,)), "var": np.abs(normal(4)) + 0.5}


def norm(p, h):
    return (h - p["mean"]) * lax.rsqrt(p["var"] + 1e-5) * p["scale"] + p["bias"]


def folded(fn, params, *args, tolerance=2e-5):
    """`fold_batch_norm`, checked against the original."""
    folded_fn, new = js.fold_batch_norm(fn, params, *args)
    assert_close(folded_fn(new, *args), jax.jit(fn)(params, *args), tolerance)
    return folded_fn, new


def arithmetic(fn, params, *args):
    names = [op.name for op in operations(fn, params, *args)]
    return [name for name in names if name in ("add", "sub", "mul", "div", "rsqrt", "sqrt")]


@pytest.mark.parametrize("fused", [False, True])
def test_a_resnet_keeps_one_bias_a_layer_and_its_pattern(fused):
    model = ResNet(fused=fused)
    variables = init(model, IMAGES)
    two_four = {
        p: np.indices(w.shape)[-2] % 4 < 2 for p, w in flatten(variables).items() if w.ndim > 1
    }
    variables = js.apply_masks(variables, two_four)
    folded_fn, new = folded(model.apply, variables, IMAGES)
    # Five biases, the shortcut and the mean.
    assert sorted(arithmetic(folded_fn, new, IMAGES)) == ["add"] * 6 + ["div"]
    assert len(shapes(new)) == 10
    assert folded_fn.biases["params/Conv_0/kernel"].endswith("_0/bias")
    for path, mask in two_four.items():
        np.testing.assert_array_equal(flatten(new)[path].view(np.uint32) != 0, mask)


def test_the_formula():
    _, new = folded(lambda p, x: norm(p, x @ p["kernel"]), LAYER, X)
    gain = LAYER["scale"] / np.sqrt(LAYER["var"] + 1e-5)
    np.testing.assert_allclose(new["kernel"], LAYER["kernel"] * gain, 1e-5)
    np.testing.assert_allclose(new["bias"], LAYER["bias"] - LAYER["mean"] * gain, 1e-5)
    assert [new[name] for name in ("mean", "var", "scale")] == [None] * 3


LAYOUTS = {
    "kernel on the left": lambda p, x: norm(p, (p["kernel"] @ x.T).T),
    "rearranged kernel": lambda p, x: norm(
        p, x @ p["kernel"].reshape(2, 8).T.reshape(4, 4)[:, ::-1]
    ),
    "mapped": lambda p, x: jax.vmap(lambda row: norm(p, p["kernel"] @ row))(x),
    "remat": lambda p, x: jax.checkpoint(norm)(p, x @ p["kernel"]),
    "stopped gradient": lambda p, x: norm(p, x @ lax.stop_gradient(p["kernel"])),
    "in a loop": lambda p, x: lax.map(lambda row: norm(p, row @ p["kernel"]), x),
    "in a branch": lambda p, x: lax.cond(x[0, 0] < 9, lambda: norm(p, x @ p["kernel"]), lambda: x),
    "in a while": lambda p, x: lax.while_loop(
        lambda c: c[0], lambda c: (False, norm(p, c[1] @ p["kernel"])), (True, x)
    )[1],
    "other arithmetic": lambda p, x: (p["mean"] - x @ p["kernel"] * 2) / jnp.sqrt(p["var"]),
    "closed-over statistics": lambda p, x: norm({**LAYER, "bias": p["bias"]}, x @ p["kernel"]),
    "closed-over norm": lambda p, x: norm(LAYER, x @ p["kernel"]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_other_spellings(name):
    assert arithmetic(*folded(LAYOUTS[name], LAYER, X), X) == ["add"]


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv(4, (3, 3), feature_group_count=4, use_bias=False),
        nn.ConvTranspose(3, (2, 2), transpose_kernel=True),
        nn.Conv(3, (3,)),
        nn.DenseGeneral((2, 3), use_bias=False),
    ],
    ids=["depthwise", "transposed", "two batch axes", "two output axes"],
)
def test_other_layers(layer):
    model = nn.Sequential([layer, nn.BatchNorm(True, use_bias=False)])
    assert arithmetic(*folded(model.apply, init(model, IMAGES), IMAGES), IMAGES) == ["add"]


def test_a_callback_still_runs():
    seen = []
    fn = lambda p, x: jax.debug.callback(seen.append, norm(p, x @ p["kernel"]))  # noqa: E731
    folded_fn, new = js.fold_batch_norm(fn, LAYER, X)
    folded_fn(new, X)
    jax.effects_barrier()
    assert new["var"] is None
    assert_close(seen, [norm(LAYER, X @ LAYER["kernel"])])


def test_half_precision():
    model = nn.Sequential([nn.Dense(5, dtype="bfloat16"), nn.BatchNorm(True, dtype="bfloat16")])
    assert arithmetic(*folded(model.apply, init(model, X), X, tolerance=0.03), X) == ["add"]


def test_nnx():
    def build():
        rngs = nnx.Rngs(0)
        norm = nnx.BatchNorm(5, use_running_average=True, rngs=rngs)
        return nnx.Sequential(nnx.Linear(4, 5, rngs=rngs), norm)

    _, new = folded(lambda m, x: m(x), randomized(nnx.eval_shape(build)), X)
    assert list(shapes(new)) == ["layers/0/kernel", "layers/1/bias"]


def test_haiku():
    def forward(x):
        return hk.BatchNorm(True, True, 0.9)(hk.Linear(5)(x), is_training=hk.running_init())

    model = hk.transform_with_state(forward)
    variables = randomized(jax.eval_shape(model.init, jax.random.key(0), X))
    assert arithmetic(*folded(lambda v, x: model.apply(*v, None, x)[0], variables, X), X) == ["add"]


def shared_result(p, x):
    h = x @ p["kernel"]
    return norm(p, h) + h


@jax.custom_jvp
def with_a_rule(p, x):
    return norm(p, x @ p["kernel"])


with_a_rule.defjvp(lambda primals, tangents: (with_a_rule(*primals), tangents[1]))

LEFT = {
    "after an activation": (lambda p, x: norm(p, jnp.tanh(x @ p["kernel"])), "does not follow"),
    "result read twice": (shared_result, "nothing else reads"),
    "kernel used twice": (lambda p, x: norm(p, x @ p["kernel"]) @ p["kernel"], "used elsewhere"),
    "closed-over kernel": (lambda p, x: norm(p, x @ LAYER["kernel"]), "closed over"),
    "norm used twice": (
        lambda p, x: norm(p, jnp.tanh(norm(p, x @ p["kernel"]))),
        "all used elsewhere",
    ),
    "in a custom derivative": (with_a_rule, "inside a custom derivative"),
    "a norm for each step": (
        lambda p, x: lax.map(lambda g: (x @ p["kernel"]) * g, jnp.outer(p["var"], p["scale"])),
        "one kernel for all steps",
    ),
    "training mode": (lambda p, x: jax.nn.standardize(x @ p["kernel"], 0), "inference mode"),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_cannot_be_folded_is_left_and_reported(name):
    fn, reason = LEFT[name]
    with pytest.warns(js.RewriteWarning, match=reason):
        _, new = folded(fn, LAYER, X)
    assert all(new[path] is LAYER[path] for path in LAYER)


def test_a_float8_kernel_is_not_rescaled():
    params = {**LAYER, "kernel": LAYER["kernel"].astype(jnp.float8_e4m3fn)}
    with pytest.warns(js.RewriteWarning, match="computed|too coarse"):
        _, new = folded(lambda p, x: norm(p, x @ p["kernel"].astype(x.dtype)), params, X)
    assert new["kernel"] is params["kernel"]


def test_a_call_with_other_constants_than_those_folded_is_refused():
    def fn(p, x, epsilon=1e-5):
        return (x @ p["kernel"] - p["mean"]) * lax.rsqrt(p["var"] + epsilon) / len(x)

    folded_fn, new = folded(fn, LAYER, X)
    assert_close(folded_fn(new, X[:2]), fn(LAYER, X[:2]))
    with pytest.raises(ValueError, match="Fold this call itself"):
        folded_fn(new, X, epsilon=0.5)


@pytest.mark.slow
def test_a_folded_model_can_be_shrunk_differentiated_and_exported():
    model = ResNet()
    variables = init(model, IMAGES)
    masks = js.channel_masks(model.apply, variables, IMAGES, sparsity=0.5)
    expected = jax.jit(model.apply)(js.apply_masks(variables, masks), IMAGES)
    folded_fn, new = js.fold_batch_norm(model.apply, variables, IMAGES[:1])
    both = [js.shrink(folded_fn, new, masks, IMAGES)]
    both += [js.fold_batch_norm(*js.shrink(model.apply, variables, masks, IMAGES), IMAGES)]
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4, 4"), "float32")
    for fn, params in both:
        assert_close(jax.export.export(jax.jit(fn))(params, batch).call(params, IMAGES), expected)
        grads = jax.eval_shape(jax.grad(lambda p, fn=fn: fn(p, IMAGES).sum()), params)
        assert shapes(grads) == shapes(both[0][1])


def test_bad_input_is_refused():
    model = ResNet()
    variables = init(model, IMAGES)
    folded_fn, new = js.fold_batch_norm(model.apply, variables, IMAGES)
    with pytest.raises(ValueError, match="Only that mode, inference"):
        folded_fn(new, IMAGES, train=True, mutable="batch_stats")
    with pytest.raises(ValueError, match="not those of the original model"):
        folded_fn(variables, IMAGES)
    with pytest.raises(ValueError, match="negative variance"):
        js.fold_batch_norm(LAYOUTS["remat"], {**LAYER, "var": -LAYER["var"]}, X)


@pytest.mark.parametrize("axis", [0, 1])
def test_each_layer_of_a_scan_gets_its_own_norm(axis):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.relu(nn.BatchNorm(True)(nn.Conv(4, (3, 3))(x))), None

    axes = {"params": axis, "batch_stats": axis}
    model = nn.scan(nn.remat(Layer), variable_axes=axes, split_rngs={"params": True}, length=3)()
    variables = randomized(jax.eval_shape(model.init, jax.random.key(0), IMAGES, None))
    folded_fn, new = folded(model.apply, variables, IMAGES, None, tolerance=1e-4)
    assert arithmetic(folded_fn, new, IMAGES, None) == ["add"] * 2
    old = {path.split("/", 1)[1]: leaf for path, leaf in flatten(variables).items()}
    gain = old["BatchNorm_0/scale"] / np.sqrt(old["BatchNorm_0/var"] + 1e-5)
    bias = (old["Conv_0/bias"] - old["BatchNorm_0/mean"]) * gain + old["BatchNorm_0/bias"]
    assert list(shapes(new)) == ["params/BatchNorm_0/bias", "params/Conv_0/kernel"]
    assert_close(new["params"]["BatchNorm_0"]["bias"], bias)
    grads = jax.eval_shape(jax.grad(lambda p: folded_fn(p, IMAGES, None)[0].sum()), new)
    assert shapes(grads) == shapes(new)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("stored", ["float16", "float32"])
def test_a_kernel_that_would_leave_the_range_of_float16_is_left_alone(scale, stored):
    params = LAYER | {
        "kernel": LAYER["kernel"].astype(stored),
        "scale": np.float32([1, 1, 1, scale]),
    }
    with pytest.warns(js.RewriteWarning, match="out of the range of float16"):
        _, new = folded(lambda p, x: norm(p, x @ p["kernel"].astype("float16")), params, X)
    assert new["kernel"] is params["kernel"]
