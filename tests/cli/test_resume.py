"""An interrupted `prune` goes on where it was, and its output says how it was made."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.storage import saved_steps
from tests.cli.helpers import snapshot
from tests.models.helpers import WORDS, copy_encoder, copy_model, edit_config
from tests.models.make_chat_references import MESSAGES, TEMPLATES, write_tokenizer
from tests.recovery.test_resume import stop_after

SMALL = "--windows 6 --length 8 --eval-windows 2"
WANDA = f"--pattern 2:4 --solver wanda --calibrate text.txt --generated 0 {SMALL}"
slow = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    return copy_model("gpt2", tmp_path)


@pytest.fixture
def resumed(run, monkeypatch):
    """Runs a command whole, and again in pieces of about a third, which must give the same."""

    def resumed(command):
        saved = []
        write = saved_steps.write_step
        monkeypatch.setattr(saved_steps, "write_step", lambda *a: saved.append(1) or write(*a))
        run(f"{command} -o whole")
        steps = len(saved)
        for saves in (max(steps // 3, 1), steps // 2):
            stop_after(monkeypatch, saves)
            assert "go on from the progress in out.partial" in run(f"{command} -o out", 130).err
            assert not Path("out").exists()
        assert "Going on from the progress in out.partial" in run(f"{command} -o out").err
        assert snapshot(Path("out")) == snapshot(Path("whole"))
        assert len(saved) == 2 * steps  # No step was computed twice.
        assert not list(Path().glob("*.partial"))
        return runs("out")[-1]

    return resumed


def runs(folder):
    return json.loads(Path(folder, "jaxsparse_pruning.json").read_text())["runs"]


@pytest.mark.filterwarnings("ignore::jaxsparse.PruningWarning")  # A head is a coarse step here.
@pytest.mark.parametrize(
    "options",
    [
        WANDA,
        pytest.param(f"{WANDA} --offload --compress", marks=slow),
        pytest.param(f"--flops 0.7 {SMALL}", marks=slow),
        pytest.param(f"--layers 1 --distill 12 {SMALL}", marks=slow),
    ],
)
def test_an_interrupted_run_ends_with_the_same_bytes(model, resumed, options):
    resumed(f"prune model {options}")


@pytest.mark.slow
@slow
@pytest.mark.filterwarnings("ignore::jaxsparse.PruningWarning")
def test_an_encoder_too_and_its_record_has_no_timing(resumed, tmp_path):
    folder = copy_encoder("classifier", tmp_path)
    lines = np.random.default_rng(0).choice(WORDS, (40, 6))
    Path("lines.txt").write_text("\n".join(map(" ".join, lines)))
    record = resumed(f"prune {folder} --flops 0.7 --calibrate lines.txt")
    assert record["data"] == {"examples": 32, "held_out_examples": 8, "seed": 0}
    assert "agreement" in record["scores"]["pruned"]


def test_the_progress_of_another_run_is_refused_and_kept(model, run, refused, monkeypatch):
    stop_after(monkeypatch, 1)
    run(f"prune model -o out {WANDA}", 130)
    other_model = shutil.copytree(model, "other")
    edit_config(Path(other_model), {"layer_norm_epsilon": 0.1})
    Path("other.txt").write_text("w1 " + Path("text.txt").read_text())
    for command, cause in [
        (f"other {WANDA}", "model"),
        (f"model {WANDA} --calibrate other.txt", "data"),
        (f"model {WANDA} --pattern 50%", "options"),
        (f"model {WANDA} --solver admm", "options"),
        (f"model {WANDA} --exclude c_fc", "options"),
        (f"model {WANDA} --distill 2", "options"),
    ]:
        assert f"differs in its {cause}." in refused(f"prune {command} -o out")
    monkeypatch.setattr("jaxsparse.models.pruning.__version__", "99")
    assert "differs in its version" in refused(f"prune model {WANDA} -o out")


def test_the_record_has_each_recipe_with_its_scores_and_nothing_private(model, run):
    Path("out").mkdir()  # The progress is then kept inside.
    out = run(f"prune model -o out {WANDA} --exclude c_fc").out
    assert not list(Path("out").glob(".*"))
    (first,) = runs("out")
    assert first["recipe"] == {
        "patterns": {repr(js.NM(2, 4)): 6},
        "solver": repr(js.Wanda()),
        "exclude": ["c_fc"],
    }
    assert first["data"]["windows"] == {"given_text": 6}
    assert f"{first['scores']['pruned']['perplexity_on_given_text']:.2f}" in out
    assert "text.txt" not in json.dumps(first)

    model, params = js.models.load("out")
    windows = np.random.default_rng(0).integers(0, 32, (6, 8))
    result = js.models.prune(model, params, windows, pattern=js.NM(1, 4), solver=js.Wanda())
    js.models.save(*result, "again", record=result.record)
    earlier, second = runs("again")
    assert earlier == first
    assert second["scores"]["dense"]["parameters"] == first["scores"]["pruned"]["parameters"]


@slow
def test_a_chat_model_is_pruned_and_scored_on_chats(model, run):
    write_tokenizer(model, TEMPLATES["turns"])
    Path("chats.jsonl").write_text(f"{json.dumps({'messages': MESSAGES})}\n" * 8)
    options = "--pattern 2:4 --solver wanda --calibrate chats.jsonl --windows 6 --length 12"
    out = run(f"prune model -o out {options} --chat").out
    assert "3 windows of chats.jsonl and 3 windows of the dense model's chats" in out
    assert runs("out")[0]["data"]["chat"]
    assert json.loads(run("eval out --text chats.jsonl --length 11 --json").out)["windows"] == 16
