"""ONNX files of encoders, run in ONNX Runtime, against transformers' outputs and JAX's."""

import collections

import jax
import numpy as np
import onnx
import onnx.reference
import onnx_ir
import onnxruntime
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

import jaxsparse as js
from jaxsparse.models.model import resized, with_config
from jaxsparse.models.onnx_export import encoder_graph, files
from tests.models.helpers import DATA, ENCODERS
from tests.models.make_encoder_references import MODELS, TEXTS

REFERENCES = dict(np.load(ENCODERS / "references.npz"))


def run(path, batch):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {name: np.asarray(x, np.int64) for name, x in batch.items()})[0]


def operators(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def shrunk(name, sizes):
    """A tiny model whose blocks keep their first `(heads, units)`."""
    model, params = js.models.load(ENCODERS / name, host=True)
    for index, (heads, units) in enumerate(sizes):
        block = model.block_params(params, index)
        features = heads * model.config.head_size
        for layer in (block.query, block.key, block.value):
            layer.update(kernel=layer["kernel"][:, :features], bias=layer["bias"][:features])
        block.attention_output["kernel"] = block.attention_output["kernel"][:features]
        block.up.update(kernel=block.up["kernel"][:, :units], bias=block.up["bias"][:units])
        block.down["kernel"] = block.down["kernel"][:units]
    return model, params


def write_unchecked(model, params, path, keep_padding=False):
    onnx_ir.save(encoder_graph.build(resized(model, params), params, keep_padding), path)
    return path


@pytest.mark.parametrize("keep_padding", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_outputs_equal_those_of_transformers(name, keep_padding, tmp_path):
    model, params = js.models.load(ENCODERS / name, host=True)
    params = jax.tree.map(lambda leaf: leaf.astype(np.float32), params)
    path = write_unchecked(model, params, tmp_path / "model.onnx", keep_padding)
    onnx.checker.check_model(path, full_check=True)
    assert ("NonZero" in operators(path)) != keep_padding

    batch = {key: REFERENCES[f"{name}/{key}"] for key in model.input_names}
    expected = REFERENCES[f"{name}/outputs"]
    if model.task == "tokens":
        expected = expected * batch["attention_mask"][:, :, None]
    np.testing.assert_allclose(run(path, batch), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "sizes", "activation"),
    [
        ("classifier", [(0, 5), (3, 0), (0, 7)], "gelu_tanh"),
        pytest.param("classifier", [(0, 5), (0, 0), (0, 0)], "relu", marks=pytest.mark.slow),
        pytest.param("tagger", [(1, 0), (0, 0), (2, 9)], "gelu", marks=pytest.mark.slow),
        pytest.param("xlm-roberta", [(3, 32), (1, 1), (0, 0)], "gelu", marks=pytest.mark.slow),
    ],
)
def test_blocks_may_differ_and_be_empty(name, sizes, activation, tmp_path):
    model, params = shrunk(name, sizes)
    model = with_config(model, activation=activation)
    exported = js.models.export(model, params, tmp_path / "model.onnx")
    assert exported.files == (tmp_path / "model.onnx",)
    assert exported.difference < 2e-5

    batch = model.tokenize(TEXTS)
    batch["attention_mask"][0, :2] = 0  # Padding need not be on the right.
    expected = jax.jit(resized(model, params).outputs)(params, batch)
    if model.task == "tokens":
        expected = expected * batch["attention_mask"][:, :, None]
    np.testing.assert_allclose(run(exported.files[0], batch), expected, atol=2e-5)

    # A second runtime, which knows the standard operators only.
    reference = onnx.reference.ReferenceEvaluator(str(exported.files[0]))
    (found,) = reference.run(None, {key: x.astype(np.int64) for key, x in batch.items()})
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize(("name", "weights"), [("classifier", 12), ("embedder", 8)])
def test_quantize_dynamic_takes_every_weight(name, weights, tmp_path):
    model, params = shrunk(name, [(2, 0), (0, 20), (3, 8)])
    path = write_unchecked(model, params, tmp_path / "model.onnx")
    int8 = tmp_path / "int8.onnx"
    quantize_dynamic(path, int8, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)

    assert operators(int8)["MatMulInteger"] == weights
    graph = onnx.load(int8).graph
    stored = {tensor.name for tensor in graph.initializer}
    assert not [node for node in graph.node if node.op_type == "MatMul" and stored & {*node.input}]
    batch = model.tokenize(TEXTS)
    expected = run(path, batch)
    assert np.linalg.norm(run(int8, batch) - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("keep_padding", [False, True])
@pytest.mark.parametrize("name", ["cross-encoder", "roberta"])
def test_bad_inputs_are_errors_that_name_the_input(name, keep_padding, tmp_path):
    model, params = js.models.load(ENCODERS / name, host=True)
    path = write_unchecked(model, params, tmp_path / "model.onnx", keep_padding)
    c = model.config

    def batch(length=4, **changes):
        ones = np.ones((2, length))
        given = {"input_ids": 5 * ones, "attention_mask": ones, "token_type_ids": ones} | changes
        return {key: given[key] for key in model.input_names}

    assert np.isfinite(run(path, batch(c.positions))).all()
    assert np.isfinite(run(path, batch(attention_mask=np.zeros((2, 4))))).all()
    cases = [
        ("input_ids_must_be_in_range", batch(input_ids=np.full((2, 4), c.vocab))),
        ("input_ids_must_be_in_range", batch(input_ids=np.full((2, 4), -1))),
        ("length_must_be_in_range", batch(c.positions + 1)),
        ("inputs_must_have_one_shape", batch(attention_mask=np.ones((4, 2)))),
        ("inputs_must_have_one_shape", batch(attention_mask=np.ones((1, 4)))),
    ]
    if "token_type_ids" in model.input_names:
        cases.append(("token_type_ids_must_be", batch(token_type_ids=np.full((2, 4), 2))))
    for message, inputs in cases:
        with pytest.raises(Exception, match=message):
            run(path, inputs)


@pytest.mark.slow
def test_weights_beyond_protobufs_limit_go_to_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_WEIGHT_BYTES", 1000)
    model, params = js.models.load(ENCODERS / "classifier")
    exported = js.models.export(model, params, tmp_path / "new" / "model.onnx")
    assert sorted((tmp_path / "new").iterdir()) == list(exported.files)
    assert [file.name for file in exported.files] == ["model.onnx", "model.onnx.data"]
    found = run(exported.files[0], model.tokenize(TEXTS))
    np.testing.assert_allclose(found, REFERENCES["classifier/outputs"], atol=2e-5)


def test_a_file_that_differs_from_jax_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder_graph, "_MASKED", 0.0)
    model, params = js.models.load(ENCODERS / "classifier")
    path = tmp_path / "model.onnx"
    path.write_text("old")
    with pytest.raises(RuntimeError, match="differ from JAX's"):
        js.models.export(model, params, path, force=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_language_model_and_damaged_weights_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"is a language model.*convert_hf_to_gguf"):
        js.models.export(*js.models.load(DATA / "gpt2", host=True), tmp_path / "model.onnx")
    model, params = js.models.load(ENCODERS / "classifier", host=True)
    params["classifier"]["bias"] = np.full(2, np.nan)
    with pytest.raises(ValueError, match="NaN or infinity in classifier/bias"):
        js.models.export(model, params, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
