"""The options of `jaxsparse prune`, and which of them go together."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from jaxsparse.cli import options
from jaxsparse.core.errors import InputError
from jaxsparse.models import calibration, calibration_examples, width
from jaxsparse.models.architectures import model_types
from jaxsparse.oneshot import ADMM, SparseGPT, Wanda
from jaxsparse.storage.model_files import ModelFiles
from jaxsparse.storage.model_writer import ModelWriter

SOLVERS = {"admm": ADMM, "sparsegpt": SparseGPT, "wanda": Wanda}
OWN_TEXT = object()
"""The value of `--calibrate` without a file."""

DATA_FLAGS = ("eval_text", "encoding", "column", "seed")
WINDOW_FLAGS = ("windows", "generated", "eval_windows", "length", "chat")
EXAMPLE_FLAGS = ("examples", "eval_examples", "pair_column")


def add_options(command: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    options.add_input(command, f"{options.FILES}; with calibration, {options.MODEL}")
    target = command.add_mutually_exclusive_group()
    options.add_pattern(target, required=False)
    target.add_argument(
        "--flops",
        type=options.parse_flops,
        metavar="SHARE",
        help="remove heads and MLP units until this share of the blocks' FLOPs remains",
    )
    command.add_argument(
        "--layers",
        type=options.parse_count,
        metavar="N",
        help="remove whole blocks until N remain, before --pattern or --flops",
    )
    options.add_selection(command)
    options.add_output(command)
    command.add_argument(
        "--masks",
        type=options.parse_path,
        metavar="FILE",
        help="save the masks: .safetensors, .npz or .sqlite",
    )
    command.add_argument(
        "--compress", action="store_true", help="store only the non-zero weights and a bitmask"
    )
    _add_calibration(command)


def _add_calibration(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group(
        "calibration, for the model types " + ", ".join(model_types())
    )
    add = group.add_argument
    add(
        "--calibrate",
        type=options.parse_path,
        nargs="?",
        const=OWN_TEXT,
        metavar="TEXT",
        help="fit the kept weights on this file, and on text that a language model writes",
    )
    add(
        "--distill",
        type=options.parse_count,
        metavar="STEPS",
        help="then train toward the dense model",
    )
    add(
        "--uniform",
        action="store_true",
        help="with --flops, keep to sizes that transformers and llama.cpp load",
    )
    add(
        "--multiple-of",
        type=options.parse_count,
        metavar="N",
        help=f"with --flops, keep widths that are multiples of N (default: {width.MULTIPLE_OF})",
    )
    add("--solver", type=str.lower, choices=SOLVERS, help="for --pattern (default: admm)")
    add(
        "--windows",
        type=options.parse_count,
        metavar="N",
        help=f"to fit on (default: up to {calibration.WINDOWS})",
    )
    add(
        "--generated",
        type=options.parse_generated,
        metavar="SHARE",
        help=f"of those, the model's own beside TEXT (default: {calibration.GENERATED})",
    )
    add(
        "--eval-text",
        type=options.parse_path,
        metavar="FILE",
        help="to measure on (default: more of the same)",
    )
    add(
        "--eval-windows",
        type=options.parse_count,
        metavar="N",
        help=f"for perplexity (default: {calibration.HELD_OUT})",
    )
    add(
        "--examples",
        type=options.parse_count,
        metavar="N",
        help=f"to fit an encoder on (default: enough for {calibration_examples.TOKENS:,} tokens)",
    )
    add(
        "--eval-examples",
        type=options.parse_count,
        metavar="N",
        help=f"to measure it on (default: {calibration_examples.HELD_OUT}, or all of --eval-text)",
    )
    add(
        "--seed",
        type=options.parse_seed,
        metavar="N",
        help="of a language model's own text, or of the choice of examples (default: 0)",
    )
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="the model's own text is conversations (default: if it is instruction-tuned)",
    )
    options.add_reading(group)
    options.add_revision(group)


def check_flags(args: argparse.Namespace, calibrates: bool) -> None:
    """Refuses a flag that would have no effect."""
    if not (args.pattern or args.flops or args.layers):
        raise InputError("Give --pattern, --flops or --layers. See `jaxsparse prune --help`.")
    if not args.pattern:
        names = ("masks", "compress", "solver", "embeddings", "head", "offload")
        refuse(args, names, "goes with --pattern, which sets single weights to zero")
    if not args.flops:
        refuse(args, ["uniform", "multiple_of"], "goes with --flops")
    if args.layers:
        selections = ("where", "exclude", "embeddings", "head", "offload")
        refuse(args, selections, "does not go with --layers. Prune twice, with --layers first")
    if not calibrates:
        text_flags = DATA_FLAGS + WINDOW_FLAGS + EXAMPLE_FLAGS
        refuse(
            args,
            [*text_flags, "solver", "offload", "revision"],
            "has no effect without --calibrate",
        )
        return
    refuse(
        args, ["layout"], "is for pruning by magnitude. With calibration, the model gives the axes"
    )
    if args.distill:
        refuse(args, ["offload"], "does not go with --distill, which needs the model on the device")
    if not isinstance(args.calibrate, Path):
        refuse(args, ["generated"], "is a share beside a file. Give one, as --calibrate TEXT")
        if args.eval_text is None:
            refuse(args, ["column"], "is for a file. Give one, as --calibrate TEXT")


def refuse(args: argparse.Namespace, names: Iterable[str], why: str) -> None:
    """Raises an error for the first of these flags that was given."""
    for name in names:
        value = getattr(args, name)
        if value is not None and value is not False and value != []:
            raise InputError(f"--{name.replace('_', '-')} {why}.")


def writer_for(files: ModelFiles, args: argparse.Namespace) -> ModelWriter:
    """The writer that the output's options ask for."""
    return ModelWriter(
        files, args.output, masks=args.masks, compress=args.compress, force=args.force
    )
