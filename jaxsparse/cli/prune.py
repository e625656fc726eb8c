"""`jaxsparse prune` and `jaxsparse decompress`, which write a changed copy of a model."""

import argparse
import functools

import jax
import numpy as np
import rich.filesize

from jaxsparse.cli.selection import TensorSelection, pattern_name, select
from jaxsparse.core.messages import counted, say, some
from jaxsparse.masks.make import make_masks
from jaxsparse.storage.huggingface import ARRAY_SUFFIXES
from jaxsparse.storage.model_files import open_model
from jaxsparse.storage.model_writer import ModelWriter


def run_prune_by_magnitude(args: argparse.Namespace) -> int:
    """Writes a pruned copy."""
    with open_model(args.path, args.max_bytes) as model:
        selection = select(model, args, args.pattern)
        writer = ModelWriter(
            model, args.output, masks=args.masks, compress=args.compress, force=args.force
        )
        masks = {n: functools.partial(_magnitude_mask, selection, n) for n in selection.layouts}
        writer.write(masks, quiet=args.quiet)
    size = sum(model.tensors[name].size for name in masks)
    total = sum(tensor.size for tensor in model.tensors.values())
    say(
        f"Pruned {counted(len(masks), 'tensor')} to {pattern_name(selection.pattern)}, "
        f"covering {size:,} of the {total:,} values."
    )
    for line in selection.notes():
        say(line)
    if copied := [path.name for path in writer.copies if path.suffix in ARRAY_SUFFIXES]:
        say(f"Copied as they are, with no weights in them pruned: {some(copied)}")
    report_files(writer)
    return 0


def run_decompress(args: argparse.Namespace) -> int:
    """Writes a plain copy of a compressed checkpoint."""
    with open_model(args.path, args.max_bytes) as model:
        if not model.compressed:
            raise ValueError(f"{args.path} is not compressed, so there is nothing to do.")
        writer = ModelWriter(model, args.output, force=args.force)
        writer.write(quiet=args.quiet)
    report_files(writer)
    return 0


def report_files(writer: ModelWriter) -> None:
    """Says what was written, and what beside it is out of date."""
    left = (path.relative_to(writer.output) for path in writer.leftovers)
    if stale := [path.as_posix() for path in left if path.suffix in ARRAY_SUFFIXES]:
        say(f"Left from before, and may not match the new weights: {some(stale)}")
    if writer.omitted:
        names = some(path.name for path in writer.omitted)
        say(f"Not copied, as they may hold the dense weights: {names}")
    before, after = (
        rich.filesize.decimal(sum(path.stat().st_size for path in paths))
        for paths in (writer.shards, writer.shards.values())
    )
    others = f", and {counted(len(writer.copies), 'other file')}" * bool(writer.copies)
    say(f"Wrote {writer.output}: {after} of tensors, from {before}{others}.")


def _magnitude_mask(selection: TensorSelection, name: str, weight: np.ndarray) -> np.ndarray:
    with jax.enable_x64(weight.dtype == np.float64):  # Or it would be ranked in float32.
        masks = make_masks({name: weight}, selection.pattern, registry=selection.registry(name))
    return np.asarray(masks[name])
