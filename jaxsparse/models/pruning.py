"""The recipe of `jaxsparse prune --calibrate`: from a dense model to a measured, pruned one."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.checks import check_fraction, check_integer
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted
from jaxsparse.core.paths import PyTree
from jaxsparse.core.selectors import Selector, match, selected_paths
from jaxsparse.graph.cost import cost
from jaxsparse.masks.earlier import earlier_masks
from jaxsparse.masks.plan import make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Rule, Spec
from jaxsparse.models.architectures.settings import BlockSizes
from jaxsparse.models.calibration import CalibrationText, TextOptions, gather_text
from jaxsparse.models.checkpoints import as_stored
from jaxsparse.models.evaluation import perplexity
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.model import check_params, resized, with_config
from jaxsparse.models.result import Measures, PrunedModel
from jaxsparse.oneshot import ADMM, Solver, one_shot
from jaxsparse.recovery.distill import distill as distill_model
from jaxsparse.structured.channels.budget import Budget
from jaxsparse.structured.channels.prune_channels import prune_channels

MULTIPLE_OF = 32
"""llama.cpp and other quantizers need the inputs of each layer in blocks of this many."""


def prune(
    model: LanguageModel,
    params: PyTree,
    data: Any = None,
    *,
    pattern: Spec | None = None,
    flops: float | None = None,
    where: "Selector | None" = None,
    exclude: "Selector | None" = None,
    solver: Solver | None = None,
    uniform: bool = False,
    multiple_of: int | None = None,
    distill: int | None = None,
    offload: bool = False,
    donate: bool = False,
    progress: bool = True,
) -> PrunedModel:
    """Prunes a language model as `jaxsparse prune --calibrate` does, and measures what that cost.

    Give `pattern` to set weights to zero with `one_shot`, or `flops` to remove heads and MLP units
    with `prune_channels`. Either way the remaining weights are refitted, and earlier zeros stay.

    Args:
        model: From `load`.
        params: Its params.
        data: What to calibrate on. By default, text that the model writes. A file supplies half of
            the text, and `TextOptions` says more. Token ids, as `(count, length)`, are used alone,
            and no perplexity is then measured.
        pattern: Such as `js.NM(2, 4)`, for the weights of the blocks. Rules are taken as they are.
        flops: The share of the blocks' FLOPs that remains.
        where: Prunes only these weights, which for a pattern may be the embedding or the head.
        exclude: Leaves these as they are.
        solver: For a pattern. By default, `js.ADMM()`.
        uniform: With `flops`, whether all blocks get one size, as other programs need.
        multiple_of: With `flops`, what the remaining widths are multiples of. By default 32, which
            quantizers need, or 1 for a model whose own widths rule that out.
        distill: How many steps to train toward the dense model afterwards, one window each.
        offload: For a pattern, whether the weights stay on the host. Load them with `host=True`.
        donate: With `offload`, whether `params` may be overwritten, which saves a copy of them.
        progress: Whether to show progress bars, in a terminal or a notebook.

    Returns:
        A result that unpacks as `model, params`, ready for `save`, and prints as a table of size,
        FLOPs and perplexity. These are measured on the weights as they will be stored.

    Example:
        >>> model, params = js.models.load("distilbert/distilgpt2")
        >>> text = js.models.TextOptions(windows=4, length=16, eval_windows=1)
        >>> result = js.models.prune(model, params, text, pattern=js.NM(2, 4), solver=js.Wanda())
        >>> print(result)
        Calibrated on 4 windows of the dense model's text, each of 16 tokens.
        ...
        >>> js.models.save(result.model, result.params, "sparse")
    """
    _check_options(pattern, flops, solver, uniform, multiple_of, distill, offload, donate)
    check_params(model, params)
    # Mistakes are found first, since the model may take minutes to write its text.
    if pattern is not None:
        spec = _as_spec(model, pattern, where, exclude)
        make_plan(params, spec, warn=False)
    else:
        budget = Budget(flops=flops)
        for name, selector in (("where", where), ("exclude", exclude)):
            if _as_list(selector):
                selected_paths(params, _as_list(selector), name)
        multiple_of = multiple_of or _default_multiple(model)
        _check_reachable(model, flops, multiple_of, _window_length(model, data))

    dense = _placed(params, offload)
    text = gather_text(model, dense, data, offload=offload, progress=progress)
    batches = text.batches()
    # `flops` is a share of the shapes, whatever they hold.
    zeros = {} if pattern is None else earlier_masks(dense, {}, Registry())
    stages = {"dense": _measure(model, dense, zeros, text, offload, progress)}

    masks: dict[str, Any] = {}
    if pattern is not None:
        sparse = one_shot(
            model.logits,
            dense,
            batches,
            spec,
            solver=solver or ADMM(),
            offload=offload,
            donate=donate,
            progress=progress,
        )
        params = sparse.params
        masks = sparse.masks
    else:
        params = prune_channels(
            model.hidden,
            dense,
            batches,
            budget,
            where=where,
            exclude=_with_lone_value_heads(model, exclude),
            multiple_of=multiple_of or 1,
            uniform=uniform,
            keep_branches=True,  # A config cannot describe a block without attention or an MLP.
            progress=progress,
        ).params
    # A module of its own, so that a shrunk model needs no rewriting when it is loaded.
    pruned = resized(model, params)
    stages["pruned"] = _measure(pruned, params, zeros | masks, text, offload, progress)

    if distill is not None:
        params = distill_model(
            pruned.logits,
            params,
            batches,
            teacher=(model.logits, dense),
            masks=masks,
            steps=distill,
            loss="kl",
            progress=progress,
        ).params
        stages["distilled"] = _measure(pruned, params, zeros | masks, text, offload, progress)
    return PrunedModel(pruned, as_stored(pruned, params), masks, text, stages)


def _check_options(
    pattern: Any,
    flops: Any,
    solver: Any,
    uniform: bool,
    multiple_of: Any,
    distill: Any,
    offload: bool,
    donate: bool,
) -> None:
    if (pattern is None) == (flops is None):
        raise InputError(
            "Give one of pattern=, such as js.NM(2, 4), and flops=, such as 0.5. To have both, "
            "prune twice, with flops= first."
        )
    if pattern is not None and (uniform or multiple_of is not None):
        raise InputError("uniform= and multiple_of= go with flops=. A pattern keeps every shape.")
    if flops is not None and solver is not None:
        raise InputError("solver= goes with pattern=. flops= removes whole heads and MLP units.")
    if offload and (flops is not None or distill is not None):
        raise InputError("flops= and distill= need the model on the device. Leave out offload=.")
    if donate and not offload:
        raise InputError("donate=True overwrites weights on the host, so it needs offload=True.")
    if flops is not None:
        check_fraction("flops", flops)
    if multiple_of is not None:
        check_integer("multiple_of", multiple_of)
    if distill is not None:
        check_integer("distill", distill)


def _as_spec(model: LanguageModel, pattern: Any, where: Any, exclude: Any) -> Spec:
    if isinstance(pattern, Rule | list | tuple):
        if where is not None or exclude is not None:
            raise InputError("pattern= holds rules, so give where= and exclude= to those.")
        return pattern
    excluded = _as_list(exclude)
    if where is None:
        excluded += model.head
    return Rule(pattern, where, excluded)


def _with_lone_value_heads(model: LanguageModel, exclude: Any) -> "Selector | None":
    """A lone value head could lose features, but a config gives keys and values one head size."""
    architecture = model.architecture
    excluded = _as_list(exclude)
    for index in range(model.config.depth):
        if model.config.block(index).key_heads == 1:
            excluded.append(f"{architecture.block.format(index)}/{architecture.values}")
    return match(excluded) if excluded else None


def _as_list(selector: Any) -> list[Any]:
    if selector is None:
        return []
    return list(selector) if isinstance(selector, list | tuple) else [selector]


def _placed(params: PyTree, offload: bool) -> PyTree:
    """The params on the host as they are, or on the device in float32."""
    if offload:
        return jax.tree.map(np.asarray, params)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), params)


def _measure(
    model: LanguageModel,
    params: PyTree,
    masks: Mapping[str, Any],
    text: CalibrationText,
    offload: bool,
    progress: bool,
) -> Measures:
    params = as_stored(model, params)
    window = text.batches()[0]
    blocks = cost(model.hidden, params, window, masks=masks)
    whole = cost(model.logits, params, window, masks=masks)
    params = _placed(params, offload)
    perplexities = {}
    for source, windows in text.held_out.items():
        perplexities[source] = perplexity(
            model.logits, params, windows, offload=offload, progress=progress
        )
    tokens = window.size
    return Measures(whole.parameters, blocks.flops / tokens, whole.flops / tokens, perplexities)


def _default_multiple(model: LanguageModel) -> int:
    c = model.config
    widest = max(c.block(index).mlp_width for index in range(c.depth))
    # No choice of channels lets a quantizer take a model of another width, or shrinks a toy.
    return MULTIPLE_OF if c.width % MULTIPLE_OF == 0 and widest > MULTIPLE_OF else 1


def _window_length(model: LanguageModel, data: Any) -> int:
    if isinstance(data, TextOptions):
        return model.window_length(data.length)
    if np.ndim(data) == 2:
        return model.window_length(np.shape(data)[1])
    return model.window_length()


def _check_reachable(model: LanguageModel, share: Any, multiple_of: int, length: int) -> None:
    """Refuses a share of the FLOPs below that of the smallest blocks."""
    ids = np.zeros((1, length), np.int32)

    def flops(model: LanguageModel) -> float:
        shapes = jax.eval_shape(model.module.init, jax.random.key(0), ids)["params"]
        return cost(model.hidden, shapes, ids).flops

    smallest = []
    for index in range(model.config.depth):
        units = min(multiple_of, model.config.block(index).mlp_width)
        smallest.append(BlockSizes(heads=1, key_heads=1, mlp_width=units))
    floor = flops(with_config(model, blocks=tuple(smallest))) / flops(model)
    if share < floor:
        remedy = "a larger share"
        if multiple_of > 1:
            remedy += ", or a smaller --multiple-of (in Python, multiple_of=)"
        raise InputError(
            f"{share:.1%} of the blocks' FLOPs is out of reach: with one head and at most "
            f"{counted(multiple_of, 'MLP unit')} in each block, {floor:.1%} remain. Give {remedy}."
        )
