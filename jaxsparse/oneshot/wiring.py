"""A program made ready for calibration: which taps feed which layers, and in what order."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from jaxsparse.ir import compat
from jaxsparse.ir.program import Op, Scan, Value
from jaxsparse.ir.tracing import Traced
from jaxsparse.ir.uses import Usage, Use, follow_parameters
from jaxsparse.oneshot import drift
from jaxsparse.oneshot.sites import UNCHANGED, Block, NotCalibratable, Site, read_site
from jaxsparse.oneshot.solvers.matrix_view import MatrixView
from jaxsparse.oneshot.taps import Reader, Tap, Views
from jaxsparse.oneshot.unrolling import expose, unroll_layers


class Layer(NamedTuple):
    """One slice of a weight's stack, which is all of it if it has none."""

    path: str
    number: int


class Feed(NamedTuple):
    """A tap, and the block of a layer that multiplies what passes there."""

    tap: Tap
    block: Block


@dataclasses.dataclass(frozen=True)
class Wiring:
    """What calibration needs to know of one program.

    Attributes:
        traced: The program, with the operations added that bring taps out of loops.
        feeds: Each layer's feeds, with both in the order of execution.
        layers_in: The layers that an operation multiplies by.
        problems: Why a weight cannot be calibrated, by path.
    """

    traced: Traced
    feeds: dict[Layer, list[Feed]]
    layers_in: dict[Op, set[Layer]]
    problems: dict[str, str]

    def stages(self) -> list[list[Layer]]:
        """The layers in the order to prune them, those with the same input together."""
        stages: dict[Tap, list[Layer]] = {}
        for layer, feeds in self.feeds.items():
            stages.setdefault(feeds[0].tap, []).append(layer)
        return list(stages.values())


def wire(traced: Traced, views: Mapping[str, MatrixView], *, residuals: bool) -> Wiring:
    """Finds the inputs of these weights, and with `residuals` what their results are added to."""
    _check_program(traced)
    traced = unroll_layers(traced, views)
    usages = follow_parameters(traced)
    sites, problems = [], {}
    for path, view in views.items():
        try:
            sites += [
                (use, read_site(use, traced.params[path], view)) for use in _uses(usages[path])
            ]
        except NotCalibratable as problem:
            problems[path] = str(problem)

    tapper = _Tapper(traced, [traced.params[path] for path in views], residuals)
    uses = collections.Counter(layer for use, site in sites for layer in _layers(use, site))
    feeds: dict[Layer, list[Feed]] = {}
    layers_in: dict[Op, set[Layer]] = {}
    for use, site in sorted(sites, key=lambda pair: tapper.position(pair[0])):
        layers = _layers(use, site)
        tap = tapper.tap(use, site, shared=any(uses[layer] > 1 for layer in layers))
        for layer, block in zip(layers, site.blocks, strict=True):
            feeds.setdefault(layer, []).append(Feed(tap, block))
        top = _outermost(use)
        layers_in.setdefault(top, set()).update(layers)
    ops = []
    for op in traced.program.ops:
        probes = tapper.probes.get(op, [])
        layers_in.update(dict.fromkeys(probes, layers_in.get(op, set())))
        ops += [*probes, op]
    program = dataclasses.replace(traced.program, ops=tuple(ops))
    return Wiring(dataclasses.replace(traced, program=program), feeds, layers_in, problems)


def _check_program(traced: Traced) -> None:
    read = {*traced.program.consumers, *traced.program.outputs}
    for name, values in {"params": traced.params.values(), "batch": traced.args}.items():
        if read.isdisjoint(values):
            raise ValueError(
                f"The result of fn(params, batch) does not depend on its {name}, so nothing can be "
                "calibrated. Run the model on these arguments, not on ones that fn closes over, "
                "and return its output."
            )
    for op in traced.program.ops:
        if any(compat.is_ref(value.aval) for value in op.inputs):
            raise TypeError(
                f"fn uses a mutable array at {op.source}, but calibration runs its parts apart and "
                "more than once. Give a pure function, with its state among the params."
            )


