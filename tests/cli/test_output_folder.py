"""What an output folder holds beside the weights, and who may read it."""

import json
import os
import stat
from pathlib import Path

import pytest
import yaml

from jaxsparse.storage.model_card import with_note

PRUNE = "prune llama --pattern 2:4 -o out"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")


def add(*names):
    for name in names:
        Path("llama", name).parent.mkdir(parents=True, exist_ok=True)
        Path("llama", name).write_text("{}")


def listed(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix() for path in files}


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.fixture
def usual_umask():
    old = os.umask(0o022)
    yield
    os.umask(old)


def test_only_what_the_model_needs_is_copied(run, llama):
    add("LICENSE", "NOTICE.txt", "USE_POLICY.md", "README.md", "generation_config.json")
    add("tokenizer.model", "merges.txt", "vocab.json", "additional_chat_templates/tools.jinja")
    needed = listed("llama")
    add("consolidated.safetensors", "params.json", "model.Q4_0.gguf", "weights.of_a_new_kind")
    add("pytorch_model.bin", "pytorch_model.bin.index.json", "license_plates.onnx")
    add("onnx/model.onnx_data", "onnx/config.json", "coreml/model.mlpackage/Data/config.json")
    add(".env", ".secrets/config.json", "trainer_state.json", "train.py", "customers.txt")
    out = run(PRUNE).out
    assert listed("out") == needed
    assert "consolidated.safetensors" in out


def test_own_code_and_further_layers_are_needed(run, llama):
    add("modeling.py", "modules.json", "1_Pooling/config.json", "2_Dense/config.json")
    add("2_Dense/model.safetensors", "adapter_config.json", "adapter_model.safetensors")
    Path("llama/config.json").write_text('{"auto_map": {"AutoModel": "modeling.Model"}}')
    assert "no weights in them pruned: 2_Dense/model.safetensors" in run(PRUNE).out
    assert listed("out") == listed("llama")


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer.json",
        "modules.json",
        "generation_config.json",
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
        "2_Dense/model.safetensors",
    ],
)
def test_force_refuses_what_would_be_loaded_with_the_new_model(run, refused, llama, name):
    for file in (name, "notes.txt", "earlier/config.json"):
        Path("out", file).parent.mkdir(parents=True, exist_ok=True)
        Path("out", file).write_text("old")
    assert f"out holds {name}, which could be loaded" in refused(f"{PRUNE} --force")
    Path("out", name).unlink()
    run(f"{PRUNE} --force")
    assert listed("out") == listed("llama") | {"notes.txt", "earlier/config.json"}


@posix_only
@pytest.mark.parametrize(
    ("folder", "file", "expected"),
    [(0o755, 0o444, 0o644), (0o755, 0o600, 0o600), (0o700, 0o644, 0o600), (0o750, 0o666, 0o640)],
)
def test_nobody_gains_access(run, llama, usual_umask, folder, file, expected):
    for path in Path("llama").iterdir():
        path.chmod(file)
    Path("llama").chmod(folder)
    run(f"{PRUNE} --masks masks.npz")
    assert mode("out") == folder
    assert {mode(path) for path in [*Path("out").iterdir(), "masks.npz"]} == {expected}


@posix_only
def test_a_private_file_does_not_take_the_mode_of_one_that_it_replaces(run, llama, usual_umask):
    source = Path("llama/model-00001-of-00002.safetensors")
    source.chmod(0o600)
    Path("old.npz").touch(0o644)
    run(f"prune {source} --pattern 2:4 -o old.npz --force")
    assert mode("old.npz") == 0o600


def test_the_card_says_how_the_model_was_pruned_and_keeps_its_front_matter(run, llama):
    Path("llama/README.md").write_text("---\nlicense: mit\ntags:\n- a\n---\n# Llama\n\n---\nEnd\n")
    run(f"{PRUNE} --compress")
    before, front_matter, body = Path("out/README.md").read_text().split("---\n", 2)
    assert (before, yaml.safe_load(front_matter)) == ("", {"license": "mit", "tags": ["a"]})
    note, rest = body.strip().split("\n\n", 1)
    assert all(part in note for part in ("was pruned", "3 tensors", "2:4", "by magnitude"))
    assert rest == "# Llama\n\n---\nEnd"

    run("decompress out -o plain")
    assert Path("plain/README.md").read_text() == Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("card", "start", "end"),
    [
        (b"# Title\n---\na\n---\n", b"> ", b"\n\n# Title\n---\na\n---\n"),
        (b"---\na: 1\n---", b"---\na: 1\n---\n\n> ", b"\n\n"),
        (b"---\n---\ntext\n---\n", b"---\n---\n\n> ", b"\n\ntext\n---\n"),
        (b"\xef\xbb\xbf---\r\na: 1\r\n---\r\n\xe9", b"---\r\na: 1\r\n---\r\n\r\n> ", b"\r\n\xe9"),
    ],
)
def test_the_note_comes_first_in_any_card(card, start, end):
    new = with_note(card, "By hand.")
    assert new.startswith(start)
    assert new.endswith(end)


def test_a_record_of_pruning_grows_with_each_run_and_never_outlives_its_model(run, refused, llama):
    name = "jaxsparse_pruning.json"
    first = {"summary": "Calibrated.", "scores": {"pruned": {"parameters": 7}}}
    Path("llama", name).write_text(json.dumps({"runs": [first]}))
    run(f"{PRUNE} --compress")
    run("decompress out -o plain")
    second = {"summary": "3 tensors went to 2:4 sparsity, by magnitude."}
    assert json.loads(Path("plain", name).read_text()) == {"runs": [first, second]}

    Path("llama", name).write_text("{}")
    assert "no list of runs" in refused(f"{PRUNE} --force")
    Path("llama", name).unlink()
    run(f"{PRUNE} --force")
    assert name not in listed("out")
