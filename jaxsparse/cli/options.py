"""The options that several commands have, and how their values are read."""

import argparse
import contextlib
import decimal
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxsparse.patterns import NM, Layout, Unstructured
from jaxsparse.storage.errors import MAX_BYTES

FILES = "a .safetensors, .npz or .msgpack file, or a Hugging Face folder"
MODEL = "a Hugging Face folder, or a name on the Hub"
_AXES = ("in", "out", "stack", "window")


def add_input(command: argparse.ArgumentParser, summary: str) -> None:
    """The model to read, and what every command has."""
    name = "MODEL" if summary == MODEL else "PATH"
    command.add_argument("path", type=parse_path, metavar=name, help=summary)
    command.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    command.add_argument("--traceback", action="store_true", help="show where an error arose")
    command.add_argument(
        "--max-bytes",
        type=int,
        default=MAX_BYTES,
        metavar="N",
        help="refuse a larger tensor (default: 64 GiB)",
    )


def add_output(
    command: argparse.ArgumentParser, summary: str = "a file for a file, a folder for a folder"
) -> None:
    """Where the result goes."""
    command.add_argument(
        "-o",
        "--output",
        type=parse_path,
        required=True,
        metavar="OUT",
        help=summary,
    )
    command.add_argument("--force", action="store_true", help="replace existing output")


def add_pattern(command: Any, required: bool) -> None:
    """The pattern to prune to, or to check."""
    command.add_argument(
        "--pattern",
        type=parse_pattern,
        required=required,
        help="N:M keeps N of every M inputs, as in 2:4; 0.9 or 90%% prunes that share",
    )


def add_selection(command: argparse.ArgumentParser) -> None:
    """Which tensors to take."""
    for name, summary in {"--where": "only these tensors", "--exclude": "not these"}.items():
        command.add_argument(
            name,
            nargs="+",
            action="extend",
            default=[],
            metavar="NAME",
            help=f"{summary}: whole parts of a name, with * and **, as in 'layers.*.mlp'",
        )
    command.add_argument("--embeddings", action="store_true", help="take the embeddings too")
    command.add_argument("--head", action="store_true", help="take the output head too")
    add_layout(command)


def add_layout(command: argparse.ArgumentParser) -> None:
    """What a tensor's axes are."""
    command.add_argument(
        "--layout",
        type=parse_layout,
        action="append",
        default=[],
        metavar="NAME=AXES",
        help="say what each axis is (in, out, stack or window), as in 'c_attn=in,out'",
    )


def add_revision(command: Any) -> None:
    """The version of a model on the Hub."""
    command.add_argument(
        "--revision", metavar="NAME", help="a branch, a tag or a commit on the Hub (default: main)"
    )


def add_reading(command: Any) -> None:
    """How a text is read and run."""
    add = command.add_argument
    add("--length", type=parse_count, metavar="N", help="tokens in a window (default: 512)")
    add("--encoding", metavar="NAME", help="of the text (default: UTF-8)")
    add("--column", metavar="NAME", help="the field of each record to read (default: text)")
    add("--pair-column", metavar="NAME", help="an encoder's second text (default: text_pair)")
    add(
        "--offload",
        action=argparse.BooleanOptionalAction,
        help="keep the weights on the host, in their own dtype (default: for a large model)",
    )


def _number(
    convert: Callable[[str], float], accepts: Callable[[float], bool], wanted: str
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            value = convert(text)
            if accepts(value):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


def _share(text: str) -> float:
    return float(text.strip()[:-1]) / 100 if text.strip().endswith("%") else float(text)


parse_count = _number(int, lambda n: n > 0, "a whole number above 0")
parse_seed = _number(int, lambda n: 0 <= n < 2**31, "a whole number from 0 to 2147483647")
parse_temperature = _number(float, lambda t: 0 <= t < math.inf, "a number of 0 or more")
parse_flops = _number(_share, lambda s: 0 < s < 1, "a share between 0 and 1, such as 0.5 or 50%")
parse_generated = _number(
    _share, lambda s: 0 <= s < 1, "a share from 0 to below 1, such as 0.5 or 50%"
)


def parse_pattern(text: str) -> NM | Unstructured:
    """`2:4`, `0.9` or `90%`."""
    n_of_m = re.fullmatch(r"\s*([0-9]+)\s*:\s*([0-9]+)\s*", text)
    if n_of_m:
        n, m = map(int, n_of_m.groups())
        if not 0 < n <= m:
            problem = "keeps N of every M, so N must be from 1 to M, as in 2:4"
            raise argparse.ArgumentTypeError(f"{text!r} {problem}")
        return NM(n, m)

    share = re.fullmatch(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(%?)\s*", text)
    if not share:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a pattern; write it like 2:4, 0.9 or 90%"
        )
    number = decimal.Decimal(share[1])  # In floats, 99.9 / 100 is not 0.999.
    if number > 100:
        raise argparse.ArgumentTypeError(f"{text!r} is over 100%")
    if share[2] == "%":
        return Unstructured(float(number / 100))
    if number >= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a fraction below 1; write {number}%")
    return Unstructured(float(number))


def parse_layout(text: str) -> tuple[str, int, Layout]:
    """`c_attn=in,out` as a selector, a number of axes and their layout."""
    selector, _, listed = text.rpartition("=")
    names = [name.strip().lower() for name in re.split("[,×]", listed)]
    if not selector or not {"in", "out"} <= set(names) <= set(_AXES):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 'c_attn=in,out': after the name, give one of "
            f"{', '.join(_AXES)} for each axis, with at least an in and an out"
        )

    def axes(role: str) -> tuple[int, ...]:
        return tuple(axis for axis, name in enumerate(names) if name == role)

    return selector, len(names), Layout(axes("in"), axes("out"), axes("stack"))


def parse_path(text: str) -> Path:
    """A path that is not empty."""
    if not text:  # An unset shell variable, which `Path` would take for the current folder.
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)
