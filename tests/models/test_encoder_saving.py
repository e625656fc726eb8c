"""Shrunk encoders, through `save` and `load`."""

import json

import jax
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.models.model import with_config
from tests.models.helpers import ENCODERS, copy_encoder, stored
from tests.models.make_encoder_references import TEXTS


def cut_and_zeroed(model, params, sizes):
    """Params with the first heads and units of each block, and those with the rest switched off."""
    cut = jax.tree.map(np.array, params)
    zeroed = jax.tree.map(np.array, params)
    for index, (heads, units) in enumerate(sizes):
        block = model.block_params(cut, index)
        features = heads * model.config.head_size
        producers = [(block.query, features), (block.key, features), (block.value, features)]
        for layer, kept in [*producers, (block.up, units)]:
            layer.update(kernel=layer["kernel"][:, :kept], bias=layer["bias"][:kept])
        block.attention_output["kernel"] = block.attention_output["kernel"][:features]
        block.down["kernel"] = block.down["kernel"][:units]
        model.block_params(zeroed, index).attention_output["kernel"][features:] = 0
        model.block_params(zeroed, index).down["kernel"][units:] = 0
    return cut, zeroed


def saved(model, params, folder):
    js.models.save(model, params, folder)
    return *js.models.load(folder, host=True), json.loads((folder / "config.json").read_text())


def test_blocks_may_differ_and_lose_whole_branches(tmp_path):
    source = copy_encoder("classifier", tmp_path)
    (source / "README.md").write_text("# Model")
    model, params = js.models.load(source, host=True)
    cut, zeroed = cut_and_zeroed(model, params, [(3, 0), (1, 5), (0, 1)])
    small, small_params, config = saved(model, cut, tmp_path / "small")

    assert config["jaxsparse_blocks"][2] == {"heads": 0, "key_heads": 0, "mlp_width": 1}
    assert (config["n_heads"], config["hidden_dim"]) == (4, 32)  # So transformers refuses it.
    assert "`transformers` cannot load" in (tmp_path / "small/README.md").read_text()
    batch = model.tokenize(TEXTS)
    expected = jax.jit(model.outputs)(zeroed, batch)
    np.testing.assert_allclose(jax.jit(small.outputs)(small_params, batch), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "key"), [("classifier", "hidden_dim"), ("embedder", "intermediate_size")]
)
@pytest.mark.parametrize(
    ("sizes", "is_ordinary"), [((4, 7), True), ((2, 7), False), ((4, 0), False)]
)
def test_the_config_is_ordinary_where_it_can_be(name, key, sizes, is_ordinary, tmp_path):
    model, params = js.models.load(ENCODERS / name, host=True)
    small, _, config = saved(model, cut_and_zeroed(model, params, [sizes] * 3)[0], tmp_path)
    assert ("jaxsparse_blocks" not in config) == is_ordinary
    assert config[key] == (7 if is_ordinary else 32)
    assert (small.config.block(2).heads, small.config.block(2).mlp_width) == sizes


def test_a_model_with_fewer_blocks_is_saved_with_its_depth(tmp_path):
    model, params = js.models.load(ENCODERS / "tagger", host=True)
    params["encoder.layer.1"] = params.pop("encoder.layer.2")
    _, small_params, config = saved(with_config(model, depth=2), params, tmp_path)
    assert config["num_hidden_layers"] == 2
    assert "jaxsparse_blocks" not in config
    assert not [name for name in stored(tmp_path) if ".layer.2." in name]
    jax.tree.map(np.testing.assert_array_equal, small_params, params)


def test_the_modules_are_saved_and_no_other_copy_of_the_weights(tmp_path):
    source = copy_encoder("xlm-roberta", tmp_path)
    wanted = {path.relative_to(source) for path in source.rglob("*")}
    others = ["onnx/model.onnx", "openvino/openvino_model.bin", "openvino/openvino_config.json"]
    others += ["2_Dense/pytorch_model.bin", "0_Transformer/model.safetensors", "tf_model.h5"]
    for name in [*others, "0_Transformer/config.json"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text('{"model_type": "bert"}')

    model, params = js.models.load(source, host=True)
    params = jax.tree.map(lambda leaf: leaf + 1, params)
    output = tmp_path / "output"
    _, saved_params, _ = saved(model, params, output)
    assert {path.relative_to(output) for path in output.rglob("*")} == wanted
    assert "2_Dense.linear" in saved_params
    jax.tree.map(np.testing.assert_array_equal, saved_params, params)


@pytest.mark.slow
def test_what_shrink_returns_is_saved(tmp_path):
    model, params = js.models.load(ENCODERS / "roberta", host=True)
    batch = model.tokenize(TEXTS[:3])
    _, zeroed = cut_and_zeroed(model, params, [(2, 0), (3, 9), (0, 1)])
    masks = {}
    for index in range(3):
        block = f"encoder.layer.{index}"
        for layer in ("attention.output.dense", "output.dense"):
            masks[f"{block}/{layer}/kernel"] = zeroed[block][layer]["kernel"] != 0
    _, shrunk_params = js.shrink(model.outputs, params, masks, batch)

    small, small_params, _ = saved(model, shrunk_params, tmp_path)
    assert small.config.blocks == ((2, 2, 0), (3, 3, 9), (0, 0, 1))
    expected = jax.jit(model.outputs)(zeroed, batch)
    np.testing.assert_allclose(jax.jit(small.outputs)(small_params, batch), expected, atol=1e-5)
