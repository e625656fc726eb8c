"""Following each parameter through a program to the products that use it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from jaxsparse.ir import axes, products
from jaxsparse.ir.program import Call, Op, Program, Scan, Value
from jaxsparse.ir.tracing import Traced

# These turn a parameter into a statistic or a condition, as weight decay and weight norm do.
_SUMMARIES = frozenset(
    {"argmax", "argmin", "eq", "ge", "gt", "is_finite", "le", "lt", "ne"}
    | {"reduce_max", "reduce_min", "reduce_prod", "reduce_sum"}
)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Trail:
    """A parameter on its way through a program, still entry for entry.

    Attributes:
        ended: A stop that it has passed, and that would be misread if a product came next:
            `w[:, order]` looks like a lookup, and `w + noise` like an offset.
    """

    path: str
    origin: axes.Origin
    op: Op | None = None
    before: Trail | None = None
    ended: Stop | None = None

    def through(self, op: Op, origin: axes.Origin) -> Trail:
        return Trail(self.path, origin, op, self, self.ended)

    def steps(self) -> tuple[Op, ...]:
        ops = []
        trail: Trail | None = self
        while trail is not None and trail.op is not None:
            ops.append(trail.op)
            trail = trail.before
        return tuple(reversed(ops))


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """A parameter as the matrix of one product or convolution.

    Attributes:
        op: The `dot_general`, `conv_general_dilated` or `ragged_dot_general`.
        operand: Which of its inputs the parameter became, 0 or 1.
        scopes: The loops and calls round `op`, outermost first.
        trail: How the parameter got here.
        roles: The parameter's own axes as stack, window, inputs and outputs; None if a reshape
            split one of them between two roles.
        meets_data: Whether the other operand depends on the function's arguments.
        rivals: Paths of the parameters that the other operand is a matrix of.
    """

    op: Op
    operand: int
    scopes: tuple[Op, ...]
    trail: Trail
    roles: products.Roles | None
    meets_data: bool
    rivals: tuple[str, ...]

    @property
    def path(self) -> str:
        return self.trail.path

    @property
    def weight(self) -> Value:
        """The operand that the parameter became."""
        return self.op.inputs[self.operand]

    @property
    def activation(self) -> Value:
        """The other operand: the layer's input."""
        return self.op.inputs[1 - self.operand]

    @property
    def steps(self) -> tuple[Op, ...]:
        """The operations from the leaf to the operand. A scan is one where it slices the leaf."""
        return self.trail.steps()

    @property
    def axes(self) -> tuple[tuple[int, ...], ...]:
        """For each axis of the operand, the parameter's axes that it is made of, slowest first."""
        return tuple(map(axes.source_axes, self.trail.origin))


class Stop(NamedTuple):
    """A place where a parameter's trail ends other than as a matrix.

    Attributes:
        kind: `"lookup"`: rows are gathered from it. `"offset"`: it is added to activations, or
            scales them as a vector. `"summary"`: it is reduced or compared. `"lost"`: it meets
            activations in some other way. `"changed"`: an unknown operation transforms it.
        op: The operation.
    """

    kind: Literal["lookup", "offset", "summary", "lost", "changed"]
    op: Op


@dataclasses.dataclass(frozen=True)
class Usage:
    """All that a program does with one parameter, in execution order."""

    uses: list[Use] = dataclasses.field(default_factory=list)
    stops: list[Stop] = dataclasses.field(default_factory=list)


def follow_parameters(traced: Traced) -> dict[str, Usage]:
    """The usage of every floating parameter of two or more axes, by path, in one pass."""
    followed = {
        path: value for path, value in traced.params.items() if value.ndim >= 2 and value.is_inexact
    }
    states = dict.fromkeys(traced.args, _DATA)
    for path, value in followed.items():
        states[value] = _State(False, (Trail(path, axes.start(value.shape)),))
    follower = _Follower({path: value.shape for path, value in followed.items()})
    follower.program(traced.program, [states.get(v, _FIXED) for v in traced.program.inputs], ())
    return follower.usages


