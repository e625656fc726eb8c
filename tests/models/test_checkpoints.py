import json
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxsparse as js
from tests.models.helpers import DATA, IDS, LOGITS, copy_model, edit_config, stored

EDITS = json.loads((DATA / "config_edits.json").read_text())
SPARSE = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def assert_logits(folder, expected, **options):
    model, params = js.models.load(folder, **options)
    np.testing.assert_allclose(jax.jit(model.logits)(params, IDS), expected, atol=2e-5)
    return model, params


@pytest.fixture
def folder(tmp_path):
    return copy_model("llama", tmp_path)


@pytest.mark.parametrize("name", ["gpt2", "llama", "llama-biases", "mistral", "qwen2", "qwen3"])
def test_the_models_give_the_logits_of_transformers_and_save_what_they_read(name, tmp_path):
    js.models.save(*assert_logits(DATA / name, LOGITS[name]), tmp_path)
    for file in (DATA / name).iterdir():
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()


def test_params_on_the_host_keep_their_dtype_and_compute_in_float32():
    _, params = assert_logits(DATA / "llama", LOGITS["llama"], host=True)
    kinds = {(type(leaf), leaf.dtype.name) for leaf in jax.tree.leaves(params)}
    assert kinds == {(np.ndarray, "bfloat16")}


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.filterwarnings("ignore:config.json ties")
@pytest.mark.parametrize("name", EDITS)
def test_a_config_is_read_as_transformers_reads_it(name, tmp_path):
    folder = copy_model(EDITS[name]["model"], tmp_path)
    edit_config(folder, EDITS[name]["set"], EDITS[name]["drop"])
    assert_logits(folder, LOGITS[name])


def test_a_head_that_differs_from_the_tied_embedding_is_used_with_a_warning(tmp_path):
    folder = copy_model("gpt2", tmp_path)
    tensors = stored(folder)
    tensors["lm_head.weight"] = 2 * tensors["transformer.wte.weight"]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.warns(UserWarning, match="lm_head.weight differs"):
        model, params = js.models.load(folder)
    np.testing.assert_allclose(jax.jit(model.logits)(params, IDS), 2 * LOGITS["gpt2"], atol=4e-5)
    js.models.save(model, params, tmp_path / "out")
    np.testing.assert_equal(stored(tmp_path / "out"), tensors)


@pytest.mark.parametrize("twice", [False, True])
def test_a_tied_table_may_be_stored_as_the_head(twice, tmp_path):
    folder, table = copy_model("qwen2", tmp_path), "model.embed_tokens.weight"
    tensors = stored(folder)
    tensors["lm_head.weight"] = tensors[table] if twice else tensors.pop(table)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    model, params = assert_logits(folder, LOGITS["qwen2"])
    js.models.save(model, jax.tree.map(lambda leaf: 2 * np.asarray(leaf), params), tmp_path / "out")
    np.testing.assert_equal(stored(tmp_path / "out"), {k: 2 * v for k, v in tensors.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type 'gemma'.* js.one_shot"),
        ({"attention_bias": True}, "lacks layers.0.self_attn.k_proj.bias"),
        ({"hidden_act": "gelu"}, "config.json: hidden_act is 'gelu'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor is None"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"num_hidden_layers": 3}, "lacks layers.2"),
        ({"num_hidden_layers": 1}, "holds layers.1"),
        ({"num_hidden_layers": "2"}, "must be a whole number"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"quantization_config": {"bits": 8}}, "is quantized"),
        ({"compression_config": SPARSE | {"config_groups": {"a": {}}}}, "is quantized"),
        ({"quantization_config": SPARSE | {"sparsity_config": {"format": "x"}}}, "is quantized"),
        ({"is_causal": False}, "is_causal is False"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config is"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "has 'linear_attention'"),
        ({"head_dim": 3}, "need an even number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"vocab_size": 2**70}, "vocab_size is"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps is"),
        ({"model_type": "gpt2", "num_attention_heads": 100}, "n_head is 100, which does not"),
        ({"jaxsparse_blocks": [{"heads": 3, "key_heads": 2, "mlp_width": 8}] * 2}, "not divide"),
        ({"intermediate_size": 4}, "config.json implies"),
    ],
)
def test_a_checkpoint_that_the_models_would_misread_is_refused(folder, change, message):
    edit_config(folder, change)
    with pytest.raises(ValueError, match=message):
        js.models.load(folder)


def test_biases_that_the_config_denies_are_not_dropped(tmp_path):
    folder = copy_model("llama-biases", tmp_path)
    edit_config(folder, {"mlp_bias": False})
    with pytest.raises(ValueError, match=r"holds layers.0.mlp.down_proj.bias"):
        js.models.load(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model-00001-of-00002.safetensors"]
)
@pytest.mark.parametrize("cause", ["not valid JSON|truncated|not a tokenizer", "Git LFS pointer"])
def test_a_file_that_is_not_all_there_is_named(folder, name, cause):
    file = folder / name
    file.write_bytes(POINTER.encode() if "LFS" in cause else file.read_bytes()[:-9])
    with pytest.raises(js.FileFormatError, match=f"{name}: .*({cause})"):
        js.models.load(folder)[0].tokenizer.encode("w1")


