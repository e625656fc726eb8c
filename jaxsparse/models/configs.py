"""A model's `config.json`: the module that it describes, and what it says after shrinking."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import printable
from jaxsparse.models import architectures, sentence_modules, tasks
from jaxsparse.models.architectures import bert
from jaxsparse.models.architectures.base import Transformer
from jaxsparse.models.architectures.settings import BLOCKS, Settings
from jaxsparse.storage.errors import FileFormatError
from jaxsparse.storage.huggingface import read_json

_COMPRESSION_KEYS = ("quantization_config", "compression_config")
_QUANTIZED = "the model is quantized. Prune the model that it was made from."
# Files that change what the weights beside them mean.
_REFUSED_FILES = {
    "hf_quant_config.json": _QUANTIZED,
    "quantize_config.json": _QUANTIZED,
    "adapter_config.json": (
        "the model has an adapter, which would be ignored. Merge it into the weights, as PEFT's "
        "merge_and_unload does, and save the model to a new folder."
    ),
}

FILES = ("config.json", "generation_config.json", *_REFUSED_FILES, *sentence_modules.FILES)
"""All that this module reads."""


def read_module(folder: Path) -> Transformer:
    """The module that a folder describes. What it would compute wrongly is refused."""
    for name, cause in _REFUSED_FILES.items():
        if (folder / name).exists():
            raise FileFormatError(folder / name, cause)
    file = folder / "config.json"
    given = read_json(file)
    kind = given.get("model_type")
    known = architectures.model_types()
    if kind not in known:
        message = (
            f"{file} has model_type {kind!r}, and only {', '.join(known)} are built in. Any "
            "other model that runs in JAX can be pruned from Python: pass its function to "
            "js.one_shot."
        )
        raise InputError(printable(message))
    for key in _COMPRESSION_KEYS:
        if given.get(key) and not _only_describes_zeros(given[key]):
            raise FileFormatError(file, f"it has a {key}, so {_QUANTIZED}")
    architecture = architectures.for_model_type(given["model_type"])
    settings = Settings(given, architecture.defaults[given["model_type"]])
    try:
        is_encoder = issubclass(architecture.module, bert.EncoderModule)
        settings.choice("is_causal", (not is_encoder, None))
        settings.choice("attention_chunk_size", (None,))
        settings.choice("per_layer_config", (None, {}))
        config: Any = architecture.read_config(settings)
        if issubclass(architecture.module, bert.EncoderModule):
            config = tasks.with_task(config, architecture.module, settings, folder)
        return architecture.module(config)
    except FileFormatError:  # It names another file.
        raise
    except InputError as error:
        raise FileFormatError(file, str(error)) from None


def read_token_ids(folder: Path, key: str, vocab: int) -> tuple[int, ...]:
    """The ids under `bos_token_id` or `eos_token_id`, where `generation_config.json` wins."""
    given = read_json(folder / "config.json")
    kind = given["model_type"]
    settings = {**architectures.for_model_type(kind).defaults[kind], **given}
    if (folder / "generation_config.json").exists():
        settings |= read_json(folder / "generation_config.json")
    value = settings.get(key)
    listed = value if isinstance(value, list) else [value]
    return tuple(each for each in listed if isinstance(each, int) and 0 <= each < vocab)


def shrunk_settings(module: Transformer, old: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a shrunk model, in the terms of `transformers` wherever those suffice."""
    # A pattern such as 2:4 does not outlast the removal of inputs.
    outdated = (BLOCKS, *_COMPRESSION_KEYS)
    settings = {key: value for key, value in old.items() if key not in outdated}
    architecture = architectures.for_module(module)
    settings[architecture.depth_key] = module.config.depth
    if "num_hidden_layers" in settings:  # In every family, it wins over the family's own key.
        settings["num_hidden_layers"] = module.config.depth
    settings |= architecture.block_settings(module.config, settings)
    ordinary = architecture.write_config(module.config, settings)
    if ordinary is not None:
        return ordinary
    if not module.config.blocks:  # Only the depth has changed.
        return settings
    return settings | {BLOCKS: [block._asdict() for block in module.config.blocks]}


def _only_describes_zeros(compression: Any) -> bool:
    """Whether this is compressed-tensors' note on the sparsity of plain floating-point weights."""
    if not isinstance(compression, dict) or compression.get("quant_method") != "compressed-tensors":
        return False
    if any(map(compression.get, ("config_groups", "kv_cache_scheme", "transform_config"))):
        return False
    sparsity = compression.get("sparsity_config")
    return isinstance(sparsity, dict) and sparsity.get("format") == "dense"
