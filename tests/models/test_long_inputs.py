"""Long windows and prompts, whose attention runs in blocks."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.models.architectures import layers
from tests.models.helpers import DATA, IDS, LOGITS


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(layers, "_MOST_SCORES", 16)
    monkeypatch.setattr(layers, "_BLOCK", 5)


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_blocks_give_the_logits_of_transformers(small_blocks, name):
    model, params = js.models.load(DATA / name)

    @jax.jit
    def run(params):
        _, cache = model.decode(params, IDS[:, :1], model.empty_cache(2, 16), 0)
        last, _ = model.decode(params, IDS[:, 1:], cache, 1)
        return model.logits(params, IDS), last

    every, last = run(params)
    np.testing.assert_allclose(every, LOGITS[name], atol=2e-5)
    np.testing.assert_allclose(last, LOGITS[name][:, -1], atol=2e-5)


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("method", ["logits", "decode"])
def test_memory_is_linear_in_the_length(method):
    model, params = js.models.load(DATA / "llama")
    config = dataclasses.replace(model.config, positions=2**15)
    model = dataclasses.replace(model, module=model.module.clone(config=config))

    def memory(length):
        args = [params, np.zeros((1, length), np.int32)]
        if method == "decode":
            args += [model.empty_cache(1, length), 0]
        compiled = jax.jit(getattr(model, method)).lower(*args).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(16_000) < 5 * memory(4_000)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxsparse.PruningWarning")  # A head is a coarse step here.
def test_heads_are_removed_as_they_are_without_blocks(request):
    model, params = js.models.load(DATA / "gpt2")
    batches = np.random.default_rng(0).integers(0, 32, (1, 16, 12))

    def pruned():
        def hidden(params, ids):
            return model.hidden(params, ids)

        return js.prune_channels(hidden, params, batches, js.Budget(flops=0.7), where="attn").masks

    expected = pruned()
    request.getfixturevalue("small_blocks")
    np.testing.assert_equal(jax.device_get(pruned()), jax.device_get(expected))
