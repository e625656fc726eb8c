"""Removing the channels that masks have made dead from a program and from its parameters."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxsparse.graph.program import Value
from jaxsparse.graph.rewrites.flow import INLINED, Flow
from jaxsparse.graph.rewrites.leaves import put_like, put_mask_like, require_concrete, with_shape
from jaxsparse.graph.rewrites.liveness import (
    Liveness,
    Part,
    count_missing,
    is_whole,
    shape_of,
    simplified,
    whole,
)
from jaxsparse.graph.rewrites.obstacles import warn
from jaxsparse.graph.rewrites.pieces import Piece
from jaxsparse.graph.rewrites.replay import replay
from jaxsparse.graph.rewrites.rewritten import Rewritten
from jaxsparse.graph.rewrites.shrink_report import ShrinkReport, find_obstacles
from jaxsparse.graph.rewrites.zeros import Slices, masked_slices
from jaxsparse.graph.tracing import Skeleton, Traced, trace
from jaxsparse.masks.applying import Masks, validate_masks
from jaxsparse.masks.packing import unpack
from jaxsparse.patterns.placement import is_traced
from jaxsparse.tree.leaves import PyTree, flatten, flatten_with_paths, replace_leaves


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
    traced = trace(fn, params, *args, inline=INLINED)
    dense = Liveness(Flow(traced.program), {})
    host_masks = {path: np.asarray(unpack(mask)) for path, mask in masks.items()}
    live, kept, host_masks = _settle(traced, dense, host_masks)

    leaves = flatten(params)
    changed = [path for path in kept if path in masks or not is_whole(kept[path])]
    left = {path: _select(mask, kept[path]) for path, mask in host_masks.items()}
    left = {path: mask for path, mask in left.items() if not mask.all()}
    small = {path: _cut(path, leaves[path], kept[path], left.get(path)) for path in changed}
    report = ShrinkReport(
        {path: (v.shape, shape_of(kept[path], v.shape)) for path, v in traced.params.items()},
        find_obstacles(traced, dense, live, kept),
    )
    if left and report.size_after == report.size_before:
        summary = "shrink removed nothing, as the masks leave no whole channel dead. "
        warn(summary + "js.channel_masks makes masks that do.", report.obstacles)
    zeros = {path: live.zeros.slices[traced.params[path]] for path in masks}
    small_masks = {path: put_mask_like(m, small[path]) for path, m in left.items()}
    return Shrunk(fn, zeros, kept, small_masks, report), replace_leaves(params, small)


class Shrunk(Rewritten):
    """A model without its dead channels, called as `small_fn(small_params, *args)`.

    It takes any arguments that the original takes, and works under `jit`, `grad`, `vmap` and
    `jax.export`.

    Attributes:
        masks: The masks, cut like the weights, of the leaves that still hold pruned entries. Give
            them to `sparsify` in fine-tuning.
        report: The shapes before and after, and what stood in the way.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        zeros: Mapping[str, Slices],
        kept: Mapping[str, Part],
        masks: Masks,
        report: ShrinkReport,
    ) -> None:
        super().__init__(fn, {path: after for path, (_, after) in report.shapes.items()})
        self._zeros, self._kept, self._cuts_state = zeros, kept, False
        self.masks, self.report = masks, report

    @property
    def indices(self) -> dict[str, tuple[np.ndarray, ...]]:
        """For each leaf, the positions along each axis of the original that remain."""
        return {p: _indices(self._kept[p], full) for p, (full, _) in self.report.shapes.items()}

    def adapt(self, fn: Callable[..., Any]) -> Self:
        """Makes another function of the full model run on the same small params.

        This is how to fine-tune in training mode. A result that is a new version of a leaf, as
        updated batch statistics are, comes back cut like that leaf. It is known by having the
        leaf's shape and a path that ends in the leaf's path.
        """
        adapted = copy.copy(self)
        Rewritten.__init__(adapted, fn, self._shapes)
        adapted._cuts_state = True
        return adapted

    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        shapes = self.report.shapes
        return replace_leaves(params, {p: with_shape(w, shapes[p][0]) for p, w in weights.items()})

    def _run(
        self, fn: Callable[..., Any], original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        traced = trace(fn, original, call, inline=INLINED)
        zeros = {traced.params[path]: slices for path, slices in self._zeros.items()}
        live = Liveness(Flow(traced.program), zeros, self._wanted(traced))
        for path, value in traced.params.items():
            if value in live.needed and any(
                map(count_missing, live.needed[value], self._kept[path])
            ):
                raise ValueError(
                    f"This call needs entries of {path!r} that shrink removed, as the call that it "
                    "was shown did not use them. Shrink a function that makes both calls. If this "
                    "one returns new batch statistics, use small_fn.adapt(fn), and return them "
                    "under the paths that they have in the params. If a symbolic size is merged "
                    "with the heads into one axis, export with a fixed size."
                )
        inputs = [Piece(weights[path], self._kept[path]) for path in traced.params]
        inputs += map(Piece, Skeleton.split(call)[0], map(whole, traced.args))
        return replay(live, inputs), traced.result

    def _wanted(self, traced: Traced) -> list[Part]:
        """The part of each output to compute."""
        outputs = traced.program.outputs
        wanted = list(map(whole, outputs))
        if self._cuts_state:
            names, leaves, _ = flatten_with_paths(
                traced.result.fill(map(_Slot, range(len(outputs))))
            )
            for name, slot in zip(names, leaves, strict=True):
                paths = [path for path in traced.params if f"/{name}".endswith(f"/{path}")]
                path = max(paths, key=len, default=None)
                if (
                    path
                    and isinstance(slot, _Slot)
                    and outputs[slot].shape == traced.params[path].shape
                ):
                    wanted[slot] = self._kept[path]
        return wanted


class _Slot(int):
    """The position of an output, told apart from an integer that the function returns."""


def _settle(
    traced: Traced, dense: Liveness, masks: dict[str, np.ndarray]
) -> tuple[Liveness, dict[str, Part], dict[str, np.ndarray]]:
    """What is live, what stays of each leaf, and the masks with all that is cut away pruned too.

    Once columns are cut, a row may have no unmasked entry left, and then more can go.
    """
    zeros = {traced.params[path]: masked_slices(mask) for path, mask in masks.items()}
    while True:
        live = Liveness(dense.flow, zeros)
        kept = {path: _kept(value, dense, live) for path, value in traced.params.items()}
        narrower = {path: mask & _as_mask(kept[path]) for path, mask in masks.items()}
        found = {traced.params[path]: masked_slices(mask) for path, mask in narrower.items()}
        if not any(
            _has_new_zeros(found[value], zeros[value], kept[path])
            for path, value in traced.params.items()
            if value in zeros
        ):
            return live, kept, masks
        zeros, masks = found, narrower


def _has_new_zeros(found: Slices, known: Slices, kept: Part) -> bool:
    def count(zeros: np.ndarray | None, flags: np.ndarray | None) -> int:
        return 0 if zeros is None else int((zeros if flags is None else zeros & flags).sum())

    return sum(map(count, found, kept)) > sum(map(count, known, kept))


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


def _indices(part: Part, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    pairs = zip(part, shape, strict=True)
    return tuple(np.arange(n) if flags is None else np.flatnonzero(flags) for flags, n in pairs)


def _select(array: np.ndarray, part: Part) -> np.ndarray:
    for axis, flags in enumerate(part):
        array = array if flags is None else array.compress(flags, axis)
    return array


def _cut(path: str, leaf: Any, part: Part, mask: np.ndarray | None) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return with_shape(leaf, shape_of(part, leaf.shape))
    if is_traced(leaf):
        require_concrete({path: leaf}, "params", "shrink")
    array = _select(np.asarray(leaf), part)
    if mask is not None:
        array = np.where(mask, array, np.zeros((), array.dtype))
    return put_like(array, leaf)
