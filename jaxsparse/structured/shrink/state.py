"""An argument, such as a KV cache, that goes into a shrunk model and comes out of it cut."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxsparse.core.layout import Shape
from jaxsparse.core.paths import PyTree, flatten, flatten_with_paths, replace_leaves
from jaxsparse.core.sharding import with_shape
from jaxsparse.ir.program import Value
from jaxsparse.ir.rewritten import state_argument
from jaxsparse.ir.trace import Skeleton, Traced, is_array
from jaxsparse.structured.shrink.plan import LeafCut

_CUT_STATE = "Make the state with `step.cut_state(small, *full_size_args)`."


class State(NamedTuple):
    """An argument that is state, in a traced call.

    Attributes:
        inputs: Its arrays, by path.
        candidates: For each result that could be its new version, the outputs' positions by path.
    """

    inputs: Mapping[str, Value]
    candidates: Sequence[Mapping[str, int]]


@dataclasses.dataclass(frozen=True)
class _Output:
    """Stands for an output of the program, in a tree like the function's result."""

    position: int


class StateArgument:
    """Where a function's state is, and how it has been cut.

    The model's code has to be traced with the state's full shapes, which the small ones do not
    tell. So they are remembered.
    """

    def __init__(self, position: int) -> None:
        self._position = position
        self._known_cuts: list[Mapping[str, LeafCut]] = []

    def remember(self, cuts: Mapping[str, LeafCut]) -> None:
        """Notes how a state was cut."""
        others = [old for old in self._known_cuts if _full_shapes(old) != _full_shapes(cuts)]
        self._known_cuts = [cuts, *others]

    def at_full_size(self, call: Any) -> Any:
        """`(args, kwargs)` with the full state's shapes in place of a small state."""
        args, kwargs = call
        state = state_argument(args, self._position)
        leaves = {path: leaf for path, leaf in flatten(state).items() if is_array(leaf)}
        cuts = self._closest_cuts(leaves)
        full = {}
        for path, leaf in leaves.items():
            full[path] = with_shape(leaf, _full_shape(path, leaf.shape, cuts[path]))
        full_args = list(args)
        full_args[self._position] = replace_leaves(state, full)
        return tuple(full_args), kwargs

    def _closest_cuts(self, leaves: Mapping[str, Any]) -> Mapping[str, LeafCut]:
        """Other lengths and batch sizes are fine, but the very same shapes say more."""

        def count_different(cuts: Mapping[str, LeafCut]) -> int:
            return sum(cuts[path].small_shape != leaf.shape for path, leaf in leaves.items())

        fitting = [cuts for cuts in self._known_cuts if leaves.keys() <= cuts.keys()]
        if not fitting:
            raise ValueError(f"This function has not cut a state of this structure. {_CUT_STATE}")
        return min(fitting, key=count_different)

    def find(self, traced: Traced, call: Any) -> State:
        """The state in a call `(args, kwargs)` that was traced `with_updates`."""
        _, skeleton = Skeleton.split(call)
        args, kwargs = skeleton.fill(traced.args)
        state = state_argument(args, self._position)
        inputs = {path: leaf for path, leaf in flatten(state).items() if isinstance(leaf, Value)}

        outputs = [_Output(position) for position in range(len(traced.program.outputs))]
        outcome = traced.result.fill(outputs)
        # NNX variables of the state may be updated in place, so make those updates in `state`.
        outcome._replace(params={}).write(None, ((args, kwargs),))
        updated = _output_positions(state)
        if updated:
            return State(inputs, [updated])
        return State(inputs, _subtrees_like(list(inputs), _output_positions(outcome.result)))


def wrong_state_shape(path: str, shape: Shape, cut: LeafCut) -> ValueError:
    """The error for a leaf of the state that was not cut so."""
    name = f"The state's {path!r}" if path else "The state"
    return ValueError(f"{name} has shape {shape}, not {cut.small_shape}. {_CUT_STATE}")


def _output_positions(tree: PyTree) -> dict[str, int]:
    paths, leaves, _ = flatten_with_paths(tree)
    pairs = zip(paths, leaves, strict=True)
    return {path: leaf.position for path, leaf in pairs if isinstance(leaf, _Output)}


def _subtrees_like(paths: Sequence[str], results: Mapping[str, int]) -> list[dict[str, int]]:
    """The parts of the result that have all these paths, with the position of each."""
    first = paths[0] if paths else ""
    subtrees = []
    for name in results:
        if first and not f"/{name}".endswith(f"/{first}"):
            continue
        prefix = name.removesuffix(first)
        if all(prefix + path in results for path in paths):
            subtrees.append({path: results[prefix + path] for path in paths})
    return subtrees


def _full_shapes(cuts: Mapping[str, LeafCut]) -> dict[str, Shape]:
    return {path: cut.shape for path, cut in cuts.items()}


def _full_shape(path: str, shape: Shape, cut: LeafCut) -> Shape:
    """The shape of a small leaf before it was cut. An axis that is not cut may have any size."""
    if len(shape) != len(cut.shape):
        raise wrong_state_shape(path, shape, cut)
    sizes = []
    for given, small, full in zip(shape, cut.small_shape, cut.shape, strict=True):
        if small == full:
            sizes.append(given)
        elif given == small:
            sizes.append(full)
        else:
            raise wrong_state_shape(path, shape, cut)
    return tuple(sizes)
