"""The checkpoint that a command reads: one file, or a Hugging Face folder."""

import contextlib
import dataclasses
import errno
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import jax

from jaxsparse.core.messages import some
from jaxsparse.storage.checkpoints import read_tensors
from jaxsparse.storage.containers import open_container
from jaxsparse.storage.errors import MAX_HEADER_BYTES, FileFormatError, without_repeats
from jaxsparse.storage.manifest import own_metadata, read_manifest
from jaxsparse.storage.mask_stores import MaskStore
from jaxsparse.storage.streams import LazyArray

INDEX = ".safetensors.index.json"
_USUAL = "model"


@dataclasses.dataclass(frozen=True)
class Shard:
    """One open file of tensors. A compressed one reads as if it were dense."""

    path: Path
    tensors: dict[str, LazyArray]
    metadata: dict[str, str]
    masks: dict[str, LazyArray] | None
    """The masks of a compressed file, and None for a plain one."""
    outline: Any
    """How the tensors are nested, if `js.save` recorded that."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """All the tensors at a path, of which only the headers have been read."""

    path: Path
    shards: list[Shard]

    @functools.cached_property
    def tensors(self) -> dict[str, LazyArray]:
        return {name: tensor for shard in self.shards for name, tensor in shard.tensors.items()}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @functools.cached_property
    def config(self) -> dict[str, Any] | None:
        """The `config.json` beside the tensors, which is read only if a layout depends on it."""
        file = self.shards[0].path.with_name("config.json")
        return read_json(file) if file.exists() else None

    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The tensors of numbers, as a tree that the registry can describe."""
        return {
            name: jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
            for name, tensor in self.tensors.items()
            if tensor.dtype.kind in "biufc" or tensor.dtype.isbuiltin == 2
        }


@contextlib.contextmanager
def open_checkpoint(path: Path, max_bytes: int) -> Iterator[Checkpoint]:
    """Opens every file of a checkpoint, and checks that they agree with its index."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    index = _find_index(path) if path.is_dir() else None
    listed = _read_index(index) if index else {}
    files = sorted({path / name for name in listed.values()}) or [_only_file(path)]
    with contextlib.ExitStack() as stack:
        shards = [stack.enter_context(_open_shard(file, max_bytes)) for file in files]
        if index:
            _check_index(index, listed, shards)
        yield Checkpoint(path, shards)


def weights_kind(path: Path) -> str:
    """The kind of a file of weights, from its extension."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("safetensors", "npz"):
        hint = " For a sharded model, name its folder." if kind == "json" else ""
        raise ValueError(f"{path}: a file of weights must end in .safetensors or .npz.{hint}")
    return kind


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding and with or without a byte-order mark."""
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise FileFormatError(path, f"it is over the limit of {MAX_HEADER_BYTES:,} bytes")
    try:
        value = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except UnicodeDecodeError as error:
        raise FileFormatError(path, f"byte {error.start} is not UTF-8. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :].partition("\n")[0][:20]
        where = (
            f"at {rest!r} in line {error.lineno}" if rest else f"at the end of line {error.lineno}"
        )
        cause = f"it is not valid JSON {where}: {error.msg}" if error.doc.strip() else "it is empty"
        raise FileFormatError(path, cause) from None
    except (ValueError, RecursionError) as error:
        raise FileFormatError(path, f"it is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FileFormatError(path, "it is not a JSON object")
    return value


def _find_index(folder: Path) -> Path | None:
    # The same order as transformers, so that the file that gets pruned is the one that it loads.
    if (folder / f"{_USUAL}.safetensors").exists():
        return None
    found = list(folder.glob(_USUAL + INDEX)) or sorted(folder.glob(f"[!.]*{INDEX}"))
    if len(found) > 1:
        names = some(each.name for each in found)
        raise ValueError(f"{folder} has several indexes: {names}. Give each model its own folder.")
    return found[0] if found else None


def _only_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    patterns = (f"{_USUAL}.safetensors", "[!.]*.safetensors", "[!.]*.npz")
    found = next(filter(None, (sorted(path.glob(pattern)) for pattern in patterns)), [])
    if not found:
        raise ValueError(
            f"{path} has no .safetensors or .npz file. Pickled weights, such as "
            "pytorch_model.bin, are never opened: convert them first."
        )
    if len(found) > 1 or "-of-0" in found[0].name:
        raise ValueError(
            f"{path} has {some(each.name for each in found)}, but no {_USUAL}{INDEX} that says "
            "what belongs together. Restore the index, or name one file."
        )
    return found[0]


def _read_index(index: Path) -> dict[str, str]:
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise FileFormatError(index, "it has no weight_map from tensors to files")
    for name, file in listed.items():
        # As a Windows path, so that both kinds of slash and a drive count.
        if not isinstance(file, str) or PureWindowsPath(file).name != file or not file:
            raise FileFormatError(
                index, f"it puts {name!r} in {file!r}, which is not a file's name in its folder"
            )
    for file in dict.fromkeys(listed.values()):
        if not (index.parent / file).is_file():
            raise FileFormatError(index, f"it lists {file!r}, which is not in the folder")
    return listed


def _check_index(index: Path, listed: dict[str, str], shards: list[Shard]) -> None:
    found: dict[str, str] = {}
    for shard in shards:
        for name in shard.tensors:
            if found.setdefault(name, shard.path.name) != shard.path.name:
                raise FileFormatError(shard.path, f"it holds {name!r}, and so does {found[name]}")
    for name, file in listed.items():
        if found.get(name) != file:
            raise FileFormatError(index, f"it puts {name!r} in {file!r}, which does not hold it")


@contextlib.contextmanager
def _open_shard(path: Path, max_bytes: int) -> Iterator[Shard]:
    with open_container(path, weights_kind(path)) as container:
        tensors, masks, outline = container.arrays, None, None
        if manifest := read_manifest(container):
            if manifest.format != "checkpoint":
                raise FileFormatError(path, "this is a mask store, which holds no weights")
            tensors, masks = read_tensors(manifest), MaskStore(container).masks()
            outline = manifest.content.get("tree")
        for name, tensor in tensors.items():
            if tensor.nbytes > max_bytes:
                raise FileFormatError(
                    path,
                    f"{name!r} takes {tensor.nbytes:,} bytes, over the limit of {max_bytes:,}. "
                    "If you trust the file and have the memory, raise --max-bytes.",
                )
        yield Shard(path, tensors, own_metadata(container), masks, outline)
