"""`jaxsparse prune`: by magnitude for any checkpoint, or through `js.models.prune`."""

import argparse

from jaxsparse.cli.magnitude import magnitude_masks
from jaxsparse.cli.notes import PlanNotes, pattern_name, print_files
from jaxsparse.cli.prune_calibrated import prune_calibrated
from jaxsparse.cli.prune_options import check_flags, writer_for
from jaxsparse.cli.selection import select
from jaxsparse.core.messages import counted, say, some
from jaxsparse.storage.huggingface import ARRAY_SUFFIXES
from jaxsparse.storage.model_files import open_model


def run(args: argparse.Namespace) -> int:
    """Writes a pruned copy."""
    calibrates = bool(args.calibrate or args.flops or args.layers or args.distill)
    check_flags(args, calibrates)
    if calibrates:
        prune_calibrated(args)
    else:
        _prune_by_magnitude(args)
    return 0


def _prune_by_magnitude(args: argparse.Namespace) -> None:
    pattern = pattern_name(args.pattern)
    with open_model(args.path, args.max_bytes) as files:
        selection = select(files, args)
        plan = selection.plan(files, args.pattern)
        notes = PlanNotes(files, selection, plan)
        masks = magnitude_masks(plan.targets.values())
        tensors = counted(len(masks), "tensor")
        how = f"{tensors} went to {pattern} sparsity, by magnitude."
        writer = writer_for(files, args)
        writer.write(files.tensors, masks, how=how, quiet=args.quiet)

    size = sum(files.tensors[name].size for name in masks)
    total = sum(tensor.size for tensor in files.tensors.values())
    say(f"Pruned {tensors} to {pattern}, covering {size:,} of the {total:,} values.")
    notes.print()
    unpruned = [path for path in writer.copies.values() if path.suffix in ARRAY_SUFFIXES]
    if unpruned:
        names = some(path.relative_to(writer.output).as_posix() for path in unpruned)
        say(f"Copied as they are, with no weights in them pruned: {names}")
    print_files(writer)
