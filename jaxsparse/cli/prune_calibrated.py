"""`jaxsparse prune` with calibration: it calls `js.models.prune`, and says what came of it."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxsparse import models
from jaxsparse.cli.magnitude import magnitude_masks
from jaxsparse.cli.notes import PlanNotes, pattern_name, print_files
from jaxsparse.cli.prune_options import (
    DATA_FLAGS,
    EXAMPLE_FLAGS,
    OWN_TEXT,
    SOLVERS,
    WINDOW_FLAGS,
    refuse,
    writer_for,
)
from jaxsparse.cli.selection import ChosenTensors, select
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, printable, say, some
from jaxsparse.core.selectors import Match, exact
from jaxsparse.masks.plan import Plan
from jaxsparse.models import checkpoints
from jaxsparse.models.architectures.settings import BLOCKS
from jaxsparse.models.calibration import CalibrationText
from jaxsparse.models.configs import shrunk_settings
from jaxsparse.models.hub import find
from jaxsparse.models.model import Model
from jaxsparse.models.tensor_names import buffer_names, param_paths
from jaxsparse.patterns import Unstructured
from jaxsparse.storage.model_files import open_model
from jaxsparse.storage.saved_steps import remove_steps


def prune_calibrated(args: argparse.Namespace) -> None:
    """Prunes with data, and goes on from an interrupted run's progress."""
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
        paths = param_paths(model, files)
        where, exclude = _selectors(args, selection, plan, paths)
        # No data reaches these, but `check` expects the pattern of all that the flags select.
        unused = [name for name in buffer_names(model, files) if name in plan.targets]
        unused_masks = magnitude_masks(plan.targets[name] for name in unused if args.pattern)
        dropped = [name for name in files.tensors if name.startswith(model.architecture.dropped)]
        writer = writer_for(files, args)
        writer.check_writable()

        offload = args.offload
        if offload is None:
            needs_device = args.flops or args.layers or args.distill
            is_large = isinstance(model, models.LanguageModel) and checkpoints.is_large(files)
            offload = is_large and not needs_device
        # The default is an ADMM with settings that suit the kind of model.
        solver = None if args.solver in (None, "admm") else SOLVERS[args.solver]()
        result = models.prune(
            model,
            checkpoints.read_params(model, files, host=offload),
            data,
            pattern=args.pattern,
            flops=args.flops,
            layers=args.layers,
            where=where,
            exclude=exclude,
            solver=solver,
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
            buffer_masks=unused_masks,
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
    lacks_gradients = offload and solver is None and isinstance(args.pattern, Unstructured)
    if lacks_gradients and args.offload is None:
        say("The model was offloaded for its size. --no-offload takes more memory, and loses less.")
    if unused_masks:
        say(f"Pruned by magnitude, as the model does not use them: {some(unused_masks)}")
    if dropped:
        say(f"Left out, as the model does not use them: {some(dropped)}")
    if args.flops:
        _print_sizes(result.model)
    if args.flops or args.layers:
        _print_readers(result.model, files.config)
    print(result)
    print_files(writer)


def _selectors(
    args: argparse.Namespace, selection: ChosenTensors, plan: Plan, paths: Mapping[str, str]
) -> tuple[Match | None, list[Match]]:
    """The `where` and the `exclude` of `models.prune`. `paths` has the param of each tensor."""
    taken = [paths[name] for name in plan.targets if name in paths]
    if not taken:
        raise InputError(
            f"The selection holds only {some(plan.targets)}, which this model does not use. "
            "Select weights of its blocks."
        )
    if args.layers:
        return None, []
    if args.pattern:
        return exact(taken), []
    # Leaving a tensor out of `where` is not enough: it would lose the channels that it reads.
    excluded = [exact(paths[name]) for name in selection.excluded if name in paths]
    return (exact(taken) if args.where else None), excluded


def _data_options(model: Any, args: argparse.Namespace) -> Any:
    text: Any = None if args.calibrate is OWN_TEXT else args.calibrate

    def given(names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(args, name) for name in names if getattr(args, name) is not None}

    if isinstance(model, models.LanguageModel):
        refuse(args, EXAMPLE_FLAGS, "is for encoders. A language model's text comes in --windows")
        return models.TextOptions(text, **given(DATA_FLAGS + WINDOW_FLAGS))
    refuse(args, WINDOW_FLAGS, "is for language models. An encoder's text comes in --examples")
    return models.ExampleOptions(text, **given(DATA_FLAGS + EXAMPLE_FLAGS))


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