class _State(NamedTuple):
    """Whether a value depends on the function's arguments, and the parameters that it is."""

    is_data: bool
    trails: tuple[Trail, ...] = ()


_DATA, _FIXED = _State(True), _State(False)


def _merge(is_data: bool, trails: Iterable[Trail]) -> _State:
    # Without this, `w * f(w)` would double the trails each time.
    distinct: dict[tuple[str, axes.Origin, Stop | None], Trail] = {}
    for trail in trails:
        distinct.setdefault((trail.path, trail.origin, trail.ended), trail)
    return _State(is_data, tuple(distinct.values()))


def _long_axes(origin: axes.Origin) -> int:
    return len(axes.source_axes([f for factors in origin for f in factors if f.size > 1]))


class _Follower:
    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self._shapes = shapes
        self.usages = {path: Usage() for path in shapes}

    def program(
        self, program: Program, inputs: Sequence[_State], scopes: tuple[Op, ...]
    ) -> list[_State]:
        states = dict(zip(program.inputs, inputs, strict=True))
        for op in program.ops:
            operands = [states.get(value, _FIXED) for value in op.inputs]
            states.update(zip(op.outputs, self._op(op, operands, scopes), strict=True))
        return [states.get(value, _FIXED) for value in program.outputs]

    def _op(self, op: Op, operands: list[_State], scopes: tuple[Op, ...]) -> list[_State]:
        if op.name in axes.PAIRWISE:
            return [
                _State(state.is_data, tuple(t.through(op, t.origin) for t in state.trails))
                for state in operands
            ]
        if op.bodies and op.operands() is not None:
            return self._nested(op, operands, (*scopes, op))
        is_data = any(state.is_data for state in operands)
        if any(state.trails for state in operands):
            if op.name not in products.PRODUCTS:
                return [self._result(op, operands, v, is_data) for v in op.outputs]
            self._product(op, operands, scopes)
        return [_DATA if is_data else _FIXED] * len(op.outputs)

    def _result(self, op: Op, operands: list[_State], result: Value, is_data: bool) -> _State:
        trails = []
        for index, state in enumerate(operands):
            for trail in state.trails:
                origin = axes.move(op, index, trail.origin, result.shape)
                stop = _stop(op, index, operands, trail, origin)
                if stop is None and origin is not None:
                    trails.append(trail.through(op, origin))
                elif stop is not None and trail.ended is None:
                    self.usages[trail.path].stops.append(stop)
                    if origin is not None and _may_be_a_matrix(stop, operands, origin):
                        trails.append(Trail(trail.path, origin, ended=stop))
        return _merge(is_data, trails)

    def _product(self, op: Op, operands: list[_State], scopes: tuple[Op, ...]) -> None:
        matrices: tuple[list[Trail], list[Trail]] = [], []
        for side in (0, 1):
            for trail in operands[side].trails:
                stops = self.usages[trail.path].stops
                if trail.ended is not None:
                    if operands[1 - side].is_data and trail.ended in stops:
                        stops[stops.index(trail.ended)] = Stop("lost", trail.ended.op)
                elif products.is_matrix(op, side, trail.origin):
                    matrices[side].append(trail)
                else:
                    stops.append(Stop(_elementwise_kind(op, trail), op))
        for side in (0, 1):
            meets_data = operands[1 - side].is_data
            rivals = tuple(trail.path for trail in matrices[1 - side])
            for trail in matrices[side]:
                roles = products.parameter_roles(op, side, trail.origin, self._shapes[trail.path])
                use = Use(op, side, scopes, trail, roles, meets_data, rivals)
                self.usages[trail.path].uses.append(use)

    def _nested(self, op: Op, operands: list[_State], scopes: tuple[Op, ...]) -> list[_State]:
        if isinstance(op, Scan):
            consts, carry, xs = op.split_inputs(operands)
            slices = [
                _State(x.is_data, tuple(t.through(op, t.origin[1:]) for t in x.trails)) for x in xs
            ]
            results = self.program(op.body, [*consts, *self._carried(op, carry), *slices], scopes)
            return self._carried(op, results)
        if op.name == "while":
            tested, read = op.params["cond_nconsts"], op.params["body_nconsts"]
            carry = self._carried(op, operands[tested + read :])
            self.program(op.bodies[0], [*operands[:tested], *carry], scopes)
            results = self.program(op.bodies[1], [*operands[tested:][:read], *carry], scopes)
            return self._carried(op, results)
        if isinstance(op, Call) or op.name == "shard_map":
            inputs = [
                _resized(state, value)
                for state, value in zip(operands, op.bodies[0].inputs, strict=True)
            ]
            results = self.program(op.bodies[0], inputs, scopes)
            return [_resized(state, v) for state, v in zip(results, op.outputs, strict=True)]
        branches = [self.program(body, operands[1:], scopes) for body in op.bodies]
        return [
            _merge(any(s.is_data for s in states), (t for s in states for t in s.trails))
            for states in zip(*branches, strict=True)
        ]

    def _carried(self, op: Op, states: Sequence[_State]) -> list[_State]:
        """What a loop carries or emits changes from step to step, so it is a parameter no more."""
        for trail in (trail for state in states for trail in state.trails):
            if trail.ended is None:
                self.usages[trail.path].stops.append(Stop("lost", op))
        return [_DATA] * len(states)


