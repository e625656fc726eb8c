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
from jaxsparse.core.messages import printable
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.models import gpt2, llama
from jaxsparse.models.extra import require
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.settings import BLOCKS, BlockSizes
from jaxsparse.storage.errors import MAX_BYTES, FileFormatError, PathLike
from jaxsparse.storage.huggingface import read_json
from jaxsparse.storage.model_files import ModelFiles, open_model
from jaxsparse.storage.model_writer import ModelWriter

Module = gpt2.GPT2 | llama.Llama

_HEAD = "lm_head.weight"
_INDEX = "model.safetensors.index.json"
# What `transformers` reads.
_DOWNLOADED = [
    *("*config.json", "tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "*.jinja"),
    *(_INDEX, "model.safetensors", "model-*.safetensors"),
]


def load(
    name: PathLike, *, host: bool = False, max_bytes: int = MAX_BYTES
) -> tuple[LanguageModel, PyTree]:
    """Reads a GPT-2, Llama, Mistral, Qwen2 or Qwen3, and returns the model and its params.

    Args:
        name: A folder, or a name on the Hugging Face Hub. It may be any output of
            `jaxsparse prune`: sparse, compressed or shrunk.
        host: Whether the params are NumPy arrays in the checkpoint's dtype, rather than float32
            JAX arrays. Activations are float32 either way.
        max_bytes: The most that one tensor may take.

    Raises:
        ValueError: If the config and the weights disagree, or the model is of another kind.
    """
    with open_model(find(name), max_bytes) as files:
        model = read_model(files)
        return model, read_params(model, files, host)


def save(model: LanguageModel, params: PyTree, folder: PathLike) -> None:
    """Writes the model to a new or empty folder, which appears when it is whole.

    The weights get the files, names and dtypes that they came with, so `transformers` loads them,
    and the config, the tokenizer and the rest are copied. The params may have lost heads and MLP
    units, as by `prune_channels`; the config then gets the new sizes.
    """
    folder = Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise _refusal(f"{folder} already holds something. Choose a new or empty folder.")
    with open_model(model.folder) as files:
        writer = ModelWriter(files, folder, other_weights=False)
        write(writer, resized(model, params), params, quiet=True)


def read_model(files: ModelFiles) -> LanguageModel:
    """The model that an open folder holds."""
    file = files.path / "config.json"
    settings = read_json(file)
    kind, kinds = settings.get("model_type"), ["gpt2", *llama.DEFAULTS]
    if kind not in kinds:
        raise _refusal(
            f"{file} has model_type {kind!r}, and only {', '.join(kinds)} are built in. Any other "
            "model that runs in JAX can be pruned from Python: pass its function to js.one_shot."
        )
    if settings.get("quantization_config"):
        raise _refusal(f"{files.path} is quantised. Prune the model that it was made from.")
    try:
        if kind == "gpt2":
            module: Module = gpt2.GPT2(gpt2.Config.from_json(settings))
        else:
            module = llama.Llama(llama.Config.from_json(settings))
    except ValueError as error:
        raise FileFormatError(file, str(error)) from None
    generation = file.with_name("generation_config.json")
    settings = (gpt2.DEFAULTS if kind == "gpt2" else llama.DEFAULTS[kind]) | settings
    settings |= read_json(generation) if generation.exists() else {}
    starts, stops = (
        _token_ids(settings.get(key), module) for key in ("bos_token_id", "eos_token_id")
    )
    start = next(iter(starts + stops), None)
    return LanguageModel(_untie_if_different(module, files), files.path, start, stops)


def read_params(model: LanguageModel, files: ModelFiles, host: bool) -> PyTree:
    """The params of `read_model(files)`."""
    shapes, params = _param_shapes(model.module), {}
    for name, path in param_paths(model, files).items():
        tensor = files.tensors[name]
        expected = _reorient(np.broadcast_to(0, shapes[path]), path, model).shape
        if tensor.shape != expected:
            raise _refusal(f"{name} has shape {tensor.shape}; config.json implies {expected}.")
        if not is_floating(tensor.dtype):
            raise _refusal(f"{name} is {tensor.dtype}, but weights must be floats.")
        if path not in params:
            array = _reorient(tensor.load(), path, model)
            params[path] = array if host else jax.device_put(array).astype(jnp.float32)
    return traverse_util.unflatten_dict(params, sep="/")


def as_stored(model: LanguageModel, params: PyTree, files: ModelFiles) -> PyTree:
    """The params on the host, rounded to the dtypes of the checkpoint."""
    leaves = flatten(params)
    for path, shape in _param_shapes(model.module).items():
        if path not in leaves or np.shape(leaves[path]) != shape:
            raise ValueError(f"The params need {path!r} with the shape {shape}, as the model has.")
    stored = {
        path: cast_checked(name, np.asarray(leaves[path]), files.tensors[name].dtype)
        for name, path in param_paths(model, files).items()
    }
    return traverse_util.unflatten_dict(stored, sep="/")


def write(
    writer: ModelWriter,
    model: LanguageModel,
    params: PyTree,
    masks: Mapping[str, Any] = {},
    *,
    quiet: bool = False,
) -> None:
    """Writes a copy of the writer's source with these params, and with a shrunk model's sizes."""
    files = writer.model
    leaves, paths = flatten(as_stored(model, params, files)), param_paths(model, files)

    def oriented(array: Any, path: str, *_: Any) -> np.ndarray:
        return np.ascontiguousarray(_reorient(np.asarray(array), path, model))

    tensors = {name: oriented(leaves[path], path) for name, path in paths.items()}
    makers = {n: functools.partial(oriented, masks[p], p) for n, p in paths.items() if p in masks}
    edited = {}
    if any(tensor.shape != files.tensors[name].shape for name, tensor in tensors.items()):
        edited["config.json"] = shrunk_settings(model, files.config)
        if files.path / _INDEX in writer.copies:
            new = (files.tensors | tensors).values()
            totals = {"total_size": sum(tensor.nbytes for tensor in new)}
            edited[_INDEX] = read_json(files.path / _INDEX) | {"metadata": totals}
    texts = {name: (json.dumps(value, indent=2) + "\n").encode() for name, value in edited.items()}
    writer.write(makers, tensors, texts, quiet=quiet)


def resized(model: LanguageModel, params: PyTree) -> LanguageModel:
    """The model whose blocks have as many heads and MLP units as these params."""
    c, shapes = model.config, {path: np.shape(leaf) for path, leaf in flatten(params).items()}
    own = _param_shapes(model.module)
    if shapes == own or any(len(shapes.get(path, ())) != len(own[path]) for path in own):
        return model  # Params of another model are refused when they are stored.

    def sizes(index: int) -> BlockSizes:
        if isinstance(c, gpt2.Config):
            heads = shapes[f"h.{index}/attn/c_proj/kernel"][0] // c.head_size
            return BlockSizes(heads, heads, shapes[f"h.{index}/mlp/c_fc/kernel"][1])
        names = ("self_attn/q_proj", "self_attn/k_proj", "mlp/up_proj")
        queries, keys, units = (shapes[f"layers.{index}/{name}/kernel"][1] for name in names)
        return BlockSizes(queries // c.head_size, keys // c.head_size, units)

    blocks = tuple(map(sizes, range(c.depth)))
    if not all(map(all, blocks)):
        raise ValueError(
            "A block has lost all its heads or all its MLP units, which config.json cannot "
            "describe. Give prune_channels keep_branches=True, or use js.save_shrunk."
        )
    return with_blocks(model, blocks)


def with_blocks(model: LanguageModel, blocks: tuple[BlockSizes, ...]) -> LanguageModel:
    """The same model with these sizes of its blocks."""
    config = dataclasses.replace(model.config, blocks=blocks)
    return dataclasses.replace(model, module=model.module.clone(config=config))


def shrunk_settings(model: LanguageModel, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a shrunk model, in the terms of `transformers` wherever those suffice."""
    c = model.config
    settings = {key: value for key, value in settings.items() if key != BLOCKS}
    if isinstance(c, llama.Config) and len(set(c.blocks)) == 1:
        heads, key_heads, mlp_width = c.blocks[0]
        plain = settings | {
            "num_attention_heads": heads,
            "num_key_value_heads": key_heads,
            "head_dim": c.head_size,
            "intermediate_size": mlp_width,
        }
        if settings["model_type"] != "llama" or c.width % heads == 0:
            return plain
        # transformers refuses a Llama whose heads do not divide its width. Without a window, its
        # Mistral is the same model, and may have such heads.
        if not c.biased:
            mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
            sizes = {"max_position_embeddings": c.positions, "sliding_window": None}
            return plain | mistral | sizes
    return settings | {BLOCKS: [block._asdict() for block in c.blocks]}


def find(name: PathLike) -> Path:
    """The folder of a model, which is downloaded if `name` is a name on the Hub."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise _refusal(f"{name} is a file. Name the model's folder, which has its config.json.")
    hub = require("huggingface_hub", "Downloading a model")
    try:
        return Path(hub.snapshot_download(str(name), allow_patterns=_DOWNLOADED))
    except hub.errors.HFValidationError:
        raise _refusal(f"{name} is neither a folder nor a name like owner/model.") from None
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        raise _refusal(
            f"{name} is not a folder, and the Hugging Face Hub did not give it: {cause}"
        ) from error


def param_paths(model: LanguageModel, files: ModelFiles) -> dict[str, str]:
    """The path of the param that each stored tensor holds. A tied head may be stored twice."""
    needed = {_stored_name(path): path for path in _param_shapes(model.module)}
    paths = needed | ({_HEAD: needed[_embedding(model.module)]} if model.config.tied else {})
    found = {key: paths[name] for key in files.tensors if (name := _without_prefix(key)) in paths}
    for name, path in needed.items():
        if path not in found.values():
            raise _refusal(f"{files.path} lacks {name}, which its config.json calls for.")
    for name in sorted(map(_without_prefix, files.tensors.keys() - found.keys())):
        # Old files also hold attention masks and rotary frequencies.
        if name.endswith((".weight", ".bias")) and not name.endswith(".attn.bias"):
            raise _refusal(f"{files.path} holds {name}, which its config.json has no place for.")
    return found


def _refusal(message: str) -> ValueError:
    """An error that quotes the names of files or tensors, which may hold any character."""
    return ValueError(printable(message))


@functools.lru_cache(maxsize=4)
def _param_shapes(module: Module) -> dict[str, tuple[int, ...]]:
    variables = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 1), np.int32))
    return {path: leaf.shape for path, leaf in flatten(variables["params"]).items()}


