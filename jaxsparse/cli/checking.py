"""`jaxsparse check`."""

import argparse

from jaxsparse.cli.selection import on_device, pattern_name, select
from jaxsparse.cli.sources import open_checkpoint
from jaxsparse.cli.terminal import say
from jaxsparse.core.messages import counted
from jaxsparse.core.progress import progress
from jaxsparse.masks.sparsity import density


def check(args: argparse.Namespace) -> int:
    """Lists the selected weights that break the pattern. The status is 1 if there are any."""
    offenders = {}
    with open_checkpoint(args.path, args.max_bytes) as checkpoint:
        selection = select(checkpoint, args)
        tensors = {name: checkpoint.tensors[name] for name in selection.layouts}
        with progress(
            "Checking", sum(t.nbytes for t in tensors.values()), args.quiet, log=True, in_bytes=True
        ) as advance:
            for name, tensor in tensors.items():
                with on_device(tensor.load()) as weight:
                    if not selection.pattern.check(weight, selection.layouts[name]):
                        offenders[name] = 1 - density(weight)
                advance(tensor.nbytes)
    pattern, checked = pattern_name(selection.pattern), counted(len(tensors), "tensor")
    for name, sparsity in offenders.items():
        say(f"{name}: not {pattern} ({sparsity:.1%} zeros)")
    for line in selection.notes():
        say(line)
    verdict, passed = "FAILED" if offenders else "OK", len(tensors) - len(offenders)
    say(f"{verdict}: {passed} of {checked} at {pattern}.")
    return 1 if offenders else 0
