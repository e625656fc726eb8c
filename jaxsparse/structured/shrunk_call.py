"""Running any call of a model on what `shrink` kept: what it needs, and what it can return."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxsparse.core.layout import Shape
from jaxsparse.core.messages import some
from jaxsparse.core.paths import PyTree, flatten, flatten_with_paths, replace_leaves
from jaxsparse.core.sharding import with_shape
from jaxsparse.ir.program import Value
from jaxsparse.ir.rewritten import count_results, new_versions
from jaxsparse.ir.signature import is_known
from jaxsparse.ir.trace import Skeleton, Traced, is_array
from jaxsparse.structured.liveness import (
    Liveness,
    Part,
    Zeros,
    count_missing,
    is_whole,
    united,
    whole,
)
from jaxsparse.structured.orders import ChannelOrder, Reorderings
from jaxsparse.structured.shrink_plan import (
    LeafCut,
    follow_cuts,
    kept_part,
    leaves_read,
)
from jaxsparse.structured.shrink_report import last_reader
from jaxsparse.structured.slices import channel_flow

_CUT_STATE = "Make the state with `step.cut_state(small, *full_size_args)`."


class State(NamedTuple):
    """An argument that is state, in a traced call.

    Attributes:
        inputs: Its arrays, by path.
        candidates: For each result that could be its new version, the outputs' positions by path.
    """

    inputs: Mapping[str, Value]
    candidates: Sequence[Mapping[str, int]]


class StateArgument:
    """Where a function's state is, and how it has been cut.

    The model's code has to be traced with the state's full shapes, which the small ones do not
    tell. So they are remembered.
    """

    def __init__(self, position: int) -> None:
        self._position = position
        self._cuts: list[Mapping[str, LeafCut]] = []

    def of(self, args: Sequence[Any]) -> PyTree:
        """The state among the arguments that follow the params."""
        if self._position >= len(args):
            raise ValueError(
                f"state={self._position} names args[{self._position}] of fn(params, *args), but "
                f"this call has {len(args)} positional arguments after the params."
            )
        return args[self._position]

    def remember(self, cuts: Mapping[str, LeafCut]) -> None:
        """Notes how a state was cut."""
        self._cuts = [cuts, *(old for old in self._cuts if _full(old) != _full(cuts))]

    def at_full_size(self, call: Any) -> Any:
        """`(args, kwargs)` with the full state's shapes in place of a small state."""
        args, kwargs = call
        leaves = {path: x for path, x in flatten(self.of(args)).items() if is_array(x)}
        shapes = {path: leaf.shape for path, leaf in leaves.items()}
        known = [cuts for cuts in self._cuts if shapes.keys() <= cuts.keys()]
        if not known:
            raise ValueError(f"This function has not cut a state of this structure. {_CUT_STATE}")
        # Other lengths and batch sizes are fine, but the very same shapes say more.
        cuts = min(known, key=lambda c: sum(c[p].small_shape != shapes[p] for p in shapes))
        full = {p: with_shape(x, _full_shape(p, x.shape, cuts[p])) for p, x in leaves.items()}
        before, after = args[: self._position], args[self._position + 1 :]
        return (*before, replace_leaves(self.of(args), full), *after), kwargs

    def find(self, traced: Traced, call: Any) -> State:
        """The state in a call `(args, kwargs)` that was traced `with_updates`."""
        filled = Skeleton.split(call)[1].fill(traced.args)
        inputs = _values(self.of(filled[0]))
        # NNX variables of the state may be updated in place, so make those updates in `filled`.
        outcome = traced.result.fill(map(_Output, range(len(traced.program.outputs))))
        outcome._replace(params={}).write(None, (filled,))
        if updated := _positions(self.of(filled[0])):
            return State(inputs, [updated])
        results = _positions(outcome.result)
        first = next(iter(inputs), "")
        prefixes = [
            name.removesuffix(first)
            for name in results
            if not first or f"/{name}".endswith(f"/{first}")
        ]
        candidates = [
            {path: results[prefix + path] for path in inputs}
            for prefix in prefixes
            if all(prefix + path in results for path in inputs)
        ]
        return State(inputs, candidates)


@dataclasses.dataclass(frozen=True)
class _Output:
    position: int


def _values(tree: PyTree) -> dict[str, Value]:
    return {path: leaf for path, leaf in flatten(tree).items() if isinstance(leaf, Value)}


def _positions(tree: PyTree) -> dict[str, int]:
    pairs = zip(*flatten_with_paths(tree)[:2], strict=True)
    return {path: leaf.position for path, leaf in pairs if isinstance(leaf, _Output)}


