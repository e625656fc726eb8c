"""`jaxsparse export`."""

import os
import re
import sys

import jax
import numpy as np
import onnxruntime

import jaxsparse as js
from tests.models.helpers import copy_encoder, copy_model


def test_a_compressed_model_is_exported_with_its_zeros(run, refused, tmp_path):
    copy_encoder("classifier", tmp_path)
    run("prune model -o sparse --pattern 2:4 --compress")
    (tmp_path / "model.onnx").write_text("old")
    assert "add --force" in refused("export sparse -o model.onnx")

    (tmp_path / "sparse" / "model.safetensors").chmod(0o600)
    out = run("export sparse -o model.onnx --force").out
    assert os.name != "posix" or (tmp_path / "model.onnx").stat().st_mode & 0o777 == 0o600
    assert "from input_ids, attention_mask to logits" in out
    assert float(re.search(r"by at most (.*)\.", out)[1]) < 2e-5
    assert "zeros are stored" in out

    model, params = js.models.load("sparse")
    batch = {name: x.astype(np.int64) for name, x in model.tokenize(["w1 w2 w3", "w4"]).items()}
    (found,) = onnxruntime.InferenceSession("model.onnx").run(None, batch)
    np.testing.assert_allclose(found, jax.jit(model.outputs)(params, batch), atol=2e-5)


def test_mistakes_change_nothing(refused, tmp_path, monkeypatch):
    copy_encoder("classifier", tmp_path)
    copy_model("gpt2", tmp_path / "gpt2")
    assert "--uniform" in refused("export gpt2/model -o model.onnx")
    assert "is not a file" in refused("export model -o gpt2")
    assert "part of the input" in refused("export model -o model/model.safetensors --force")
    assert "part of the input" in refused("export model -o model/vocab.txt --force")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "'.[onnx]'" in refused("export model -o model.onnx")
