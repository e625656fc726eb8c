import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxsparse as js
from jaxsparse.core.nnx_state import with_updates
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.primitives import flops_of
from jaxsparse.ir.rewritten import trace_call
from jaxsparse.structured.shrink.shrink import shrink_traced, trace_shrunk
from tests.structured.helper import (
    ResNet,
    assert_close,
    assert_same_gradients,
    drop,
    init,
    normal,
    operations,
    quietly,
    shapes,
    shrunk,
    weights,
)

X = normal(3, 4)
MLP = weights(up=(4, 8), bias=(8,), down=(8, 2))
DEAD = {"down": drop(MLP["down"], 0, [1, 2, 6])}


def through(middle):
    return lambda p, x: middle(x @ p["up"] + p["bias"]) @ p["down"]


mlp = through(jax.nn.sigmoid)


def test_it_keeps_exactly_the_live_slices():
    small_fn, small = shrunk(mlp, MLP, DEAD, X)
    live = [0, 3, 4, 5, 7]
    np.testing.assert_array_equal(small["up"], MLP["up"][:, live])
    np.testing.assert_array_equal(small["bias"], MLP["bias"][live])
    np.testing.assert_array_equal(small["down"], MLP["down"][live])
    assert small_fn.cut({"bias": np.arange(8)})["bias"].tolist() == live
    assert (small_fn.masks, small_fn.report.obstacles) == ({}, ())
    assert "35 of 56 parameters remain" in str(small_fn.report)
    assert "up: (4, 8) -> (4, 5)" in str(small_fn.report)
    ops = operations(small_fn, small, X)
    assert not [op for op in ops if op.name == "gather" or 8 in op.outputs[0].shape]


def test_a_traced_call_is_shrunk_and_counted_without_the_models_code():
    traced = AnalysedModel(trace_call(with_updates(mlp), MLP, X))
    model = shrink_traced(pytest.fail, MLP, traced, DEAD)
    assert shapes(model.params) == {"up": (4, 5), "bias": (5,), "down": (5, 2)}
    assert sum(map(flops_of, trace_shrunk(model, traced, X).program.ops)) == 2 * 3 * (4 * 5 + 5 * 2)


def while_loop(h):
    return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, h))[1]


SEEN_THROUGH = {
    "where": lambda h: jnp.where(h > 0, h, jnp.expm1(h)),
    "transposes": lambda h: jnp.cos(h.T).T,
    "merged with the batch": lambda h: jnp.cos(h.reshape(-1)).reshape(h.shape),
    "cumsum over the batch": lambda h: jnp.cumsum(h, 0),
    "sort over the batch": lambda h: jnp.sort(h, 0),
    "gather": lambda h: h[np.array([2, 0, 0])],
    "dynamic slices": lambda h: lax.dynamic_update_slice(
        h, lax.dynamic_slice(h, (1, 0), (1, 8)), (0, 0)
    ),
    "stack": lambda h: jnp.stack([h, h * h]).max(0),
    "pad": lambda h: jnp.pad(h, ((1, 0), (2, 1)), constant_values=1)[:-1, 2:-1],
    "split": lambda h: jnp.concatenate([jnp.cos(part) for part in jnp.split(h, [1, 3], 1)], 1),
    "pool": lambda h: nn.avg_pool(h[None], (2,), padding="SAME")[0],
    "closed-over vector": lambda h: h * np.arange(8, dtype=np.float32),
    "iota": lambda h: h + lax.broadcasted_iota(h.dtype, h.shape, 0) + jnp.arange(8),
    "dropout": lambda h: h * jax.random.bernoulli(jax.random.key(0), 0.5, h.shape),
    "jit": jax.jit(jnp.cos),
    "remat": jax.checkpoint(jnp.cos),
    "scan": lambda h: lax.scan(lambda c, r: (jnp.cos(c + r),) * 2, h[0], h, reverse=True)[1],
    "cond": lambda h: lax.switch(jnp.int32(1), [jnp.sin, jnp.cos, jnp.zeros_like], h),
    "while": while_loop,
}


