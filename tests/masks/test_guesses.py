"""A layout or a role is worked out from the shapes round it, or the guess is refused or told."""

import numpy as np
import pytest

import jaxsparse as js
from tests.masks.trees import kept, weights

NM, HALF = js.NM(2, 4), js.Unstructured(0.5)


def is_2_4(mask, *axes):
    groups = np.moveaxis(np.asarray(mask), axes, range(-len(axes), 0)).reshape(-1, 4)
    return (groups.sum(1) == 2).all()


@pytest.mark.parametrize(
    ("names", "query", "key", "axis"),
    [
        (("query", "key", "attention_output"), (4, 8, 3), (2, 8, 3), 1),  # Keras's Gemma.
        (("query", "key", "attention_output"), (8, 4, 3), (8, 2, 3), 0),  # Keras's Llama.
        (("q_proj", "k_proj", "o_proj"), (8, 4, 3), (8, 2, 3), 0),
        (("query", "key", "out"), (8, 12, 3), (4, 12, 3), 0),  # Flax's, across two widths.
    ],
)
def test_the_last_projection_shows_where_the_heads_are(names, query, key, axis):
    paths = [f"attention/{name}/kernel" for name in names]
    shapes = query, key, (query[1 - axis], 3, 8)
    masks = js.make_masks(weights(dict(zip(paths, shapes, strict=True))), NM)
    assert is_2_4(masks[paths[0]], axis)
    assert is_2_4(masks[paths[1]], axis)
    assert is_2_4(masks[paths[2]], 0, 1)


def test_erk_shares_among_attention_and_mlp_by_their_true_sides():
    shapes = {"q_proj/w": (16, 4, 4), "k_proj/w": (16, 4, 4), "o_proj/w": (4, 4, 16)}
    rule = js.Rule(js.Unstructured(0.875), spread="erk")
    counts = kept(js.make_masks(weights(shapes | {"up/w": (16, 80)}), rule))
    # 256 of 2,048 stay, in proportion to the sums of the sides: 32, 32, 32 and 96.
    assert counts["up/w"] == 128


GUESSED_SIDES = {
    "heads first": {"query/kernel": (4, 8, 4), "key/kernel": (2, 8, 4)},
    "unusual stack": {"mixer/a": (2, 8, 4)},
    "experts": {"experts.fc1.weight": (2, 4, 4)},
    "upsampling": {"resize.weight": (4, 4, 4, 2), "resize.bias": (4,)},
    "beside transposed": {"q.weight": (4, 4), "q.bias": (4,), "up.weight": (4, 8), "up.bias": (8,)},
    "unusual among PyTorch's": {"mixer.a": (8, 4), "up.weight": (4, 8)},
}


@pytest.mark.parametrize("pattern", [NM, js.Channel(0.5), js.Unstructured(0.5, per_output=True)])
@pytest.mark.parametrize("case", GUESSED_SIDES)
def test_a_pattern_that_needs_the_axes_refuses_a_guess(case, pattern):
    params = weights(GUESSED_SIDES[case])
    path = next(iter(GUESSED_SIDES[case]))
    rule = js.Rule(pattern, js.exact(path))
    with pytest.raises(ValueError, match=f"axes of '{path}'.*trace_registry.*layout="):
        js.prune(params, rule)
    assert next(row for row in js.summary(params).rows if row.path == path).assumed
    assert path in js.make_masks(params, rule, registry=js.Registry().add("**", js.Layout(1, 0)))


def test_a_plain_matrix_is_inputs_by_outputs():
    params = weights({"mixer/a": (8, 4), "up/kernel": (4, 8)})
    assert is_2_4(js.make_masks(params, js.Rule(NM, "a"))["mixer/a"], 0)


GUESSES = {
    "erk": ({"q_proj/kernel": (8, 2, 4), "up/kernel": (8, 8)}, js.Rule(HALF, spread="erk")),
    "stack": ({"q_proj/kernel": (8, 2, 4)}, HALF),
    "lamp": ({"q/kernel": (8, 2, 4)}, js.Rule(HALF, spread="global", score=js.scores.lamp)),
    "unusual stack": ({"mixer/a": (2, 8, 4)}, js.Rule(HALF, "a")),
    "experts in rows": ({"experts.mlp.w1": (8, 4)}, js.Rule(HALF, "w1")),
    "long window": ({"blocks.up.weight": (2, 4, 16)}, HALF),
}


@pytest.mark.parametrize("case", GUESSES)
def test_a_guess_at_how_a_sparsity_is_shared_is_told(case):
    shapes, spec = GUESSES[case]
    path, params = next(iter(shapes)), weights(shapes)
    with pytest.warns(js.PruningWarning, match=f"guess.*'{path}'.*trace_registry.*layout="):
        pruned, _ = js.prune(params, spec)
    assert f"'{path}' (taken for" in str(js.check(pruned, spec))
    assert next(row for row in js.summary(params).rows if row.path == path).assumed
    js.make_masks(params, spec, registry=js.Registry().add("**", js.Layout()))


