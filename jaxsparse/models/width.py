"""Removing heads and MLP units from a model, as far as its family can store the result."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted
from jaxsparse.core.paths import PyTree
from jaxsparse.core.selectors import match, selected_paths
from jaxsparse.graph.cost import cost
from jaxsparse.models.architectures.settings import BlockSizes
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.model import AnyModel, Model, resized_with_params, with_config
from jaxsparse.models.workload import Workload
from jaxsparse.structured.channels.budget import Budget
from jaxsparse.structured.channels.prune_channels import BudgetError, prune_channels

MULTIPLE_OF = 32
"""llama.cpp and other quantizers need the inputs of each layer in blocks of this many."""

_LANGUAGE_HEAD_SCALE = 2
"""With their plain saliency, GPT-2 keeps only a quarter of its heads at half its FLOPs."""


class WidthPruning:
    """The `flops` step of `prune`, with its arguments. What cannot work is refused at once."""

    def __init__(
        self,
        model: Model,
        workload: Workload,
        flops: float,
        layers: int | None,
        where: Any,
        exclude: Any,
        uniform: bool,
        multiple_of: int | None,
    ) -> None:
        for name, selector in (("where", where), ("exclude", exclude)):
            if as_list(selector):
                paths = selected_paths(_abstract_params(model), as_list(selector), name)
                if uniform:
                    _check_alike_in_all_blocks(model, paths, name)
        self._workload = workload
        self._share = flops
        self._where = where
        self._exclude = exclude
        self._uniform = uniform
        self._multiple_of = multiple_of or _default_multiple(model)
        self._keeps_heads = uniform and not model.architecture.can_lose_heads(model.config)
        self._keeps_branches = uniform or not model.architecture.runs_empty_branches
        if uniform:
            _check_uniform(model)
        self._dense_flops = self._flops(model)
        self._check_reachable(model, layers)

    def run(self, model: AnyModel, params: PyTree, progress: bool) -> tuple[AnyModel, PyTree]:
        """Prunes the dense model, or what is left of it without some blocks."""
        workload = self._workload
        share = self._share * self._dense_flops / self._flops(model)
        if share >= 1:  # Blocks that were narrowed before differ, so no check could tell.
            return model, params
        try:
            params = prune_channels(
                workload.budgeted(model),
                params,
                workload.batches(),
                Budget(flops=share),
                where=self._where,
                exclude=self._excluded(model),
                multiple_of=self._multiple_of,
                uniform=self._uniform,
                valid=workload.valid,
                typical=workload.typical,
                thorough=isinstance(model, Encoder),
                head_saliency_scale=1 if isinstance(model, Encoder) else _LANGUAGE_HEAD_SCALE,
                keep_branches=self._keeps_branches,
                progress=progress,
            ).params
        except BudgetError as error:
            raise InputError(self._too_few_groups(error.least_flops)) from None
        # A module of its own, so that a shrunk model needs no rewriting when it is loaded.
        return resized_with_params(model, params)

    def _excluded(self, model: Model) -> Any:
        architecture = model.architecture
        excluded = as_list(self._exclude)
        if isinstance(model, Encoder):
            excluded += model.head
        for index in range(model.config.depth):
            # A lone value head could lose features, but a config has one size for every head.
            if self._keeps_heads or model.config.block(index).key_heads == 1:
                excluded.append(f"{architecture.block.format(index)}/{architecture.values}")
        return match(excluded) if excluded else None

    def _flops(self, model: Model) -> float:
        fn = self._workload.budgeted(model)
        return cost(fn, _abstract_params(model), self._workload.typical).flops

    def _check_reachable(self, model: Model, layers: int | None) -> None:
        depth = layers or model.config.depth
        sizes = _block_sizes(model)

        def share_with(blocks: list[BlockSizes]) -> float:
            changed = with_config(model, depth=depth, blocks=tuple(blocks))
            return self._flops(changed) / self._dense_flops

        most = share_with(sorted(sizes)[-depth:]) if layers else 1
        if most <= self._share:
            raise InputError(
                f"With {counted(depth, 'block')}, at most {most:.1%} of the FLOPs remain, so "
                f"{self._share:.1%} leaves no head or MLP unit to remove. Give a smaller share, "
                "or none."
            )
        smallest = sorted(map(self._smallest, sizes))[:depth]
        if not any(block.heads for block in smallest) and not _pools_tokens(model):
            # `prune_channels` keeps one attention, or no token would see another.
            smallest[-1] = BlockSizes(heads=1, key_heads=1, mlp_width=0)
        least = share_with(smallest)
        if self._share < least:
            raise InputError(self._out_of_reach(least, layers))

    def _smallest(self, block: BlockSizes) -> BlockSizes:
        if not self._keeps_branches:
            heads = 1 if block.key_heads == 1 else 0  # A lone head is excluded from pruning.
            return BlockSizes(heads, heads, mlp_width=0)
        block = block._replace(mlp_width=min(self._multiple_of, block.mlp_width))
        return block if self._keeps_heads else block._replace(heads=1, key_heads=1)

    def _out_of_reach(self, least: float, layers: int | None) -> str:
        start = f"{self._share:.1%} of the blocks' FLOPs is out of reach"
        if not self._keeps_branches:
            return (
                f"{start}: with the fewest heads and no MLP units, {least:.1%} remain. Give a "
                "larger share."
            )
        heads = "one head"
        remedy = "a larger share"
        if self._keeps_heads:
            heads = "every head, which this family's config.json cannot do without,"
            if layers is None:
                remedy += ", or fewer blocks with --layers"
        elif self._multiple_of > 1:
            remedy += ", or a smaller --multiple-of (in Python, multiple_of=)"
        return (
            f"{start}: with {heads} and at most {counted(self._multiple_of, 'MLP unit')} in each "
            f"block, {least:.1%} remain. Give {remedy}."
        )

    def _too_few_groups(self, least: float) -> str:
        """`prune_channels` lists its groups of channels, which a caller of `prune` never sees."""
        start = f"{self._share:.1%} of the blocks' FLOPs is out of reach"
        if self._where is None and not as_list(self._exclude):
            # `least` may be a share of fewer blocks than the dense model's.
            return f"{start} with the heads and MLP units that can go. Give a larger share."
        flags = "--where and --exclude (in Python, where= and exclude=)"
        if least == 1:
            return (
                f"{start}: {flags} leave no head or MLP unit to remove. Select all the weights of "
                "an attention or an MLP."
            )
        return (
            f"{start}: {least:.1%} remain once all is removed that {flags} allow. Give a larger "
            "share, or select more."
        )


def as_list(selector: Any) -> list[Any]:
    """The selectors of `where` or `exclude`."""
    if selector is None:
        return []
    return list(selector) if isinstance(selector, list | tuple) else [selector]


def _block_sizes(model: Model) -> list[BlockSizes]:
    blocks = map(model.config.block, range(model.config.depth))
    return [BlockSizes(block.heads, block.key_heads, block.mlp_width) for block in blocks]


def _pools_tokens(model: Model) -> bool:
    if not isinstance(model, Encoder):
        return False
    return model.task == "embedding" and not model.config.reads_first_token


def _check_uniform(model: Model) -> None:
    """`uniform` keeps equal blocks equal. It cannot undo what earlier pruning did without it."""
    first, *others = _block_sizes(model)
    differ = any(block != first for block in others)
    lacks_heads = first.heads < model.config.heads
    can_lose_heads = model.architecture.can_lose_heads(model.config)
    if differ or 0 in first or (lacks_heads and not can_lose_heads):
        raise InputError(
            "This model was pruned without --uniform, and its blocks already have sizes that "
            "other programs do not load. For --uniform, start from the dense model."
        )


def _check_alike_in_all_blocks(model: Model, paths: Collection[str], name: str) -> None:
    """Blocks that a selection treats differently would end with different sizes."""
    selections = set()
    for index in range(model.config.depth):
        prefix = f"{model.architecture.block.format(index)}/"
        own = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
        selections.add(frozenset(own))
    if len(selections) > 1:
        raise InputError(
            f"--{name} (in Python, {name}=) takes other weights in some blocks than in the rest, "
            "but --uniform keeps all blocks alike. Select the same in every block, or leave out "
            "--uniform."
        )


def _default_multiple(model: Model) -> int:
    c = model.config
    widest = max(c.block(index).mlp_width for index in range(c.depth))
    # No choice of channels lets a quantizer take a model of another width, or shrinks a toy.
    return MULTIPLE_OF if c.width % MULTIPLE_OF == 0 and widest > MULTIPLE_OF else 1


def _abstract_params(model: Model) -> PyTree:
    leaves = {}
    for path, shape in model.param_shapes.items():
        leaves[path] = jax.ShapeDtypeStruct(shape, np.float32)
    return traverse_util.unflatten_dict(leaves, sep="/")
