"""Removing whole blocks, and the ordinary checkpoints that smaller models get."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxsparse as js
from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import flatten, replace_leaves
from jaxsparse.models.architectures.settings import BlockSizes
from jaxsparse.models.block_refit import refit_blocks
from jaxsparse.models.depth import remove_blocks, with_blocks
from jaxsparse.models.model import with_config
from tests.models.helpers import DATA, ENCODERS, IDS, copy_model, edit_config, stored

WINDOWS = np.random.default_rng(0).integers(32, size=(4, 16, 16))
UNSEEN = np.random.default_rng(1).integers(32, size=(16, 16))


def remove(model, params, batches, keep):
    return remove_blocks(model, params, batches, keep, progress=False)


def outputs(model, params, batch):
    fn = model.outputs if isinstance(batch, dict) else model.logits
    return np.asarray(jax.jit(fn)(params, batch))


def sentences(model, seed, padding=0):
    """Rows of 0 to 8 tokens. `padding` is the id after them."""
    rng = np.random.default_rng(seed)
    mask = np.arange(8) < rng.integers(9, size=(128, 1))
    ids = np.where(mask, rng.integers(5, model.config.vocab, mask.shape), padding)
    batch = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    return {name: batch[name].astype(np.int32) for name in model.input_names}


def with_idle_blocks(model, params, idle):
    """The params in which these blocks add nothing to the stream."""
    architecture = model.architecture
    starts = []
    for index in idle:
        for layer in (architecture.attention_output, architecture.mlp_output):
            starts.append(f"{architecture.block.format(index)}/{layer}/")
    leaves = flatten(params)
    zeros = {path: 0 * leaves[path] for path in leaves if path.startswith(tuple(starts))}
    return replace_leaves(params, zeros)


def saved(model, params, folder):
    js.models.save(model, params, folder)
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("idle", [(0, 1), (1, 3), (3, 4)])
def test_idle_blocks_go_and_nothing_changes(idle):
    model, params = with_blocks(*js.models.load(DATA / "gpt2"), [0, 1, 0, 1, 1])
    params = with_idle_blocks(model, params, idle)
    small, new, removed = remove(model, params, WINDOWS, 3)
    assert removed == idle
    assert small.config.depth == 3
    np.testing.assert_allclose(
        outputs(small, new, UNSEEN), outputs(model, params, UNSEEN), atol=1e-4
    )


@pytest.mark.slow
def test_an_encoder_with_empty_branches_loses_blocks():
    model, params = js.models.load(ENCODERS / "classifier")
    blocks = (BlockSizes(4, 4, 0), BlockSizes(4, 4, 32), BlockSizes(0, 0, 0))
    model = with_config(model, blocks=blocks)
    leaves = flatten(params)
    cut = {
        path: leaves[path][tuple(map(slice, shape))] for path, shape in model.param_shapes.items()
    }
    batch = sentences(model, 0)
    params = replace_leaves(params, cut)
    dense = outputs(model, params, batch)
    for kept in ([0, 2], [1, 2]):
        small, plain = with_blocks(model, params, kept)
        new = plain | refit_blocks(model, params, small, [batch], kept, progress=False)
        error = np.square(outputs(small, new, batch) - dense).mean()
        assert error < np.square(outputs(small, plain, batch) - dense).mean()


def test_earlier_zeros_stay():
    model, params = js.models.load(ENCODERS / "classifier")
    params, _ = js.prune(params, js.NM(2, 4))
    _, new, removed = remove(model, params, [sentences(model, 0)], 2)
    _, old = with_blocks(model, params, [index for index in range(3) if index not in removed])
    changed = 0
    for path, leaf in flatten(old).items():
        if path.endswith("kernel"):
            np.testing.assert_array_equal(flatten(new)[path] == 0, leaf == 0)
            changed += not np.array_equal(flatten(new)[path], leaf)
    assert changed


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "classifier",
        pytest.param("tagger", marks=pytest.mark.slow),
        pytest.param("cross-encoder", marks=pytest.mark.slow),
        pytest.param("xlm-roberta", marks=pytest.mark.slow),
    ],
)
def test_an_encoder_is_refitted_without_its_padding(name, tmp_path):
    model, params = js.models.load(ENCODERS / name)
    pad = model.config.pad_token
    small, new, removed = remove(model, params, [sentences(model, i, pad) for i in range(4)], 2)
    _, other, _ = remove(model, params, [sentences(model, i, 7) for i in range(4)], 2)
    for path, leaf in flatten(new).items():
        np.testing.assert_allclose(flatten(other)[path], leaf, atol=1e-5)

    unseen = sentences(model, 9, pad)
    real = unseen["attention_mask"] != 0
    real = real if model.task == "tokens" else real.any(1)
    dense = outputs(model, params, unseen)[real]
    plain = with_blocks(model, params, [index for index in range(3) if index not in removed])
    refitted = outputs(small, new, unseen)
    plain_error = np.square(outputs(*plain, unseen)[real] - dense).mean()
    assert np.square(refitted[real] - dense).mean() < 0.9 * plain_error

    assert "jaxsparse_blocks" not in saved(small, new, tmp_path)
    np.testing.assert_array_equal(outputs(*js.models.load(tmp_path), unseen), refitted)


def test_bad_arguments_are_refused():
    model, params = js.models.load(DATA / "gpt2")
    with pytest.raises(InputError, match="layers is 2, but the model has only 2 blocks"):
        remove(model, params, WINDOWS, 2)
    with pytest.raises(InputError, match="layers"):
        remove(model, params, WINDOWS, 0)
    with pytest.raises(InputError, match="no batches"):
        remove(model, params, [], 1)
    with pytest.raises(InputError, match="32"):
        remove(model, params, WINDOWS + 1, 1)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("kept", [0, 1])
def test_a_window_follows_its_block(kept, listed, tmp_path):
    folder = copy_model("qwen2", tmp_path)
    edit_config(folder, {}, drop=() if listed else ["layer_types"])
    config = saved(*with_blocks(*js.models.load(folder), [kept]), tmp_path / "small")
    assert config["num_hidden_layers"] == 1
    assert config["max_window_layers"] == 1 - kept
    if listed:
        assert config["layer_types"] == [["full_attention"], ["sliding_attention"]][kept]
    assert js.models.load(tmp_path / "small")[0].config.windows == [(None,), (4,)][kept]


def test_the_index_of_a_sharded_model_lists_what_remains(tmp_path):
    saved(*with_blocks(*js.models.load(DATA / "llama"), [1]), tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    tensors = stored(tmp_path)
    assert index["weight_map"].keys() == tensors.keys()
    assert not any(".layers.1." in name for name in tensors)
    old = stored(DATA / "llama")["model.layers.1.mlp.up_proj.weight"]
    np.testing.assert_array_equal(tensors["model.layers.0.mlp.up_proj.weight"], old)


def test_a_smaller_gpt2_has_an_ordinary_config_and_no_buffers(tmp_path):
    folder = copy_model("gpt2", tmp_path)
    masks = {f"transformer.h.{index}.attn.bias": np.tri(16, dtype=np.float32) for index in (0, 1)}
    safetensors.numpy.save_file(stored(folder) | masks, folder / "model.safetensors")
    model, params = with_blocks(*js.models.load(folder), [1])
    leaves = flatten(params)
    narrower = {path: leaves[path][..., :4] for path in leaves if "/c_fc/" in path}
    narrower["h.0/mlp/c_proj/kernel"] = leaves["h.0/mlp/c_proj/kernel"][:4]
    config = saved(model, replace_leaves(params, narrower), tmp_path / "small")
    assert (config["n_layer"], config["n_inner"]) == (1, 4)
    assert "jaxsparse_blocks" not in config
    assert not stored(tmp_path / "small").keys() & masks.keys()
    assert np.isfinite(outputs(*js.models.load(tmp_path / "small"), IDS)).all()


def test_only_some_families_lose_heads_in_other_programs():
    can = {}
    for name in ("gpt2", "llama", "llama-biases", "mistral", "qwen2", "qwen3"):
        model, _ = js.models.load(DATA / name, host=True)
        can[name] = model.architecture.can_lose_heads(model.config)
    assert [name for name in can if can[name]] == ["llama", "mistral", "qwen3"]