def _uses(usage: Usage) -> list[Use]:
    uses = [use for use in usage.uses if use.meets_data]
    for stop in usage.stops:
        if stop.kind == "lost" or (stop.kind == "changed" and not uses):
            raise NotCalibratable(
                f"it cannot be followed through the {stop.op.name} at {stop.op.source}"
            )
    if uses:
        return uses
    if any(stop.kind == "lookup" for stop in usage.stops):
        raise NotCalibratable("its rows are looked up, and it multiplies nothing")
    raise NotCalibratable("fn multiplies it by nothing that depends on the batch")


def _layers(use: Use, site: Site) -> list[Layer]:
    return [Layer(use.path, block.number) for block in site.blocks]


def _outermost(use: Use) -> Op:
    return use.scopes[0] if use.scopes else use.op


class _Tapper:
    """Makes one tap for all the products that read the same input in the same way."""

    def __init__(self, traced: Traced, weights: list[Value], residuals: bool) -> None:
        self._program, self._residuals = traced.program, residuals
        self._order = {op: index for index, op in enumerate(traced.program.walk())}
        self._producers = {value: op for op in self._order for value in op.outputs}
        self._data = drift.descendants(traced.program, traced.args)
        self._rerouted = drift.rerouted(traced.program, weights, self._data)
        self._taps: dict[Hashable, Tap] = {}
        self.probes: dict[Op, list[Op]] = {}
        """The operations that bring taps out of a loop or a branch, by that scope."""

    def position(self, use: Use) -> tuple[int, ...]:
        return tuple(self._order[op] for op in (*use.scopes, use.op))

    def tap(self, use: Use, site: Site, *, shared: bool) -> Tap:
        # Each use of a shared weight would cancel the stream's whole error, and together overshoot.
        found = None if shared else self._residual(use, site)
        residual, views = found or (None, ())
        loops = sum(isinstance(scope, Scan) for scope in use.scopes)
        reader = Reader(site.rows, loops, site.routing, views)
        key = use.scopes, self._source(use.activation), site.route, residual, reader
        if key not in self._taps:
            values = [use.activation] if site.route is None else [use.activation, site.route]
            activation, *routes = self._exposed(use, values)
            route = routes[0] if routes else None
            self._taps[key] = Tap(reader, activation, route, residual, self._comparable(use, site))
        return self._taps[key]

    def _exposed(self, use: Use, values: list[Value]) -> list[Value]:
        """Values that the product reads, as values of the outermost program."""
        if not use.scopes:
            return values
        probe = expose(use.scopes, use.op, values)
        self.probes.setdefault(use.scopes[0], []).append(probe)
        return list(probe.outputs[-len(values) :])

    def _comparable(self, use: Use, site: Site) -> bool:
        # The dense model may choose another expert or another branch.
        if site.routing or not all(isinstance(scope, Scan) for scope in use.scopes):
            return False
        return self._rerouted.isdisjoint(use.scopes[0].outputs if use.scopes else [use.activation])

    def _source(self, value: Value) -> Hashable:
        """Equal for the copies that several layers make of one input, by casting or reshaping."""
        op = self._producers.get(value)
        if op and len(op.inputs) == 1 and op.name in UNCHANGED | {"reshape", "transpose"}:
            order = op.params.get("permutation") or op.params.get("dimensions")
            return op.name, value.aval, order, self._source(op.inputs[0])
        return value

    def _residual(self, use: Use, site: Site) -> tuple[Value, Views] | None:
        if not self._residuals or use.scopes or use.op.name != "dot_general" or site.routing:
            return None
        batch = use.op.params["dimension_numbers"][1][0]
        whole = len(site.blocks) == 1 and all(np.min(part) >= 0 for part in site.blocks[0][2:])
        if batch or not (whole and site.exact):
            return None
        found = drift.find_residual(self._program, use, self._data, self._order)
        return found if found and found[0] not in self._rerouted else None
