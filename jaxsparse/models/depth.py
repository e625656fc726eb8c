"""Removing whole blocks from a language model or an encoder."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxsparse.calibration.mistakes import require_no_nan_leaves
from jaxsparse.core.checks import check_integer
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.models.block_choice import choose_blocks
from jaxsparse.models.block_refit import refit_blocks
from jaxsparse.models.checks import check_ids
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.model import AnyModel, Model, check_params, in_float32
from jaxsparse.storage.saved_steps import next_step


def remove_blocks(
    model: Any, params: PyTree, batches: Iterable[Any], keep: int, *, progress: bool = True
) -> tuple[Any, PyTree, tuple[int, ...]]:
    """Removes the blocks that the model's outputs need least.

    An encoder's other blocks are then refitted, and keep the zeros of any earlier pruning.

    Args:
        model: A `LanguageModel` or an `Encoder`.
        params: Its params.
        batches: Token ids as `(batch, length)`, or an encoder's batches. Each shape is compiled.
        keep: How many blocks remain.
        progress: Whether to show progress bars, in a terminal or a notebook.

    Returns:
        The new model, its params in float32, and the indices that the removed blocks had.

    >>> model, params = js.models.load("distilbert/distilgpt2")
    >>> batches = np.random.default_rng(0).integers(32, size=(8, 1, 16))
    >>> small, params, removed = remove_blocks(model, params, batches, model.config.depth - 1)
    >>> len(removed)
    1
    """
    check_layers(model, keep)
    check_params(model, params)
    require_no_nan_leaves(params)
    batches = list(batches)
    if not batches:
        raise InputError("There are no batches to choose the blocks on. Give at least one.")
    for batch in batches:  # Compiled code could only answer with NaN.
        ids = batch["input_ids"] if isinstance(model, Encoder) else batch
        check_ids(np.asarray(ids), model.config.vocab)
    params = in_float32(params)

    choose = functools.partial(choose_blocks, model, params, batches, keep, progress=progress)
    kept = next_step("choice of blocks").result(choose)
    small, small_params = with_blocks(model, params, kept)
    # A language model's refit did no better than none on unseen prose, and worse on code.
    if isinstance(model, Encoder):
        small_params |= refit_blocks(model, params, small, batches, kept, progress=progress)
    removed = tuple(index for index in range(model.config.depth) if index not in kept)
    return small, small_params, removed


def check_layers(model: Model, keep: Any) -> None:
    """Refuses a number of blocks to keep that would remove none of them, or all."""
    depth = model.config.depth
    if check_integer("layers", keep) >= depth:
        raise InputError(
            f"layers is {keep}, but the model has only {counted(depth, 'block')}. Give the number "
            "of blocks that remain, which must be smaller."
        )


def with_blocks(model: AnyModel, params: PyTree, kept: Sequence[int]) -> tuple[AnyModel, PyTree]:
    """The model and the params with only these blocks, numbered from 0 again."""
    block = model.architecture.block
    blocks = {block.format(index) for index in range(model.config.depth)}
    old_names = {name: name for name in params if name not in blocks}
    for place, index in enumerate(kept):
        old_names[block.format(place)] = block.format(index)

    dtypes = {}
    for name, old_name in old_names.items():
        for path in flatten(params[old_name]):
            dtypes[f"{name}/{path}"] = model.stored_dtypes[f"{old_name}/{path}"]
    module = model.module.clone(config=model.config.with_blocks(kept))
    small = dataclasses.replace(model, module=module, stored_dtypes=dtypes)
    return small, {name: params[old_name] for name, old_name in old_names.items()}
