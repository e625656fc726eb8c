"""`jaxsparse export`."""

import argparse

import rich.filesize

from jaxsparse.cli import options
from jaxsparse.core.messages import say
from jaxsparse.masks.earlier import earlier_masks
from jaxsparse.masks.registry import Registry
from jaxsparse.models import checkpoints
from jaxsparse.models.hub import find
from jaxsparse.models.onnx_export.files import export, require_encoder
from jaxsparse.storage.model_files import open_model


def add_options(command: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    options.add_input(command, options.MODEL)
    options.add_output(command, "the ONNX file to write")
    command.add_argument(
        "--keep-padding",
        action="store_true",
        help="compute the padding too, for runtimes that need shapes to follow from the inputs'",
    )
    options.add_revision(command)


def run(args: argparse.Namespace) -> int:
    """Writes an encoder as an ONNX file, and says how close that is to JAX."""
    with open_model(find(args.path, args.revision), args.max_bytes) as files:
        model = require_encoder(checkpoints.read_model(files))
        params = checkpoints.read_params(model, files, host=True)
    exported = export(model, params, args.output, keep_padding=args.keep_padding, force=args.force)

    names = " and ".join(map(str, exported.files))
    size = rich.filesize.decimal(sum(file.stat().st_size for file in exported.files))
    say(f"Wrote {names}: {size}, from {', '.join(model.input_names)} to {exported.output_name}.")
    say(f"In ONNX Runtime, its outputs differ from JAX's by at most {exported.difference:.1e}.")
    if earlier_masks(params, {}, Registry()):
        say("Its zeros are stored and multiplied like any weight. For speed, prune with --flops.")
    return 0