def _token_ids(value: Any, module: Module) -> tuple[int, ...]:
    listed = value if isinstance(value, list) else [value]
    return tuple(x for x in listed if isinstance(x, int) and 0 <= x < module.config.vocab)


def _embedding(module: Module) -> str:
    return "wte.weight" if isinstance(module, gpt2.GPT2) else "embed_tokens.weight"


def _untie_if_different(module: Module, files: ModelFiles) -> Module:
    """As in `transformers`, a stored head that differs from the embedding wins over the config."""
    names = [key for key in files.tensors if _without_prefix(key) in (_HEAD, _embedding(module))]
    if not module.config.tied or len(names) != 2 or files.tied(*names):
        return module
    warnings.warn(
        f"config.json ties the output layer to the embedding, but {_HEAD} differs from it, so both "
        "are used as they are stored. Set tie_word_embeddings to false.",
        stacklevel=4,
    )
    return module.clone(config=dataclasses.replace(module.config, tied=False))


def _stored_name(path: str) -> str:
    """PyTorch calls a kernel, a scale and an embedding alike `weight`."""
    *modules, leaf = path.split("/")
    return ".".join([*modules, "bias" if leaf == "bias" else "weight"])


def _without_prefix(name: str) -> str:
    return name.removeprefix("transformer.").removeprefix("model.")


def _reorient(array: np.ndarray, path: str, model: LanguageModel) -> np.ndarray:
    """Files hold kernels as `(out, in)`, but for those of GPT-2's blocks, which are as in Flax."""
    is_linear = isinstance(model.module, llama.Llama) or path == "lm_head/kernel"
    return array.T if is_linear and path.endswith("/kernel") else array
