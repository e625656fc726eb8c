"""The commands that run a language model: `eval`, `generate`, and `prune` with calibration."""

import argparse
import json
import math
from collections.abc import Iterable
from pathlib import Path

from jaxsparse.cli.prune import report_files, run_prune_by_magnitude
from jaxsparse.cli.selection import pattern_name, select
from jaxsparse.core.messages import counted, printable, say
from jaxsparse.models import checkpoints, pruning
from jaxsparse.models.calibration import TextOptions
from jaxsparse.models.completion import Completion, accelerated
from jaxsparse.models.evaluation import perplexity
from jaxsparse.models.settings import BLOCKS
from jaxsparse.oneshot import ADMM, SparseGPT, Wanda
from jaxsparse.patterns import Unstructured
from jaxsparse.storage.model_files import open_model
from jaxsparse.storage.model_writer import ModelWriter

SOLVERS = {"admm": ADMM, "sparsegpt": SparseGPT, "wanda": Wanda}
OWN_TEXT = object()
"""The value of `--calibrate` without a file."""

_TEXT_OPTIONS = ("windows", "generated", "eval_text", "eval_windows", "length", "encoding", "seed")


def run_eval(args: argparse.Namespace) -> int:
    """Prints a model's perplexity on a text."""
    with open_model(checkpoints.find(args.path), args.max_bytes) as files:
        model = checkpoints.read_model(files)
        windows = model.read_windows(args.text, args.windows, args.length, args.encoding or "utf-8")
        offload = pruning.is_large(files) if args.offload is None else args.offload
        params = checkpoints.read_params(model, files, host=offload)
    found = perplexity(model.logits, params, windows, offload=offload, progress=not args.quiet)
    if not math.isfinite(found):
        raise ValueError(f"The perplexity of {args.path} is {found}. Check its weights for NaN.")
    count, length = windows.shape
    if args.json:
        print(json.dumps({"perplexity": found, "windows": count, "length": length}))
    else:
        say(f"Perplexity: {found:.3f}, on {counted(count, 'window')} of {length} tokens.")
    return 0


def run_generate(args: argparse.Namespace) -> int:
    """Prints what a model writes after a prompt, as it comes, and how fast that was."""
    if args.dense and args.dtype:
        raise ValueError(
            "--dtype is for sparse weights, which --dense turns off. Give one of them."
        )
    model, params = checkpoints.load(args.path, host=True, max_bytes=args.max_bytes)
    completion = Completion(model, args.prompt, args.tokens, args.temperature, args.seed or 0)
    decode, params, sparse = accelerated(model, params, args.dtype, dense=args.dense)
    for piece in completion.run(decode, params):
        shown = (letter if letter in "\n\t" else printable(letter) for letter in piece)
        print("".join(shown), end="", flush=True)
    rate = f" at {completion.rate:.1f} tokens a second" if completion.rate else ""
    kind = f"sparse {args.dtype} weight" if args.dtype else "sparse weight"
    weights = counted(sparse, kind) if sparse else "dense weights"
    print(f"\n\n{counted(len(completion.ids), 'token')}{rate}, with {weights}.")
    return 0


def run_prune(args: argparse.Namespace) -> int:
    """Writes a pruned copy."""
    _check_combinations(args)
    if not (args.calibrate or args.flops or args.distill):
        return run_prune_by_magnitude(args)
    given = {name: value for name in _TEXT_OPTIONS if (value := getattr(args, name)) is not None}
    options = TextOptions(None if args.calibrate is OWN_TEXT else args.calibrate, **given)
    solver = SOLVERS[args.solver or "admm"]()
    recipe = pruning.Recipe(
        args.pattern, args.flops, args.uniform, solver, args.distill, args.offload
    )
    with open_model(checkpoints.find(args.path), args.max_bytes) as files:
        model = checkpoints.read_model(files)
        selection = select(files, args, args.pattern or Unstructured(0.5))
        writer = ModelWriter(
            files,
            args.output,
            masks=args.masks,
            compress=args.compress,
            force=args.force,
            other_weights=False,
        )
        writer.check_writable()
        result = pruning.prune(model, files, selection.layouts, recipe, options, not args.quiet)
        checkpoints.write(writer, result.model, result.params, result.masks, quiet=args.quiet)
    if args.pattern:
        say(f"Pruned {counted(len(result.masks), 'tensor')} to {pattern_name(args.pattern)}.")
        for line in selection.notes():
            say(line)
    else:
        _report_sizes(result, files.config)
    _report_measures(result)
    report_files(writer)
    return 0


def _check_combinations(args: argparse.Namespace) -> None:
    def refuse(names: Iterable[str], why: str) -> None:
        for name in names:
            if (value := getattr(args, name)) is not None and value is not False and value != []:
                raise ValueError(f"--{name.replace('_', '-')} {why}.")

    if args.flops:
        names = ("masks", "compress", "solver", "embeddings", "head", "offload")
        refuse(names, "goes with --pattern. --flops removes whole heads and MLP units")
    else:
        refuse(["uniform"], "goes with --flops")
    if not (args.calibrate or args.flops or args.distill):
        refuse([*_TEXT_OPTIONS, "solver", "offload"], "has no effect without --calibrate")
        return
    refuse(["layout"], "is for pruning by magnitude. With calibration, the model gives the axes")
    if args.distill:
        refuse(["offload"], "does not go with --distill, which needs the model on the device")
    if not isinstance(args.calibrate, Path):
        refuse(["generated"], "is a share beside a file. Give one, as --calibrate TEXT")


def _report_sizes(result: pruning.Pruned, settings: dict) -> None:
    config = result.model.config
    blocks = [config.block(index) for index in range(config.depth)]
    for name, sizes in [
        ("Heads", [b.heads for b in blocks]),
        ("MLP units", [b.mlp_width for b in blocks]),
    ]:
        listed = " ".join(map(str, sizes if len(set(sizes)) > 1 else sizes[:1]))
        say(f"{name} left in each block: {listed}")
    new = checkpoints.shrunk_settings(result.model, settings)
    if BLOCKS in new:
        say("jaxsparse loads these sizes. transformers needs --uniform, and the Llama family.")
    elif new["model_type"] != settings["model_type"]:
        say("The model_type is now mistral, as transformers' llama cannot have this many heads.")


def _report_measures(result: pruning.Pruned) -> None:
    def source(name: Path | None) -> str:
        return "the dense model's text" if name is None else name.name

    text, stages = result.text, result.stages.values()
    used = (f"{counted(len(ids), 'window')} of {source(n)}" for n, ids in text.calibration.items())
    say(f"Calibrated on {' and '.join(used)}, each of {text.batches().shape[-1]} tokens.")
    rows = {
        "": list(result.stages),
        "Parameters": [f"{each.parameters:,}" for each in stages],
        "FLOPs per token": [f"{each.flops:,.0f}" for each in stages],
        "FLOPs per token, in the blocks": [f"{each.block_flops:,.0f}" for each in stages],
    }
    for name, ids in text.held_out.items():
        title = f"Perplexity, {counted(len(ids), 'unseen window')} of {source(name)}"
        rows[title] = [f"{each.perplexities[name]:.2f}" for each in stages]
    width = max(len(cell) for cells in rows.values() for cell in cells) + 2
    for title, cells in rows.items():
        say(title.ljust(max(map(len, rows))) + "".join(cell.rjust(width) for cell in cells))
