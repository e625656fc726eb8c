"""Hugging Face checkpoints, read into the models and written back."""

import contextlib
import dataclasses
import json
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.models import gpt2, llama
from jaxsparse.models.extra import require
from jaxsparse.models.language_model import LanguageModel
from jaxsparse.models.text import read_text
from jaxsparse.storage.containers import open_container, write_container
from jaxsparse.storage.errors import FileFormatError, PathLike
from jaxsparse.storage.streams import ChunkedArray, LazyArray

Module = gpt2.GPT2 | llama.Llama

# What `transformers` reads beside the weights.
SIDE_FILES = ["*config.json", "tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "*.jinja"]
INDEX = "model.safetensors.index.json"
HEAD = "lm_head.weight"


def load(name: PathLike, *, host: bool = False) -> tuple[LanguageModel, PyTree]:
    """Reads a GPT-2, Llama, Mistral, Qwen2 or Qwen3, and returns the model and its params.

    Args:
        name: A folder, or a name on the Hugging Face Hub.
        host: Whether the params are NumPy arrays in the checkpoint's dtype, rather than float32
            JAX arrays. Activations are float32 either way.

    Raises:
        ValueError: If the config and the weights disagree, or the model is of another kind.
    """
    folder = find(name)
    module = _read_module(folder / "config.json")
    with _open_weights(folder) as files:
        tensors = {key: tensor for file in files.values() for key, tensor in file.items()}
        module = _untie_if_different(module, tensors)
        shapes, params = param_shapes(module), {}
        for key, path in _placement(module, tensors, folder).items():
            if path not in params:
                array = _reorient(tensors[key].load(), path, module)
                if array.shape != shapes[path]:
                    raise ValueError(
                        f"{key} has shape {tensors[key].shape}; config.json implies "
                        f"{_reorient(np.broadcast_to(0, shapes[path]), path, module).shape}."
                    )
                params[path] = array if host else jnp.asarray(array.astype(np.float32, order="C"))
    return LanguageModel(module, folder), traverse_util.unflatten_dict(params, sep="/")


def save(model: LanguageModel, params: PyTree, folder: PathLike) -> None:
    """Writes the model to a new folder that `transformers` loads.

    The weights get the files, names and dtypes that they came with, and the config and the
    tokenizer are copied.
    """
    folder, leaves = Path(folder), flatten(params)
    check_destination(folder)
    for path, shape in param_shapes(model.module).items():
        if path not in leaves or np.shape(leaves[path]) != shape:
            raise ValueError(f"The params need {path!r} with the shape {shape}, as the model has.")
    folder.mkdir(parents=True, exist_ok=True)
    with _open_weights(model.folder) as files:
        tensors = {key: tensor for file in files.values() for key, tensor in file.items()}
        paths = _placement(model.module, tensors, model.folder)

        def chunks(key: str) -> Iterator[np.ndarray]:
            if key not in paths:
                yield from tensors[key].slabs()
                return
            array = _reorient(np.asarray(leaves[paths[key]]), paths[key], model.module)
            yield np.asarray(array, tensors[key].dtype, order="C")

        for name, file in files.items():
            arrays = {
                key: ChunkedArray(old.shape, old.dtype, chunks(key)) for key, old in file.items()
            }
            write_container(folder / name, "safetensors", arrays, lambda: {"format": "pt"})
    for pattern in [*SIDE_FILES, INDEX]:
        for file_path in filter(Path.is_file, model.folder.glob(pattern)):
            shutil.copyfile(file_path, folder / file_path.name)


def check_destination(folder: Path) -> None:
    """Refuses to write over anything, least of all the dense model."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already holds something. Choose a new or empty folder.")


def find(name: PathLike) -> Path:
    """The folder of a model, which is downloaded if `name` is a name on the Hub."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists():
        raise ValueError(f"{name} is a file. Name the model's folder, which has its config.json.")
    hub = require("huggingface_hub", "Downloading a model")
    patterns = [*SIDE_FILES, INDEX, "model.safetensors", "model-*.safetensors"]
    try:
        return Path(hub.snapshot_download(str(name), allow_patterns=patterns))
    except hub.errors.HFValidationError:
        raise ValueError(f"{name} is neither a folder nor a name like owner/model.") from None
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name} is not a folder, and the Hugging Face Hub did not give it: {cause}"
        ) from error


