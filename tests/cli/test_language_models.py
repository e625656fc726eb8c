"""`eval`, `generate` and calibrated `prune`, on tiny models."""

import json
import re
import sys

import numpy as np
import pytest
import scipy.special

import jaxsparse as js
from jaxsparse.models.calibration import TextOptions
from tests.models.helpers import IDS, LOGITS, WORDS, copy_model, edit_config, stored

SMALL = "--windows 6 --length 8 --eval-windows 2"


@pytest.fixture
def model(tmp_path):
    return copy_model("llama", tmp_path)


def spelled(ids):
    return " ".join(WORDS[each] for each in np.ravel(ids))


def row(out, title):
    (line,) = (line for line in out.splitlines() if re.match(title, line))
    return [float(cell.replace(",", "")) for cell in re.split(r"  +", line)[1:]]


def perplexity(run, folder, text):
    return json.loads(run(f"eval {folder} --text {text} --length 8 --json").out)["perplexity"]


def test_eval_gives_the_perplexity_of_transformers(model, run, tmp_path):
    (tmp_path / "ids.txt").write_text(spelled(IDS) + " w1")
    chances = scipy.special.log_softmax(LOGITS["llama"][:, :-1], -1)
    losses = -np.take_along_axis(chances, IDS[:, 1:, None], -1)
    command = f"eval model --text ids.txt --length {IDS.shape[1]}"
    assert json.loads(run(f"{command} --json").out) == {
        "perplexity": pytest.approx(np.exp(losses.mean()), rel=1e-4),
        "windows": 2,
        "length": IDS.shape[1],
    }
    assert f"{np.exp(losses[0].mean()):.3f}"[:-1] in run(f"{command} --windows 1").out


def test_calibration_and_distillation_report_what_was_written(model, run, tmp_path):
    options = (
        f"--pattern 2:4 --calibrate text.txt --solver wanda --distill 12 --masks m.npz {SMALL}"
    )
    out = run(f"prune model -o out {options}").out
    old, new = stored(model), stored(tmp_path / "out")
    masks = js.load_masks(tmp_path / "m.npz")
    for name, tensor in new.items():
        assert (tensor.shape, tensor.dtype) == (old[name].shape, old[name].dtype)
        assert ((tensor != 0).reshape(-1, 4).sum(1) == (2 if "_proj" in name else 4)).all()
        np.testing.assert_array_equal(masks.get(name, True), tensor != 0)
    assert "3 windows of text.txt and 3 windows of the dense model's text" in out
    counts = [sum(np.count_nonzero(t.astype("f")) for t in each.values()) for each in (old, new)]
    assert row(out, "Parameters") == [counts[0], counts[1], counts[1]]
    dense, pruned, _ = row(out, "FLOPs per token, in")
    assert dense - pruned == 2 * (counts[0] - counts[1])

    (tmp_path / "unseen.txt").write_text(
        " ".join((tmp_path / "text.txt").read_text().split()[24:40])
    )
    before, _, after = row(out, "Perplexity, 2 unseen windows of text.txt")
    assert before == pytest.approx(perplexity(run, "model", "unseen.txt"), abs=0.01)
    assert after == pytest.approx(perplexity(run, "out", "unseen.txt"), abs=0.01)


def test_offloading_changes_no_weight_and_a_compressed_output_runs(model, run, tmp_path):
    options = (
        f"--pattern 2:4 --calibrate text.txt --generated 0 --solver wanda --exclude o_proj {SMALL}"
    )
    out = run(f"prune model -o out {options}").out
    assert "Pruned 12 tensors to 2:4" in out
    assert "6 windows of text.txt, each" in out
    run(f"prune model -o small --offload --compress {options}")
    run("decompress small -o plain")
    np.testing.assert_equal(stored(tmp_path / "plain"), stored(tmp_path / "out"))
    assert perplexity(run, "small", "text.txt") == perplexity(run, "out", "text.txt")


def test_generate_takes_the_likeliest_tokens_until_the_text_ends(model, run):
    ids = IDS[0]
    likeliest = int(LOGITS["llama"][0, -1].argmax())
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": None}))
    text, summary = run(f"generate model --prompt '{spelled(ids)}' --tokens 3").out.split("\n\n")
    words = [int(number) for number in re.findall(r"\d+", text)]
    assert words[:-2] == [*ids, likeliest]
    assert re.fullmatch(r"3 tokens at [\d.]+ tokens a second, with dense weights.\n", summary)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, likeliest]}))
    text, _ = run(f"generate model --prompt '{spelled(ids)}' --tokens 3").out.split("\n\n")
    assert text.replace(" ", "") == spelled(ids).replace(" ", "")


