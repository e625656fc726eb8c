import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jaxsparse as js
from jaxsparse.core import progress
from jaxsparse.storage import streams
from tests.cli.helpers import (
    GPT2,
    LLAMA,
    LLAMA_WEIGHTS,
    at_2_4,
    keep_largest,
    read_tensors,
    snapshot,
    tensors_of,
    write_folder,
)
from tests.storage.helpers import KINDS, assert_same

OUT = Path("out")
GPT2_WEIGHTS = ["h.0.attn.c_attn.weight", "h.0.attn.c_proj.weight"]


def test_a_sharded_folder(run, llama, monkeypatch):
    monkeypatch.setattr(streams, "SLAB", 16)
    Path("llama/tokenizer").mkdir()
    Path("llama/tokenizer/vocab.txt").write_text("a b c")
    Path("llama/pytorch_model.bin").write_text("dense")
    Path("llama/.git").mkdir()
    Path("llama/.git/HEAD").write_text("ref")
    before = snapshot(Path("llama"))
    result = run("prune llama --pattern 2:4 -o out")
    assert_same(read_tensors(OUT), at_2_4(llama, LLAMA_WEIGHTS))
    assert snapshot(Path("llama")) == before
    copies = snapshot(OUT)
    assert set(copies) == set(before) - {".git", ".git/HEAD", "pytorch_model.bin"}
    for name in copies:
        if name.endswith(".safetensors"):
            with safetensors.safe_open(OUT / name, "numpy") as file:
                assert file.metadata() == {"format": "pt"}
        else:
            assert copies[name] == before[name]
    for part in ("Pruned 3 tensors to 2:4", "embed_tokens", "lm_head", "pytorch_model.bin"):
        assert part in result.out


def test_a_folder_of_links_is_copied_as_files(run, llama):
    Path("snapshot").mkdir()
    for file in Path("llama").iterdir():
        Path("snapshot", file.name).symlink_to(file.resolve())
    run("prune snapshot --pattern 2:4 -o deep/er/out")
    assert not any(file.is_symlink() for file in Path("deep/er/out").iterdir())
    assert_same(read_tensors(Path("llama")), llama)


@pytest.mark.parametrize("source", ["in.npz", "in.safetensors"])
@pytest.mark.parametrize("target", ["out.npz", "out.safetensors"])
@pytest.mark.parametrize("pattern", ["0.9", "90%"])
def test_single_files(run, source, target, pattern):
    tensors = tensors_of({"Dense_0/kernel": (10, 7), "Dense_0/bias": (7,)})
    tensors |= {"step": np.array(3), "empty": np.zeros((0, 2), "f2")}
    np.savez("in.npz", **tensors)
    safetensors.numpy.save_file(tensors, "in.safetensors")
    run(f"prune {source} --pattern {pattern} -o {target}")
    kernel = keep_largest(tensors["Dense_0/kernel"].ravel(), 7, 70, 0).reshape(10, 7)
    assert_same(read_tensors(Path(target)), tensors | {"Dense_0/kernel": kernel})


def test_an_empty_weight_is_not_counted(run):
    np.savez("in.npz", **tensors_of({"a/kernel": (8, 4), "b/kernel": (8, 0), "c/kernel": (0, 4)}))
    out = run("prune in.npz --pattern 2:4 -o out.npz").out
    assert "Pruned 1 tensor to" in out
    assert "Passed over (empty): b/kernel, c/kernel" in out
    assert "OK: 1 of 1 tensor at 2:4." in run("check out.npz --pattern 2:4").out


def test_what_else_an_npz_holds_is_kept(run):
    tensors = tensors_of({"a/kernel": (8, 3)}, "bfloat16") | {"names": np.array(["a", "bc"])}
    np.savez("in.npz", **tensors)
    run("prune in.npz --pattern 2:4 -o out.npz")
    found = read_tensors(Path("out.npz"))
    found["a/kernel"] = found["a/kernel"].view("bfloat16")
    assert_same(found, at_2_4(tensors, ["a/kernel"], axis=0))


