"""`accelerate` and `load_sparse`, against the masked model in plain JAX."""

import re
import tracemalloc

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType

import jaxsparse as js
from jaxsparse.core.paths import flatten
from tests.oneshot.helper import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore:jaxsparse's CPU kernels")

X = normal(3, 5, 8)


def random_masks(params):
    leaves = flatten(params).items()
    return {
        p: normal(*w.shape, seed=7) > 0 for p, w in leaves if np.ndim(w) > 1 and "bias" not in p
    }


def accelerated(fn, params, *args, **options):
    """`accelerate` with every weight masked at random, and the masked params."""
    masks = random_masks(params)
    fast_fn, fast = js.accelerate(fn, params, masks, *args, **{"only_if_faster": False} | options)
    return fast_fn, fast, js.apply_masks(params, masks)


def assert_all_swapped(fn, params, *args):
    fast_fn, fast, masked = accelerated(fn, params, *args)
    assert {weight.reason for weight in fast_fn.report.weights.values()} == {None}
    jax.tree.map(assert_close, fast_fn(fast, *args), jax.jit(fn)(masked, *args))
    return fast_fn, fast, masked


def conv(w, x, strides=(1,), padding="SAME", **options):
    return lax.conv_general_dilated(x, w, strides, padding, **options)


def with_a_rule(w, x):
    layer = jax.custom_vjp(lambda w, x: x @ w)
    layer.defvjp(lambda w, x: (layer(w, x), w), lambda w, g: (None, 3 * g @ w.T))
    return layer(w, x)


LAYERS = {
    "dense": ((8, 6), lambda w, x: x @ w),
    "weight on the left": ((6, 8), lambda w, x: lax.dot_general(w, x, (([1], [2]), ([], [])))),
    "heads out": ((8, 2, 3), lambda w, x: jnp.einsum("bti,ihd->bhtd", x, w)),
    "heads in": ((2, 4, 6), lambda w, x: jnp.einsum("btdh,hdo->bto", x.reshape(3, 5, 4, 2), w)),
    "split by outputs": ((8, 6), lambda w, x: [x @ part for part in jnp.split(w, 3, 1)]),
    "reordered": ((8, 6), lambda w, x: x @ jnp.roll(w, 3, 0)[:, ::-1]),
    "1×1 convolution": ((6, 5, 1), lambda w, x: conv(w, x, (2,), [(1, 2)], lhs_dilation=(3,))),
    "scanned": ((4, 8, 8), lambda w, x: lax.scan(lambda x, w: (x @ w / 2, x), x, w, reverse=True)),
    "scanned twice": (
        (2, 8, 3, 6),
        lambda w, x: lax.map(lambda w: lax.map(x.dot, w.swapaxes(0, 1)), w),
    ),
    "indexed by a counter": (
        (4, 8, 8),
        lambda w, x: lax.fori_loop(0, 4, lambda i, x: x @ w[i] / 2, x),
    ),
    "indexed in Python": ((4, 8, 8), lambda w, x: x @ w[3] @ w[1]),
    "an ensemble": ((3, 8, 6), lambda w, x: jax.vmap(jnp.matmul)(x, w)),
    "in a branch": ((8, 8), lambda w, x: lax.cond(x.max() > 0, lambda: x @ w, lambda: x)),
    "in a while": ((8, 8), lambda w, x: lax.while_loop(lambda x: x.max() < 9, lambda x: x @ w, x)),
    "in remat": ((8, 6), lambda w, x: jax.checkpoint(jnp.matmul)(x, w)),
    "in a custom derivative": ((8, 6), with_a_rule),
    "tied": (
        (6, 8),
        lambda w, x: (jnp.asarray(w)[(x @ w.T).argmax(-1) - 6], jnp.asarray(w)[x.argmax()]),
    ),
    "tied, with ids out of range": ((6, 8), lambda w, x: (x @ w.T, jnp.take(w, x.argmax(-1), 0))),
}


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_swapped_and_its_dense_weight_is_gone(kind):
    shape, layer = LAYERS[kind]
    fast_fn, fast, masked = accelerated(lambda p, x: layer(p["w"], x), {"w": normal(*shape)}, X)
    assert (type(fast["w"]), fast["w"].shape) == (js.SparseWeight, shape)
    for got, want in zip(
        *map(jax.tree.leaves, (fast_fn(fast, X), jax.jit(layer)(masked["w"], X))), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-4)


