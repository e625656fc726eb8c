"""Writes the tiny encoders of `tests/data/encoders`, with their inputs and outputs.

It needs PyTorch and sentence-transformers: `python tests/models/make_encoder_references.py`.
"""

import json
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np

DATA = Path(__file__).parents[1] / "data" / "encoders"
TEXTS = [
    "A good film.",
    "dull",
    "The café was Naïve, 中文 too!",
    "w1 w2 [SEP] <pad> w31",
    " the plot is bad " * 20,
    "",
]
PAIRS = ["it is not bad", "the film is dull and " * 12, "w3", "Good?", "a plot " * 30, "a"]
WORDS = "the film plot is was and not it too good bad dull cafe naive".split()  # noqa: SIM905
WORDS += [f"w{index}" for index in range(32)]
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 40,
}
# The family, the class of transformers, and the labels.
MODELS = {
    "classifier": ("distilbert", "SequenceClassification", ["NEGATIVE", "POSITIVE"]),
    "cross-encoder": ("bert", "SequenceClassification", ["LABEL_0"]),
    "tagger": ("bert", "TokenClassification", ["O", "B-PER", "I-PER"]),
    "roberta": ("roberta", "SequenceClassification", ["no", "maybe", "yes"]),
    "embedder": ("bert", "", []),
    "xlm-roberta": ("xlm-roberta", "", []),
}


def write_tokenizer(name, family, folder):
    """Leaves the classifier and RoBERTa with vocabulary files alone, as old checkpoints are."""
    import tokenizers
    import transformers

    letters = [*string.ascii_lowercase, *string.digits]
    roberta_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if family == "xlm-roberta":
        pieces = [(token, 0.0) for token in roberta_tokens]
        pieces += [(f"▁{word}", -2.0) for word in WORDS]
        pieces += [(piece, -5.0) for piece in ["▁", "中", "é", *letters]]
        transformers.XLMRobertaTokenizer(vocab=pieces).save_pretrained(folder)
    elif family == "roberta":
        merges = ["t h", "th e", "Ġ the", "i s", "Ġ is", "o o"]
        tokens = roberta_tokens + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        tokens += [merge.replace(" ", "") for merge in merges]
        vocab = {token: index for index, token in enumerate(tokens)}
        (folder / "vocab.json").write_text(json.dumps(vocab), "utf-8")
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8")
    else:
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,!?中", "The", "café"]
        tokens += WORDS + letters + [f"##{letter}" for letter in letters]
        (folder / "vocab.txt").write_text("\n".join([*tokens, ""]), "utf-8")
        settings = {"do_lower_case": name != "tagger", "model_max_length": 32}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8")
        if name == "cross-encoder":
            transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)


def randomize(model):
    """Biases start at 0 and norms at 1, which hides faults."""
    for name, weight in model.named_parameters():
        is_scale = "norm" in name.lower() and name.endswith("weight")
        weight.data.normal_(float(is_scale), 0.3 if weight.ndim == 2 else 0.1)


def write_transformer(name, folder):
    import transformers

    family, task, labels = MODELS[name]
    options = {"hidden_dim" if family == "distilbert" else "intermediate_size": 32}
    options["vocab_size"] = 272 if family == "roberta" else 136
    if labels:
        options["id2label"] = dict(enumerate(labels))
    config = transformers.AutoConfig.for_model(family, **SIZES, **options)
    model = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel").from_config(
        config
    )
    randomize(model)
    model.save_pretrained(folder)
    write_tokenizer(name, family, folder)
    return model.eval()


def write_embedder(name):
    """One is like all-MiniLM-L6-v2. The other has several poolings, a Dense and a prompt."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    with tempfile.TemporaryDirectory() as temporary:
        write_transformer(name, Path(temporary))
        transformer = modules.Transformer(temporary, max_seq_length=24)
        if name == "embedder":
            rest = [modules.Pooling(16, "mean"), modules.Normalize()]
            options = {}
        else:
            pooling = modules.Pooling(16, ("max", "cls", "mean_sqrt_len_tokens"))
            rest = [pooling, modules.Dense(48, 8)]
            options = {"prompts": {"query": "it is "}, "default_prompt_name": "query"}
        model = SentenceTransformer(modules=[transformer, *rest], **options)
        model.save(str(DATA / name), create_model_card=False)
    model = SentenceTransformer(str(DATA / name))
    batch = model.preprocess(TEXTS, prompt=model.prompts.get(model.default_prompt_name))
    return batch, model.encode(TEXTS)


def write_classifier(name):
    import transformers

    model = write_transformer(name, DATA / name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DATA / name)
    pairs = PAIRS if name in ("cross-encoder", "roberta") else None
    length = 38 if name == "roberta" else None  # Its tokenizer names no limit.
    options = {"padding": True, "truncation": True, "max_length": length, "return_tensors": "pt"}
    batch = tokenizer(TEXTS, pairs, **options)
    return batch, model(**batch).logits.detach().numpy()


def main():
    import torch  # Not at the top, since pytest imports this file for its doctests.

    shutil.rmtree(DATA, ignore_errors=True)
    found = {}
    for name, (_, task, _) in MODELS.items():
        torch.manual_seed(0)
        batch, found[f"{name}/outputs"] = write_classifier(name) if task else write_embedder(name)
        for key in ("input_ids", "attention_mask", "token_type_ids"):
            if key in batch:
                found[f"{name}/{key}"] = batch[key].numpy().astype(np.int32)
    np.savez_compressed(DATA / "references.npz", **found)


if __name__ == "__main__":
    main()
