"""The files that sentence-transformers adds to a model's folder."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxsparse.core.errors import InputError
from jaxsparse.models.architectures import bert
from jaxsparse.models.architectures.settings import Settings
from jaxsparse.storage.errors import FileFormatError
from jaxsparse.storage.huggingface import read_json, read_json_value

MODULES = "modules.json"
_MODEL_CONFIG = "config_sentence_transformers.json"
# The first releases had a name for each family.
_TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json" for family in ("bert", "roberta", "distilbert", "xlm-roberta")
)
FILES = (MODULES, _MODEL_CONFIG, *_TRANSFORMER_CONFIGS)
"""All that this module reads at the top of a folder."""

# In the order in which their results are concatenated.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens")
_ACTIVATIONS = {
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.linear.Identity": "identity",
}

# These change the tokens or the outputs in ways that are not built in.
_UNSUPPORTED = (
    "truncate_dim",
    "processing_kwargs",
    "query_length",
    "document_length",
    "query_expansion",
    "tokenizer_name_or_path",
    "model_args",
    "model_kwargs",
    "tokenizer_args",
    "processor_kwargs",
    "config_args",
    "config_kwargs",
    "use_residual",
)


class Module(NamedTuple):
    """An entry of `modules.json`: the name of its class, and its subfolder."""

    kind: str
    path: str


class TextSettings(NamedTuple):
    """What sentence-transformers does to a text before and while it tokenizes it."""

    prompt: str
    lower_case: bool
    max_length: int | None


def read_modules(folder: Path) -> list[Module]:
    """The modules after the transformer. A folder without a `modules.json` has none."""
    file = folder / MODULES
    if not file.exists():
        return []
    listed = read_json_value(file)
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise FileFormatError(file, "it is not a list of JSON objects")
    modules = []
    for entry in listed:
        kind = str(entry.get("type"))
        if kind.startswith("sentence_transformers."):
            kind = kind.rpartition(".")[2]
        modules.append(Module(kind, str(entry.get("path"))))

    kinds = " ".join(module.kind for module in modules)
    if not re.fullmatch("Transformer( Pooling( Dense)*( Normalize)?)?", kinds):
        raise FileFormatError(
            file,
            f"it lists the modules {kinds!r}. Only a Transformer is supported, then Pooling, any "
            "Dense modules and Normalize, in that order.",
        )
    if modules[0].path not in ("", "."):
        raise FileFormatError(
            file,
            f"its Transformer is in the subfolder {modules[0].path!r}. Load the model and save it "
            "with a current sentence-transformers, which puts it at the top.",
        )
    for module in modules[1:]:
        if not re.fullmatch(r"[0-9]+_\w+", module.path):
            cause = f"it puts {module.kind} in {module.path!r}, not in a folder like 1_Pooling."
            raise FileFormatError(file, cause)
    return modules[1:]


def read_embedder(folder: Path, config: bert.Config) -> bert.Config | None:
    """The config with the folder's pooling, Dense and Normalize modules, if it has a pooling."""
    modules = read_modules(folder)
    text_settings = read_text_settings(folder)
    if not modules:
        return None
    with _settings(folder / modules[0].path / "config.json") as settings:
        pooling = _read_pooling(settings)
        if text_settings.prompt:
            settings.choice("include_prompt", (True, None))

    head = []
    features = config.width * len(pooling)
    for module in modules:
        if module.kind == "Dense":
            with _settings(folder / module.path / "config.json") as settings:
                head.append(_read_dense(settings, module.path, features))
            features = head[-1].features
        elif module.kind == "Normalize" and (folder / module.path / "config.json").exists():
            with _settings(folder / module.path / "config.json") as settings:
                _check_acts_on_embedding(settings)
    normalize = modules[-1].kind == "Normalize"
    return dataclasses.replace(
        config, task="embedding", pooling=pooling, head=tuple(head), normalize=normalize
    )


def read_text_settings(folder: Path) -> TextSettings:
    """The settings that apply to every text. sentence-transformers needs `modules.json` for any."""
    prompt = ""
    if not (folder / MODULES).exists():
        return TextSettings(prompt, lower_case=False, max_length=None)
    if (folder / _MODEL_CONFIG).exists():
        with _settings(folder / _MODEL_CONFIG) as settings:
            settings.choice("model_type", ("SentenceTransformer", "CrossEncoder", None))
            prompt = _read_prompt(settings)
    for name in _TRANSFORMER_CONFIGS:
        if (folder / name).exists():
            with _settings(folder / name) as settings:
                tasks = ("feature-extraction", "sequence-classification", None)
                settings.choice("transformer_task", tasks)
                settings.choice("module_output_name", ("token_embeddings", "scores", None))
                limited = settings.get("max_seq_length") is not None
                max_length = settings.size("max_seq_length") if limited else None
                return TextSettings(prompt, settings.flag("do_lower_case"), max_length)
    return TextSettings(prompt, lower_case=False, max_length=None)


def _read_prompt(settings: Settings) -> str:
    name = settings.get("default_prompt_name")
    if name is None:
        return ""
    prompts = settings.get("prompts")
    prompt = prompts.get(str(name)) if isinstance(prompts, dict) else None
    if not isinstance(prompt, str):
        raise InputError(f"default_prompt_name is {name!r}, but prompts has no such text.")
    return prompt


def _read_pooling(settings: Settings) -> tuple[str, ...]:
    modes = settings.get("pooling_mode")
    if modes is None:
        modes = [mode for flag, mode in _POOLING_FLAGS.items() if settings.flag(flag)]
    if not isinstance(modes, list):
        modes = [modes]
    for mode in modes:
        if mode not in _POOLING_MODES:
            supported = ", ".join(_POOLING_MODES)
            raise InputError(f"the pooling is {mode!r}, and only these are supported: {supported}.")
    return tuple(modes) or ("mean",)


def _read_dense(settings: Settings, path: str, inputs: int) -> bert.HeadLayer:
    _check_acts_on_embedding(settings)
    settings.choice("in_features", (inputs,))
    settings.values.setdefault("activation_function", "torch.nn.modules.activation.Tanh")
    activation = _ACTIVATIONS[settings.choice("activation_function", tuple(_ACTIVATIONS))]
    bias = settings.get("bias") is None or settings.flag("bias")
    return bert.HeadLayer(f"{path}.linear", settings.size("out_features"), activation, bias)


def _check_acts_on_embedding(settings: Settings) -> None:
    for key in ("module_input_name", "module_output_name"):
        settings.choice(key, ("sentence_embedding", None))


@contextlib.contextmanager
def _settings(file: Path) -> Iterator[Settings]:
    """The entries of a JSON file. An error in one of them names the file."""
    if not file.exists():
        raise FileFormatError(file, f"it is missing, but {MODULES} calls for it.")
    settings = Settings(read_json(file), {})
    try:
        for key in _UNSUPPORTED:
            if settings.get(key):
                raise InputError(f"{key} is {settings.get(key)!r}, which is not supported.")
        yield settings
    except InputError as error:
        raise FileFormatError(file, str(error)) from None