def test_no_dense_weight_is_in_the_compiled_program(kernels):
    def fn(p, x):
        x = lax.scan(lambda x, w: (x @ w, None), with_a_rule(p["first"], x), p["stack"])[0]
        return jnp.asarray(p["table"])[(x @ p["table"].T).argmax(-1)]

    params = {"first": normal(8, 24), "stack": normal(2, 24, 24), "table": normal(40, 24)}
    fast_fn, fast, _ = accelerated(fn, params, X)
    text = jax.jit(fast_fn).lower(fast, X).compile().as_text()
    assert not re.search(r"f32\[(2,)?(8,24|24,8|24,24|40,24|24,40)\]", text)
    assert len(re.findall(r" custom-call\(", text)) == 3


def layer_by_layer(pick):
    """A scan over the numbers of three layers, which are no activations."""
    return lambda w, x: (x @ w[0], lax.map(lambda i: x @ pick(jnp.asarray(w), i), np.arange(3)))


STAYS_DENSE = {
    "a window": ((6, 5, 3), conv, "has a window"),
    "scaled": (
        (8, 6),
        lambda w, x: x @ (w * 2),
        r"the mul at test_accelerate\.py:\d+.* changes it",
    ),
    "also summed": ((8, 6), lambda w, x: x @ w + w.sum(), "the reduce_sum at .* reads it"),
    "both ways": ((8, 8), lambda w, x: x @ w @ w.T, "sums over other axes|as one matrix"),
    "some inputs": ((9, 6), lambda w, x: x @ w[1:], "only some of its inputs"),
    "joined": ((8, 6), lambda w, x: x @ jnp.concatenate([w, jnp.ones((8, 1))], 1), "joined"),
    "a chosen layer beside a fixed one": (
        (3, 8, 6),
        layer_by_layer(lambda w, i: jnp.concatenate([w[i], w[1]], 1)),
        "picks meets a fixed one",
    ),
    "chosen from layers and other arrays": (
        (2, 8, 6),
        layer_by_layer(lambda w, i: jnp.concatenate([w, jnp.ones((1, 8, 6))])[i]),
        "the dynamic_slice at .* takes other parts",
    ),
    "the centre of a window": ((6, 5, 3), lambda w, x: conv(w[..., 1:2], x), "only a part of it"),
    "a narrow exponent": (
        (8, 6),
        lambda w, x: x @ lax.reduce_precision(w, exponent_bits=3, mantissa_bits=23),
        "the reduce_precision at .* changes it",
    ),
    "returned": ((8, 6), lambda w, x: (x @ w, w), "fn returns it"),
    "unused": ((8, 6), lambda w, x: x, "no matmul"),
    "routed experts": (
        (4, 8, 6),
        lambda w, x: jnp.einsum("bti,btio->bto", x, jnp.asarray(w)[x[..., :4].argmax(-1)]),
        "the gather at .* chooses",
    ),
}


@pytest.mark.parametrize("kind", STAYS_DENSE)
def test_what_cannot_be_swapped_is_masked_and_reported(kind):
    shape, layer, reason = STAYS_DENSE[kind]
    with pytest.warns(js.RewriteWarning, match=f"(?s)No weight was made sparse.*({reason})"):
        fast_fn, fast, masked = accelerated(lambda p, x: layer(p["w"], x), {"w": normal(*shape)}, X)
    np.testing.assert_array_equal(fast["w"], masked["w"])
    assert re.search(f"w .* dense .*({reason})", str(fast_fn.report))
    jax.tree.map(assert_close, fast_fn(fast, X), layer(masked["w"], X))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        return x + nn.Conv(8, (1,))(nn.gelu(nn.Dense(16)(x))), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, ids):
        words = nn.Embed(11, 8)
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        return words.attend(nn.scan(nn.remat(Block), **options)()(words(ids), None)[0])


IDS = np.arange(12).reshape(4, 3) % 11


@pytest.fixture(scope="module")
def transformer():
    shapes = jax.eval_shape(Transformer().init, jax.random.key(0), IDS)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape) / 3, shapes)
    masks = {p: m for p, m in random_masks(params).items() if "LayerNorm" not in p}
    fast_fn, fast = js.accelerate(Transformer().apply, params, masks, IDS, only_if_faster=False)
    return fast_fn, fast, js.apply_masks(params, masks), masks


