"""The files that go with a model's weights into a copy of its folder.

They are chosen from a list. Anything else may hold the dense weights, or something private.
"""

import fnmatch
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxsparse.core.errors import InputError
from jaxsparse.storage import pruning_record
from jaxsparse.storage.atomic import status_of
from jaxsparse.storage.huggingface import ARRAY_SUFFIXES

_CONFIGS = ("*config*.json", "*config*.yaml", "*config*.yml", "modules.json", "*label*.json")
_TOKENIZERS = (
    "tokenizer*",
    "*vocab*.json",
    "*vocab*.txt",
    "*_tokens*.json",
    "merges.txt",
    "bpe.codes",
    "normalizer.json",
    "tekken.json",
    "*piece*.model",
    "spm*.model",
    "*.spm",
    "*.tiktoken",
    "chat_template.json",
    "*.jinja",
)
_DOCUMENTS = ("readme.md", "licen[cs]e*", "*[-_]licen[cs]e*", "notice*", "copying*", "use_policy*")
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")

PATTERNS = (*_CONFIGS, *_TOKENIZERS, *_DOCUMENTS, pruning_record.NAME)
"""Their names, in lower case."""


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """A folder's files, but no dot files. Links are followed: the Hub's cache is made of them."""
    if folder.resolve() in above:
        raise InputError(f"{folder} is a link to a folder that holds it, so it cannot be copied.")
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from files_in(path, (*above, folder.resolve()))
        elif status_of(path) and path.is_file():
            yield path
        else:
            raise InputError(f"{path} is a broken link or a special file, so it cannot be copied.")


def companions(folder: Path, files: Collection[Path]) -> list[Path]:
    """Those of a folder's `files` that its model needs, with its licence and its model card."""
    patterns = list(PATTERNS)
    if _has_own_code(folder):
        patterns.append("*.py")
    # These hold another copy of the model, as `onnx/` and `checkpoint-500/` do.
    with_weights = {path.parent for path in files if _holds_arrays(path)} - {folder}

    chosen = []
    for path in files:
        if folder not in (path.parent, path.parent.parent):
            continue
        listed = any(fnmatch.fnmatchcase(path.name.lower(), each) for each in patterns)
        may_be_dense = _holds_arrays(path) or path.parent in with_weights
        if (listed and not may_be_dense) or _is_extra_layer(folder, path):
            chosen.append(path)
    return chosen


def is_loaded(folder: Path, path: Path) -> bool:
    """Whether a loader of `folder` may read this file as a config, a tokenizer or a module."""
    if path.is_dir():
        return False
    if path.parent == folder:
        patterns = ("*config*.json", "modules.json", *_TOKENIZERS)
        return any(fnmatch.fnmatchcase(path.name.lower(), each) for each in patterns)
    if path.parent == folder / "additional_chat_templates":
        return path.suffix == ".jinja"
    return _is_in_module(folder, path) and path.name in _MODULE_FILES


def permitted(source: Path, folder: Path | None) -> int:
    """The permission bits that a copy of `source`, which lies in `folder`, may have at most."""
    mode = source.stat().st_mode & 0o777
    for parent in source.parents:
        if folder is None or not parent.is_relative_to(folder):
            break
        # Who cannot enter a folder cannot read its files, whatever their own bits say.
        for bits, may_enter in [(0o070, 0o010), (0o007, 0o001)]:
            if not parent.stat().st_mode & may_enter:
                mode &= ~bits
    return mode | 0o700  # The copy is its maker's, even if it comes from a read-only cache.


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES


def _has_own_code(folder: Path) -> bool:
    """Whether a config names Python files, which `transformers` runs with `trust_remote_code`."""
    return any(b'"auto_map"' in config.read_bytes() for config in folder.glob("*config.json"))


def _is_extra_layer(folder: Path, path: Path) -> bool:
    """Whether a file is part of an adapter, or of a module of sentence-transformers."""
    if path == folder / "adapter_model.safetensors":
        return (folder / "adapter_config.json").exists()
    if not _is_in_module(folder, path) or not (folder / "modules.json").exists():
        return False
    if path.name == "pytorch_model.bin" and path.with_name("model.safetensors").exists():
        return False  # It is never loaded, and may be out of date.
    config = path.with_name("config.json")
    if config.is_file() and b'"model_type"' in config.read_bytes():
        return False  # A whole transformer is another copy of the model.
    return path.name in _MODULE_FILES


def _is_in_module(folder: Path, path: Path) -> bool:
    """The modules of sentence-transformers are in numbered folders, such as `2_Dense`."""
    return path.parent != folder and fnmatch.fnmatchcase(path.parent.name, "[0-9]*_*")
