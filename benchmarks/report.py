"""Rewrites the tables of docs/results.md and the pictures, from the recorded results.

    python -m benchmarks.report

The page's prose is written by hand. Each table that follows a line `<!-- table: NAME -->` is
replaced with that of the function `NAME` in `benchmarks.tables`.
"""

import re
from pathlib import Path

from benchmarks import tables

DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "results.md"
MARKED_TABLE = re.compile(r"^(<!-- table: (\w+) -->\n)(?:\|.*\n)*", re.MULTILINE)


def markdown(table: tables.Table) -> str:
    """Columns of numbers are aligned to the right."""
    heading, *rows = table
    rules = []
    for column in list(zip(*rows, strict=True))[1:]:
        has_words = any(re.match(r"[A-Za-z`]", cell) for cell in column)
        rules.append("---" if has_words else "--:")
    lines = [f"| {' | '.join(cells)} |\n" for cells in (heading, *rows)]
    lines.insert(1, f"|---|{'|'.join(rules)}|\n")
    return "".join(lines)


def with_tables(page: str) -> str:
    def replace(found: re.Match[str]) -> str:
        marker, name = found.groups()
        return marker + markdown(getattr(tables, name)())

    return MARKED_TABLE.sub(replace, page)


def main() -> None:
    from benchmarks import plots  # Only the pictures need Matplotlib.

    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
    plots.write(DOCS / "images")


if __name__ == "__main__":
    main()
