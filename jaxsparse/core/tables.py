"""The text table that every report prints."""

from collections.abc import Collection, Iterable, Sequence

from jaxsparse.core.messages import printable


def table_lines(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    right: Collection[str] = (),
    widest_name: int | None = None,
) -> list[str]:
    """Aligned columns. Nothing is cut or folded, so that a name can be copied or searched for.

    Args:
        header: The columns' titles.
        rows: The cells. What would act on a terminal is escaped.
        right: The titles of the columns that are aligned to the right, as numbers are.
        widest_name: A first cell that is longer than this gets a line of its own.

    >>> rows = [["w", "8"], ["bias", "1,024"]]
    >>> for line in table_lines(["path", "bytes"], rows, right=["bytes"]):
    ...     print(line)
    path  bytes
    w         8
    bias  1,024
    """
    table = []
    for row in (header, *rows):
        cells = [printable(cell) for cell in row]
        if widest_name is not None and len(cells[0]) > widest_name:
            table.append(cells[:1])
            cells[0] = ""
        table.append(cells)

    full_rows = [cells for cells in table if len(cells) == len(header)]
    widths = [max(map(len, column)) for column in zip(*full_rows, strict=True)]
    lines = []
    for cells in table:
        padded = []
        for title, width, cell in zip(header, widths, cells, strict=False):
            padded.append(cell.rjust(width) if title in right else cell.ljust(width))
        lines.append("  ".join(padded).rstrip())
    return lines