@pytest.mark.parametrize("name", SEEN_THROUGH)
def test_dead_channels_go_back_through(name):
    assert shrunk(through(SEEN_THROUGH[name]), MLP, DEAD, X)[1]["up"].shape == (4, 5)


IN_THE_WAY = {
    "layer norm": (jax.nn.standardize, "reduce_sum .* mixes the channels"),
    "softmax": (jax.nn.softmax, "reduce_.* mixes the channels"),
    "cumsum": (lambda h: jnp.cumsum(h, 1), "cumsum .* depends on the position"),
    "unknown": (lambda h: jnp.fft.fft(h, axis=0).real, "fft .* is not known"),
    "uneven groups": (lambda h: jnp.cos(h.reshape(3, 2, 4)).reshape(3, 8), "only whole groups"),
}


@pytest.mark.parametrize("name", IN_THE_WAY)
def test_what_mixes_channels_keeps_its_input_and_is_reported(name):
    middle, reason = IN_THE_WAY[name]
    small_fn, small = shrunk(through(middle), MLP, {"down": drop(MLP["down"], 0, [1, 2])}, X)
    assert shapes(small) == {"up": (4, 8), "bias": (8,), "down": (6, 2)}
    assert re.search(reason, str(small_fn.report))


def test_a_loop_keeps_what_later_turns_read():
    # Each turn moves the channels on by one, so in the end every one of them is needed.
    fn = through(lambda h: lax.fori_loop(0, 3, lambda _, c: jnp.roll(c, 1, 1), h))
    assert shrunk(fn, MLP, DEAD, X)[1]["up"].shape == (4, 8)


def test_a_channel_stays_while_one_consumer_reads_it():
    params = {**MLP, "other": normal(8, 2, seed=9)}

    def fn(p, x):
        h = jnp.cos(x @ p["up"])
        return h @ p["down"], {"other": h @ p["other"]}

    small_fn, small = shrunk(fn, params, {**DEAD, "other": drop(params["other"], 0, [2, 3])}, X)
    assert shapes(small) == {"up": (4, 7), "bias": (8,), "down": (5, 2), "other": (6, 2)}
    assert "unmasked weights" in str(small_fn.report)


def test_a_returned_activation_stays_whole():
    def fn(p, x):
        h = x @ p["up"]
        return h, h @ p["down"]

    small_fn, small = shrunk(fn, MLP, DEAD, X)
    assert small["up"].shape == (4, 8)
    assert "fn returns the channels" in str(small_fn.report)


def test_channels_that_the_masks_make_zero_go_forwards():
    masks = {"up": drop(MLP["up"], 1, [0, 1]), "bias": drop(MLP["bias"], 0, [1, 2])}
    small_fn, small = shrunk(through(jax.nn.relu), MLP, masks, X)
    np.testing.assert_array_equal(small["down"], np.delete(MLP["down"], 1, 0))
    assert sorted(small_fn.masks) == ["bias", "up"]
    assert not small["up"][:, 0].any()


@pytest.mark.parametrize(
    "fn", [through(jax.nn.relu), lambda p, x: jnp.cos(x @ p["up"]) @ p["down"]]
)
def test_a_masked_output_that_a_bias_or_an_activation_revives_stays(fn):
    with pytest.warns(js.RewriteWarning, match="(?s)removed nothing.*up keeps 2 masked channels"):
        _, small = shrunk(fn, MLP, {"up": drop(MLP["up"], 1, [0, 1])}, X)
    assert shapes(small) == shapes(MLP)


def test_weights_that_happen_to_be_zero_are_not_removed():
    params = {**MLP, "down": np.zeros((8, 2), np.float32)}
    assert shapes(js.shrink(mlp, params, {}, X)[1]) == shapes(params)


