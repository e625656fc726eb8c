"""Runs the speed benchmarks, each in a fresh process, and rewrites the manual's tables."""

import argparse
import subprocess
import sys

from benchmarks import report

SPEED = (
    "first_call",
    "masks",
    "torch_pruning",
    "scaling",
    "training",
    "sparse_step",
    "huge_layer",
    "graph",
    "one_shot",
    "checkpoint",
    "embedding",
    "sparse_matmul",
    "shrink",
    "permutation",
    "batch_norm",
)
"""The modules that time something and need no arguments."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(SPEED)}; all by default")
    names = parser.parse_args().names or SPEED
    if unknown := [name for name in names if name not in SPEED]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(SPEED)}")
    failed = []
    for name in names:
        print(f"\n== {name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
            failed.append(name)
    report.main()
    if failed:
        sys.exit(f"These failed, and keep their earlier figures: {', '.join(failed)}")


if __name__ == "__main__":
    main()