def param_shapes(module: Module) -> dict[str, tuple[int, ...]]:
    """The shape of each of a module's params, by path."""
    variables = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 1), np.int32))
    return {path: leaf.shape for path, leaf in flatten(variables["params"]).items()}


def _read_module(file: Path) -> Module:
    settings = _read_json(file)
    kind, kinds = settings.get("model_type"), ["gpt2", *llama.DEFAULTS]
    if kind not in kinds:
        raise ValueError(
            f"{file} has model_type {kind!r}, and only {', '.join(kinds)} are built in. Any other "
            "model that runs in JAX can be pruned from Python: pass its function to js.one_shot."
        )
    if settings.get("quantization_config"):
        raise ValueError(f"{file.parent} is quantised. Prune the model that it was made from.")
    try:
        if kind == "gpt2":
            return gpt2.GPT2(gpt2.Config.from_json(settings))
        return llama.Llama(llama.Config.from_json(settings))
    except ValueError as error:
        raise FileFormatError(file, str(error)) from None


def _embedding(module: Module) -> str:
    return "wte.weight" if isinstance(module, gpt2.GPT2) else "embed_tokens.weight"


def _untie_if_different(module: Module, tensors: Mapping[str, LazyArray]) -> Module:
    """As in `transformers`, a stored head that differs from the embedding wins over the config."""
    named = {_without_prefix(key): tensor for key, tensor in tensors.items()}
    head, table = named.get(HEAD), named.get(_embedding(module))
    if not module.config.tied or head is None or table is None:
        return module
    if head.shape == table.shape and all(map(np.array_equal, head.slabs(), table.slabs())):
        return module
    warnings.warn(
        f"config.json ties the output layer to the embedding, but {HEAD} differs from it, so both "
        "are used as they are stored. Set tie_word_embeddings to false.",
        stacklevel=3,
    )
    return module.clone(config=dataclasses.replace(module.config, tied=False))


def _placement(module: Module, tensors: Mapping[str, LazyArray], folder: Path) -> dict[str, str]:
    """The path of the param that each stored tensor holds. A tied head may be stored twice."""
    paths = {_stored_name(path): path for path in param_shapes(module)}
    needed = dict(paths)
    if module.config.tied:
        paths[HEAD] = paths[_embedding(module)]
    found = {key: paths[name] for key in tensors if (name := _without_prefix(key)) in paths}
    for name, path in needed.items():
        if path not in found.values():
            raise ValueError(f"{folder} lacks {name}, which its config.json calls for.")
    for key in sorted(tensors.keys() - found.keys()):
        # Old files also hold attention masks and rotary frequencies.
        if key.endswith((".weight", ".bias")) and not key.endswith(".attn.bias"):
            raise ValueError(
                f"{folder} holds {_without_prefix(key)}, which its config.json has no place for."
            )
    for key in found:
        if not jnp.issubdtype(tensors[key].dtype, jnp.floating):
            raise ValueError(f"{key} is {tensors[key].dtype}, but weights must be floats.")
    return found


def _stored_name(path: str) -> str:
    """PyTorch calls a kernel, a scale and an embedding alike `weight`."""
    *modules, leaf = path.split("/")
    return ".".join([*modules, "bias" if leaf == "bias" else "weight"])


def _without_prefix(name: str) -> str:
    return name.removeprefix("transformer.").removeprefix("model.")


def _reorient(array: np.ndarray, path: str, module: Module) -> np.ndarray:
    """Files hold kernels as `(out, in)`, but for those of GPT-2's blocks, which are as in Flax."""
    is_linear = isinstance(module, llama.Llama) or path == "lm_head/kernel"
    return array.T if is_linear and path.endswith("/kernel") else array


@contextlib.contextmanager
def _open_weights(folder: Path) -> Iterator[dict[str, dict[str, LazyArray]]]:
    if (folder / "model.safetensors").is_file():
        names = ["model.safetensors"]
    elif (folder / INDEX).is_file():
        names = sorted({Path(n).name for n in _read_json(folder / INDEX)["weight_map"].values()})
    else:
        raise ValueError(f"{folder} has no model.safetensors. Save it with `save_pretrained`.")
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(open_container(folder / name, "safetensors")).arrays
            for name in names
        }


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise FileFormatError(path, f"it is not valid JSON: {error}") from None
