"""`compare`, against scikit-learn and SciPy on the outputs of one batch in the examples' order."""

import itertools

import jax
import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import accuracy_score
from sklearn.metrics.pairwise import paired_cosine_distances

import jaxsparse as js
from jaxsparse.core.paths import map_leaves
from jaxsparse.models import Example, compare, latency, metrics
from tests.models.helpers import ENCODERS, WORDS, copy_encoder, edit_config

RNG = np.random.default_rng(0)
TEXTS = [" ".join(RNG.choice(WORDS, length)) for length in RNG.integers(1, 12, 30)]
PAIRS = TEXTS[7:] + TEXTS[:7]
SCORES = RNG.integers(0, 6, len(TEXTS))
SCORED = [Example(*texts, score=score) for *texts, score in zip(TEXTS, PAIRS, SCORES, strict=True)]
compiled = jax.jit(js.models.Encoder.outputs, static_argnums=0)


def outputs(model, params, *texts):
    return np.asarray(compiled(model, params, model.tokenize(*texts)))


def two_models(folder):
    """A model whose classes are about equally likely, and a noisy copy."""
    model, params = js.models.load(folder, host=True)
    rng = np.random.default_rng(1)
    noisy = jax.tree.map(lambda leaf: leaf * rng.normal(1, 0.1, leaf.shape).astype("f"), params)
    both = {"first": (model, params), "noisy": (model, noisy)}
    for _, each in both.values():
        if model.task == "classification":
            layer = each[model.head[-1]]
            layer["bias"] = layer["bias"] - outputs(model, each, TEXTS).mean(axis=0)
    return both


def cosines(rows, others):
    return 1 - paired_cosine_distances(rows, others)


def test_classes_are_matched_by_name(tmp_path):
    models = two_models(ENCODERS / "roberta")
    first, noisy = (outputs(*each, TEXTS).argmax(-1) for each in models.values())
    model, params = models["noisy"]
    folder = copy_encoder("roberta", tmp_path)
    edit_config(folder, {"id2label": {"0": "YES", "1": "NO", "2": "MAYBE"}})
    turned = map_leaves(lambda path, w: np.roll(w, 1, -1) if model.head[-1] in path else w, params)
    models["turned"] = (js.models.load(folder, host=True)[0], turned)
    labels = [-1, *SCORES[1:] % 3]

    table = compare(models, [Example(t, label=c) for t, c in zip(TEXTS, labels, strict=True)])
    assert 0.4 < accuracy_score(first, noisy) < 1
    for name in ("noisy", "turned"):
        assert table.models[name]["agreement"] == accuracy_score(first, noisy)
        assert table.models[name]["accuracy"] == accuracy_score(labels[1:], noisy[1:])
    assert table.models["first"]["bytes"] == sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    assert "Only 29 of the examples" in str(table)


@pytest.mark.slow
def test_multiple_labels_agree_if_all_do(tmp_path):
    folder = copy_encoder("classifier", tmp_path)
    edit_config(folder, {"problem_type": "multi_label_classification"})
    models = two_models(folder)
    first, noisy = (outputs(*each, TEXTS) > 0 for each in models.values())
    assert compare(models, TEXTS).models["noisy"]["agreement"] == accuracy_score(first, noisy) < 1


def test_padding_does_not_count_as_tokens():
    models = two_models(ENCODERS / "tagger")
    real = models["first"][0].tokenize(TEXTS)["attention_mask"] == 1
    first, noisy = (outputs(*each, TEXTS).argmax(-1)[real] for each in models.values())
    assert compare(models, TEXTS).models["noisy"]["agreement"] == accuracy_score(first, noisy) < 1


@pytest.mark.slow
def test_a_cross_encoder_is_judged_by_ranks():
    models = two_models(ENCODERS / "cross-encoder")
    first, noisy = (outputs(*each, TEXTS, PAIRS)[:, 0] for each in models.values())
    found = compare(models, SCORED).models["noisy"]
    assert found["rank_correlation"] == pytest.approx(spearmanr(first, noisy).statistic)
    assert found["spearman"] == pytest.approx(spearmanr(noisy, SCORES).statistic)


def test_single_texts_are_scored_only_by_a_regression_model(tmp_path):
    folder = copy_encoder("cross-encoder", tmp_path)
    model, _ = js.models.load(folder, host=True)
    singles = [Example(text, score=score) for text, score in zip(TEXTS, SCORES, strict=True)]
    with pytest.raises(ValueError, match=r"score is for a pair.*--pair-column"):
        metrics.against_answers(model, singles)

    edit_config(folder, {"problem_type": "regression"})
    spearman, count = metrics.against_answers(model, singles)["spearman"]
    own = metrics.Predictions(model, singles, [], -SCORES[:, None])
    assert (spearman(own, own), count) == (pytest.approx(-1), len(TEXTS))


def test_the_placeholders_that_shrink_leaves_of_a_branch_are_taken():
    model, params = js.models.load(ENCODERS / "classifier", host=True)
    block = model.block_params(params, 1)
    block.up.update(kernel=np.ones((1, 1), "f"), bias=np.ones(1, "f"))
    block.down["kernel"] = np.ones((1, 1), "f")
    found = compare({"small": (model, params)}, TEXTS[:2]).models["small"]
    assert found["bytes"] == sum(leaf.nbytes for leaf in jax.tree.leaves(params)) - 3 * 4


def test_embedders_of_other_sizes_have_ranks_but_no_cosine():
    models = two_models(ENCODERS / "embedder")
    models["other"] = js.models.load(ENCODERS / "xlm-roberta")
    texts = {name: outputs(*each, TEXTS) for name, each in models.items()}
    similar = {name: cosines(rows, np.roll(rows, -7, axis=0)) for name, rows in texts.items()}

    table = compare(models, SCORED)
    mean_cosine = cosines(texts["first"], texts["noisy"]).mean()
    assert table.models["noisy"]["cosine"] == pytest.approx(mean_cosine, abs=1e-6)
    assert table.models["other"]["cosine"] is None
    assert "No cosine for other: its embeddings have" in str(table)
    for name, found in table.models.items():
        ranks = spearmanr(similar["first"], similar[name]).statistic
        assert found["rank_correlation"] == pytest.approx(ranks, abs=1e-3)
        assert found["spearman"] == pytest.approx(spearmanr(similar[name], SCORES)[0], abs=1e-3)


def test_a_bad_label_costs_only_the_accuracy():
    models = {"dense": js.models.load(ENCODERS / "classifier", host=True)}
    table = compare(models, [Example("w1", label="neutral"), "w2 " * 50])
    assert "accuracy" not in table.models["dense"]
    assert table.models["dense"]["truncated"] == 1
    assert "Truncated 1 example to 32 tokens." in table.notes
    assert 'example 0 has the label "neutral"' in table.notes[-1]


def test_models_take_turns_and_each_call_counts_with_its_best_time(monkeypatch):
    order = []
    now = [0.0]
    monkeypatch.setattr(latency.time, "perf_counter", lambda: now[0])

    def call(name, *seconds):
        durations = itertools.cycle(seconds)

        def run():
            order.append(name)
            now[0] += next(durations)
            return len(order)

        return run

    calls = {"a": [call("a0", 0.5, 0.25), call("a1", 0.125, 1)], "b": [call("b0", 0.5)]}
    assert latency.time_in_turn(calls) == {"a": ([1, 3], 0.375), "b": ([2], 0.5)}
    assert order == ["a0", "b0", "a1"] * 2
