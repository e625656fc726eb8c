"""From a dense language model to a pruned one, measured before and after."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.paths import PyTree
from jaxsparse.core.selectors import Match, exact
from jaxsparse.graph.cost import cost
from jaxsparse.masks.rules import Rule
from jaxsparse.models import llama
from jaxsparse.models.calibration import CalibrationText, TextOptions
from jaxsparse.models.checkpoints import as_stored, param_paths, read_params, resized, with_blocks
from jaxsparse.models.evaluation import perplexity
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.settings import BlockSizes
from jaxsparse.oneshot import ADMM, Solver, distill, one_shot
from jaxsparse.patterns import Pattern
from jaxsparse.storage.model_files import ModelFiles
from jaxsparse.structured.budget import Budget
from jaxsparse.structured.prune_channels import prune_channels


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to prune.

    Attributes:
        pattern: What to prune to. Without one, `flops` applies.
        flops: The share of the blocks' FLOPs that remains, once heads and MLP units are removed.
        uniform: Whether all blocks then have one size.
        solver: For a pattern.
        steps: Of distillation, if any.
        offload: Whether the weights stay on the host. By default, if the device seems too small.
    """

    pattern: Pattern | None = None
    flops: float | None = None
    uniform: bool = False
    solver: Solver = dataclasses.field(default_factory=ADMM)
    steps: int | None = None
    offload: bool | None = None


class Measures(NamedTuple):
    """What a model costs, without its masked weights, and its perplexity on each held-out text."""

    parameters: int
    block_flops: float
    flops: float
    perplexities: dict[Path | None, float]


class Pruned(NamedTuple):
    """The pruned model, with params as they will be stored, and `Measures` after each stage."""

    model: LanguageModel
    params: PyTree
    masks: dict[str, Any]
    text: CalibrationText
    stages: dict[str, Measures]


def is_large(files: ModelFiles) -> bool:
    """Whether the weights had better stay on the host. Pruning needs room for three copies."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 4 * 2**30)
    return 4 * sum(tensor.size for tensor in files.tensors.values()) > limit / 4


def prune(
    model: LanguageModel,
    files: ModelFiles,
    names: Collection[str],
    recipe: Recipe,
    options: TextOptions,
    progress: bool = True,
) -> Pruned:
    """Prunes the tensors of these names, and distils if the recipe says so."""
    offload = recipe.offload
    if offload is None:
        offload = recipe.pattern is not None and not recipe.steps and is_large(files)
    where = exact(path for name, path in param_paths(model, files).items() if name in names)
    if recipe.flops:
        _check_reachable(model, recipe.flops, model.window_length(options.length))
    dense = read_params(model, files, host=offload)
    text = options.gather(model, dense, offload, progress)
    batches = text.batches()

    def measure(model: LanguageModel, params: PyTree, masks: dict[str, Any]) -> Measures:
        params = as_stored(model, params, files)
        blocks, whole = (
            cost(fn, params, batches[0], masks=masks) for fn in (model.hidden, model.logits)
        )
        params = params if offload else jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), params)
        perplexities = {
            name: perplexity(model.logits, params, windows, offload=offload, progress=progress)
            for name, windows in text.held_out.items()
        }
        tokens = batches[0].size
        return Measures(whole.parameters, blocks.flops / tokens, whole.flops / tokens, perplexities)

    stages = {"dense": measure(model, dense, {})}
    if recipe.pattern is None:
        small, params = _remove_channels(model, dense, batches, where, recipe, progress)
        masks = {}
    else:
        rule = Rule(recipe.pattern, where)
        settings: dict[str, Any] = {"offload": offload, "donate": offload, "progress": progress}
        result = one_shot(model.logits, dense, batches, rule, solver=recipe.solver, **settings)
        small, params, masks = model, result.params, result.masks
    stages["pruned"] = measure(small, params, masks)
    if recipe.steps:
        settings = {"masks": masks, "steps": recipe.steps, "progress": progress}
        params = distill(
            small.logits, params, batches, teacher=(model.logits, dense), **settings
        ).params
        stages["distilled"] = measure(small, params, masks)
    return Pruned(small, as_stored(small, params, files), masks, text, stages)


def _check_reachable(model: LanguageModel, share: float, length: int) -> None:
    """`prune_channels` would refuse too, but only after the model has written its text."""
    ids, least = np.zeros((1, length), np.int32), (BlockSizes(1, 1, 1),) * model.config.depth

    def flops(model: LanguageModel) -> float:
        shapes = jax.eval_shape(model.module.init, jax.random.key(0), ids)["params"]
        return cost(model.hidden, shapes, ids).flops

    if share < (floor := flops(with_blocks(model, least)) / flops(model)):
        raise ValueError(
            f"{share:.1%} of the blocks' FLOPs is out of reach: with one head and one MLP unit in "
            f"each block, {floor:.1%} remain. Give a larger share."
        )


def _remove_channels(
    model: LanguageModel, dense: PyTree, batches: Any, where: Match, recipe: Recipe, progress: bool
) -> tuple[LanguageModel, PyTree]:
    """The shrunk model as a module of its own, so that it needs no rewriting when it is loaded."""
    c = model.config
    # A lone value head could lose features, but a config gives keys and values one head size.
    values = "layers.{}/self_attn/v_proj" if isinstance(c, llama.Config) else "h.{}/attn"
    lone = [values.format(i) for i in range(c.depth) if c.block(i).key_heads == 1]
    result = prune_channels(
        model.hidden,
        dense,
        batches,
        Budget(flops=recipe.flops),
        where=where,
        exclude=lone or None,
        uniform=recipe.uniform,
        keep_branches=True,  # A config cannot describe a block without attention or an MLP.
        progress=progress,
    )
    return resized(model, result.params), result.params