def test_a_row_that_feeds_only_dead_columns_is_dead():
    params = weights(a=(4, 3), b=(3, 2), c=(2, 2))
    masks = {"b": np.array([[1, 1], [0, 1], [1, 1]], bool), "c": drop(params["c"], 0, [1])}
    fn = lambda p, x: jnp.cos(jnp.cos(x @ p["a"]) @ p["b"]) @ p["c"]  # noqa: E731
    assert shapes(shrunk(fn, params, masks, X)[1]) == {"a": (4, 2), "b": (2, 1), "c": (1, 2)}


def test_a_layer_that_is_masked_entirely():
    assert shrunk(mlp, MLP, {"down": np.zeros((8, 2), bool)}, X)[1]["up"].shape == (1, 1)


def test_a_dead_branch_of_a_concatenation_is_not_computed():
    params = weights(a=(4, 3), b=(4, 5), down=(8, 2))
    fn = lambda p, x: jnp.hstack([jnp.sin(x @ p["a"]), x @ p["b"]]) @ p["down"]  # noqa: E731
    small_fn, small = shrunk(fn, params, {"down": drop(params["down"], 0, range(4))}, X)
    assert shapes(small) == {"a": (1, 1), "b": (4, 4), "down": (4, 2)}
    assert "sin" not in [op.name for op in operations(small_fn, small, X)]


def test_masked_input_features_are_skipped_but_the_argument_keeps_its_shape():
    assert shrunk(mlp, MLP, {"up": drop(MLP["up"], 0, [1])}, X)[1]["up"].shape == (3, 8)


def test_two_calls_of_one_function_lose_different_channels():
    params = weights(a=(4, 6), b=(6, 6), c=(6, 2))
    layer = jax.checkpoint(lambda w, x: jax.nn.relu(x @ w))
    fn = lambda p, x: layer(p["b"], layer(p["a"], x)) @ p["c"]  # noqa: E731
    masks = {"b": drop(params["b"], 0, [0]), "c": drop(params["c"], 0, [1, 2])}
    small_fn, small = shrunk(fn, params, masks, X)
    assert small["b"].shape == (5, 4)
    assert [op.name for op in operations(small_fn, small, X)].count("custom_jvp_call") == 2
    assert "remat" in str(jax.make_jaxpr(small_fn)(small, X)).replace("checkpoint", "remat")


def test_rows_that_only_a_longer_sequence_reads_are_kept():
    params = {**MLP, "positions": normal(9, 8)}
    fn = lambda p, x: jnp.cos(x @ p["up"] + p["positions"][: len(x)]) @ p["down"]  # noqa: E731
    small_fn, small = js.shrink(fn, params, DEAD, X)
    assert small["positions"].shape == (9, 5)
    assert_close(small_fn(small, normal(9, 4)), fn(js.apply_masks(params, DEAD), normal(9, 4)))


def test_it_works_under_vmap_and_traces_once_for_each_shape():
    calls = []

    def fn(p, x, *, scale=1):
        calls.append(x.shape)
        return mlp(p, x) * scale

    small_fn, small = js.shrink(fn, MLP, DEAD, X)
    calls.clear()
    expected = mlp(js.apply_masks(MLP, DEAD), X)
    for _ in range(3):
        assert_close(small_fn(small, X, scale=2), 2 * expected)
    assert_close(jax.jit(jax.vmap(small_fn, (None, 0)))(small, X), expected)
    assert calls == [(3, 4), (4,)]


@pytest.fixture(scope="module")
def resnet():
    model, x = ResNet(fused=True), normal(4, 4, 4, 2)
    variables = init(model, x)
    masks = js.channel_masks(model.apply, variables, x, sparsity=0.5)
    return model, variables, masks, x, *shrunk(model.apply, variables, masks, x)


def test_a_resnet_becomes_the_one_written_small(resnet):
    *_, x, small_fn, small = resnet
    by_hand = ResNet(width=4, fused=True)
    assert shapes(small) == shapes(init(by_hand, x))

    def work(fn):
        return [(op.name, op.outputs[0].shape) for op in operations(fn, small, x)]

    assert work(small_fn) == work(by_hand.apply)


