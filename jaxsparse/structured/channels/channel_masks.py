"""Masks that prune coupled channels together, so that `shrink` can remove them."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_fraction, check_integer
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.selectors import Match, Selector, match, selected_paths
from jaxsparse.core.sharding import place_like
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.rewritten import trace_call
from jaxsparse.masks.apply import (
    Masks,
    apply_masks,
    as_mask,
    require_fit,
    require_flat,
    validate_masks,
)
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.registry import Registry
from jaxsparse.structured.channels.counts import Request, kept_counts
from jaxsparse.structured.channels.groups import (
    ChannelGroup,
    find_groups,
    free_groups,
    is_unexpectedly_whole,
)
from jaxsparse.structured.channels.selection import Selection
from jaxsparse.structured.obstacles import require_concrete, require_some_used, warn
from jaxsparse.structured.orders import repeated_axes, sum_by_label


def channel_masks(
    fn: Callable[..., Any],
    params: PyTree,
    *args: Any,
    sparsity: "float | Mapping[Any, float]",
    where: "Selector | None" = None,
    exclude: "Selector | None" = None,
    multiple_of: int = 1,
    scores: Mapping[str, Any] | None = None,
    prior: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> Masks:
    """Prunes whole channels, each in every weight that it runs through.

    The program says which channels must go together: those of a residual stream, the two halves of
    a gated MLP, all of an attention head. In each group that `channel_groups` lists, the
    `round(sparsity * size)` channels with the smallest L2 norm over all their weights are pruned,
    as in Fang et al., "DepGraph" (2023). One always stays. Grouped-query attention and grouped
    convolutions lose whole groups, or equally many channels inside each group, or both: whatever
    comes closest to the sparsity. The model's inputs and outputs are left alone, and so are
    channels that an operation mixes, as LayerNorm does.

    Args:
        fn: The model, as `fn(params, *args)`.
        params: All its variables, batch statistics too.
        *args: Example arguments. Only their shapes and dtypes matter.
        sparsity: The share of each group to prune, from 0 to 1, or `{selector: share}`. A weight
            has the share of the first selector that matches it, or else 0, and a group has the
            smallest share among its producing weights.
        where: Prunes only the groups whose producing weights all match. The layers that read them
            are masked too, whether they match or not.
        exclude: Leaves that keep their shape: every group that touches one is left whole.
        multiple_of: Rounds the features that each layer keeps to the nearest multiple of this.
        scores: `{path: array}` to take the norms of, in place of those weights.
        prior: Earlier masks. What they prune stays pruned, and the channels that they have removed
            count toward the sparsity.
        registry: Supplies further exclusions, and tells which leaves are embeddings.

    Returns:
        Masks for the kernels that write or read the channels. Biases and norms need none.

    Raises:
        ValueError: No group can be pruned. The message gives the reason for each.

    Warns:
        RewriteWarning: Less is pruned than was asked. The message says where, and why.

    Example:
        >>> fn = lambda p, x: jax.nn.relu(x @ p["up"]) @ p["down"]
        >>> params = {"up": jnp.array([[1.0, 3.0]]), "down": jnp.array([[1.0], [2.0]])}
        >>> masks = js.channel_masks(fn, params, jnp.ones((5, 1)), sparsity=0.5)
        >>> masks["up"].tolist(), masks["down"].tolist()
        ([[False, True]], [[False], [True]])
    """
    leaves = flatten(params)
    scores = scores or {}
    prior = {} if prior is None else prior
    shares, named = _shares(params, sparsity)
    multiple_of = check_integer("multiple_of", multiple_of)
    require_flat(scores, what="score")
    require_fit(scores, leaves, what="score")
    validate_masks(prior, params, what="prior mask")
    require_concrete(prior, "prior masks", "channel_masks")

    selection = Selection(params, where, exclude, registry, named)
    groups = list(find_groups(AnalysedModel(trace_call(fn, params, *args)), selection))
    asked = {group: min(shares[path] for path in group.producers) for group in groups}
    free = free_groups(groups, "channel_masks")
    if named:
        free = [group for group in free if asked[group]]

    ranked = {}
    for group in free:
        ranked.update({path: scores.get(path, leaves[path]) for path, _ in group.weights})
    require_some_used(scores, ranked, "write or read the channels that may be pruned")
    require_concrete(ranked, "weights", "channel_masks")
    earlier = {path: np.asarray(unpack(prior[path])) for path in ranked if path in prior}
    norms = _squared_norms(apply_masks(ranked, earlier), free)
    requests = {}
    for group in free:
        is_gone = _is_gone(group, earlier)
        norms[group][is_gone] = -np.inf
        requests[group] = Request(asked[group], alive=int((~is_gone).sum(axis=1).max()))
    counts, notes = kept_counts(groups, requests, multiple_of)

    notes += [str(group) for group in groups if asked[group] and is_unexpectedly_whole(group)]
    selectors = named if where is None else [*named, match(where)]
    notes += _unmet_selectors(selectors, params, groups, shares)
    notes += _unmet_shares(groups, shares)
    if notes:
        warn("channel_masks pruned less than was asked.", notes)

    removed = {}
    for group in free:
        by_norm = np.argsort(-norms[group], axis=1, kind="stable")
        removed[group] = by_norm[:, counts[group] :]
    new = masks_without(removed, leaves)
    masks = {}
    for path, leaf in leaves.items():
        if path in new:
            masks[path] = jnp.asarray(place_like(new[path] & earlier.get(path, True), leaf))
        elif path in prior:
            masks[path] = as_mask(prior[path], leaf)
    return masks


def masks_without(
    removed: Mapping[ChannelGroup, np.ndarray], leaves: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Masks for the weights of some groups, given the channels that go, a row for each copy."""
    masks: dict[str, np.ndarray] = {}
    for group, channels in removed.items():
        copies = np.arange(len(channels))[:, None]
        gone = copies * group.size + channels
        for (path, _), labels in group.labels.items():
            if path not in masks:
                masks[path] = np.ones(leaves[path].shape, bool)
            masks[path] &= ~np.isin(labels, gone)
    return {path: masks[path] for path in leaves if path in masks}