def test_convolutions_odd_shapes_and_dtypes(run):
    shapes = {"stem.weight": (4, 3, 3, 3), "conv.weight": (4, 8, 3, 3), "odd.weight": (3, 7)}
    tensors = tensors_of(shapes | {"fc.weight": (4, 8)})
    tensors["wide.weight"] = 1 + np.arange(6.0)[None] * 1e-12
    tensors["int.weight"] = np.ones((4, 8), np.int8)
    write_folder(Path("in"), tensors)
    result = run("prune in --pattern 2:4 -o out")
    assert_same(read_tensors(OUT), at_2_4(tensors, ["conv.weight", "odd.weight", "wide.weight"]))
    for line in ("fewer than m=4): stem.weight", "--head): fc.weight", "floating): int.weight"):
        assert line in result.out


def test_a_saved_tree_of_float8_stays_a_tree(run):
    weight = tensors_of({"w": (4, 8)}, "float8_e4m3fn")["w"]
    js.save("in.safetensors", [{"weight": weight}], {})
    run("prune in.safetensors --pattern 2:4 --compress -o out.safetensors")
    assert_same(js.load("out.safetensors")[0][0], {"weight": keep_largest(weight, 2, 4, 1)})


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ("--where mlp", ["mlp"]),
        ("--where layers.0 --exclude '*_attn'", [".0.mlp"]),
        ("--exclude q_proj layers.10", [".0.mlp"]),
        ("--where q_proj --where lm_head", ["q_proj", "lm_head"]),
        ("--head", ["proj", "lm_head"]),
        ("--embeddings --exclude layers", ["embed"]),
    ],
)
def test_selection(run, llama, options, taken):
    run(f"prune llama --pattern 2:4 -o out {options}")
    found = read_tensors(OUT)
    changed = {name for name in llama if found[name].tobytes() != llama[name].tobytes()}
    assert changed == {name for name in LLAMA if any(part in name for part in taken)}


class TestLayouts:
    @pytest.mark.parametrize("path", ["in -o out", "in/model.safetensors -o out/model.safetensors"])
    @pytest.mark.parametrize(("model", "axis"), [("gpt2", 0), ("gpt_bigcode", 1)])
    def test_from_the_config(self, run, path, model, axis):
        write_folder(Path("in"), tensors_of(GPT2), {"model_type": model})
        run(f"prune {path} --pattern 2:4")
        assert_same(read_tensors(OUT), at_2_4(tensors_of(GPT2), GPT2_WEIGHTS, axis))

    def test_from_a_section_of_the_config(self, run):
        tensors = {f"decoder.{name}": tensor for name, tensor in tensors_of(GPT2).items()}
        config = {"model_type": "vision-encoder-decoder", "decoder": {"model_type": "gpt2"}}
        write_folder(Path("in"), tensors, config)
        run("prune in --pattern 2:4 -o out")
        assert_same(read_tensors(OUT), at_2_4(tensors, [f"decoder.{n}" for n in GPT2_WEIGHTS], 0))

    def test_the_flax_gpt2_of_transformers_is_transposed(self, run, refused):
        tensors = tensors_of({"h.0.attn.c_attn.kernel": (24, 8), "h.0.attn.c_proj.kernel": (8, 8)})
        write_folder(Path("in"), tensors, {"model_type": "gpt2"})
        assert "either way round" in refused("prune in --pattern 2:4 -o out")
        safetensors.numpy.save_file(tensors, "in/model.safetensors", {"format": "flax"})
        run("prune in --pattern 2:4 -o out")
        assert_same(read_tensors(OUT), at_2_4(tensors, tensors, axis=1))

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_json_as_windows_saves_it(self, run, encoding):
        write_folder(Path("in"), tensors_of(GPT2), {"model_type": "gpt2"}, shards=2)
        for file in Path("in").glob("*.json"):
            text = json.dumps(json.loads(file.read_text()), indent=1)
            file.write_text(text, encoding=encoding, newline="\r\n")
        run("prune in --pattern 2:4 -o out")
        assert_same(read_tensors(OUT), at_2_4(tensors_of(GPT2), GPT2_WEIGHTS, 0))

    @pytest.mark.parametrize("config", [None, {"model_type": "new"}, {"model_type": ["gpt2"]}])
    def test_are_never_guessed(self, run, refused, config):
        write_folder(Path("in"), tensors_of(GPT2), config)
        message = refused("prune in --pattern 2:4 -o out")
        assert all(part in message for part in ("c_attn", "config.json", "--layout"))
        run("prune in --pattern 50% -o unstructured")
        run("prune in --pattern 2:4 -o out --layout 'c_*=in,out'")
        assert_same(read_tensors(OUT), at_2_4(tensors_of(GPT2), GPT2_WEIGHTS, 0))

    def test_of_unusual_names(self, run, refused):
        tensors = tensors_of({"experts.w1": (2, 4, 8), "a.weight": (4, 8)})
        tensors["experts.w1"][1] *= 100
        write_folder(Path("in"), tensors)
        assert "unknown name, see --layout): experts.w1" in run("prune in --pattern 2:4 -o a").out
        assert "--layout" in refused("prune in --pattern 2:4 -o out --where w1")
        run("prune in --pattern 75% -o out --layout w1=stack,out,in")
        assert np.count_nonzero(read_tensors(OUT)["experts.w1"], axis=(1, 2)).tolist() == [8, 8]


