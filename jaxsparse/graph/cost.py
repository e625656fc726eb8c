"""Counting a model's FLOPs, parameters and bytes from its program."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.core.messages import PruningWarning, listing, printable
from jaxsparse.core.paths import PyTree
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.load import ALL_CALLS
from jaxsparse.ir.primitives import flops_of
from jaxsparse.ir.program import Call, Cond, Op, Program, Scan, Value, While
from jaxsparse.ir.trace import trace
from jaxsparse.ir.uses import ParameterUses, Use
from jaxsparse.masks.apply import require_values, validate_masks
from jaxsparse.masks.packing import unpack

_KERNELS = frozenset({"ffi_call", "io_callback", "pallas_call", "pure_callback"})
_WIDEST_NAME = 64  # A longer one, such as a place in the code, gets a line of its own.


class LayerCost(NamedTuple):
    """The cost of one weight, or of the products at one place that have no weight."""

    flops: int
    parameters: int
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Cost:
    """What one call of a model costs. It prints as a table.

    Attributes:
        flops: Two for each multiply-add of the products and convolutions.
        parameters: The entries of all the arrays of the params, batch statistics too.
        bytes: What those entries take in their dtypes.
        layers: The same for each array, by path, and for the products that have no weight, such
            as attention's, by their place in the code. They add up to the totals.
        notes: Where the count depends on the data, or is incomplete.
    """

    flops: int
    parameters: int
    bytes: int
    layers: Mapping[str, LayerCost]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = {printable(name): layer for name, layer in self.layers.items() if layer.flops}
        if rest := [layer for layer in self.layers.values() if not layer.flops]:
            rows["the other arrays"] = _summed(rest)
        rows["in all"] = LayerCost(self.flops, self.parameters, self.bytes)
        table = [("layer", "FLOPs", "parameters", "bytes")]
        table += [(name, f"{a:,}", f"{b:,}", f"{c:,}") for name, (a, b, c) in rows.items()]
        _, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        first = max(len(row[0]) for row in table if len(row[0]) <= _WIDEST_NAME)
        lines = []
        for name, *numbers in table:
            label = name.ljust(first) if len(name) <= first else f"{name}\n{' ' * first}"
            lines.append("  ".join([label, *map(str.rjust, numbers, widths)]))
        return "\n".join(lines) + listing(self.notes, None)


def cost(
    fn: Callable[..., Any], params: PyTree, *args: Any, masks: Mapping[str, Any] | None = None
) -> Cost:
    """Counts the FLOPs of `fn(params, *args)`, and the size of `params`, from shapes alone.

    FLOPs are two for each multiply-add of the matrix products and convolutions that the result
    depends on. A `scan` counts its body once for each step, and a `shard_map` once for each device.
    A `cond` counts its costliest branch. A `while_loop` counts one step, as only the data says how
    many there are.

    Args:
        fn: The model. It is not run.
        params: Its variables. These and `args` may be `jax.ShapeDtypeStruct`s.
        *args: Its other arguments.
        masks: With them, pruned weights cost nothing.

    Warns:
        PruningWarning: The count leaves something out: further steps of a `while_loop`, or the
            work inside a custom kernel.

    Example:
        >>> fn = lambda p, x: jax.nn.relu(x @ p["up"] + p["bias"]) @ p["down"]
        >>> params = {"up": jnp.ones((4, 8)), "bias": jnp.ones(8), "down": jnp.ones((8, 2))}
        >>> js.cost(fn, params, jnp.ones((10, 4)))
        layer             FLOPs  parameters  bytes
        up                  640          32    128
        down                320          16     64
        the other arrays      0           8     32
        in all              960          56    224
    """
    validate_masks(masks or {}, params)
    require_values(masks or {})
    masks = {path: np.asarray(unpack(mask)) for path, mask in (masks or {}).items()}
    traced = trace(fn, params, *args, inline=ALL_CALLS)
    uses = ParameterUses(traced, min_ndim=1)
    weights = collections.defaultdict(list)
    for use in (use for usage in uses.usages.values() for use in usage.uses):
        weights[use.step].append(use)

    flops = collections.Counter[str]()
    for step, count in product_flops(uses.flow).items():
        shares = _shares(weights[step], masks) if step in weights else {step.op.place: 1.0}
        flops.update({name: round(count * share) for name, share in shares.items()})
    layers = {}
    for name in dict.fromkeys([*flops, *traced.params]):
        value = traced.params.get(name)
        size = int(masks[name].sum()) if name in masks else count_parameters(value)
        itemsize = value.dtype.itemsize if value and size else 0
        layers[name] = LayerCost(flops[name], size, size * itemsize)
    if omitted := _omissions(traced.program):
        message = f"cost could not count all the FLOPs.{listing(omitted)}"
        warnings.warn(message, PruningWarning, stacklevel=2)
    branching = [
        f"{op.place} counts as its costliest branch"
        for op in traced.program.walk()
        if isinstance(op, Cond) and len(set(map(_flops, op.bodies))) > 1
    ]
    total = _summed(layers.values())
    return Cost(total.flops, total.parameters, total.bytes, layers, (*omitted, *branching))


def _summed(layers: Iterable[LayerCost]) -> LayerCost:
    return LayerCost(*map(sum, zip((0, 0, 0), *layers, strict=True)))


def count_parameters(value: Value | None) -> int:
    """The numbers in an array of the params. A random key, or a counter, has none."""
    if value is None or jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return 0
    if not value.ndim and not value.is_inexact:
        return 0
    return math.prod(value.shape)


def product_flops(flow: Dataflow) -> dict[Step, int]:
    """The FLOPs of each step that has any, over all the times that it runs."""
    runs = _runs(flow.program)
    counts = {}
    for step in (step for step in flow.steps if not step.crossing and step.op in runs):
        inside = _runs(Program((), (step.op,), ()))  # The flow may not enter its bodies.
        counts[step] = runs[step.op] * sum(flops_of(op) * count for op, count in inside.items())
    return {step: count for step, count in counts.items() if count}


def _runs(program: Program, times: int = 1) -> dict[Op, int]:
    """How often each operation runs. Those in the cheaper branches of a `cond` are absent."""
    runs = {}
    for op in program.ops:
        runs[op] = times
        bodies = [max(op.bodies, key=_flops)] if isinstance(op, Cond) else op.bodies
        for body in bodies if isinstance(op, Call) or op.name == "shard_map" else ():
            runs |= _runs(body, times * _repeats(op))
    return runs


def _repeats(op: Op) -> int:
    if op.name == "shard_map":
        mesh = op.params["mesh"]
        manual = op.params.get("manual_axes") or op.params.get("newly_manual_axes")
        return math.prod(mesh.shape[axis] for axis in manual or mesh.axis_names)
    return op.length if isinstance(op, Scan) else 1


def _flops(program: Program) -> int:
    return sum(flops_of(op) * count for op, count in _runs(program).items())


def _shares(uses: list[Use], masks: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The share of a product's FLOPs that is left for each weight in it."""

    def shape(use: Use) -> tuple[int, ...]:
        return use.lineage.history()[0].value.shape

    main = max(uses, key=lambda use: (math.prod(shape(use)), use.path in masks))
    # Weights that are joined share the product. A scale, or a low-rank update, is no part of it.
    joins = {step for step in main.lineage.steps() if step.op.name in ("concatenate", "stack")}
    parts = [use for use in uses if use is main or joins.intersection(use.lineage.steps())]
    shares = {}
    for use in parts:
        mask = masks.get(use.path)
        if mask is None and len(parts) == 1:
            return {use.path: 1.0}
        mask = np.ones(shape(use), bool) if mask is None else mask
        labels = use.lineage.labels(mask.view(np.int8))
        # Without labels, the data chooses the entries, as it does experts.
        share = mask.mean() / len(parts) if labels is None else np.mean(labels > 0)
        shares[use.path] = float(share)
    return shares


def _omissions(program: Program) -> list[str]:
    found = []
    for op in program.walk():
        if isinstance(op, While) and any(map(_flops, op.bodies)):
            found.append(f"{op.place} counts as one step, since the data decides their number")
        elif op.name in _KERNELS or _hides_products(op):
            found.append(f"{op.place} runs code that cannot be read, and counts as nothing")
    return found


def _hides_products(op: Op) -> bool:
    is_opaque = not isinstance(op, Call) and op.name != "shard_map"
    return is_opaque and any(map(_flops, op.bodies))
