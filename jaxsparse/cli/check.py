"""`jaxsparse check`."""

import argparse

from jaxsparse.cli.selection import pattern_name, select
from jaxsparse.core.messages import counted, say
from jaxsparse.core.progress import progress
from jaxsparse.masks.sparsity import density
from jaxsparse.storage.model_files import open_model


def run_check(args: argparse.Namespace) -> int:
    """Lists the selected weights that break the pattern. The status is 1 if there are any."""
    offenders = {}
    with open_model(args.path, args.max_bytes) as model:
        selection = select(model, args, args.pattern)
        tensors = {name: model.tensors[name] for name in selection.layouts}
        total = sum(tensor.nbytes for tensor in tensors.values())
        with progress("Checking", total, args.quiet, log=True, in_bytes=True) as advance:
            for name, tensor in tensors.items():
                weight = tensor.load()
                if not selection.pattern.check(weight, selection.layouts[name]):
                    offenders[name] = 1 - density(weight)
                advance(tensor.nbytes)
    pattern, checked = pattern_name(selection.pattern), counted(len(tensors), "tensor")
    for name, sparsity in offenders.items():
        say(f"{name}: not {pattern} ({sparsity:.1%} zeros)")
    for line in selection.notes(name_unjudged=True):
        say(line)
    verdict, passed = "FAILED" if offenders else "OK", len(tensors) - len(offenders)
    rest = f"; {len(selection.unjudged):,} more could not be judged" * bool(selection.unjudged)
    say(f"{verdict}: {passed} of {checked} at {pattern}{rest}.")
    return 1 if offenders else 0
