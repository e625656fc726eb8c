"""The summary: a table of what is pruned, what is not, and why."""

import dataclasses
import functools
import html
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxsparse.core.checks import check_outside_jit
from jaxsparse.core.host import on_host
from jaxsparse.core.layout import Layout, Shape, other_axes
from jaxsparse.core.messages import counted, printable
from jaxsparse.core.paths import PyTree, flatten, map_leaves
from jaxsparse.core.sharding import device_batches, freely_sharded
from jaxsparse.core.stored_sparse import is_stored_sparse
from jaxsparse.core.tables import table_lines
from jaxsparse.masks.apply import validate_masks
from jaxsparse.masks.conventions import LeafInfo
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.plan import Plan, axis_names, fitting, make_plan, why_not_a_weight
from jaxsparse.masks.registry import Registry, registry_or_default
from jaxsparse.masks.rules import Spec
from jaxsparse.masks.sparsity import is_numeric, nonzeros, nonzeros_outside

_HEADER = ("path", "shape", "layout", "sparsity", "note")


@dataclasses.dataclass(frozen=True)
class SummaryRow:
    """One leaf.

    Attributes:
        path: Its path.
        shape: Its shape.
        layout: Its axes, or None if it is no weight.
        assumed: Whether the layout is a guess: neither given, traced nor settled by the name.
        pruned: The entries outside its mask or, without one, its zeros. None for a shape alone.
        masked: Whether it has a mask, or is stored sparse.
        note: Why it was left dense, or what is amiss.
    """

    path: str
    shape: Shape
    layout: Layout | None
    assumed: bool
    pruned: int | None
    masked: bool
    note: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sparsity(self) -> float | None:
        return None if self.pruned is None else self.pruned / max(self.size, 1)

    def cells(self) -> tuple[str, ...]:
        """The row as text."""
        layout = "" if self.layout is None else "×".join(axis_names(self.layout, len(self.shape)))
        return (
            printable(self.path),
            "×".join(map(str, self.shape)),
            layout + " (assumed)" * self.assumed,
            "" if self.pruned is None else _percentage(self.pruned, self.size),
            printable(self.note),
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table that prints as text in a terminal and as HTML in a notebook.

    Attributes:
        rows: One for each array. Vectors and scalars without a mask are printed as one total.
    """

    rows: tuple[SummaryRow, ...]

    def __repr__(self) -> str:
        lines = table_lines(_HEADER, self._cells(), right=["sparsity"])
        rule = "-" * max(map(len, lines))
        return "\n".join([lines[0], rule, *lines[1:], rule, *self._totals()])

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            sides = ["right" if name == "sparsity" else "left" for name in _HEADER]
            items = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(items)}</tr>"

        body = "".join(row(cells, "td") for cells in self._cells())
        return (
            f"<table><thead>{row(_HEADER, 'th')}</thead><tbody>{body}</tbody></table>"
            f"<p>{'<br>'.join(self._totals())}</p>"
        )

    def _cells(self) -> list[tuple[str, ...]]:
        return [row.cells() for row in self.rows if not _is_minor(row)]

    def _totals(self) -> list[str]:
        minor = [row for row in self.rows if _is_minor(row)]
        groups = {
            "Masked": [row for row in self.rows if row.masked],
            "Vectors and scalars, left dense": minor,
            "In all": list(self.rows),
        }
        lines = []
        for name, rows in groups.items():
            size = sum(row.size for row in rows)
            pruned = sum(row.pruned or 0 for row in rows)
            known = rows is not minor and all(row.pruned is not None for row in rows)
            share = f", {_percentage(pruned, size)} sparse" if known else ""
            if rows:
                lines.append(f"{name}: {size:,} values in {counted(len(rows), 'array')}{share}")
        return lines


def summary(
    params: PyTree,
    masks: Mapping[str, Any] | None = None,
    *,
    spec: Spec | None = None,
    registry: Registry | None = None,
) -> Summary:
    """Tabulates each weight's shape, layout and sparsity, and says why any was left dense.

    Args:
        params: Any tree of arrays, `ShapeDtypeStruct`s or weights that are stored sparse.
        masks: The masks to report. Without them, zeros are counted.
        spec: The spec, for its layouts and its reasons. Without masks, this shows what it takes.
        registry: Which leaves are weights, and their axes.

    >>> params = {"kernel": jnp.arange(1.0, 9.0).reshape(4, 2), "bias": jnp.ones(2)}
    >>> js.summary(*js.prune(params, js.NM(2, 4)))
    path    shape  layout  sparsity  note
    -------------------------------------
    kernel  4×2    in×out     50.0%
    -------------------------------------
    Masked: 8 values in 1 array, 50.0% sparse
    Vectors and scalars, left dense: 2 values in 1 array
    In all: 10 values in 2 arrays, 40.0% sparse
    """
    check_outside_jit("js.summary", (params, masks), "Under jit, use js.density.")
    leaves = flatten(params, is_stored_sparse)
    if any(map(is_stored_sparse, leaves.values())):
        params = map_leaves(_dense_shape, params, is_stored_sparse)
    if masks is not None:
        validate_masks(masks, params)
    infos = registry_or_default(registry).describe_tree(params)
    plan = None if spec is None else make_plan(params, spec, registry, warn=False)
    leaves = {path: leaf for path, leaf in leaves.items() if is_numeric(leaf)}
    return Summary(tuple(_row(p, leaf, infos[p], masks, plan) for p, leaf in leaves.items()))


def _dense_shape(_: str, leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, np.float32) if is_stored_sparse(leaf) else leaf


def _row(
    path: str, leaf: Any, info: LeafInfo, masks: Mapping[str, Any] | None, plan: Plan | None
) -> SummaryRow:
    shape = tuple(leaf.shape)
    mask = unpack((masks or {}).get(path))
    target = plan.targets.get(path) if plan else None
    given = target.rule.layout if target else None
    layout = None if info.role == "other" else fitting((target or info).layout, path, shape)
    is_sparse = is_stored_sparse(leaf)
    array = leaf if mask is None or is_sparse else mask
    pruned = math.prod(shape) - nonzeros(array) if _has_values(array) else None
    masked = is_sparse or mask is not None
    if is_sparse:
        note = "stored sparse"
    elif mask is not None:
        note = _faults(leaf, mask, layout)
    elif target:
        note = f"selected for {target.pattern}" if masks is None else "selected, but has no mask"
    elif plan:
        note = plan.left_dense[path]
    else:
        note = _why_no_mask(leaf, info, masks is not None)
    blank = mask is None and layout is not None and pruned == math.prod(shape)
    assumed = info.assumed if layout and not given else None
    why = info.doubt if info.role == "unknown" else assumed
    note = "; ".join(filter(None, ["all zeros" if blank else None, note, assumed and why]))
    return SummaryRow(path, shape, layout, bool(assumed), pruned, masked, note)


def _why_no_mask(leaf: Any, info: LeafInfo, has_masks: bool) -> str:
    if info.role != "weight" or info.excluded:
        return why_not_a_weight(leaf, info)
    return "no mask (pass spec= to see why)" if has_masks else ""


def _faults(weight: Any, mask: Any, layout: Layout | None) -> str:
    """What is amiss with a masked leaf."""
    if not _has_values(mask) or mask.size == 0:
        return ""
    faults = []
    stack = layout.stack_axes(mask.ndim) if layout else ()
    emptied = emptied_layers([mask], [stack])[0]
    if emptied:
        slices = f"{emptied} of its stacked layers" if stack else "every weight is pruned"
        faults.append(f"emptied: {slices}")
    stray = nonzeros_outside(weight, mask) if _has_values(weight) else 0
    if stray:
        faults.append(f"{stray:,} pruned weights are not zero: use apply_masks")
    return "; ".join(faults)


def emptied_layers(masks: Sequence[Any], stacks: Sequence[tuple[int, ...]]) -> list[int]:
    """For each mask and its stack axes, how many of its layers keep no weight."""
    counts: dict[int, int] = {}
    for batch in device_batches(masks):
        arrays = [masks[i] for i in batch]
        axes = tuple(stacks[i] for i in batch)
        if on_host(arrays):
            found = [_count_emptied(np.asarray(m), s) for m, s in zip(arrays, axes, strict=True)]
        else:
            found = _count_emptied_on_devices(arrays, axes)
        counts.update(zip(batch, map(int, found), strict=True))
    return [counts[index] for index in range(len(masks))]


def _count_emptied(mask: Any, stack: tuple[int, ...]) -> Any:
    return (~mask.any(other_axes(mask.ndim, stack))).sum()


@jax.jit(static_argnums=1)
def _count_emptied_on_devices(masks: list[Any], stacks: tuple[tuple[int, ...], ...]) -> list[Any]:
    pairs = zip(masks, stacks, strict=True)
    return [freely_sharded(functools.partial(_count_emptied, stack=s), m) for m, s in pairs]


def _has_values(array: Any) -> bool:
    return not any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(array))


def _is_minor(row: SummaryRow) -> bool:
    return len(row.shape) < 2 and not row.masked


def _percentage(part: int, whole: int) -> str:
    """Never rounds to 0% or 100%, which would hide the last weights."""
    if 0 < part < whole / 1000:
        return "<0.1%"
    return ">99.9%" if 0 < whole - part < whole / 1000 else f"{part / max(whole, 1):.1%}"
