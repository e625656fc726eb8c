"""Writing a changed copy of a model's files, with one tensor in memory at a time."""

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Callable, Mapping
from os.path import realpath
from pathlib import Path
from typing import Any

import flax.serialization
import numpy as np

from jaxsparse.core.host import as_unsigned
from jaxsparse.core.messages import some
from jaxsparse.core.paths import replace_leaves
from jaxsparse.core.progress import Advance, progress
from jaxsparse.storage import huggingface
from jaxsparse.storage.atomic import Outputs, draft_beside, replacing
from jaxsparse.storage.checkpoints import write_checkpoint
from jaxsparse.storage.containers import kind_of, open_container, write_container
from jaxsparse.storage.containers.sqlite_file import refuse_to_replace_foreign
from jaxsparse.storage.mask_stores import MaskStore, write_masks
from jaxsparse.storage.model_files import ModelFiles, Shard, weights_kind
from jaxsparse.storage.streams import BOOL, ChunkedArray, LazyArray, in_memory

Tensors = Mapping[str, LazyArray]
MakeMask = Callable[[np.ndarray], Any]
"""From a weight, its mask."""


class ModelWriter:
    """Where each file of a model goes. It refuses, before any work, to destroy anything unasked.

    Attributes:
        shards: The place of each file of weights.
        copies: The place of each other file.
        omitted: Without `other_weights`, the other files of arrays, which are not copied.
        leftovers: What the output folder and its subfolders already hold, and keep.
    """

    def __init__(
        self,
        model: ModelFiles,
        output: Path,
        *,
        masks: Path | None = None,
        compress: bool = False,
        force: bool = False,
        other_weights: bool = True,
    ) -> None:
        self.model, self.output, self._masks, self._compress = model, output, masks, compress
        folder = output if model.path.is_dir() else None
        if folder:
            files = huggingface.files_in(model.path)
            self.copies = {path: output / path.relative_to(model.path) for path in files}
        else:
            self.copies = {model.path: output}
        self.shards = {shard.path: self.copies.pop(shard.path) for shard in model.shards}
        arrays = [path for path in self.copies if path.suffix in huggingface.ARRAY_SUFFIXES]
        self.omitted = [] if other_weights else arrays
        self.copies = {old: new for old, new in self.copies.items() if old not in self.omitted}
        self._check_kinds()
        targets = [*filter(None, [masks]), *self.copies.values(), *self.shards.values()]
        self._outputs = Outputs(targets, [*self.shards, *self.copies, *self.omitted], force, folder)
        written = {realpath(target) for target in targets}
        held = sorted([*output.glob("[!.]*"), *output.glob("[!.]*/[!.]*")]) if folder else []
        self.leftovers = [path for path in held if realpath(path) not in written]
        loadable = huggingface.loadable_files(output, model.shards[0].tree is not None)
        if conflicts := [path.name for path in self.leftovers if path in loadable]:
            raise ValueError(
                f"{output} holds {some(conflicts)}, which could be loaded in the place of the new "
                "weights. Remove that first, or choose another folder."
            )

    def check_writable(self) -> None:
        """Fails now, and not after long work, if the disk cannot be written to."""
        self._outputs.check_writable()

    def write(
        self,
        masks: Mapping[str, MakeMask] = {},
        tensors: Mapping[str, Any] = {},
        files: Mapping[str, bytes] = {},
        *,
        quiet: bool = False,
    ) -> None:
        """Writes every file. They appear together, once all are written.

        Args:
            masks: What makes the mask of each tensor that is to be pruned.
            tensors: Arrays to write in place of the model's, by name.
            files: New content for some of a folder's other files, such as `config.json`.
            quiet: Whether to show no progress.
        """
        bar = functools.partial(progress, quiet=quiet, log=True, in_bytes=True)
        dense = self.model.tensors | {name: in_memory(name, a) for name, a in tensors.items()}
        pruned, kept = _lazily_pruned(dense, masks)
        with self._outputs.drafts() as drafts, contextlib.ExitStack() as stack:
            if self._masks or self._compress:
                # A compressed file's header counts the survivors, so the masks must come first.
                store = drafts[self._masks or next(iter(self.shards.values()))]
                if not self._masks:
                    store = draft_beside(store)
                    stack.callback(store.unlink, missing_ok=True)
                kind = kind_of(self._masks) if self._masks else "safetensors"
                with bar("Making masks", sum(mask.nbytes for mask in kept.values())) as advance:
                    write_masks(store, kind, _reporting(kept, advance))
                kept = MaskStore(stack.enter_context(open_container(store, kind))).masks()
                pruned = {name: _masked(dense[name], mask) for name, mask in kept.items()}
            sizes = {path: path.stat().st_size for path in self.copies}
            with bar(
                "Writing", sum(t.nbytes for t in dense.values()) + sum(sizes.values())
            ) as advance:
                result = _reporting(dense | pruned, advance)
                for shard in self.model.shards:
                    path, changed = drafts[self.shards[shard.path]], {*masks, *tensors}
                    _write_shard(path, shard, result, changed, kept if self._compress else None)
                for source, target in self.copies.items():
                    with replacing(drafts[target]) as draft:
                        if (name := target.relative_to(self.output).as_posix()) in files:
                            draft.write_bytes(files[name])
                        else:  # Without its permissions: a cache's files are read-only.
                            shutil.copyfile(source, draft)
                    advance(sizes[source])

    def _check_kinds(self) -> None:
        output, masks = self.output, self._masks
        if not self.model.path.is_dir():
            if output.is_dir():
                raise ValueError(f"{output} is a folder, but the input is a file. Name a file.")
        elif output.suffix.lower() in (".safetensors", ".npz", ".msgpack") and not output.is_dir():
            raise ValueError(f"{output} names a file, but the input is a folder. Name a folder.")
        elif (
            masks
            and masks.name == "model.safetensors"
            and realpath(masks.parent) == realpath(output)
        ):
            raise ValueError(f"--masks {masks} would be loaded in the place of the weights.")
        for source, target in self.shards.items():
            if self._compress and weights_kind(target) != "safetensors":
                raise ValueError(
                    f"--compress needs a .safetensors file as its output, not {target}."
                )
            if weights_kind(target) == "msgpack" != weights_kind(source):
                raise ValueError(f"{target} must end in .safetensors or .npz, as its input does.")
        if masks:
            try:
                kind_of(masks)
            except ValueError:
                raise ValueError(
                    f"--masks {masks} must end in .safetensors, .npz or .sqlite."
                ) from None
            refuse_to_replace_foreign(masks)


