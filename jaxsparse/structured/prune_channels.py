"""`prune_channels`: from a model, some batches and a budget to a smaller dense model."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsparse.core.checks import check_integer
from jaxsparse.core.messages import PruningWarning, listing, some
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.core.selectors import Selector
from jaxsparse.core.sharding import is_traced
from jaxsparse.graph.cost import Cost, cost
from jaxsparse.ir.load import ALL_BUT_REMAT
from jaxsparse.ir.trace import trace
from jaxsparse.ir.uses import ParameterUses
from jaxsparse.masks.apply import Masks, apply_masks, require_no_nan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.summary import table_lines
from jaxsparse.oneshot.calibration.batches import read_batches
from jaxsparse.oneshot.calibration.collect import trace_batches
from jaxsparse.oneshot.calibration.mistakes import warn_of_few_tokens, warn_of_mistakes
from jaxsparse.oneshot.curvature import NamedLoss, NoGradient, probe_gradients, probed_batches
from jaxsparse.oneshot.state import beside
from jaxsparse.structured.budget import TOLERANCE, Allocation, Budget, limits_of, size_step
from jaxsparse.structured.channel_costs import ChannelCosts
from jaxsparse.structured.channel_readers import Readers, reader_views
from jaxsparse.structured.groups import ChannelGroup, channel_groups, is_unexpectedly_whole
from jaxsparse.structured.obstacles import Obstacle
from jaxsparse.structured.shrink import Shrunk, shrink


class GroupSize(NamedTuple):
    """A group of channels, and how many of its `group.size` it keeps."""

    group: ChannelGroup
    kept: int


@dataclasses.dataclass(frozen=True, repr=False)
class PruneChannelsResult:
    """The small model, as `result.fn(result.params, batch)`. It prints as a table of its groups.

    Attributes:
        fn: The shrunk function, as `shrink` returns it.
        params: Its params.
        masks: The masks over the full model.
        full_params: The refitted params at their full size, masked. They run in the original `fn`.
        groups: Every group of channels, with the number that it keeps.
        cost_before: The dense model's cost, for the first batch.
        cost_after: The small model's.
        notes: All that was warned of: why the budget was missed, and what was not calibrated.
    """

    fn: Shrunk
    params: Any
    masks: Masks
    full_params: Any
    groups: tuple[GroupSize, ...]
    cost_before: Cost
    cost_after: Cost
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        def row(group: ChannelGroup, kept: int) -> tuple[str, ...]:
            times = f" × {group.width}" if group.width > 1 else ""
            note = f"left whole, as {some([str(group.obstacles[0])])}" if group.obstacles else ""
            note = note or ("in each group of the layer" if group.within else "")
            note = note if kept else "the branch is gone"
            return some(group.producers, 1), f"{group.size}{times}", f"{kept}{times}", note

        lines = table_lines(
            ("channels of", "before", "after", "note"), [row(*g) for g in self.groups]
        )
        for name, field in (("FLOPs", "flops"), ("Parameters", "parameters")):
            after, before = getattr(self.cost_after, field), getattr(self.cost_before, field)
            lines.append(f"{name}: {after:,} of {before:,} remain ({after / before:.1%})")
        return "\n".join(lines) + listing(self.notes, None)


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
    refit: bool = True,
    loss: NamedLoss = "mse",
    keep_branches: bool = False,
    registry: Registry | None = None,
    offload: bool = False,
    progress: bool = True,
) -> PruneChannelsResult:
    """Removes the channels and heads that the batches need least, until the model meets a budget.

    A channel is worth what the model's result loses without it, once the layers that read it have
    made up for it as well as they can. Channels go from wherever that loss is least for each FLOP
    or parameter saved, and a residual branch may go whole. The reading layers and their biases are
    then refitted in turn to the dense model's activations, so the small model needs no training.

    Args:
        fn: `fn(params, batch)` runs the model, for inference.
        params: All its variables, batch statistics too. They are left as they are.
        batches: Calibration data, as for `one_shot`. FLOPs are counted for the first batch.
        budget: The most that may remain.
        where: Prunes only the groups whose producing weights all match.
        exclude: Leaves that keep their shape: every group that touches one is left whole.
        multiple_of: The features that a pruned layer keeps are a multiple of this.
        uniform: Whether like groups take one size, as a config file needs. Groups are alike if they
            have the same size, width and number of producing weights. No branch goes whole then.
        valid: `valid(batch)` marks the real tokens, as for `one_shot`.
        refit: Whether to refit. If not, the weights that remain keep their values.
        loss: How a change in the result is judged: `"kl"` if it is logits, or `"mse"`, with each
            feature relative to its size.
        keep_branches: Whether every group keeps at least one channel.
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
    data = read_batches(batches, valid)
    example, leaves = data[0].data, flatten(params)
    traces = trace_batches(fn, params, data)
    every = channel_groups(fn, params, example, where=where, exclude=exclude, registry=registry)
    every = [_with_obstacles(group, traces[0].uses, multiple_of) for group in every]
    if not (groups := [group for group in every if not group.obstacles]):
        raise ValueError(
            "prune_channels found no channels that it may prune. They have to be written by one "
            f"weight in the params and read by another.{listing(every)}"
        )
    require_no_nan({path: leaves[path] for group in groups for path, _ in group.weights})
    allocation = Allocation(
        groups,
        ChannelCosts(trace(fn, params, example, inline=ALL_BUT_REMAT), groups),
        multiple_of=multiple_of,
        uniform=uniform,
        keep_branches=keep_branches,
    )
    _require_within(allocation.least(budget), budget, every)

    readers = Readers(traces, groups, leaves, offload)
    calibration = readers.calibration(correct_drift=False)
    warn_of_mistakes(traces[0].traced.program, params, calibration)
    probed, notes = probed_batches(data, readers.num_samples), []
    steps = len(probed) + readers.num_layers * (2 if refit else 1)
    with progress_bar("Pruning channels", steps, quiet=not progress) as advance:
        advance(0, note="measuring gradients")
        try:
            gradients = probe_gradients(
                fn, params, probed, readers.views, loss, readers.num_samples, advance
            )
        except NoGradient as why:
            gradients = []
            notes.append(f"Layers are compared by their own errors, not by fn's result, as {why}.")
        rankings = readers.rank(calibration, gradients, refit, advance)
        del calibration, gradients
        sizes = allocation.choose([ranking.damages for ranking in rankings], budget)
        removed = [r.order[:, : len(r.damages) - n] for r, n in zip(rankings, sizes, strict=True)]
        if refit and any(channels.size for channels in removed):
            weights = readers.refit(removed, advance)
            params = replace_leaves(
                params, {p: w for p, w in weights.items() if w is not leaves[p]}
            )

    masks = _masks(groups, removed, leaves)
    full = apply_masks(params, masks)
    small_fn, small = shrink(fn, full, masks, example)
    before, after = cost(fn, full, example), cost(small_fn, small, example)
    notes += _landing(before, after, budget, small_fn)
    notes += [f"{path}: {caveat}" for path, caveat in readers.caveats.items()]
    notes += [str(g) for g in every if is_unexpectedly_whole(g)]
    if notes:
        message = f"prune_channels could not do all that was asked.{listing(notes)}"
        warnings.warn(message, PruningWarning, stacklevel=2)
    warn_of_few_tokens(readers.counts)
    kept = dict(zip(groups, sizes, strict=True))
    report = tuple(GroupSize(group, kept.get(group, group.size)) for group in every)
    return PruneChannelsResult(small_fn, small, masks, full, report, before, after, tuple(notes))


