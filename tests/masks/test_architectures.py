"""The tensors that transformers writes, against the classes of the layers that hold them."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.cli.selection import role_of
from jaxsparse.storage.model_files import ModelFiles, Shard
from jaxsparse.storage.streams import LazyArray

FILE = Path(__file__).parents[1] / "data" / "architectures.json.gz"
ARCHITECTURES = json.loads(gzip.decompress(FILE.read_bytes()))
# (stack, inputs, outputs), as PyTorch's and transformers' layers contract them.
AXES = {
    **dict.fromkeys(("Linear", "Head", "Router", "LSTM", "Embedding", "_ConvNd"), ((), (1,), (0,))),
    **dict.fromkeys(("Conv1D", "_ConvTransposeNd"), ((), (0,), (1,))),
    "Experts": ((0,), (2,), (1,)),
    "TransposedExperts": ((0,), (1,), (2,)),
}
ROLES = {"Head": "head", "Router": "router", "Embedding": "embedding"}
# These are square, so neither names nor shapes settle them.
UNSETTLED = re.compile(r"reassemble_stage.*resize|self_attention\.experts\.(in|out)put_linear")
# Heads and routers that are plain Linears, in the places where the models' code calls them so.
SPARED = re.compile(
    r"head\b|classifier|\.gate\.|router|expert_gate|^score|qa_outputs|seq_relationship"
    r"|dense_prediction|bbox_predictor|output_projection|predictions\.decoder|pooler\.dense"
)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_roles_and_axes(architecture, tmp_path):
    recorded = ARCHITECTURES[architecture]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": recorded["model_type"]}))
    for form in recorded["forms"]:
        tensors = {n: LazyArray(tuple(s), np.dtype("f4"), None) for n, (s, _) in form.items()}
        infos = ModelFiles(tmp_path, [Shard(tmp_path / "model", tensors, {})]).describe()
        for name, (shape, layer) in form.items():
            info, role = infos[name], role_of(infos[name])
            assert role != "head" or js.heads(name, None), name
            if len(shape) < 2 or name.endswith(("bias", "original0")):
                assert role == "other", name
            elif not layer:
                assert role in ("other", "unknown") or name.endswith("in_proj_weight"), name
            elif layer in ROLES:
                assert role == ROLES[layer], name
            else:
                assert role == "weight" or (role in ROLES.values() and SPARED.search(name)), name
            if role == "other" or not layer:
                continue
            if info.assumed:
                assert UNSETTLED.search(name) or layer == "_ConvTransposeNd", name
            else:
                stack, _, inputs, outputs = info.layout.resolve(len(shape))
                assert (stack, inputs, outputs) == AXES[layer], name
