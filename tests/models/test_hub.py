"""Downloads, from a small Hub on loopback."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import pytest

import jaxsparse as js
from tests.models.helpers import copy_encoder, copy_model, edit_config

huggingface_hub = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")

NAME = "owner/model"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(http.server.ThreadingHTTPServer):
    """Serves a folder for each revision, and records the files that were fetched."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folders = {"main": folder}
        self.fetched = []
        self.gated = False


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(self.path.partition("?")[0])
        path = path.removeprefix("/api/models").removeprefix(f"/{NAME}")
        action, revision, name = [*path[1:].split("/", 2), "", ""][:3]
        revision = {commit: key for key, commit in COMMITS.items()}.get(
            revision, revision or "main"
        )
        if revision not in self.server.folders:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        folder = self.server.folders[revision]
        files = {
            file.relative_to(folder).as_posix(): file.read_bytes()
            for file in folder.rglob("*")
            if file.is_file()
        }
        if action == "tree":
            rows = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(rows).encode())
        if action != "resolve":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": NAME, "sha": COMMITS[revision], "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if self.server.gated:
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            self.server.fetched.append(name)
        headers = {"X-Repo-Commit": COMMITS[revision], "ETag": digest(files[name])}
        return self.reply(200, files[name], headers)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub(copy_model("llama", tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_model_and_its_papers_are_fetched_and_then_serve_offline(hub, monkeypatch):
    folder = hub.folders["main"]
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-00002-of-00002", "part[2]"))
    (folder / "model-00002-of-00002.safetensors").rename(folder / "part[2].safetensors")
    (folder / "LICENSE.txt").write_text("Terms")
    (folder / "README.md").write_text("# Model")
    wanted = sorted(file.name for file in folder.iterdir())
    (folder / "onnx").mkdir()
    for name in ("onnx/config.json", "consolidated.safetensors", "tokenizer.onnx", "notes.txt"):
        (folder / name).write_text("unwanted")

    model, _ = js.models.load(NAME, host=True)
    assert sorted(hub.fetched) == wanted

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert js.models.load(NAME, host=True)[0] == model


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "gemma"}, "js.one_shot"), ({"hidden_act": "relu"}, "hidden_act")],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, change, message):
    edit_config(hub.folders["main"], change)
    with pytest.raises(ValueError, match=message):
        js.models.load(NAME)
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]


def test_an_embedder_comes_with_its_modules(hub, tmp_path):
    folder = hub.folders["main"] = copy_encoder("xlm-roberta", tmp_path / "embedder")
    wanted = [file.relative_to(folder).as_posix() for file in folder.rglob("*.*")]
    (folder / "2_Dense/pytorch_model.bin").write_text("unwanted")
    assert "2_Dense.linear" in js.models.load(NAME, host=True)[1]
    assert sorted(hub.fetched) == sorted(wanted)


def test_an_encoder_without_a_task_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.folders["main"] = copy_encoder("tagger", tmp_path / "tagger")
    edit_config(hub.folders["main"], {"architectures": ["BertForQuestionAnswering"]})
    with pytest.raises(ValueError, match="BertForQuestionAnswering"):
        js.models.load(NAME)
    assert hub.fetched == ["config.json"]


def test_a_revision_names_a_version(hub, tmp_path):
    hub.folders["v1"] = copy_model("gpt2", tmp_path / "v1")
    model, params = js.models.load(NAME, revision="v1", host=True)
    assert "wte" in params
    with pytest.raises(ValueError, match="has no revision 'v2'"):
        js.models.load(NAME, revision="v2")
    with pytest.raises(ValueError, match="is a folder"):
        js.models.load(model.folder, revision="v1")


def test_a_gated_model_asks_for_a_login(hub):
    hub.gated = True
    with pytest.raises(ValueError, match=r"gated model.*hf auth login"):
        js.models.load(NAME)


def test_any_error_of_the_client_is_a_failed_download(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("peer closed\nthe connection")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", broken)
    with pytest.raises(ValueError, match=r"failed \(peer closed the connection\). Check the name"):
        js.models.load(NAME)
