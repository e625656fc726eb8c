"""`jaxsparse prune`: by magnitude for any checkpoint, or through `js.models.prune`."""

import argparse
import functools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsparse import models
from jaxsparse.cli.notes import PlanNotes, pattern_name, print_files
from jaxsparse.cli.prune_options import OWN_TEXT, SOLVERS
from jaxsparse.cli.selection import select
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, printable, say, some
from jaxsparse.core.selectors import exact
from jaxsparse.masks.make import make_masks
from jaxsparse.masks.plan import Target
from jaxsparse.masks.registry import Registry
from jaxsparse.models import checkpoints
from jaxsparse.models.architectures.settings import BLOCKS
from jaxsparse.models.calibration import CalibrationText
from jaxsparse.models.configs import shrunk_settings
from jaxsparse.models.hub import find
from jaxsparse.models.model import Model
from jaxsparse.models.tensor_names import param_paths
from jaxsparse.patterns import Unstructured
from jaxsparse.storage.huggingface import ARRAY_SUFFIXES
from jaxsparse.storage.model_files import ModelFiles, open_model
from jaxsparse.storage.model_writer import ModelWriter
from jaxsparse.storage.saved_steps import remove_steps

_DATA_FLAGS = ("eval_text", "encoding", "column", "seed")
_WINDOW_FLAGS = ("windows", "generated", "eval_windows", "length", "chat")
_EXAMPLE_FLAGS = ("examples", "eval_examples", "pair_column")


def run(args: argparse.Namespace) -> int:
    """Writes a pruned copy."""
    calibrates = bool(args.calibrate or args.flops or args.layers or args.distill)
    _check_flags(args, calibrates)
    if calibrates:
        _prune_resumably(args)
    else:
        _prune_by_magnitude(args)
    return 0


def _prune_by_magnitude(args: argparse.Namespace) -> None:
    pattern = pattern_name(args.pattern)
    with open_model(args.path, args.max_bytes) as files:
        selection = select(files, args)
        plan = selection.plan(files, args.pattern)
        notes = PlanNotes(files, selection, plan)
        masks = {}
        for name, target in plan.targets.items():
            masks[name] = functools.partial(_magnitude_mask, target)
        tensors = counted(len(masks), "tensor")
        how = f"{tensors} went to {pattern} sparsity, by magnitude."
        writer = _writer(files, args)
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


def _magnitude_mask(target: Target, weight: np.ndarray) -> np.ndarray:
    registry = Registry().add(exact(target.path), target.layout, role="weight")
    with jax.enable_x64(weight.dtype == np.float64):  # Or it would be ranked in float32.
        masks = make_masks({target.path: weight}, target.pattern, registry=registry)
    return np.asarray(masks[target.path])


def _prune_resumably(args: argparse.Namespace) -> None:
    partial = _progress_folder(args.output)
    try:
        _prune_with_calibration(args, partial)
    except KeyboardInterrupt:
        if partial.is_dir():
            note = f"jaxsparse: the same command will go on from the progress in {partial}"
            print(printable(note), file=sys.stderr)
        raise


def _progress_folder(output: Path) -> Path:
    """Beside the output, or hidden within one that exists: its parent may be closed to us."""
    beside = Path(f"{output}.partial")
    return output / ".jaxsparse.partial" if output.is_dir() and not beside.exists() else beside


def _prune_with_calibration(args: argparse.Namespace, partial: Path) -> None:
    for path in (args.calibrate, args.eval_text):
        if isinstance(path, Path):
            path.stat()  # A mistyped name is told before a download.
    with open_model(find(args.path, args.revision), args.max_bytes) as files:
        model = checkpoints.read_model(files)
        data = _data_options(model, args)
        selection = select(files, args)
        # For --flops, any pattern that fits every shape gives the tensors.
        plan = selection.plan(files, args.pattern or Unstructured(0.5))
        notes = PlanNotes(files, selection, plan)
        writer = _writer(files, args)
        writer.check_writable()

        offload = args.offload
        if offload is None:
            needs_device = args.flops or args.layers or args.distill
            is_large = isinstance(model, models.LanguageModel) and checkpoints.is_large(files)
            offload = is_large and not needs_device
        paths = param_paths(model, files)
        where = exact(paths[name] for name in plan.targets if name in paths)
        result = models.prune(
            model,
            checkpoints.read_params(model, files, host=offload),
            data,
            pattern=args.pattern,
            flops=args.flops,
            layers=args.layers,
            where=None if args.layers else where,
            solver=SOLVERS[args.solver]() if args.solver else None,
            uniform=args.uniform,
            multiple_of=args.multiple_of,
            distill=args.distill,
            offload=offload,
            donate=offload,
            resume=partial,
            progress=not args.quiet,
        )
        # `result.masks` would count the tensors that were pruned before, too.
        tensors = counted(sum(result.recipe.get("patterns", {}).values()), "tensor")
        how = _recipe_in_words(args, result, tensors)
        checkpoints.write(
            writer,
            result.model,
            result.params,
            result.masks,
            how=how,
            record=_record(args, result),
            quiet=args.quiet,
        )
    remove_steps(partial)

    if args.layers:
        say(f"Removed the blocks with the indices {' '.join(map(str, result.removed_blocks))}.")
    if args.pattern:
        say(f"Pruned {tensors} to {pattern_name(args.pattern)}.")
        notes.print()
    if args.flops:
        _print_sizes(result.model)
    if args.flops or args.layers:
        _print_readers(result.model, files.config)
    print(result)
    print_files(writer)


