"""Which stored tensor holds which param, and which way round."""

from collections.abc import Collection

import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import printable
from jaxsparse.models.architectures.base import HEAD
from jaxsparse.models.model import Model
from jaxsparse.storage.model_files import ModelFiles

HEAD_TENSOR = f"{HEAD}.weight"


def param_paths(model: Model, files: ModelFiles) -> dict[str, str]:
    """The path of the param that each stored tensor holds. A tied head may be stored twice."""
    paths = {_stored_name(path): path for path in model.param_shapes}
    if model.config.tied:
        paths[HEAD_TENSOR] = f"{model.architecture.embedding}/embedding"
    found = {}
    for name in files.tensors:
        short_name = _with_current_ending(name.removeprefix(model.architecture.prefix))
        if short_name in paths:
            found[name] = paths[short_name]
    return found


def check_names(model: Model, files: ModelFiles, elsewhere: Collection[str]) -> None:
    """Refuses files that lack a param that is not `elsewhere`, or hold what would be ignored."""
    found = param_paths(model, files)
    stored_paths = {*found.values(), *elsewhere}
    for path in model.param_shapes:
        if path not in stored_paths:
            raise _refusal(files, f"lacks {_stored_name(path)}, which its config.json calls for.")
    for name in sorted(files.tensors.keys() - found.keys()):
        short_name = name.removeprefix(model.architecture.prefix)
        if name.startswith(model.architecture.dropped):
            continue
        if "scale" in name.rpartition(".")[2]:
            advice = "Prune the model that it was made from."
            raise _refusal(files, f"holds {short_name}, so the model is quantized. {advice}")
        if not name.endswith(model.architecture.buffers):
            raise _refusal(files, f"holds {short_name}, which its config.json has no place for.")


def buffer_names(model: Model, files: ModelFiles) -> list[str]:
    """The stored tensors that are no params, such as attention masks, of blocks that remain."""
    architecture = model.architecture
    block_name = architecture.block.replace("/", ".")
    any_block = block_name.format("")
    own_blocks = tuple(block_name.format(f"{index}.") for index in range(model.config.depth))
    names = []
    for name in files.tensors:
        short_name = name.removeprefix(architecture.prefix)
        block_is_gone = short_name.startswith(any_block) and not short_name.startswith(own_blocks)
        if name.endswith(architecture.buffers) and not block_is_gone:
            names.append(name)
    return names


def reorient(model: Model, path: str, array: np.ndarray) -> np.ndarray:
    """A stored tensor as its param, or a param or its mask as it is stored."""
    if not path.endswith("/kernel"):
        return array
    if model.architecture.stores_in_out and path != f"{HEAD}/kernel":
        return array
    return array.T


def _stored_name(path: str) -> str:
    """PyTorch calls a kernel, a scale and an embedding alike `weight`."""
    *modules, leaf = path.split("/")
    return ".".join([*modules, "bias" if leaf == "bias" else "weight"])


def _with_current_ending(name: str) -> str:
    """Checkpoints that came from TensorFlow call a norm's params `gamma` and `beta`."""
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    return name.replace("LayerNorm.beta", "LayerNorm.bias")


def _refusal(files: ModelFiles, problem: str) -> InputError:
    return InputError(printable(f"{files.path} {problem}"))
