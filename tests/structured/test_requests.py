"""What `channel_masks` can be asked for, and what it says when it does less."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxsparse as js
from tests.structured.helper import Block, drop, init, normal, quietly, randomized, weights

X = normal(3, 4)
DEEP = weights(a=(4, 20), b=(20, 10), c=(10, 2))
HERE = r"at test_requests\.py:\d+"


def deep(p, x, middle=jnp.cos, change=lambda w: w):
    return jnp.cos(middle(x @ change(p["a"])) @ p["b"]) @ p["c"]


def widths(mask):
    return int(mask.any(1).sum()), int(mask.any(0).sum())


@pytest.mark.parametrize(
    ("sparsity", "expected"),
    [({"a": 0.25, "b": 0.5}, (15, 5)), ({"b": 0.2}, (20, 8)), ({"a": 0, "**": 0.3}, (20, 7))],
)
def test_each_selector_has_its_sparsity(sparsity, expected):
    assert widths(js.channel_masks(deep, DEEP, X, sparsity=sparsity)["b"]) == expected


def test_weights_that_share_channels_get_the_smallest_sparsity():
    tokens = normal(2, 5, 6)
    params = init(Block(), tokens)
    with pytest.warns(js.RewriteWarning, match="query/kernel has the sparsity 0.5, but.*has 0.25"):
        masks = js.channel_masks(Block().apply, params, tokens, sparsity={"query": 0.5, "**": 0.25})
    assert masks["params/attn/query/kernel"].mean() == 0.75


def test_a_prior_stays_pruned_and_counts_toward_the_sparsity():
    norms = np.square(DEEP["b"]).sum(0) + np.square(DEEP["c"]).sum(1)
    order = np.argsort(norms)
    prior = {"c": drop(DEEP["c"], 0, order[-2:]), "a": normal(4, 20, seed=3) > 0}
    masks = js.channel_masks(deep, DEEP, X, sparsity={"b": 0.5}, prior=prior)
    assert np.flatnonzero(masks["c"].any(1)).tolist() == sorted(order[3:-2])
    np.testing.assert_array_equal(masks["a"], prior["a"])
    again = js.channel_masks(deep, DEEP, X, sparsity={"b": 0.2}, prior=masks)
    jax.tree.map(np.testing.assert_array_equal, again, masks)


def test_entries_that_a_prior_prunes_add_nothing_to_a_norm():
    params = {"a": np.float32([[9, 2], [1, 2]]), "b": np.ones((2, 1), "f")}
    fn, prior = lambda p, x: jnp.cos(x @ p["a"]) @ p["b"], {"a": params["a"] < 9}
    masks = js.channel_masks(fn, params, X[:, :2], sparsity=0.5, prior=prior)
    assert masks["b"].tolist() == [[False], [True]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": {}}, "prunes nothing"),
        ({"sparsity": {"a": 50}}, r"sparsity\['a'\].*give 0.5"),
        ({"sparsity": {"d": 0.5}}, "matches no leaf"),
        ({"sparsity": {"**": 0.5, "a": 0.1}}, "narrower selector first"),
        ({"sparsity": 0.5, "prior": {"a": np.ones(3, bool)}}, "prior mask.*has shape"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        js.channel_masks(deep, DEEP, X, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 0.04}, "10 channels of b: a sparsity of 0.04 rounds to none"),
        ({"sparsity": 0.1, "multiple_of": 10}, "20 channels of a: .*none.*multiple_of=10"),
        ({"sparsity": 1}, "1 of 20 stay, which is the fewest that can"),
        ({"sparsity": {"a": 0.5, "c": 0.5}}, "2 channels of c: left whole, as fn returns"),
        ({"sparsity": 0.5, "where": ["a", "c"]}, "2 channels of c: left whole, as fn returns"),
    ],
)
def test_a_request_that_cannot_be_met_is_reported(options, message):
    with pytest.warns(js.RewriteWarning, match=message):
        js.channel_masks(deep, DEEP, X, **options)


def shuffled(x):
    return x[:, np.random.default_rng(0).permutation(x.shape[1])]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"middle": jax.nn.standardize}, f"reduce_sum {HERE}.* mixes the channels"),
        ({"middle": lambda h: jnp.fft.fft(h).real}, f"fft {HERE}.* is not known"),
        ({"middle": lambda h: h.ravel().cumsum().reshape(h.shape)}, f"cumsum {HERE}.* position"),
        ({"change": lambda w: shuffled(jnp.asarray(w))}, f"gather {HERE}.* position"),
        ({"change": lambda w: jnp.exp(w)}, f"exp {HERE}.* masked entries are not zero"),
    ],
)
def test_a_hidden_layer_that_stays_whole_is_reported_with_the_cause(options, reason):
    with pytest.warns(js.RewriteWarning, match=f"20 channels of a: left whole, as {reason}"):
        masks = js.channel_masks(lambda p, x: deep(p, x, **options), DEEP, X, sparsity=0.5)
    assert widths(masks["b"]) == (20, 5)


def test_a_weight_that_is_flattened_and_restored_loses_rows_and_columns():
    fn = lambda p, x: deep({**p, "b": jnp.ravel(p["b"]).reshape(20, 10)}, x)  # noqa: E731
    masks, plain = (js.channel_masks(f, DEEP, X, sparsity=0.5) for f in (fn, deep))
    jax.tree.map(np.testing.assert_array_equal, masks, plain)


def test_channels_that_are_ranked_in_parts_say_where_they_are_split():
    fn = lambda p, x: deep(p, x, lambda h: jnp.hstack([jnp.sin(h[:, :5]), h[:, 5:]]))  # noqa: E731
    first, second, *_ = js.channel_groups(fn, DEEP, X)
    assert (first.size, second.size) == (5, 15)
    assert "split from the others by slice at test_requests.py" in str(first)


@pytest.mark.parametrize(
    ("fn", "masked", "reason"),
    [
        (deep, ("a", 1), f"cos {HERE}.* may make them non-zero"),
        (lambda p, x: deep(p, x, lambda h: h.cumsum(1)), ("a", 1), f"cumsum {HERE}.* position"),
        (lambda p, x: deep(p, x, change=lambda w: w[::-1]), ("a", 0), f"rev {HERE}.* position"),
        (deep, ("c", 1), "fn returns them"),
    ],
)
def test_shrink_says_what_needs_a_masked_channel(fn, masked, reason):
    path, axis = masked
    with pytest.warns(js.RewriteWarning, match=f"{path} keeps 1 masked channels .*, as {reason}"):
        js.shrink(fn, DEEP, {path: drop(DEEP[path], axis, [1])}, X)


def test_shrink_says_that_scanned_layers_keep_equally_many():
    params, mask = weights(up=(2, 4, 6), down=(2, 6, 4)), np.ones((2, 6, 4), bool)
    mask[0, :3] = mask[1, 5:] = False
    fn = lambda p, x: lax.scan(lambda x, w: (jnp.cos(x @ w["up"]) @ w["down"], None), x, p)[0]  # noqa: E731
    report = js.shrink(fn, params, {"down": mask}, X)[0].report
    assert "down keeps 2 channels on axis 1 that only some of its layers mask" in str(report)


ADAPTED = {"up": weights(w=(4, 8), bias=(8,), a=(4, 2), b=(2, 8)), **weights(down=(8, 2))}


def adapted(p, x):
    w, bias, a, b = map(p["up"].get, ("w", "bias", "a", "b"))
    return jnp.cos(x @ w + bias[None] + 0.5 * (x @ a @ b)) @ p["down"]


@pytest.mark.parametrize(
    ("options", "rank"),
    [
        ({"sparsity": 0.5}, 2),
        ({"sparsity": 0.5, "where": "up"}, 2),
        ({"sparsity": {"**": 0.5}}, 2),
        ({"sparsity": 0.5, "where": ["up", "a"]}, 1),
        ({"sparsity": {"a": 0.5, "**": 0.5}}, 1),
    ],
)
def test_the_rank_of_a_lora_goes_only_on_request(options, rank):
    assert widths(js.channel_masks(adapted, ADAPTED, X, **options)["up/b"]) == (rank, 4)


def test_the_lora_of_nnx_keeps_its_rank_and_a_factored_layer_does_not():
    lora = randomized(nnx.eval_shape(lambda: nnx.LoRA(4, 2, 3, rngs=nnx.Rngs(0))))
    assert "rank of a LoRA" in str(js.channel_groups(lambda m, x: m(x), lora, X)[0])
    factored = nn.Sequential([nn.Dense(2, use_bias=False), nn.Dense(3)])
    assert not js.channel_groups(factored.apply, init(factored, X), X)[0].obstacles


def test_a_linear_residual_branch_is_no_lora():
    def fn(p, x):
        h = x @ p["w"]
        return h + h @ p["a"] @ p["b"]

    masks = quietly(js.channel_masks, fn, weights(w=(4, 4), a=(4, 2), b=(2, 4)), X, sparsity=0.5)
    assert widths(masks["b"]) == (1, 4)
