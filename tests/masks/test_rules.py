"""Which leaves a spec takes, how they are scored, and how they share a sparsity."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxsparse as js
from tests.masks.trees import kept, model, weights
from tests.patterns import oracles

HALF, NM = js.Unstructured(0.5), js.NM(2, 4)
KEY = jax.random.key(0)


@functools.cache
def _jitted(spec):
    return jax.jit(lambda params, **arrays: js.make_masks(params, spec, **arrays))


@pytest.fixture(params=["eager", "jit"], scope="module")
def make_masks(request):
    """An eager call on a CPU ranks in NumPy, so it says nothing about the compiled search."""
    if request.param == "eager":
        return js.make_masks
    return lambda params, spec, **arrays: _jitted(spec)(params, **arrays)


def test_where_takes_embeddings_and_unknown_names_but_no_non_weights():
    paths = ["Dense_0/kernel", "Dense_1/kernel", "Embed_0/embedding", "mixer/a"]
    assert list(js.make_masks(model(), js.Rule(HALF, where="**"))) == paths


def test_the_first_rule_has_a_leaf_and_an_excluded_one_falls_through():
    spec = [js.Rule(js.NM(1, 4), where=["Dense_*", "mixer"], exclude="Dense_1"), HALF]
    masks = js.make_masks(model(), spec)
    assert kept(masks) == {"Dense_0/kernel": 8, "Dense_1/kernel": 16, "mixer/a": 8}


def test_a_rule_that_earlier_ones_leave_nothing_is_reported():
    with pytest.warns(js.PruningWarning, match="where='Dense_1'.*no effect"):
        js.make_masks(model(), [HALF, js.Rule(NM, where="Dense_1")])
    with pytest.warns(js.PruningWarning, match="NM.*no effect.*prior="):
        js.make_masks(model(), [HALF, NM])
    assert len(js.make_masks(model(), [js.Rule(NM, where="kernel"), HALF])) == 2


def test_a_model_whose_weights_mostly_have_unknown_names_is_reported():
    params = weights({"router/kernel": (8, 4), "experts/up_proj": (8, 128, 128)})
    with pytest.warns(js.PruningWarning, match="32 weights.*131,072 dense: 'experts/up_proj'"):
        js.make_masks(params, NM)
    for rule in (js.Rule(NM, exclude="experts"), js.Rule(NM, where="router")):
        assert list(js.make_masks(params, rule)) == ["router/kernel"]


def test_n_of_m_runs_along_a_convolutions_inputs(make_masks):
    kernel = np.broadcast_to(np.float32([1, 2, 3, 4])[:, None], (1, 1, 4, 4))
    mask = make_masks({"Conv_0": {"kernel": kernel}}, NM)["Conv_0/kernel"]
    assert_array_equal(mask[0, 0].T, [[0, 0, 1, 1]] * 4)


def test_awkward_shapes_are_pruned_or_reported():
    params = weights({"a/kernel": (6, 2), "stem/kernel": (3, 3, 3, 8)})
    with pytest.warns(js.PruningWarning, match="'stem/kernel'.*only 3 inputs") as caught:
        masks = js.make_masks(params, NM)
    assert caught[0].filename == __file__
    assert list(masks) == ["a/kernel"]
    assert np.asarray(masks["a/kernel"][:4]).sum(0).tolist() == [2, 2]
    assert masks["a/kernel"][4:].all()


def test_a_pattern_of_ones_own():
    class Diagonal:
        def mask(self, scores, layout, *, prior=None):
            return jnp.eye(len(scores), dtype=bool)

        def check(self, array, layout):
            return np.count_nonzero(array) <= len(array)

        def applies(self, shape, layout):
            return shape[0] == shape[1]

    params = weights({"a/kernel": (3, 3), "b/kernel": (3, 4)})
    with pytest.warns(js.PruningWarning, match="'b/kernel'.*does not apply"):
        pruned, masks = js.prune(params, Diagonal())
    assert kept(masks) == {"a/kernel": 3}
    assert js.check(pruned, Diagonal())
    assert not js.check(params, Diagonal())


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.filterwarnings("ignore:Every weight of a layer")
@pytest.mark.parametrize("dtypes", [[jnp.bfloat16] * 3, [jnp.float32, jnp.float16, jnp.bfloat16]])
@given(data=st.data(), sparsity=st.sampled_from([0, 0.5, 0.9]))
def test_a_global_ranking_equals_a_sort_of_everything(make_masks, dtypes, data, sparsity):
    shapes = {"Dense_0/kernel": (2, 3, 4), "Dense_1/kernel": (5, 3), "Dense_2/kernel": (5, 3)}
    scores = {
        path: data.draw(oracles.scores(shape, dtype))
        for (path, shape), dtype in zip(shapes.items(), dtypes, strict=True)
    }
    prior = {path: data.draw(oracles.priors(shape)) for path, shape in shapes.items()}
    rule = js.Rule(js.Unstructured(sparsity), spread="global")
    masks = make_masks(weights(shapes), rule, scores=scores, prior=prior)

    def joined(arrays):
        return np.concatenate([np.asarray(each, np.float32).ravel() for each in arrays.values()])

    expected = oracles.top(joined(scores), 54 - round(sparsity * 54), joined(prior) > 0)
    assert_array_equal(joined(masks), expected)


def test_channels_are_ranked_globally_too(make_masks):
    params = {"a/kernel": np.float32([[1, 5, 2]] * 2), "b/kernel": np.float32([[9, 3, 8]])}
    masks = make_masks(params, js.Rule(js.Channel(0.5), spread="global"))
    assert [mask[0].tolist() for mask in masks.values()] == [[0, 1, 0], [1, 0, 1]]


@pytest.mark.parametrize(
    ("sparsity", "expected"),
    [
        (0.9, [58, 29, 18]),  # 105 weights, shared as 60 : 30 : 18.
        (0.5, [329, 165, 12]),  # The last layer is full, and the others share 494 as 60 : 30.
    ],
)
def test_erk_keeps_weights_in_proportion_to_a_layers_sides(make_masks, sparsity, expected):
    small = (2, 6) if sparsity == 0.5 else (3, 15)
    params = weights({"a/kernel": (20, 40), "b/kernel": (10, 20), "c/kernel": small})
    total = sum(each.size for each in params.values())
    counts = list(
        kept(make_masks(params, js.Rule(js.Unstructured(sparsity), spread="erk"))).values()
    )
    assert sum(counts) == total - round(sparsity * total)
    assert counts == expected


def test_erk_treats_each_slice_of_a_stack_as_a_layer(make_masks):
    rule = js.Rule(js.Unstructured(0.8), spread="erk")
    stacked = make_masks(weights({"Dense_0/kernel": (2, 10, 20), "b/kernel": (10, 20)}), rule)
    assert np.asarray(stacked["Dense_0/kernel"]).sum((1, 2)).tolist() == [40, 40]
    assert kept(stacked)["b/kernel"] == 40


@pytest.mark.parametrize("spread", ["uniform", "global", "erk"])
def test_a_prior_stays_pruned_and_counts_toward_the_total(make_masks, spread):
    params = model()
    prior = {path: np.abs(params[path]) < 1 for path in ("Dense_0/kernel", "mixer/a")}
    masks = make_masks(params, js.Rule(js.Unstructured(0.75), spread=spread), prior=prior)
    assert not (masks["Dense_0/kernel"] & ~prior["Dense_0/kernel"]).any()
    assert_array_equal(masks.pop("mixer/a"), prior["mixer/a"])
    assert sum(kept(masks).values()) == 16


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(
    ("sparsity", "expected"),
    [
        (0.9, [40, 43, 22]),  # 105 weights, of which the prior allows two layers just 40 and 22.
        (0.97, [17, 9, 5]),  # 31 weights, shared as 60 : 30 : 18. The prior is not in the way.
        (0.5, [40, 200, 22]),  # Here it has pruned more than is asked.
    ],
)
def test_erk_gives_to_other_layers_what_a_prior_has_pruned(make_masks, sparsity, expected):
    params = weights({"a/kernel": (20, 40), "b/kernel": (10, 20), "c/kernel": (3, 15)})
    prior = {
        "a/kernel": np.arange(800).reshape(20, 40) < 40,
        "c/kernel": np.arange(45).reshape(3, 15) < 22,
    }
    rule = js.Rule(js.Unstructured(sparsity), spread="erk")
    masks = make_masks(params, rule, prior=prior)
    assert list(kept(masks).values()) == expected
    assert js.check(js.apply_masks(params, masks), rule, prior=prior)


def test_what_a_prior_has_pruned_is_shared_in_proportion_to_the_sides():
    params = weights({"a/kernel": (20, 40), "b/kernel": (10, 20), "c/kernel": (3, 15)})
    prior = {"a/kernel": np.arange(800).reshape(20, 40) < 9}
    masks = js.make_masks(params, js.Rule(js.Unstructured(0.9), spread="erk"), prior=prior)
    assert list(kept(masks).values()) == [9, 60, 36]  # 96 weights, shared as 30 : 18.


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("pattern", [js.Channel(0.5), js.Unstructured(0.5, True)], ids=repr)
def test_erk_with_a_prior_counts_units_in_every_slice(make_masks, pattern):
    params = weights({"Dense_0/kernel": (2, 4, 6), "Dense_1/kernel": (4, 6)})
    prior = {"Dense_0/kernel": np.ones((2, 4, 6), bool)}
    prior["Dense_0/kernel"][0, :, 1:] = False
    masks = make_masks(params, js.Rule(pattern, spread="erk"), prior=prior)
    assert sum(kept(masks).values()) == 36


def test_taylor_ranks_weight_times_gradient(make_masks):
    params, grads = model(), weights({"Dense_0/kernel": (8, 4), "Dense_1/kernel": (8, 4)}, seed=1)
    masks = make_masks(params, js.Rule(HALF, score=js.scores.taylor), grads=grads)
    for path, grad in grads.items():
        assert_array_equal(masks[path], oracles.top(np.abs(params[path] * grad), 16))


def test_lamp_follows_its_definition_in_each_slice():
    weight = np.float32([[[1, -3], [2, 0]], [[10, 10], [0, 0]], [[0, 0], [0, 0]]])
    expected = [[[1 / 14, 1], [4 / 13, 0]], [[1, 1 / 2], [0, 0]], [[0, 0], [0, 0]]]
    assert_allclose(js.scores.lamp(weight, layout=js.Layout(stack=0)), expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:Every weight of a layer")
def test_global_lamp_does_not_empty_a_layer_of_small_weights(make_masks):
    params = model()
    params["Dense_1/kernel"] /= 1000
    for score, spared in ((js.scores.magnitude, False), (js.scores.lamp, True)):
        masks = make_masks(params, js.Rule(js.Unstructured(0.9), score=score, spread="global"))
        assert (kept(masks)["Dense_1/kernel"] > 0) == spared


def test_a_random_mask_depends_on_the_key_and_the_path_alone():
    def masks(where, key=KEY):
        return js.make_masks(model(), js.Rule(HALF, where, score=js.scores.random), key=key)

    both = masks("kernel")
    assert_array_equal(masks("Dense_1")["Dense_1/kernel"], both["Dense_1/kernel"])
    assert (both["Dense_0/kernel"] != both["Dense_1/kernel"]).any()
    assert (masks("kernel", jax.random.key(1))["Dense_0/kernel"] != both["Dense_0/kernel"]).any()


def test_ready_scores_override_a_score_of_ones_own(make_masks):
    params = model()
    rule = js.Rule(HALF, score=lambda weight, *, grad, key, layout: -weight)
    masks = make_masks(params, rule, scores={"Dense_1/kernel": params["Dense_1/kernel"]})
    assert_array_equal(masks["Dense_0/kernel"], oracles.top(-params["Dense_0/kernel"], 16))
    assert_array_equal(masks["Dense_1/kernel"], oracles.top(params["Dense_1/kernel"], 16))


def masks_of(*rule, spec=None, params=None, options=None, **rule_options):
    spec = js.Rule(*rule, **rule_options) if spec is None else spec
    return lambda: js.make_masks(params or model(), spec, **(options or {}))


ONES = np.ones((8, 4), np.float32)
NANS = ONES * np.nan


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (masks_of(NM, "Dnese_1"), "where='Dnese_1' matches no leaf.*nearest are 'Dense_1/kernel'"),
        (masks_of(NM, ["Dense_0", "mixxer"]), "where='mixxer'.*'mixer/a'"),
        (masks_of(NM, js.exact(["Dense_0/kernel", "kernel"])), r"exact\(\['kernel'\]\) matches no"),
        (masks_of(NM, exclude="Dense_2"), "exclude='Dense_2' matches no leaf.*'Dense_0/"),
        (masks_of(NM, "bias"), r"'Dense_0/bias' \(not a weight\)"),
        (masks_of(NM, exclude="kernel"), "takes none.*excluded by the rule"),
        (masks_of(NM, params={"a": ONES}), r"takes none.*'a' \(unknown name.*where="),
        (masks_of(spec=[]), "empty list"),
        (masks_of(spec=0.5), "0.5 is not a pattern.*Unstructured"),
        (masks_of(spec=js.NM), "is not a pattern"),
        (lambda: js.Rule(NM, spread="global"), "fixes its own"),
        (lambda: js.Rule(HALF, spread="ERK"), "'uniform', 'global' or 'erk'"),
        (lambda: js.Rule(js.Unstructured(0.5, True), spread="global"), "Choose one"),
        (lambda: js.Rule(HALF, score="lamp"), "js.scores.lamp"),
        (lambda: js.Rule(HALF, score=jnp.abs), r"score\(weight, \*, grad, key, layout\)"),
        (lambda: js.prune(NM, model()), "params are a NM.*weights first"),
        (masks_of(NM, params={"kernel": ONES.astype(np.int8)}), "int8, not floating"),
        (masks_of(NM, options={"key": 0}), "key=0.*jax.random.key"),
        (
            masks_of(NM, score=js.scores.taylor, options={"grads": {"Dense_1/kernel": NANS}}),
            "gradient of 'Dense_1/kernel' holds 32 NaN",
        ),
        (
            masks_of(NM, options={"grads": {"params": model()}}),
            r"rebase\(js.state_dict\(grads\), strip='params'\)",
        ),
        (masks_of(NM, score=js.scores.random), "random needs a random key"),
        (masks_of(NM, score=js.scores.taylor), "taylor needs gradients"),
        (masks_of(NM, score=js.scores.taylor, options={"grads": {"mixer/a": ONES}}), "'Dense_0/"),
        (masks_of(NM, score=lambda w, **_: w[0]), r"shape \(4,\) for 'Dense_0/kernel'"),
        (masks_of(NM, options={"scores": {"mixer/a": ONES}}), "'mixer/a'.*does not prune"),
        (masks_of(NM, options={"scores": {"Dense_0/kernel": ONES.T}}), r"shape \(4, 8\)"),
        (masks_of(NM, options={"prior": {"kernel": ONES > 0}}), "prior mask 'kernel' has no leaf"),
        (masks_of(NM, params={"a/kernel": NANS}), "'a/kernel' holds 32 NaN.*checkpoint"),
        (masks_of(NM, params={"kernel": jax.ShapeDtypeStruct((4, 4), "f4")}), "eval_shape"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
