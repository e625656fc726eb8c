"""Encoders against transformers 5.27 and sentence-transformers 6.3."""

import jax
import numpy as np
import pytest

import jaxsparse as js
from tests.models.helpers import ENCODERS
from tests.models.make_encoder_references import MODELS, PAIRS, TEXTS

REFERENCES = dict(np.load(ENCODERS / "references.npz"))


@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_outputs_equal_the_references(name, tmp_path):
    model, params = js.models.load(ENCODERS / name, host=True)
    batch = model.tokenize(TEXTS, PAIRS if name in ("cross-encoder", "roberta") else None)
    expected = {key for key in REFERENCES if key.startswith(f"{name}/")}
    expected.discard("classifier/token_type_ids")  # Its model ignores them.
    assert {f"{name}/{key}" for key in [*batch, "outputs"]} == expected
    for key, array in batch.items():
        np.testing.assert_array_equal(array, REFERENCES[f"{name}/{key}"])
    outputs = jax.jit(model.outputs)(params, batch)
    np.testing.assert_allclose(outputs, REFERENCES[f"{name}/outputs"], atol=2e-5)

    js.models.save(model, params, tmp_path)
    copy, copied_params = js.models.load(tmp_path, host=True)
    assert (copy.config, copy.max_length) == (model.config, model.max_length)
    jax.tree.map(np.testing.assert_array_equal, copied_params, params)
