import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js
from jaxsparse.core.paths import flatten
from jaxsparse.models.architectures import gpt2, llama
from tests.structured.helper import (
    Block,
    ResNet,
    assert_close,
    init,
    normal,
    quietly,
    randomized,
    shapes,
    shrunk,
    weights,
)

X, TOKENS, IMAGES = normal(3, 4), normal(2, 5, 6), normal(2, 4, 4, 2)
DEEP = weights(a=(4, 20), b=(20, 10), c=(10, 2))


def deep(p, x):
    return jnp.cos(jnp.cos(x @ p["a"]) @ p["b"]) @ p["c"]


def kept(mask, axis):
    """The positions along an axis that have anything left."""
    mask = np.moveaxis(np.asarray(mask), axis, 0)
    return np.flatnonzero(mask.reshape(len(mask), -1).any(1)).tolist()


def halved(model, x, **options):
    variables = init(model, x)
    masks = js.channel_masks(model.apply, variables, x, sparsity=0.5, **options)
    return shapes(shrunk(model.apply, variables, masks, x)[1])


def test_a_channel_is_ranked_by_all_its_weights():
    masks = js.channel_masks(deep, DEEP, X, sparsity=0.3)
    norms = np.square(DEEP["a"]).sum(0) + np.square(DEEP["b"]).sum(1)
    assert kept(masks["a"], 1) == kept(masks["b"], 0) == sorted(np.argsort(norms)[6:])
    assert (len(kept(masks["a"], 0)), len(kept(masks["c"], 1))) == (4, 2)


def test_ties_keep_the_lower_index_and_scores_replace_weights():
    ones = jax.tree.map(np.ones_like, DEEP)
    assert kept(js.channel_masks(deep, ones, X, sparsity=0.5)["c"], 0) == [0, 1, 2, 3, 4]
    scores = {"c": np.arange(20.0).reshape(10, 2)}
    assert kept(js.channel_masks(deep, ones, X, sparsity=0.5, scores=scores)["c"], 0) == [
        5,
        6,
        7,
        8,
        9,
    ]


@pytest.mark.parametrize(
    ("sparsity", "multiple_of", "widths"),
    [
        (0, 1, [20, 10]),
        (0.25, 1, [15, 8]),
        (1, 1, [1, 1]),
        (0.25, 8, [16, 8]),
        (0.5, 8, [8, 8]),
        (0.9, 16, [16, 10]),
        (0, 8, [20, 10]),
    ],
)
def test_counts(sparsity, multiple_of, widths):
    mask = quietly(js.channel_masks, deep, DEEP, X, sparsity=sparsity, multiple_of=multiple_of)["b"]
    assert [len(kept(mask, 0)), len(kept(mask, 1))] == widths


def test_a_head_goes_from_query_key_value_and_out_together():
    model = nn.MultiHeadDotProductAttention(2, qkv_features=8)
    variables = init(model, TOKENS)
    variables["params"]["value"]["kernel"][:, 1] *= 9
    masks = js.channel_masks(model.apply, variables, TOKENS, sparsity=0.5)
    assert len(masks) == 4
    for name, axis in [("query", 1), ("key", 1), ("value", 1), ("out", 0)]:
        mask = np.moveaxis(np.asarray(masks[f"params/{name}/kernel"]), axis, 0)
        assert mask[1].all()
        assert not mask[0].any()


def test_a_transformer_block_loses_heads_and_hidden_units_but_not_its_stream():
    assert halved(Block(), TOKENS) == shapes(init(Block(2, 8), TOKENS))


def test_rounding_counts_the_features_of_a_head():
    # Heads have four features, so 3 of 6 round to 4.
    assert halved(Block(6, 20), TOKENS, multiple_of=8) == shapes(init(Block(4, 8), TOKENS))


def test_gpt2_with_its_fused_projection():
    def model(heads, hidden):
        return gpt2.GPT2(gpt2.Config(11, 8, 6, 1, heads, heads, 2, hidden))

    ids = np.array([[1, 5, 2], [7, 0, 3]])
    assert halved(model(4, 12), ids) == shapes(init(model(2, 6), ids))


