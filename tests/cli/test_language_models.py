"""`eval`, `generate` and calibrated `prune`, on tiny models."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special
from flax.traverse_util import flatten_dict

import jaxsparse as js
from jaxsparse.models.calibration import TextNeeds, TextOptions, gather_text
from jaxsparse.models.configs import read_module
from jaxsparse.sparse.cpu import library
from tests.models.helpers import IDS, LOGITS, WORDS, copy_model, edit_config, stored

SMALL = "--windows 6 --length 8 --eval-windows 2"
TOO_FEW_STEPS = pytest.mark.filterwarnings("ignore:Distillation did not lower|distill raised")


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
    (model / "README.md").write_text("# Llama")
    out = run(f"prune model -o out {options}").out
    card = (tmp_path / "out" / "README.md").read_text()
    assert "2:4 sparsity, by Wanda, with calibration on 6 windows of 8 tokens. It was then" in card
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


@pytest.mark.slow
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
    data = TextOptions(length=8, **options)
    text = gather_text(
        *js.models.load(model, host=True), data, TextNeeds(32), offload=False, progress=False
    )
    for found, expected in [(text.calibration, calibration), (text.held_out, held_out)]:
        assert {path and path.name: len(ids) for path, ids in found.items()} == expected
    windows = np.concatenate([text.batches()[:, 0], *text.held_out.values()])
    assert len(np.unique(windows, axis=0)) == len(windows)


@pytest.mark.slow
def test_the_report_says_what_chose_the_blocks_and_what_offloading_cost(run, model, monkeypatch):
    text = "--calibrate text.txt --generated 0 --length 8 --windows 6"
    report = run(f"prune model -o shallow --layers 1 {text}").out
    assert "Blocks were chosen on the first 8 tokens of 4 windows." in report

    monkeypatch.setattr("jaxsparse.models.checkpoints.is_large", lambda _: True)
    assert "--no-offload" in run(f"prune model -o sparse --pattern 50% {text}").out
    (record,) = json.loads(Path("sparse/jaxsparse_pruning.json").read_text())["runs"]
    assert "loss" not in record["recipe"]


def test_only_the_calibration_text_of_the_models_own_gets_repeats(model, monkeypatch):
    written = np.arange(12 * 128).reshape(12, 128)
    monkeypatch.setattr("jaxsparse.models.calibration.sample_windows", lambda *_, **__: written)
    loaded = js.models.load(model, host=True)
    for repeats in (False, True):
        text = gather_text(*loaded, None, TextNeeds(8, repeats), offload=False, progress=False)
        assert np.array_equal(text.calibration[None], written[:8]) != repeats
        np.testing.assert_array_equal(text.held_out[None], written[8:])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prune model -o out", "Give --pattern, --flops or --layers"),
        ("prune model -o out --pattern 2:4 --flops 0.5", "not allowed with"),
        ("prune model -o out --flops 50", "such as 0.5 or 50%"),
        ("prune model -o out --flops 0.1", "10.0% of the blocks' FLOPs is out of reach"),
        ("prune model -o out --flops 0.5 --compress", "--compress goes with --pattern"),
        ("prune model -o out --pattern 2:4 --uniform", "--uniform goes with --flops"),
        ("prune model -o out --pattern 2:4 --multiple-of 8", "--multiple-of goes with --flops"),
        ("prune model -o out --flops 0.2 --multiple-of 32", "a smaller --multiple-of"),
        ("prune model -o out --pattern 2:4 --revision v1", "no effect without --calibrate"),
        ("eval model --text text.txt --revision v1", "model is a folder"),
        ("eval model --text text.txt --column body", "it is plain text"),
        ("generate model --prompt caf\udce9", "not valid Unicode at 'caf\\udce9'"),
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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--flops 0.55 --where layers.0.mlp", "remain once all is removed that --where and"),
        ("--flops 0.9 --where up_proj", "leave no head or MLP unit to remove"),
        ("--flops 0.9 --exclude o_proj down_proj", "leave no head or MLP unit to remove"),
    ],
)
def test_what_the_library_refuses_is_no_bug(model, refused, options, message):
    text = "--calibrate text.txt --generated 0 --length 8 --eval-windows 1"
    assert message in refused(f"prune model -o out {options} {text}")


@pytest.mark.parametrize("name", ["JAXSPARSE_NUM_THREADS", "JAXSPARSE_INSTRUCTION_SET"])
def test_a_wrong_setting_of_the_kernels_is_no_bug(model, run, refused, monkeypatch, name):
    if library.problem():
        pytest.skip("the kernels are not built")
    run("prune model -o out --pattern 50% --compress")
    monkeypatch.setattr("jaxsparse.sparse.packer.why_slower", lambda *_: None)
    monkeypatch.setattr(library, "_loaded", None)
    monkeypatch.setenv(name, "many")
    assert name in refused("generate out --prompt w5 --tokens 1 --dtype int8")


def test_another_kind_of_model_is_pointed_to_python(model, refused):
    edit_config(model, {"model_type": "gemma"})
    assert "js.one_shot" in refused("prune model -o out --pattern 2:4 --calibrate")


@pytest.mark.filterwarnings("default")
def test_generate_runs_sparse_weights_to_the_same_text(model, run, monkeypatch):
    monkeypatch.setattr("jaxsparse.sparse.packer.why_slower", lambda *_: None)
    run("prune model -o out --pattern 50% --compress")
    sparse, dense = (
        run(f"generate out --prompt 'w3 w4' --tokens 6 {flag}").out.split("\n\n")
        for flag in ("", "--dense")
    )
    assert sparse[0] == dense[0]
    assert "with 14 sparse weights." in sparse[1]
    assert "dense weights" in dense[1]


@pytest.mark.slow
@TOO_FEW_STEPS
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


@pytest.mark.slow
def test_a_lone_head_keeps_its_size(run, tmp_path):
    model, params = js.models.load(copy_model("gpt2", tmp_path), host=True)
    for attention in (params[block]["attn"] for block in ("h.0", "h.1")):
        attention["c_attn"] = {k: v[..., :12] for k, v in attention["c_attn"].items()}
        attention["c_proj"]["kernel"] = attention["c_proj"]["kernel"][:4]
    js.models.save(model, params, tmp_path / "lone")
    out = run(f"prune lone -o out --flops 0.7 --calibrate text.txt --generated 0 {SMALL}").out
    assert "Heads left in each block: 1\n" in out
    assert "Only jaxsparse loads these sizes, as transformers' gpt2 refuses them" in out
    assert js.models.load(tmp_path / "out")[1]["h.0"]["attn"]["c_proj"]["kernel"].shape == (4, 8)


def test_eval_reads_the_named_field_of_json_lines(model, run, tmp_path):
    words = (tmp_path / "text.txt").read_text().split()
    records = (json.dumps({"id": 7, "body": word}) for word in words)
    (tmp_path / "text.jsonl").write_text("\n".join(records))
    found = perplexity(run, "model", "text.jsonl --column body")
    assert found == perplexity(run, "model", "text.txt")


@pytest.mark.parametrize(
    "line",
    [
        "generate model --prompt w1 --tokens 2",
        "eval model --text text.txt --length 8",
        f"prune model -o out --pattern 2:4 --calibrate text.txt --generated 0 {SMALL}",
    ],
)
def test_a_model_that_gives_nan_is_an_error_that_names_the_weight(refused, tmp_path, line):
    folder = copy_model("gpt2", tmp_path)
    tensors = stored(folder)
    tensors["transformer.ln_f.bias"][0] = np.nan
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert "NaN or infinity in ln_f/bias" in refused(line)


def test_a_lack_of_memory_is_no_bug(model, refused, monkeypatch):
    def too_large(*_, **__):
        return jax.numpy.zeros(2**58, "int8").block_until_ready()

    monkeypatch.setattr("jaxsparse.cli.eval.perplexity", too_large)
    assert "not enough memory" in refused("eval model --text text.txt --length 8")


def test_dense_weights_in_int8_are_not_called_sparse(model, run, monkeypatch):
    monkeypatch.setattr("jaxsparse.sparse.packer.why_slower", lambda *_: None)
    summary = run("generate model --prompt w3 --tokens 1 --dtype int8").out.splitlines()[-1]
    assert summary == "1 token, with 15 dense int8 weights."


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxsparse.PruningWarning")  # Such steps are coarse here.
@pytest.mark.parametrize(("option", "units"), [("", 64), ("--multiple-of 25", 75)])
def test_widths_are_multiples_of_32_or_of_what_is_asked(run, tmp_path, option, units):
    folder = copy_model("gpt2", tmp_path)
    edit_config(folder, {"n_embd": 32, "n_layer": 1, "n_inner": 128})
    module = read_module(folder)
    params = jax.jit(module.init)(jax.random.key(0), IDS)["params"]
    tensors = {}
    for path, leaf in flatten_dict(params, sep=".").items():
        tensors[re.sub("(kernel|scale|embedding)$", "weight", path)] = np.asarray(leaf)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    text = f"--calibrate text.txt --generated 0 {SMALL}"
    run(f"prune model -o out --flops 0.76 --where mlp {option} {text}")
    assert stored(tmp_path / "out")["h.0.mlp.c_proj.weight"].shape == (units, 32)


@pytest.mark.slow
@TOO_FEW_STEPS
@pytest.mark.parametrize(
    "options",
    [
        "--pattern 2:4 --where c_fc",
        "--pattern 2:4 --where c_fc --offload",
        "--pattern 2:4 --where attn --distill 2",
    ],
)
def test_a_second_prune_keeps_and_counts_the_zeros_of_the_first(run, tmp_path, options):
    copy_model("gpt2", tmp_path)
    run("prune model -o first --pattern 75%")
    out = run(f"prune first -o second {options} --calibrate text.txt --generated 0 {SMALL}").out
    first, second = stored(tmp_path / "first"), stored(tmp_path / "second")
    for name, tensor in first.items():
        assert not second[name][tensor == 0].any()
    counts = [sum(map(np.count_nonzero, each.values())) for each in (first, second)]
    assert row(out, "Parameters")[:2] == counts
    assert f"Pruned {2 if 'c_fc' in options else 4} tensors" in out


@pytest.mark.slow
@TOO_FEW_STEPS
def test_removing_channels_keeps_the_zeros_of_those_that_remain(run, tmp_path):
    copy_model("gpt2", tmp_path)
    run("prune model -o first --pattern 2:4")
    text = f"--calibrate text.txt --generated 0 {SMALL}"
    run(f"prune first -o second --flops 0.8 --where mlp --distill 2 {text}")
    first, second = stored(tmp_path / "first"), stored(tmp_path / "second")
    for block in ("transformer.h.0.mlp", "transformer.h.1.mlp"):
        # A unit is known by its zeros, in the layer that writes it and the one that reads it.
        old, new = (
            np.hstack([each[f"{block}.c_fc.weight"].T, each[f"{block}.c_proj.weight"]]) == 0
            for each in (first, second)
        )
        assert {tuple(unit) for unit in new} <= {tuple(unit) for unit in old}


@pytest.mark.slow
@TOO_FEW_STEPS
def test_progress_tells_the_place_in_the_whole_run(model, run, monkeypatch):
    monkeypatch.setattr("jaxsparse.core.progress.LOG_SECONDS", 0)
    err = run(f"prune model -o out --layers 1 --pattern 2:4 --solver wanda --distill 1 {SMALL}").err
    titles = [line.partition(":")[0] for line in err.splitlines()]
    assert list(dict.fromkeys(titles)) == [
        "Part 1/6, Writing text",
        "Part 1/6, Evaluating",
        "Part 2/6, Scoring blocks",
        "Part 2/6, Choosing blocks",
        "Part 3/6, Pruning",
        "Part 4/6, Evaluating",
        "Part 5/6, Distilling",
        "Part 6/6, Evaluating",
        "Writing",
    ]
