"""`jaxsparse prune` for encoders."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

import jaxsparse as js
from tests.cli.helpers import keep_largest
from tests.models.helpers import ENCODERS, WORDS, copy_encoder, stored
from tests.recovery.test_distill import sgd_with_rates


@pytest.fixture
def reviews(tmp_path):
    """The tiny classifier in `model`, and labelled examples in `reviews.csv`."""
    copy_encoder("classifier", tmp_path)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, 6)) for _ in range(100)]
    rows = [f"{text},{index % 2}" for index, text in enumerate(texts)]
    (tmp_path / "reviews.csv").write_text("\n".join(["text,label", *rows]))
    return texts


@pytest.mark.slow
def test_flops_prints_the_agreement_of_the_model_that_it_wrote(run, reviews, tmp_path):
    (tmp_path / "others.txt").write_text("\n".join(reviews[:30]))
    out = run("prune model -o small --flops 0.2 --calibrate reviews.csv --eval-text others.txt").out
    assert "Calibrated on 70 examples" in out
    assert "`jaxsparse export` writes them as ONNX" in out

    classes = []
    for folder in ("model", "small"):
        model, params = js.models.load(tmp_path / folder)
        logits = model.outputs(params, model.tokenize(reviews[:30]))
        classes.append(np.asarray(logits).argmax(-1))
    share, agreement = re.search(r"pruned +(\S+)% .* ms +(\S+)%", out).groups()
    assert 17 <= float(share) <= 20
    assert float(agreement) == pytest.approx(100 * np.mean(classes[0] == classes[1]), abs=0.05)


@pytest.mark.slow
def test_layers_and_uniform_give_an_ordinary_config(run, reviews, tmp_path):
    options = "--layers 2 --flops 0.45 --uniform --distill 2"
    out = run(f"prune model -o small {options} --calibrate reviews.csv").out
    config = json.loads((tmp_path / "small" / "config.json").read_text())
    assert (config["n_layers"], config["n_heads"]) == (2, 4)
    assert config["hidden_dim"] < 32
    assert "jaxsparse_blocks" not in config
    assert "Only jaxsparse" not in out
    assert 42 <= float(re.search(r"distilled +(\S+)%", out)[1]) <= 45
    assert "accuracy" in out


@pytest.mark.slow
def test_a_pattern_spares_the_head(run, reviews, tmp_path):
    out = run("prune model -o sparse --pattern 2:4 --calibrate reviews.csv --solver wanda").out
    assert "Pruned 18 tensors to 2:4." in out
    model, params = js.models.load(tmp_path / "sparse")
    assert js.check(params, js.Rule(js.NM(2, 4), exclude=model.head))
    assert all(params[name]["kernel"].all() for name in model.head)


@pytest.mark.parametrize(
    "name", ["classifier", "cross-encoder", "embedder", "roberta", "tagger", "xlm-roberta"]
)
def test_check_takes_the_weights_that_python_prunes(run, tmp_path, name):
    model, params = js.models.load(ENCODERS / name, host=True)
    rule = js.Rule(js.NM(2, 4), exclude=model.head)
    js.models.save(model, js.prune(params, rule)[0], tmp_path / "sparse")
    count = 6 * model.config.depth
    assert f"OK: {count} of {count} tensors" in run("check sparse --pattern 2:4").out


@pytest.mark.slow
def test_selected_tensors_that_the_model_does_not_use(run, refused, tmp_path):
    folder = copy_encoder("embedder", tmp_path)
    dense = stored(folder) | {"cls.predictions.transform.dense.weight": np.ones((4, 4), "f")}
    safetensors.numpy.save_file(dense, folder / "model.safetensors")
    lines = np.random.default_rng(0).choice(WORDS, (100, 6))
    (tmp_path / "lines.txt").write_text("\n".join(map(" ".join, lines)))
    prune = "prune model -o out --solver wanda --calibrate lines.txt"
    assert "does not use" in refused(f"{prune} --pattern 2:4 --where pooler")

    selection = "--pattern 2:4 --where pooler layer.0.intermediate"
    out = run(f"{prune} {selection}").out
    assert "by magnitude, as the model does not use them: pooler.dense.weight" in out
    assert "Left out, as the model does not use them: cls.predictions" in out
    expected = keep_largest(dense["pooler.dense.weight"], 2, 4, axis=1)
    np.testing.assert_array_equal(stored(tmp_path / "out")["pooler.dense.weight"], expected)
    assert "OK: 2 of 2 tensors" in run(f"check out {selection}").out


def diverge_from(monkeypatch, first_bad):
    """Gives the command's distillation a rate that is far too high from this update on."""
    optimizer = sgd_with_rates(1e-4, 1e3, lambda count: count >= first_bad)

    def distill(*args, rate, **options):
        return js.distill(*args, optimizer=optimizer, **options)

    monkeypatch.setattr("jaxsparse.models.pruning.distill_model", distill)


@pytest.mark.slow
@pytest.mark.filterwarnings("default::RuntimeWarning")
def test_a_late_divergence_is_told_without_advice_for_python(run, reviews, tmp_path, monkeypatch):
    diverge_from(monkeypatch, 2)
    options = "--pattern 2:4 --where layer.0.ffn --solver wanda --distill 3"
    err = run(f"prune model -o small {options} --calibrate reviews.csv").err
    assert err.count("warning:") == 1
    assert err.endswith("it returns the weights that it had after 2 steps.\n")
    (record,) = json.loads((tmp_path / "small" / "jaxsparse_pruning.json").read_text())["runs"]
    assert (record["recipe"]["distill"], record["recipe"]["distill_kept_step"]) == (3, 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("default::RuntimeWarning")
def test_the_record_and_the_card_say_only_what_happened(run, reviews, tmp_path, monkeypatch):
    diverge_from(monkeypatch, 0)
    (tmp_path / "model" / "README.md").write_text("# Model")
    options = "--layers 1 --pattern 2:4 --solver wanda --distill 2 --seed 3"
    _, out, err = run(f"prune model -o small {options} --calibrate reviews.csv")
    assert err.count("warning:") == err.count("Distillation did not lower the loss") == 1
    assert "distilled" not in (tmp_path / "small" / "README.md").read_text()
    (record,) = json.loads((tmp_path / "small" / "jaxsparse_pruning.json").read_text())["runs"]
    assert "Pruned 6 tensors" in out
    assert record["recipe"]["patterns"] == {repr(js.NM(2, 4)): 6}
    assert "distill" not in record["recipe"]
    assert list(record["scores"]) == ["dense", "pruned"]
    assert record["data"]["seed"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--flops 0.5", "Give them as --calibrate FILE"),
        ("--flops 0.5 --calibrate reviews.csv --windows 4", "--windows is for language models"),
        ("--layers 2 --calibrate reviews.csv --where ffn", "Prune twice"),
        ("--layers 2 --calibrate reviews.csv --uniform", "--uniform goes with --flops"),
        ("--flops 0.5 --calibrate reviews.csv --pair-column second", "no field 'second'"),
        ("--calibrate reviews.csv", "Give --pattern, --flops or --layers"),
    ],
)
def test_mistakes_are_refused(refused, reviews, options, message):
    assert message in refused(f"prune model -o small {options}")
