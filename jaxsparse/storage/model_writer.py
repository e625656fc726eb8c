"""Writing named tensors as a model's files, in the form of the model that they came from."""

import contextlib
import dataclasses
import functools
import operator
import shutil
from collections.abc import Iterator, Mapping
from os.path import realpath
from pathlib import Path
from typing import Any

import flax.serialization
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import some
from jaxsparse.core.paths import replace_leaves
from jaxsparse.core.progress import Advance, progress
from jaxsparse.storage import companion_files, huggingface, model_card, pruning_record
from jaxsparse.storage.atomic import draft_beside, replacing
from jaxsparse.storage.checkpoints import write_checkpoint
from jaxsparse.storage.containers import kind_of, open_container, write_container
from jaxsparse.storage.containers.sqlite_file import refuse_to_replace_foreign
from jaxsparse.storage.errors import FileFormatError
from jaxsparse.storage.lazy_pruning import MakeMask, lazy_masks, lazy_pruned, masked
from jaxsparse.storage.mask_stores import MaskStore, write_masks
from jaxsparse.storage.model_files import ModelFiles, Shard, weights_kind
from jaxsparse.storage.outputs import Outputs
from jaxsparse.storage.streams import ChunkedArray, LazyArray

Tensors = Mapping[str, LazyArray]


