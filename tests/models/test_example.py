"""The example's command line."""

import re
from pathlib import Path

import pytest

import jaxsparse as js
from examples.language_models import prune
from tests.models.helpers import copy_model, stored


@pytest.fixture
def model(tmp_path):
    return copy_model("llama", tmp_path)


@pytest.mark.slow
def test_the_script_prunes_the_blocks_and_saves_the_original_format(model, capsys):
    text = model.parent / "text.txt"
    output = model.parent / "out"
    prune.main([str(model), str(text), str(output), "--pattern", "2:4", "--length", "12"])
    old, new = stored(model), stored(output)
    assert {k: (v.shape, v.dtype) for k, v in new.items()} == {
        k: (v.shape, v.dtype) for k, v in old.items()
    }
    for name, tensor in new.items():
        kept = tensor != 0
        assert (kept.reshape(-1, 4).sum(1) == (2 if "_proj" in name else 4)).all()
    assert len(js.load_masks(output / "masks.safetensors")) == 14
    before, after = capsys.readouterr().out.split()[-2:]
    assert float(before) != float(after)


def test_the_script_writes_over_nothing(model, capsys):
    with pytest.raises(SystemExit):
        prune.main([str(model), str(model.parent / "text.txt"), str(model)])
    assert "already holds something" in capsys.readouterr().err


def test_an_output_that_cannot_be_made_stops_the_script_before_the_work(model, capsys, monkeypatch):
    monkeypatch.setattr(js.models, "load", lambda _: pytest.fail("The work has begun."))
    text = model.parent / "text.txt"
    with pytest.raises(SystemExit):
        prune.main([str(model), str(text), str(text / "out")])
    assert f"Cannot write to {text / 'out'}" in capsys.readouterr().err


@pytest.mark.slow
def test_the_example_of_the_manual_runs_on_a_tiny_model(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "language-models.md").read_text("utf-8")
    (code,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    copy_model("gpt2", tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(code.replace("distilbert/distilgpt2", "model").replace("calibration.txt", "text.txt"), {})
    assert js.check(js.models.load("sparse")[1], js.NM(2, 4))
