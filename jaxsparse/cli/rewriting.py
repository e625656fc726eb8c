"""`jaxsparse prune` and `jaxsparse decompress`, which write a changed copy of a checkpoint."""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import rich.filesize

from jaxsparse.cli import outputs
from jaxsparse.cli.pruning import Pruner, masked
from jaxsparse.cli.selection import Selection, pattern_name, select
from jaxsparse.cli.sources import Checkpoint, Shard, open_checkpoint, weights_kind
from jaxsparse.cli.terminal import say
from jaxsparse.core.messages import counted, some
from jaxsparse.core.progress import Advance, progress
from jaxsparse.storage.checkpoints import write_checkpoint
from jaxsparse.storage.containers import kind_of, open_container, write_container
from jaxsparse.storage.containers.sqlite_file import refuse_to_replace_foreign
from jaxsparse.storage.mask_stores import MaskStore, write_masks
from jaxsparse.storage.streams import ChunkedArray, LazyArray

_OTHER_WEIGHTS = {".safetensors", ".npz", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack"}
_OTHER_WEIGHTS |= {".onnx", ".ot", ".tflite", ".gguf", ".mlmodel", ".pdparams"}


@dataclasses.dataclass(frozen=True)
class _Destination:
    """Where each file of a checkpoint goes."""

    shards: dict[Path, Path]
    copies: dict[Path, Path]


def prune(args: argparse.Namespace) -> int:
    """Writes a pruned copy."""
    kind = _masks_kind(args.masks)
    with open_checkpoint(args.path, args.max_bytes) as checkpoint:
        selection = select(checkpoint, args)
        destination = _destination(checkpoint, args, args.masks)
        if args.compress and any(weights_kind(p) == "npz" for p in destination.shards.values()):
            raise ValueError("--compress needs a .safetensors file as its output, not an .npz.")
        pruner = Pruner(checkpoint.tensors, selection)
        with outputs.drafting(args.output, args.masks) as drafts:
            if args.masks or args.compress:
                # A compressed file's header counts the survivors, so the masks must come first.
                store = drafts.path(args.masks) if args.masks else drafts.scratch()
                with _saved_masks(store, kind, pruner, args.quiet) as masks:
                    pruned = {name: masked(checkpoint.tensors[name], masks[name]) for name in masks}
                    kept = masks if args.compress else None
                    _write(checkpoint, pruned, kept, destination, drafts, args.quiet)
            else:
                _write(checkpoint, pruner.tensors(), None, destination, drafts, args.quiet)
    _report_pruning(checkpoint, selection, destination)
    _report(destination, args.output)
    return 0


def decompress(args: argparse.Namespace) -> int:
    """Writes a plain copy of a compressed checkpoint."""
    with open_checkpoint(args.path, args.max_bytes) as checkpoint:
        if all(shard.masks is None for shard in checkpoint.shards):
            raise ValueError(f"{args.path} is not compressed, so there is nothing to do.")
        destination = _destination(checkpoint, args)
        with outputs.drafting(args.output) as drafts:
            _write(checkpoint, {}, None, destination, drafts, args.quiet)
    _report(destination, args.output)
    return 0


def _masks_kind(path: Path | None) -> str:
    try:
        kind = "safetensors" if path is None else kind_of(path)
    except ValueError:
        raise ValueError(f"--masks {path} must end in .safetensors, .npz or .sqlite.") from None
    if path is not None:
        refuse_to_replace_foreign(path)
    return kind


def _destination(
    checkpoint: Checkpoint, args: argparse.Namespace, masks: Path | None = None
) -> _Destination:
    """Lays the output out, and refuses it before any work if it would destroy something."""
    source, output = checkpoint.path, args.output
    weights = [shard.path for shard in checkpoint.shards]
    if not source.is_dir():
        if output.is_dir():
            raise ValueError(f"{output} is a folder, but the input is a file. Name a file.")
        weights_kind(output)
        outputs.check_free([output, *filter(None, [masks])], weights, args.force)
        return _Destination({source: output}, {})
    if output.suffix.lower() in (".safetensors", ".npz") and not output.is_dir():
        raise ValueError(f"{output} names a file, but the input is a folder. Name a folder.")
    if masks and masks.resolve() == (output / "model.safetensors").resolve():
        raise ValueError(f"--masks {masks} would be loaded in the place of the weights.")
    places = {path: output / path.relative_to(source) for path in outputs.files_in(source)}
    targets = [*places.values(), *filter(None, [masks])]
    outputs.check_free(targets, places, args.force)
    outputs.check_folder(output, targets, args.force)
    return _Destination({path: places.pop(path) for path in weights}, places)


@contextlib.contextmanager
def _saved_masks(
    path: Path, kind: str, pruner: Pruner, quiet: bool
) -> Iterator[dict[str, LazyArray]]:
    """Makes the masks one by one into a store, and yields them from there."""
    masks = pruner.masks()
    with progress(
        "Making masks", sum(mask.nbytes for mask in masks.values()), quiet, log=True, in_bytes=True
    ) as advance:
        write_masks(path, kind, {name: _watched(mask, advance) for name, mask in masks.items()})
    with open_container(path, kind) as container:
        yield MaskStore(container).masks()


def _write(
    checkpoint: Checkpoint,
    changed: Mapping[str, LazyArray],
    masks: Mapping[str, LazyArray] | None,
    destination: _Destination,
    drafts: outputs.Drafts,
    quiet: bool,
) -> None:
    """Writes every file, with the `changed` tensors for the old, and compressed if given masks."""
    sizes = {path: path.stat().st_size for path in destination.copies}
    with progress(
        "Writing", checkpoint.nbytes + sum(sizes.values()), quiet, log=True, in_bytes=True
    ) as advance:
        for shard in checkpoint.shards:
            tensors = {n: _watched(changed.get(n, t), advance) for n, t in shard.tensors.items()}
            _write_shard(drafts.path(destination.shards[shard.path]), shard, tensors, masks)
        for source, target in destination.copies.items():
            drafts.copy(source, target)
            advance(sizes[source])


def _write_shard(
    path: Path, shard: Shard, tensors: dict[str, LazyArray], masks: Mapping[str, LazyArray] | None
) -> None:
    if masks is None:
        arrays = {name: ChunkedArray(t.shape, t.dtype, t.slabs()) for name, t in tensors.items()}
        write_container(path, weights_kind(path), arrays, lambda: shard.metadata)
    else:  # What was compressed and is not pruned again stays compressed.
        own = (shard.masks or {}) | {name: masks[name] for name in tensors if name in masks}
        write_checkpoint(path, tensors, own, outline=shard.outline, metadata=shard.metadata)


def _watched(tensor: LazyArray, advance: Advance) -> LazyArray:
    def read(start: int, stop: int) -> np.ndarray:
        values = tensor.read(start, stop)
        advance(values.nbytes)
        return values

    return dataclasses.replace(tensor, read=read)


def _report_pruning(
    checkpoint: Checkpoint, selection: Selection, destination: _Destination
) -> None:
    size = sum(checkpoint.tensors[name].size for name in selection.layouts)
    total = sum(tensor.size for tensor in checkpoint.tensors.values())
    say(
        f"Pruned {counted(len(selection.layouts), 'tensor')} to {pattern_name(selection.pattern)}, "
        f"covering {size:,} of the {total:,} values."
    )
    for line in selection.notes():
        say(line)
    if stale := [path.name for path in destination.copies if path.suffix in _OTHER_WEIGHTS]:
        say(f"Copied as they are, with no weights in them pruned: {some(stale)}")


def _report(destination: _Destination, output: Path) -> None:
    before, after = (
        rich.filesize.decimal(sum(path.stat().st_size for path in paths))
        for paths in (destination.shards, destination.shards.values())
    )
    others = f", and {counted(len(destination.copies), 'other file')}" * bool(destination.copies)
    say(f"Wrote {output}: {after} of tensors, from {before}{others}.")