class ModelWriter:
    """Where each file of a model goes. It refuses, before any work, to destroy anything unasked.

    Args:
        source: The model whose shards, index and other files the output follows.
        output: A file for a file, and a folder for a folder.
        masks: Where to store the masks, if anywhere.
        compress: Whether to store only the non-zero weights and a bitmask.
        force: Whether to replace what is there.

    Attributes:
        shards: The place of each file of weights.
        copies: The place of each other file that the model needs, of its licence and of its card.
        omitted: The files that the model does not need, which are not copied.
        record: The place of a folder's record of its pruning, which it may lack.
        leftovers: What the output folder and its subfolders already hold, and keep.
    """

    def __init__(
        self,
        source: ModelFiles,
        output: Path,
        *,
        masks: Path | None = None,
        compress: bool = False,
        force: bool = False,
    ) -> None:
        self.source = source
        self.output = output
        self._masks = masks
        self._compress = compress
        self.shards = {shard.path: output for shard in source.shards}
        self.copies: dict[Path, Path] = {}
        self.omitted: list[Path] = []
        self.leftovers: list[Path] = []
        self.record = output / pruning_record.NAME
        self._earlier_runs: list[Any] = []
        folder = output if source.path.is_dir() else None
        if folder:
            self._place_folder()
        self._check_kinds()

        targets = [masks] if masks else []
        if folder and self.record not in self.copies.values():
            targets.append(self.record)  # Even if none is written, so that an old one goes.
        targets += [*self.copies.values(), *self.shards.values()]
        inputs = [*self.shards, *self.copies, *self.omitted]
        self._outputs = Outputs(targets, inputs, force, folder, self._permitted())
        if folder:
            self._find_leftovers(targets)

    def check_writable(self) -> None:
        """Fails now, and not after long work, if the disk cannot be written to."""
        self._outputs.check_writable()

    def write(
        self,
        tensors: Tensors,
        masks: Mapping[str, MakeMask] = {},
        files: Mapping[str, bytes] = {},
        *,
        how: str | None = None,
        record: Mapping[str, Any] | None = None,
        quiet: bool = False,
    ) -> None:
        """Writes every file, with one tensor in memory at a time. They appear together.

        Args:
            tensors: All that the output holds, by name. Each goes to the shard that has its name
                in the source, or else to the last. A shard that gets none is not written, and the
                index lists what was.
            masks: What makes the mask of each tensor that is to be pruned.
            files: New content for some of a folder's other files, such as `config.json`.
            how: Sentences that tell how the model was pruned, for the top of its model card.
            record: The recipe and the scores, to add to a folder's record of its pruning. If the
                source has such a record, it gains `how` in any case.
            quiet: Whether to show no progress.
        """
        shard_of = self._shard_of(tensors)
        size = sum(tensor.nbytes for tensor in tensors.values())
        index = self.source.index
        if index and not self.source.has_shapes_of(tensors):
            files = {**files, index.name: huggingface.updated_index(index, shard_of, size)}
        unchanged = set()
        for name, tensor in tensors.items():
            if tensor is self.source.tensors.get(name) and name not in masks:
                unchanged.add(name)
        total = size + sum(path.stat().st_size for path in self.copies)

        with self._outputs.drafts() as drafts, contextlib.ExitStack() as stack:
            stored_masks: Tensors = {}
            if self._masks or self._compress:
                # A compressed file's header counts the kept weights, so the masks must come first.
                store = self._mask_store(lazy_masks(tensors, masks), drafts, quiet)
                stored_masks = stack.enter_context(store)
                pruned = {name: masked(tensors[name], mask) for name, mask in stored_masks.items()}
            else:
                pruned = lazy_pruned(tensors, masks)

            with progress("Writing", total, quiet, in_bytes=True) as advance:
                final = _reporting({**tensors, **pruned}, advance)
                by_shard: dict[Path, dict[str, LazyArray]] = {path: {} for path in self.shards}
                for name, path in shard_of.items():
                    by_shard[path][name] = final[name]
                for shard in self.source.shards:
                    own = by_shard[shard.path]
                    if own or not index:
                        draft = drafts[self.shards[shard.path]]
                        self._write_shard(draft, shard, own, unchanged, stored_masks)
                for path, target in self.copies.items():
                    self._write_copy(path, drafts[target], files, how)
                    advance(path.stat().st_size)
            if record or (how and self._earlier_runs):
                with replacing(drafts[self.record]) as draft:
                    draft.write_bytes(pruning_record.with_run(self._earlier_runs, how, record))

    def _shard_of(self, tensors: Tensors) -> dict[str, Path]:
        """The source's shard for each tensor, in the source's order."""
        shard_of = {}
        for shard in self.source.shards:
            for name in shard.tensors:
                if name in tensors:
                    shard_of[name] = shard.path
        for name in tensors:
            shard_of.setdefault(name, self.source.shards[-1].path)
        return shard_of

    @contextlib.contextmanager
    def _mask_store(
        self, masks: Tensors, drafts: Mapping[Path, Path], quiet: bool
    ) -> Iterator[Tensors]:
        """Writes the masks, to a temporary file if none was asked for, and yields them from it."""
        if self._masks:
            path = drafts[self._masks]
            kind = kind_of(self._masks)
        else:
            first_shard = next(iter(self.shards.values()))
            path = draft_beside(drafts[first_shard])
            kind = "safetensors"
        total = sum(mask.nbytes for mask in masks.values())
        with progress("Making masks", total, quiet, in_bytes=True) as advance:
            write_masks(path, kind, _reporting(masks, advance))
        with open_container(path, kind) as container:
            yield MaskStore(container).masks()
        if not self._masks:
            path.unlink()

    def _write_shard(
        self, path: Path, shard: Shard, tensors: Tensors, unchanged: set[str], masks: Tensors
    ) -> None:
        same_names = tensors.keys() == shard.tensors.keys()
        kind = weights_kind(path)
        if kind == "msgpack":
            if not same_names:
                raise InputError(f"{shard.path} is a msgpack tree, whose tensors must all stay.")
            changed = {name: tensors[name].load() for name in tensors if name not in unchanged}
            tree = replace_leaves(shard.tree, changed)
            with replacing(path) as draft:
                draft.write_bytes(flax.serialization.msgpack_serialize(tree, in_place=True))
        elif self._compress:
            own_masks = {}
            for name, mask in (shard.masks or {}).items():
                if name in unchanged:  # What was compressed stays so.
                    own_masks[name] = mask
            own_masks |= {name: masks[name] for name in tensors if name in masks}
            outline = shard.outline if same_names else None
            write_checkpoint(path, tensors, own_masks, outline=outline, metadata=shard.metadata)
        else:
            arrays = {}
            for name, tensor in tensors.items():
                arrays[name] = ChunkedArray(tensor.shape, tensor.dtype, tensor.slabs())
            write_container(path, kind, arrays, lambda: shard.metadata)

    def _write_copy(
        self, source: Path, path: Path, files: Mapping[str, bytes], how: str | None
    ) -> None:
        name = source.relative_to(self.source.path).as_posix()
        with replacing(path) as draft:
            if name in files:
                draft.write_bytes(files[name])
            elif how and name.lower() == model_card.NAME:
                draft.write_bytes(model_card.with_note(source.read_bytes(), how))
            else:  # Without its permissions: a cache's files are read-only.
                shutil.copyfile(source, draft)

    def _place_folder(self) -> None:
        folder = self.source.path
        others = [path for path in companion_files.files_in(folder) if path not in self.shards]
        needed = companion_files.companions(folder, others)
        if self.source.index:
            needed.append(self.source.index)
        self.shards = {path: self.output / path.name for path in self.shards}
        self.copies = {path: self.output / path.relative_to(folder) for path in needed}
        self.omitted = [path for path in others if path not in self.copies]
        self._earlier_runs = pruning_record.read_runs(folder)

    def _find_leftovers(self, targets: list[Path]) -> None:
        written = {realpath(target) for target in targets}
        held = sorted([*self.output.glob("[!.]*"), *self.output.glob("[!.]*/[!.]*")])
        self.leftovers = [path for path in held if realpath(path) not in written]
        is_flax = self.source.shards[0].tree is not None
        loadable = huggingface.loadable_files(self.output, with_flax=is_flax)
        conflicts = []
        for path in self.leftovers:
            if path in loadable or companion_files.is_loaded(self.output, path):
                conflicts.append(path.relative_to(self.output).as_posix())
        if conflicts:
            raise InputError(
                f"{self.output} holds {some(conflicts, 8)}, which could be loaded with or in the "
                "place of the new weights. Remove that first, or choose another folder."
            )

    def _permitted(self) -> dict[Path, int]:
        """The most permission bits for each output: nobody gains access by a copy."""
        folder = self.source.path if self.source.path.is_dir() else None
        permitted = {}
        for source, target in (self.copies | self.shards).items():
            permitted[target] = companion_files.permitted(source, folder)
        weights = [permitted[target] for target in self.shards.values()]
        as_the_weights = functools.reduce(operator.and_, weights)
        if self._masks:
            permitted[self._masks] = as_the_weights
        if folder:
            permitted.setdefault(self.record, as_the_weights)
            permitted[self.output] = companion_files.permitted(folder, None)
        return permitted

    def _check_kinds(self) -> None:
        output = self.output
        from_folder = self.source.path.is_dir()
        names_a_file = output.suffix.lower() in (".safetensors", ".npz", ".msgpack")
        if not from_folder and output.is_dir():
            raise InputError(f"{output} is a folder, but the input is a file. Name a file.")
        if from_folder and names_a_file and not output.is_dir():
            raise InputError(f"{output} names a file, but the input is a folder. Name a folder.")
        for source, target in self.shards.items():
            kind = weights_kind(target)
            if self._compress and kind != "safetensors":
                raise InputError(
                    f"--compress needs a .safetensors file as its output, not {target}."
                )
            if kind == "msgpack" and weights_kind(source) != "msgpack":
                raise InputError(f"{target} must end in .safetensors or .npz, as its input does.")
        if self._masks:
            self._check_mask_store(self._masks)

    def _check_mask_store(self, path: Path) -> None:
        if path.name == "model.safetensors" and realpath(path.parent) == realpath(self.output):
            raise InputError(f"--masks {path} would be loaded in the place of the weights.")
        try:
            kind_of(path)
        except FileFormatError:
            raise InputError(f"--masks {path} must end in .safetensors, .npz or .sqlite.") from None
        refuse_to_replace_foreign(path)


def _reporting(tensors: Tensors, advance: Advance) -> dict[str, LazyArray]:
    """The same tensors, which report their bytes as they are read."""

    def read(tensor: LazyArray, start: int, stop: int) -> np.ndarray:
        values = tensor.read(start, stop)
        advance(values.nbytes)
        return values

    reporting = {}
    for name, tensor in tensors.items():
        reporting[name] = dataclasses.replace(tensor, read=functools.partial(read, tensor))
    return reporting