def _full(cuts: Mapping[str, LeafCut]) -> dict[str, Shape]:
    return {path: cut.shape for path, cut in cuts.items()}


def _full_shape(path: str, shape: Shape, cut: LeafCut) -> Shape:
    sides = list(zip(shape, cut.small_shape, cut.shape, strict=False))
    if len(shape) != len(cut.shape) or any(n != small != full for n, small, full in sides):
        raise _wrong_shape(path, shape, cut)
    return tuple(n if small == full else full for n, small, full in sides)


def _wrong_shape(path: str, shape: Shape, cut: LeafCut) -> ValueError:
    name = f"The state's {path!r}" if path else "The state"
    return ValueError(f"{name} has shape {shape}, not {cut.small_shape}. {_CUT_STATE}")


class ShrunkCall:
    """One call of a model, traced `with_updates`, on leaves that were cut.

    Args:
        traced: The call, at full size.
        cuts: How each leaf of the params was cut.
        used: The leaves that the call read which they were cut for.
        is_adapted: Whether results may come back cut.
        state: An argument that goes in and comes out cut.

    Attributes:
        live: What is computed.
        held: The part that is given of each leaf of the params and of the state.
        state: How each leaf of the state is cut.
        unchanged: For the outputs that are state which nothing reads any more, their inputs.

    Raises:
        ValueError: What stays is not enough for this call.
    """

    def __init__(
        self,
        traced: Traced,
        cuts: Mapping[str, LeafCut],
        used: frozenset[str],
        is_adapted: bool = False,
        state: State | None = None,
    ) -> None:
        self._traced, self._cuts, self._used, self._is_adapted = traced, cuts, used, is_adapted
        self._flow = channel_flow(traced.program)
        self._outputs = self._flow.program.outputs
        by_value = {value: cuts[path] for path, value in traced.params.items()}
        self._zeros = {value: cut.zeros for value, cut in by_value.items() if cut.zeros}
        self.held = {value: cut.kept for value, cut in by_value.items()}
        self._versions = new_versions(traced, returned=is_adapted)
        self._inputs = state.inputs if state else {}
        self._updates: Mapping[str, int] = {}
        self.unchanged: dict[int, Value] = {}

        wanted: list[Part | None] = list(map(whole, self._outputs))
        for position, path in self._versions.items():
            wanted[position] = cuts[path].kept
        self.live = self._with_state(wanted, state) if state else self._liveness(wanted)
        self._require_enough(self.live)
        orders = self._orders()
        self.state = {
            path: LeafCut(value.shape, self.held[value], order=orders.get(_state_name(path)))
            for path, value in self._inputs.items()
        }

    def check_state(self, given: Mapping[Value, Any]) -> None:
        """Refuses a state that was cut otherwise than this call would cut it."""
        for path, value in self._inputs.items():
            if (shape := getattr(given[value], "shape", ())) != self.state[path].small_shape:
                raise _wrong_shape(path, shape, self.state[path])

    def _results(self) -> list[int]:
        """The positions of the results that replace no leaf and no state."""
        taken = {*self._versions, *self._updates.values()}
        return [k for k in range(count_results(self._traced)) if k not in taken]

    def _liveness(self, wanted: Sequence[Part | None]) -> Liveness:
        """What is live. If need be, activations are returned without the removed channels."""
        live = Liveness(self._flow, self._zeros, wanted)
        if not (self._is_adapted and self._lacking(live)):
            return live
        left = follow_cuts(self._flow, self.held, Zeros(self._flow, self._zeros))
        cut = {k: left[self._outputs[k]] for k in self._results()}
        return Liveness(self._flow, self._zeros, [cut.get(k, w) for k, w in enumerate(wanted)])

    def _with_state(self, wanted: list[Part | None], state: State) -> Liveness:
        """Settles the part of each leaf of the state, which is the same going in and coming out."""
        written = follow_cuts(self._flow, self.held)
        self._updates = self._new_version(state, written)
        for position in self._updates.values():
            wanted[position] = None
        dense, live = Liveness(self._flow, {}, wanted), self._liveness(wanted)
        parts, dead = {}, set()
        for path, value in state.inputs.items():
            new = self._outputs[self._updates[path]] if path in self._updates else value
            parts[value] = kept_part(value, dense, live) if new is value else written[new]
            if value in dense.needed and value not in live.needed:
                dead.add(value)
        stubs = {value: kept_part(value, dense, live) for value in dead}
        while True:
            self.held |= parts | {value: stubs[value] for value in dead}
            for path, position in self._updates.items():
                value = state.inputs[path]
                wanted[position] = None if value in dead else parts[value]
            live = self._liveness(wanted)
            # The next call needs of the new state what this one needs of the old.
            wider = {v: united(parts[v], live.needed.get(v, parts[v])) for v in parts}
            if dead.isdisjoint(live.needed) and all(wider[v] is parts[v] for v in parts):
                break
            parts, dead = wider, dead.difference(live.needed)
        updated = {position: state.inputs[path] for path, position in self._updates.items()}
        self.unchanged = {position: v for position, v in updated.items() if v in dead}
        return live

    def _new_version(self, state: State, written: Mapping[Value, Part]) -> Mapping[str, int]:
        """The result that has the state's shapes, follows from it and is cut, or most nearly."""

        def pairs(candidate: Mapping[str, int]) -> list[tuple[Value, Value]]:
            return [(state.inputs[path], self._outputs[k]) for path, k in candidate.items()]

        def fits(old: Value, new: Value) -> bool:
            # A cache may grow, but not along its channels.
            sides = zip(old.shape, new.shape, written[new], strict=False)
            return old.ndim == new.ndim and all(a == b or cut is None for a, b, cut in sides)

        def likeness(candidate: Mapping[str, int]) -> tuple[int, ...]:
            same = sum(old.shape == new.shape for old, new in pairs(candidate))
            following = sum(new in later for _, new in pairs(candidate))
            return same, following, sum(not is_whole(written[new]) for _, new in pairs(candidate))

        later = self._flow.descendants(state.inputs.values())
        fitting = [c for c in state.candidates if all(fits(*pair) for pair in pairs(c))]
        return max(reversed(fitting), key=likeness, default={})

    def _lacking(self, live: Liveness) -> tuple[str, int] | None:
        """A leaf of which removed entries are needed, and the axis that lacks most."""
        for path, value in self._traced.params.items():
            missing = list(map(count_missing, live.needed.get(value, ()), self.held[value]))
            if any(missing):
                return path, missing.index(max(missing))
        return None

    def _require_enough(self, live: Liveness) -> None:
        if lacking := self._lacking(live):
            path, axis = lacking
            raise ValueError(
                f"This call needs entries of {path!r} that shrink removed, as the call that it was "
                f"shown did not use them: {last_reader(live, self._traced.params[path], axis)}. "
                f"Shrink a function that makes both calls. {self._hint()}"
            )

    @property
    def _is_symbolic(self) -> bool:
        return not all(is_known(*value.shape) for value in self._traced.args)

    def _hint(self) -> str:
        if self._is_symbolic:
            return "If this one merges a symbolic size and channels into one axis, fix that size."
        if self._is_adapted:
            return "" if self._inputs else "If it takes a cache, name that with adapt(fn, state=)."
        return (
            "If this one returns activations or new state, such as batch statistics, use "
            "small_fn.adapt(fn), and return state under the paths that it has in the params."
        )

    def _orders(self) -> Mapping[str, ChannelOrder]:
        """Each reordered leaf's order. Refuses a call that could tell that channels have moved."""
        read = leaves_read(self._traced, self._flow)
        given = {p: cut.order for p, cut in self._cuts.items() if cut.order and p in read}
        if not given:
            return {}
        if self._is_symbolic:  # Positions along a symbolic axis cannot be listed.
            orders, is_safe = given, read <= self._used
        else:
            orders = self._reorderings(given).matching(given)
            is_safe = given == {p: o for p, o in orders.items() if p in self._traced.params}
        if not is_safe:
            raise ValueError(
                "shrink has reordered channels within each scanned layer, group or expert of "
                f"{some(given)}, and this call ties them to other arrays than the call that it was "
                "shown. Shrink this call itself."
            )
        return orders

    def _reorderings(self, paths: Iterable[str]) -> Reorderings:
        """Those of a program in which the state counts among the params."""
        state = {_state_name(path): value for path, value in self._inputs.items()}
        args = tuple(value for value in self._traced.args if value not in state.values())
        traced = dataclasses.replace(
            self._traced, params={**self._traced.params, **state}, args=args
        )
        versions = self._versions | {k: _state_name(path) for path, k in self._updates.items()}
        cut = [k for k in self._results() if not is_whole(self.live.wanted[k])]
        # Dropout is as good in one order as in another.
        return Reorderings(traced, self._flow, paths, versions, noise=False, movable=cut)


def _state_name(path: str) -> str:
    return f"{path}, of the state"