def test_it_exports_with_a_symbolic_batch(resnet):
    *_, x, small_fn, small = resnet
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4, 2"), x.dtype)
    exported = jax.export.export(jax.jit(small_fn), platforms=["cpu", "cuda", "tpu"])(small, batch)
    assert_close(exported.call(small, x[:3]), small_fn(small, x)[:3])


def test_it_exports_reshapes_that_merge_a_symbolic_batch():
    fn = lambda p, x: mlp(p, x.reshape(-1, 4)).reshape(x.shape[0], -1)[:, 1:]  # noqa: E731
    x = normal(5, 3, 4)
    small_fn, small = js.shrink(fn, MLP, DEAD, x[:1])
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 4"), x.dtype)
    exported = jax.export.export(jax.jit(small_fn))(small, batch)
    assert_close(exported.call(small, x), fn(js.apply_masks(MLP, DEAD), x))


def test_it_exports_slices_which_jax_then_traces_as_gathers():
    def fn(p, x):
        h = x @ p["up"]
        gated = jnp.cos(h[:, :4]) * h[:, 4:] * h.reshape(-1, 2, 4)[:, 1]
        return jnp.tile(gated, 2) @ p["down"]

    masks = {"down": drop(MLP["down"], 0, [1, 5])}
    small_fn, small = js.shrink(fn, MLP, masks, X)
    assert small["up"].shape == (4, 6)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), X.dtype)
    exported = jax.export.export(jax.jit(small_fn))(small, batch)
    assert_close(exported.call(small, X), jax.jit(fn)(js.apply_masks(MLP, masks), X))


@pytest.mark.slow
def test_training_mode_through_the_fused_layer_equals_the_model_written_small(resnet):
    model, _, _, x, small_fn, small = resnet

    def training(model):
        return lambda v, x: model.apply(v, x, train=True, mutable="batch_stats")

    def step(fn):
        def loss(v):
            logits, stats = fn(v, x)
            return jnp.sin(logits).sum(), stats

        grads, stats = jax.jit(jax.grad(loss, has_aux=True))(small)
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(grads)]), stats

    assert_close(step(small_fn.adapt(training(model))), step(training(ResNet(4, True))), 1e-4)
    with pytest.raises(ValueError, match=r"needs entries of .* small_fn\.adapt"):
        small_fn(small, x, train=True, mutable="batch_stats")


def test_fine_tuning_keeps_the_zeros_that_remain():
    masks = {**DEAD, "up": normal(4, 8, seed=5) > -0.5}
    small_fn, small = js.shrink(mlp, MLP, masks, X)
    tx = js.sparsify(optax.sgd(0.1), small_fn.masks)

    @jax.jit
    def step(p):
        loss, grads = jax.value_and_grad(lambda p: jnp.square(small_fn(p, X)).mean())(p)
        return loss, optax.apply_updates(p, tx.update(grads, tx.init(p), p)[0])

    before, tuned = step(small)
    assert step(tuned)[0] < before
    np.testing.assert_array_equal(tuned["up"] != 0, masks["up"][:, [0, 3, 4, 5, 7]])


@jax.custom_jvp
def rounded(h):
    return jnp.round(h)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), jnp.cos(primals[0]) * tangents[0]))


@jax.custom_vjp
def clipping(limit, h):
    return h


clipping.defvjp(lambda limit, h: (h, limit), lambda limit, g: (None, jnp.clip(g, -limit, limit)))


@jax.custom_vjp
def reversed_product(h, w):
    return h @ w, h.shape[0] + jnp.int32(0)


reversed_product.defvjp(
    lambda h, w: (reversed_product(h, w), (h, w)),
    lambda saved, g: (-g[0] @ saved[1].T, 2 * saved[0].T @ g[0]),
)

CUSTOM = {
    "jvp": through(rounded),
    "operand that only the rule reads": through(
        lambda h: clipping(np.linspace(0.01, 0.2, 8, dtype="f"), h)
    ),
    "product inside": lambda p, x: reversed_product(jnp.cos(x @ p["up"]), p["down"])[0],
}


