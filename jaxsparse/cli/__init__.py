"""The `jaxsparse` command: prune, examine and run checkpoints on disk."""

import dis
import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from jaxsparse.cli.arguments import parser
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
        if getattr(args, "traceback", False):
            for line in traceback.format_exc().splitlines():
                print(printable(line), file=sys.stderr)
        if isinstance(error, OSError | ImportError | MemoryError) or _is_refusal(error):
            print(f"jaxsparse: error: {_one_line(error)}", file=sys.stderr)
            return 2
        print(
            f"jaxsparse: internal error: {type(error).__name__}: {_one_line(error)}. This is a bug "
            "in jaxsparse. Please report it, with the traceback that --traceback prints.",
            file=sys.stderr,
        )
        return 70
    return status


def _is_refusal(error: Exception) -> bool:
    """Whether a `raise ValueError` of ours made an error, and not NumPy, JAX or Python itself."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not isinstance(error, ValueError):
        return False
    package = last.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return package == "jaxsparse" and instruction == "RAISE_VARARGS"


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"jaxsparse: warning: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)


def _one_line(error: Exception) -> str:
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    return printable(" ".join(text.splitlines()))
