"""A model's weights on disk, in one file or a Hugging Face folder, read a tensor at a time."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.serialization
import jax
import numpy as np

from jaxsparse.core.layout import Layout
from jaxsparse.core.paths import flatten
from jaxsparse.core.selectors import match
from jaxsparse.masks.conventions import GPT2_LAYERS, LeafInfo, embedding_layout
from jaxsparse.masks.registry import Registry
from jaxsparse.storage import huggingface
from jaxsparse.storage.checkpoints import read_tensors
from jaxsparse.storage.containers import check_kind, open_container
from jaxsparse.storage.errors import MAX_BYTES, FileFormatError, as_corruption
from jaxsparse.storage.manifest import own_metadata, read_manifest
from jaxsparse.storage.mask_stores import MaskStore
from jaxsparse.storage.streams import LazyArray, in_memory, raw_bytes

_GPT2_NAMES = match([f"{layer}.{leaf}" for layer in GPT2_LAYERS for leaf in ("weight", "kernel")])


@dataclasses.dataclass(frozen=True)
class Shard:
    """One open file of tensors. A compressed one reads as if it were dense.

    Attributes:
        path: The file.
        tensors: Its tensors by name.
        metadata: Its metadata, without what jaxsparse added.
        masks: The masks of a compressed file, and None for a plain one.
        outline: How the tensors are nested, if `js.save` recorded that.
        tree: All that a msgpack file holds.
    """

    path: Path
    tensors: dict[str, LazyArray]
    metadata: dict[str, str]
    masks: dict[str, LazyArray] | None = None
    outline: Any = None
    tree: Any = None


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """All the tensors at a path, of which only the headers have been read."""

    path: Path
    shards: list[Shard]

    @functools.cached_property
    def tensors(self) -> dict[str, LazyArray]:
        return {name: tensor for shard in self.shards for name, tensor in shard.tensors.items()}

    @functools.cached_property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The tensors of numbers, as a tree that a registry can describe."""
        return {
            name: jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
            for name, tensor in self.tensors.items()
            if tensor.dtype.kind in "biufc" or tensor.dtype.isbuiltin == 2
        }

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The `config.json` beside the tensors."""
        return huggingface.read_config(self.shards[0].path.parent)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def compressed(self) -> bool:
        return any(shard.masks is not None for shard in self.shards)

    def describe(self, layouts: Mapping[str, Layout] = {}) -> dict[str, LeafInfo]:
        """Each tensor's role and axes: from `layouts`, or else `config.json`, or else its name."""
        infos = Registry().describe_tree(self.shapes)
        from_flax = self.shards[0].metadata.get("format") == "flax"
        for name, info in infos.items():
            if name in layouts:
                infos[name] = info.with_layout(layouts[name])
            elif info.role == "embedding":
                infos[name] = dataclasses.replace(info, layout=embedding_layout(info))
            elif info.role != "other" and self.shapes[name].ndim == 2 and _GPT2_NAMES(name, None):
                infos[name] = huggingface.gpt2_layout(name, info, self.config, from_flax)
        return infos

    def tied(self, first: str, second: str) -> bool:
        """Whether two tensors are copies of one, as an output head may be of the embedding."""
        a, b = self.tensors[first], self.tensors[second]
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        slabs = zip(map(raw_bytes, a.slabs()), map(raw_bytes, b.slabs()), strict=True)
        equal = all(itertools.starmap(np.array_equal, slabs))
        return equal and self.config.get("tie_word_embeddings") is not False


@contextlib.contextmanager
def open_model(path: Path, max_bytes: int = MAX_BYTES) -> Iterator[ModelFiles]:
    """Opens every file of a model, and checks that they agree with its index."""
    path.stat()  # Its error gives the true cause.
    main = huggingface.find_weights(path) if path.is_dir() else path
    listed = huggingface.read_index(main) if main != path and main.suffix == ".json" else {}
    with contextlib.ExitStack() as stack:
        files = sorted({*listed.values()}) or [main]
        shards = [stack.enter_context(_open_shard(file, max_bytes)) for file in files]
        huggingface.check_index(main, listed, {shard.path: shard.tensors for shard in shards})
        yield ModelFiles(path, shards)


def weights_kind(path: Path) -> str:
    """The kind of a file of weights, from its extension."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("safetensors", "npz", "msgpack"):
        hint = " For a sharded model, name its folder." if kind == "json" else ""
        raise ValueError(
            f"{path}: a file of weights must end in .safetensors, .npz or .msgpack.{hint}"
        )
    return kind


@contextlib.contextmanager
def _open_shard(path: Path, max_bytes: int) -> Iterator[Shard]:
    def check_size(what: str, size: int) -> None:
        if size > max_bytes:
            raise FileFormatError(
                path,
                f"{what} takes {size:,} bytes, over the limit of {max_bytes:,}. "
                "If you trust the file and have the memory, raise --max-bytes.",
            )

    if (kind := weights_kind(path)) == "msgpack":
        check_size("this file, which is read whole,", path.stat().st_size)
        yield _read_msgpack(path)
        return
    with open_container(path, kind) as container:
        tensors, masks, outline = container.arrays, None, None
        if manifest := read_manifest(container):
            if manifest.format == "shrunk":
                raise FileFormatError(
                    path, "this is a shrunk model, which `js.load_shrunk` reads with its code"
                )
            if manifest.format != "checkpoint":
                raise FileFormatError(path, "this is a mask store, which holds no weights")
            tensors, masks = read_tensors(manifest), MaskStore(container).masks()
            outline = manifest.content.get("tree")
        for name, tensor in tensors.items():
            check_size(repr(name), tensor.nbytes)
        yield Shard(path, tensors, own_metadata(container), masks, outline)


def _read_msgpack(path: Path) -> Shard:
    data = path.read_bytes()
    check_kind(path, data[:64], "msgpack")
    with as_corruption(path, "Flax cannot read it"):
        tree = flax.serialization.msgpack_restore(data)
        arrays = {name: np.asarray(leaf) for name, leaf in flatten(tree).items()}
    if not isinstance(tree, dict):
        raise FileFormatError(path, "this msgpack file holds no tree of Flax's parameters")
    metadata = {"format": "flax"} if path.name.startswith("flax_model") else {}
    return Shard(
        path, {name: in_memory(name, a) for name, a in arrays.items()}, metadata, tree=tree
    )
