"""`jaxsparse generate`."""

import argparse

from jaxsparse.cli import options
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, printable
from jaxsparse.models import checkpoints
from jaxsparse.models.completion import DTYPES, TOKENS, Completion, accelerated
from jaxsparse.models.encoder import refuse_encoder


def add_options(command: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    options.add_input(command, options.MODEL)
    add = command.add_argument
    add("--prompt", required=True, metavar="TEXT", help="the text to go on from")
    add("--tokens", type=options.parse_count, metavar="N", help=f"at most (default: {TOKENS})")
    add("--dense", action="store_true", help="multiply by the zeros too, for comparison")
    add(
        "--dtype",
        type=str.lower,
        choices=DTYPES,
        help="of the weights (default: the checkpoint's)",
    )
    add(
        "--temperature",
        type=options.parse_temperature,
        default=0.0,
        metavar="T",
        help="sample at this temperature (default: 0, the likeliest token)",
    )
    add("--seed", type=options.parse_seed, metavar="N", help="for sampling (default: 0)")
    options.add_revision(command)


def run(args: argparse.Namespace) -> int:
    """Prints what a model writes after a prompt, as it comes, and how fast that was."""
    if args.dense and args.dtype:
        raise InputError(
            "--dense runs plain float32 weights, so --dtype has no effect. Give one of them."
        )
    model, params = checkpoints.load(
        args.path, revision=args.revision, host=True, max_bytes=args.max_bytes
    )
    refuse_encoder(model, "Generating text")
    completion = Completion(model, args.prompt, args.tokens, args.temperature, args.seed or 0)
    fast = accelerated(model, params, args.dtype, dense=args.dense)
    del params  # The copy on the host is not needed again.
    for piece in completion.run(fast.decode, fast.params):
        shown = (letter if letter in "\n\t" else printable(letter) for letter in piece)
        print("".join(shown), end="", flush=True)
    rate = f" at {completion.rate:.1f} tokens a second" if completion.rate else ""
    weights = fast.weights_in_words(args.dtype)
    print(f"\n\n{counted(len(completion.ids), 'token')}{rate}, with {weights}.")
    return 0
