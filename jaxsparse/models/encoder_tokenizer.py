"""An encoder's tokenizer, put together from its folder as `transformers` does."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

from jaxsparse.core.errors import InputError
from jaxsparse.models.architectures.settings import Settings
from jaxsparse.models.text import read_text
from jaxsparse.models.tokenizer import Tokenizer
from jaxsparse.storage.errors import FileFormatError
from jaxsparse.storage.huggingface import read_config, read_json, read_json_if_present

_CONFIG = "tokenizer_config.json"
FILES = (
    _CONFIG,
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
"""All that this module reads."""

# Other classes, such as BertJapaneseTokenizer, split words in Python code of their own.
_KINDS = {
    "BertTokenizer": "bert",
    "DistilBertTokenizer": "distilbert",
    "ElectraTokenizer": "bert",
    "RobertaTokenizer": "roberta",
    "XLMRobertaTokenizer": "xlm-roberta",
    "PreTrainedTokenizer": "generic",
    "TokenizersBackend": "generic",
}
_BERT_TOKENS = {
    "unk_token": "[UNK]",
    "sep_token": "[SEP]",
    "pad_token": "[PAD]",
    "cls_token": "[CLS]",
    "mask_token": "[MASK]",
}
_ROBERTA_TOKENS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "sep_token": "</s>",
    "pad_token": "<pad>",
    "cls_token": "<s>",
    "mask_token": "<mask>",
}
_BERT_DEFAULTS = _BERT_TOKENS | {"do_lower_case": True, "tokenize_chinese_chars": True}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "bert": _BERT_DEFAULTS | {"model_input_names": ["token_type_ids"]},
    "distilbert": _BERT_DEFAULTS,
    "roberta": _ROBERTA_TOKENS,
    "xlm-roberta": _ROBERTA_TOKENS,
    "generic": {},
}
_CONTAINERS: dict[str, Any] = {
    "added_tokens_decoder": dict,
    "additional_special_tokens": list,
    "model_input_names": list,
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Encoded(NamedTuple):
    """A text or a pair as token ids, with its special tokens, and whether it was cut to fit."""

    ids: list[int]
    type_ids: list[int]
    truncated: bool


class EncoderTokenizer:
    """Turns a text or a pair into at most `max_length` ids."""

    def __init__(self, folder: Path, vocab: int, max_length: int, lower_case: bool) -> None:
        kind, settings = read_settings(folder)
        try:
            self._description = _describe(folder, kind, settings)
            side = settings.choice("truncation_side", ("right", "left", None)) or "right"
        except FileFormatError:  # It names another file.
            raise
        except InputError as error:
            raise FileFormatError(folder / _CONFIG, str(error)) from None
        if lower_case:
            steps = [{"type": "Lowercase"}, self._description.get("normalizer")]
            normalizers = [step for step in steps if step]
            self._description["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        self._truncation = {
            "direction": side.capitalize(),
            "max_length": max_length,
            "strategy": "LongestFirst",
            "stride": 0,
        }
        self._folder = folder
        self._vocab = vocab
        self._max_length = max_length
        self._whole = self._build(truncation=None)

    def encode(self, text: str, pair: str | None) -> Encoded:
        encoding = self._whole.encoding(text, pair)
        truncated = len(encoding.ids) > self._max_length
        if truncated:
            encoding = self._truncating.encoding(text, pair)
        return Encoded(list(encoding.ids), list(encoding.type_ids), truncated)

    @functools.cached_property
    def _truncating(self) -> Tokenizer:
        return self._build(self._truncation)

    def _build(self, truncation: dict[str, Any] | None) -> Tokenizer:
        description = self._description | {"truncation": truncation, "padding": None}
        return Tokenizer(self._folder, self._vocab, json.dumps(description))


def read_settings(folder: Path) -> tuple[str, Settings]:
    """The kind of a folder's tokenizer, and its settings over the defaults of that kind."""
    config = read_config(folder)
    given = read_json_if_present(folder / _CONFIG)
    name = given.get("tokenizer_class") or config.get("tokenizer_class")
    kind = _KINDS.get(str(name).removesuffix("Fast")) if name else config["model_type"]
    if kind is None:
        cause = f"tokenizer_class is {name!r}, and only these are supported: {', '.join(_KINDS)}."
        raise FileFormatError(folder / _CONFIG, cause)
    if "added_tokens_decoder" not in given:  # It has replaced this file.
        given |= read_json_if_present(folder / "special_tokens_map.json")
    for key, expected in _CONTAINERS.items():
        if not isinstance(given.get(key), expected | None):
            cause = f"{key} is {given[key]!r}, but it must be a {expected.__name__}."
            raise FileFormatError(folder / _CONFIG, cause)
    given.setdefault("model_max_length", given.get("max_len"))
    return kind, Settings(given, _DEFAULTS[kind])


