"""The function that `shrink` returns."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxsparse.core.paths import PyTree, map_leaves, replace_leaves
from jaxsparse.core.sharding import with_shape
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.rewritten import Adaptation, Rewritten, trace_call
from jaxsparse.ir.trace import Skeleton, Traced, is_array
from jaxsparse.masks.apply import Masks, require_fit
from jaxsparse.masks.packing import PackedMask, pack, unpack
from jaxsparse.structured.shrink.calls import ShrunkCall
from jaxsparse.structured.shrink.partial_array import PartialArray
from jaxsparse.structured.shrink.parts import whole
from jaxsparse.structured.shrink.plan import ShrinkPlan
from jaxsparse.structured.shrink.program import run_shrunk
from jaxsparse.structured.shrink.state import StateArgument


class Shrunk(Rewritten):
    """A model without its dead channels, called as `small_fn(small_params, *args)`.

    It takes any arguments that the original takes, and works under `jit`, `grad`, `vmap` and
    `jax.export`; jax2onnx needs `freeze` first. NNX variables that the original updates in place
    are updated in place.

    After several rounds of `shrink`, `report`, `kept` and `cut` describe the last: they start from
    the params that it was given.

    Attributes:
        masks: The masks, cut like the weights, of the leaves that still hold pruned entries. Give
            them to `sparsify` in fine-tuning.
        report: The shapes before and after, and what stood in the way.

    Example:
        >>> fn = lambda p, x: jnp.tanh(x @ p["up"]) @ p["down"]
        >>> params = {"up": jnp.ones((2, 3)), "down": jnp.ones((3, 1))}
        >>> masks = {"down": jnp.array([[True], [False], [True]])}
        >>> small_fn, small = js.shrink(fn, params, masks, jnp.ones((5, 2)))
        >>> rows, columns = small_fn.kept["up"]
        >>> columns.tolist()
        [0, 2]
    """

    _removes_channels = True

    def __init__(
        self, fn: Callable[..., Any], plan: ShrinkPlan, masks: Masks, earlier: Sequence[Rewritten]
    ) -> None:
        shapes = {path: cut.small_shape for path, cut in plan.cuts.items()}
        super().__init__(fn, shapes, earlier)
        self._plan = plan
        self.masks = masks
        self.report = plan.report

    @functools.cached_property
    def kept(self) -> dict[str, tuple[np.ndarray, ...]]:
        """For each leaf, the indices that stay along each of its axes.

        Where each layer of a `scan` or each expert keeps its own channels, an axis has a row for
        each. The input axis of a grouped convolution's kernel may have a row for each output.
        """
        return {path: cut.indices() for path, cut in self._plan.cuts.items()}

    def cut(self, tree: PyTree) -> PyTree:
        """Cuts and masks a tree like the params that were shrunk, or one that holds such trees.

        So it takes a moving average, an optimizer's state or a whole train state. An array belongs
        to the leaf in whose path its own ends, with or without the collection (`params`). Counts
        and random keys stay as they are.

        Example:
            >>> fn, x = lambda p, x: jnp.tanh(x @ p["up"]) @ p["down"], jnp.ones((5, 2))
            >>> params = {"up": jnp.ones((2, 8)), "down": jnp.ones((8, 1))}
            >>> masks = js.channel_masks(fn, params, x, sparsity=0.75)
            >>> small_fn, small = js.shrink(fn, params, masks, x)
            >>> small_fn.cut(optax.adam(1e-3).init(params))[0].mu["up"].shape
            (2, 2)
        """

        def cut_leaf(path: str, leaf: Any) -> Any:
            if isinstance(leaf, PackedMask):
                return pack(cut_leaf(path, unpack(leaf)), leaf.axis)
            if not is_array(leaf):
                return leaf
            if path not in self._plan.cuts and _is_count_or_key(leaf):
                return leaf
            return self._plan.cut(self._owner(path, leaf), leaf)

        return map_leaves(cut_leaf, tree, lambda node: isinstance(node, PackedMask))

    def _owner(self, path: str, leaf: Any) -> str:
        """The leaf of the params that an array of another tree belongs to."""
        cuts = self._plan.cuts
        if path in cuts and cuts[path].shape == leaf.shape:
            return path
        owners = self._leaves_ending(path)
        if path in cuts or not owners:
            full = {name: np.broadcast_to(0, cut.shape) for name, cut in cuts.items()}
            require_fit({path: leaf}, full, what="array")
            return path
        fitting = [owner for owner in owners if cuts[owner].shape == leaf.shape]
        if not fitting:
            raise ValueError(
                f"{path!r} has shape {leaf.shape}, but {owners[0]!r} had shape "
                f"{cuts[owners[0]].shape}. A state that is not laid out like the full "
                "weights, as Adafactor's is not, cannot be cut: initialise it on the small params."
            )
        if len(fitting) > 1:
            raise ValueError(
                f"{path!r} could belong to {fitting[0]!r} or to {fitting[1]!r}. Put the tree under "
                "the name of its collection."
            )
        return fitting[0]

    def _leaves_ending(self, path: str) -> list[str]:
        """The leaves that the longest possible ending of a path names."""
        segments = path.split("/")
        for start in range(len(segments)):
            ending = "/".join(segments[start:])
            if ending in self._plan.cuts:
                return [ending]
            if ending in self._leaves_by_inner_path:
                return self._leaves_by_inner_path[ending]
        return []

    @functools.cached_property
    def _leaves_by_inner_path(self) -> dict[str, list[str]]:
        """The leaves by their path inside their collection."""
        found: dict[str, list[str]] = {}
        for path in self._plan.cuts:
            _, _, inner_path = path.partition("/")
            if inner_path:
                found.setdefault(inner_path, []).append(path)
        return found

    def _wrap(self, fn: Callable[..., Any], adaptation: Adaptation | None) -> None:
        super()._wrap(fn, adaptation)
        self._state = None
        if adaptation is not None and adaptation.state is not None:
            self._state = StateArgument(adaptation.state)

    def _dense(self, params: PyTree) -> tuple[PyTree, Masks]:
        return params, self.masks

    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        cuts = self._plan.cuts
        full = {path: with_shape(weight, cuts[path].shape) for path, weight in weights.items()}
        return replace_leaves(params, full)

    def _cut_state(self, state: PyTree, original: PyTree, call: Any) -> PyTree:
        assert self._state is not None
        traced = trace_call(self._pure_fn, original, call)
        cuts = self._shrunk_call(traced, call).state_cuts
        self._state.remember(cuts)
        return map_leaves(lambda path, x: cuts[path].apply(x) if path in cuts else x, state)

    def _run(
        self, original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        full_call = self._state.at_full_size(call) if self._state else call
        traced = trace_call(self._pure_fn, original, full_call)
        shrunk = self._shrunk_call(traced, full_call)

        data, _ = Skeleton.split(call)
        arrays = [weights[path] for path in traced.params] + data
        given = dict(zip(traced.program.inputs, arrays, strict=True))
        shrunk.check_state(given)
        inputs = []
        for value, array in given.items():
            inputs.append(PartialArray(array, shrunk.held.get(value, whole(value))))
        outputs = run_shrunk(shrunk.live, inputs)
        for position, value in shrunk.unchanged.items():
            outputs[position] = given[value]
        return outputs, traced.result

    def _shrunk_call(self, traced: Traced, call: Any) -> ShrunkCall:
        state = self._state.find(traced, call) if self._state else None
        is_adapted = self._adaptation is not None
        model = AnalysedModel(traced)
        return ShrunkCall(model, self._plan.cuts, self._plan.used, is_adapted, state)


def _is_count_or_key(leaf: Any) -> bool:
    """Whether an array is a number or a random key, of which an optimizer may hold any."""
    return leaf.shape == () or (leaf.shape == (2,) and leaf.dtype == np.uint32)
