"""Removing the channels that masks have made dead from a program and from its parameters."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_integer
from jaxsparse.core.nnx_state import with_updates
from jaxsparse.core.paths import PyTree, flatten, map_leaves, replace_leaves
from jaxsparse.core.sharding import place_like, with_shape
from jaxsparse.ir.rewritten import Rewritten, trace_call
from jaxsparse.ir.trace import Skeleton, Traced, is_array
from jaxsparse.masks.apply import Masks, require_fit, validate_masks
from jaxsparse.masks.packing import PackedMask, pack, unpack
from jaxsparse.structured.direct_call import first_difference
from jaxsparse.structured.liveness import whole
from jaxsparse.structured.obstacles import require_concrete, warn
from jaxsparse.structured.shardings import misfit_axes
from jaxsparse.structured.shrink_plan import ShrinkPlan, make_plan
from jaxsparse.structured.shrink_program import PartialArray, run_shrunk
from jaxsparse.structured.shrunk_call import ShrunkCall, StateArgument


def shrink(
    fn: Callable[..., Any], params: PyTree, masks: Mapping[str, Any], *args: Any
) -> tuple["Shrunk", PyTree]:
    """Removes dead channels from a model's program and from its parameters.

    A channel is dead if every consumer multiplies it by a masked weight, or if the masks make it
    zero. It is not computed, and the weights that only feed it are cut away. An operation that
    mixes channels, or is not known, keeps its inputs whole. So for finite activations
    `small_fn(small_params, *args)` equals `fn(apply_masks(params, masks), *args)` up to rounding.

    Args:
        fn: The model, as `fn(params, *args)`.
        params: All its variables, batch statistics too. From `jax.ShapeDtypeStruct`s come the
            small shapes alone, which is enough to restore a small checkpoint into.
        masks: Any masks. Those of `channel_masks` leave the most to remove.
        *args: Example arguments. Only their shapes and dtypes matter.

    Returns:
        `small_fn`, a `Shrunk`, and `small_params`, a tree like `params` with smaller leaves.

    Warns:
        RewriteWarning: Nothing could be removed, although something is masked. Or
            `fn(small_params, *args)` itself would run, but compute something else than `small_fn`.
            Or a sharded axis no longer divides among its devices.

    Example:
        >>> fn = lambda p, x: jnp.tanh(x @ p["up"] + p["bias"]) @ p["down"]
        >>> params = {"up": jnp.ones((2, 3)), "bias": jnp.ones(3), "down": jnp.ones((3, 1))}
        >>> masks = {"down": jnp.array([[True], [False], [True]])}
        >>> small_fn, small = js.shrink(fn, params, masks, jnp.ones((5, 2)))
        >>> jax.tree.map(jnp.shape, small)
        {'bias': (2,), 'down': (2, 1), 'up': (2, 2)}
        >>> small_fn(small, jnp.ones((7, 2))).shape
        (7, 1)
    """
    validate_masks(masks, params)
    require_concrete(masks, "masks", "shrink")
    traced = trace_call(with_updates(fn), params, *args)
    plan, live = make_plan(traced, {path: np.asarray(unpack(m)) for path, m in masks.items()})
    leaves = flatten(params)
    small = {path: plan.cut(path, leaves[path]) for path in traced.params}
    small_fn, small_params = (
        Shrunk(fn, plan, placed(plan.masks, small)),
        replace_leaves(params, small),
    )
    if plan.report.size_after < plan.report.size_before:
        if difference := first_difference(live, with_updates(fn), small_params, args):
            warn(
                "Run the small model only through small_fn. Its own code would accept the small "
                "params too, and compute something else.",
                [difference],
            )
    elif plan.report.obstacles and plan.masks:
        warn("shrink removed nothing.", plan.report.obstacles)
    elif plan.masks:
        summary = "shrink removed nothing, as the masks leave no whole channel dead. "
        warn(summary + "js.channel_masks makes masks that do.", ())
    if replicated := _no_longer_split(leaves, small):
        warn(
            "Some small weights no longer divide among their devices, so each device holds and "
            "computes all of that axis. Prune with a `multiple_of` that the mesh divides.",
            replicated,
        )
    return small_fn, small_params


def _no_longer_split(leaves: Mapping[str, Any], small: Mapping[str, Any]) -> list[str]:
    shardings = {path: getattr(leaves[path], "sharding", None) for path in small}
    return [
        f"{path} has shape {small[path].shape}, and was split as {sharding.spec}"
        for path, sharding in shardings.items()
        if isinstance(sharding, jax.NamedSharding) and misfit_axes(sharding, small[path].shape)
    ]


def placed(masks: Mapping[str, np.ndarray], leaves: Mapping[str, Any]) -> Masks:
    """Masks on the devices of their leaves."""
    return {path: jnp.asarray(place_like(mask, leaves[path])) for path, mask in masks.items()}


class Shrunk(Rewritten):
    """A model without its dead channels, called as `small_fn(small_params, *args)`.

    It takes any arguments that the original takes, and works under `jit`, `grad`, `vmap` and
    `jax.export`. NNX variables that the original updates in place are updated in place.

    Attributes:
        masks: The masks, cut like the weights, of the leaves that still hold pruned entries. Give
            them to `sparsify` in fine-tuning.
        report: The shapes before and after, and what stood in the way.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        plan: ShrinkPlan,
        masks: Masks,
        *,
        cuts_state: bool = False,
        state: int | None = None,
    ) -> None:
        super().__init__(fn, {path: cut.small_shape for path, cut in plan.cuts.items()})
        self._plan, self._is_adapted = plan, cuts_state
        self._state = None if state is None else StateArgument(state)
        self.masks, self.report = masks, plan.report

    @functools.cached_property
    def kept(self) -> dict[str, tuple[np.ndarray, ...]]:
        """For each leaf, the indices that stay along each of its axes.

        Where each layer of a `scan` or each expert keeps its own channels, an axis has a row for
        each. The input axis of a grouped convolution's kernel may have a row for each output.
        """
        return {path: cut.indices() for path, cut in self._plan.cuts.items()}

    def adapt(self, fn: Callable[..., Any], *, state: int | None = None) -> "Shrunk":
        """Makes another function of the full model run on the same small params.

        This is how to fine-tune in training mode. A result that is a new version of a leaf, as
        updated batch statistics are, comes back cut like that leaf. It is known by having the
        leaf's shape and a path that ends in the leaf's path. An intermediate activation comes back
        without the removed channels, unless the masks make those zero: then it keeps its shape.

        Args:
            fn: A function `fn(params, *args)` of the full model.
            state: The position in `args` of state, such as a KV cache, that goes in and comes out
                small. `cut_state` makes it. Its new version is the result of the same structure.
        """
        state = None if state is None else check_integer("state", state, least=0)
        return Shrunk(fn, self._plan, self.masks, cuts_state=True, state=state)

    def cut_state(self, params: PyTree, *args: Any, **kwargs: Any) -> PyTree:
        """The argument that `adapt(fn, state=)` named, cut for the small model.

        Call it before the function itself, which learns the state's full shapes from it.

        Args:
            params: The small params.
            *args: The arguments of one call, with the state at its full size. They may be
                `jax.ShapeDtypeStruct`s, and then so is the result.
            **kwargs: Its keyword arguments.
        """
        if self._state is None:
            raise ValueError(
                "This function has no state to cut. Say which argument it is, as in "
                "`step = small_fn.adapt(decode, state=1)`, and call `step.cut_state`."
            )
        weights = self._checked_weights(params)
        state, call = self._state.of(args), (args, kwargs)
        fn = with_updates(lambda params, both: self._fn(params, *both[0], **both[1]))
        traced = trace_call(fn, self._original(params, weights), call)
        cuts = self._call(traced, call).state
        self._state.remember(cuts)
        return map_leaves(lambda path, x: cuts[path].apply(x) if path in cuts else x, state)

    def cut(self, tree: PyTree) -> PyTree:
        """Cuts and masks a tree like the full params, or one that holds such trees.

        So it takes a moving average, an optimizer's state or a whole train state. An array belongs
        to the leaf in whose path its own ends, with or without the collection (`params`). Counts
        and random keys stay as they are.
        """

        def cut_leaf(path: str, leaf: Any) -> Any:
            if isinstance(leaf, PackedMask):
                return pack(cut_leaf(path, unpack(leaf)), leaf.axis)
            if not is_array(leaf) or (path not in self._plan.cuts and _is_bookkeeping(leaf)):
                return leaf
            return self._plan.cut(self._owner(path, leaf), leaf)

        return map_leaves(cut_leaf, tree, lambda node: isinstance(node, PackedMask))

    def _owner(self, path: str, leaf: Any) -> str:
        """The leaf of the params that an array of another tree belongs to."""
        names = path.split("/")
        ends = ["/".join(names[start:]) for start in range(len(names))]
        owners = next((self._by_ending[end] for end in ends if end in self._by_ending), [])
        fitting = [owner for owner in owners if self._plan.cuts[owner].shape == leaf.shape]
        if path in self._plan.cuts or not owners:
            full = {p: np.broadcast_to(0, cut.shape) for p, cut in self._plan.cuts.items()}
            require_fit({path: leaf}, full, what="array")
            return path
        if not fitting:
            raise ValueError(
                f"{path!r} has shape {leaf.shape}, but {owners[0]!r} had shape "
                f"{self._plan.cuts[owners[0]].shape}. A state that is not laid out like the full "
                "weights, as Adafactor's is not, cannot be cut: initialise it on the small params."
            )
        if len(fitting) > 1:
            raise ValueError(
                f"{path!r} could belong to {fitting[0]!r} or to {fitting[1]!r}. Put the tree under "
                "the name of its collection."
            )
        return fitting[0]

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """The leaves by their paths, and by what is left of those inside a collection."""
        inner: dict[str, list[str]] = {}
        for path in self._plan.cuts:
            inner.setdefault(path.partition("/")[2] or path, []).append(path)
        return inner | {path: [path] for path in self._plan.cuts}

    def _checked_weights(self, params: PyTree) -> dict[str, Any]:
        weights = {p: x for p, x in flatten(params).items() if p in self._shapes or is_array(x)}
        self._check(weights)
        return weights

    def _call(self, traced: Traced, call: Any) -> ShrunkCall:
        state = self._state.find(traced, call) if self._state else None
        return ShrunkCall(traced, self._plan.cuts, self._plan.used, self._is_adapted, state)

    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        cuts = self._plan.cuts
        return replace_leaves(params, {p: with_shape(w, cuts[p].shape) for p, w in weights.items()})

    def _run(
        self, fn: Callable[..., Any], original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        full_call = self._state.at_full_size(call) if self._state else call
        traced = trace_call(fn, original, full_call)
        shrunk = self._call(traced, full_call)
        arrays = [*(weights[path] for path in traced.params), *Skeleton.split(call)[0]]
        given = dict(zip(traced.program.inputs, arrays, strict=True))
        shrunk.check_state(given)
        inputs = [PartialArray(array, shrunk.held.get(v, whole(v))) for v, array in given.items()]
        outputs = run_shrunk(shrunk.live, inputs)
        for position, value in shrunk.unchanged.items():
            outputs[position] = given[value]
        return outputs, traced.result


def _is_bookkeeping(leaf: Any) -> bool:
    """Whether an array is a number or a random key, of which an optimizer may hold any."""
    return leaf.shape == () or (leaf.shape == (2,) and leaf.dtype == np.uint32)