def test_a_scanned_flax_transformer_with_a_tied_head(transformer):
    fast_fn, fast, masked, masks = transformer
    assert [weight.reason for weight in fast_fn.report.weights.values()] == [None] * len(masks)
    with jax.default_matmul_precision("float32"):
        expected = jax.jit(Transformer().apply)(masked, IDS)
        assert_close(fast_fn(fast, IDS), expected)
        assert_close(jax.vmap(fast_fn, (None, 0))(fast, IDS[:, None])[:, 0], expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(kind):
    def fn(p, x):
        return jnp.einsum("bti,ihd->bhtd", jnp.tanh(x @ p["a"]), p["b"])

    x, mesh = normal(4, 5, 8), jax.make_mesh((2,), ("data",), axis_types=(kind,))
    fast_fn, fast, masked = accelerated(fn, {"a": normal(8, 8), "b": normal(8, 2, 3)}, x)
    with jax.set_mesh(mesh):
        y = fast_fn(fast, jax.device_put(x, jax.P("data")))
    assert_close(y, fn(masked, x))
    assert y.sharding.shard_shape(y.shape) == (2, 2, 5, 3)


def test_gradients_are_those_of_the_masked_model():
    def loss(p, x):
        x = jnp.tanh(with_a_rule(p["ruled"], x) @ p["w"]) @ lax.stop_gradient(p["frozen"])
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["stack"])[0].sum()

    params = {name: normal(8, 8, seed=k) / 3 for k, name in enumerate(["ruled", "w", "frozen"])}
    fast_fn, fast, masked = accelerated(loss, params | {"stack": normal(2, 8, 8) / 3}, X)
    grads, x_grad = jax.jit(jax.grad(fast_fn, (0, 1), allow_int=True))(fast, X)
    expected, expected_x = jax.jit(jax.grad(loss, (0, 1)))(masked, X)
    assert_close(x_grad, expected_x)
    for path, weight in fast.items():
        dense = jax.tree.map(lambda g, w: w if g.dtype == jax.float0 else g, grads[path], weight)
        np.testing.assert_allclose(dense.todense(), expected[path] * (masked[path] != 0), atol=1e-4)


def test_nnx_with_its_cache_updated_in_place():
    def build():
        layer = nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
        layer.init_cache((3, 2, 8))
        return layer

    masks = {p: mask for p, mask in random_masks(build()).items() if "kernel" in p}
    masked = js.apply_masks(build(), masks)
    fast_fn, fast = js.accelerate(lambda m, x: m(x), build(), masks, X[:, :1], only_if_faster=False)
    assert isinstance(fast.out.kernel.get_raw_value(), js.SparseWeight)
    step = nnx.jit(lambda m, x: m(x))
    for token in (X[:, :1], X[:, 1:2]):
        assert_close(fast_fn(fast, token), step(masked, token))
    assert fast.cache_index[...] == 2


def test_nnx_with_a_variable_that_two_layers_share():
    layers = [nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in range(2)]
    layers[1].kernel = layers[0].kernel
    fast_fn, fast, masked = accelerated(lambda m, x: m(x), nnx.Sequential(*layers), X)
    assert fast.layers[0].kernel is fast.layers[1].kernel
    assert isinstance(fast.layers[1].kernel.get_raw_value(), js.SparseWeight)
    assert_close(fast_fn(fast, X), masked(X))


def test_equinox():
    model = eqx.nn.MLP(8, 4, 16, 1, key=jax.random.key(0))
    fast_fn, fast, masked = accelerated(lambda m, x: jax.vmap(m)(x), model, X[0])
    assert isinstance(fast.layers[1].weight, js.SparseWeight)
    assert_close(fast_fn(fast, X[0]), jax.vmap(masked)(X[0]))


def mlp(p, x):
    return jnp.tanh(x @ p["up"] + p["bias"]) @ p["down"]


MLP = {"up": normal(8, 64), "bias": normal(64), "down": normal(64, 8) / 8}


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.03), ("int8", 0.05)])
def test_smaller_values_and_a_weight_without_a_mask(dtype, tolerance):
    masks = {"up": normal(8, 64) > 0}
    options = {"dtype": dtype, "unpruned": "down", "only_if_faster": False}
    fast_fn, fast = js.accelerate(mlp, MLP, masks, X, **options)
    assert (fast["up"].dtype.name, fast["down"].dtype.name, fast["down"].density) == (
        dtype,
        dtype,
        1,
    )
    np.testing.assert_allclose(fast_fn(fast, X), mlp(js.apply_masks(MLP, masks), X), atol=tolerance)


def test_the_plain_form_is_exported_for_any_batch():
    fast_fn, fast, masked = accelerated(mlp, MLP, X[0], implementation="xla")
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), "float32")
    exported = jax.export.export(jax.jit(lambda x: fast_fn(fast, x)))(batch)
    assert_close(jax.export.deserialize(exported.serialize()).call(X[1, :2]), mlp(masked, X[1, :2]))


def test_another_function_runs_on_the_same_params_and_says_what_it_unpacks():
    fast_fn, fast, masked = assert_all_swapped(mlp, MLP, X)
    assert_close(fast_fn.adapt(lambda p, x: x @ p["up"])(fast, X[0]), X[0] @ masked["up"])
    with pytest.warns(js.RewriteWarning, match="(?s)unpacks them.*up: the reduce_sum at"):
        assert_close(fast_fn.adapt(lambda p: p["up"].sum(0))(fast), masked["up"].sum(0))
    with pytest.warns(js.RewriteWarning, match="up: fn returns it"):
        assert_close(fast_fn.adapt(lambda p: p["up"])(fast), masked["up"])