@pytest.mark.parametrize("name", CUSTOM)
def test_custom_derivatives_survive(name):
    small_fn, small = shrunk(CUSTOM[name], MLP, DEAD, X)
    assert small["up"].shape == (4, 5)
    assert_same_gradients(CUSTOM[name], MLP, DEAD, small_fn, small, X)


def with_backward(rule):
    identity = jax.custom_vjp(lambda h: h)
    identity.defvjp(lambda h: (h, h), lambda h, g: (rule(h, g),))
    return identity


def centred(g):
    return g - g.mean(-1, keepdims=True)


centring_tangents = jax.custom_jvp(lambda h: h)
centring_tangents.defjvp(lambda primals, tangents: (primals[0], centred(tangents[0])))
SILENCED = {"up": drop(MLP["up"], 1, [1, 2]), "bias": drop(MLP["bias"], 0, [1, 2])}


@pytest.mark.parametrize(
    ("function", "masks"),
    [
        (with_backward(lambda h, g: g * jnp.abs(h).max()), DEAD),
        (with_backward(lambda h, g: centred(g)), DEAD),
        (with_backward(lambda h, g: centred(g)), SILENCED),
        (centring_tangents, DEAD),
    ],
    ids=["reads them", "writes to them", "reads their cotangents", "reads their tangents"],
)
def test_a_derivative_rule_that_mixes_in_removed_channels_is_reported(function, masks):
    fn = through(function)
    small_fn, small = js.shrink(fn, MLP, masks, X)
    with pytest.warns(js.RewriteWarning, match="channels that were removed"):
        got = jax.grad(lambda x: small_fn(small, x).sum())(X)
    expected = jax.grad(lambda x: fn(js.apply_masks(MLP, masks), x).sum())(X)
    assert not np.allclose(got, expected, atol=1e-4)  # The warning is no false alarm.


def test_a_callback_still_runs_and_sees_every_channel():
    seen = []
    fn = through(lambda h: (jax.debug.callback(seen.append, h), h)[1])
    small_fn, small = js.shrink(fn, MLP, DEAD, X)
    jax.block_until_ready(small_fn(small, X))
    jax.effects_barrier()
    assert_close(seen, [X @ MLP["up"] + MLP["bias"]])


def test_shapes_alone_give_the_small_shapes():
    abstract = jax.eval_shape(lambda: MLP)
    small_fn, template = js.shrink(mlp, abstract, DEAD, jax.ShapeDtypeStruct(X.shape, X.dtype))
    _, small = js.shrink(mlp, MLP, DEAD, X)
    assert shapes(template) == shapes(small)
    assert_close(small_fn(small, X), mlp(js.apply_masks(MLP, DEAD), X))


