"""Grouped-query attention, grouped convolutions and experts."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsparse as js
from jaxsparse.models.architectures import llama
from tests.structured.helper import assert_close, drop, init, normal, shapes, shrunk, weights

TOKENS, SIGNAL = normal(3, 5, 6), normal(2, 3, 4)
GQA = weights(q=(6, 16), k=(6, 4), v=(6, 4), out=(16, 6))  # Two groups of four heads of two.


def built_in(q, k, v):
    return jax.nn.dot_product_attention(q, k, v)


def repeated(q, k, v):
    k, v = (jnp.repeat(a, q.shape[2] // a.shape[2], axis=2) for a in (k, v))
    return nn.dot_product_attention(q, k, v)


def merged_with_the_batch(q, k, v):
    b, t, h, d = q.shape
    k, v = (jnp.repeat(a, h // a.shape[2], axis=2) for a in (k, v))
    q, k, v = (a.swapaxes(1, 2).reshape(b * h, t, d) for a in (q, k, v))
    attended = jax.nn.softmax((q @ k.mT).reshape(b, h, t, t)).reshape(b * h, t, t)
    return (attended @ v).reshape(b, h, t, d).swapaxes(1, 2)


def attention(attend=built_in):
    def fn(p, x):
        q, k, v = ((x @ p[name]).reshape(*x.shape[:2], -1, 2) for name in "qkv")
        return attend(q, k, v).reshape(*x.shape[:2], -1) @ p["out"]

    return fn


def pruned(fn, params, *args, **options):
    small_fn, small = shrunk(fn, params, js.channel_masks(fn, params, *args, **options), *args)
    assert not small_fn.masks
    return small_fn, small


def strongest(norms, count):
    """The flat positions of the largest entries in each row."""
    own = np.sort(np.argsort(norms)[:, -count:])
    assert (own != own[0]).any()
    return (own + norms.shape[1] * np.arange(len(norms))[:, None]).ravel()


@pytest.mark.parametrize("attend", [built_in, repeated, merged_with_the_batch])
def test_each_group_keeps_its_own_strongest_query_heads(attend):
    small_fn, small = pruned(attention(attend), GQA, TOKENS, sparsity=0.25)
    norms = (np.square(GQA["q"]).sum(0) + np.square(GQA["out"]).sum(1)).reshape(2, 4, 2).sum(2)
    heads = strongest(norms, 3)
    np.testing.assert_array_equal(small["q"], GQA["q"].reshape(6, 8, 2)[:, heads].reshape(6, 12))
    np.testing.assert_array_equal(small_fn.kept["out"][0][::2], 2 * heads)
    assert small["k"] is GQA["k"]


@pytest.mark.parametrize(
    ("options", "queries", "keys"),
    [
        ({"sparsity": 0.5}, 8, 2),
        ({"sparsity": 0.75}, 4, 2),
        ({"sparsity": 0.5, "exclude": "k"}, 8, 4),
        ({"sparsity": {"q": 0.75}}, 4, 4),
        ({"sparsity": 0.3, "multiple_of": 4}, 12, 4),
    ],
)
def test_whole_groups_go_if_that_comes_as_close(options, queries, keys):
    fn = attention(merged_with_the_batch)
    masks = js.channel_masks(fn, GQA, TOKENS, **options)
    small = js.shrink(fn, jax.eval_shape(lambda: GQA), masks, TOKENS)[1]
    assert (small["q"].shape[1], small["k"].shape[1]) == (queries, keys)


@pytest.mark.parametrize("attend", [built_in, repeated])
@pytest.mark.parametrize("out", [(8, 6), (4, 2, 6)])
def test_one_key_and_value_head_keeps_its_features(attend, out):
    params = weights(q=(6, 8), k=(6, 2), v=(6, 2), out=out)
    fn = lambda p, x: attention(attend)({**p, "out": p["out"].reshape(8, 6)}, x)  # noqa: E731
    groups = js.channel_groups(fn, params, TOKENS)
    assert [(g.producers, g.size) for g in groups] == [(("q",), 4), (("out",), 6)]


def test_a_prior_that_went_inside_the_groups_goes_on_there():
    prior = js.channel_masks(attention(), GQA, TOKENS, sparsity=0.25)
    masks = js.channel_masks(attention(), GQA, TOKENS, sparsity=0.5, prior=prior)
    assert (masks["q"].sum(), masks["k"].sum()) == (6 * 8, 6 * 4)


def test_heads_that_differ_by_position_share_one_ranking():
    fn = attention(lambda q, k, v: built_in(q * jnp.arange(1.0, 9)[:, None], k, v))
    own = pruned(fn, GQA, TOKENS, sparsity=0.25)[0].kept["q"][1].reshape(2, 6)
    np.testing.assert_array_equal(own[0] + 8, own[1])


@pytest.mark.slow
def test_a_llama_decodes_with_fewer_queries_in_each_group():
    model = llama.Llama(llama.Config(11, 8, 6, 1, 6, 2, 4, 6, (1, 0.1)))
    ids = np.array([[1, 5, 2]])
    params = init(model, ids)
    masks = js.channel_masks(model.apply, params, ids, sparsity=1 / 3)
    small_fn, small = js.shrink(model.apply, params, masks, ids)
    by_hand = llama.Llama(llama.Config(11, 8, 6, 1, 4, 2, 4, 4, (1, 0.1)))
    step = small_fn.adapt(lambda p, ids, cache: model.apply(p, ids, True, cache, 0), state=1)
    cache = step.cut_state(small, ids, ((np.zeros((1, 2, 4, 4), "f"),) * 2,))
    expected = jax.jit(model.apply)(js.apply_masks(params, masks), ids)
    assert_close(step(small, ids, cache)[0], expected[:, -1])
    assert_close(jax.jit(by_hand.apply)(small, ids), expected)


def test_scanned_layers_choose_their_groups_and_the_heads_in_those(tmp_path):
    params = weights(q=(3, 6, 24), k=(3, 6, 6), v=(3, 6, 6), out=(3, 24, 6))
    fn = lambda p, x: lax.scan(lambda x, own: (x + attention()(own, x) / 8, None), x, p)[0]  # noqa: E731
    small_fn, small = pruned(fn, params, TOKENS, sparsity=5 / 6)
    assert (small["q"].shape, small["k"].shape) == ((3, 6, 4), (3, 6, 2))
    for layer, columns in enumerate(small_fn.kept["q"][2]):
        np.testing.assert_array_equal(small["q"][layer], params["q"][layer][:, columns])
    js.save_shrunk(tmp_path / "f", small_fn, small)
    assert_close(js.load_shrunk(tmp_path / "f", fn, params, TOKENS)[0].cut(params), small, 0)


class ResNeXt(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.relu(nn.Conv(self.width, (1,), name="up")(x))
        x = nn.Conv(self.width, (2,), feature_group_count=2, name="grouped")(x)
        return nn.Dense(2, name="down")(nn.relu(nn.BatchNorm(not train)(x)))


@pytest.fixture(scope="module")
def resnext():
    variables = init(ResNeXt(8), SIGNAL)
    variables["params"]["down"]["kernel"][0] *= 9
    return variables, *pruned(ResNeXt(8).apply, variables, SIGNAL, sparsity=0.25)


def test_each_group_of_a_convolution_keeps_its_own_strongest_channels(resnext):
    variables, small_fn, small = resnext
    up, grouped, down = (
        np.square(variables["params"][n]["kernel"]) for n in ("up", "grouped", "down")
    )
    read = up.sum((0, 1)).reshape(2, 4) + grouped.reshape(2, 4, 2, 4).sum((0, 3)).T
    written = (grouped.sum((0, 1)) + down.sum(1)).reshape(2, 4)
    np.testing.assert_array_equal(small_fn.kept["params/up/bias"][0], strongest(read, 3))
    _, rows, columns = small_fn.kept["params/grouped/kernel"]
    np.testing.assert_array_equal(columns, strongest(written, 3))
    kernel = variables["params"]["grouped"]["kernel"]
    np.testing.assert_array_equal(small["params"]["grouped"]["kernel"], kernel[:, rows.T, columns])
    assert_close(jax.jit(ResNeXt(6).apply)(small, SIGNAL), small_fn(small, SIGNAL))


def test_reordered_groups_train_and_travel(resnext, tmp_path):
    def training(width):
        return lambda v, x: ResNeXt(width).apply(v, x, train=True, mutable="batch_stats")

    variables, *saved = resnext
    js.save_shrunk(tmp_path / "f", *saved)
    small_fn, small = js.load_shrunk(tmp_path / "f", ResNeXt(8).apply, variables, SIGNAL)
    assert_close(small_fn.adapt(training(8))(small, SIGNAL), jax.jit(training(6))(small, SIGNAL))
    assert_close(jax.jit(small_fn.cut)(variables), small, 0)


def test_a_grouped_first_layer_loses_outputs_in_each_group():
    model = nn.Sequential([nn.Conv(8, (2,), feature_group_count=2), nn.relu, nn.Dense(2)])
    small = pruned(model.apply, init(model, SIGNAL), SIGNAL, sparsity=0.5)[1]
    assert shapes(small)["params/layers_0/kernel"] == (2, 2, 4)


MLP = weights(up=(4, 8), down=(8, 2), shared=(4,), square=(2, 2))
TIES = {
    "a shared scale": lambda p, h: h * p["shared"][None, None],
    "a mean over the groups": lambda p, h: h - h.mean(1, keepdims=True),
    "a product over the groups": lambda p, h: jnp.einsum("bgc,gh->bhc", h, p["square"]) + h,
    "an exchange of groups": lambda p, h: h * h[:, ::-1],
    "all pairs of groups": lambda p, h: jnp.sin(h[:, :, None] * h[:, None]).sum(1),
    "the halves of a gate": lambda p, h: h * h[:, :1],
}


@pytest.mark.parametrize("name", TIES)
def test_groups_that_the_program_ties_together_are_not_reordered(name):
    def through(tie):
        return lambda p, x: (
            tie(p, jnp.cos(x @ p["up"]).reshape(-1, 2, 4)).reshape(-1, 8) @ p["down"]
        )

    masks, x = {"down": drop(MLP["down"], 0, [1, 6])}, SIGNAL[0]
    assert shrunk(through(TIES[name]), MLP, masks, x)[1]["up"].shape == (4, 8)
    small_fn, small = js.shrink(through(lambda p, h: jnp.sin(h)), MLP, masks, x)
    assert small["up"].shape == (4, 6)
    with pytest.raises(ValueError, match=r"needs entries|reordered channels"):
        jax.eval_shape(small_fn.adapt(through(TIES[name])), small, x)


EXPERTS, CHOICES = weights(up=(3, 4, 8), down=(3, 8, 4)), np.array([0, 0, 1, 2, 2])
DISPATCHES = {
    "every expert": lambda x, w, ids: jnp.einsum("...ti,...io->...to", x, w),
    "gather": lambda x, w, ids: jnp.einsum("ti,tio->to", x, w[ids]),
    "ragged": lambda x, w, ids: lax.ragged_dot(x, w, jnp.bincount(ids, length=3)),
}


@pytest.mark.parametrize("name", DISPATCHES)
def test_each_expert_keeps_its_own_strongest_hidden_units(name):
    product = DISPATCHES[name]
    fn = lambda p, x, ids: product(jnp.cos(product(x, p["up"], ids)), p["down"], ids)  # noqa: E731
    small_fn, small = pruned(fn, EXPERTS, normal(5, 4), CHOICES, sparsity=0.5)
    assert shapes(small) == {"up": (3, 4, 4), "down": (3, 4, 4)}
    norms = np.square(EXPERTS["up"]).sum(1) + np.square(EXPERTS["down"]).sum(2)
    np.testing.assert_array_equal(small_fn.kept["up"][2].ravel(), strongest(norms, 4) % 8)


def two_choices(p, x, ids, middle=jnp.cos, second=lambda ids: ids):
    hidden = middle(jnp.einsum("ti,tkio->tko", x, p["up"][ids]) + p["bias"][ids])
    return jnp.einsum("tki,tkio->to", hidden, p["down"][second(ids)])


@pytest.mark.parametrize(
    ("options", "is_own"),
    [
        ({}, True),
        ({"second": lambda ids: 2 - ids}, False),
        ({"middle": lambda h: h - h.mean(0, keepdims=True)}, False),
        ({"middle": lambda h: h * h[:, ::-1]}, False),
    ],
    ids=["one router", "two routers", "tokens mixed", "choices mixed"],
)
def test_experts_share_one_ranking_if_units_pass_from_one_to_another(options, is_own):
    params, ids = {**EXPERTS, "bias": normal(3, 8)}, np.stack([CHOICES, CHOICES[::-1]], 1)
    fn = lambda *args: two_choices(*args, **options)  # noqa: E731
    small_fn, _ = pruned(fn, params, normal(5, 4), ids, sparsity=0.5)
    assert small_fn.kept["up"][2].shape == ((3, 4) if is_own else (4,))


def test_a_state_that_meets_another_expert_in_each_turn_is_not_reordered():
    def fn(p, x, ids):
        def turn(h, own):
            y = jnp.einsum("ti,tio->to", h, p["down"][own])
            return jnp.einsum("ti,tio->to", x, p["up"][own]), y

        return lax.scan(turn, jnp.zeros((5, 8)), ids)[1]

    small_fn, _ = pruned(fn, EXPERTS, normal(5, 4), np.stack([CHOICES, 2 - CHOICES]), sparsity=0.5)
    assert small_fn.kept["up"][2].shape == (4,)


def test_a_head_mask_of_ones_lets_each_layer_lose_other_heads():
    def fn(p, x):
        for own, ones in zip(p, jnp.ones((2, 2)), strict=True):
            x += attention(lambda *qkv, m=ones: built_in(*qkv) * m[None, None, :, None])(own, x)
        return x

    params = [weights(q=(6, 4), k=(6, 4), v=(6, 4), out=(4, 6)) for _ in range(2)]
    params[0]["v"][:, :2] *= 9
    params[1]["v"][:, 2:] *= 9
    small_fn, _ = pruned(fn, params, TOKENS, sparsity=0.5)
    assert not small_fn.report.obstacles
    assert [small_fn.kept[f"{layer}/q"][1].tolist() for layer in (0, 1)] == [[0, 1], [2, 3]]
