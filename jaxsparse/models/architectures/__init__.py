"""The table of model families.

To add one, write a file like `gpt2.py`, which ends with an `Architecture`, and add that below.
"""

from jaxsparse.models.architectures import bert_families, gpt2, llama
from jaxsparse.models.architectures.base import Architecture

ARCHITECTURES: tuple[Architecture, ...] = (
    gpt2.ARCHITECTURE,
    llama.ARCHITECTURE,
    bert_families.BERT,
    bert_families.DISTILBERT,
    bert_families.ROBERTA,
)


def model_types() -> list[str]:
    """Every `model_type` that a `config.json` may have."""
    names: list[str] = []
    for architecture in ARCHITECTURES:
        names += architecture.defaults
    return names


def for_model_type(model_type: str) -> Architecture:
    """The family of one of the `model_types`."""
    return next(each for each in ARCHITECTURES if model_type in each.defaults)


def for_module(module: object) -> Architecture:
    """The family whose Flax module this is."""
    return next(each for each in ARCHITECTURES if type(module) is each.module)