def _shares(params: PyTree, sparsity: Any) -> tuple[dict[str, float], list[Match]]:
    """The sparsity of each leaf, and the selectors that it was given by."""
    if not isinstance(sparsity, Mapping):
        return dict.fromkeys(flatten(params), check_fraction("sparsity", sparsity)), []
    if not sparsity:
        raise ValueError("sparsity={} prunes nothing. Give a number, or one for each selector.")
    shares: dict[str, float] = {}
    for selector, given in sparsity.items():
        share = check_fraction(f"sparsity[{selector!r}]", given)
        paths = [p for p in selected_paths(params, selector, "sparsity") if p not in shares]
        if not paths:
            raise ValueError(
                f"sparsity[{selector!r}] would do nothing, as earlier selectors take all that it "
                "matches. Put the narrower selector first."
            )
        shares |= dict.fromkeys(paths, share)
    return dict.fromkeys(flatten(params), 0.0) | shares, list(map(match, sparsity))


def _unmet_selectors(
    selectors: Sequence[Match],
    params: PyTree,
    groups: Sequence[ChannelGroup],
    shares: Mapping[str, float],
) -> Iterator[str]:
    """Why some selectors lead to no pruning."""
    pruned: set[str] = set()
    for group in groups:
        if not group.obstacles and all(shares[path] for path in group.producers):
            pruned.update(path for path, _ in group.weights)
    for selector in selectors:
        for part in selector.alternatives():
            paths = {path for path in selected_paths(params, part) if shares[path]}
            if paths and paths.isdisjoint(pruned):
                own = [str(group) for group in groups if not paths.isdisjoint(group.producers)]
                yield from own or [f"{part!r} matches no weight that produces channels"]


def _unmet_shares(groups: Sequence[ChannelGroup], shares: Mapping[str, float]) -> Iterator[str]:
    """The weights that get less than their sparsity, since a coupled weight has less."""
    free = [group for group in groups if not group.obstacles]
    lowest = {group: min(group.producers, key=lambda path: shares[path]) for group in free}
    for group in free:
        for path in group.producers:
            best = max(shares[lowest[other]] for other in free if path in other.producers)
            if best < shares[path]:
                yield (
                    f"{group.name}: {path} has the sparsity {shares[path]:g}, but shares them with "
                    f"{lowest[group]}, which has {shares[lowest[group]]:g}"
                )
                break


def _count(group: ChannelGroup) -> int:
    """How many channels all the copies of a group have."""
    return int(next(iter(group.labels.values())).max()) + 1


def _is_gone(group: ChannelGroup, prior: Mapping[str, np.ndarray]) -> np.ndarray:
    """For each copy and each channel, whether the prior masks it in every layer that reads it."""
    left = np.full(_count(group), 0.0 if group.readers else 1.0)
    for path, axis in group.readers:
        labels = group.labels[path, axis]
        mask = prior[path].any(repeated_axes(labels), keepdims=True) if path in prior else np.True_
        left += sum_by_label(np.asarray(mask), labels, len(left))
    return left.reshape(-1, group.size) == 0


def _squared_norms(
    arrays: Mapping[str, Any], groups: Sequence[ChannelGroup]
) -> dict[ChannelGroup, np.ndarray]:
    """The sum of squares of each channel's weights, with a row for each copy of a group."""
    wanted = []
    for group in groups:
        wanted += [(path, repeated_axes(labels)) for (path, _), labels in group.labels.items()]
    distinct = tuple(dict.fromkeys(wanted))
    sums = dict(zip(distinct, jax.device_get(_sum_squares(dict(arrays), distinct)), strict=True))

    norms = {group: np.zeros(_count(group)) for group in groups}
    for group in groups:
        for (path, _), labels in group.labels.items():
            own = sums[path, repeated_axes(labels)]
            if np.isnan(own).any():
                raise ValueError(f"{path!r} holds NaN, so its channels cannot be ranked.")
            norms[group] += sum_by_label(own, labels, _count(group))
    return {group: own.reshape(-1, group.size) for group, own in norms.items()}


@functools.partial(jax.jit, static_argnums=1)
def _sum_squares(
    arrays: Mapping[str, jax.Array], wanted: tuple[tuple[str, tuple[int, ...]], ...]
) -> list[jax.Array]:
    squares = {path: jnp.square(jnp.abs(x).astype(jnp.float32)) for path, x in arrays.items()}
    return [squares[path].sum(axes, keepdims=True) for path, axes in wanted]
