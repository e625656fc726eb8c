"""The commands and their options."""

import argparse
import decimal
import importlib.metadata
import re
from pathlib import Path
from typing import NoReturn

from jaxsparse.cli.check import run_check
from jaxsparse.cli.inspect import run_inspect
from jaxsparse.cli.prune import run_decompress, run_prune
from jaxsparse.patterns import NM, Layout, Unstructured
from jaxsparse.storage.errors import MAX_BYTES

_AXES = ("in", "out", "stack", "window")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def parser() -> argparse.ArgumentParser:
    """The parser. The result's `run(args)` carries the command out."""
    top = _Parser(prog="jaxsparse", description="Prune and examine checkpoints, tensor by tensor.")
    top.add_argument("--version", action="version", version=f"jaxsparse {_version()}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        sub.set_defaults(run=run)
        _add_input(sub)
        return sub

    inspect = command("inspect", run_inspect, "show each weight's sparsity and pattern")
    inspect.add_argument("--json", action="store_true", help="print JSON, not a table")
    inspect.add_argument("--plot", type=_path, metavar="FILE", help="draw to a .png, .svg or .pdf")
    inspect.add_argument("--force", action="store_true", help="replace an existing plot")
    _add_layout(inspect)

    prune = command("prune", run_prune, "write a copy that is pruned by magnitude")
    _add_selection(prune)
    _add_output(prune)
    prune.add_argument(
        "--masks", type=_path, metavar="FILE", help="save the masks: .safetensors, .npz or .sqlite"
    )
    prune.add_argument(
        "--compress", action="store_true", help="store only the surviving values and a bit mask"
    )

    _add_selection(command("check", run_check, "list the weights that break a pattern"))
    _add_output(command("decompress", run_decompress, "make a compressed checkpoint plain"))
    return top


def _add_input(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "path",
        type=_path,
        metavar="PATH",
        help="a .safetensors, .npz or .msgpack file, or a Hugging Face folder",
    )
    command.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    command.add_argument("--traceback", action="store_true", help="show where an error arose")
    command.add_argument(
        "--max-bytes",
        type=int,
        default=MAX_BYTES,
        metavar="N",
        help="refuse a larger tensor (default: 64 GiB)",
    )


def _add_output(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "-o",
        "--output",
        type=_path,
        required=True,
        metavar="OUT",
        help="a file for a file, a folder for a folder",
    )
    command.add_argument("--force", action="store_true", help="replace existing output")


def _add_selection(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--pattern",
        type=parse_pattern,
        required=True,
        help="N:M keeps N of every M inputs, as in 2:4; 0.9 or 90%% prunes that share",
    )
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
    _add_layout(command)


def _add_layout(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--layout",
        type=parse_layout,
        action="append",
        default=[],
        metavar="NAME=AXES",
        help="say what each axis is (in, out, stack or window), as in 'c_attn=in,out'",
    )


def parse_pattern(text: str) -> NM | Unstructured:
    """`2:4`, `0.9` or `90%`."""
    if found := re.fullmatch(r"\s*([0-9]+)\s*:\s*([0-9]+)\s*", text):
        n, m = map(int, found.groups())
        if 0 < n <= m:
            return NM(n, m)
        problem = "keeps N of every M, so N must be from 1 to M, as in 2:4"
    elif found := re.fullmatch(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(%?)\s*", text):
        number = decimal.Decimal(found[1])  # In floats, 99.9 / 100 is not 0.999.
        if number <= 100 if found[2] else number < 1:
            return Unstructured(float(number / 100 if found[2] else number))
        problem = "is over 100%" if number > 100 else f"is not a fraction below 1; write {number}%"
    else:
        problem = "is not a pattern; write it like 2:4, 0.9 or 90%"
    raise argparse.ArgumentTypeError(f"{text!r} {problem}")


def parse_layout(text: str) -> tuple[str, int, Layout]:
    """`c_attn=in,out` as a selector, a number of axes and their layout."""
    selector, _, listed = text.rpartition("=")
    names = [name.strip().lower() for name in re.split("[,×]", listed)]
    if not selector or not {"in", "out"} <= set(names) <= set(_AXES):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 'c_attn=in,out': after the name, give one of "
            f"{', '.join(_AXES)} for each axis, with at least an in and an out"
        )
    axes = (tuple(i for i, name in enumerate(names) if name == role) for role in _AXES[:3])
    return selector, len(names), Layout(*axes)


def _path(text: str) -> Path:
    if not text:  # An unset shell variable, which `Path` would take for the current folder.
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def _version() -> str:
    try:
        return importlib.metadata.version("jaxsparse")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
