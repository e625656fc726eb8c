"""Counting a model's FLOPs, parameters and bytes from its program."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.core.messages import PruningWarning, listing
from jaxsparse.core.paths import PyTree
from jaxsparse.core.tables import table_lines
from jaxsparse.ir.flops import flops_by_step, uncounted_work, uneven_branches
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.load import ALL_CALLS
from jaxsparse.ir.model import AnalysedModel, analyse
from jaxsparse.ir.primitives import JOINS
from jaxsparse.ir.program import Value
from jaxsparse.masks.apply import require_values, validate_masks
from jaxsparse.masks.packing import unpack

_WIDEST_NAME = 64  # A longer one, such as a place in the code, gets a line of its own.


class LayerCost(NamedTuple):
    """The cost of one weight, or of the matmuls at one place that have no weight."""

    flops: int
    parameters: int
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Cost:
    """What one call of a model costs. It prints as a table.

    Attributes:
        flops: Two for each multiply-add of the matmuls and convolutions.
        parameters: The entries of all the arrays of the params, batch statistics too.
        bytes: What those entries take in their dtypes.
        layers: The same for each array, by path, and for the matmuls that have no weight, such
            as attention's, by their place in the code. They add up to the totals.
        notes: Where the count depends on the data, or is incomplete.

    Example:
        >>> cost = js.cost(lambda p, x: x @ p["w"], {"w": jnp.ones((4, 8))}, jnp.ones((10, 4)))
        >>> cost.flops, cost.layers["w"]
        (640, LayerCost(flops=640, parameters=32, bytes=128))
    """

    flops: int
    parameters: int
    bytes: int
    layers: Mapping[str, LayerCost]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = {name: layer for name, layer in self.layers.items() if layer.flops}
        others = [layer for layer in self.layers.values() if not layer.flops]
        if others:
            rows["the other arrays"] = _summed(others)
        rows["in all"] = LayerCost(self.flops, self.parameters, self.bytes)
        header = "layer", "FLOPs", "parameters", "bytes"
        cells = []
        for name, layer in rows.items():
            cells.append((name, f"{layer.flops:,}", f"{layer.parameters:,}", f"{layer.bytes:,}"))
        lines = table_lines(header, cells, right=header[1:], widest_name=_WIDEST_NAME)
        return "\n".join(lines) + listing(self.notes, None)


def cost(
    fn: Callable[..., Any], params: PyTree, *args: Any, masks: Mapping[str, Any] | None = None
) -> Cost:
    """Counts the FLOPs of `fn(params, *args)`, and the size of `params`, from shapes alone.

    FLOPs are two for each multiply-add of the matmuls and convolutions that the result
    depends on. A `scan` counts its body once for each step, and a `shard_map` once for each device.
    A `cond` counts its costliest branch. A `while_loop` counts one step, as only the data says how
    many there are.

    Args:
        fn: The model. It is not run.
        params: Its variables. These and `args` may be `jax.ShapeDtypeStruct`s.
        *args: Its other arguments.
        masks: With them, pruned weights cost nothing. Zeros that `fn` turns into other numbers,
            as `exp` does, still cost their FLOPs.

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
    host_masks = {path: np.asarray(unpack(mask)) for path, mask in (masks or {}).items()}
    model = analyse(fn, params, *args, inline=ALL_CALLS)
    uncounted = uncounted_work(model.program)
    if uncounted:
        message = f"cost could not count all the FLOPs.{listing(uncounted)}"
        warnings.warn(message, PruningWarning, stacklevel=2)
    return cost_of(model, host_masks)


def cost_of(model: AnalysedModel, masks: Mapping[str, np.ndarray] | None = None) -> Cost:
    """`cost` for a model that is traced already. It gives no warning, only notes."""
    model = model.inlined(ALL_CALLS)
    masks = masks or {}
    flops = _flops_by_name(model, masks)
    layers = {name: LayerCost(count, 0, 0) for name, count in flops.items()}
    for path, value in model.params.items():
        size = int(masks[path].sum()) if path in masks else count_parameters(value)
        nbytes = size * value.dtype.itemsize if size else 0
        layers[path] = LayerCost(flops[path], size, nbytes)
    total = _summed(layers.values())
    notes = (*uncounted_work(model.program), *uneven_branches(model.program))
    return Cost(total.flops, total.parameters, total.bytes, layers, notes)


def count_parameters(value: Value) -> int:
    """The numbers in an array of the params. A random key, or a counter, has none."""
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    is_counter = value.ndim == 0 and not value.is_inexact
    return 0 if is_key or is_counter else math.prod(value.shape)


def _summed(layers: Collection[LayerCost]) -> LayerCost:
    return LayerCost(
        flops=sum(layer.flops for layer in layers),
        parameters=sum(layer.parameters for layer in layers),
        bytes=sum(layer.bytes for layer in layers),
    )


def _flops_by_name(
    model: AnalysedModel, masks: Mapping[str, np.ndarray]
) -> collections.Counter[str]:
    """The FLOPs of each weight by its path, and of the other matmuls by their place."""
    uses = model.uses_with_vectors
    layers_at = collections.defaultdict(list)
    for path in uses.params:
        for layer in uses.layers_of(path):
            layers_at[layer.step].append(layer)

    flops = collections.Counter[str]()
    for step, count in flops_by_step(model.flow).items():
        if step not in layers_at:
            flops[step.op.place] += count
            continue
        effective = {}
        for layer in layers_at[step]:
            if layer.path in masks and uses.filling_step(layer) is None:
                effective[layer.path] = masks[layer.path]
        for path, share in _shares(layers_at[step], effective).items():
            flops[path] += round(count * share)
    return flops


def _shares(layers: list[LinearLayer], masks: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The share of a matmul's FLOPs that is left for each weight in it."""

    def importance(layer: LinearLayer) -> tuple[int, bool]:
        return math.prod(layer.lineage.parameter.shape), layer.path in masks

    # Weights that are joined share the matmul. A scale, or a low-rank update, is no part of it.
    main = max(layers, key=importance)
    joins = {step for step in main.lineage.steps() if step.op.name in JOINS}
    parts = [each for each in layers if each is main or joins.intersection(each.lineage.steps())]
    if len(parts) == 1 and main.path not in masks:
        return {main.path: 1.0}

    shares = {}
    for layer in parts:
        mask = masks.get(layer.path)
        if mask is None:
            mask = np.ones(layer.lineage.parameter.shape, bool)
        labels = layer.lineage.labels(mask.view(np.int8))
        if labels is None:  # The data chooses the entries, as it does experts.
            shares[layer.path] = float(mask.mean()) / len(parts)
        else:
            shares[layer.path] = float(np.mean(labels > 0))
    return shares
