"""Hugging Face checkpoints, read into the models and written back."""

import dataclasses
import functools
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxsparse.core.dtypes import cast_checked, is_floating
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted, printable, some
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.masks.earlier import earlier_masks
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.sparsity import density
from jaxsparse.models import dense_modules
from jaxsparse.models.architectures.bert import EncoderModule
from jaxsparse.models.architectures.settings import BLOCKS
from jaxsparse.models.checks import damaged_weights
from jaxsparse.models.configs import read_module, read_token_ids, shrunk_settings
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.hub import find
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.model import Model, check_params, resized_with_params, with_config
from jaxsparse.models.tensor_names import (
    HEAD_TENSOR,
    buffer_names,
    check_names,
    param_paths,
    reorient,
)
from jaxsparse.storage.errors import MAX_BYTES, PathLike
from jaxsparse.storage.lazy_pruning import MakeMask
from jaxsparse.storage.model_files import ModelFiles, open_model
from jaxsparse.storage.model_writer import ModelWriter
from jaxsparse.storage.streams import LazyArray, in_memory


def load(
    name: PathLike, *, revision: str | None = None, host: bool = False, max_bytes: int = MAX_BYTES
) -> tuple[Any, PyTree]:
    """Reads a model, and returns it and its params.

    A GPT-2, Llama, Mistral, Qwen2 or Qwen3 is a `LanguageModel`. A BERT, DistilBERT, RoBERTa or
    XLM-R is an `Encoder`, and must be a classifier or a model of sentence-transformers.

    Args:
        name: A folder, or a name on the Hugging Face Hub. It may be any output of
            `jaxsparse prune`: sparse, compressed or shrunk.
        revision: A branch, a tag or a commit on the Hub. By default, the main branch.
        host: Whether the params are NumPy arrays in the checkpoint's dtype, rather than float32
            JAX arrays. Activations are float32 either way.
        max_bytes: The most that one tensor may take.

    Raises:
        ValueError: If the config and the weights disagree, the model is of another kind, or the
            download fails.

    Example:
        >>> model, params = js.models.load("distilbert/distilgpt2")
        >>> params["wte"]["embedding"].shape == (model.config.vocab, model.config.width)
        True
    """
    with open_model(find(name, revision), max_bytes) as files:
        model = read_model(files)
        return model, read_params(model, files, host)


def save(
    model: Model, params: PyTree, folder: PathLike, *, record: Mapping[str, Any] | None = None
) -> None:
    """Writes the model to a new or empty folder, which appears when it is whole.

    The weights get the files, names and dtypes that they came with, so `transformers` loads them.
    The config, the tokenizer, the licence and the model card are copied, and nothing else. The card
    gets a note on what was pruned. The params may have lost heads and MLP units, as by
    `prune_channels`; the config then gets the new sizes. Give the `record` of `prune`'s result to
    keep its recipe and its scores in `jaxsparse_pruning.json`.

    Example:
        >>> model, params = js.models.load("distilbert/distilgpt2")
        >>> params, _ = js.prune(params, js.NM(2, 4))
        >>> js.models.save(model, params, "sparse")
        >>> bool(js.check(js.models.load("sparse")[1], js.NM(2, 4)))
        True
    """
    folder = Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        message = f"{folder} already holds something. Choose a new or empty folder."
        raise InputError(printable(message))
    with open_model(model.folder) as files:
        writer = ModelWriter(files, folder)
        model, params = resized_with_params(model, params)
        params = as_stored(model, params)
        how = _what_was_pruned(model, params, files)
        write(writer, model, params, how=how, record=record, quiet=True)


def read_model(files: ModelFiles) -> Any:
    """The `LanguageModel` or the `Encoder` that an open folder holds."""
    module = read_module(files.path)
    # Absolute, since the tokenizer and `save` read it later, perhaps from another folder.
    folder = files.path.absolute()
    model: Model
    if isinstance(module, EncoderModule):
        model = Encoder(module, folder)
    else:
        starts = read_token_ids(files.path, "bos_token_id", module.config.vocab)
        stops = read_token_ids(files.path, "eos_token_id", module.config.vocab)
        start = next(iter(starts + stops), None)
        model = _untie_if_different(LanguageModel(module, folder, start, stops), files)
    check_names(model, files, elsewhere=dense_modules.read_tensors(model))
    dtypes = {path: tensor.dtype for _, path, tensor in _stored_tensors(model, files)}
    return dataclasses.replace(model, stored_dtypes=dtypes)


def read_params(model: Model, files: ModelFiles, host: bool) -> PyTree:
    """The params of `read_model(files)`."""
    params = {}
    for name, path, tensor in _stored_tensors(model, files):
        expected = reorient(model, path, np.broadcast_to(0, model.param_shapes[path])).shape
        if tensor.shape != expected:
            raise InputError(f"{name} has shape {tensor.shape}; config.json implies {expected}.")
        if not is_floating(tensor.dtype):
            raise InputError(f"{name} is {tensor.dtype}, but weights must be floats.")
        if path not in params:
            array = reorient(model, path, tensor.load())
            params[path] = array if host else jax.device_put(array).astype(jnp.float32)
    return traverse_util.unflatten_dict(params, sep="/")


