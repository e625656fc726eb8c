"""A model's weights on disk, in one file or a Hugging Face folder, read a tensor at a time."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.serialization
import jax
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import flatten
from jaxsparse.core.selectors import exact, match
from jaxsparse.masks.conventions import GPT2_LAYERS, LeafInfo, embedding_layout
from jaxsparse.masks.registry import Registry
from jaxsparse.storage import huggingface
from jaxsparse.storage.checkpoints import read_tensors
from jaxsparse.storage.containers import check_kind, open_container
from jaxsparse.storage.errors import MAX_BYTES, FileFormatError, as_corruption
from jaxsparse.storage.manifest import own_metadata, read_manifest
from jaxsparse.storage.mask_stores import MaskStore
from jaxsparse.storage.streams import LazyArray, Shaped, in_memory, raw_bytes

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
    index: Path | None = None
    """The file that lists the shards, if there is one."""

    @functools.cached_property
    def tensors(self) -> dict[str, LazyArray]:
        tensors: dict[str, LazyArray] = {}
        for shard in self.shards:
            tensors |= shard.tensors
        return tensors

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

    def has_shapes_of(self, tensors: Mapping[str, Shaped]) -> bool:
        """Whether these are the names and the shapes that the files hold."""
        if tensors.keys() != self.tensors.keys():
            return False
        return all(tensor.shape == self.tensors[name].shape for name, tensor in tensors.items())

    def registry(self) -> Registry:
        """A registry that knows the axes that `config.json` settles, beside those that names do."""
        registry = Registry()
        names = [name for name in self.shapes if _GPT2_NAMES(name, None)]
        infos = registry.describe_tree(self.shapes) if names else {}
        from_flax = self.shards[0].metadata.get("format") == "flax"
        for name in names:
            info = infos[name]
            if info.role in ("other", "embedding") or self.shapes[name].ndim != 2:
                continue
            known = huggingface.gpt2_layout(name, info, self.config, from_flax)
            if known != info:
                layout = known.layout if known.declared else None
                registry = registry.add(exact(name), layout, role=info.role, doubt=known.doubt)
        return registry

    def describe(self, registry: Registry | None = None) -> dict[str, LeafInfo]:
        """Each tensor's role and axes, by this registry or else by the files' own."""
        infos = (registry or self.registry()).describe_tree(self.shapes)
        for name, info in infos.items():
            if info.role == "embedding":
                infos[name] = dataclasses.replace(info, layout=embedding_layout(info))
        return infos

    def tied(self, first: str, second: str) -> bool:
        """Whether two tensors are copies of one, as an output head may be of the embedding."""
        one = self.tensors[first]
        other = self.tensors[second]
        if one.shape != other.shape or one.dtype != other.dtype:
            return False
        for slab, other_slab in zip(one.slabs(), other.slabs(), strict=True):
            if not np.array_equal(raw_bytes(slab), raw_bytes(other_slab)):
                return False
        return self.config.get("tie_word_embeddings") is not False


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
        yield ModelFiles(path, shards, main if listed else None)


def weights_kind(path: Path) -> str:
    """The kind of a file of weights, from its extension."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("safetensors", "npz", "msgpack"):
        hint = " For a sharded model, name its folder." if kind == "json" else ""
        raise InputError(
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

    kind = weights_kind(path)
    if kind == "msgpack":
        check_size("this file, which is read whole,", path.stat().st_size)
        yield _read_msgpack(path)
        return
    with open_container(path, kind) as container:
        tensors = container.arrays
        masks = None
        outline = None
        manifest = read_manifest(container)
        if manifest:
            if manifest.format == "shrunk":
                raise FileFormatError(
                    path, "this is a shrunk model, which `js.load_shrunk` reads with its code"
                )
            if manifest.format != "checkpoint":
                raise FileFormatError(path, "this is a mask store, which holds no weights")
            tensors = read_tensors(manifest)
            masks = MaskStore(container).masks()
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
    tensors = {name: in_memory(name, array) for name, array in arrays.items()}
    return Shard(path, tensors, metadata, tree=tree)
