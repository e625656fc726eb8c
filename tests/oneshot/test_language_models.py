"""The examples, on two tiny checkpoints and their logits, both written by transformers 5.27."""

import codecs
import json
import logging
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxsparse as js
from examples.language_models import checkpoints, prune, text

DATA = Path(__file__).parents[1] / "data" / "language_models"
WORDS = [f"w{index}" for index in range(32)]
SMALL = ["--windows", "4", "--eval-windows", "2", "--length", "12"]


def stored(folder):
    files = folder.glob("model*.safetensors")
    return {k: v for file in files for k, v in safetensors.numpy.load_file(file).items()}


@pytest.fixture
def model(tmp_path):
    folder = shutil.copytree(DATA / "llama", tmp_path / "model")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 8,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS, 80)))
    yield folder
    logging.getLogger("jaxsparse").setLevel(logging.NOTSET)


def run(model, *options):
    prune.main(
        [str(model), str(model.parent / "text.txt"), str(model.parent / "out"), *SMALL, *options]
    )


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_models_give_the_logits_of_transformers_and_save_what_they_read(name, tmp_path):
    source = checkpoints.load(DATA / name)
    with np.load(DATA / "logits.npz") as reference:
        ids, logits = reference["ids"], reference[name]
    np.testing.assert_allclose(jax.jit(source.logits)(source.params, ids), logits, atol=2e-5)

    checkpoints.save(source, source.params, tmp_path)
    for file in (DATA / name).iterdir():
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()


def test_perplexity_is_the_exponential_of_the_mean_loss():
    chances = np.log(np.array([[0.5, 0.25, 0.25], [0.125, 0.75, 0.125], [0.25, 0.25, 0.5]], "f"))
    windows = np.array([[0, 1, 2], [2, 2, 0]])
    expected = (0.25 * 0.125 * 0.5 * 0.25) ** -0.25
    assert text.perplexity(lambda table, ids: table[ids], chances, windows) == pytest.approx(
        expected
    )


def test_the_script_prunes_the_blocks_and_saves_the_original_format(model, capsys):
    run(model, "--pattern", "2:4", "--solver", "Wanda")
    output = model.parent / "out"
    old, new = stored(model), stored(output)
    assert {k: (v.shape, v.dtype) for k, v in new.items()} == {
        k: (v.shape, v.dtype) for k, v in old.items()
    }
    for name, tensor in new.items():
        kept = tensor != 0
        np.testing.assert_array_equal(tensor[kept], old[name][kept])
        assert (kept.reshape(-1, 4).sum(1) == (2 if "_proj" in name else 4)).all()
    assert len(js.load_masks(output / "masks.safetensors")) == 14
    before, after = re.findall(r"Perplexity \w+: ([\d.]+)", capsys.readouterr().out)
    assert before != after


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--windows", "5"], "has 80 tokens, but 7 windows of 12 need 84"),
        (["--length", "129"], "this model takes 2 to 128"),
        (["--pattern", "50"], "For 50%, give 0.5"),
        (["--pattern", "4:2"], "Did you mean"),
        (["--windows", "0"], "above 0"),
        (["--eval-text", "missing.txt"], "missing.txt"),
        (["--encoding", "utf-9"], "unknown encoding"),
    ],
)
def test_the_script_explains_bad_options(model, capsys, options, message):
    with pytest.raises(SystemExit, match=r"1|2"):
        run(model, *options)
    assert message in capsys.readouterr().err
    assert not (model.parent / "out").exists()


def test_the_script_writes_over_nothing(model, capsys):
    with pytest.raises(SystemExit):
        prune.main([str(model), str(model.parent / "text.txt"), str(model), *SMALL])
    assert "already holds something" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "model_type 'bert'"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ({"num_hidden_layers": 3}, "lacks layers.2"),
        ({"num_hidden_layers": 1}, "holds layers.1"),
        ({"quantization_config": {"bits": 8}}, "is quantised"),
        ({"model_type": "gpt2", "tie_word_embeddings": True}, "lacks 'n_positions'"),
        ({"intermediate_size": 4}, "config.json implies"),
    ],
)
def test_a_checkpoint_that_the_models_would_misread_is_refused(model, change, message):
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        checkpoints.load(model)


@pytest.mark.parametrize("name", ["config.json", "model-00001-of-00002.safetensors"])
def test_a_file_that_was_cut_short_is_named(model, name):
    (model / name).write_bytes((model / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name} is (not valid JSON|damaged)"):
        checkpoints.load(model)


def test_other_weight_files_are_left_behind_and_a_chat_template_comes_along(model, tmp_path):
    old = stored(model)
    safetensors.numpy.save_file({k: 2 * v for k, v in old.items()}, model / "model.old.safetensors")
    (model / "chat_template.jinja").write_text("{{ messages }}")
    source = checkpoints.load(model)
    checkpoints.save(source, source.params, tmp_path / "out")
    np.testing.assert_equal(stored(tmp_path / "out"), old)
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == "{{ messages }}"


def test_an_output_that_cannot_be_made_stops_the_script_before_the_work(model, capsys):
    text_file = model.parent / "text.txt"
    with pytest.raises(SystemExit):
        prune.main([str(model), str(text_file), str(text_file / "out"), *SMALL])
    assert "Perplexity" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("café\nau lait\n".encode(), None),
        (codecs.BOM_UTF8 + "café\r\nau lait\r\n".encode(), None),
        ("café\rau lait\r".encode("utf-16"), None),
        ("café\nau lait\n".encode("utf-32"), None),
        ("café\r\nau lait\r\n".encode("cp1252"), "cp1252"),
    ],
)
def test_text_is_the_same_however_it_was_saved(tmp_path, content, encoding):
    (tmp_path / "text").write_bytes(content)
    assert text.read_text(tmp_path / "text", encoding) == "café\nau lait\n"


@pytest.mark.parametrize("content", ["café".encode("cp1252"), "cafe".encode("utf-16-le")])
def test_text_in_an_unnamed_encoding_is_refused(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match="--encoding"):
        text.read_text(tmp_path / "text")
