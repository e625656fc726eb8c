"""What an encoder's folder says of its task: the head, the labels and the loss that suits them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from jaxsparse.core.errors import InputError
from jaxsparse.models import sentence_modules
from jaxsparse.models.architectures import bert
from jaxsparse.models.architectures.settings import Settings

_MOST_LABELS = 2**20


def with_task(
    config: bert.Config, module: type[bert.EncoderModule], settings: Settings, folder: Path
) -> bert.Config:
    """The config with its pooling and its head. A checkpoint without a task is refused."""
    embedder = sentence_modules.read_embedder(folder, config)
    if embedder is not None:
        return embedder

    classes = settings.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    if name.endswith("ForSequenceClassification"):
        hidden, activation, output = module.classifier
        head = (
            bert.HeadLayer(hidden, config.width, activation),
            bert.HeadLayer(output, len(read_labels(settings.values))),
        )
        return dataclasses.replace(config, task="classification", pooling=("cls",), head=head)
    if name.endswith("ForTokenClassification"):
        output_layer = bert.HeadLayer("classifier", len(read_labels(settings.values)))
        return dataclasses.replace(config, task="tokens", pooling=(), head=(output_layer,))
    raise InputError(
        f"architectures is {classes!r}, but an encoder must be a sequence classifier, a token "
        "classifier or a sentence-transformers model with a modules.json. Fine-tune it for one of "
        "those tasks first, or pass a JAX function of your own to js.prune_channels."
    )


def read_labels(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """A classifier's labels by index, with the names that `transformers` gives them."""
    names = settings.get("id2label")
    if names is None:
        count = Settings(settings, {}).size("num_labels", if_null=2, most=_MOST_LABELS)
        return tuple(f"LABEL_{index}" for index in range(count))
    indices = [str(index) for index in range(len(names))] if isinstance(names, dict) else []
    if not indices or set(names) != set(indices):
        raise InputError("id2label must give a name to each index, from 0 and without gaps.")
    return tuple(str(names[index]) for index in indices)


def read_loss(config: bert.Config, settings: Mapping[str, Any]) -> Literal["kl", "mse"]:
    """Gives "kl" if the outputs go into a softmax, and otherwise "mse"."""
    if config.task == "embedding" or config.head[-1].features == 1:
        return "mse"
    if config.task == "tokens":
        return "kl"
    independent = settings.get("problem_type") in ("regression", "multi_label_classification")
    return "mse" if independent else "kl"
