"""`init_sparse` against the dense `init`, `js.prune` and SciPy."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.nn import initializers
from jax.sharding import PartitionSpec

import jaxsparse as js
from jaxsparse.core.paths import flatten
from tests.sparse_form.helpers import KEY, assert_close, normal

SPARSE = js.Unstructured(0.75)
X = normal(5, 32)


def linear(params, x):
    return x @ params["w"]


def one_weight(initializer, spec=SPARSE, shape=(32, 48), key=KEY, **options):
    def init(key):
        return {"w": initializer(key, shape)}

    return js.init_sparse(linear, init, spec, normal(1, shape[0]), key=key, **options)[1]["w"]


def as_numbers(leaf):
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_is_init_scaled(fn, init, *args, sparse, spec=SPARSE):
    """Kept values are twice the dense ones at 75%, and the other leaves the same bits."""
    fast_fn, fast = js.init_sparse(fn, init, spec, *args, key=KEY)
    assert sum(each.reason is None for each in fast_fn.report.weights.values()) == sparse
    params, masks = js.to_dense(fast)
    got, wanted = flatten(params), flatten(init(KEY))
    assert got.keys() == wanted.keys()
    for path, leaf in wanted.items():
        if path in masks:
            assert np.mean(masks[path]) == 0.25
            np.testing.assert_allclose(got[path], np.where(masks[path], 2 * leaf, 0), atol=1e-5)
        elif hasattr(leaf, "dtype"):
            assert jax.typeof(got[path]) == jax.typeof(leaf)
            np.testing.assert_array_equal(as_numbers(got[path]), as_numbers(leaf))
        else:
            assert got[path] == leaf
    assert_close(fast_fn(fast, *args), fn(params, *args), atol=1e-4)
    return fast


def symmetric_part(key, shape):
    square = jax.random.normal(key, (48, 48))
    return (square + square.T)[8:40]


def two_halves(key, shape):
    left, right = jax.random.split(key)
    return jnp.hstack([jax.random.normal(left, (32, 40)), jax.random.uniform(right, (32, 8))])


INITIALIZERS = {
    "lecun": initializers.lecun_normal(),
    "he uniform": initializers.he_uniform(),
    "zeros": initializers.zeros,
    "identity": lambda key, shape: jnp.eye(*shape),
    "jitted": jax.jit(initializers.normal(0.02), static_argnums=1),
    "scaled columns": lambda key, shape: (
        jax.random.normal(key, shape) * jnp.arange(48.0)[None] / 48
    ),
    "split": lambda key, shape: jnp.split(jax.random.normal(key, (32, 96)), 2, 1)[1],
    "indexed": lambda key, shape: jax.random.normal(key, (3, *shape))[1],
    "unstacked": lambda key, shape: jnp.unstack(jax.random.normal(key, (3, *shape)))[2],
    "tiled": lambda key, shape: jnp.tile(jax.random.normal(key, (32, 12)), (1, 4)),
    "moved": lambda key, shape: (
        jax.random.normal(key, (6, 8, 32)).transpose(2, 0, 1).reshape(shape)
    ),
    "numpy": lambda key, shape: normal(*shape),
    "read twice": symmetric_part,
    "concatenated": two_halves,
}


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("name", INITIALIZERS)
def test_kept_values_are_those_of_init(name):
    assert_is_init_scaled(linear, lambda key: {"w": INITIALIZERS[name](key, (32, 48))}, X, sparse=1)


def test_float64_draws():
    def initializer(key, shape):
        return jax.random.uniform(key, shape, jnp.float64).astype(jnp.float32)

    with jax.enable_x64():
        weight = one_weight(initializer)
        wanted = jnp.where(weight.tomask(), 2 * initializer(KEY, (32, 48)), 0)
        np.testing.assert_array_equal(weight.todense(), wanted)


def test_bfloat16_and_raw_keys():
    def initializer(key, shape):
        return jax.random.normal(key, shape, jnp.bfloat16)

    key = jax.random.PRNGKey(3)
    weight = one_weight(initializer, key=key)
    assert weight.dtype == jnp.bfloat16
    wanted = jnp.where(weight.tomask(), 2 * initializer(key, (32, 48)), 0)
    np.testing.assert_array_equal(weight.todense(), wanted)


@pytest.mark.parametrize(
    ("initializer", "shape", "key"),
    [
        (initializers.he_normal(), (400, 300), KEY),
        (initializers.he_normal(), (400, 300), jax.random.key(0, impl="rbg")),
        (initializers.orthogonal(2.0), (400, 200), KEY),
        (initializers.orthogonal(), (200, 400), KEY),
    ],
    ids=["he", "another generator", "tall orthogonal", "wide orthogonal"],
)
@pytest.mark.slow
def test_outputs_have_the_dense_variance(initializer, shape, key):
    weight = np.asarray(one_weight(initializer, js.Unstructured(0.9), shape, key).todense())
    x = normal(500, shape[0])
    dense = np.asarray(initializer(key, shape))
    assert np.var(x @ weight) == pytest.approx(np.var(x @ dense), rel=0.06)
    assert abs(weight.mean()) < weight.std() / 50


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        heads = nn.DenseGeneral((4, 6), bias_init=initializers.normal(0.3))(x)
        return nn.DenseGeneral(32, axis=(-2, -1))(nn.tanh(heads)), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Conv(32, (3,))(nn.Embed(64, 8)(ids))
        layers = nn.scan(Layer, {"params": 0}, split_rngs={"params": True}, length=3)
        return layers()(nn.BatchNorm(False)(x), None)[0]


@pytest.mark.slow
def test_linen_with_scanned_layers_and_a_convolution():
    model, ids = Linen(), np.arange(10).reshape(2, 5)

    def fn(variables, ids):
        return model.apply(variables, ids, mutable="batch_stats")[0]

    fast = assert_is_init_scaled(fn, lambda key: model.init(key, ids), ids, sparse=2)
    assert isinstance(fast["params"]["Conv_0"]["kernel"], js.MaskedWeight)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(32, 32, rngs=rngs)
        self.again = self.first
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        self.head = nnx.Linear(32, 8, bias_init=initializers.normal(), rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.again(self.first(x))))


@pytest.mark.slow
def test_nnx_with_rng_state_and_a_shared_layer():
    fast = assert_is_init_scaled(lambda m, x: m(x), lambda key: Nnx(nnx.Rngs(key)), X, sparse=2)
    assert fast.first is fast.again
    assert (fast.dropout(X, deterministic=False) == 0).any()  # Its state can still be updated.


@pytest.mark.slow
def test_nnx_layers_made_by_vmap():
    def init(key):
        return nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(jax.random.split(key))

    def fn(model, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, model)

    assert_is_init_scaled(fn, init, X, sparse=1)


@pytest.mark.slow
def test_a_recurrent_cell_with_orthogonal_kernels():
    model, x = nn.RNN(nn.GRUCell(64)), normal(2, 3, 32)
    _, fast = js.init_sparse(model.apply, lambda key: model.init(key, x), SPARSE, x, key=KEY)
    for gate in ("hr", "hz", "hn"):
        weight = fast["params"]["cell"][gate]["kernel"]
        assert isinstance(weight, js.TrainableWeight)
        assert np.sum(np.square(weight.values)) == pytest.approx(64, rel=0.15)


@pytest.mark.slow
def test_equinox_with_functions_as_leaves():
    def init(key):
        return eqx.nn.MLP(32, 8, 16, 1, key=key)

    assert_is_init_scaled(lambda model, x: jax.vmap(model)(x), init, X, sparse=2)


@pytest.mark.slow
def test_haiku():
    model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([16, 8])(x)))
    assert_is_init_scaled(model.apply, lambda key: model.init(key, X), X, sparse=2)


def layer(key):
    return initializers.lecun_normal()(key, (32, 32))


def carry_the_key(key):
    def step(key, _):
        key, own = jax.random.split(key)
        return key, layer(own)

    return jax.lax.scan(step, key, length=3, reverse=True)[1]


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(
    "stack",
    [
        lambda key: jax.vmap(layer)(jax.random.split(key, 3)),
        lambda key: jnp.stack([layer(jax.random.fold_in(key, i)) / (i + 1) for i in range(3)]),
        lambda key: jax.lax.map(jnp.tanh, jax.random.normal(key, (3, 32, 32)) / 9),
        carry_the_key,
    ],
    ids=["vmap", "stack", "map", "scan"],
)
def test_stacks_of_layers(stack):
    def fn(params, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, params["w"])[0]

    assert_is_init_scaled(fn, lambda key: {"w": stack(key)}, X, sparse=1)


def test_a_weight_keeps_its_sharding_along_the_stack():
    def init(key):
        return {"w": jax.random.normal(key, (2, 32, 16), out_sharding=PartitionSpec("experts"))}

    def fn(params, x):
        return jnp.einsum("ebi,eio->ebo", x, params["w"])

    with jax.set_mesh(jax.make_mesh((2,), ("experts",))):
        x = jax.device_put(normal(2, 5, 32), PartitionSpec("experts"))
        weight = js.init_sparse(fn, init, SPARSE, x, key=KEY)[1]["w"]
        dense = np.asarray(init(KEY)["w"])
        assert weight.values.sharding.spec[0] == "experts"
        np.testing.assert_allclose(weight.todense(), 2 * dense * weight.tomask(), atol=1e-5)


def mixed_init(key):
    shapes = {"transposed": (24, 32), "stack": (24, 3, 16), "conv": (3, 16, 8)}
    return {name: jax.random.normal(key, shape) for name, shape in shapes.items()}


def mixed_fn(params, x):
    x = jnp.einsum("bi,ilo->lbo", x @ params["transposed"].T, params["stack"])
    numbers = "NWC", "WIO", "NWC"
    return jax.lax.conv_general_dilated(x, params["conv"], (1,), "SAME", dimension_numbers=numbers)


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(
    "spec",
    [
        js.Unstructured(0.83),
        js.Unstructured(0.2),
        js.Unstructured(0.83, per_output=True),
        js.Rule(js.Unstructured(0.83), spread="erk"),
        js.Rule(js.Unstructured(0.83, per_output=True), spread="erk"),
        js.Block(0.75, (4, 2)),
        js.Block(0.75, (4, 2), per_output=True),
        js.Rule(js.Block(0.75, (4, 2), per_output=True), spread="erk"),
        js.NM(2, 7),
    ],
    ids=repr,
)
def test_counts_are_those_of_prune(spec):
    params = mixed_init(KEY)
    registry = js.trace_registry(mixed_fn, params, X)
    wanted = js.make_masks(params, spec, registry=registry)
    _, fast = js.init_sparse(mixed_fn, mixed_init, spec, X, key=KEY, only_if_faster=False)
    got, masks = js.to_dense(fast)
    assert js.check(got, spec, registry=registry)
    pattern = getattr(spec, "pattern", spec)
    inputs = {"transposed": 1, "stack": 0, "conv": (0, 1)}
    for path, mask in masks.items():
        summed = inputs[path] if getattr(pattern, "per_output", True) else None
        np.testing.assert_array_equal(np.sum(mask, summed), np.sum(wanted[path], summed))
        scaled = params[path] * mask / np.sqrt(np.mean(mask))
        np.testing.assert_allclose(got[path], scaled, atol=1e-5)


def test_erk_counts_each_layer_of_a_stack_and_each_output():
    def init(key):
        return {"w": jax.random.normal(key, (7, 3, 32))}

    def fn(params, x):
        return jnp.einsum("lbi,oli->lbo", x, params["w"])

    x = normal(3, 2, 32)
    rule = js.Rule(js.Unstructured(0.83, per_output=True), spread="erk")
    wanted = js.make_masks(init(KEY), rule, registry=js.trace_registry(fn, init(KEY), x))["w"]
    weight = js.init_sparse(fn, init, rule, x, key=KEY)[1]["w"]
    np.testing.assert_array_equal(weight.tomask().sum(-1), wanted.sum(-1))


def test_a_global_rule_is_shared_in_proportion():
    rule = js.Rule(js.Unstructured(0.83), spread="global")
    _, masks = js.to_dense(js.init_sparse(mixed_fn, mixed_init, rule, X, key=KEY)[1])
    assert sum(int(mask.sum()) for mask in masks.values()) == 2304 - round(0.83 * 2304)
    for mask in masks.values():
        assert abs(mask.sum() - 0.17 * mask.size) <= 1


def test_the_pattern_is_uniform_and_follows_the_key():
    def mask(seed):
        weight = one_weight(initializers.ones, shape=(200, 300), key=jax.random.key(seed))
        return np.asarray(weight.tomask())

    first = mask(0)
    np.testing.assert_array_equal(first, mask(0))
    assert np.mean(first & mask(1)) == pytest.approx(0.25**2, rel=0.06)
    for axis, length in enumerate(first.shape):
        assert first.sum(axis).var() == pytest.approx(length * 0.25 * 0.75, rel=0.3)


def test_a_dense_weight_is_masked_unless_told_otherwise():
    with pytest.warns(js.RewriteWarning, match="more slowly"):
        masked = one_weight(initializers.he_normal(), js.NM(2, 4))
    sparse = one_weight(initializers.he_normal(), js.NM(2, 4), only_if_faster=False)
    assert (type(masked), type(sparse)) == (js.MaskedWeight, js.TrainableWeight)
    np.testing.assert_allclose(masked.todense(), sparse.todense(), atol=1e-6)


def normalized(key, shape):
    weight = jax.random.normal(key, shape)
    return weight / jnp.linalg.norm(weight, axis=0, keepdims=True)


def test_stddev_replaces_an_initializer_that_needs_the_whole_matrix():
    with pytest.raises(ValueError, match=r"whole dense array, for the reduce_sum.*stddev=\{'w'"):
        one_weight(normalized)
    weight = one_weight(normalized, shape=(400, 100), stddev={"w": 0.05})
    assert np.std(weight.todense()) == pytest.approx(0.05, rel=0.03)


def test_a_leaf_that_is_made_from_a_dense_weight_is_refused():
    def init(key):
        weight = jax.random.normal(key, (32, 48))
        return {"w": weight, "bias": jnp.zeros(48), "gain": weight.std(0)}

    with pytest.raises(ValueError, match="computes 'gain' from the dense values of 'w'"):
        js.init_sparse(linear, init, SPARSE, X, key=KEY)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"spec": js.Channel(0.75)}, ValueError, "draws Unstructured, Block and NM"),
        ({"spec": js.Block(0.75, (5, 4))}, ValueError, "do not divide 'w'"),
        ({"spec": js.Rule(SPARSE, score=js.scores.lamp)}, ValueError, "Leave score= out"),
        ({"spec": js.Rule(SPARSE, layout=js.Layout(1, 0))}, ValueError, "fn multiplies by it"),
        ({"spec": js.Unstructured(0.5), "shape": (70_000, 40_000)}, ValueError, "would stay dense"),
        ({"stddev": {"v": 1.0}}, ValueError, "stddev names 'v'"),
        ({"stddev": {"w": -1.0}}, ValueError, "0 or more"),
        ({"stddev": 0.02}, TypeError, "a dict from paths"),
        ({"key": 0}, TypeError, "one PRNG key"),
        ({"candidates": -1}, ValueError, "candidates is -1"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        one_weight(initializers.he_normal(), **options)


def test_params_in_place_of_init_are_refused():
    with pytest.raises(TypeError, match="a function from a key"):
        js.init_sparse(linear, {"w": normal(32, 48)}, SPARSE, X, key=KEY)


def test_an_emptied_layer_is_announced():
    with pytest.warns(js.PruningWarning, match="keeps no weight"):
        weight = one_weight(initializers.he_normal(), js.Unstructured(0.9999))
    assert weight.density == 0


def test_the_layout_does_not_depend_on_the_key():
    """With two rows of two blocks, most patterns have one in each row by chance."""
    spec = js.Block(0.5, (16, 24))
    weights = [
        one_weight(initializers.ones, spec, key=jax.random.key(seed), only_if_faster=False)
        for seed in range(4)
    ]
    assert [1, 1] in [np.diff(weight.offsets).tolist() for weight in weights]
    assert not any(weight.grid.per_output for weight in weights)
