"""`eval` of several models, of encoders, and with `--dtype`."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special
import scipy.stats

import jaxsparse as js
from jaxsparse.models.completion import accelerated
from tests.models.helpers import ENCODERS, WORDS, copy_model, edit_config, edit_tokenizer, stored

TEXT = "--text text.txt --length 8 --windows 3"


@pytest.fixture(autouse=True)
def _always_sparse(monkeypatch):
    monkeypatch.setattr("jaxsparse.sparse.packer.why_slower", lambda *_: None)


def perplexity_of(logits, windows):
    chances = scipy.special.log_softmax(logits[:, :-1], -1)
    return np.exp(-np.take_along_axis(chances, windows[:, 1:, None], -1).mean())


@pytest.mark.parametrize("family", ["gpt2", pytest.param("llama", marks=pytest.mark.slow)])
def test_language_models_get_perplexity_and_kl_divergence(run, tmp_path, family):
    model, dense = js.models.load(copy_model(family, tmp_path))
    rng = np.random.default_rng(0)
    share = 0.5 if family == "llama" else 0.02  # So few zeros need no sparse kernel.
    pruned = jax.tree.map(lambda leaf: np.asarray(leaf) * (rng.random(leaf.shape) > share), dense)
    js.models.save(model, pruned, tmp_path / "sparse")
    _, sparse = js.models.load(tmp_path / "sparse")
    windows = model.read_windows(tmp_path / "text.txt", 3, 8)
    logits = [np.asarray(jax.jit(model.logits)(each, windows)) for each in (dense, sparse)]
    chances = [scipy.special.softmax(each[:, :-1], -1) for each in logits]
    divergence = scipy.stats.entropy(*chances, axis=-1).mean()

    first, second = json.loads(run(f"eval model sparse {TEXT} --json").out)
    assert (first["model"], first["kl_divergence"]) == ("model", 0)
    assert second["kl_divergence"] == pytest.approx(divergence, rel=1e-3)
    assert second["perplexity"] == pytest.approx(perplexity_of(logits[1], windows), rel=1e-4)
    files = (tmp_path / "sparse").glob("*.safetensors")
    assert second["bytes"] == sum(file.stat().st_size for file in files)
    assert "latency_ms" in second

    if family == "llama":
        lines = run(f"eval model sparse {TEXT} --offload").out.splitlines()
        assert lines[2].split()[2:4] == ["-", f"{divergence:.4f}"]
        assert "No latency for sparse: its weights are offloaded." in lines


@pytest.mark.slow
def test_dtype_scores_what_generate_runs(run, tmp_path):
    folder = copy_model("gpt2", tmp_path)
    shutil.copytree(folder, tmp_path / "copy")
    model, params = js.models.load(folder, host=True)
    windows = model.read_windows(tmp_path / "text.txt", 3, 8)
    decoder = accelerated(model, params, "int8")
    decode = jax.jit(decoder.decode)
    cache = model.empty_cache(3, 8)
    steps = []
    for position in range(8):
        logits, cache = decode(decoder.params, windows[:, position, None], cache, position)
        steps.append(logits)
    expected = pytest.approx(perplexity_of(np.stack(steps, 1), windows), rel=1e-5)

    assert js.models.perplexity(model.logits, params, windows) != expected
    assert json.loads(run(f"eval model {TEXT} --dtype int8 --json").out)["perplexity"] == expected
    _, copy = json.loads(run(f"eval model copy {TEXT} --dtype int8 --json").out)
    assert copy["perplexity"] == expected


@pytest.mark.slow
def test_large_models_with_other_vocabulary_sizes_get_no_divergence(run, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxsparse.models.checkpoints.is_large", lambda *models: len(models) > 1)
    padded = shutil.copytree(copy_model("gpt2", tmp_path), tmp_path / "padded")
    tensors = stored(padded)
    table = np.pad(tensors["transformer.wte.weight"], ((0, 8), (0, 0)))
    tensors["transformer.wte.weight"] = table
    safetensors.numpy.save_file(tensors, padded / "model.safetensors")
    edit_config(padded, {"vocab_size": len(table)})

    first, second = json.loads(run(f"eval model padded {TEXT} --json").out)
    assert second["kl_divergence"] is None
    assert "No KL divergence for padded: its vocabulary has another size." in second["notes"]
    assert second["perplexity"] > first["perplexity"]  # The new tokens take some probability.
    assert None not in (first["latency_ms"], second["latency_ms"])


def test_other_tokens_are_refused(refused, tmp_path):
    other = shutil.copytree(copy_model("gpt2", tmp_path), tmp_path / "other")
    vocab = {word: index for index, word in enumerate(reversed(WORDS))}
    edit_tokenizer(other, {"model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"}})
    assert "other splits the text into other tokens" in refused(f"eval model other {TEXT}")


@pytest.fixture
def encoders(tmp_path):
    for name in ("classifier", "roberta", "embedder"):
        shutil.copytree(ENCODERS / name, tmp_path / name)
    (tmp_path / "data.csv").write_text("Review;Label\nw1 w2;positive\nw1 w2;negative\nw3;?\n")


def test_a_classifier_with_other_labels_has_empty_cells(run, encoders, tmp_path):
    data = "--text data.csv --column review --examples 2"
    lines = run(f"eval classifier roberta {data}").out.splitlines()
    assert lines[0].split() == ["model", "bytes", "latency", "agreement", "accuracy"]
    assert lines[1].split()[-2:] == ["100.0%", "50.0%"]
    assert lines[2].split()[-2:] == ["-", "-"]
    assert lines[-1].startswith("No agreement or accuracy for roberta: its labels are no, maybe")

    alone = json.loads(run(f"eval classifier {data} --json").out)
    assert (alone["accuracy"], alone["examples"]) == (0.5, 2)
    assert alone["bytes"] == (tmp_path / "classifier" / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("classifier embedder", "embedder is an embedder, but classifier is a classifier"),
        ("model classifier", "classifier is a classifier, but model is a language model"),
        ("classifier classifier/", "named twice"),
        ("classifier --dtype int8", "--dtype is for language models"),
        ("classifier --windows 2", "give --examples"),
        ("model --examples 2", "give --windows"),
    ],
)
def test_mistakes(refused, encoders, tmp_path, line, cause):
    copy_model("gpt2", tmp_path)
    assert cause in refused(f"eval {line} --text text.txt")


@pytest.mark.slow
def test_pair_column_gives_a_cross_encoder_its_second_text(run, tmp_path):
    firsts, seconds, scores = WORDS[:8], WORDS[8:16], np.arange(8)
    rows = map("{}\t{}\t{}\n".format, firsts, seconds, scores)
    (tmp_path / "pairs.tsv").write_text("a\tb\tscore\n" + "".join(rows))
    folder = shutil.copytree(ENCODERS / "cross-encoder", tmp_path / "model")
    model, params = js.models.load(folder, host=True)
    logits = jax.jit(model.outputs)(params, model.tokenize(firsts, seconds))[:, 0]
    found = json.loads(run("eval model --text pairs.tsv --column a --pair-column b --json").out)
    assert found["spearman"] == pytest.approx(scipy.stats.spearmanr(logits, scores).statistic)