@pytest.mark.parametrize("place", [*(f"masks.{kind}" for kind in KINDS), "out/m/masks.npz"])
def test_masks_are_saved(run, llama, place):
    run(f"prune llama --pattern 2:4 -o out --masks {place}")
    expected = at_2_4(llama, LLAMA_WEIGHTS)
    assert_same(read_tensors(OUT), expected)
    assert_same(js.load_masks(place), {name: expected[name] != 0 for name in LLAMA_WEIGHTS})


def test_compress_and_back(run, refused, llama):
    run("prune llama --pattern 2:4 -o small --compress")
    assert set(snapshot(Path("small"))) == set(snapshot(Path("llama")))
    assert read_tensors(Path("small"))[LLAMA_WEIGHTS[0]].shape == (32,)
    run("check small --pattern 2:4")
    run("decompress small -o out")
    assert_same(read_tensors(OUT), at_2_4(llama, LLAMA_WEIGHTS))
    with safetensors.safe_open(next(OUT.glob("*.safetensors")), "numpy") as file:
        assert file.metadata() == {"format": "pt"}
    assert "not compressed" in refused("decompress out -o again")
    run("prune small --pattern 1:4 --where q_proj --compress -o smaller")
    masks = {k: v for f in Path("smaller").glob("*.safetensors") for k, v in js.load(f)[1].items()}
    assert [masks[name].mean() for name in LLAMA_WEIGHTS] == [0.25, 0.5, 0.5]


@pytest.mark.parametrize("options", ["2:4", "90% --compress --masks m.sqlite"])
def test_memory_follows_the_largest_tensor(run, options):
    weight = tensors_of({"w": (512, 512)})["w"]
    write_folder(Path("in"), {f"layers.{i}.weight": weight for i in range(40)})
    tracemalloc.start()
    try:
        run(f"prune in -o out --pattern {options}")
        assert tracemalloc.get_traced_memory()[1] < 12 * weight.nbytes
    finally:
        tracemalloc.stop()


def test_progress(run, llama, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    assert run("prune llama --pattern 2:4 -o a").err.endswith(
        "Writing: 100%, 0:00:00 left in this stage\n"
    )
    assert run("prune llama --pattern 2:4 -o b --quiet").err == ""
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    bar = run("prune llama --pattern 2:4 -o c").err
    assert all(part in bar for part in ("Writing", "━", "100%"))
