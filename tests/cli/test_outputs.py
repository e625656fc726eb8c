"""Output replaces what was there whole or not at all, and a failure is told by its true cause."""

import errno
import json
import os
import shutil
from pathlib import Path

import flax.serialization
import numpy as np
import pytest
import safetensors.numpy

import jaxsparse as js
from jaxsparse.cli import main
from jaxsparse.storage import outputs
from tests.cli.helpers import (
    LLAMA_WEIGHTS,
    at_2_4,
    keep_largest,
    read_tensors,
    snapshot,
    tensors_of,
    write_folder,
)
from tests.storage.helpers import assert_same

PRUNE = "prune llama --pattern 2:4"
INDEX = "model.safetensors.index.json"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links, modes and locks")


def before_each_rename_in_out(monkeypatch, action):
    replace = Path.replace

    def spy(source, target):
        if Path(target).parent.name == "out" and ".partial" not in str(Path(target).parent):
            action()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", spy)


class TestReplacing:
    def test_a_kill_at_any_point_leaves_no_mixture(self, run, llama, monkeypatch):
        run("prune llama --pattern 1:4 -o out --masks out/masks.npz")
        states = []
        before_each_rename_in_out(
            monkeypatch, lambda: states.append(shutil.copytree("out", f"killed{len(states)}"))
        )
        run(f"{PRUNE} -o out --masks out/masks.npz --force")
        # Five files move aside and five in. Before the first, the old model is whole.
        assert [main(["inspect", state]) for state in states] == [0] + [2] * 9
        run(f"{PRUNE} -o {states[5]} --force")
        assert_same(read_tensors(Path(states[5])), at_2_4(llama, LLAMA_WEIGHTS))

    @pytest.mark.parametrize("failing", [0, 3, 7])
    def test_a_failed_rename_is_undone(self, run, refused, llama, monkeypatch, failing):
        run("prune llama --pattern 1:4 -o out")
        count = iter(range(100))

        def fail():
            if next(count) == failing:
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        before_each_rename_in_out(monkeypatch, fail)
        assert "Input/output error" in refused(f"{PRUNE} -o out --force")

    @pytest.mark.parametrize("force", ["", "--force"])
    def test_of_two_commands_the_first_to_finish_wins(self, run, llama, monkeypatch, force):
        if force:
            run("prune llama --pattern 3:4 -o out")
        copy = shutil.copyfile

        def run_another(*args):
            monkeypatch.setattr(shutil, "copyfile", copy)
            run(f"{PRUNE} -o out {force}")
            copy(*args)

        monkeypatch.setattr(shutil, "copyfile", run_another)
        result = run(f"prune llama --pattern 1:4 -o out {force}", status=2)
        assert "Another program wrote out/" in result.err
        assert_same(read_tensors(Path("out")), at_2_4(llama, LLAMA_WEIGHTS))
        assert not list(Path().rglob(".*"))

    @posix_only
    def test_renames_wait_for_those_of_another_command(self, refused, llama, monkeypatch):
        monkeypatch.setattr(outputs, "_LOCK_SECONDS", 0.1)
        with outputs._locked(Path.cwd()):
            assert "has locked it" in refused(f"{PRUNE} -o out")

    @posix_only
    def test_a_private_file_stays_private(self, run, llama):
        run(f"{PRUNE} -o out")
        files = sorted(Path("out").iterdir())
        files[1].chmod(0o600)
        modes = [file.stat().st_mode for file in files]
        run(f"{PRUNE} -o out --force")
        assert [file.stat().st_mode for file in files] == modes

    @pytest.mark.parametrize("masks", ["masks.sqlite", "m/masks.npz"])
    def test_masks_from_before_are_named(self, run, llama, masks):
        run(f"{PRUNE} -o out --masks out/{masks}")
        assert "Left from" not in run(f"{PRUNE} -o out --masks out/{masks} --force").out
        assert f"new weights: {masks}\n" in run("prune llama --pattern 90% -o out --force").out


class TestCauses:
    @pytest.mark.parametrize(
        "bug", [lambda *_: np.ones(3).reshape(2), lambda *_: int("x"), lambda *_: {}["k"]]
    )
    def test_a_bug_is_reported_as_ours(self, run, llama, monkeypatch, bug):
        monkeypatch.setattr("jaxsparse.cli.magnitude._mask", bug)
        (line,) = run(f"{PRUNE} -o out", status=70).err.splitlines()
        assert all(part in line for part in ("internal error", "bug in jaxsparse", "--traceback"))
        assert "in <lambda>" in run(f"{PRUNE} -o out --traceback", status=70).err
        assert list(Path().iterdir()) == [Path("llama")]

    def test_so_is_an_error_of_numpy_in_our_code(self, run, llama, monkeypatch):
        monkeypatch.setattr("jaxsparse.cli.magnitude._mask", lambda *_: np.ones(5, bool))
        assert "ValueError: operands" in run(f"{PRUNE} -o out", status=70).err

    @posix_only
    @pytest.mark.parametrize(
        ("link", "line"),
        [
            ("loop", "inspect loop"),
            ("loop", f"{PRUNE} -o loop --force"),
            ("loop", f"{PRUNE} -o loop/out"),
            ("loop.npz", f"{PRUNE} -o out --masks loop.npz --force"),
            ("llama/loop", f"{PRUNE} -o out"),
            ("llama/model.safetensors", "inspect llama"),
            ("llama/model-00001-of-00002.safetensors", "inspect llama"),
        ],
    )
    def test_a_loop_of_links(self, refused, llama, link, line):
        Path(link).unlink(missing_ok=True)
        Path(link).symlink_to(Path(link).name)
        message = refused(line)
        assert link in message
        assert os.strerror(errno.ELOOP) in message

    def test_a_name_that_no_zip_can_hold(self, refused):
        js.save("in.safetensors", tensors_of({"\ud800.weight": (4, 4)}), {})
        assert "cannot hold" in refused("prune in.safetensors --pattern 2:4 -o out.npz")

    def test_weights_in_subfolders(self, refused):
        Path("in/scheduler").mkdir(parents=True)
        assert "Pickled weights" in refused("inspect in")
        for name in ("unet", "vae"):
            write_folder(Path("in", name), tensors_of({"a.weight": (4, 4)}))
        assert "subfolders unet, vae." in refused("inspect in")


