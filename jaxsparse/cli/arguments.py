"""The table of commands."""

import argparse
import importlib.metadata
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from jaxsparse.cli import check, decompress, eval, export, generate, inspect, prune, prune_options
from jaxsparse.core.errors import InputError


class _Command(NamedTuple):
    summary: str
    add_options: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int]


_COMMANDS = {
    "inspect": _Command(
        "show each weight's sparsity and pattern", inspect.add_options, inspect.run
    ),
    "prune": _Command(
        "write a pruned copy, by magnitude or calibrated", prune_options.add_options, prune.run
    ),
    "eval": _Command("compare models on a text", eval.add_options, eval.run),
    "export": _Command("write an encoder as an ONNX file", export.add_options, export.run),
    "generate": _Command("let a language model write", generate.add_options, generate.run),
    "check": _Command("list the weights that break a pattern", check.add_options, check.run),
    "decompress": _Command(
        "make a compressed checkpoint plain", decompress.add_options, decompress.run
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parser() -> argparse.ArgumentParser:
    """The parser. The result's `run(args)` carries the command out."""
    top = _Parser(prog="jaxsparse", description="Prune, examine and run checkpoints.")
    top.add_argument("--version", action="version", version=f"jaxsparse {_version()}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    for name, (summary, add_options, run) in _COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description)
        command.set_defaults(run=run)
        add_options(command)
    return top


def _version() -> str:
    try:
        return importlib.metadata.version("jaxsparse")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