def _resized(state: _State, value: Value) -> _State:
    """The state of the same array under another shape: inside `shard_map` it is one shard."""
    trails = (
        dataclasses.replace(trail, origin=axes.resize(trail.origin, value.shape))
        for trail in state.trails
    )
    return _State(state.is_data, tuple(trails))


def _stop(
    op: Op, index: int, operands: list[_State], trail: Trail, origin: axes.Origin | None
) -> Stop | None:
    """Why the trail ends at this operation, if it does."""
    if op.name in _SUMMARIES:
        return Stop("summary", op)
    # Indices and conditions choose among a parameter's entries without mixing anything in.
    chooses = op.name in ("gather", "dynamic_slice")
    mixed = (s for i, s in enumerate(operands) if i != index and (op.name, i) != ("select_n", 0))
    meets_data = not chooses and any(state.is_data for state in mixed)
    if origin is None:
        return Stop("lost" if meets_data else "changed", op)
    indexed = op.name == "gather" or (chooses and any(s.is_data for s in operands[1:]))
    if indexed and _long_axes(origin) < 2:
        return Stop("lookup", op)
    if _selects(op, operands):  # Unlike experts that the data chooses, the axis may be any.
        return Stop("changed", op)
    return Stop(_elementwise_kind(op, trail), op) if meets_data else None


def _selects(op: Op, operands: list[_State]) -> bool:
    """Whether it takes several fixed positions along an axis, as `w[:, order]` does."""
    if op.name != "gather" or operands[1].is_data:
        return False
    several = math.prod(op.inputs[1].shape[:-1]) > 1
    return several and bool(op.params["dimension_numbers"].collapsed_slice_dims)


def _may_be_a_matrix(stop: Stop, operands: list[_State], origin: axes.Origin) -> bool:
    """Whether what comes out of the stop could still serve as a layer's weight."""
    if stop.kind == "offset":
        return _long_axes(origin) >= 2 and not any(f.repeats for axis in origin for f in axis)
    return stop.kind == "lookup" and _selects(stop.op, operands)


def _elementwise_kind(op: Op, trail: Trail) -> Literal["offset", "lost"]:
    # A matrix that multiplies activations entry by entry may be a product written out by hand.
    added = op.name in axes.ADDITIVE or op.name in axes.JOINING
    return "offset" if added or _long_axes(trail.origin) < 2 else "lost"
