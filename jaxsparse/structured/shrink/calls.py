"""Running any call of a model on what `shrink` kept: what it needs, and what it can return."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxsparse.core.messages import some
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.program import Value
from jaxsparse.ir.rewritten import count_results, new_versions
from jaxsparse.ir.signature import is_known
from jaxsparse.structured.orders import ChannelOrder, Reorderings
from jaxsparse.structured.shrink.liveness import Liveness, Zeros
from jaxsparse.structured.shrink.parts import Part, count_missing, is_whole, united, whole
from jaxsparse.structured.shrink.plan import LeafCut, follow_cuts, kept_part, leaves_read
from jaxsparse.structured.shrink.report import last_reader
from jaxsparse.structured.shrink.state import State, wrong_state_shape


class ShrunkCall:
    """One call of a model, traced `with_updates`, on leaves that were cut.

    Args:
        model: The call, at full size.
        cuts: How each leaf of the params was cut.
        used: The leaves that the call read which they were cut for.
        is_adapted: Whether results may come back cut.
        state: An argument that goes in and comes out cut.

    Attributes:
        live: What is computed.
        held: The part that is given of each leaf of the params and of the state.
        state_cuts: How each leaf of the state is cut.
        unchanged: For the outputs that are state which nothing reads any more, their inputs.

    Raises:
        ValueError: What stays is not enough for this call.
    """

    def __init__(
        self,
        model: AnalysedModel,
        cuts: Mapping[str, LeafCut],
        used: frozenset[str],
        is_adapted: bool = False,
        state: State | None = None,
    ) -> None:
        self._traced = model.traced
        self._cuts = cuts
        self._used = used
        self._is_adapted = is_adapted
        self._flow = model.channels.flow
        self._outputs = self._flow.program.outputs
        self._leaf_updates = new_versions(model.traced, returned=is_adapted)
        self._state_inputs = state.inputs if state else {}
        self._state_updates: Mapping[str, int] = {}
        self.unchanged: dict[int, Value] = {}

        self.held = {}
        self._zeros = {}
        for path, value in model.params.items():
            self.held[value] = cuts[path].kept
            if cuts[path].zeros:
                self._zeros[value] = cuts[path].zeros

        wanted: list[Part | None] = [whole(value) for value in self._outputs]
        for position, path in self._leaf_updates.items():
            wanted[position] = cuts[path].kept
        self.live = self._liveness_with_state(wanted, state) if state else self._liveness(wanted)
        self._require_enough()

        orders = self._orders()
        self.state_cuts = {}
        for path, value in self._state_inputs.items():
            order = orders.get(_state_name(path))
            self.state_cuts[path] = LeafCut(value.shape, self.held[value], order=order)

    def check_state(self, given: Mapping[Value, Any]) -> None:
        """Refuses a state that was cut otherwise than this call would cut it."""
        for path, value in self._state_inputs.items():
            shape = getattr(given[value], "shape", ())
            if shape != self.state_cuts[path].small_shape:
                raise wrong_state_shape(path, shape, self.state_cuts[path])

    def _plain_results(self) -> list[int]:
        """The positions of the results that replace no leaf and no state."""
        updates = {*self._leaf_updates, *self._state_updates.values()}
        return [k for k in range(count_results(self._traced)) if k not in updates]

    def _liveness(self, wanted: Sequence[Part | None]) -> Liveness:
        """What is live. If need be, activations are returned without the removed channels."""
        live = Liveness(self._flow, self._zeros, wanted)
        if not self._is_adapted or self._first_lacking(live) is None:
            return live
        remaining = follow_cuts(self._flow, self.held, Zeros(self._flow, self._zeros))
        narrower = list(wanted)
        for position in self._plain_results():
            narrower[position] = remaining[self._outputs[position]]
        return Liveness(self._flow, self._zeros, narrower)

    def _liveness_with_state(self, wanted: list[Part | None], state: State) -> Liveness:
        """Settles the part of each leaf of the state, which is the same going in and coming out."""
        written = follow_cuts(self._flow, self.held)
        self._state_updates = self._find_new_state(state, written)
        for position in self._state_updates.values():
            wanted[position] = None
        dense = Liveness(self._flow, {}, wanted)
        live = self._liveness(wanted)

        parts = {}
        dead = {}  # The leaves that only removed channels read, with the one entry that stays.
        for path, value in state.inputs.items():
            new = self._outputs[self._state_updates[path]] if path in self._state_updates else value
            parts[value] = kept_part(value, dense, live) if new is value else written[new]
            if value in dense.needed and value not in live.needed:
                dead[value] = kept_part(value, dense, live)

        # The next call needs of the new state what this one needs of the old.
        has_grown = True
        while has_grown:
            self.held |= parts | dead
            for path, position in self._state_updates.items():
                value = state.inputs[path]
                wanted[position] = None if value in dead else parts[value]
            live = self._liveness(wanted)
            has_grown = False
            for value, part in parts.items():
                if value in live.needed:
                    parts[value] = united(part, live.needed[value])
                    has_grown |= parts[value] is not part or value in dead
                    dead.pop(value, None)

        for path, position in self._state_updates.items():
            if state.inputs[path] in dead:
                self.unchanged[position] = state.inputs[path]
        return live

    def _find_new_state(self, state: State, written: Mapping[Value, Part]) -> Mapping[str, int]:
        """The result that has the state's shapes, follows from it and is cut, or most nearly."""
        descendants = self._flow.descendants(state.inputs.values())
        best: Mapping[str, int] = {}
        best_likeness = (0, 0, 0)
        for candidate in state.candidates:
            pairs = [(state.inputs[path], self._outputs[k]) for path, k in candidate.items()]
            if not all(_can_replace(old, new, written[new]) for old, new in pairs):
                continue
            likeness = (
                sum(old.shape == new.shape for old, new in pairs),
                sum(new in descendants for _, new in pairs),
                sum(not is_whole(written[new]) for _, new in pairs),
            )
            if likeness >= best_likeness:
                best = candidate
                best_likeness = likeness
        return best

    def _first_lacking(self, live: Liveness) -> tuple[str, int] | None:
        """A leaf of which removed entries are needed, and the axis that lacks most."""
        for path, value in self._traced.params.items():
            missing = list(map(count_missing, live.needed.get(value, ()), self.held[value]))
            if any(missing):
                return path, missing.index(max(missing))
        return None

    def _require_enough(self) -> None:
        lacking = self._first_lacking(self.live)
        if lacking is None:
            return
        path, axis = lacking
        reader = last_reader(self.live, self._traced.params[path], axis)
        raise ValueError(
            f"This call needs entries of {path!r} that shrink removed, as the call that it was "
            f"shown did not use them: {reader}. Shrink a function that makes both calls. "
            + self._hint()
        )

    @property
    def _is_symbolic(self) -> bool:
        return not all(is_known(*value.shape) for value in self._traced.args)

    def _hint(self) -> str:
        if any("jax2onnx" in op.source for op in self._traced.program.walk()):
            return "To export with jax2onnx, give it small_fn.freeze(small, *args)."
        if self._is_symbolic:
            return "If this one merges a symbolic size and channels into one axis, fix that size."
        if not self._is_adapted:
            return (
                "If this one returns activations or new state, such as batch statistics, use "
                "small_fn.adapt(fn), and return state under the paths that it has in the params."
            )
        if not self._state_inputs:
            return "If it takes a cache, name that with adapt(fn, state=)."
        return ""

    def _orders(self) -> Mapping[str, ChannelOrder]:
        """Each reordered leaf's order. Refuses a call that could tell that channels have moved."""
        read = leaves_read(self._traced, self._flow)
        given = {path: cut.order for path, cut in self._cuts.items() if cut.order and path in read}
        if not given:
            return {}
        if self._is_symbolic:  # Positions along a symbolic axis cannot be listed.
            orders = given
            is_safe = read <= self._used
        else:
            orders = self._reorderings(given).matching(given)
            of_params = {path: order for path, order in orders.items() if path in self._cuts}
            is_safe = of_params == given
        if not is_safe:
            raise ValueError(
                "shrink has reordered channels within each scanned layer, group or expert of "
                f"{some(given)}, and this call ties them to other arrays than the call that it was "
                "shown. Shrink this call itself."
            )
        return orders

    def _reorderings(self, paths: Iterable[str]) -> Reorderings:
        """Those of a program in which the state counts among the params."""
        state = {_state_name(path): value for path, value in self._state_inputs.items()}
        params = {**self._traced.params, **state}
        args = tuple(value for value in self._traced.args if value not in state.values())
        traced = dataclasses.replace(self._traced, params=params, args=args)

        updates = dict(self._leaf_updates)
        for path, position in self._state_updates.items():
            updates[position] = _state_name(path)
        cut_results = [k for k in self._plain_results() if not is_whole(self.live.wanted[k])]
        # Dropout is as good in one order as in another.
        return Reorderings(traced, self._flow, paths, updates, noise=False, movable=cut_results)


def _can_replace(old: Value, new: Value, written: Part) -> bool:
    """Whether an output can be the next version of some state. It may grow, but not in channels."""
    if old.ndim != new.ndim:
        return False
    axes = zip(old.shape, new.shape, written, strict=True)
    return all(before == after or flags is None for before, after, flags in axes)


def _state_name(path: str) -> str:
    return f"{path}, of the state"