def _write_shard(
    path: Path, shard: Shard, tensors: Tensors, changed: set[str], masks: Tensors | None
) -> None:
    tensors = {name: tensors[name] for name in shard.tensors}
    if weights_kind(path) == "msgpack":
        tree = replace_leaves(shard.tree, {n: t.load() for n, t in tensors.items() if n in changed})
        with replacing(path) as draft:
            draft.write_bytes(flax.serialization.msgpack_serialize(tree, in_place=True))
    elif masks is None:
        arrays = {name: ChunkedArray(t.shape, t.dtype, t.slabs()) for name, t in tensors.items()}
        write_container(path, weights_kind(path), arrays, lambda: shard.metadata)
    else:  # What was compressed and is not changed stays compressed.
        own = {name: mask for name, mask in (shard.masks or {}).items() if name not in changed}
        own |= {name: masks[name] for name in tensors if name in masks}
        write_checkpoint(path, tensors, own, outline=shard.outline, metadata=shard.metadata)


def _masked(tensor: LazyArray, mask: LazyArray) -> LazyArray:
    """A tensor with +0.0 outside its mask."""

    def read(start: int, stop: int) -> np.ndarray:
        return (as_unsigned(tensor.read(start, stop)) * mask.read(start, stop)).view(tensor.dtype)

    return dataclasses.replace(tensor, read=read)


def _lazily_pruned(
    tensors: Tensors, masks: Mapping[str, MakeMask]
) -> tuple[dict[str, LazyArray], dict[str, LazyArray]]:
    """Pruned tensors and their masks. Each is made when first read, and forgotten at its end."""
    held: dict[str, tuple[LazyArray, LazyArray]] = {}

    def read(name: str, which: int, start: int, stop: int) -> np.ndarray:
        if name not in held:
            weight = tensors[name].load()
            mask = in_memory(name, np.asarray(masks[name](weight)))
            held[name] = _masked(in_memory(name, weight), mask), mask
        return (held.pop(name) if stop == tensors[name].size else held[name])[which].read(
            start, stop
        )

    def lazy(name: str, which: int, dtype: np.dtype) -> LazyArray:
        return LazyArray(tensors[name].shape, dtype, functools.partial(read, name, which))

    return {n: lazy(n, 0, tensors[n].dtype) for n in masks}, {n: lazy(n, 1, BOOL) for n in masks}


def _reporting(tensors: Tensors, advance: Advance) -> dict[str, LazyArray]:
    def read(tensor: LazyArray, start: int, stop: int) -> np.ndarray:
        values = tensor.read(start, stop)
        advance(values.nbytes)
        return values

    return {n: dataclasses.replace(t, read=functools.partial(read, t)) for n, t in tensors.items()}