def test_other_weight_files_are_left_behind_and_a_chat_template_comes_along(folder, tmp_path):
    old = stored(folder)
    safetensors.numpy.save_file(
        {k: 2 * v for k, v in old.items()}, folder / "model.old.safetensors"
    )
    (folder / "pytorch_model.bin").write_bytes(b"dense")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    js.models.save(*js.models.load(folder), tmp_path / "out")
    np.testing.assert_equal(stored(tmp_path / "out"), old)
    assert not (tmp_path / "out" / "pytorch_model.bin").exists()
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == "{{ messages }}"


def test_save_refuses_other_params_and_a_folder_in_use(folder, tmp_path):
    model, params = js.models.load(folder)
    with pytest.raises(ValueError, match="The params need"):
        js.models.save(model, {"params": params}, tmp_path / "out")
    with pytest.raises(ValueError, match="already holds something"):
        js.models.save(model, params, folder)
    assert not (tmp_path / "out").exists()


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs tokenizers.*\[hf\]"):
        js.models.load(folder)[0].tokenizer.encode("w1")


def test_a_shrunk_model_is_saved_with_its_sizes(folder, tmp_path):
    model, params = js.models.load(folder)
    params = jax.tree.map(np.array, params)
    for block in ("layers.0", "layers.1"):
        params[block]["mlp"]["down_proj"]["kernel"][4:] = 0
    expected = model.logits(params, IDS)
    for block in ("layers.0", "layers.1"):
        for name, layer in params[block]["mlp"].items():
            layer["kernel"] = layer["kernel"][:4] if name == "down_proj" else layer["kernel"][:, :4]
    js.models.save(model, params, tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["intermediate_size"] == 4
    assert_logits(tmp_path / "out", expected)

    params["layers.0"]["mlp"]["up_proj"]["kernel"] = np.zeros((model.config.width, 0))
    with pytest.raises(ValueError, match="keep_branches=True"):
        js.models.save(model, params, tmp_path / "empty")


def test_a_tensor_with_control_characters_is_named_as_text(tmp_path):
    folder = copy_model("qwen2", tmp_path)
    tensors = stored(folder) | {"\x1b[2Jextra.weight": np.zeros(1, np.float32)}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"holds \\x1b\[2Jextra.weight"):
        js.models.load(folder)


def test_a_llama_whose_heads_do_not_divide_its_width_is_written_as_a_mistral(folder, tmp_path):
    model, params = js.models.load(folder)
    for block in ("layers.0", "layers.1"):  # A third head, which adds nothing.
        attention = params[block]["self_attn"]
        attention["q_proj"]["kernel"] = np.pad(attention["q_proj"]["kernel"], [(0, 0), (0, 8)])
        attention["o_proj"]["kernel"] = np.pad(attention["o_proj"]["kernel"], [(0, 8), (0, 0)])
    edit_config(folder, {"transformers_version": "4.45.0", "quantization_config": SPARSE})
    js.models.save(model, params, tmp_path / "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["transformers_version"] == "5.0.0"
    assert "quantization_config" not in config
    assert (config["model_type"], config["num_attention_heads"]) == ("mistral", 3)
    assert config["sliding_window"] is None
    assert_logits(tmp_path / "out", LOGITS["llama"])


def test_a_config_that_only_describes_zeros_is_no_obstacle(folder):
    edit_config(folder, {"quantization_config": SPARSE, "is_causal": True})
    assert_logits(folder, LOGITS["llama"])


@pytest.mark.parametrize(
    ("name", "message"), [("hf_quant_config.json", "quantized"), ("adapter_config.json", "Merge")]
)
def test_a_file_that_changes_the_function_is_refused(folder, name, message):
    (folder / name).write_text("{}")
    with pytest.raises(js.FileFormatError, match=f"{name}: .*{message}"):
        js.models.load(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [("mlp.up_proj.weight_scale_inv", "is quantized"), ("self_attn.sinks", "has no place for")],
)
def test_a_tensor_that_changes_the_function_is_refused(tmp_path, name, message):
    folder = copy_model("qwen2", tmp_path)
    extra = ["layers.0.self_attn.rotary_emb.inv_freq", f"layers.1.{name}"]
    tensors = stored(folder) | {f"model.{each}": np.ones(1, np.float32) for each in extra}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        js.models.load(folder)


def test_save_tells_the_card_what_was_pruned_from_any_working_folder(folder, tmp_path, monkeypatch):
    (folder / "README.md").write_text("# Llama")
    monkeypatch.chdir(tmp_path)
    model, params = js.models.load("model", host=True)
    monkeypatch.chdir(tmp_path.parent)
    js.models.save(model, params, tmp_path / "same")
    assert (tmp_path / "same" / "README.md").read_text() == "# Llama"
    pruned, _ = js.prune(params, js.Rule(js.NM(1, 4), "mlp"))
    js.models.save(model, pruned, tmp_path / "out")
    assert "In 6 layers, 75% of the weights are zero" in (tmp_path / "out/README.md").read_text()


def test_save_writes_no_nan(folder, tmp_path):
    model, params = js.models.load(folder, host=True)
    params["norm"]["scale"] = np.full(model.config.width, np.nan, np.float32)
    with pytest.raises(ValueError, match="NaN or infinity in norm/scale"):
        js.models.save(model, params, tmp_path / "out")
    assert not (tmp_path / "out").exists()
