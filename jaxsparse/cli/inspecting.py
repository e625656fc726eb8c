"""`jaxsparse inspect`."""

import argparse
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxsparse.cli import outputs
from jaxsparse.cli.detection import detect
from jaxsparse.cli.selection import describe, role_of
from jaxsparse.cli.sources import Checkpoint, open_checkpoint
from jaxsparse.cli.terminal import say
from jaxsparse.core.dtypes import is_floating
from jaxsparse.core.messages import counted, printable
from jaxsparse.core.progress import progress
from jaxsparse.masks import plot as plotting
from jaxsparse.masks.conventions import LeafInfo
from jaxsparse.masks.summary import SummaryRow, axis_names, table_lines
from jaxsparse.storage.streams import LazyArray, spans

_HEADER = ("name", "shape", "dtype", "layout", "sparsity", "pattern", "note")
_NOTES = {
    "embedding": "embedding",
    "head": "output head",
    "unknown": "unknown name",
    "other": "not a weight",
}


@dataclasses.dataclass(frozen=True)
class _Finding:
    row: SummaryRow
    dtype: str
    role: str
    pattern: str | None

    def cells(self) -> tuple[str, ...]:
        name, shape, layout, sparsity, note = self.row.cells()
        return printable(name), shape, self.dtype, layout, sparsity, self.pattern or "", note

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


def inspect(args: argparse.Namespace) -> int:
    """Prints each tensor's shape, layout, sparsity and pattern, and draws them if asked."""
    findings, sketches = [], []
    with open_checkpoint(args.path, args.max_bytes) as checkpoint:
        if args.plot:
            _check_plot(args.plot, checkpoint, args.force)
        infos = describe(checkpoint, args.layout)
        with progress("Reading", checkpoint.nbytes, args.quiet, log=True, in_bytes=True) as advance:
            for name in sorted(checkpoint.tensors, key=_natural):
                tensor, info = checkpoint.tensors[name], infos.get(name, LeafInfo("other"))
                keep = _nonzero(tensor) if name in infos else None
                findings.append(_examine(name, tensor, info, keep))
                if args.plot and keep is not None and info.role != "other":
                    sketches.append(plotting.sketch(printable(name), keep, info))
                advance(tensor.nbytes)
    if args.plot:
        with outputs.drafting(args.plot) as drafts:
            plotting.draw(sketches, drafts.path(args.plot))
    (_print_json if args.json else _print_table)(findings, checkpoint)
    return 0


def _check_plot(path: Path, checkpoint: Checkpoint, force: bool) -> None:
    formats = plotting.new_figure().canvas.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise ValueError(f"--plot {path} needs the extension of a picture: .png, .svg or .pdf.")
    outputs.check_free([path], [shard.path for shard in checkpoint.shards], force)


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


def _examine(name: str, tensor: LazyArray, info: LeafInfo, keep: np.ndarray | None) -> _Finding:
    role = role_of(name, info)
    layout = None if role == "other" else info.layout
    assumed = bool(layout and (info.doubt or info.role == "unknown"))
    zeros = None if keep is None else keep.size - int(np.count_nonzero(keep))
    row = SummaryRow(name, tensor.shape, layout, assumed, zeros, False, _NOTES.get(role, ""))
    pattern = detect(keep, layout, sure=not assumed) if layout and keep is not None else None
    return _Finding(row, str(tensor.dtype), role, pattern)


def _total(findings: list[_Finding]) -> dict[str, Any]:
    size = sum(finding.row.size for finding in findings)
    zeros = sum(finding.row.pruned or 0 for finding in findings)
    return {
        "tensors": len(findings),
        "size": size,
        "zeros": zeros,
        "sparsity": zeros / max(size, 1),
    }


def _print_json(findings: list[_Finding], checkpoint: Checkpoint) -> None:
    report = {
        "path": str(checkpoint.path),
        "files": [shard.path.name for shard in checkpoint.shards],
        "compressed": any(shard.masks is not None for shard in checkpoint.shards),
        "tensors": [finding.as_json() for finding in findings],
        "weights": _total([finding for finding in findings if finding.role == "weight"]),
        "total": _total(findings),
    }
    print(json.dumps(report, indent=1))


def _print_table(findings: list[_Finding], checkpoint: Checkpoint) -> None:
    rows = [finding.cells() for finding in findings if len(finding.row.shape) >= 2]
    for line in table_lines(_HEADER, rows):
        say(line)
    groups = {
        "Weights": [finding for finding in findings if finding.role == "weight"],
        "Vectors and scalars, not listed": [f for f in findings if len(f.row.shape) < 2],
        "In all": findings,
    }
    print()
    for title, members in groups.items():
        total = _total(members)
        tensors = counted(total["tensors"], "tensor")
        say(f"{title}: {total['size']:,} values in {tensors}, {total['sparsity']:.1%} zeros")
    if any(shard.masks is not None for shard in checkpoint.shards):
        say("The checkpoint is compressed; `jaxsparse decompress` makes it plain.")
