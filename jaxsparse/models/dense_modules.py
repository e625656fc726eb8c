"""The weights of sentence-transformers' Dense modules, which have a file each in a subfolder."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import printable
from jaxsparse.models.encoder import Encoder
from jaxsparse.models.model import Model
from jaxsparse.storage.containers import write_container
from jaxsparse.storage.errors import FileFormatError
from jaxsparse.storage.model_files import open_model
from jaxsparse.storage.streams import ChunkedArray, LazyArray, in_memory


def param_paths(model: Model) -> dict[str, dict[str, str]]:
    """For each module's file, the path of the param that each of its tensors holds."""
    if not isinstance(model, Encoder) or model.task != "embedding":
        return {}
    files = {}
    for layer in model.config.head:
        paths = {"linear.weight": f"{layer.name}/kernel"}
        if layer.bias:
            paths["linear.bias"] = f"{layer.name}/bias"
        files[layer.name.removesuffix(".linear") + "/model.safetensors"] = paths
    return files


def read_tensors(model: Model) -> dict[str, LazyArray]:
    """The modules' tensors as they are stored, by the paths of their params."""
    tensors = {}
    for file, paths in param_paths(model).items():
        if not (model.folder / file).exists():
            cause = "it is missing. Pickled weights are never opened: convert them first."
            raise FileFormatError(model.folder / file, cause)
        with open_model(model.folder / file) as files:
            if files.tensors.keys() != paths.keys():
                message = f"{files.path} must hold {' and '.join(paths)}, and nothing else."
                raise InputError(printable(message))
            for name, path in paths.items():
                tensors[path] = in_memory(f"{name} in {file}", files.tensors[name].load())
    return tensors


def file_contents(model: Model, leaves: Mapping[str, np.ndarray]) -> dict[str, bytes]:
    """The content of each module's file, for these params by path."""
    contents = {}
    for file, paths in param_paths(model).items():
        arrays = {}
        for name, path in paths.items():
            stored = np.ascontiguousarray(leaves[path].T)
            arrays[name] = ChunkedArray(stored.shape, stored.dtype, iter([stored]))
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder) / "model.safetensors"
            write_container(draft, "safetensors", arrays, lambda: {"format": "pt"})
            contents[file] = draft.read_bytes()
    return contents
