"""Removing the channels that masks have made dead from a program and from its parameters."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.nnx_state import with_updates
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.sharding import place_like, with_shape
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.load import ALL_BUT_REMAT
from jaxsparse.ir.program import Value
from jaxsparse.ir.rewritten import Rewritten, count_results, new_versions
from jaxsparse.ir.signature import Flags, Index, IndexKind, is_known
from jaxsparse.ir.trace import Skeleton, Traced, is_array, trace
from jaxsparse.masks.apply import Masks, require_fit, validate_masks
from jaxsparse.masks.packing import unpack
from jaxsparse.structured.liveness import (
    Liveness,
    Part,
    Slices,
    count_missing,
    is_whole,
    masked_slices,
    shape_of,
    simplified,
    whole,
)
from jaxsparse.structured.obstacles import require_concrete, warn
from jaxsparse.structured.scanned_layers import LayerAlignment
from jaxsparse.structured.shrink_program import PartialArray, run_shrunk
from jaxsparse.structured.shrink_report import ShrinkReport, find_obstacles, last_reader
from jaxsparse.structured.slices import channel_flow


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
        RewriteWarning: Nothing could be removed, although something is masked.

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
    traced = trace(with_updates(fn), params, *args, inline=ALL_BUT_REMAT, keep_effects=True)
    plan = ShrinkPlan(traced, {path: np.asarray(unpack(mask)) for path, mask in masks.items()})
    if plan.masks and plan.report.size_after == plan.report.size_before:
        summary = "shrink removed nothing, as the masks leave no whole channel dead. "
        warn(summary + "js.channel_masks makes masks that do.", plan.report.obstacles)
    leaves = flatten(params)
    small = {path: plan.cut(path, leaves[path]) for path in traced.params}
    small_masks = {
        path: jnp.asarray(place_like(mask, small[path])) for path, mask in plan.masks.items()
    }
    return Shrunk(fn, plan, small_masks), replace_leaves(params, small)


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
        self, fn: Callable[..., Any], plan: "ShrinkPlan", masks: Masks, *, cuts_state: bool = False
    ) -> None:
        super().__init__(fn, {path: after for path, (_, after) in plan.report.shapes.items()})
        self._plan, self._cuts_state = plan, cuts_state
        self.masks, self.report = masks, plan.report

    def adapt(self, fn: Callable[..., Any]) -> "Shrunk":
        """Makes another function of the full model run on the same small params.

        This is how to fine-tune in training mode. A result that is a new version of a leaf, as
        updated batch statistics are, comes back cut like that leaf. It is known by having the
        leaf's shape and a path that ends in the leaf's path.
        """
        return Shrunk(fn, self._plan, self.masks, cuts_state=True)

    def cut(self, tree: PyTree) -> PyTree:
        """Cuts and masks a tree like the full params, such as their moving average."""
        leaves = {path: leaf for path, leaf in flatten(tree).items() if is_array(leaf)}
        full = {path: np.broadcast_to(0, shape) for path, (shape, _) in self.report.shapes.items()}
        require_fit(leaves, full, what="array")
        return replace_leaves(tree, {p: self._plan.cut(p, leaf) for p, leaf in leaves.items()})

    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        shapes = self.report.shapes
        return replace_leaves(params, {p: with_shape(w, shapes[p][0]) for p, w in weights.items()})

    def _run(
        self, fn: Callable[..., Any], original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        traced = trace(fn, original, call, inline=ALL_BUT_REMAT, keep_effects=True)
        zeros = {traced.params[path]: slices for path, slices in self._plan.zeros.items()}
        versions = new_versions(traced, returned=self._cuts_state)
        wanted = [
            self._plan.kept[versions[position]] if position in versions else whole(output)
            for position, output in enumerate(traced.program.outputs)
        ]
        live = Liveness(channel_flow(traced.program), zeros, wanted)
        self._plan.check(traced, live, versions)
        inputs = [PartialArray(weights[path], self._plan.kept[path]) for path in traced.params]
        inputs += map(PartialArray, Skeleton.split(call)[0], map(whole, traced.args))
        return run_shrunk(live, inputs), traced.result


class ShrinkPlan:
    """The outcome of following some masks through one call of a model, traced `with_updates`.

    Attributes:
        kept: The part of each leaf that stays.
        zeros: The slices of each masked leaf that are zero.
        masks: The masks of the leaves in which pruned entries stay, cut like them.
        report: The same for users.
    """

    def __init__(self, traced: Traced, masks: Mapping[str, np.ndarray]) -> None:
        flow, versions = channel_flow(traced.program), new_versions(traced)
        # State updates are not liveness roots: they are cut to fit the leaves that they replace.
        results = flow.program.outputs[: count_results(traced)]
        dense = Liveness(flow, {}, list(map(whole, results)))
        self._alignment = LayerAlignment(traced, flow, masks, versions)
        masks = {path: self._alignment.reorder(path, mask) for path, mask in masks.items()}
        live, self.kept, self.zeros = _settle(traced, dense, masks)
        if unread := {k: p for k, p in versions.items() if traced.params[p] not in dense.needed}:
            left = _follow_cuts(flow, {traced.params[p]: self.kept[p] for p in self.kept})
            self.kept |= {path: left[flow.program.outputs[k]] for k, path in unread.items()}
        cut = {path: _select(mask, self.kept[path]) for path, mask in masks.items()}
        self.masks = {path: mask for path, mask in cut.items() if not mask.all()}
        self.report = ShrinkReport(
            {p: (v.shape, shape_of(self.kept[p], v.shape)) for p, v in traced.params.items()},
            find_obstacles(traced, dense, live, self.kept),
        )

    def cut(self, path: str, leaf: Any) -> Any:
        """What stays of a leaf, or of an array of its shape."""
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return with_shape(leaf, shape_of(self.kept[path], leaf.shape))
        if is_whole(self.kept[path]) and not (path in self.masks or self._alignment.moves(path)):
            return leaf
        require_concrete({path: leaf}, "params", "shrink")
        array = _select(self._alignment.reorder(path, np.asarray(leaf)), self.kept[path])
        if path in self.masks:
            array = np.where(self.masks[path], array, np.zeros((), array.dtype))
        return place_like(array, leaf)

    def check(self, traced: Traced, live: Liveness, versions: Mapping[int, str]) -> None:
        """Refuses another call of the model unless what stays is enough for it."""
        self._alignment.check(traced, live.flow, versions)
        for path, value in traced.params.items():
            missing = list(map(count_missing, live.needed.get(value, ()), self.kept[path]))
            if any(missing):
                axis = missing.index(max(missing))
                raise ValueError(
                    f"This call needs entries of {path!r} that shrink removed, as the call that it "
                    f"was shown did not use them: {last_reader(live, value, axis)}. "
                    f"Shrink a function that makes both calls. {_hint(traced)}"
                )


def _hint(traced: Traced) -> str:
    if not all(is_known(*value.shape) for value in traced.args):
        return "If this one merges a symbolic size and the channels into one axis, fix that size."
    return (
        "If this one returns new state, such as batch statistics, use small_fn.adapt(fn), and "
        "return it under the paths that it has in the params."
    )


def _settle(
    traced: Traced, dense: Liveness, masks: Mapping[str, np.ndarray]
) -> tuple[Liveness, dict[str, Part], dict[str, Slices]]:
    """What is live, what stays of each leaf, and the zero slices that this was found with.

    Once columns are cut, a row may have no unmasked entry left, and then more can go. The columns
    do not count as zero themselves: another call that reads them has to be refused.
    """
    zeros = {path: masked_slices(mask) for path, mask in masks.items()}
    while True:
        live = Liveness(dense.flow, {traced.params[p]: zeros[p] for p in masks}, dense.wanted)
        kept = {path: _kept(value, dense, live) for path, value in traced.params.items()}
        emptied = {path: _emptied(mask, kept[path], zeros[path]) for path, mask in masks.items()}
        if all(flags is None for slices in emptied.values() for flags in slices):
            return live, kept, zeros
        zeros = {path: tuple(map(_either, zeros[path], emptied[path])) for path in masks}


def _emptied(mask: np.ndarray, kept: Part, zeros: Slices) -> Slices:
    """The slices that stay and are not known to be zero, though all that stays of them is."""
    found = []
    for empty, stays, known in zip(masked_slices(mask & _as_mask(kept)), kept, zeros, strict=True):
        if empty is not None:
            empty = empty & (True if stays is None else stays) & (True if known is None else ~known)
        found.append(empty if empty is not None and empty.any() else None)
    return tuple(found)


def _either(a: Flags, b: Flags) -> Flags:
    return b if a is None else a if b is None else a | b


def _follow_cuts(flow: Dataflow, kept: Mapping[Value, Part]) -> Mapping[Value, Part]:
    """The part of each value that lies along channels which the leaves keep.

    Running statistics are cut by this in training mode, where no result depends on them.
    """

    def rule(step: Step, operands: list[Part | None]) -> list[Part]:
        stays: dict[Index, Flags] = {}
        for axes, part in zip(step.signature.operands, operands, strict=True):
            for axis, flags in zip(axes, part or (), strict=False):
                for index, held in () if flags is None else axis.split(flags, np.any):
                    if index.kind is IndexKind.FREE and (held & stays.get(index, True)).any():
                        stays[index] = held & stays.get(index, True)
        results = step.signature.results
        return [tuple(simplified(a.join(stays, default=True)) for a in axes) for axes in results]

    parts = flow.forward(kept, rule, lambda first, _: first)
    return {value: whole(value) for value in flow.program.outputs} | parts


def _kept(value: Value, dense: Liveness, live: Liveness) -> Part:
    """What stays of a leaf: all but the entries that the masks, and not the example, made dead.

    Rows of a position table beyond the example's length must stay, for instance.
    """
    if value not in dense.needed:
        return whole(value)
    if value not in live.needed:  # One entry stays, as checkpoint formats refuse empty arrays.
        return tuple(simplified(np.arange(size) == 0) for size in value.shape)
    return tuple(
        now if now is None or before is None else simplified(now | ~before)
        for now, before in zip(live.needed[value], dense.needed[value], strict=True)
    )


def _as_mask(part: Part) -> np.ndarray:
    """A part as a mask that broadcasts to the array's shape."""
    sides = (np.ones(1, bool) if flags is None else flags for flags in part)
    return functools.reduce(np.logical_and.outer, sides, np.array(True))


def _select(array: np.ndarray, part: Part) -> np.ndarray:
    for axis, flags in enumerate(part):
        array = array if flags is None else array.compress(flags, axis)
    return array