def test_bfloat16_stays_bfloat16():
    params = {path: jnp.asarray(leaf.astype(jnp.bfloat16)) for path, leaf in MLP.items()}
    small_fn, small = js.shrink(mlp, params, DEAD, X.astype(jnp.bfloat16))
    assert {leaf.dtype.name for leaf in small.values()} == {"bfloat16"}
    assert small_fn(small, X.astype(jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_params_stay_sharded(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    specs = {"up": (None, "model"), "bias": ("model",), "down": ()}
    place = lambda array, spec: jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))  # noqa: E731
    params, x = {k: place(MLP[k], specs[k]) for k in MLP}, place(normal(4, 4), ("data",))

    def fn(p, x):
        h = jnp.cos(x @ p["up"] + p["bias"])
        return (jax.reshard(h, PartitionSpec("data")) if kind is AxisType.Explicit else h) @ p[
            "down"
        ]

    with jax.set_mesh(mesh):
        masks = js.channel_masks(fn, params, x, sparsity=0.5)
        _, small = shrunk(fn, params, masks, x)
    assert small["up"].shape == (4, 4)
    assert masks["up"].sharding == small["up"].sharding == params["up"].sharding


def test_channels_pass_through_a_mean_over_devices():
    def fn(p, x):
        hidden = jnp.cos(x @ p["up"] + p["bias"])
        return (hidden * lax.pmean(hidden, "devices")) @ p["down"]

    small_fn, small = js.shrink(
        lambda p, x: jax.vmap(fn, (None, 0), axis_name="devices")(p, x), MLP, DEAD, X
    )
    assert small["up"].shape == (4, 5)
    mesh = jax.make_mesh((1,), ("devices",), (AxisType.Auto,))
    rows = PartitionSpec("devices")

    def spread(f):
        return jax.jit(
            jax.shard_map(f, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows)
        )

    expected = spread(fn)(js.apply_masks(MLP, DEAD), X)
    assert_close(spread(small_fn.adapt(fn))(small, X), expected)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="'donw' has no leaf"):
        js.shrink(mlp, MLP, {"donw": DEAD["down"]}, X)
    with pytest.raises(TypeError, match=r"needs the values of the masks.*outside jit"):
        jax.eval_shape(lambda masks: js.shrink(mlp, MLP, masks, X)[1], DEAD)
    small_fn, small = js.shrink(mlp, MLP, DEAD, X)
    with pytest.raises(ValueError, match=r"has shape \(8,\), not \(5,\).*original model"):
        small_fn(MLP, X)
    with pytest.raises(ValueError, match="have no 'bias'"):
        small_fn({"params": small}, X)
    with pytest.raises(ValueError, match="'extra' that is not expected"):
        small_fn({**small, "extra": X}, X)
    with pytest.raises(ValueError, match="has shape"):
        small_fn.cut(small)


@pytest.mark.parametrize("masked", [[1, 2, 6], [0, 1]])
def test_a_width_that_does_not_divide_an_explicit_mesh_is_replicated(masked):
    def fn(p, x):
        h = jnp.dot(x, p["up"], out_sharding=jax.P("data", "model")) + p["bias"][None]
        y = jnp.dot(jnp.cos(h), p["down"], out_sharding=jax.P("data"))
        return y, jnp.dot(h, p["other"], out_sharding=jax.P("data"))

    specs = {"up": (None, "model"), "bias": ("model",), "down": ("model",), "other": ("model",)}
    masks = {"down": drop(MLP["down"], 0, masked), "other": drop(MLP["down"], 0, [0, 1, 2, 6])}
    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"), (AxisType.Explicit,) * 2)):
        params = {k: jax.device_put(MLP.get(k, MLP["down"]), jax.P(*specs[k])) for k in specs}
        x = jax.device_put(normal(4, 4), jax.P("data"))
        with pytest.warns(js.RewriteWarning, match="(?s)no longer divide.*multiple_of.*up has"):
            small_fn, small = shrunk(fn, params, masks, x)
        assert small["up"].shape == (4, 8 - len(masked))
        assert small["other"].sharding == params["other"].sharding
        assert jax.typeof(small_fn(small, x)[0]).sharding.spec == jax.P("data", None)


def test_heads_that_do_not_divide_an_explicit_mesh_can_be_trained():
    def fn(p, x):
        heads = jax.nn.softmax((x @ p["up"]).reshape(3, 4, 2))
        return jnp.dot(heads.reshape(3, 8), p["down"], out_sharding=jax.P())

    masks = {"down": drop(MLP["down"], 0, [0, 1, 6, 7])}
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (AxisType.Explicit,))):
        specs = {"up": jax.P(None, "model"), "down": jax.P("model")}
        params = {path: jax.device_put(MLP[path], spec) for path, spec in specs.items()}
        small_fn, small = quietly(shrunk, fn, params, masks, X)
        grads = jax.jit(jax.grad(lambda p: jnp.sin(small_fn(p, X)).sum()))(small)
        full = jax.jit(jax.grad(lambda p: jnp.sin(fn(js.apply_masks(p, masks), X)).sum()))(params)
    assert_close(grads["up"], np.asarray(full["up"])[:, 2:6])
