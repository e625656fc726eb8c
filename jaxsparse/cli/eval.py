"""`jaxsparse eval`."""

import argparse
import json
import math

from jaxsparse.cli import options
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, say
from jaxsparse.models import checkpoints
from jaxsparse.models.evaluation import perplexity
from jaxsparse.models.hub import find
from jaxsparse.storage.model_files import open_model


def add_options(command: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    options.add_input(command, options.MODEL)
    add = command.add_argument
    add("--text", type=options.parse_path, required=True, help="plain text, JSON Lines, CSV or TSV")
    add("--windows", type=options.parse_count, metavar="N", help="only the first N (default: all)")
    add("--json", action="store_true", help="print JSON")
    options.add_reading(command)
    options.add_revision(command)


def run(args: argparse.Namespace) -> int:
    """Prints a model's perplexity on a text."""
    args.text.stat()  # A mistyped name is told before a download.
    with open_model(find(args.path, args.revision), args.max_bytes) as files:
        model = checkpoints.read_model(files)
        windows = model.read_windows(
            args.text, args.windows, args.length, args.encoding or "utf-8", column=args.column
        )
        offload = checkpoints.is_large(files) if args.offload is None else args.offload
        params = checkpoints.read_params(model, files, host=offload)
    found = perplexity(model.logits, params, windows, offload=offload, progress=not args.quiet)
    if not math.isfinite(found):
        raise InputError(f"The perplexity of {args.path} overflows. Look for huge weights in it.")
    count, length = windows.shape
    if args.json:
        print(json.dumps({"perplexity": found, "windows": count, "length": length}))
    else:
        say(f"Perplexity: {found:.3f}, on {counted(count, 'window')} of {length} tokens.")
    return 0
