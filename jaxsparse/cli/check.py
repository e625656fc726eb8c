"""`jaxsparse check`."""

import argparse

from jaxsparse.cli import options
from jaxsparse.cli.notes import PlanNotes, pattern_name
from jaxsparse.cli.selection import select
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, say
from jaxsparse.core.progress import progress
from jaxsparse.masks.plan import Plan
from jaxsparse.masks.sparsity import density
from jaxsparse.patterns.topk.host import count_nan
from jaxsparse.storage.model_files import ModelFiles, open_model


def add_options(command: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    options.add_input(command, options.FILES)
    options.add_pattern(command, required=True)
    options.add_selection(command)


def run(args: argparse.Namespace) -> int:
    """Lists the selected weights that break the pattern. The status is 1 if there are any."""
    with open_model(args.path, args.max_bytes) as files:
        selection = select(files, args)
        plan = selection.plan(files, args.pattern)
        notes = PlanNotes(files, selection, plan)
        offenders = _find_offenders(files, plan, args.quiet)

    pattern = pattern_name(args.pattern)
    for name, sparsity in offenders.items():
        say(f"{name}: not {pattern} ({sparsity:.1%} zeros)")
    notes.print(name_all_skipped=True)
    verdict = "FAILED" if offenders else "OK"
    passed = len(plan.targets) - len(offenders)
    rest = f"; {len(notes.skipped):,} more could not be judged" if notes.skipped else ""
    say(f"{verdict}: {passed} of {counted(len(plan.targets), 'tensor')} at {pattern}{rest}.")
    return 1 if offenders else 0


def _find_offenders(files: ModelFiles, plan: Plan, quiet: bool) -> dict[str, float]:
    """The sparsity of each tensor that breaks its pattern."""
    offenders = {}
    total = sum(files.tensors[name].nbytes for name in plan.targets)
    with progress("Checking", total, quiet, in_bytes=True) as advance:
        for name, target in plan.targets.items():
            weight = files.tensors[name].load()
            if count_nan(weight):
                raise InputError(f"{name!r} holds NaN, so this checkpoint is damaged.")
            if not target.pattern.check(weight, target.layout):
                offenders[name] = 1 - density(weight)
            advance(weight.nbytes)
    return offenders