def _check_options(params: PyTree, budget: Any, loss: Any) -> None:
    if not isinstance(budget, Budget):
        raise TypeError(
            f"budget is {budget!r}, but it must be a js.Budget, such as js.Budget(flops=0.5)."
        )
    if loss not in ("mse", "kl"):
        raise ValueError(f"loss={loss!r} is unknown. Give 'kl' for logits, or 'mse'.")
    if is_traced(params):
        raise TypeError("prune_channels chooses shapes from the values. Call it outside jit.")


def _with_obstacles(group: ChannelGroup, uses: ParameterUses, multiple_of: int) -> ChannelGroup:
    """The group, with the reasons to leave it whole that `channel_groups` does not know."""
    if group.obstacles:
        return group
    if size_step(group, multiple_of) >= group.size:
        obstacle = Obstacle(f"multiple_of={multiple_of}", "allows no smaller size")
    elif not reader_views(uses, group):
        obstacle = Obstacle("no weight", "reads these channels as the rows of a matrix")
    else:
        return group
    return dataclasses.replace(group, obstacles=(obstacle,))


def _in_words(shares: Sequence[float] | np.ndarray, budget: Budget) -> str:
    named = zip(shares, (budget.flops, budget.parameters), ("FLOPs", "parameters"), strict=True)
    return " and ".join(f"{share:.1%} of the {name}" for share, limit, name in named if limit)


def _require_within(shares: np.ndarray, budget: Budget, groups: Iterable[ChannelGroup]) -> None:
    if (shares > limits_of(budget)).any():
        raise ValueError(
            f"{budget} cannot be met: {_in_words(shares, budget)} remain with every group at its "
            "smallest. Raise the budget, or free more groups. A budget is of all that fn computes "
            "and params holds, with embeddings and output layers."
            + listing(group for group in groups if group.obstacles)
        )


def _landing(before: Cost, after: Cost, budget: Budget, small_fn: Shrunk) -> list[str]:
    """Why the model is not within three points under its budget, if it is not."""
    shares = np.array([after.flops / before.flops, after.parameters / before.parameters])
    room, remain = (limits_of(budget) - shares).min(), f"{_in_words(shares, budget)} remain"
    if room < 0:
        causes = some(map(str, small_fn.report.obstacles)) or "see result.fn.report"
        return [
            f"{remain}, which is over the budget, as shrink had to keep some channels: {causes}"
        ]
    if room > TOLERANCE + 1e-6:
        return [
            f"{remain}, which is {100 * room:.1f} points under the budget. No group can take its "
            "next larger size within it: a channel, a head, or a step of multiple_of costs more."
        ]
    return []


def _masks(
    groups: Sequence[ChannelGroup], removed: Sequence[np.ndarray], leaves: Mapping[str, Any]
) -> Masks:
    sides: dict[str, list[np.ndarray]] = {}
    for group, channels in zip(groups, removed, strict=True):
        gone = channels + group.size * np.arange(len(channels))[:, None]
        for (path, _), labels in group.labels.items() if gone.size else ():
            sides.setdefault(path, []).append(~np.isin(labels, gone))
    return {
        path: beside(functools.reduce(np.logical_and, sides[path], np.ones(leaf.shape, bool)), leaf)
        for path, leaf in leaves.items()
        if path in sides
    }