@pytest.mark.parametrize(
    ("shapes", "spec"),
    [
        ({"c_fc.weight": (4, 8)}, js.Rule(HALF, spread="erk")),
        ({"deconv.weight": (4, 4, 2, 2)}, HALF),
        ({"q_proj/kernel": (8, 2, 4)}, js.Rule(HALF, spread="global")),
        ({"pos_embed": (1, 8, 4)}, js.Rule(HALF, "pos_embed")),
    ],
)
def test_one_that_cannot_is_not(shapes, spec):
    (mask,) = js.make_masks(weights(shapes), spec).values()
    assert np.mean(mask) == 0.5


def test_a_bias_shows_a_stack_on_axis_1():
    params = weights({"Dense_0/kernel": (8, 2, 4), "Dense_0/bias": (4, 2)})
    params["Dense_0/kernel"][:, 0] *= 100
    with pytest.warns(js.PruningWarning, match="in×stack×out"):
        (mask,) = js.make_masks(params, HALF).values()
    assert np.sum(mask, (0, 2)).tolist() == [16, 16]


@pytest.mark.parametrize("path", ["embed/embedding", "embed_tokens.weight"])
def test_an_embedding_is_grouped_along_its_width(path):
    assert is_2_4(js.make_masks(weights({path: (8, 8)}), js.Rule(NM, "embed*"))[path], 1)


def test_a_weight_that_may_be_an_embedding_is_told():
    with pytest.warns(js.PruningWarning, match="'iou_token.weight' .named like an embedding"):
        js.make_masks(weights({"iou_token.weight": (4, 4)}), NM)


def test_heads_and_routers_are_weights_until_they_are_excluded():
    body = ["moe.experts.0.up.weight", "moe.router.classifier.weight", "block.output.weight"]
    params = weights(dict.fromkeys([*body, "lm_head.weight", "params/head/kernel"], (4, 4)))
    assert set(js.make_masks(params, NM)) == set(params)
    assert set(js.make_masks(params, js.Rule(NM, exclude=js.heads))) == set(body)


def test_a_tied_head_may_be_excluded_but_not_one_with_another_name():
    rule, params = js.Rule(NM, exclude=js.heads), weights({"Dense_0/kernel": (4, 4)})
    assert list(js.make_masks(params | weights({"wte.weight": (4, 4)}), rule)) == list(params)
    with pytest.raises(ValueError, match=r"exclude=js\.heads matches no leaf"):
        js.make_masks(params, rule)


def test_check_names_all_that_it_could_not_judge():
    unjudged = {f"q{i}/kernel": np.ones((4, 4), np.int8) for i in range(7)}
    unjudged |= weights({"mixer/a": (4, 4), "stem/kernel": (3, 4)})
    params = unjudged | {"b/kernel": np.zeros((4, 4), "f4"), "ids": np.zeros((1, 4), int)}
    result = js.check(params, NM)
    assert (bool(result), set(result.unchecked)) == (True, set(unjudged))
    assert all(f"\n  {path}: " in str(result) for path in unjudged)
    assert not js.check(params, js.Rule(NM, "b")).unchecked


def test_quantized_weights_are_not_passed_over_or_misranked_in_silence():
    params = weights({"a.weight": (4, 4), "b.scales": (2, 4)}) | {
        "b.qweight": np.ones((4, 4), "i4")
    }
    with pytest.warns(js.PruningWarning, match="'b.qweight' .int32, not floating"):
        assert list(js.make_masks(params, js.Rule(HALF, "**"))) == ["a.weight"]
    params = {"a.weight": np.ones((4, 4), "float8_e4m3fn")} | weights({"a.weight_scale": (4, 1)})
    js.make_masks(params, NM)
    with pytest.warns(js.PruningWarning, match="without their scales: 'a.weight'"):
        js.make_masks(params, HALF)


@pytest.mark.parametrize("shape", [(8, 2), (2, 8, 2)])
def test_a_layer_that_a_shared_budget_empties_is_told(shape):
    params = weights({"body/kernel": (8, 8), "Dense_0/kernel": shape})
    params["Dense_0/kernel"].reshape(-1, 8, 2)[0] = 0
    with pytest.warns(js.PruningWarning, match="Every weight .* in 'Dense_0/kernel'. ") as caught:
        js.make_masks(params, js.Rule(HALF, spread="global"))
    assert caught[0].filename == __file__


def test_scores_may_be_a_tree_like_the_params():
    params = {"fc": weights({"kernel": (2, 2), "bias": (2,)})}
    scores = {"fc": {"kernel": np.float32([[4, 1], [2, 3]]), "bias": np.ones(2, "f4")}}
    (mask,) = js.make_masks(params, HALF, scores=scores).values()
    assert mask.tolist() == [[True, False], [False, True]]
    with pytest.raises(ValueError, match="scores for 'fc/bias'"):
        js.make_masks(params, HALF, scores={"fc": {"bias": scores["fc"]["bias"]}})
