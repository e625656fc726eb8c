"""`prune_channels`: from a model, some batches and a budget to a smaller dense model."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxsparse.calibration.batches import read_batches, trace_batches
from jaxsparse.calibration.curvature import NamedLoss, check_loss
from jaxsparse.calibration.mistakes import require_no_nan_leaves, warn_of_few_tokens
from jaxsparse.core.checks import check_integer, check_outside_jit, check_positive
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import PruningWarning, listing
from jaxsparse.core.nnx_state import for_inference, with_updates
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.selectors import Selector
from jaxsparse.graph.cost import cost_of
from jaxsparse.graph.trace_registry import read_layouts
from jaxsparse.ir.flops import uncounted_work
from jaxsparse.ir.load import ALL_BUT_REMAT, ALL_CALLS
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.obstacles import Obstacle
from jaxsparse.ir.rewritten import trace_call
from jaxsparse.ir.uses import ParameterUses
from jaxsparse.masks.apply import Masks, apply_masks
from jaxsparse.masks.earlier import earlier_masks
from jaxsparse.masks.registry import Registry
from jaxsparse.structured.channels.allocation import Allocation
from jaxsparse.structured.channels.budget import TOLERANCE, Budget, in_words, limits_of
from jaxsparse.structured.channels.consumers import ConsumerLayers, consumer_views
from jaxsparse.structured.channels.costs import ChannelCosts
from jaxsparse.structured.channels.counts import size_step
from jaxsparse.structured.channels.cut import ChannelCut, Cutter
from jaxsparse.structured.channels.groups import (
    ChannelGroup,
    find_groups,
    free_groups,
    is_unexpectedly_whole,
)
from jaxsparse.structured.channels.result import GroupSize, PruneChannelsResult
from jaxsparse.structured.channels.selection import Selection
from jaxsparse.structured.remaining_masks import placed
from jaxsparse.structured.shrink.shrink import no_longer_split, with_earlier_masks
from jaxsparse.structured.shrink.shrunk import Shrunk


class BudgetError(InputError):
    """The groups that may be pruned are too few for a budget.

    Attributes:
        least_flops: The share of the FLOPs that remains with every group at its smallest.
    """

    def __init__(self, message: str, least_flops: float = 1.0) -> None:
        super().__init__(message)
        self.least_flops = least_flops


def prune_channels(
    fn: Callable[[Any, Any], Any],
    params: PyTree,
    batches: Iterable[Any],
    budget: Budget,
    *,
    where: "Selector | None" = None,
    exclude: "Selector | None" = None,
    multiple_of: int = 1,
    uniform: bool = False,
    valid: Callable[[Any], Any] | None = None,
    typical: Any = None,
    refit: bool = True,
    loss: NamedLoss = "mse",
    thorough: bool = False,
    head_saliency_scale: float = 1.0,
    keep_branches: bool = False,
    keep_zeros: bool = True,
    registry: Registry | None = None,
    offload: bool = False,
    progress: bool = True,
) -> PruneChannelsResult:
    """Removes the channels and heads that the batches need least, until the model meets a budget.

    A channel's saliency is the loss increase after the next layers are refitted without it (OBS).
    Channels go from wherever the saliency is least for each FLOP or parameter saved, and a residual
    branch may go whole. The next layers and their biases are then refitted in turn to the dense
    model's activations, so the small model needs no training. `fn` is traced once for each shape
    of batch.

    Args:
        fn: `fn(params, batch)` runs the model, for inference.
        params: All its variables, batch statistics too. They are left as they are. An NNX model
            runs in inference mode, and the new ones are in the mode of the old.
        batches: Calibration data, as for `one_shot`.
        budget: The most that may remain.
        where: Prunes only the groups whose producing weights all match.
        exclude: Leaves that keep their shape: every group that touches one is left whole.
        multiple_of: The features that a pruned layer keeps are a multiple of this.
        uniform: Whether to keep the same number of heads and MLP units in every layer, as a config
            file needs. That holds for all groups with the same size, width and number of producing
            weights. No branch goes whole then.
        valid: `valid(batch)` marks the real tokens, as for `one_shot`.
        typical: The batch for which FLOPs are counted, by default the first. Only its shapes
            matter. Give it if the batches differ in length.
        refit: Whether to refit. If not, the weights that remain keep their values.
        loss: How a change in the result is judged: `"kl"` if it is logits, or `"mse"`, with each
            feature relative to its size.
        thorough: Whether to weigh each token by the loss's gradient there, and to refit the layers
            that create the channels too. It takes longer, and helps most where the result depends
            on few tokens, as a classifier's does.
        head_saliency_scale: What the saliency of an attention head, or any channel of several
            features, is multiplied by. Heads of different layers stand in for one another, so each
            seems to matter less than it does. A GPT-2 loses less with 2.
        keep_branches: Whether every group keeps at least one channel.
        keep_zeros: Whether the zeros of a weight that was plainly pruned before stay zero.
        registry: Supplies further exclusions, and tells which leaves are embeddings.
        offload: Whether activations wait in host memory, with one batch at a time on the device.
        progress: Whether to show a progress bar, in a terminal or a notebook.

    Raises:
        ValueError: The budget cannot be met. The message says what can, and what is in the way.

    Warns:
        PruningWarning: The model lands more than three points under the budget, or some layer
            could not be calibrated.

    Example:
        >>> keys = jax.random.split(jax.random.key(0), 3)
        >>> up, down, x = map(jax.random.normal, keys, [(4, 8), (16, 2), (256, 4)])
        >>> params = {"up": jnp.tile(up, 2), "down": down}  # Each hidden unit is there twice.
        >>> fn = lambda p, x: jax.nn.relu(x @ p["up"]) @ p["down"]
        >>> result = js.prune_channels(fn, params, [x], js.Budget(flops=0.5))
        >>> result.params["up"].shape
        (4, 8)
        >>> bool(jnp.allclose(result.fn(result.params, x), fn(params, x), atol=0.2))
        True
    """
    _check_options(params, budget, loss)
    multiple_of = check_integer("multiple_of", multiple_of)
    check_positive("head_saliency_scale", head_saliency_scale)
    data = read_batches(batches, valid)
    example = data[0].data if typical is None else typical
    inference_params = for_inference(params)
    call = AnalysedModel(trace_call(with_updates(fn), inference_params, example))
    model = call.without_updates()
    first = model.inlined(ALL_BUT_REMAT) if typical is None else None
    traces = trace_batches(fn, inference_params, data, first=first)
    uses = traces[0].model.uses

    couplings = find_groups(model, Selection(inference_params, where, exclude, registry))
    all_groups = [_with_obstacles(group, uses, multiple_of) for group in couplings]
    groups = _require_free(all_groups)
    costs = ChannelCosts(model, [couplings[group] for group in groups])
    allocation = Allocation(
        groups, costs, multiple_of=multiple_of, uniform=uniform, keep_branches=keep_branches
    )
    _require_within(allocation.least(limits_of(budget)), budget, all_groups)

    consumers = ConsumerLayers(traces, groups, flatten(params), offload, thorough)
    zeros = {}
    if keep_zeros:
        layouts = read_layouts(uses, params, registry, doubt_unused=False)
        zeros = earlier_masks(params, {}, layouts, refitted=consumers.refitted)
    rankings = dict(zip(groups, consumers.rank(loss, refit, progress), strict=True))
    for group, ranking in rankings.items():
        if group.width > 1:
            rankings[group] = ranking._replace(saliency=head_saliency_scale * ranking.saliency)
    before = cost_of(model.inlined(ALL_CALLS))
    cutter = Cutter(fn, inference_params, example, call, before, rankings)
    cut = cutter.to_budget(allocation, budget)
    if refit and any(channels.size for channels in cut.removed):
        params = replace_leaves(params, consumers.refit(cut.removed, zeros, progress))

    full = apply_masks(params, cut.masks)
    small = cut.fn.cut(full)
    # `shrink` did not see these. They may make more channels dead, which would change the sizes.
    cut.fn.masks = with_earlier_masks(cut.fn, full, small) | _cut_masks(cut.fn, zeros, small)
    masks = dict(cut.masks)
    for path, mask in zeros.items():
        masks[path] = masks[path] & mask if path in masks else mask

    notes = _budget_notes(cut, budget) + uncounted_work(traces[0].model.program) + consumers.notes
    notes += [str(group) for group in all_groups if is_unexpectedly_whole(group)]
    for leaf in no_longer_split(params, small):
        notes.append(f"{leaf}, so it is now replicated. Give a multiple_of that the mesh divides.")
    if notes:
        message = f"prune_channels could not do all that was asked.{listing(notes)}"
        warnings.warn(message, PruningWarning, stacklevel=2)
    warn_of_few_tokens(consumers.counts)

    kept = dict(zip(groups, cut.sizes, strict=True))
    sizes = tuple(GroupSize(group, kept.get(group, group.size)) for group in all_groups)
    return PruneChannelsResult(
        cut.fn, small, masks, full, sizes, cut.before, cut.after, tuple(notes)
    )


def _check_options(params: PyTree, budget: Any, loss: Any) -> None:
    if not isinstance(budget, Budget):
        raise TypeError(
            f"budget is {budget!r}, but it must be a js.Budget, such as js.Budget(flops=0.5)."
        )
    check_loss(loss)
    check_outside_jit("js.prune_channels", params)
    require_no_nan_leaves(params)


def _with_obstacles(group: ChannelGroup, uses: ParameterUses, multiple_of: int) -> ChannelGroup:
    """The group, with the reasons to leave it whole that `channel_groups` does not know."""
    if group.obstacles:
        return group
    if size_step(group.width, multiple_of) >= group.size:
        obstacle = Obstacle(f"multiple_of={multiple_of}", "allows no smaller size")
    elif not consumer_views(uses, group):
        obstacle = Obstacle("no weight", "reads these channels as the rows of a matrix")
    else:
        return group
    return dataclasses.replace(group, obstacles=(obstacle,))


def _require_free(groups: Sequence[ChannelGroup]) -> list[ChannelGroup]:
    try:
        return free_groups(groups, "prune_channels")
    except InputError as error:
        raise BudgetError(str(error)) from None


def _require_within(shares: np.ndarray, budget: Budget, groups: Sequence[ChannelGroup]) -> None:
    if (shares > limits_of(budget)).any():
        raise BudgetError(
            f"{budget} cannot be met: {in_words(shares, budget)} remain with every group at its "
            "smallest. Raise the budget, or free more groups. A budget is of all that fn computes "
            "and params holds, with embeddings and output layers."
            + listing(group for group in groups if group.obstacles),
            least_flops=float(shares[0]),
        )


def _budget_notes(cut: ChannelCut, budget: Budget) -> list[str]:
    """Why the model is more than three points under its budget, if it is."""
    room = cut.room(budget)
    if room <= TOLERANCE + 1e-6:
        return []
    if any(channels.size for channels in cut.removed):
        reason = (
            "No group can take its next larger size within it: a channel, a head, or a step of "
            "multiple_of costs more."
        )
    else:
        reason = "No channel had to go, as the small model skips what the result does not read."
    remaining = in_words(cut.shares, budget)
    return [f"{remaining} remain, which is {100 * room:.1f} points under the budget. {reason}"]


def _cut_masks(small_fn: Shrunk, masks: Masks, small: PyTree) -> Masks:
    """Masks of the full model as those of the small one, where they still prune something."""
    cut = {path: np.asarray(mask) for path, mask in small_fn.cut(masks).items()}
    return placed({path: mask for path, mask in cut.items() if not mask.all()}, flatten(small))
