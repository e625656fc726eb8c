"""The commands and their options."""

import argparse
import contextlib
import decimal
import importlib.metadata
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from jaxsparse.cli.check import run_check
from jaxsparse.cli.decompress import run_decompress
from jaxsparse.cli.eval import run_eval
from jaxsparse.cli.generate import run_generate
from jaxsparse.cli.inspect import run_inspect
from jaxsparse.cli.prune import OWN_TEXT, SOLVERS, run_prune
from jaxsparse.core.errors import InputError
from jaxsparse.models import calibration, completion, pruning
from jaxsparse.models.architectures import model_types
from jaxsparse.patterns import NM, Layout, Unstructured
from jaxsparse.storage.errors import MAX_BYTES

_AXES = ("in", "out", "stack", "window")
_FILES = "a .safetensors, .npz or .msgpack file, or a Hugging Face folder"
_MODEL = "a Hugging Face folder, or a name on the Hub"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parser() -> argparse.ArgumentParser:
    """The parser. The result's `run(args)` carries the command out."""
    top = _Parser(prog="jaxsparse", description="Prune, examine and run checkpoints.")
    top.add_argument("--version", action="version", version=f"jaxsparse {_version()}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, run: object, summary: str, path: str = _FILES
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        sub.set_defaults(run=run)
        _add_input(sub, path)
        return sub

    inspect = command("inspect", run_inspect, "show each weight's sparsity and pattern")
    inspect.add_argument("--json", action="store_true", help="print JSON, not a table")
    inspect.add_argument("--plot", type=_path, metavar="FILE", help="draw to a .png, .svg or .pdf")
    inspect.add_argument("--force", action="store_true", help="replace an existing plot")
    _add_layout(inspect)

    path = f"{_FILES}; with calibration, {_MODEL}"
    prune = command("prune", run_prune, "write a pruned copy, by magnitude or calibrated", path)
    target = prune.add_mutually_exclusive_group(required=True)
    _add_pattern(target, required=False)
    target.add_argument(
        "--flops",
        type=_flops,
        metavar="SHARE",
        help="remove heads and MLP units until this share of the blocks' FLOPs remains",
    )
    _add_selection(prune)
    _add_output(prune)
    prune.add_argument(
        "--masks", type=_path, metavar="FILE", help="save the masks: .safetensors, .npz or .sqlite"
    )
    prune.add_argument(
        "--compress", action="store_true", help="store only the non-zero weights and a bitmask"
    )
    _add_calibration(prune)

    _add_eval(command("eval", run_eval, "measure a language model's perplexity", _MODEL))
    _add_generate(command("generate", run_generate, "let a language model write", _MODEL))
    check = command("check", run_check, "list the weights that break a pattern")
    _add_pattern(check, required=True)
    _add_selection(check)
    _add_output(command("decompress", run_decompress, "make a compressed checkpoint plain"))
    return top


def _add_input(command: argparse.ArgumentParser, summary: str) -> None:
    name = "MODEL" if summary == _MODEL else "PATH"
    command.add_argument("path", type=_path, metavar=name, help=summary)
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


def _add_pattern(command: Any, required: bool) -> None:
    command.add_argument(
        "--pattern",
        type=parse_pattern,
        required=required,
        help="N:M keeps N of every M inputs, as in 2:4; 0.9 or 90%% prunes that share",
    )


def _add_selection(command: argparse.ArgumentParser) -> None:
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


def _add_calibration(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group(
        "calibration, for the model types " + ", ".join(model_types())
    )
    add = group.add_argument
    add(
        "--calibrate",
        type=_path,
        nargs="?",
        const=OWN_TEXT,
        metavar="TEXT",
        help="fit the kept weights on text that the dense model writes, and on this file",
    )
    add("--distill", type=_count, metavar="STEPS", help="then train toward the dense model")
    add(
        "--uniform",
        action="store_true",
        help="with --flops, one size for all blocks, as llama.cpp and transformers need",
    )
    add(
        "--multiple-of",
        type=_count,
        metavar="N",
        help=f"with --flops, keep widths that are multiples of N (default: {pruning.MULTIPLE_OF})",
    )
    add("--solver", type=str.lower, choices=SOLVERS, help="for --pattern (default: admm)")
    add("--windows", type=_count, metavar="N", help=f"to fit on (default: {calibration.WINDOWS})")
    add(
        "--generated",
        type=_generated,
        metavar="SHARE",
        help=f"of those, the model's own beside TEXT (default: {calibration.GENERATED})",
    )
    add(
        "--eval-text", type=_path, metavar="FILE", help="for perplexity (default: more of the same)"
    )
    add(
        "--eval-windows",
        type=_count,
        metavar="N",
        help=f"for perplexity (default: {calibration.HELD_OUT})",
    )
    add("--seed", type=_seed, metavar="N", help="of the model's own text (default: 0)")
    _add_reading(group)
    _add_revision(group)


def _add_eval(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--text", type=_path, required=True, help="plain text, JSON Lines, CSV or TSV")
    add("--windows", type=_count, metavar="N", help="only the first N (default: all)")
    add("--json", action="store_true", help="print JSON")
    _add_reading(command)
    _add_revision(command)


def _add_revision(command: Any) -> None:
    command.add_argument(
        "--revision", metavar="NAME", help="a branch, a tag or a commit on the Hub (default: main)"
    )


def _add_reading(command: Any) -> None:
    add = command.add_argument
    add("--length", type=_count, metavar="N", help="tokens in a window (default: 512)")
    add("--encoding", metavar="NAME", help="of the text (default: UTF-8)")
    add("--column", metavar="NAME", help="the field of each record to read (default: text)")
    add(
        "--offload",
        action=argparse.BooleanOptionalAction,
        help="keep the weights on the host, in their own dtype (default: for a large model)",
    )


def _add_generate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--prompt", required=True, metavar="TEXT", help="the text to go on from")
    add("--tokens", type=_count, metavar="N", help=f"at most (default: {completion.TOKENS})")
    add("--dense", action="store_true", help="multiply by the zeros too, for comparison")
    add(
        "--dtype",
        type=str.lower,
        choices=("float32", "bfloat16", "float16", "int8"),
        help="of the weights (default: the checkpoint's)",
    )
    add(
        "--temperature",
        type=_temperature,
        default=0.0,
        metavar="T",
        help="sample at this temperature (default: 0, the likeliest token)",
    )
    add("--seed", type=_seed, metavar="N", help="for sampling (default: 0)")
    _add_revision(command)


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


_count = _number(int, lambda n: n > 0, "a whole number above 0")
_seed = _number(int, lambda n: 0 <= n < 2**31, "a whole number from 0 to 2147483647")
_temperature = _number(float, lambda t: 0 <= t < math.inf, "a number of 0 or more")
_flops = _number(_share, lambda s: 0 < s < 1, "a share between 0 and 1, such as 0.5 or 50%")
_generated = _number(_share, lambda s: 0 <= s < 1, "a share from 0 to below 1, such as 0.5 or 50%")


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


def _path(text: str) -> Path:
    if not text:  # An unset shell variable, which `Path` would take for the current folder.
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def _version() -> str:
    try:
        return importlib.metadata.version("jaxsparse")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
