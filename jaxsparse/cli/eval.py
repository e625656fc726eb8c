"""`jaxsparse eval`."""

import argparse
import contextlib
import json
from typing import Any

import numpy as np

from jaxsparse.cli import options
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, say
from jaxsparse.models import checkpoints, dense_modules
from jaxsparse.models.comparison import check_kinds, compare
from jaxsparse.models.comparison_table import Comparison
from jaxsparse.models.completion import DTYPES, accelerated
from jaxsparse.models.evaluation import perplexity
from jaxsparse.models.examples import read_examples
from jaxsparse.models.hub import find
from jaxsparse.models.language_comparison import checked_perplexity, compare_language_models
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.text import TextFile
from jaxsparse.storage.model_files import ModelFiles, open_model

_Models = dict[str, tuple[Any, ModelFiles]]
"""Each model and its open files, by the name that was given."""


def add_options(command: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    options.add_input(command, options.MODEL)
    add = command.add_argument
    add("others", type=options.parse_path, nargs="*", metavar="OTHER", help="to compare with it")
    add("--text", type=options.parse_path, required=True, help="plain text, JSON Lines, CSV or TSV")
    add("--examples", type=options.parse_count, metavar="N", help="an encoder's first N only")
    add("--windows", type=options.parse_count, metavar="N", help="a language model's first N only")
    add("--dtype", type=str.lower, choices=DTYPES, help="round the weights as `generate` does")
    add("--json", action="store_true", help="print JSON")
    options.add_reading(command)
    options.add_revision(command)


def run(args: argparse.Namespace) -> int:
    """Prints a table of the models, or the perplexity of one language model."""
    args.text.stat()  # A mistyped name is told before a download.
    with contextlib.ExitStack() as stack:
        models = _open_models(args, stack)
        if not all(isinstance(model, LanguageModel) for model, _ in models.values()):
            table = _compare_encoders(args, models)
        elif args.others:
            windows = _read_windows(args, models)
            table = compare_language_models(
                models, windows, dtype=args.dtype, offload=args.offload, progress=not args.quiet
            )
        else:
            _print_perplexity(args, models)
            return 0
        for name, (model, files) in models.items():
            paths = [shard.path for shard in files.shards]
            paths += [model.folder / file for file in dense_modules.param_paths(model)]
            table.models[name]["bytes"] = sum(path.stat().st_size for path in paths)

    if args.json:
        objects = []
        for name, measures in table.models.items():
            objects.append({"model": name, **measures, "notes": table.notes})
        print(json.dumps(objects if args.others else objects[0]))
    else:
        print(table)
    return 0


def _open_models(args: argparse.Namespace, stack: contextlib.ExitStack) -> _Models:
    paths = [args.path, *args.others]
    some_on_hub = not all(path.is_dir() for path in paths)
    models: _Models = {}
    for path in paths:
        if path.as_posix() in models:
            raise InputError(f"{path} is named twice. Name each model once.")
        revision = None if some_on_hub and path.is_dir() else args.revision
        files = stack.enter_context(open_model(find(path, revision), args.max_bytes))
        models[path.as_posix()] = (checkpoints.read_model(files), files)
    return models


def _compare_encoders(args: argparse.Namespace, models: _Models) -> Comparison:
    check_kinds({name: model for name, (model, _) in models.items()})
    advice = {
        "dtype": "An encoder runs in float32 here. For int8, export it and quantize the ONNX file.",
        "windows": "For an encoder's first examples, give --examples.",
        "length": "An encoder's examples are cut to its own greatest length.",
        "offload": "An encoder's weights are all on the device.",
    }
    for option, instead in advice.items():
        if getattr(args, option):
            raise InputError(f"--{option} is for language models. {instead}")
    file = TextFile(args.text, args.encoding or "utf-8", args.column, args.pair_column)
    examples = read_examples(file, args.examples)
    loaded = {}
    for name, (model, files) in models.items():
        loaded[name] = (model, checkpoints.read_params(model, files, host=False))
    return compare(loaded, examples, progress=not args.quiet)


def _read_windows(args: argparse.Namespace, models: _Models) -> np.ndarray:
    """The text's windows, which must be the same by every model's own tokenizer."""
    if args.examples:
        raise InputError("--examples is for encoders. For a language model, give --windows.")
    if args.pair_column:
        raise InputError("--pair-column is for encoders. A language model reads one --column.")
    if args.others and args.text.is_fifo():
        raise InputError(f"{args.text} is a pipe, but each model must read it. Save it to a file.")
    length = min(model.window_length(args.length) for model, _ in models.values())
    encoding = args.encoding or "utf-8"
    windows = []
    for name, (model, _) in models.items():
        own = model.read_windows(args.text, args.windows, length, encoding, column=args.column)
        windows.append(own)
        if not np.array_equal(own, windows[0]):
            raise InputError(
                f"{name} splits the text into other tokens than {args.path}, so their "
                "perplexities cannot be compared. Evaluate each alone."
            )
    return windows[0]


def _print_perplexity(args: argparse.Namespace, models: _Models) -> None:
    ((name, (model, files)),) = models.items()
    windows = _read_windows(args, models)
    offload = checkpoints.is_large(files) if args.offload is None else args.offload
    params = checkpoints.read_params(model, files, host=offload or bool(args.dtype))
    weights = ""
    if args.dtype:
        decoder = accelerated(model, params, args.dtype)
        weights = f", with {decoder.weights_in_words(args.dtype)}"
        params = decoder.dense_params()
        del decoder
    found = perplexity(model.logits, params, windows, offload=offload, progress=not args.quiet)
    found = checked_perplexity(name, found)
    count, length = windows.shape
    if args.json:
        print(json.dumps({"perplexity": found, "windows": count, "length": length}))
    else:
        say(f"Perplexity: {found:.3f}, on {counted(count, 'window')} of {length} tokens{weights}.")
