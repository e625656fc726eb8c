"""The `jaxsparse` command: inspect, prune, check and decompress checkpoints on disk."""

import io
import os
import sys
from collections.abc import Sequence

from jaxsparse.cli.arguments import parser
from jaxsparse.core.messages import printable

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 0 for success, 1 for a failed check and 2 for a mistake."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal has every letter.
    try:
        args = parser().parse_args(argv)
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
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"jaxsparse: error: {_one_line(error)}", file=sys.stderr)
        return 2
    return status


def _one_line(error: Exception) -> str:
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}"
    return printable(" ".join(text.splitlines()))
