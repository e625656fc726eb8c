"""BERT, DistilBERT, RoBERTa and XLM-R: what their checkpoints and configs call each thing."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxsparse.core.errors import InputError
from jaxsparse.core.layout import Shape
from jaxsparse.models.architectures import bert
from jaxsparse.models.architectures.base import Architecture
from jaxsparse.models.architectures.settings import MOST_BLOCKS, BlockSizes, Settings


class Bert(bert.EncoderModule):
    """The encoder with BERT's names."""

    names = bert.Names(
        block="encoder.layer.{}",
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        attention_output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        mlp_norm="output.LayerNorm",
    )
    classifier = ("pooler.dense", "tanh", "classifier")


class Roberta(Bert):
    """RoBERTa and XLM-R, which name their blocks as BERT does."""

    classifier = ("classifier.dense", "tanh", "classifier.out_proj")


class DistilBert(bert.EncoderModule):
    """The encoder with DistilBERT's names."""

    names = bert.Names(
        block="transformer.layer.{}",
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    classifier = ("pre_classifier", "relu", "classifier")


class _Keys(NamedTuple):
    """The entries of `config.json` that the families name differently."""

    width: str
    depth: str
    heads: str
    mlp_width: str
    activation: str


_BERT_KEYS = _Keys(
    "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act"
)
_DISTILBERT_KEYS = _Keys("dim", "n_layers", "n_heads", "hidden_dim", "activation")

_SHARED_DEFAULTS = {"vocab_size": 30522, "max_position_embeddings": 512, "pad_token_id": 0}
_BERT = _SHARED_DEFAULTS | {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}
_DISTILBERT = _SHARED_DEFAULTS | {
    "dim": 768,
    "n_layers": 6,
    "n_heads": 12,
    "hidden_dim": 3072,
    "activation": "gelu",
}
_XLM_ROBERTA = _BERT | {"pad_token_id": 1}
_ROBERTA = _XLM_ROBERTA | {"vocab_size": 50265}

# transformers reads these of BERT's keys in a DistilBERT's config too, and they win.
_DISTILBERT_ALIASES = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
}
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
# Only BERT's sequence classifier uses the pooler, but other checkpoints have one too.
_BUFFERS = (".position_ids", ".token_type_ids", "pooler.dense.weight", "pooler.dense.bias")
_PRETRAINING_HEADS = ("cls.", "lm_head.", "vocab_")


def _read_config(keys: _Keys, settings: Settings) -> bert.Config:
    kind = settings.get("model_type")
    is_distilbert = kind == "distilbert"
    if is_distilbert:
        for alias, name in _DISTILBERT_ALIASES.items():
            settings.values[name] = settings.values.get(alias, settings.get(name))
    settings.choice("position_embedding_type", ("absolute", None))
    settings.choice("is_decoder", (False, None))
    settings.choice("add_cross_attention", (False, None))
    settings.choice("pruned_heads", (None, {}))
    settings.choice("auto_map", (None, {}))  # The model's own code may compute anything.

    vocab = settings.size("vocab_size")
    width = settings.size(keys.width)
    depth = settings.size(keys.depth, most=MOST_BLOCKS)
    heads = settings.divisor(keys.heads, width, f"features of {keys.width}")
    pad_token = settings.size("pad_token_id", if_null=0, least=0, most=vocab - 1)
    first_position = pad_token + 1 if kind in ("roberta", "xlm-roberta") else 0
    rows = settings.size("max_position_embeddings", least=first_position + 1)
    return bert.Config(
        vocab=vocab,
        positions=rows - first_position,
        width=width,
        depth=depth,
        heads=heads,
        key_heads=heads,
        head_size=width // heads,
        mlp_width=settings.size(keys.mlp_width),
        epsilon=1e-12 if is_distilbert else settings.number("layer_norm_eps"),
        tied=False,
        blocks=_read_blocks(settings, depth),
        activation=_ACTIVATIONS[settings.choice(keys.activation, tuple(_ACTIVATIONS))],
        token_types=0 if is_distilbert else settings.size("type_vocab_size"),
        pad_token=pad_token,
        first_position=first_position,
    )


def _read_blocks(settings: Settings, depth: int) -> tuple[BlockSizes, ...]:
    blocks = settings.blocks(depth, least=0)
    for block in blocks:
        if block.key_heads != block.heads:
            raise InputError(f"key_heads is {block.key_heads}, but heads is {block.heads}.")
    return blocks


def _write_config(keys: _Keys, c: bert.Config, settings: dict[str, Any]) -> dict[str, Any] | None:
    block = c.block(0)
    # transformers takes the size of a head to be the width over their number, so all must stay.
    if len(set(c.blocks)) > 1 or block.heads != c.heads or block.mlp_width == 0:
        return None
    return settings | {keys.mlp_width: block.mlp_width}


def _block_sizes(names: bert.Names, shapes: Mapping[str, Shape], head_size: int) -> BlockSizes:
    def inputs_of(layer: str) -> int:
        shape = shapes[f"{layer}/kernel"]
        return 0 if shape == (1, 1) else shape[0]  # `shrink` leaves one entry of an unused leaf.

    heads = inputs_of(names.attention_output) // head_size
    return BlockSizes(heads, key_heads=heads, mlp_width=inputs_of(names.down))


def _architecture(
    module: type[bert.EncoderModule], keys: _Keys, prefix: str, defaults: Mapping[str, Any]
) -> Architecture:
    return Architecture(
        module=module,
        defaults=defaults,
        read_config=functools.partial(_read_config, keys),
        depth_key=keys.depth,
        write_config=functools.partial(_write_config, keys),
        block_sizes=functools.partial(_block_sizes, module.names),
        runs_empty_branches=True,
        embedding=bert.WORDS,
        block=module.names.block,
        values=module.names.value,
        attention_output=module.names.attention_output,
        mlp_output=module.names.down,
        output_norm=module.names.mlp_norm,
        prefix=prefix,
        buffers=_BUFFERS,
        dropped=_PRETRAINING_HEADS,
    )


BERT = _architecture(Bert, _BERT_KEYS, "bert.", {"bert": _BERT})
DISTILBERT = _architecture(DistilBert, _DISTILBERT_KEYS, "distilbert.", {"distilbert": _DISTILBERT})
ROBERTA = _architecture(
    Roberta, _BERT_KEYS, "roberta.", {"roberta": _ROBERTA, "xlm-roberta": _XLM_ROBERTA}
)