def _describe(folder: Path, kind: str, settings: Settings) -> dict[str, Any]:
    """The content of a `tokenizer.json`, which every version of `tokenizers` reads alike."""
    settings.choice("split_special_tokens", (False, None))
    if kind == "xlm-roberta":
        settings.choice("add_prefix_space", (True, None))
    is_bert = kind in ("bert", "distilbert")
    if (folder / "tokenizer.json").exists():
        description = _from_tokenizer_file(folder, settings)
    elif is_bert and (folder / "vocab.txt").exists():
        description = _from_wordpiece_vocabulary(folder, settings)
    elif kind == "roberta" and (folder / "vocab.json").exists():
        description = _from_bpe_vocabulary(folder, settings)
    else:
        cause = "it is missing. Save the model's fast tokenizer there."
        raise FileFormatError(folder / "tokenizer.json", cause)

    # In transformers, the settings win over tokenizer.json.
    if is_bert:
        description["normalizer"] = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.flag("tokenize_chinese_chars"),
            "strip_accents": settings.choice("strip_accents", (False, True, None)),
            "lowercase": settings.flag("do_lower_case"),
        }
    if kind == "roberta":
        description["pre_tokenizer"] = {
            "type": "ByteLevel",
            "add_prefix_space": settings.flag("add_prefix_space"),
            "trim_offsets": True,
            "use_regex": True,
        }
    return description


def _from_tokenizer_file(folder: Path, settings: Settings) -> dict[str, Any]:
    description = read_json(folder / "tokenizer.json")
    listed = description.setdefault("added_tokens", [])
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise FileFormatError(folder / "tokenizer.json", "its added_tokens are no list of objects")
    contents = [token.get("content") for token in listed]
    for token in _added_tokens(folder, settings, vocab={}):
        if token["content"] not in contents:
            listed.append(token)
    return description


def _from_wordpiece_vocabulary(folder: Path, settings: Settings) -> dict[str, Any]:
    vocab = {token: index for index, token in enumerate(_lines(folder / "vocab.txt"))}
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(folder, settings, vocab),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": vocab,
            "unk_token": _special_token(settings, "unk_token", vocab)[0],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": {
            "type": "BertProcessing",
            "cls": _special_token(settings, "cls_token", vocab),
            "sep": _special_token(settings, "sep_token", vocab),
        },
    }


def _from_bpe_vocabulary(folder: Path, settings: Settings) -> dict[str, Any]:
    vocab = read_json(folder / "vocab.json")
    lines = _lines(folder / "merges.txt")
    merges = [line.split(" ") for line in lines if not line.startswith("#version")]
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(folder, settings, vocab),
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        "post_processor": {
            "type": "RobertaProcessing",
            "cls": _special_token(settings, "cls_token", vocab),
            "sep": _special_token(settings, "sep_token", vocab),
            "trim_offsets": True,
            "add_prefix_space": False,
        },
    }


def _special_token(settings: Settings, key: str, vocab: dict[str, int]) -> tuple[str, int]:
    content = _as_token(settings.get(key), special=True)["content"]
    if content not in vocab:
        raise InputError(f"{key} is {content!r}, which is not in the vocabulary.")
    return content, vocab[content]


def _added_tokens(folder: Path, settings: Settings, vocab: dict[str, int]) -> list[dict[str, Any]]:
    """The tokens that are never split: the special ones, and those added to the vocabulary."""
    added = read_json_if_present(folder / "added_tokens.json")
    tokens = {str(index): _as_token(content, special=False) for content, index in added.items()}
    special = [settings.get(key) for key in _ROBERTA_TOKENS]
    special += settings.get("additional_special_tokens") or []
    for value in filter(None, special):
        token = _as_token(value, special=True)
        index = added.get(token["content"], vocab.get(token["content"]))
        if index is not None:
            tokens[str(index)] = token
    for index, value in (settings.get("added_tokens_decoder") or {}).items():
        tokens[index] = _as_token(value, special=False)
    for index in tokens:
        if not index.isdecimal():
            raise InputError(f"an added token has the id {index!r}, which is no whole number.")
    return [{"id": int(index), **tokens[index]} for index in sorted(tokens, key=int)]


def _as_token(value: Any, special: bool) -> dict[str, Any]:
    """An added token, which the files give as a string or as an object with some of its flags."""
    given = value if isinstance(value, dict) else {"content": value}
    given = {"special": special, "normalized": not special} | given
    flags = {flag: bool(given.get(flag)) for flag in _TOKEN_FLAGS}
    return {"content": str(given.get("content")), **flags}


def _lines(path: Path) -> list[str]:
    # Not `splitlines`, since some vocabularies have U+2028 as a token.
    return read_text(path).replace("\r\n", "\n").removesuffix("\n").split("\n")
