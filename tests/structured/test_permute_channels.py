import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.core.paths import flatten
from jaxsparse.models.architectures import gpt2
from jaxsparse.structured import permute
from tests.structured.architectures import random_network
from tests.structured.helper import ResNet, assert_close, init, normal, quietly, weights

X, TWO_FOUR = normal(3, 4), js.NM(2, 4)
DEEP = weights(a=(4, 8), b=(8, 8), c=(8, 8))


def deep(p, x, middle=jnp.cos):
    return middle(jnp.cos(x @ p["a"]) @ p["b"]) @ p["c"]


def kept(kernel):
    """The magnitude that 2:4 keeps of a `(..., inputs, outputs)` kernel."""
    groups = np.abs(np.asarray(kernel)).reshape(-1, 4, kernel.shape[-1])
    return np.sort(groups, axis=1)[:, 2:].sum()


def permuted(fn, params, *args, **options):
    """`permute_channels`, checked against the original. Also returns the paths that changed."""
    new = js.permute_channels(fn, params, *args, pattern=TWO_FOUR, **options)
    compiled = jax.jit(fn)
    assert_close(compiled(new, *args), compiled(params, *args))
    before, after = flatten(params), flatten(new)
    return new, [path for path in before if not np.array_equal(before[path], after[path])]


def test_each_layer_gets_the_order_that_is_best_for_it():
    new, _ = permuted(deep, DEEP, X)
    for name in "bc":
        best = DEEP[name][np.asarray(js.find_permutation(np.abs(DEEP[name]), TWO_FOUR))]
        assert kept(new[name]) == pytest.approx(kept(best))
        assert kept(new[name]) > kept(DEEP[name])


@pytest.mark.slow
def test_a_resnet_moves_its_stream_and_its_statistics():
    x = normal(2, 4, 4, 2)
    variables = init(ResNet(), x)
    new, changed = permuted(ResNet().apply, variables, x)
    assert "batch_stats/BatchNorm_2/var" in changed

    def total(variables):
        return sum(kept(variables["params"][f"Conv_{k}"]["kernel"]) for k in (1, 3))

    assert total(new) > total(variables)


def test_a_transformer_moves_its_stream_through_layer_norm_and_tied_embeddings():
    model, ids = gpt2.GPT2(gpt2.Config(11, 8, 8, 1, 2, 2, 8, 8)), np.array([[1, 5, 2]])
    variables = init(model, ids)
    new, changed = permuted(model.apply, variables, ids)
    assert changed == list(flatten(variables))
    for path, kernel in flatten(new).items():
        if path.endswith("c_proj/kernel"):
            assert kept(kernel) > kept(flatten(variables)[path])


def test_a_branch_that_starts_inside_a_group():
    params = weights(a=(4, 2), b=(4, 12), c=(14, 8))
    fn = lambda p, x: jnp.cos(jnp.hstack([x @ p["a"], x @ p["b"]])) @ p["c"]  # noqa: E731
    new, changed = permuted(fn, params, X)
    assert changed == ["b", "c"]
    assert kept(np.pad(new["c"], [(0, 2), (0, 0)])) > kept(np.pad(params["c"], [(0, 2), (0, 0)]))


@pytest.mark.mostly_slow(keep_every=4)
@pytest.mark.parametrize("seed", range(50, 58))
def test_any_order_of_a_family_leaves_the_function_unchanged(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(permute, "find_permutation", lambda s, *_, **__: rng.permutation(len(s)))
    monkeypatch.setattr(
        permute._Search, "_kept", lambda self, path, orders: orders is not self.orders
    )
    assert quietly(permuted, *random_network(seed))[1]


def test_channels_whose_order_matters_stay():
    with pytest.warns(js.RewriteWarning, match="cumsum at test_permute_channels.py"):
        new, _ = permuted(lambda p, x: deep(p, x, lambda h: jnp.cumsum(h, 1)), DEEP, X)
    np.testing.assert_array_equal(new["c"], DEEP["c"])


def test_channels_that_can_move_only_within_a_part_of_their_layer_are_reported():
    halves = lambda h: jnp.hstack([jnp.sin(h[:, :4]), h[:, 4:]])  # noqa: E731
    with pytest.warns(js.RewriteWarning, match="slice at test_permute_channels.py.*in its part"):
        permuted(lambda p, x: deep(p, x, halves), DEEP, X)


def test_where_and_scores_choose_what_to_gain():
    assert permuted(deep, DEEP, X, where="c")[1] == ["b", "c"]
    assert permuted(deep, DEEP, X, scores={"c": np.ones((8, 8))})[1] == ["a", "b"]


def test_a_closed_over_vector_holds_its_channels_and_is_reported():
    with pytest.warns(js.RewriteWarning, match="test_permute_channels.py.*closed-over"):
        _, changed = permuted(lambda p, x: deep(p, x, lambda h: h * normal(8)), DEEP, X)
    assert changed == ["a", "b"]
    assert "c" in permuted(lambda p, x: deep(p, x, lambda h: h * np.full(8, 2, "f")), DEEP, X)[1]


def test_leaves_that_fn_does_not_use_are_reported():
    with pytest.warns(js.RewriteWarning, match="other_head/bias is not used by fn"):
        permuted(deep, {**DEEP, "other_head": {"bias": normal(8)}}, X)


def test_a_weight_whose_inputs_are_not_known_is_reported():
    fn = lambda p, x: deep(p, x) @ p["kernel"] @ p["kernel"].T  # noqa: E731
    with pytest.warns(js.RewriteWarning, match="kernel has no known inputs"):
        permuted(fn, {**DEEP, "kernel": normal(8, 8)}, X)


def test_it_says_when_nothing_can_move():
    with pytest.warns(js.RewriteWarning, match="(?s)no channels.*fn takes these channels"):
        assert permuted(lambda p, x: x @ p["b"], {"b": DEEP["b"]}, normal(3, 8))[1] == []


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="N:M pattern only"):
        js.permute_channels(deep, DEEP, X, pattern=js.Channel(0.5))
    with pytest.raises(ValueError, match="'c' holds NaN"):
        js.permute_channels(deep, {**DEEP, "c": DEEP["c"] * np.nan}, X, pattern=TWO_FOUR)
    with pytest.raises(ValueError, match="None of the scores would be used: 'b'"):
        js.permute_channels(deep, DEEP, X, pattern=TWO_FOUR, where="c", scores={"b": DEEP["b"]})
