"""Tiny checkpoints, and their outputs, both written by transformers 5.27."""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

DATA = Path(__file__).parents[1] / "data" / "language_models"
LOGITS = dict(np.load(DATA / "logits.npz"))
IDS = LOGITS["ids"]
WORDS = [f"w{index}" for index in range(32)]
ENCODERS = DATA.with_name("encoders")


def stored(folder):
    files = folder.glob("model*.safetensors")
    return {k: v for file in files for k, v in safetensors.numpy.load_file(file).items()}


def copy_model(name, parent):
    """A model in `parent/model` with a tokenizer, and 80 tokens of text in `parent/text.txt`."""
    folder = shutil.copytree(DATA / name, parent / "model")
    tokenizer = {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 8,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: index for index, word in enumerate(WORDS)},
            "unk_token": "w0",
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (parent / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS, 80)))
    return folder


def copy_encoder(name, parent):
    """One of `ENCODERS` in `parent/model`. Its tokenizer knows `WORDS`, and any ASCII letter."""
    return shutil.copytree(ENCODERS / name, parent / "model")


def edit_config(folder, changes, drop=()):
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in drop} | changes
    (folder / "config.json").write_text(json.dumps(config))


def edit_json(file, changes):
    file.write_text(json.dumps(json.loads(file.read_text("utf-8")) | changes))


def edit_tokenizer(folder, changes):
    edit_json(folder / "tokenizer.json", changes)


def add_special_tokens(folder, template):
    """Makes the tokenizer wrap every text, `$`, as in `"w1 $ w2"`."""
    single = [
        {"Sequence": {"id": "A", "type_id": 0}}
        if word == "$"
        else {"SpecialToken": {"id": word, "type_id": 0}}
        for word in template.split()
    ]
    processor = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {
            word: {"id": word, "ids": [WORDS.index(word)], "tokens": [word]}
            for word in template.replace("$", "").split()
        },
    }
    edit_tokenizer(folder, {"post_processor": processor})
