"""`jaxsparse decompress`."""

import argparse

from jaxsparse.cli import options
from jaxsparse.cli.notes import print_files
from jaxsparse.core.errors import InputError
from jaxsparse.storage.model_files import open_model
from jaxsparse.storage.model_writer import ModelWriter


def add_options(command: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    options.add_input(command, options.FILES)
    options.add_output(command)


def run(args: argparse.Namespace) -> int:
    """Writes a plain copy of a compressed checkpoint."""
    with open_model(args.path, args.max_bytes) as files:
        if not files.compressed:
            raise InputError(f"{args.path} is not compressed, so there is nothing to do.")
        writer = ModelWriter(files, args.output, force=args.force)
        writer.write(files.tensors, quiet=args.quiet)
    print_files(writer)
    return 0