def test_llama_with_rotary_positions_and_grouped_queries():
    def model(key_heads, hidden):
        return llama.Llama(llama.Config(11, 8, 6, 1, 2 * key_heads, key_heads, 4, hidden, (1, 0.1)))

    ids = np.array([[1, 5, 2], [7, 0, 3]])
    assert halved(model(4, 12), ids) == shapes(init(model(2, 6), ids))


def test_a_residual_stream_is_one_group():
    variables = init(ResNet(), IMAGES)
    masks = js.channel_masks(ResNet().apply, variables, IMAGES, sparsity=0.5)
    stream = [kept(masks[f"params/Conv_{k}/kernel"], axis) for k, axis in enumerate([3, 2, 3, 2])]
    assert len(stream[0]) == 4
    assert stream == [stream[0]] * 4
    assert all(path.endswith("kernel") for path in masks)


class Mobile(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        x = nn.GroupNorm(None, 2)(nn.Conv(self.width, (1, 1))(x))
        x = nn.relu6(nn.Conv(self.width, (3, 3), feature_group_count=self.width)(x))
        x *= nn.sigmoid(nn.Dense(self.width)(nn.Dense(self.width // 2)(x.mean((1, 2)))))[
            :, None, None
        ]
        x = nn.ConvTranspose(self.width, (2, 2), (2, 2))(x)
        x = nn.Conv(self.width, (3, 3), feature_group_count=self.width // 2)(x)
        return nn.Dense(3)(nn.avg_pool(x, (4, 4), (4, 4)).reshape(len(x), -1))


class Stacked(nn.Module):
    heads: int
    hidden: int

    @nn.compact
    def __call__(self, x):
        scan = nn.scan(
            lambda block, x, _: (block(x), None),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
        )
        return scan(nn.remat(Block)(self.heads, self.hidden), x, None)[0]


class Recurrent(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.RNN(nn.OptimizedLSTMCell(self.width))(x)[:, -1])


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize(
    ("large", "small", "x"),
    [
        (Mobile(8), Mobile(4), IMAGES),
        (Stacked(4, 8), Stacked(2, 4), TOKENS),
        (Recurrent(8), Recurrent(4), TOKENS),
    ],
    ids=["depthwise, grouped and transposed", "scanned", "LSTM"],
)
def test_it_gives_the_model_written_small(large, small, x):
    assert halved(large, x) == shapes(init(small, x))


def test_grouped_queries_go_with_their_key_and_value():
    params = weights(q=(6, 16), k=(6, 8), v=(6, 8), out=(16, 6))

    def fn(p, x):
        q, k, v = ((x @ p[name]).reshape(*x.shape[:2], -1, 2) for name in "qkv")
        k, v = jnp.repeat(k, 2, axis=2), jnp.repeat(v, 2, axis=2)
        return jax.nn.dot_product_attention(q, k, v).reshape(*x.shape[:2], -1) @ p["out"]

    _, small = shrunk(fn, params, js.channel_masks(fn, params, TOKENS, sparsity=0.5), TOKENS)
    assert shapes(small) == {"q": (6, 8), "k": (6, 4), "v": (6, 4), "out": (8, 6)}


def test_the_halves_of_a_gated_mlp_go_together():
    params = weights(both=(4, 12), down=(6, 2))
    fn = lambda p, x: jax.nn.glu(x @ p["both"]) @ p["down"]  # noqa: E731
    masks = js.channel_masks(fn, params, X, sparsity=0.5)
    units = kept(masks["down"], 0)
    assert len(units) == 3
    assert kept(masks["both"], 1) == units + [unit + 6 for unit in units]


def nnx_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, use_running_average=True, rngs=rngs)
    return nnx.Sequential(*layers, nnx.relu, nnx.Linear(8, 2, rngs=rngs))


def libraries():
    haiku = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([8, 2])(x)))
    yield haiku.apply, jax.eval_shape(haiku.init, jax.random.key(0), X)
    yield (
        lambda m, x: jax.vmap(m)(x),
        eqx.filter_eval_shape(eqx.nn.MLP, 4, 2, 8, 1, key=jax.random.key(0)),
    )
    yield lambda m, x: m(x), nnx.eval_shape(nnx_model)


def test_haiku_equinox_and_nnx():
    for fn, abstract in libraries():
        params = randomized(abstract)
        masks = js.channel_masks(fn, params, X, sparsity=0.5)
        small_fn, small = js.shrink(fn, params, masks, X)
        assert type(small) is type(params)
        assert flatten(small).keys() == flatten(params).keys()
        assert {size for shape in shapes(small).values() for size in shape} == {2, 4}
        assert_close(small_fn(small, X), fn(js.apply_masks(params, masks), X))


def test_where_names_the_producers_and_exclude_protects_a_leaf():
    assert list(js.channel_masks(deep, DEEP, X, sparsity=0.5, where="b")) == ["b", "c"]
    assert list(js.channel_masks(deep, DEEP, X, sparsity=0.5, exclude="c")) == ["a", "b"]
    assert list(js.channel_masks(deep, DEEP, X, sparsity=0.5, exclude=[])) == ["a", "b", "c"]
    assert js.channel_groups(deep, DEEP, X, exclude=())[0].obstacles == ()
    registry = js.Registry().exclude("a")
    assert list(js.channel_masks(deep, DEEP, X, sparsity=0.5, registry=registry)) == ["b", "c"]


def test_an_embedding_is_narrowed_only_on_request():
    params = {"words": {"embedding": normal(9, 6)}, **weights(a=(6, 4), b=(4, 2))}
    fn = lambda p, ids: jnp.cos(jnp.take(p["words"]["embedding"], ids, 0) @ p["a"]) @ p["b"]  # noqa: E731
    ids = np.array([1, 8])
    assert list(js.channel_masks(fn, params, ids, sparsity=0.5)) == ["a", "b"]
    masks = js.channel_masks(fn, params, ids, sparsity=0.5, where="words")
    assert shrunk(fn, params, masks, ids)[1]["words"]["embedding"].shape == (9, 3)


def test_channel_groups_says_why_a_group_is_left():
    abstract = jax.eval_shape(Block().init, jax.random.key(0), TOKENS)
    groups = js.channel_groups(Block().apply, abstract, TOKENS)
    assert [(g.size, g.width, bool(g.obstacles)) for g in groups] == [
        (4, 4, False),
        (6, 1, True),
        (16, 1, False),
    ]
    assert "4 × 4 channels of params/attn/query/kernel" in str(groups[0])
    assert any("LayerNorm_0" in o.place and "mixes" in o.reason for o in groups[1].obstacles)


def test_a_closed_over_weight_is_reported():
    with pytest.warns(js.RewriteWarning, match="10 channels of b: left whole.*closed-over"):
        masks = js.channel_masks(
            lambda p, x: deep({**p, "c": DEEP["c"]}, x), {k: DEEP[k] for k in "ab"}, X, sparsity=0.5
        )
    assert len(kept(masks["b"], 1)) == 10


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sparsity": 80}, ValueError, "give 0.8"),
        ({"sparsity": "half"}, TypeError, "must be a fraction"),
        ({"multiple_of": 0}, ValueError, "1 or more"),
        ({"where": "d"}, ValueError, "matches no leaf"),
        ({"exclude": "d"}, ValueError, "matches no leaf"),
        ({"where": "c"}, ValueError, "(?s)no channels.*of c: left whole, as fn returns"),
        ({"exclude": "b"}, ValueError, "b is excluded"),
        ({"scores": {"a": np.ones(3)}}, ValueError, "has shape"),
        ({"scores": {"a": np.full((4, 20), np.nan)}}, ValueError, "'a' holds NaN"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        js.channel_masks(deep, DEEP, X, **{"sparsity": 0.5, **options})
