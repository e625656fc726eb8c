"""The example's command line."""

import logging
import re
from pathlib import Path

import numpy as np
import pytest

import jaxsparse as js
from examples.language_models import prune
from tests.models.helpers import copy_model, stored

SMALL = ["--windows", "4", "--eval-windows", "2", "--length", "12"]


@pytest.fixture
def model(tmp_path):
    yield copy_model("llama", tmp_path)
    logging.getLogger("jaxsparse").setLevel(logging.NOTSET)


def run(model, *options):
    prune.main(
        [str(model), str(model.parent / "text.txt"), str(model.parent / "out"), *SMALL, *options]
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


def test_an_output_that_cannot_be_made_stops_the_script_before_the_work(model, capsys):
    text_file = model.parent / "text.txt"
    with pytest.raises(SystemExit):
        prune.main([str(model), str(text_file), str(text_file / "out"), *SMALL])
    assert "Perplexity" not in capsys.readouterr().out


def test_the_example_of_the_manual_runs_on_a_tiny_model(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "language-models.md").read_text("utf-8")
    (code,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    copy_model("gpt2", tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(code.replace("distilbert/distilgpt2", "model").replace("test.txt", "text.txt"), {})
    assert js.check(js.models.load("sparse")[1], js.NM(2, 4))
