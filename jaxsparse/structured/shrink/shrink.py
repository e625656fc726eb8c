"""Removing the channels that masks have made dead from a program and from its parameters."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsparse.core.nnx_state import with_updates
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.ir.load import PLAIN_CALLS
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.rewritten import earlier_rewrites, trace_call
from jaxsparse.ir.trace import Skeleton, Traced, trace
from jaxsparse.masks.apply import Masks, validate_masks
from jaxsparse.masks.packing import unpack
from jaxsparse.structured.obstacles import require_concrete, warn
from jaxsparse.structured.remaining_masks import placed, remaining_masks
from jaxsparse.structured.shrink.direct_call import first_difference
from jaxsparse.structured.shrink.liveness import Liveness
from jaxsparse.structured.shrink.partial_array import PartialArray
from jaxsparse.structured.shrink.parts import whole
from jaxsparse.structured.shrink.plan import make_plan
from jaxsparse.structured.shrink.program import run_shrunk
from jaxsparse.structured.shrink.shardings import misfit_axes
from jaxsparse.structured.shrink.shrunk import Shrunk


def shrink(
    fn: Callable[..., Any], params: PyTree, masks: Mapping[str, Any], *args: Any
) -> tuple[Shrunk, PyTree]:
    """Removes dead channels from a model's program and from its parameters.

    A channel is dead if every consumer multiplies it by a masked weight, or if the masks make it
    zero. It is not computed, and the weights that only feed it are cut away. An operation that
    mixes channels, or is not known, keeps its inputs whole. So for finite activations
    `small_fn(small_params, *args)` equals `fn(apply_masks(params, masks), *args)` up to rounding.

    Args:
        fn: The model, as `fn(params, *args)`. It may be shrunk or folded already.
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
    model = AnalysedModel(trace_call(with_updates(fn), params, *args))
    small_fn, small, live = shrink_traced(fn, params, model, masks)

    report = small_fn.report
    if report.size_after < report.size_before:
        difference = first_difference(live, with_updates(fn), small, args)
        if difference is not None:
            warn(
                "Run the small model only through small_fn. Its own code would accept the small "
                "params too, and compute something else.",
                [difference],
            )
    elif small_fn.masks and report.obstacles:
        warn("shrink removed nothing.", report.obstacles)
    elif small_fn.masks:
        warn(
            "shrink removed nothing, as the masks leave no whole channel dead. "
            "js.channel_masks makes masks that do."
        )
    replicated = no_longer_split(params, small)
    if replicated:
        warn(
            "Some small weights no longer divide among their devices, so each device holds and "
            "computes all of that axis. Prune with a `multiple_of` that the mesh divides.",
            replicated,
        )
    small_fn.masks = with_earlier_masks(small_fn, params, small)
    return small_fn, small


class ShrunkModel(NamedTuple):
    """A shrunk function, its params, and what remains of the traced call."""

    fn: Shrunk
    params: PyTree
    live: Liveness


def shrink_traced(
    fn: Callable[..., Any], params: PyTree, model: AnalysedModel, masks: Mapping[str, Any]
) -> ShrunkModel:
    """`shrink` for a call that is traced already. It does not call `fn`, and gives no warning.

    Args:
        fn: The model.
        params: Its params.
        model: That of `trace_call(with_updates(fn), params, *args)`.
        masks: Masks that fit the params.
    """
    host_masks = {path: np.asarray(unpack(mask)) for path, mask in masks.items()}
    plan, live = make_plan(model, host_masks)
    leaves = flatten(params)
    small = {path: plan.cut(path, leaves[path]) for path in model.params}
    small_fn = Shrunk(fn, plan, placed(plan.masks, small), earlier_rewrites(model.traced))
    return ShrunkModel(small_fn, replace_leaves(params, small), live)


def trace_shrunk(
    shrunk: ShrunkModel, model: AnalysedModel, *args: Any, inline: Collection[str] = PLAIN_CALLS
) -> Traced:
    """The small model's program, to count its cost from. It does not call the model's code."""
    cuts = shrunk.fn._plan.cuts

    def run(params: PyTree, *data: Any) -> list[Any]:
        leaves = flatten(params)
        inputs = [PartialArray(leaves[path], cuts[path].kept) for path in model.params]
        for array, value in zip(data, model.args, strict=True):
            inputs.append(PartialArray(array, whole(value)))
        return run_shrunk(shrunk.live, inputs)

    data, _ = Skeleton.split(args)
    return trace(run, shrunk.params, *data, inline=inline)


def with_earlier_masks(small_fn: Shrunk, params: PyTree, small: PyTree) -> Masks:
    """Its masks, and what is left of those that an earlier rewrite handed on."""
    plan = small_fn._plan
    merged = {}
    for path, mask in remaining_masks(small_fn._earlier, params).items():
        small_mask = plan.cut(path, mask)
        if not small_mask.all():
            merged[path] = small_mask
    return small_fn.masks | placed(merged, flatten(small))


def no_longer_split(params: PyTree, small: PyTree) -> list[str]:
    """The small leaves that no longer divide among their devices, in words."""
    small_leaves = flatten(small)
    found = []
    for path, leaf in flatten(params).items():
        sharding = getattr(leaf, "sharding", None)
        if isinstance(sharding, jax.NamedSharding):
            shape = small_leaves[path].shape
            if misfit_axes(sharding, shape):
                found.append(f"{path} has shape {shape}, and was split as {sharding.spec}")
    return found