def is_large(*models: ModelFiles) -> bool:
    """Whether the weights had better stay on the host. Pruning needs room for three copies."""
    memory = jax.local_devices()[0].memory_stats() or {}
    float32_bytes = 0
    for files in models:
        float32_bytes += 4 * sum(tensor.size for tensor in files.tensors.values())
    return float32_bytes > memory.get("bytes_limit", 4 * 2**30) / 4


def as_stored(model: Model, params: PyTree) -> PyTree:
    """The params on the host, rounded to the dtypes of the checkpoint."""
    check_params(model, params)
    leaves = flatten(params)
    stored = {}
    for path in model.param_shapes:
        stored[path] = cast_checked(path, np.asarray(leaves[path]), model.stored_dtypes[path])
    return traverse_util.unflatten_dict(stored, sep="/")


def write(
    writer: ModelWriter,
    model: Model,
    params: PyTree,
    masks: Mapping[str, Any] = {},
    *,
    buffer_masks: Mapping[str, MakeMask] = {},
    how: str | None,
    record: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> None:
    """Writes params from `as_stored` under the names that they have in the writer's source.

    The source's tensors that this model has no place for are left out, and a shrunk model gets its
    sizes into `config.json`. `how` tells the model card how the params were pruned.
    `buffer_masks` prunes stored tensors that are no params, such as an embedder's pooler.
    """
    damaged = damaged_weights(params)
    if damaged:
        raise InputError(f"There is NaN or infinity in {some(damaged)}, so nothing was written.")

    def stored_mask(path: str, _weight: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(reorient(model, path, np.asarray(masks[path])))

    source = writer.source
    leaves = flatten(params)
    tensors = {name: source.tensors[name] for name in buffer_names(model, source)}
    mask_makers = dict(buffer_masks)
    for name, path in param_paths(model, source).items():
        tensors[name] = in_memory(name, np.ascontiguousarray(reorient(model, path, leaves[path])))
        if path in masks:
            mask_makers[name] = functools.partial(stored_mask, path)

    new_files = dense_modules.file_contents(model, leaves)
    if not source.has_shapes_of(tensors):
        if isinstance(model, LanguageModel):
            # transformers makes its own buffers, and llama.cpp's converter stops at GPT-2's.
            for name in buffer_names(model, source):
                del tensors[name]
        settings = shrunk_settings(model.module, source.config)
        new_files["config.json"] = (json.dumps(settings, indent=2) + "\n").encode()
        if how and BLOCKS in settings:
            how += " `transformers` cannot load blocks of these sizes; `jaxsparse.models.load` can."
    writer.write(tensors, mask_makers, new_files, how=how, record=record, quiet=quiet)


def _stored_tensors(model: Model, files: ModelFiles) -> list[tuple[str, str, LazyArray]]:
    """The name, the param's path and the content of each tensor. A tied one may come twice."""
    tensors = []
    for name, path in param_paths(model, files).items():
        tensors.append((name, path, files.tensors[name]))
    for path, tensor in dense_modules.read_tensors(model).items():
        tensors.append((path, path, tensor))
    return tensors


def _what_was_pruned(model: Model, params: PyTree, source: ModelFiles) -> str | None:
    """What these params show of their pruning, if anything, for the model card."""
    # By path, so that a tied table counts once.
    stored_sizes = {path: tensor.size for _, path, tensor in _stored_tensors(model, source)}
    before = sum(stored_sizes.values())
    after = sum(leaf.size for leaf in jax.tree.leaves(params))
    sentences = []
    old_config = read_module(source.path).config
    if after < before:
        removed = "Blocks" if model.config.depth < old_config.depth else "Heads or MLP units"
        sentences.append(f"{removed} were removed: {after:,} of {before:,} weights remain.")
    masks = earlier_masks(params, {}, Registry())
    if masks:
        layers = counted(len(masks), "layer")
        sentences.append(f"In {layers}, {1 - density(masks):.0%} of the weights are zero.")
    return " ".join(sentences) or None


def _untie_if_different(model: Model, files: ModelFiles) -> Model:
    """As in `transformers`, a stored head that differs from the embedding wins over the config."""
    table = f"{model.architecture.embedding}/embedding"
    copies = [name for name, path in param_paths(model, files).items() if path == table]
    if not model.config.tied or len(copies) != 2 or files.tied(*copies):
        return model
    warnings.warn(
        f"config.json ties the output layer to the embedding, but {HEAD_TENSOR} differs from it, "
        "so both are used as they are stored. Set tie_word_embeddings to false.",
        stacklevel=4,
    )
    return with_config(model, tied=False)