def _writer(files: ModelFiles, args: argparse.Namespace) -> ModelWriter:
    return ModelWriter(
        files, args.output, masks=args.masks, compress=args.compress, force=args.force
    )


def _data_options(model: Any, args: argparse.Namespace) -> Any:
    text: Any = None if args.calibrate is OWN_TEXT else args.calibrate

    def given(names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(args, name) for name in names if getattr(args, name) is not None}

    if isinstance(model, models.LanguageModel):
        _refuse(args, _EXAMPLE_FLAGS, "is for encoders. A language model's text comes in --windows")
        return models.TextOptions(text, **given(_DATA_FLAGS + _WINDOW_FLAGS))
    _refuse(args, _WINDOW_FLAGS, "is for language models. An encoder's text comes in --examples")
    return models.ExampleOptions(text, **given(_DATA_FLAGS + _EXAMPLE_FLAGS))


def _refuse(args: argparse.Namespace, names: Iterable[str], why: str) -> None:
    for name in names:
        value = getattr(args, name)
        if value is not None and value is not False and value != []:
            raise InputError(f"--{name.replace('_', '-')} {why}.")


def _check_flags(args: argparse.Namespace, calibrates: bool) -> None:
    """Refuses a flag that would have no effect."""
    refuse = functools.partial(_refuse, args)
    if not (args.pattern or args.flops or args.layers):
        raise InputError("Give --pattern, --flops or --layers. See `jaxsparse prune --help`.")
    if not args.pattern:
        names = ("masks", "compress", "solver", "embeddings", "head", "offload")
        refuse(names, "goes with --pattern, which sets single weights to zero")
    if not args.flops:
        refuse(["uniform", "multiple_of"], "goes with --flops")
    if args.layers:
        selections = ("where", "exclude", "embeddings", "head", "offload")
        refuse(selections, "does not go with --layers. Prune twice, with --layers first")
    if not calibrates:
        text_flags = _DATA_FLAGS + _WINDOW_FLAGS + _EXAMPLE_FLAGS
        refuse([*text_flags, "solver", "offload", "revision"], "has no effect without --calibrate")
        return
    refuse(["layout"], "is for pruning by magnitude. With calibration, the model gives the axes")
    if args.distill:
        refuse(["offload"], "does not go with --distill, which needs the model on the device")
    if not isinstance(args.calibrate, Path):
        refuse(["generated"], "is a share beside a file. Give one, as --calibrate TEXT")
        if args.eval_text is None:
            refuse(["column"], "is for a file. Give one, as --calibrate TEXT")


def _recipe_in_words(args: argparse.Namespace, result: models.PrunedModel, tensors: str) -> str:
    """For the model card. It names no file, since the card may be published."""
    steps = []
    if args.layers:
        steps.append(f"The model lost {counted(len(result.removed_blocks), 'block')}")
    if args.pattern:
        solver = SOLVERS[args.solver or "admm"].__name__
        steps.append(f"{tensors} went to {pattern_name(args.pattern)} sparsity, by {solver}")
    if args.flops:
        share = result.stages["pruned"].block_flops / result.stages["dense"].block_flops
        steps.append(
            f"Heads and MLP units were removed until {share:.0%} of the blocks' FLOPs remained"
        )
    if isinstance(result.text, CalibrationText):
        count, _, length = result.text.batches().shape
        data = f"{counted(count, 'window')} of {length} tokens"
    else:
        data = counted(len(result.text.calibration), "example")
    words = f"{'. '.join(steps)}, with calibration on {data}."
    if "distill" in result.recipe:  # A run that diverges keeps the weights of an earlier step.
        words += f" It was then distilled, in a run of {counted(args.distill, 'step')}."
    return words


def _record(args: argparse.Namespace, result: models.PrunedModel) -> dict[str, Any]:
    """The result's record, with the flags that `models.prune` got only as their effect."""
    record = result.record
    for name in ("where", "exclude", "embeddings", "head"):
        if getattr(args, name):
            record["recipe"][name] = getattr(args, name)
    return record


def _print_sizes(model: Model) -> None:
    def listed(sizes: list[int]) -> str:
        return str(sizes[0]) if len(set(sizes)) == 1 else " ".join(map(str, sizes))

    blocks = [model.config.block(index) for index in range(model.config.depth)]
    say(f"Heads left in each block: {listed([block.heads for block in blocks])}")
    say(f"MLP units left in each block: {listed([block.mlp_width for block in blocks])}")


def _print_readers(model: Model, old_settings: dict) -> None:
    """Which programs load a model of new sizes, unless all do that loaded the old one."""
    settings = shrunk_settings(model.module, old_settings)
    old_type = old_settings["model_type"]
    new_type = settings["model_type"]
    if BLOCKS in settings and isinstance(model, models.Encoder):
        say(
            "Only jaxsparse loads these sizes. `jaxsparse export` writes them as ONNX, for any "
            "runtime. transformers and sentence-transformers need --uniform."
        )
    elif BLOCKS in settings:
        say(
            f"Only jaxsparse loads these sizes, as transformers' {old_type} refuses them. "
            "transformers and llama.cpp need --uniform."
        )
    elif new_type != old_type:
        say(f"The model_type is now {new_type}, as transformers' {old_type} refuses these sizes.")