class TestWhichFile:
    def test_a_variant_with_shards(self, run, llama):
        Path("llama", INDEX).rename("llama/model.safetensors.index.fp16.json")
        run(f"{PRUNE} -o out")
        assert_same(read_tensors(Path("out")), at_2_4(llama, LLAMA_WEIGHTS))

    def test_the_one_that_the_config_names(self, run, refused, llama):
        config = Path("llama/config.json")
        config.write_text(json.dumps({"transformers_weights": "other.safetensors"}))
        assert "'other.safetensors', which is not in the folder" in refused(f"{PRUNE} -o out")
        safetensors.numpy.save_file(llama, "llama/other.safetensors")
        assert "no config, tokenizer or licence: model-00001" in run(f"{PRUNE} -o out").out
        assert_same(read_tensors(Path("out/other.safetensors")), at_2_4(llama, LLAMA_WEIGHTS))

    @pytest.mark.parametrize("space", [b" ", b"\r\n\t" * 30])
    def test_a_header_that_starts_with_white_space(self, run, space):
        tensors = tensors_of({"a.weight": (4, 8)})
        data = safetensors.numpy.save(tensors)
        length = int.from_bytes(data[:8], "little") + len(space)
        Path("in.safetensors").write_bytes(length.to_bytes(8, "little") + space + data[8:])
        run("prune in.safetensors --pattern 2:4 -o out.npz")
        expected = at_2_4(read_tensors(Path("in.safetensors")), tensors)
        assert_same(read_tensors(Path("out.npz")), expected)


class TestMsgpack:
    @pytest.fixture
    def tree(self, run):
        mlp = tensors_of({"c_fc": (16, 8), "c_proj": (8, 8)}, "bfloat16")
        tree = {"h": {"0": {name: {"kernel": kernel} for name, kernel in mlp.items()}}}
        tree |= {"wte": tensors_of({"embedding": (20, 8)}), "step": 3, "note": "a", "empty": {}}
        Path("in").mkdir()
        Path("in/config.json").write_text(json.dumps({"model_type": "gpt2"}))
        Path("in/flax_model.msgpack").write_bytes(flax.serialization.to_bytes(tree))
        return tree

    def test_a_folder_of_transformers(self, run, tree):
        run("prune in --pattern 2:4 -o out")
        assert set(snapshot(Path("out"))) == {"config.json", "flax_model.msgpack"}
        found = flax.serialization.msgpack_restore(Path("out/flax_model.msgpack").read_bytes())
        for name, layer in tree.pop("h")["0"].items():
            assert_same(found["h"]["0"][name], {"kernel": keep_largest(layer["kernel"], 2, 4, 1)})
        assert_same(found["wte"], tree["wte"])
        assert (found["step"], found["note"], found["empty"]) == (3, "a", {})
        run("check out --pattern 2:4")

    def test_shards(self, run):
        kernels, files = tensors_of({"a": (8, 4), "b": (8, 4)}), {}
        Path("in").mkdir()
        for name, kernel in kernels.items():
            files[f"{name}/kernel"] = file = f"flax_model-{name}.msgpack"
            Path("in", file).write_bytes(flax.serialization.to_bytes({name: {"kernel": kernel}}))
        Path("in/flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": files}))
        run("prune in --pattern 2:4 -o out")
        found = flax.serialization.msgpack_restore(Path("out/flax_model-b.msgpack").read_bytes())
        assert_same(found["b"], {"kernel": keep_largest(kernels["b"], 2, 4, 0)})

    def test_mistakes(self, refused, tree):
        file = Path("in/flax_model.msgpack")
        assert "needs a .safetensors" in refused("prune in --pattern 2:4 -o out --compress")
        assert "raise --max-bytes" in refused("inspect in --max-bytes 500")
        file.write_bytes(file.read_bytes()[:-9])
        assert f"{file}: the file is corrupted" in refused("inspect in")
        file.write_bytes(b"\xc1 is no code of msgpack")
        assert "Flax cannot read it (FormatError)" in refused("inspect in")
        file.write_text("version https://git-lfs.github.com/spec/v1")
        assert "Git LFS pointer" in refused("inspect in")
