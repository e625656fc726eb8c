"""Runs the speed benchmarks, each in a fresh process, and rewrites the manual's table."""

import argparse
import subprocess
import sys

from benchmarks import table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(table.SPEED)}; all by default")
    names = parser.parse_args().names or table.SPEED
    if unknown := [name for name in names if name not in table.SPEED]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(table.SPEED)}")
    failed = []
    for name in names:
        print(f"\n== {name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
            failed.append(name)
    table.main()
    if failed:
        sys.exit(f"These failed, and keep their earlier figures in the table: {', '.join(failed)}")


if __name__ == "__main__":
    main()
