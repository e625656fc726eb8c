"""`jaxsparse inspect`."""

import argparse
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxsparse.cli import options
from jaxsparse.cli.selection import read_layouts, role_of
from jaxsparse.core.dtypes import is_floating
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, say
from jaxsparse.core.progress import progress
from jaxsparse.core.tables import table_lines
from jaxsparse.masks import plot as plotting
from jaxsparse.masks.conventions import LeafInfo
from jaxsparse.masks.detection import detect
from jaxsparse.masks.plan import axis_names
from jaxsparse.masks.summary import SummaryRow
from jaxsparse.storage.model_files import ModelFiles, open_model
from jaxsparse.storage.outputs import Outputs
from jaxsparse.storage.streams import LazyArray, spans

_HEADER = ("name", "shape", "dtype", "layout", "sparsity", "pattern", "note")
_NOTES = {"embedding": "embedding", "unknown": "unknown name", "other": "not a weight"}


@dataclasses.dataclass(frozen=True)
class _Entry:
    row: SummaryRow
    dtype: str
    role: str
    pattern: str | None

    def cells(self) -> tuple[str, ...]:
        name, shape, layout, sparsity, note = self.row.cells()
        return name, shape, self.dtype, layout, sparsity, self.pattern or "", note

    def as_json(self) -> dict[str, Any]:
        row = self.row
        return {
            "name": row.path,
            "shape": row.shape,
            "dtype": self.dtype,
            "role": self.role,
            "layout": axis_names(row.layout, len(row.shape)) if row.layout else None,
            "assumed": row.assumed,
            "zeros": row.pruned,
            "sparsity": row.sparsity,
            "pattern": self.pattern,
        }


def add_options(command: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    options.add_input(command, options.FILES)
    command.add_argument("--json", action="store_true", help="print JSON, not a table")
    command.add_argument(
        "--plot", type=options.parse_path, metavar="FILE", help="draw to a .png, .svg or .pdf"
    )
    command.add_argument("--force", action="store_true", help="replace an existing plot")
    options.add_layout(command)


def run(args: argparse.Namespace) -> int:
    """Prints each tensor's shape, layout, sparsity and pattern, and draws them if asked."""
    entries = []
    thumbnails = []
    with open_model(args.path, args.max_bytes) as model:
        outputs = args.plot and _plot_output(args.plot, model, args.force)
        infos = model.describe(read_layouts(model, args.layout))
        with progress("Reading", model.nbytes, args.quiet, in_bytes=True) as advance:
            for name in sorted(model.tensors, key=_natural):
                tensor = model.tensors[name]
                info = infos.get(name, LeafInfo("other"))
                keep = _nonzero(tensor) if name in infos else None
                entries.append(_examine(name, tensor, info, keep))
                if args.plot and keep is not None and info.role != "other":
                    thumbnails.append(plotting.thumbnail(name, keep, info))
                advance(tensor.nbytes)
    if args.plot:
        with outputs.drafts() as drafts:
            plotting.draw(thumbnails, drafts[args.plot])
    if args.json:
        _print_json(entries, model)
    else:
        _print_table(entries, model)
    return 0


def _plot_output(path: Path, model: ModelFiles, force: bool) -> Outputs:
    formats = plotting.new_figure().canvas.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise InputError(f"--plot {path} needs the extension of a picture: .png, .svg or .pdf.")
    return Outputs([path], [shard.path for shard in model.shards], force)


def _natural(name: str) -> list[Any]:
    """Sorts layer 2 before layer 10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)]


def _nonzero(tensor: LazyArray) -> np.ndarray:
    keep = np.empty(tensor.size, bool)
    for start, stop in spans(0, tensor.size):
        values = tensor.read(start, stop)
        if is_floating(values.dtype) and values.itemsize == 2:
            # The bits but the sign: NumPy is slow at 16-bit floats.
            values = values.view(np.uint16) << 1
        with np.errstate(invalid="ignore"):
            np.not_equal(values, 0, out=keep[start:stop])
    return keep.reshape(tensor.shape)


def _examine(name: str, tensor: LazyArray, info: LeafInfo, keep: np.ndarray | None) -> _Entry:
    role = role_of(info)
    layout = None if role == "other" else info.layout
    assumed = bool(layout and info.assumed)
    zeros = None if keep is None else keep.size - int(np.count_nonzero(keep))
    note = info.part or _NOTES.get(role, "")
    row = SummaryRow(name, tensor.shape, layout, assumed, zeros, False, note)
    pattern = detect(keep, layout, sure=not assumed) if layout and keep is not None else None
    return _Entry(row, str(tensor.dtype), role, pattern)


def _total(entries: list[_Entry]) -> dict[str, Any]:
    size = sum(entry.row.size for entry in entries)
    zeros = sum(entry.row.pruned or 0 for entry in entries)
    return {
        "tensors": len(entries),
        "size": size,
        "zeros": zeros,
        "sparsity": zeros / max(size, 1),
    }


def _print_json(entries: list[_Entry], model: ModelFiles) -> None:
    report = {
        "path": str(model.path),
        "files": [shard.path.name for shard in model.shards],
        "compressed": model.compressed,
        "tensors": [entry.as_json() for entry in entries],
        "weights": _total([entry for entry in entries if entry.role == "weight"]),
        "total": _total(entries),
    }
    print(json.dumps(report, indent=1))


def _print_table(entries: list[_Entry], model: ModelFiles) -> None:
    rows = [entry.cells() for entry in entries if len(entry.row.shape) >= 2]
    for line in table_lines(_HEADER, rows, right=["sparsity"]):
        say(line)
    groups = {
        "Weights": [entry for entry in entries if entry.role == "weight"],
        "Vectors and scalars, not listed": [entry for entry in entries if len(entry.row.shape) < 2],
        "In all": entries,
    }
    print()
    for title, members in groups.items():
        total = _total(members)
        tensors = counted(total["tensors"], "tensor")
        say(f"{title}: {total['size']:,} values in {tensors}, {total['sparsity']:.1%} zeros")
    if model.compressed:
        say("The checkpoint is compressed; `jaxsparse decompress` makes it plain.")
