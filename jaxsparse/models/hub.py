"""Finding a model's folder, on disk or on the Hugging Face Hub."""

import glob
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import printable
from jaxsparse.models import configs, encoder_tokenizer, sentence_modules
from jaxsparse.models.architectures.bert import EncoderModule
from jaxsparse.models.extra import require
from jaxsparse.storage import companion_files
from jaxsparse.storage.errors import PathLike
from jaxsparse.storage.huggingface import ARRAY_SUFFIXES, read_config, read_json

_INDEX = "model.safetensors.index.json"


class _NotCached(InputError):
    """The Hub is out of reach, and the cache lacks a file."""


def find(name: PathLike, revision: str | None = None) -> Path:
    """The folder of a supported model, which is downloaded if `name` is a name on the Hub."""
    path = Path(name)
    if path.is_dir():
        if revision is not None:
            message = f"{name} is a folder, but a revision is a version of a model on the Hub."
            raise InputError(printable(message))
        configs.read_module(path)
        return path
    if path.exists():
        message = f"{name} is a file. Name the model's folder, which has its config.json."
        raise InputError(printable(message))
    return _download_model(path.as_posix() if isinstance(name, Path) else str(name), revision)


def _download_model(name: str, revision: str | None) -> Path:
    folder = _download(name, revision, [*configs.FILES, _INDEX])
    commit = folder.name  # The branch may move meanwhile.
    _download_modules(name, folder)
    # This refuses what cannot run, before gigabytes are fetched.
    is_encoder = isinstance(configs.read_module(folder), EncoderModule)
    tokenizer = encoder_tokenizer.FILES if is_encoder else ("tokenizer.json",)
    weights = map(glob.escape, _weight_files(folder))
    _download(name, commit, ["config.json", *tokenizer, *weights])

    patterns = set()
    for pattern in companion_files.PATTERNS:
        patterns |= {pattern, pattern.upper(), pattern.capitalize()}
    arrays = [f"*{suffix}" for suffix in ARRAY_SUFFIXES]
    try:
        _download(name, commit, ["README.md", *patterns], ignored=["*/*", *arrays])
    except _NotCached:
        warnings.warn(
            f"The Hub is out of reach, and the cache lacks some files of {name}. The model runs "
            "without them, but a saved copy may lack its licence or its model card.",
            stacklevel=4,
        )
    return folder


def _download_modules(name: str, folder: Path) -> None:
    """Fetches the small subfolders of sentence-transformers' modules, if the model has any."""
    paths = []
    for module in sentence_modules.read_modules(folder):
        paths += [f"{module.path}/config.json", f"{module.path}/model.safetensors"]
    if paths:
        _download(name, folder.name, paths, ignored=())


def _weight_files(folder: Path) -> set[str]:
    """The names that `transformers` would look for. Pickles are left out."""
    names = ["model.safetensors", read_config(folder).get("transformers_weights")]
    if (folder / _INDEX).exists():
        shards = read_json(folder / _INDEX).get("weight_map")
        if isinstance(shards, dict):  # Any other index is refused when the model is opened.
            names += shards.values()
    return {name for name in names if isinstance(name, str) and name.endswith(".safetensors")}


def _download(
    name: str, revision: str | None, patterns: Iterable[str], ignored: Iterable[str] = ("*/*",)
) -> Path:
    """Fetches the matching files, by default only at the top, and returns their folder."""
    hub = require("huggingface_hub", "Downloading a model")
    try:
        folder = hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=sorted(patterns),
            ignore_patterns=list(ignored),
        )
    except MemoryError:
        raise
    except Exception as error:  # The client lets the errors of its HTTP library through.
        message = printable(_explain(error, hub.errors, name, revision))
        if isinstance(error, hub.errors.LocalEntryNotFoundError):
            raise _NotCached(message) from error
        raise InputError(message) from error
    return Path(folder)


def _explain(error: Exception, errors: Any, name: str, revision: str | None) -> str:
    if isinstance(error, errors.HFValidationError):
        return f"{name} is neither a folder nor a name like owner/model."
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is a gated model. Ask for access on its page on the Hugging Face Hub, and log "
            "in with `hf auth login` or HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}. Give a branch, a tag or a commit of it."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name} is not a folder, and the Hugging Face Hub shows no such model. "
            "Check the name. For a private model, log in with `hf auth login` or HF_TOKEN."
        )
    cause = " ".join(str(error).split()) or type(error).__name__
    return (
        f"{name} is not a folder, and its download from the Hugging Face Hub failed ({cause}). "
        "Check the name, or try again: the files that arrived are kept."
    )
