"""`js.models.prune`, where it takes more than the command gives it."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.models import architectures, checkpoints
from jaxsparse.models.architectures import gpt2
from jaxsparse.models.model import with_config
from jaxsparse.storage.model_files import open_model
from jaxsparse.storage.model_writer import ModelWriter
from tests.models.helpers import IDS, LOGITS, copy_model, edit_config, stored

WINDOWS = np.random.default_rng(0).integers(0, 32, (6, 8))
HALF = js.NM(2, 4)


@pytest.fixture
def llama(tmp_path):
    return js.models.load(copy_model("llama", tmp_path))


@pytest.mark.slow
def test_a_language_models_default_weighs_the_outputs_by_its_loss(llama):
    model, dense = llama
    rule = js.Rule(js.Unstructured(0.5), "layers.0/mlp")
    result = js.models.prune(model, dense, WINDOWS, pattern=rule)
    solver = js.ADMM(damping=0.2)
    batches = result.text.batches()
    expected = js.one_shot(model.logits, dense, batches, rule, solver=solver, loss="kl")
    np.testing.assert_equal(jax.device_get(result.masks), jax.device_get(expected.masks))
    assert result.record["recipe"]["loss"] == "kl"
    kept_by_output = np.sum(result.masks["layers.0/mlp/up_proj/kernel"], axis=0)
    assert np.ptp(kept_by_output) > len(dense["layers.0"]["mlp"]["up_proj"]["kernel"]) / 2


@pytest.mark.parametrize("name", ["where", "exclude"])
def test_uniform_refuses_a_selection_of_only_some_blocks(llama, name):
    with pytest.raises(ValueError, match=f"--{name} .* keeps all blocks alike"):
        js.models.prune(*llama, WINDOWS, flops=0.95, uniform=True, **{name: "layers.0/mlp"})


def test_token_ids_give_what_one_shot_gives_and_the_head_stays_dense(llama):
    model, dense = llama
    result = js.models.prune(model, dense, WINDOWS, pattern=HALF, solver=js.Wanda())
    rule = js.Rule(HALF, exclude=model.head)
    expected = js.one_shot(model.logits, dense, WINDOWS[:, None], rule, solver=js.Wanda())
    assert model.head
    np.testing.assert_equal(jax.device_get(result.masks), jax.device_get(expected.masks))
    pruned_model, params = result
    assert pruned_model == model
    np.testing.assert_equal(jax.tree.map(np.float32, params), jax.device_get(expected.params))
    assert str(result).startswith("Calibrated on 6 windows of the given ids, each of 8 tokens.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give one of pattern="),
        ({"pattern": HALF, "flops": 0.5}, "Give one of pattern="),
        ({"pattern": HALF, "uniform": True}, "go with flops="),
        ({"flops": 0.5, "solver": js.Wanda()}, "goes with pattern="),
        ({"flops": 50}, "For 50%, give 0.5"),
        ({"flops": 0.01}, "out of reach"),
        ({"flops": 0.5, "offload": True}, "on the device"),
        ({"pattern": HALF, "donate": True}, "needs offload=True"),
        ({"pattern": HALF, "distill": 0}, "distill is 0"),
        ({"pattern": HALF, "where": "mlpp"}, "matches no leaf"),
        ({"flops": 0.9, "exclude": "mlpp"}, "matches no leaf"),
        ({"pattern": js.Rule(HALF), "where": "mlp"}, "holds rules"),
        ({"pattern": HALF, "data": WINDOWS + 32}, "outside the model's vocabulary"),
        ({"pattern": HALF, "data": ["Some text."]}, "Give token ids"),
    ],
)
def test_mistakes_come_before_the_model_writes_its_text(llama, monkeypatch, options, message):
    monkeypatch.delattr("jaxsparse.models.calibration.sample_windows")
    with pytest.raises(ValueError, match=message):
        js.models.prune(*llama, **options)


def test_a_selection_too_small_for_the_flops_is_told_how_far_it_goes(llama):
    model, dense = llama
    flops = js.cost(model.hidden, dense, WINDOWS[:1]).flops
    removable = 8 * 2 * 3 * 8 * 7  # For 8 tokens, all but one of 8 units in 3 matrices of width 8.
    with pytest.raises(ValueError, match=f"reach: {1 - removable / flops:.1%} remain once all"):
        js.models.prune(model, dense, WINDOWS, flops=0.6, where="layers.0/mlp", exclude=[])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxsparse.PruningWarning")  # A head is a coarse step here.
def test_a_shrunk_result_is_saved_with_its_sizes_and_a_card(llama, tmp_path):
    (tmp_path / "model" / "README.md").write_text("# Llama")
    result = js.models.prune(*llama, WINDOWS, flops=0.7, uniform=True)
    js.models.save(*result, tmp_path / "out")
    dense, pruned = (stage.parameters for stage in result.stages.values())
    assert f"{pruned:,} of {dense:,} weights remain" in (tmp_path / "out/README.md").read_text()
    model, params = js.models.load(tmp_path / "out")
    assert model.config.block(0) == result.model.config.block(0)
    np.testing.assert_allclose(model.logits(params, IDS), result.model.logits(result.params, IDS))


def test_the_tensors_and_buffers_of_a_missing_block_are_left_out(tmp_path):
    folder = copy_model("gpt2", tmp_path)
    buffers = {f"transformer.h.{index}.attn.bias": np.ones(1, "f4") for index in (0, 1)}
    tensors = stored(folder) | buffers
    js.save(folder / "model.safetensors", tensors, {})
    model, params = js.models.load(folder, host=True)
    with open_model(folder) as files:
        writer = ModelWriter(files, tmp_path / "out")
        checkpoints.write(writer, with_config(model, depth=1), params, how=None)
    expected = {name: tensor for name, tensor in tensors.items() if ".h.1." not in name}
    del expected["transformer.h.0.attn.bias"]  # llama.cpp cannot convert it.
    np.testing.assert_equal(stored(tmp_path / "out"), expected)


def test_a_row_of_the_table_is_all_that_a_family_needs(tmp_path, monkeypatch):
    class Doubled(gpt2.GPT2):
        def __call__(self, ids, **options):
            return 2 * super().__call__(ids, **options)

    folder = copy_model("gpt2", tmp_path)
    defaults = {"doubled": gpt2.ARCHITECTURE.defaults["gpt2"]}
    row = dataclasses.replace(gpt2.ARCHITECTURE, module=Doubled, defaults=defaults)
    monkeypatch.setattr(architectures, "ARCHITECTURES", (*architectures.ARCHITECTURES, row))
    edit_config(folder, {"model_type": "doubled"})
    js.models.save(*js.models.load(folder), tmp_path / "out")
    doubled, params = js.models.load(tmp_path / "out")
    np.testing.assert_allclose(jax.jit(doubled.logits)(params, IDS), 2 * LOGITS["gpt2"], atol=4e-5)