def test_a_shrunk_model_is_pruned_to_two_of_four_and_accelerated():
    small_fn, small = js.shrink(mlp, MLP, js.channel_masks(mlp, MLP, X, sparsity=0.5), X)
    registry = js.trace_registry(small_fn, small, X)
    pruned, masks = js.prune(small, js.NM(2, 4), registry=registry)
    fast_fn, fast = js.accelerate(small_fn, pruned, masks, X, only_if_faster=False)
    assert [(fast[p].shape, fast[p].density) for p in ("up", "down")] == [
        ((8, 32), 0.5),
        ((32, 8), 0.5),
    ]
    assert_close(fast_fn(fast, X), mlp(pruned, X))


def test_bad_input_is_refused():
    fast_fn, _, masked = accelerated(mlp, MLP, X)
    with pytest.raises(ValueError, match=r"not a SparseWeight. Pass the params that came"):
        fast_fn(masked, X)
    with pytest.raises(ValueError, match="sparse values are one of"):
        accelerated(mlp, MLP, X, dtype="int32")
    with pytest.raises(ValueError, match="must be 'native', 'xla' or None"):
        accelerated(mlp, MLP, X, implementation="cuda")
    with pytest.raises(TypeError, match="needs the values of the params"):
        js.accelerate(mlp, jax.eval_shape(lambda: MLP), random_masks(MLP), X)


def test_a_weight_that_is_packed_anew_must_have_the_models_layout():
    fast_fn, _, masked = accelerated(lambda p, x: x @ p["w"].T, {"w": normal(8, 8)}, X)
    with pytest.raises(ValueError, match=r"layout=js.Layout\(inputs=\(1,\), outputs=\(0,\)"):
        fast_fn({"w": js.to_sparse(masked["w"])}, X)
    repacked = js.to_sparse(masked["w"], layout=js.Layout(inputs=1, outputs=0))
    assert_close(fast_fn({"w": repacked}, X), X @ masked["w"].T)


def test_an_integer_that_changes_is_traced_unless_its_value_is_needed():
    traces = []

    def fn(p, x, position, *, width=8):
        traces.append(position)
        return mlp(p, x)[position, :, :width]

    fast_fn, fast, masked = accelerated(fn, MLP, X, 0)
    for position in (0, 1, 2, -1, 0):
        assert_close(fast_fn(fast, X, position), mlp(masked, X)[position])
    assert len(traces) == 3
    for width in (2, 3, 4):
        assert_close(fast_fn(fast, X, 1, width=width), mlp(masked, X)[1, :, :width])


def test_inside_shard_map_with_params_on_an_explicit_mesh():
    mesh = jax.make_mesh((3,), ("data",), axis_types=(AxisType.Explicit,))
    params = jax.device_put(MLP, jax.NamedSharding(mesh, jax.P()))
    fast_fn, fast, masked = accelerated(mlp, params, X)
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    y = jax.jit(jax.shard_map(fast_fn, mesh=mesh, **specs))(fast, x)
    assert_close(y, mlp(jax.device_get(masked), X))


def test_a_checkpoint_loads_into_shapes(transformer, tmp_path):
    _, fast, masked, masks = transformer
    js.save(tmp_path / "model.safetensors", masked, masks)
    like = jax.eval_shape(lambda: masked)
    _, loaded = js.load_sparse(
        tmp_path / "model.safetensors", Transformer().apply, like, IDS, only_if_faster=False
    )
    jax.tree.map(np.testing.assert_array_equal, loaded, fast)


def test_loading_holds_one_dense_weight_and_refuses_another_model(tmp_path):
    def chain(params, x):
        for weight in params:
            x = x @ weight
        return x

    mask, x = normal(512, 512) > 2, normal(1, 512)
    params = [normal(512, 512) * mask] * 24
    js.save(tmp_path / "model.safetensors", params, dict.fromkeys(map(str, range(24)), mask))
    like = jax.eval_shape(lambda: params)
    tracemalloc.start()
    _, fast = js.load_sparse(tmp_path / "model.safetensors", chain, like, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * params[0].nbytes
    np.testing.assert_array_equal(fast[23].todense(), params[23])
    with pytest.raises(
        js.StateDictError, match=r"(?s)model.safetensors does not fit.*Unexpected.*23"
    ):
        js.load_sparse(tmp_path / "model.safetensors", chain, like[:23], x)
