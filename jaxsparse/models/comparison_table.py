"""The table in which models are compared."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxsparse.core.messages import printable
from jaxsparse.core.tables import table_lines

# For each measure that is a column: its title, and the format of its cells.
_COLUMNS = {
    "bytes": ("bytes", "{:,}"),
    "latency_ms": ("latency", "{:,.2f} ms"),
    "agreement": ("agreement", "{:.1%}"),
    "cosine": ("cosine", "{:.4f}"),
    "rank_correlation": ("rank correlation", "{:.4f}"),
    "kl_divergence": ("KL divergence", "{:.4f}"),
    "perplexity": ("perplexity", "{:.3f}"),
    "accuracy": ("accuracy", "{:.1%}"),
    "spearman": ("Spearman", "{:.4f}"),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It prints as a table, with a row for each model.

    Attributes:
        models: Each model's measures, such as `models["pruned"]["agreement"]`. They are named as
            in `jaxsparse eval --json`. One that cannot be had is `None`.
        notes: What was measured, and why a measure is `None`.

    Example:
        >>> js.models.Comparison({"dense": {"bytes": 4096, "accuracy": 0.9}}, ["On 10 examples."])
        model  bytes  accuracy
        dense  4,096     90.0%
        On 10 examples.
    """

    models: dict[str, dict[str, Any]]
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def lines(self, extra: Mapping[str, Sequence[str]] = {}) -> list[str]:
        """The table and its notes. `extra` has the cells of more columns, by title."""
        columns = {"model": list(self.models), **extra}
        for measure, (title, form) in _COLUMNS.items():
            if any(measure in measures for measures in self.models.values()):
                values = [measures.get(measure) for measures in self.models.values()]
                columns[title] = ["-" if value is None else form.format(value) for value in values]
        header = list(columns)
        rows = zip(*columns.values(), strict=True)
        return [*table_lines(header, rows, right=header[1:]), *map(printable, self.notes)]
