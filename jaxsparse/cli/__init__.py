"""The `jaxsparse` command: prune, examine and run checkpoints on disk."""

import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from jaxsparse.cli.arguments import parser
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import printable
from jaxsparse.core.progress import logged_progress

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Status 0 is success, 1 a failed check, 2 a mistake, and 70 a bug of ours."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal has every letter.
    args = None
    try:
        args = parser().parse_args(argv)
        if args.quiet:  # huggingface_hub draws its own, and reads this when it is imported.
            os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        with warnings.catch_warnings(), logged_progress():
            warnings.showwarning = _show_warning
            status = args.run(args)
        sys.stdout.flush()
    except SystemExit as done:  # argparse, after --help or --version.
        return int(done.code or 0)
    except BrokenPipeError:  # `| head` has seen enough. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("jaxsparse: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        return _report(error, args)
    return status


def _report(error: Exception, args: Any) -> int:
    """Prints an error as one line, and returns the exit status."""
    if getattr(args, "traceback", False):
        for line in traceback.format_exc().splitlines():
            print(printable(line), file=sys.stderr)
    if _is_out_of_memory(error):
        message = f"There is not enough memory ({_one_line(error)}).{_memory_advice(args)}"
        print(f"jaxsparse: error: {message}", file=sys.stderr)
        return 2
    if isinstance(error, InputError | OSError | ImportError | FloatingPointError):
        print(f"jaxsparse: error: {_one_line(error)}", file=sys.stderr)
        return 2
    print(
        f"jaxsparse: internal error: {type(error).__name__}: {_one_line(error)}. This is a bug "
        "in jaxsparse. Please report it, with the traceback that --traceback prints.",
        file=sys.stderr,
    )
    return 70


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, jax.errors.JaxRuntimeError):  # XLA has one class for all its errors.
        return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
    if isinstance(error, ValueError):  # Some of XLA's reach Python as this.
        return str(error).startswith("RESOURCE_EXHAUSTED")
    return isinstance(error, MemoryError)


def _memory_advice(args: Any) -> str:
    if hasattr(args, "prompt"):
        return " Try a shorter prompt, fewer --tokens, or --dtype int8."
    if hasattr(args, "offload"):
        return " To calibrate or evaluate in less, try a shorter --length, or --offload."
    return ""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"jaxsparse: warning: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)


def _one_line(error: Exception) -> str:
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    return printable(" ".join(text.splitlines()))
