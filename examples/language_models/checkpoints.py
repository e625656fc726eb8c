"""Hugging Face checkpoints, read into the Flax models and written back."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
import tokenizers
from flax import traverse_util

from examples.language_models import gpt2, llama

Params = dict[str, Any]

ARCHITECTURES = {"gpt2": (gpt2.GPT2, gpt2.Config), "llama": (llama.Llama, llama.Config)}
# What `transformers` reads beside the weights.
SIDE_FILES = ["*config.json", "tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "*.jinja"]
INDEX = "model.safetensors.index.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model, its float32 parameters, and the folder that they came from."""

    model: gpt2.GPT2 | llama.Llama
    params: Params
    folder: Path

    @property
    def head(self) -> list[str]:
        """Selects the output layer, if it has weights of its own. It is usually left dense."""
        return ["lm_head"] if "lm_head" in self.params else []

    def logits(self, params: Params, ids: jax.Array) -> jax.Array:
        return self.model.apply({"params": params}, ids)

    def encode(self, text: str) -> list[int]:
        """The ids of the whole text, without special tokens."""
        path = self.folder / "tokenizer.json"
        if not path.is_file():
            raise ValueError(f"{path} is missing. Save the model's fast tokenizer in that folder.")
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
        if hasattr(tokenizer, "compile"):  # tokenizers 1.0; `transformers` still pins 0.x
            tokenizer.truncation = tokenizer.padding = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_truncation()
            tokenizer.no_padding()
        return tokenizer.encode(text, add_special_tokens=False).ids


def load(name: str | Path) -> Checkpoint:
    """Reads a GPT-2 or Llama from a folder, or by its name on the Hugging Face Hub."""
    folder = Path(name) if Path(name).is_dir() else download(str(name))
    settings = read_json(folder / "config.json")
    kind = settings.get("model_type")
    if kind not in ARCHITECTURES:
        raise ValueError(f"{name} has model_type {kind!r}; choose one of {list(ARCHITECTURES)}.")
    if settings.get("quantization_config"):
        raise ValueError(f"{name} is quantised. Prune the model that it was made from.")
    architecture, config = ARCHITECTURES[kind]
    try:
        model = architecture(config.from_json(settings))
    except KeyError as key:
        raise ValueError(f"{folder / 'config.json'} lacks {key}, which a {kind} needs.") from None
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), int))["params"]

    stored = {}
    for path in weight_files(folder):
        stored |= {without_prefix(key): tensor for key, tensor in read_tensors(path).items()}
    params = {}
    for keys, leaf in traverse_util.flatten_dict(shapes).items():
        if stored_name(keys) not in stored:
            raise ValueError(f"{name} lacks {stored_name(keys)}, which its config.json calls for.")
        tensor = reorient(stored.pop(stored_name(keys)), keys, model)
        if tensor.shape != leaf.shape:
            raise ValueError(
                f"{stored_name(keys)} has shape {tensor.shape}; config.json implies {leaf.shape}."
            )
        params[keys] = jnp.asarray(np.ascontiguousarray(tensor, np.float32))
    # A tied head may be stored again, and old files hold attention masks and rotary frequencies.
    if unused := [key for key in stored if key.endswith(".weight") and key != "lm_head.weight"]:
        raise ValueError(f"{name} holds {unused[0]}, which its config.json has no place for.")
    return Checkpoint(model, traverse_util.unflatten_dict(params), folder)


def save(source: Checkpoint, params: Params, folder: Path) -> None:
    """Writes a copy of `source` that holds `params`, under the names and dtypes it had."""
    check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    new = {
        stored_name(keys): reorient(np.asarray(leaf), keys, source.model)
        for keys, leaf in traverse_util.flatten_dict(params).items()
    }
    for path in weight_files(source.folder):
        tensors = {
            key: np.asarray(new.get(without_prefix(key), old), old.dtype, order="C")
            for key, old in read_tensors(path).items()
        }
        safetensors.numpy.save_file(tensors, folder / path.name, metadata={"format": "pt"})
    for pattern in [*SIDE_FILES, INDEX]:
        for path in filter(Path.is_file, source.folder.glob(pattern)):
            shutil.copyfile(path, folder / path.name)


def check_destination(folder: Path) -> None:
    """Refuses to write over anything, least of all the dense model."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already holds something. Choose a new or empty folder.")


def download(name: str) -> Path:
    patterns = [*SIDE_FILES, INDEX, "model.safetensors", "model-*.safetensors"]
    try:
        huggingface_hub.utils.validate_repo_id(name)
    except ValueError:
        raise ValueError(f"{name} is neither a folder nor a name like owner/model.") from None
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))


def weight_files(folder: Path) -> list[Path]:
    """Those that `transformers` would read. Other variants and stale shards may lie beside them."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if (folder / INDEX).is_file():
        names = read_json(folder / INDEX).get("weight_map", {}).values()
        return [folder / name for name in sorted(set(names))]
    raise ValueError(f"{folder} has no model.safetensors. Save the model with `save_pretrained`.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or incomplete ({error}). Fetch it again.") from None


def stored_name(keys: tuple[str, ...]) -> str:
    """PyTorch calls a kernel, a scale and an embedding alike `weight`."""
    return ".".join([*keys[:-1], "bias" if keys[-1] == "bias" else "weight"])


def without_prefix(name: str) -> str:
    return name.removeprefix("transformer.").removeprefix("model.")


def reorient(tensor: np.ndarray, keys: tuple[str, ...], model: object) -> np.ndarray:
    """Llama's files hold kernels as `(out, in)`; GPT-2's hold them as Flax does."""
    return tensor.T if keys[-1] == "kernel" and isinstance(model, llama.Llama) else tensor