@pytest.mark.parametrize(
    ("options", "calibration", "held_out"),
    [
        ({}, {None: 32}, {None: 8}),
        ({"text": "text.txt"}, {"text.txt": 8, None: 24}, {"text.txt": 2, None: 8}),
        ({"text": "text.txt", "generated": 0}, {"text.txt": 8}, {"text.txt": 2}),
        ({"eval_text": "text.txt", "windows": 3}, {None: 3}, {"text.txt": 8}),
    ],
)
def test_the_model_writes_what_the_files_lack(model, monkeypatch, options, calibration, held_out):
    def numbered(model, params, count, length, **_):
        return 100 + np.arange(count * length).reshape(count, length)

    monkeypatch.setattr("jaxsparse.models.calibration.sample_windows", numbered)
    options = {k: model.parent / v if isinstance(v, str) else v for k, v in options.items()}
    text = TextOptions(length=8, **options).gather(*js.models.load(model, host=True), False, False)
    for found, expected in [(text.calibration, calibration), (text.held_out, held_out)]:
        assert {path and path.name: len(ids) for path, ids in found.items()} == expected
    windows = np.concatenate([text.batches()[:, 0], *text.held_out.values()])
    assert len(np.unique(windows, axis=0)) == len(windows)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prune model -o out", "one of the arguments --pattern --flops is required"),
        ("prune model -o out --pattern 2:4 --flops 0.5", "not allowed with"),
        ("prune model -o out --flops 50", "such as 0.5 or 50%"),
        ("prune model -o out --flops 0.1", "10.0% of the blocks' FLOPs is out of reach"),
        ("prune model -o out --flops 0.5 --compress", "--compress goes with --pattern"),
        ("prune model -o out --pattern 2:4 --uniform", "--uniform goes with --flops"),
        ("prune model -o out --pattern 2:4 --seed 0", "no effect without --calibrate"),
        ("prune model -o out --pattern 2:4 --distill 0", "above 0"),
        ("prune model -o out --pattern 2:4 --distill 1 --offload", "does not go with --distill"),
        ("prune model -o out --pattern 2:4 --calibrate --generated 0", "beside a file"),
        ("prune model -o out --pattern 2:4 --calibrate missing.txt", "missing.txt: No such file"),
        ("prune model -o out --pattern 2:4 --calibrate --eval-text no.txt", "no.txt: No such file"),
        ("prune model -o out --pattern 2:4 --calibrate text.txt", "has 80 tokens"),
        (
            "prune model -o out --pattern 2:4 --calibrate text.txt --length 8 --windows 20",
            "need 96",
        ),
        ("prune model -o out --pattern 2:4 --calibrate --length 129", "takes 2 to 128"),
        ("prune model -o out --pattern 2:4 --calibrate --where mlpp", "matches no tensor"),
        ("prune model -o model --pattern 2:4 --calibrate", "never overwritten"),
        ("prune model -o text.txt/out --pattern 2:4 --calibrate", "a folder is needed"),
        ("prune text.txt -o out --pattern 2:4 --calibrate", "Name the model's folder"),
        ("eval ./no/such/model --text text.txt", "neither a folder nor a name"),
        ("eval model --text model/model-00001-of-00002.safetensors", "not utf-8 text"),
        ("generate model --prompt w1 --tokens 128", "more than the 128"),
        ("generate model --prompt w1 --dense --dtype int8", "Give one of them"),
        ("generate model --prompt w1 --temperature nan", "0 or more"),
    ],
)
def test_mistakes_come_before_the_work(model, refused, line, message):
    assert message in refused(line)


def test_another_kind_of_model_is_pointed_to_python(model, refused):
    edit_config(model, {"model_type": "gemma"})
    assert "js.one_shot" in refused("prune model -o out --pattern 2:4 --calibrate")


@pytest.mark.filterwarnings("default")
def test_generate_runs_sparse_weights_to_the_same_text(model, run, monkeypatch):
    monkeypatch.setattr(sys.modules["jaxsparse.sparse.accelerate"], "is_slower", lambda *_: False)
    run("prune model -o out --pattern 50% --compress")
    sparse, dense = (
        run(f"generate out --prompt 'w3 w4' --tokens 6 {flag}").out.split("\n\n")
        for flag in ("", "--dense")
    )
    assert sparse[0] == dense[0]
    assert "15 sparse weights" in sparse[1]
    assert "dense weights" in dense[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:distill raised the loss")  # Two steps are too few.
@pytest.mark.parametrize(("name", "options"), [("llama", "--uniform"), ("gpt2", "--distill 2")])
def test_a_model_with_fewer_flops_is_written_with_its_sizes_and_runs(name, options, run, tmp_path):
    model = copy_model(name, tmp_path)
    text = f"--calibrate text.txt --generated 0 {SMALL}"
    out = run(f"prune model -o out --flops 0.7 {options} {text}").out
    dense, *_, small = row(out, "FLOPs per token, in")
    assert 0.4 * dense < small <= 0.7 * dense
    old, new = (sum(t.size for t in stored(each).values()) for each in (model, tmp_path / "out"))
    assert row(out, "Parameters")[0] - row(out, "Parameters")[-1] == old - new

    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert ("jaxsparse_blocks" in config) == (name == "gpt2")
    (tmp_path / "unseen.txt").write_text(
        " ".join((tmp_path / "text.txt").read_text().split()[48:64])
    )
    assert row(out, "Perplexity")[-1] == pytest.approx(
        perplexity(run, "out", "unseen.txt"), abs=0.01
    )
    assert "with dense weights" in run("generate out --prompt w3 --tokens 2").out


def test_a_lone_head_keeps_its_size(run, tmp_path):
    model, params = js.models.load(copy_model("gpt2", tmp_path), host=True)
    for attention in (params[block]["attn"] for block in ("h.0", "h.1")):
        attention["c_attn"] = {k: v[..., :12] for k, v in attention["c_attn"].items()}
        attention["c_proj"]["kernel"] = attention["c_proj"]["kernel"][:4]
    js.models.save(model, params, tmp_path / "lone")
    out = run(f"prune lone -o out --flops 0.7 --calibrate text.txt --generated 0 {SMALL}").out
    assert "Heads left in each block: 1\n" in out
    assert js.models.load(tmp_path / "out")[1]["h.0"]["attn"]["c_proj"]["kernel"].shape == (4, 8)
