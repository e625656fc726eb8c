"""Encoders against transformers 5.27 and sentence-transformers 6.3, and what they refuse."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxsparse as js
from tests.models.helpers import ENCODERS, copy_encoder, edit_config, edit_json, stored
from tests.models.make_encoder_references import MODELS, PAIRS, TEXTS

REFERENCES = dict(np.load(ENCODERS / "references.npz"))


def load(name):
    return js.models.load(ENCODERS / name, host=True)


@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_outputs_equal_the_references(name):
    model, params = load(name)
    batch = model.tokenize(TEXTS, PAIRS if name in ("cross-encoder", "roberta") else None)
    expected = {key for key in REFERENCES if key.startswith(f"{name}/")}
    expected.discard("classifier/token_type_ids")  # Its model ignores them.
    assert {f"{name}/{key}" for key in [*batch, "outputs"]} == expected
    for key, array in batch.items():
        np.testing.assert_array_equal(array, REFERENCES[f"{name}/{key}"])

    with_empty_row = {key: np.pad(array, ((0, 1), (0, 0))) for key, array in batch.items()}
    outputs = np.asarray(jax.jit(model.outputs)(params, with_empty_row))
    np.testing.assert_allclose(outputs[:-1], REFERENCES[f"{name}/outputs"], atol=2e-5)
    assert np.isfinite(outputs[-1]).all()


@pytest.mark.parametrize(
    ("name", "problem_type", "expected"),
    [
        ("classifier", None, ("classification", ("NEGATIVE", "POSITIVE"), "kl", 32)),
        ("roberta", "regression", ("classification", ("no", "maybe", "yes"), "mse", 38)),
        ("cross-encoder", None, ("classification", ("LABEL_0",), "mse", 32)),
        ("tagger", None, ("tokens", ("O", "B-PER", "I-PER"), "kl", 32)),
        ("embedder", None, ("embedding", (), "mse", 24)),
    ],
)
def test_the_folder_tells_the_task(name, problem_type, expected, tmp_path):
    folder = copy_encoder(name, tmp_path)
    edit_config(folder, {"problem_type": problem_type})
    model, _ = js.models.load(folder, host=True)
    assert (model.task, model.labels, model.loss, model.max_length) == expected
    assert model.encode("a " * 50).truncated
    assert not model.encode("a").truncated


def test_an_old_checkpoint_loads_and_keeps_its_names(tmp_path):
    folder = copy_encoder("embedder", tmp_path)
    tensors = {"bert.embeddings.position_ids": np.arange(40)[None]}
    for name, tensor in stored(folder).items():
        old_name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        tensors[f"bert.{old_name}"] = tensor
    unused = {"cls.predictions.bias": np.zeros(136, np.float32)}
    safetensors.numpy.save_file(tensors | unused, folder / "model.safetensors")
    pooling = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 9}')

    model, params = js.models.load(folder, host=True)
    assert (model.config.pooling, model.max_length) == (("cls", "mean"), 9)
    jax.tree.map(np.testing.assert_array_equal, params, load("embedder")[1])
    js.models.save(model, params, tmp_path / "copy")
    assert stored(tmp_path / "copy").keys() == tensors.keys()


@pytest.mark.parametrize(
    ("settings", "text", "tokens"),
    [
        ({}, "The café a中a", "the cafe a 中 a"),
        ({"do_lower_case": False}, "The café", "The café"),
        ({"strip_accents": False}, "The café", "the café"),
        ({"tokenize_chinese_chars": False}, "a中a", "[UNK]"),
        ({"truncation_side": "left", "model_max_length": 4}, "a b c", "b c"),
    ],
)
@pytest.mark.parametrize("name", ["classifier", "cross-encoder"])
def test_the_tokenizer_obeys_its_config(name, settings, text, tokens, tmp_path):
    folder = copy_encoder(name, tmp_path)
    edit_json(folder / "tokenizer_config.json", settings)
    vocab = (folder / "vocab.txt").read_text("utf-8").split()
    ids = js.models.load(folder, host=True)[0].encode(text).ids
    assert [vocab[index] for index in ids] == ["[CLS]", *tokens.split(), "[SEP]"]


@pytest.mark.parametrize("name", ["classifier", "embedder"])
def test_a_token_that_was_added_to_the_vocabulary_is_not_split(name, tmp_path):
    folder = copy_encoder(name, tmp_path)
    size = len((ENCODERS / "classifier/vocab.txt").read_text("utf-8").split())
    (folder / "added_tokens.json").write_text(json.dumps({"sci-fi": size}))
    assert js.models.load(folder, host=True)[0].encode("Sci-Fi").ids == [2, size, 3]


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("tagger", "config.json", {"architectures": ["BertForMaskedLM"]}, "Fine-tune it"),
        ("tagger", "config.json", {"architectures": None}, "must be a sequence classifier"),
        ("tagger", "config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("tagger", "config.json", {"is_decoder": True}, "is_decoder"),
        ("tagger", "config.json", {"hidden_act": "quick_gelu"}, "quick_gelu"),
        ("tagger", "config.json", {"id2label": {"1": "O"}}, "id2label must"),
        ("tagger", "config.json", {"id2label": {"0": "O"}}, "config.json implies"),
        ("tagger", "tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "Japan"),
        ("tagger", "tokenizer_config.json", {"cls_token": "<s>"}, "not in the vocabulary"),
        ("tagger", "tokenizer_config.json", {"added_tokens_decoder": {"x": "y"}}, "the id 'x'"),
        ("embedder", "1_Pooling/config.json", {"pooling_mode": "lasttoken"}, "lasttoken"),
        ("embedder", "config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        ("embedder", "config_sentence_transformers.json", {"model_type": "ColBERT"}, "ColBERT"),
        ("xlm-roberta", "1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("xlm-roberta", "2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("xlm-roberta", "2_Dense/config.json", {"bias": False}, "and nothing else"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(name, file, change, message, tmp_path):
    folder = copy_encoder(name, tmp_path)
    edit_json(folder / file, change)
    with pytest.raises(ValueError, match=message):
        js.models.load(folder, host=True)[0].encode("a")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("normalize.Normalize", "LSTM", "Pooling LSTM"), ("1_Pooling", "../x", "a folder like")],
)
def test_other_modules_are_refused(old, new, message, tmp_path):
    file = copy_encoder("embedder", tmp_path) / "modules.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(js.FileFormatError, match=message):
        js.models.load(file.parent)


def test_bad_inputs_are_refused():
    model, params = load("cross-encoder")
    batch = model.tokenize(["a"], ["b"])
    with pytest.raises(ValueError, match="in a list"):
        model.tokenize("a film")
    with pytest.raises(ValueError, match="pairs has 1"):
        model.tokenize(["a", "b"], ["c"])
    with pytest.raises(ValueError, match="one is a float"):
        model.tokenize([float("nan")])
    with pytest.raises(ValueError, match="must be a dict with input_ids"):
        model.outputs(params, batch["input_ids"])
    with pytest.raises(ValueError, match="token_type_ids has -1"):
        model.outputs(params, batch | {"token_type_ids": -batch["token_type_ids"]})
    with pytest.raises(ValueError, match="takes 1 to 40"):
        model.outputs(params, model.pad([model.encode("a")], length=41))


def test_what_needs_a_language_model_refuses_an_encoder():
    model, params = load("classifier")
    with pytest.raises(ValueError, match="this is an encoder"):
        js.models.perplexity(model.outputs, params, [[1, 2]])
    with pytest.raises(ValueError, match="this is an encoder"):
        js.models.generate(model.outputs, params, [[1, 2]], (), 4)
    with pytest.raises(ValueError, match="this is an encoder"):
        js.models.sample_windows(model, params, 1, key=jax.random.key(0))
