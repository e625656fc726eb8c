"""The file in a pruned model's folder that lists each run of pruning, the earliest first."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxsparse.storage.errors import FileFormatError
from jaxsparse.storage.huggingface import read_json

NAME = "jaxsparse_pruning.json"


def read_runs(folder: Path) -> list[Any]:
    """The runs that led to the model in a folder."""
    path = folder / NAME
    if not path.exists():
        return []
    runs = read_json(path).get("runs")
    if not isinstance(runs, list):
        raise FileFormatError(path, "it has no list of runs. Remove it to start a new record.")
    return runs


def with_run(earlier: list[Any], how: str | None, record: Mapping[str, Any] | None) -> bytes:
    """The file's content after one more run. The scores of each describe the model at that time."""
    run = {"summary": how, **(record or {})}
    return (json.dumps({"runs": [*earlier, run]}, indent=2) + "\n").encode()
