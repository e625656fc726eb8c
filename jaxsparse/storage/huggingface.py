"""Hugging Face folders: which files hold the weights, and what `config.json` says of them."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from jaxsparse.core.errors import InputError
from jaxsparse.core.layout import Layout
from jaxsparse.core.messages import some
from jaxsparse.core.selectors import segments
from jaxsparse.masks.conventions import LeafInfo
from jaxsparse.storage.atomic import status_of
from jaxsparse.storage.errors import (
    MAX_HEADER_BYTES,
    FileFormatError,
    refuse_lfs_pointer,
    without_repeats,
)

# The first two as in transformers, so that the file that gets pruned is the one that it loads.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "[!.]*.safetensors.index*.json",
    "[!.]*.safetensors",
    "[!.]*.npz",
    "flax_model.msgpack",
    "[!.]*.msgpack.index*.json",
    "[!.]*.msgpack",
)

ARRAY_SUFFIXES = {".safetensors", ".npz", ".sqlite", ".bin", ".pt", ".pth", ".ckpt", ".h5"}
ARRAY_SUFFIXES |= {".msgpack", ".onnx", ".ot", ".tflite", ".gguf", ".mlmodel", ".pdparams"}
ARRAY_SUFFIXES |= {".onnx_data", ".data", ".npy", ".pkl", ".pb", ".keras", ".pte", ".engine"}

# Models that name their matrices as GPT-2 does: some use its Conv1D, and the rest a Linear.
_IN_OUT = Layout(inputs=0, outputs=1)
_OUT_IN = Layout(inputs=1, outputs=0)
_GPT2_LAYOUTS = {
    **dict.fromkeys(("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer"), _IN_OUT),
    **dict.fromkeys(("gpt_bigcode", "gpt_neo", "starcoder2", "qwen", "exaone"), _OUT_IN),
}


def read_config(folder: Path) -> dict[str, Any]:
    """A folder's `config.json`, which is empty if there is none."""
    return read_json(folder / "config.json") if status_of(folder / "config.json") else {}


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object."""
    value = read_json_value(path)
    if not isinstance(value, dict):
        raise FileFormatError(path, "it is not a JSON object")
    return value


def read_json_if_present(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if there is no such file."""
    return read_json(path) if path.exists() else {}


def read_json_value(path: Path) -> Any:
    """JSON in any Unicode encoding, and with or without a byte-order mark."""
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise FileFormatError(path, f"it is over the limit of {MAX_HEADER_BYTES:,} bytes")
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    try:
        return json.loads(data, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise FileFormatError(path, f"it is not valid JSON: {error}") from None


def find_weights(folder: Path) -> Path:
    """The file of a folder's weights, or the index of their shards."""
    config: dict[str, Any] = {}
    with contextlib.suppress(FileFormatError):  # It is reported wherever a layout depends on it.
        config = read_config(folder)
    name = config.get("transformers_weights")
    if name is not None:
        return _listed_file(folder / "config.json", name, "names as transformers_weights")
    found = _candidates(folder)
    if not found:
        inner = [each.name for each in sorted(folder.iterdir()) if _holds_weights(each)]
        if inner:
            raise InputError(
                f"{folder} has no .safetensors or .npz file of its own: its weights are in the "
                f"subfolders {some(inner)}. Name one of those."
            )
        raise InputError(
            f"{folder} has no .safetensors or .npz file, and no .msgpack. Pickled weights, such as "
            "pytorch_model.bin, are never opened: convert them first."
        )
    names = some(each.name for each in found)
    if found[0].suffix == ".json" and len(found) > 1:
        raise InputError(f"{folder} has several indexes: {names}. Give each model its own folder.")
    if len(found) > 1 or "-of-0" in found[0].name:
        raise InputError(
            f"{folder} has {names}, but no model.safetensors.index.json that says what belongs "
            "together. Restore the index, or name one file."
        )
    return found[0]


def read_index(index: Path) -> dict[str, Path]:
    """The shard of each tensor."""
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise FileFormatError(index, "it has no weight_map from tensors to files")
    return {name: _listed_file(index, file, f"puts {name!r} in") for name, file in listed.items()}


def updated_index(index: Path, shard_of: Mapping[str, Path], total_size: int) -> bytes:
    """The content of an index, for these tensors in these shards."""
    content = read_json(index)
    content["metadata"] = {"total_size": total_size}
    content["weight_map"] = {name: shard.name for name, shard in sorted(shard_of.items())}
    return (json.dumps(content, indent=2) + "\n").encode()


def check_index(
    index: Path, listed: Mapping[str, Path], shards: Mapping[Path, Collection[str]]
) -> None:
    """Refuses shards that do not hold what their index says."""
    found: dict[str, Path] = {}
    for path, names in shards.items():
        for name in names:
            if found.setdefault(name, path) != path:
                raise FileFormatError(path, f"it holds {name!r}, and so does {found[name].name}")
    for name, path in listed.items():
        if found.get(name) != path:
            cause = f"it puts {name!r} in {path.name!r}, which does not hold it"
            raise FileFormatError(index, cause)


def loadable_files(folder: Path, with_flax: bool) -> set[Path]:
    """The files of a folder that transformers may take for its model."""
    patterns = ["model*.safetensors", "*.safetensors.index*.json"]
    if with_flax:
        patterns.append("flax_model*")
    files: set[Path] = set()
    for pattern in patterns:
        files.update(folder.glob(pattern))
    return files


def gpt2_layout(name: str, info: LeafInfo, config: Mapping[str, Any], from_flax: bool) -> LeafInfo:
    """What a config says of a matrix with one of GPT-2's names."""
    section = config.get(segments(name)[0])  # A part of a composite model has its own.
    model = (section if isinstance(section, dict) else config).get("model_type")
    layout = _GPT2_LAYOUTS.get(str(model).strip().lower())
    if name.endswith("kernel"):
        if layout != _IN_OUT:
            return info
        if from_flax:  # The Flax model of transformers has it transposed; other ports do not.
            return info.with_layout(_OUT_IN)
        return dataclasses.replace(info, doubt="GPT-2's kernels are stored either way round")
    if layout:
        return info.with_layout(layout)
    found = f"config.json has model_type {model!r}" if model else "no config.json names the model"
    return dataclasses.replace(info, doubt=info.doubt and f"{info.doubt}, and {found}")


def _candidates(folder: Path) -> list[Path]:
    # Not `glob`, which hides a broken link, and so its cause.
    files = sorted(folder.iterdir())
    for pattern in _WEIGHTS:
        found = [file for file in files if file.match(pattern)]
        if found:
            return found
    return []


def _holds_weights(folder: Path) -> bool:
    below = () if folder.name.startswith(".") else os.walk(folder)
    return any(_candidates(Path(each)) for each, _, _ in below)


def _listed_file(listing: Path, file: Any, how: str) -> Path:
    # As a Windows path, so that both kinds of slash and a drive count.
    if not isinstance(file, str) or PureWindowsPath(file).name != file or "\0" in file or not file:
        raise FileFormatError(
            listing, f"it {how} {file!r}, which is not a file's name in its folder"
        )
    path = listing.with_name(file)
    if not status_of(path) or not path.is_file():
        raise FileFormatError(listing, f"it {how} {file!r}, which is not in the folder")
    return path
