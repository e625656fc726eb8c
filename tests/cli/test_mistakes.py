"""A mistake gets one line and status 2, and leaves every file as it was."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import jaxsparse as js
from jaxsparse.cli.options import parse_pattern
from tests.cli.helpers import GPT2, LLAMA_WEIGHTS, at_2_4, read_tensors, tensors_of, write_folder
from tests.storage.helpers import assert_same

FIRST = "llama/model-00001-of-00002.safetensors"
INDEX = Path("llama/model.safetensors.index.json")
PRUNE = "prune llama --pattern 2:4"


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("2:4", js.NM(2, 4)),
        (" 4 : 8", js.NM(4, 8)),
        (".5", js.Unstructured(0.5)),
        ("99.9%", js.Unstructured(0.999)),
        ("1 %", js.Unstructured(0.01)),
    ],
)
def test_patterns(text, pattern):
    assert parse_pattern(text) == pattern


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("prun llama", "invalid choice"),
        (PRUNE, "required: -o"),
        ("prune llama -o out --pattern 90", "write 90%"),
        ("prune llama -o out --pattern 1", "write 1%"),
        ("prune llama -o out --pattern 4:2", "N must be from 1 to M"),
        ("prune llama -o out --pattern 120%", "over 100%"),
        ("prune llama -o out --pattern 0,9", "like 2:4, 0.9 or 90%"),
        ("prune llama -o out --pattern 2:16", "only 8 inputs"),
        (f"{PRUNE} -o ''", "path is empty"),
        (f"{PRUNE} -o out --where mlp q_prj", "nearest are 'q_proj'"),
        (f"{PRUNE} -o out --where layer/10", "nearest are 'layers.10'"),
        (f"{PRUNE} -o out --exclude lm-head", "--exclude 'lm-head' matches no tensor"),
        (f"{PRUNE} -o out --where input_layernorm", "never pruned"),
        (f"{PRUNE} -o out --exclude layers", "no tensor to take"),
        (f"{PRUNE} -o out --layout mlp=in", "not like 'c_attn=in,out'"),
        (f"{PRUNE} -o out --layout mlp=stack,in,out", "no weight that has 3 axes"),
        (f"{PRUNE} -o out --masks m.pkl", "must end in"),
        (f"{PRUNE} -o out.safetensors", "input is a folder"),
        (f"{PRUNE} -o out --max-bytes 100", "raise --max-bytes"),
        (f"prune {FIRST} --pattern 2:4 -o llama", "input is a file"),
        (f"prune {FIRST} --pattern 2:4 -o out.bin", "must end in"),
        (f"prune {FIRST} --pattern 2:4 -o out.npz --compress", "needs a .safetensors"),
        (f"prune {FIRST} --pattern 2:4 -o out.npz --head", "--head: no tensor"),
        ("inspect absent", "absent: No such file"),
        ("inspect .", "no .safetensors or .npz file"),
        (f"inspect {INDEX}", "name its folder"),
        ("inspect llama --plot picture", "extension"),
    ],
)
def test_arguments(refused, llama, line, message):
    assert message in refused(line)


class TestNothingIsOverwritten:
    @pytest.mark.parametrize(
        "line",
        [
            f"{PRUNE} -o llama",
            f"{PRUNE} -o llama/../llama/",
            f"{PRUNE} -o link",
            f"{PRUNE} -o out --masks {FIRST}",
            f"prune {FIRST} --pattern 2:4 -o {FIRST}",
            f"prune {FIRST} --pattern 2:4 -o hard.safetensors",
        ],
    )
    def test_the_input_even_by_force(self, refused, llama, line):
        Path("link").symlink_to("llama")
        Path("hard.safetensors").hardlink_to(FIRST)
        assert "never overwritten" in refused(f"{line} --force")

    @pytest.mark.parametrize(
        ("line", "file"),
        [
            (f"{PRUNE} -o out", "out/config.json"),
            (f"{PRUNE} -o out --masks m.npz", "m.npz"),
            (f"prune {FIRST} --pattern 2:4 -o m.npz", "m.npz"),
        ],
    )
    def test_other_files_unless_asked(self, run, refused, llama, line, file):
        Path("out").mkdir()
        Path(file).write_text("mine")
        assert "--force" in refused(line)
        run(f"{line} --force")
        assert Path(file).read_bytes() != b"mine"

    def test_force_keeps_the_other_files_of_a_folder(self, run, refused, llama):
        Path("out").mkdir()
        Path("out/notes.txt").write_text("mine")
        Path("precious").write_text("mine")
        assert "not empty" in refused(f"{PRUNE} -o out")
        Path("out/config.json").symlink_to("../precious")
        run(f"{PRUNE} -o out --force")
        assert Path("out/notes.txt").read_text() == Path("precious").read_text() == "mine"
        assert_same(read_tensors(Path("out")), at_2_4(llama, LLAMA_WEIGHTS))
        Path("out/model.safetensors").write_text("an older model")
        assert "in the place of the new weights" in refused(f"{PRUNE} -o out --force")

    def test_one_output_by_another(self, refused, llama):
        assert "twice" in refused(f"prune {FIRST} --pattern 2:4 -o a.npz --masks ./a.npz")
        assert "in the place of" in refused(f"{PRUNE} -o out --masks out/model.safetensors")


class TestAFailureLeavesNothing:
    @pytest.mark.parametrize("options", ["2:4", "0.5 --masks m.sqlite"])
    def test_nan(self, refused, options):
        tensors = tensors_of({"a.weight": (4, 8), "b.weight": (4, 8)})
        tensors["b.weight"][3, 3] = np.nan
        write_folder(Path("in"), tensors, shards=2)
        assert "'b.weight' holds 1 NaN" in refused(f"prune in -o out --pattern {options}")

    def test_a_full_disk(self, refused, llama, monkeypatch):
        def full(descriptor):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", full)
        assert "out/model-00001-of-00002.safetensors: No space" in refused(f"{PRUNE} -o out")

    def test_an_interrupt(self, run, llama, monkeypatch):
        def interrupt(*args):
            raise KeyboardInterrupt

        monkeypatch.setattr(shutil, "copyfile", interrupt)
        run(f"{PRUNE} -o out --masks m.npz", status=130)
        assert list(Path().iterdir()) == [Path("llama")]


class TestBadInput:
    @pytest.mark.parametrize(
        ("file", "message"),
        [
            ("../outside.safetensors", "not a file's name"),
            ("sub\\a.safetensors", "not a file's name"),
            (7, "not a file's name"),
            ("absent.safetensors", "not in the folder"),
            ("model-00001-of-00002.safetensors", "does not hold it"),
        ],
    )
    def test_an_index_entry(self, refused, llama, file, message):
        index = json.loads(INDEX.read_text())
        index["weight_map"]["lm_head.weight"] = file
        INDEX.write_text(json.dumps(index))
        assert message in refused(f"{PRUNE} -o out")

    @pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json"])
    @pytest.mark.parametrize(
        ("text", "message"),
        [
            (b'{"a": 1,\n}', "not valid JSON"),
            (b"// mine\n{}", "line 1 column 1"),
            (b"", "not valid JSON"),
            (b"[]", "not a JSON object"),
            (b'{"a": "caf\xe9"}', "'utf-8' codec"),
            (b'{"a": 1, "a": 2}', "two different values"),
        ],
    )
    def test_json(self, refused, file, text, message):
        write_folder(Path("in"), tensors_of(GPT2), {"model_type": "gpt2"}, shards=2)
        Path("in", file).write_bytes(text)
        line = refused("prune in --pattern 2:4 -o out")
        assert f"in/{file}" in line
        assert message in line

    def test_shards_without_their_index(self, refused, llama):
        INDEX.unlink()
        assert "Restore the index" in refused("inspect llama")

    def test_a_tensor_in_two_shards(self, refused, llama):
        safetensors.numpy.save_file(llama, FIRST)
        assert "and so does" in refused("inspect llama")

    def test_a_truncated_shard(self, refused, llama):
        Path(FIRST).write_bytes(Path(FIRST).read_bytes()[:-1])
        assert f"{FIRST}: the file is truncated" in refused("check llama --pattern 2:4")

    def test_nan_passes_no_check(self, refused):
        np.savez("in.npz", **{"a.weight": np.float32([[np.nan, 1, 0, 0]] * 4)})
        assert "'a.weight' holds NaN" in refused("check in.npz --pattern 2:4")

    def test_a_mask_store(self, refused):
        js.save_masks("m.npz", {"w": np.ones((4, 4), bool)})
        assert "mask store" in refused("inspect m.npz")


def test_help(run):
    for command in ("inspect", "prune", "check", "decompress"):
        assert command in run("--help").out
        assert "PATH" in run(f"{command} --help").out


def test_as_a_module(llama, tmp_path):
    command = [sys.executable, "-m", "jaxsparse", "check", tmp_path / "llama", "--pattern", "2:4"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    assert result.returncode == 1
    assert result.stdout.endswith("FAILED: 0 of 3 tensors at 2:4.\n")
